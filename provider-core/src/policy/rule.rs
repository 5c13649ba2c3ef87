//! One policy: whom it selects, and which groups it asks for.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::api::DynamicObject;
use kube::core::{Expression, Selector, SelectorExt};
use serde::Deserialize;

use super::lookup::SecurityGroup;
use super::resource::{NAMES_ANNOTATION, SecurityGroupPolicySpec, TAGS_ANNOTATION};
use crate::{IdError, SecurityGroupId};

pub(super) type Labels = BTreeMap<String, String>;

/// The most that EC2 allows on an interface, whatever the account's quota.
pub(super) const MAX_GROUPS: usize = 16;
const OWN_ANNOTATIONS: &str = "solopod.io/";
const MAX_ANNOTATION_BYTES: usize = 8192;

/// What is wrong with a policy.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub(super) enum PolicyError {
    #[error("its spec cannot be read: {0}")]
    Unreadable(String),
    #[error("it has neither podSelector nor serviceAccountSelector")]
    NoSelector,
    #[error("it names no security group")]
    NoGroups,
    #[error("{selector}: the expression on {key:?} needs In or NotIn with values, or Exists or DoesNotExist without")]
    Expression { selector: &'static str, key: String },
    #[error("securityGroups.groupIds: {0}")]
    Id(IdError),
    #[error("the annotation {0} is unknown; there are {NAMES_ANNOTATION} and {TAGS_ANNOTATION}")]
    UnknownAnnotation(String),
    #[error("the annotation {0} is longer than {MAX_ANNOTATION_BYTES} bytes")]
    LongAnnotation(String),
    #[error("{NAMES_ANNOTATION} must be group names with commas between them")]
    Names,
    #[error(r#"{TAGS_ANNOTATION} must be a JSON object of one or more tags, such as {{"tier": "web"}}"#)]
    Tags,
    #[error("no security group of the VPC is named {0:?}")]
    NoSuchName(String),
    #[error("no security group of the VPC has the tags {0:?}")]
    NoSuchTags(Labels),
    #[error("groups cannot be looked up by name or tag: {0}")]
    Lookup(String),
    #[error("it gives {0} groups, and an interface takes at most {MAX_GROUPS}")]
    TooMany(usize),
    #[error("the operator's allowedGroups does not let this namespace use {0}")]
    NotAllowed(SecurityGroupId),
}

impl PolicyError {
    /// Whether pods carry on as if the policy were not there. On EKS they do so with no selector or no groups.
    pub fn is_ignored(&self) -> bool {
        matches!(self, Self::Unreadable(_) | Self::NoSelector | Self::NoGroups)
    }

    pub fn reason(&self) -> &'static str {
        match self {
            Self::NoSuchName(_) | Self::NoSuchTags(_) => "SecurityGroupNotFound",
            Self::Lookup(_) => "SecurityGroupLookupFailed",
            Self::NotAllowed(_) => "SecurityGroupNotAllowed",
            _ => "InvalidSecurityGroupPolicy",
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Rule {
    pub pods: Selector,
    pub accounts: Selector,
    /// As much of it as can be read.
    pub group_selector: GroupSelector,
    pub problem: Option<PolicyError>,
}

/// The groups that a policy asks for.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct GroupSelector {
    ids: BTreeSet<SecurityGroupId>,
    names: BTreeSet<String>,
    tags: Labels,
}

impl Rule {
    pub fn read(policy: &DynamicObject) -> Self {
        let ignored = |problem| Self { problem: Some(problem), ..Self::default() };
        let spec = match Option::<SecurityGroupPolicySpec>::deserialize(&policy.data["spec"]) {
            Ok(spec) => spec.unwrap_or_default(),
            Err(error) => return ignored(PolicyError::Unreadable(error.to_string())),
        };
        if spec.pod_selector.is_none() && spec.service_account_selector.is_none() {
            return ignored(PolicyError::NoSelector);
        }
        let mut broken = None;
        let pods = selector("podSelector", spec.pod_selector, &mut broken);
        let accounts = selector("serviceAccountSelector", spec.service_account_selector, &mut broken);
        let ids = spec.security_groups.and_then(|groups| groups.group_ids).unwrap_or_default();
        let (group_selector, problem) = GroupSelector::read(&ids, policy.metadata.annotations.iter().flatten());
        Self { pods, accounts, group_selector, problem: problem.or(broken) }
    }

    /// None if that depends on a service account which is not known.
    pub fn selects(&self, pod: &Labels, account: Option<&Labels>) -> Option<bool> {
        if self.problem.as_ref().is_some_and(PolicyError::is_ignored) || !self.pods.matches(pod) {
            return Some(false);
        }
        if self.accounts.selects_all() { Some(true) } else { account.map(|labels| self.accounts.matches(labels)) }
    }

    pub fn needs_lookup(&self) -> bool {
        !self.group_selector.names.is_empty() || !self.group_selector.tags.is_empty()
    }
}

/// A broken expression selects whatever has its label. The pods that were probably meant then wait, and no others.
fn selector(name: &'static str, selector: Option<LabelSelector>, broken: &mut Option<PolicyError>) -> Selector {
    let LabelSelector { match_labels, match_expressions } = selector.unwrap_or_default();
    let labels = match_labels.into_iter().flatten().map(|(key, value)| Expression::Equal(key, value));
    let expressions = match_expressions.into_iter().flatten().map(|requirement| {
        let (key, values) = (requirement.key, BTreeSet::from_iter(requirement.values.into_iter().flatten()));
        match (requirement.operator.as_str(), values.is_empty()) {
            ("In", false) => Expression::In(key, values),
            ("NotIn", false) => Expression::NotIn(key, values),
            ("Exists", true) => Expression::Exists(key),
            ("DoesNotExist", true) => Expression::DoesNotExist(key),
            _ => {
                broken.get_or_insert(PolicyError::Expression { selector: name, key: key.clone() });
                Expression::Exists(key)
            }
        }
    });
    labels.chain(expressions).collect()
}

impl GroupSelector {
    /// What can be read, and the first mistake in the rest.
    fn read<'a>(
        ids: &[String],
        annotations: impl Iterator<Item = (&'a String, &'a String)>,
    ) -> (Self, Option<PolicyError>) {
        let (mut group_selector, mut problem) = (Self::default(), None);
        for id in ids {
            problem = problem.or(id.parse().map(|id| group_selector.ids.insert(id)).err().map(PolicyError::Id));
        }
        for (key, value) in annotations.filter(|(key, _)| key.starts_with(OWN_ANNOTATIONS)) {
            problem = problem.or(group_selector.read_annotation(key, value).err());
        }
        let problem = problem.or((group_selector == Self::default()).then_some(PolicyError::NoGroups));
        (group_selector, problem)
    }

    fn read_annotation(&mut self, key: &str, value: &str) -> Result<(), PolicyError> {
        match key {
            _ if value.len() > MAX_ANNOTATION_BYTES => Err(PolicyError::LongAnnotation(key.to_owned())),
            NAMES_ANNOTATION => {
                self.names = value.split(',').map(|name| name.trim().to_owned()).collect();
                if self.names.remove("") { Err(PolicyError::Names) } else { Ok(()) }
            }
            TAGS_ANNOTATION => {
                self.tags = serde_json::from_str(value).unwrap_or_default();
                if self.tags.is_empty() { Err(PolicyError::Tags) } else { Ok(()) }
            }
            _ => Err(PolicyError::UnknownAnnotation(key.to_owned())),
        }
    }

    /// The groups that are found. It is a problem unless each name is, and a group with all of the tags.
    pub fn resolve(&self, listed: &[SecurityGroup]) -> (BTreeSet<SecurityGroupId>, Option<PolicyError>) {
        let (mut ids, mut problem) = (self.ids.clone(), None);
        for name in &self.names {
            match listed.iter().find(|group| group.name.eq_ignore_ascii_case(name)) {
                Some(group) => drop(ids.insert(group.id.clone())),
                None => drop(problem.get_or_insert_with(|| PolicyError::NoSuchName(name.clone()))),
            }
        }
        if !self.tags.is_empty() {
            let has_tags = |group: &&SecurityGroup| self.tags.iter().all(|(key, tag)| group.tags.get(key) == Some(tag));
            let mut tagged = listed.iter().filter(has_tags).map(|group| group.id.clone()).peekable();
            problem = problem.or(tagged.peek().is_none().then(|| PolicyError::NoSuchTags(self.tags.clone())));
            ids.extend(tagged);
        }
        let problem = problem.or((ids.len() > MAX_GROUPS).then_some(PolicyError::TooMany(ids.len())));
        (ids, problem)
    }
}
