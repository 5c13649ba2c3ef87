//! All that is known of policies, service accounts and groups, and the answers that follow. It does no I/O.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::api::core::v1::{ObjectReference, Pod};
use kube::api::{ApiResource, DynamicObject, ObjectMeta};
use kube::{Resource, ResourceExt};

use super::lookup::SecurityGroup;
use super::resource::SecurityGroupPolicy;
use super::rule::{Labels, MAX_GROUPS, PolicyError, Rule};
use super::settings::PolicySettings;
use crate::SecurityGroupId;
use crate::watch::Change;

/// A namespace and a name.
type Key = (String, String);

/// Why a pod's groups cannot be told.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub(super) enum Undecided {
    #[error("the security group policies have not been listed yet")]
    NotListed,
    #[error("a SecurityGroupPolicy selects by service account, and {0:?} is not known")]
    NoAccount(String),
    #[error("the groups of SecurityGroupPolicy {0} are being looked up")]
    LookingUp(String),
    #[error("SecurityGroupPolicy {0} selects the pod and cannot be applied: {1}")]
    Broken(String, PolicyError),
    #[error("the policies that select the pod give {0} groups together, and an interface takes at most {MAX_GROUPS}")]
    TooMany(usize),
}

impl Undecided {
    /// Whether a watch or a look-up will probably settle it soon.
    pub fn is_transient(&self) -> bool {
        matches!(self, Self::NotListed | Self::NoAccount(_) | Self::LookingUp(_))
    }
}

struct StoredPolicy {
    reference: ObjectReference,
    rule: Rule,
    /// The resource version at which it got that rule.
    version: Option<u128>,
    /// None until a listing of groups settles it.
    groups: Option<Result<BTreeSet<SecurityGroupId>, PolicyError>>,
}

/// Each method that changes it returns whether an answer may have changed.
#[derive(Default)]
pub(super) struct PolicyStore {
    settings: PolicySettings,
    policies: Option<BTreeMap<Key, StoredPolicy>>,
    accounts: BTreeMap<Key, Labels>,
    has_listed_accounts: bool,
    listed_groups: Option<Vec<SecurityGroup>>,
    /// Counts the policies that have come with a name or tag to look up.
    requests: u64,
}

fn key(metadata: &ObjectMeta) -> Key {
    (metadata.namespace.clone().unwrap_or_default(), metadata.name.clone().unwrap_or_default())
}

fn version(text: &Option<String>) -> Option<u128> {
    text.as_ref()?.parse().ok()
}

pub(super) fn account_labels(account: impl Resource) -> (Key, Labels) {
    (key(account.meta()), account.labels().clone())
}

pub(super) fn account_of(pod: &Pod) -> &str {
    let account = pod.spec.as_ref().and_then(|spec| spec.service_account_name.as_deref());
    account.filter(|name| !name.is_empty()).unwrap_or("default")
}

impl PolicyStore {
    pub fn new(settings: PolicySettings) -> Self {
        Self { policies: (!settings.enabled).then(BTreeMap::new), settings, ..Self::default() }
    }

    pub fn settings(&self) -> &PolicySettings {
        &self.settings
    }

    pub fn is_synced(&self) -> bool {
        self.policies.is_some()
    }

    pub fn apply_policies(&mut self, change: Change<DynamicObject>) -> bool {
        match change {
            Change::Listed(all) => self.replace_policies(&all),
            Change::Applied(policy) => self.insert(&policy),
            Change::Deleted(policy) => {
                self.policies.as_mut().and_then(|all| all.remove(&key(&policy.metadata))).is_some()
            }
            Change::Failed(_) => false,
        }
    }

    pub fn replace_policies(&mut self, listed: &[DynamicObject]) -> bool {
        let keys: BTreeSet<_> = listed.iter().map(|policy| key(&policy.metadata)).collect();
        let before = self.policies.as_ref().map(BTreeMap::len);
        let policies = self.policies.get_or_insert_default();
        policies.retain(|key, _| keys.contains(key));
        let mut changed = before != Some(policies.len());
        for policy in listed {
            changed |= self.insert(policy);
        }
        changed
    }

    fn insert(&mut self, policy: &DynamicObject) -> bool {
        let Some(policies) = &mut self.policies else { return false };
        let (key, rule) = (key(&policy.metadata), Rule::read(policy));
        let reference = policy.object_ref(&ApiResource::erase::<SecurityGroupPolicy>(&()));
        if policies.get(&key).is_some_and(|known| known.rule == rule && known.reference.uid == reference.uid) {
            return false;
        }
        let groups = resolve(&self.settings, &key.0, &rule, self.listed_groups.as_deref().unwrap_or_default());
        // The group may be newer than the listing, so only the next one can say that it is missing.
        let groups = Some(groups).filter(|groups| groups.is_ok() || rule.problem.is_some() || !rule.needs_lookup());
        self.requests += u64::from(rule.needs_lookup());
        policies
            .insert(key, StoredPolicy { reference, rule, version: version(&policy.metadata.resource_version), groups });
        true
    }

    pub fn apply_accounts(&mut self, change: Change<(Key, Labels)>) -> bool {
        match change {
            Change::Listed(all) => {
                self.has_listed_accounts = true;
                std::mem::replace(&mut self.accounts, all.into_iter().collect()) != self.accounts
            }
            Change::Applied((key, labels)) => {
                self.accounts.insert(key.clone(), labels.clone()) != Some(labels) && self.selects_by_account(&key.0)
            }
            Change::Deleted((key, _)) => self.accounts.remove(&key).is_some() && self.selects_by_account(&key.0),
            Change::Failed(_) => false,
        }
    }

    pub fn selects_by_account(&self, namespace: &str) -> bool {
        self.policies_in(namespace).any(|(_, entry)| !entry.rule.accounts.selects_all())
    }

    pub fn has_policies(&self, namespace: &str) -> bool {
        self.policies_in(namespace).next().is_some()
    }

    /// Whether it knows a namespace's policies as they were `listed` at `listed_at`, or as they were later.
    pub fn has_caught_up(&self, namespace: &str, listed: &[DynamicObject], listed_at: &Option<String>) -> bool {
        let mut rules: BTreeMap<_, _> = listed.iter().map(|policy| (policy.name_any(), Rule::read(policy))).collect();
        let is_current = |(name, entry): (&str, &StoredPolicy)| {
            rules.remove(name).is_some_and(|rule| rule == entry.rule)
                || entry.version.zip(version(listed_at)).is_some_and(|(known, listed)| known > listed)
        };
        self.is_synced() && self.policies_in(namespace).all(is_current) && rules.is_empty()
    }

    pub fn knows_account(&self, account: &impl Resource) -> bool {
        self.accounts.get(&key(account.meta())) == Some(account.labels())
    }

    /// A number that grows with each new reason to list the groups; none if no policy needs them.
    pub fn lookup_request(&self) -> Option<u64> {
        self.entries().any(|entry| entry.rule.needs_lookup()).then_some(self.requests)
    }

    pub fn forget_groups(&mut self) {
        self.listed_groups = None;
    }

    /// Takes the outcome of a listing that began at `request`. After a failure, policies keep the groups they had.
    pub fn groups_listed(&mut self, request: u64, listed: Result<Vec<SecurityGroup>, String>) -> bool {
        let mut changed = false;
        let entries = self.policies.iter_mut().flatten().filter(|(_, entry)| entry.rule.needs_lookup());
        for ((namespace, _), entry) in entries {
            let groups = match &listed {
                Ok(listed) => resolve(&self.settings, namespace, &entry.rule, listed),
                Err(_) if entry.groups.is_some() => continue,
                Err(error) => Err(PolicyError::Lookup(error.clone())),
            };
            let is_too_early = groups.is_err() && entry.groups.is_none() && request != self.requests;
            if !is_too_early && entry.groups.as_ref() != Some(&groups) {
                entry.groups = Some(groups);
                changed = true;
            }
        }
        if let Ok(listed) = listed {
            // A broken policy keeps its problem, while what it still grants may change.
            changed |= self.listed_groups.as_ref() != Some(&listed) && self.problems().next().is_some();
            self.listed_groups = Some(listed);
        }
        changed
    }

    pub fn selects(&self, pod: &Pod) -> Result<bool, Undecided> {
        if self.selecting(pod).any(|policy| policy.is_ok()) {
            return Ok(true);
        }
        self.selecting(pod).find_map(Result::err).map_or(Ok(false), Err)
    }

    pub fn groups_for(&self, pod: &Pod) -> Result<Vec<SecurityGroupId>, Undecided> {
        let mut all = BTreeSet::new();
        for selecting in self.selecting(pod) {
            let (name, entry) = selecting?;
            match &entry.groups {
                Some(Ok(groups)) => all.extend(groups.iter().cloned()),
                Some(Err(problem)) => return Err(Undecided::Broken(name.to_owned(), problem.clone())),
                None => return Err(Undecided::LookingUp(name.to_owned())),
            }
        }
        if all.len() > MAX_GROUPS { Err(Undecided::TooMany(all.len())) } else { Ok(all.into_iter().collect()) }
    }

    /// The groups that the pod's policies give it in spite of their mistakes; none if that depends on what is not known.
    pub fn still_granted(&self, pod: &Pod) -> Option<Vec<SecurityGroupId>> {
        let namespace = pod.metadata.namespace.as_deref().unwrap_or_default();
        let mut granted = BTreeSet::new();
        // An account that has been deleted grants nothing.
        let is_deleted = |it: &Result<_, _>| self.has_listed_accounts && matches!(it, Err(Undecided::NoAccount(_)));
        for selecting in self.selecting(pod).filter(|it| !is_deleted(it)) {
            let (_, StoredPolicy { rule, groups, .. }) = selecting.ok()?;
            let is_looked_up = groups.is_some() && self.listed_groups.is_some();
            if rule.needs_lookup() && !is_looked_up {
                return None;
            }
            granted.extend(rule.group_selector.resolve(self.listed_groups.as_deref().unwrap_or_default()).0);
        }
        Some(granted.into_iter().filter(|group| self.settings.allows(namespace, group)).collect())
    }

    pub fn problems(&self) -> impl Iterator<Item = (&ObjectReference, &PolicyError)> {
        self.entries().filter_map(|entry| Some((&entry.reference, entry.groups.as_ref()?.as_ref().err()?)))
    }

    pub fn count(&self) -> usize {
        self.entries().count()
    }

    fn entries(&self) -> impl Iterator<Item = &StoredPolicy> {
        self.policies.iter().flat_map(BTreeMap::values)
    }

    fn policies_in<'a>(&'a self, namespace: &'a str) -> impl Iterator<Item = (&'a str, &'a StoredPolicy)> {
        let from = self.policies.iter().flat_map(|all| all.range((namespace.to_owned(), String::new())..));
        from.take_while(move |(key, _)| key.0 == namespace).map(|(key, entry)| (key.1.as_str(), entry))
    }

    /// The policies that select `pod`, and the reasons why others might.
    fn selecting<'a>(&'a self, pod: &'a Pod) -> impl Iterator<Item = Result<(&'a str, &'a StoredPolicy), Undecided>> {
        let namespace = pod.metadata.namespace.as_deref().unwrap_or_default();
        let account = account_of(pod);
        let labels = self.accounts.get(&(namespace.to_owned(), account.to_owned()));
        let selecting = self.policies_in(namespace).filter_map(move |(name, entry)| {
            match entry.rule.selects(pod.labels(), labels) {
                Some(selects) => selects.then_some(Ok((name, entry))),
                None => Some(Err(Undecided::NoAccount(account.to_owned()))),
            }
        });
        (!self.is_synced()).then_some(Err(Undecided::NotListed)).into_iter().chain(selecting)
    }
}

fn resolve(
    settings: &PolicySettings,
    namespace: &str,
    rule: &Rule,
    listed: &[SecurityGroup],
) -> Result<BTreeSet<SecurityGroupId>, PolicyError> {
    let (groups, unresolved) = rule.group_selector.resolve(listed);
    let refused = groups.iter().find(|group| !settings.allows(namespace, group)).cloned().map(PolicyError::NotAllowed);
    rule.problem.clone().or(unresolved).or(refused).map_or(Ok(groups), Err)
}
