//! From a class, a node and a pod to the instances that will do.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::core::v1::Pod;
use provider_core::pod::Cause;
use provider_core::{OperatingSystem, SubnetId, VirtualNode};
use wildmatch::WildMatch;

use super::annotations::{self, MAX_GROUPS, Overrides};
use super::launch_spec::LaunchSpec;
use super::sizing::{Requests, size};
use super::spec::{InstanceClassSpec, MarketPolicy, OverrideRule, WarmPool};
use crate::boot_script::{self, Runtime};
use crate::ec2::{CapacityType, InstanceType, Tags};
use crate::settings::FleetSettings;
use crate::tags::{self, OwnerTags};

/// Insufficient capacity moves a pod on to at most this many types, of at most this many times the size of the first.
const MAX_TYPES: usize = 8;
const MAX_GROWTH: u64 = 4;

/// What is the same for all classes.
#[derive(Clone, Copy)]
pub(crate) struct Environment<'a> {
    pub settings: &'a FleetSettings,
    pub ca_pem: &'a str,
    pub types: &'a [InstanceType],
}

/// The instances that will do for a pod or a pool.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Requirements {
    pub launch_spec: Arc<LaunchSpec>,
    /// What may be launched, best first.
    pub types: Vec<InstanceType>,
    /// The smallest of each other family that fits, for when EC2 refuses all of those.
    pub other_families: Vec<InstanceType>,
    /// The pool's types that fit as well.
    pub pooled_types: Vec<String>,
    pub markets: &'static [CapacityType],
    pub subnets: Vec<SubnetId>,
}

impl Requirements {
    pub fn class(&self) -> &str {
        &self.launch_spec.owner.class
    }

    /// The size of its first type.
    pub fn size(&self) -> (u32, u64) {
        self.types.first().map(size).unwrap_or_default()
    }
}

/// A class's warm pool on one node.
#[derive(Clone, Debug)]
pub(crate) struct Pool {
    pub requirements: Arc<Requirements>,
    pub spec: WarmPool,
}

/// A class, worked out for one node.
#[derive(Debug)]
pub(crate) struct ResolvedClass {
    spec: Arc<InstanceClassSpec>,
    node: VirtualNode,
    launch_spec: Arc<LaunchSpec>,
    /// The allowed types, smallest first.
    types: Vec<InstanceType>,
    pub pool: Option<Pool>,
}

/// Why a class gives a node no instances.
#[derive(Debug)]
pub(crate) enum ClassError {
    Invalid(String),
    /// It is sound, but is for another kind of node.
    NotForNode(String),
}

impl ClassError {
    /// How [`Self::NotForNode`] stands in a class's status.
    pub const NOT_FOR_NODE: &str = "ClassNotForNode";

    pub fn cause(&self, class: &str) -> Cause {
        match self {
            Self::Invalid(why) => Cause::new("InvalidClass", format!("InstanceClass {class}: {why}")),
            Self::NotForNode(why) => Cause::new(Self::NOT_FOR_NODE, format!("InstanceClass {class}: {why}")),
        }
    }
}

impl ResolvedClass {
    pub fn new(
        name: &str,
        spec: &Arc<InstanceClassSpec>,
        node: &VirtualNode,
        environment: Environment,
    ) -> Result<Self, ClassError> {
        let invalid = ClassError::Invalid;
        check(spec).map_err(invalid)?;
        let (architecture, is_mac) = (node.architecture.as_str(), node.os == OperatingSystem::Darwin);
        let unfit = |what| ClassError::NotForNode(format!("{what}, which node {} needs", node.name));
        let image = spec.images.get(node.architecture).ok_or_else(|| unfit(format!("images has no {architecture}")))?;
        let types = allowed_types(spec, node, environment.types);
        if types.is_empty() {
            return Err(unfit(format!("instanceTypes matches no type for {}/{architecture}", node.os.as_str())));
        }
        let runtime = spec.runtime.unwrap_or(if is_mac { Runtime::Process } else { Runtime::Container });
        if is_mac && (spec.dedicated_hosts.is_none() || runtime != Runtime::Process) {
            return Err(invalid("Mac instances need dedicatedHosts and the runtime Process".into()));
        }
        let user_data = boot_script::user_data(
            &environment.settings.agent,
            environment.ca_pem,
            node,
            runtime,
            spec.user_data.as_deref(),
        );
        let mut groups = spec.security_groups.clone();
        groups.sort();
        groups.dedup();
        let pod_has_profile = spec.instance_profile.is_some() && !spec.agent_only_profile;
        let launch_spec = LaunchSpec {
            owner: OwnerTags {
                node: node.name.clone(),
                class: name.into(),
                pod_has_profile,
                groups,
                agent_port: Some(environment.settings.agent.port),
                ..OwnerTags::default()
            },
            image: image.clone(),
            profile: spec.instance_profile.clone(),
            key_pair: spec.key_pair.clone(),
            root_volume: spec.root_volume.clone(),
            user_data: user_data.map_err(|error| invalid(error.to_string()))?.into(),
            tags: spec.tags.clone(),
            hosts: spec.dedicated_hosts.clone(),
            boot_timeout: spec.boot_timeout.map_or(Duration::from_mins(if is_mac { 30 } else { 5 }), |time| time.0),
        };
        let mut resolved =
            Self { spec: spec.clone(), node: node.clone(), launch_spec: launch_spec.hashed(), types, pool: None };
        resolved.pool = resolved.plan_pool().map_err(invalid)?;
        Ok(resolved)
    }

    pub fn boot_timeout(&self) -> Duration {
        self.launch_spec.boot_timeout
    }

    /// What a pod with no requests and no annotations needs.
    #[cfg(feature = "ec2")]
    pub fn least_requirements(&self) -> Option<Requirements> {
        self.requirements(self.launch_spec.clone(), self.types.iter().collect(), None)
    }

    fn plan_pool(&self) -> Result<Option<Pool>, String> {
        let pool = &self.spec.warm_pool;
        let is_wanted = !self.node.is_draining && matches_any(&pool.nodes, &self.node.name);
        if (pool.running, pool.stopped) == (0, 0) || !is_wanted {
            return Ok(None);
        }
        let fitting = self.types.iter().filter(|candidate| match &pool.instance_type {
            Some(name) => candidate.name == *name,
            None => Requests::default().fit(candidate, self.spec.overhead),
        });
        let requirements = self.requirements(self.launch_spec.clone(), fitting.collect(), None).ok_or_else(|| {
            format!(
                "the warm pool has no type on node {}; change warmPool.instanceType to one of instanceTypes, or leave \
                 the node out of warmPool.nodes",
                self.node.name
            )
        })?;
        Ok(Some(Pool { requirements: requirements.into(), spec: pool.clone() }))
    }

    /// What `pod` needs, or why it may not have it.
    pub fn resolve(&self, pod: &Pod, all_types: &[InstanceType]) -> Result<Requirements, Cause> {
        let class = &self.launch_spec.owner.class;
        let namespace = pod.metadata.namespace.as_deref().unwrap_or_default();
        if !matches_any(&self.spec.namespaces, namespace) {
            let message = format!("namespace {namespace} may not use InstanceClass {class}; add it to spec.namespaces");
            return Err(Cause::new("ClassNotAllowed", message));
        }
        let asked = Overrides::of(pod)?;
        self.spec.annotated_tags(pod)?;
        let named = asked.instance_type.as_deref().map(|name| self.named_type(name, all_types)).transpose()?;
        self.permit(&asked, namespace)?;
        let requests = pod.spec.as_ref().map_or(Ok(Requests::default()), Requests::of);
        let requests = requests.map_err(|error| Cause::new("InvalidResources", error.to_string()))?;
        if let Some(named) = named.filter(|named| !requests.gpus.is_empty() && !self.may_use(named, namespace)) {
            let why =
                format!("{} has a fraction of a GPU, and InstanceClass {class} does not name its family", named.name);
            return Err(annotations::invalid(annotations::INSTANCE_TYPE, why));
        }
        let candidates = named.map_or(self.types.as_slice(), std::slice::from_ref);
        let fitting = candidates.iter().filter(|candidate| requests.fit(candidate, self.spec.overhead)).collect();
        let launch_spec = self.launch_spec_for(&asked);
        let has_host_network = pod.spec.as_ref().is_some_and(|spec| spec.host_network == Some(true));
        if has_host_network && launch_spec.profile.is_some() && !launch_spec.owner.pod_has_profile {
            let why = "with hostNetwork it cannot be kept from the metadata service";
            return Err(Cause::new("Unsupported", format!("InstanceClass {class} has an agentOnlyProfile, and {why}")));
        }
        self.requirements(launch_spec, fitting, asked.subnet).ok_or_else(|| {
            let (what, setting) = match named {
                Some(named) => (format!("{} does not have", named.name), annotations::INSTANCE_TYPE),
                None => (format!("no type of InstanceClass {class} has"), "its spec.instanceTypes"),
            };
            let message =
                format!("{what} {requests} on top of the system's overhead; change {setting} or the requests");
            Cause::new("NoInstanceTypeFits", message)
        })
    }

    fn requirements(
        &self,
        launch_spec: Arc<LaunchSpec>,
        fitting: Vec<&InstanceType>,
        subnet: Option<SubnetId>,
    ) -> Option<Requirements> {
        let (gpus, smallest) = size(fitting.first()?);
        let is_near = |candidate: &&&InstanceType| candidate.gpus == gpus && size(candidate).1 <= smallest * MAX_GROWTH;
        let pooled =
            self.pool.iter().flat_map(|pool| &pool.requirements.types).filter(|pooled| fitting.contains(pooled));
        let types: Vec<_> = fitting.iter().filter(is_near).take(MAX_TYPES).copied().collect();
        let mut families: BTreeSet<_> = types.iter().map(|candidate| family(&candidate.name)).collect();
        let others =
            fitting.iter().filter(|candidate| candidate.gpus == gpus && families.insert(family(&candidate.name)));
        Some(Requirements {
            launch_spec,
            other_families: others.take(MAX_TYPES).map(|&candidate| candidate.clone()).collect(),
            types: types.into_iter().cloned().collect(),
            pooled_types: pooled.map(|pooled| pooled.name.clone()).collect(),
            markets: match self.spec.market {
                MarketPolicy::OnDemand => &[CapacityType::OnDemand],
                MarketPolicy::Spot => &[CapacityType::Spot],
                MarketPolicy::SpotThenOnDemand => &[CapacityType::Spot, CapacityType::OnDemand],
            },
            subnets: subnet.map_or_else(|| self.node.subnets.clone(), |subnet| vec![subnet]),
        })
    }

    fn may_use(&self, candidate: &InstanceType, namespace: &str) -> bool {
        let rules = self.spec.overrides.iter().filter(|rule| matches_any(&rule.namespaces, namespace));
        let mut patterns = self.spec.instance_types.iter().chain(rules.flat_map(|rule| &rule.instance_types));
        !candidate.has_fractional_gpu || patterns.any(|pattern| family(pattern) == family(&candidate.name))
    }

    fn named_type<'a>(&self, name: &str, all_types: &'a [InstanceType]) -> Result<&'a InstanceType, Cause> {
        let refuse = |why| annotations::invalid(annotations::INSTANCE_TYPE, why);
        match all_types.iter().find(|candidate| candidate.name == name) {
            Some(named) if suits(named, &self.spec, &self.node) => Ok(named),
            Some(_) => Err(refuse(format!("{name} does not suit node {} or the class's market", self.node.name))),
            None => Err(refuse(format!("EC2 has no instance type {name:?} in this region"))),
        }
    }

    /// A pod may always ask for what the class gives it anyway.
    fn permit(&self, asked: &Overrides, namespace: &str) -> Result<(), Cause> {
        let LaunchSpec { owner, image, profile, key_pair, .. } = &*self.launch_spec;
        let allow = |key: &str, field: &str, list: fn(&OverrideRule) -> &[String], value: &str| {
            let mut rules = self.spec.overrides.iter().filter(|rule| matches_any(&rule.namespaces, namespace));
            if rules.any(|rule| matches_any(list(rule), value)) {
                return Ok(());
            }
            let message = format!(
                "namespace {namespace} may not set {key} to {value}; allow it in spec.overrides[].{field} of \
                 InstanceClass {}",
                owner.class
            );
            Err(Cause::new("OverrideNotAllowed", message))
        };
        if let Some(name) = asked.instance_type.as_ref().filter(|name| !matches_any(&self.spec.instance_types, name)) {
            allow(annotations::INSTANCE_TYPE, "instanceTypes", |rule| &rule.instance_types, name)?;
        }
        if let Some(id) = asked.image.as_ref().filter(|id| *id != image) {
            allow(annotations::IMAGE_ID, "images", |rule| &rule.images, id.as_str())?;
        }
        if let Some(id) = asked.subnet.as_ref().filter(|id| self.node.subnets != std::slice::from_ref(*id)) {
            allow(annotations::SUBNET_ID, "subnets", |rule| &rule.subnets, id.as_str())?;
        }
        for id in asked.groups.iter().filter(|_| asked.groups != owner.groups) {
            allow(annotations::SECURITY_GROUPS, "securityGroups", |rule| &rule.security_groups, id.as_str())?;
        }
        let granted = profile.as_deref().filter(|_| owner.pod_has_profile).map(profile_name);
        if let Some(name) = asked.profile.as_deref().map(profile_name).filter(|name| Some(*name) != granted) {
            allow(annotations::INSTANCE_PROFILE, "instanceProfiles", |rule| &rule.instance_profiles, name)?;
        }
        if let Some(name) = asked.key_pair.as_ref().filter(|name| Some(*name) != key_pair.as_ref()) {
            allow(annotations::KEY_PAIR, "keyPairs", |rule| &rule.key_pairs, name)?;
        }
        Ok(())
    }

    fn launch_spec_for(&self, asked: &Overrides) -> Arc<LaunchSpec> {
        if (&asked.image, &asked.profile, &asked.key_pair) == (&None, &None, &None) && asked.groups.is_empty() {
            return self.launch_spec.clone();
        }
        let mut launch_spec = LaunchSpec::clone(&self.launch_spec);
        launch_spec.image = asked.image.clone().unwrap_or(launch_spec.image);
        launch_spec.key_pair = asked.key_pair.clone().or(launch_spec.key_pair);
        if let Some(name) = asked.profile.as_deref().map(profile_name) {
            // The name was checked, and is unique in the account, so the rest of an ARN is dropped.
            launch_spec.profile = launch_spec.profile.filter(|own| profile_name(own) == name).or(Some(name.into()));
            launch_spec.owner.pod_has_profile = true;
        }
        if !asked.groups.is_empty() {
            launch_spec.owner.groups = asked.groups.clone();
        }
        launch_spec.hashed()
    }
}

impl InstanceClassSpec {
    /// The tags that `pod` adds to the class's own, from its labels and its annotation.
    pub(crate) fn pod_tags(&self, pod: &Pod) -> Tags {
        // An annotation can be made invalid after the pod has started.
        let mut all = self.annotated_tags(pod).unwrap_or_default();
        let labels = pod.metadata.labels.iter().flatten().filter(|(key, _)| self.label_tags.contains(key));
        all.extend(labels.map(|(key, value)| (key.clone(), value.clone())));
        all
    }

    fn annotated_tags(&self, pod: &Pod) -> Result<Tags, Cause> {
        let asked = annotations::custom_tags(pod)?;
        let room = tags::MAX_CUSTOM.saturating_sub(self.tags.len() + self.label_tags.len());
        let refuse = |why| Err(annotations::invalid(annotations::TAGS, why));
        match asked.iter().find(|(key, value)| self.tags.get(*key).is_some_and(|own| own != *value)) {
            Some((key, _)) => refuse(format!("the class's spec.tags sets {key:?}")),
            None if asked.len() > room => refuse(format!("there is room for {room} tags, not {}", asked.len())),
            None => Ok(asked),
        }
    }
}

fn matches_any(patterns: &[String], text: &str) -> bool {
    patterns.iter().any(|pattern| WildMatch::new(pattern).matches(text))
}

fn profile_name(name_or_arn: &str) -> &str {
    name_or_arn.rsplit_once('/').filter(|_| name_or_arn.starts_with("arn:")).map_or(name_or_arn, |(_, name)| name)
}

fn family(type_or_pattern: &str) -> &str {
    type_or_pattern.split_once('.').map_or(type_or_pattern, |(family, _)| family)
}

fn suits(candidate: &InstanceType, spec: &InstanceClassSpec, node: &VirtualNode) -> bool {
    (candidate.architecture, candidate.os) == (node.architecture, node.os)
        && (candidate.supports_spot || spec.market != MarketPolicy::Spot)
}

fn allowed_types(spec: &InstanceClassSpec, node: &VirtualNode, all: &[InstanceType]) -> Vec<InstanceType> {
    let patterns: Vec<_> = spec.instance_types.iter().map(|text| (family(text), WildMatch::new(text))).collect();
    // A fraction of a GPU counts as one and is the smallest, so a loose pattern would give it to every GPU pod.
    let preference = |candidate: &InstanceType| {
        let is_meant = |named| !candidate.has_fractional_gpu || named == family(&candidate.name);
        patterns.iter().position(|(named, pattern)| pattern.matches(&candidate.name) && is_meant(*named))
    };
    let allowed = all.iter().filter(|candidate| suits(candidate, spec, node) && preference(candidate).is_some());
    let mut allowed: Vec<_> = allowed.cloned().collect();
    allowed.sort_by_cached_key(|candidate| (size(candidate), preference(candidate), candidate.name.clone()));
    allowed
}

/// Repeats the schema's rules, which an outdated CRD may lack, and adds what a schema cannot say.
fn check(spec: &InstanceClassSpec) -> Result<(), String> {
    let require = |holds: bool, why: &str| if holds { Ok(()) } else { Err(why.to_owned()) };
    let (is_on_demand, has_hosts) = (spec.market == MarketPolicy::OnDemand, spec.dedicated_hosts.is_some());
    require(is_on_demand || !has_hosts, "dedicatedHosts needs market OnDemand")?;
    let can_stop = is_on_demand && !has_hosts;
    require(spec.warm_pool.stopped == 0 || can_stop, "warmPool.stopped needs market OnDemand and no dedicatedHosts")?;
    let max_age = spec.warm_pool.max_age.0;
    require(max_age >= Duration::from_mins(10), "warmPool.maxAge must be at least 10m")?;
    require(spec.boot_timeout.is_none_or(|time| time.0.as_secs() >= 1), "bootTimeout must be at least 1s")?;
    require(spec.security_groups.len() <= MAX_GROUPS, &format!("securityGroups has more than {MAX_GROUPS} groups"))?;
    let too_many = format!("tags and labelTags have more than {} entries between them", tags::MAX_CUSTOM);
    require(spec.tags.len() + spec.label_tags.len() <= tags::MAX_CUSTOM, &too_many)?;
    for key in &spec.label_tags {
        require(!spec.tags.contains_key(key), &format!("{key:?} is in both tags and labelTags"))?;
        tags::check_custom(key, "").map_err(|why| format!("labelTags: {why}"))?;
    }
    spec.tags.iter().try_for_each(|(key, value)| tags::check_custom(key, value)).map_err(|why| format!("tags: {why}"))
}
