//! A class, worked out for one node.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use provider_core::pod::{Cause, PROVISIONING};
use provider_core::{CapacityReservationId, ImageId, OperatingSystem, SubnetId, VirtualNode};
use wildmatch::WildMatch;

use super::annotations::MAX_GROUPS;
use super::images::{ImageSource, KnownImages};
use super::jobs::PodGroup;
use super::launch_spec::LaunchSpec;
use super::sizing::{Requests, size};
use super::spec::{InstanceClassSpec, MarketPolicy, Overhead, WarmPool};
use crate::boot_script::{self, Runtime};
use crate::cost::Dollars;
use crate::ec2::{CapacityType, InstanceType};
use crate::settings::FleetSettings;
use crate::tags::{self, OwnerTags};

/// Insufficient capacity moves a pod on to at most this many types, of at most this many times the size of the first.
pub(crate) const MAX_TYPES: usize = 8;
const MAX_GROWTH: u64 = 4;
const LONGEST_KEEP: Duration = Duration::from_hours(366 * 24);

/// What is the same for all classes.
#[derive(Clone, Copy)]
pub(crate) struct Environment<'a> {
    pub settings: &'a FleetSettings,
    pub ca_pem: &'a str,
    pub types: &'a [InstanceType],
    pub zones: &'a BTreeMap<SubnetId, String>,
    pub images: &'a KnownImages,
}

/// The instances that will do for a pod or a pool.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Requirements {
    pub launch_spec: Arc<LaunchSpec>,
    /// The smallest that may be launched, in order.
    pub types: Vec<InstanceType>,
    /// The others that may, and that are launched if they are cheaper.
    pub(super) more_types: TypeSubset,
    /// The smallest of each other family that fits, for when EC2 refuses all of those.
    pub other_families: Vec<InstanceType>,
    /// The pool's types that fit as well.
    pub pooled_types: Vec<String>,
    pub markets: &'static [CapacityType],
    pub subnets: Vec<SubnetId>,
    /// Those in the zone of the pod's Node.
    pub preferred_subnets: Vec<SubnetId>,
    /// What the pod asks for and will not get.
    pub shortfall: Option<Cause>,
    pub budget: Option<NamespaceBudget>,
    pub reservations: Vec<CapacityReservationId>,
    /// The size of the pod's cache volume; 0 if it has none.
    pub cache_gib: u32,
    pub group: Option<PodGroup>,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct NamespaceBudget {
    pub namespace: String,
    pub max_hourly: Dollars,
}

/// Some of a class's types. They can be hundreds, for each of thousands of pods.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct TypeSubset {
    all: Arc<Vec<InstanceType>>,
    indexes: Vec<usize>,
}

impl Requirements {
    /// Smallest first.
    pub fn all_types(&self) -> impl Iterator<Item = &InstanceType> {
        self.types.iter().chain(self.more_types.indexes.iter().filter_map(|index| self.more_types.all.get(*index)))
    }

    pub fn class(&self) -> &str {
        &self.launch_spec.owner.class
    }

    pub fn is_preferred(&self, subnet: &SubnetId) -> bool {
        self.preferred_subnets.contains(subnet)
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
    pub(super) spec: Arc<InstanceClassSpec>,
    pub(super) node: VirtualNode,
    pub(super) launch_spec: Arc<LaunchSpec>,
    /// The allowed types, smallest first.
    pub(super) types: Arc<Vec<InstanceType>>,
    pub(super) zones: BTreeMap<SubnetId, String>,
    /// By the maker of their accelerators, for the types that have another image.
    accelerated_images: BTreeMap<String, (ImageSource, ImageId)>,
    pub pool: Option<Pool>,
}

/// Why a class gives a node no instances.
#[derive(Debug)]
pub(crate) enum ClassError {
    Invalid(String),
    /// It is sound, but is for another kind of node.
    NotForNode(String),
    /// The parameter with its image could not be read, or has not been yet.
    ImageUnknown(Option<String>),
    /// One of its DaemonSets is missing or cannot run, or has not been read yet.
    DaemonSetUnusable(Option<String>),
}

impl ClassError {
    /// How [`Self::NotForNode`] stands in a class's status.
    pub const NOT_FOR_NODE: &str = "ClassNotForNode";

    pub fn cause(&self, class: &str) -> Cause {
        match self {
            Self::Invalid(why) => Cause::new("InvalidClass", format!("InstanceClass {class}: {why}")),
            Self::ImageUnknown(None) => Cause::new(PROVISIONING, "looking up the image"),
            Self::ImageUnknown(Some(why)) => Cause::new("ImageUnknown", format!("InstanceClass {class}: {why}")),
            Self::DaemonSetUnusable(None) => Cause::new(PROVISIONING, "reading the class's DaemonSets"),
            Self::DaemonSetUnusable(Some(why)) => {
                Cause::new("DaemonSetUnusable", format!("InstanceClass {class}: {why}"))
            }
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
        let source_for =
            |instance_type| spec.images.source(node, environment.settings.kubernetes_version.as_deref(), instance_type);
        let image_source = source_for(None).ok_or_else(|| unfit(format!("images has no {architecture}")))?;
        let types = allowed_types(spec, node, environment.types);
        if types.is_empty() {
            return Err(unfit(format!("instanceTypes matches no type for {}/{architecture}", node.os.as_str())));
        }
        let image_of = |source: &ImageSource| match source {
            ImageSource::Id(id) => Ok(id.clone()),
            ImageSource::Parameter(name) => match environment.images.get(name) {
                Some(Ok(id)) => Ok(id.clone()),
                known => {
                    let why =
                        known.and_then(|it| it.as_ref().err()).map(|why| format!("the SSM parameter {name}: {why}"));
                    Err(ClassError::ImageUnknown(why))
                }
            },
        };
        let (image, mut accelerated_images) = (image_of(&image_source)?, BTreeMap::new());
        for candidate in types.iter().filter(|it| it.gpus > 0) {
            if let Some(source) = source_for(Some(candidate)).filter(|source| *source != image_source) {
                accelerated_images.insert(candidate.gpu_maker.clone(), (source.clone(), image_of(&source)?));
            }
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
            image,
            image_source,
            profile: spec.instance_profile.clone(),
            key_pair: spec.key_pair.clone(),
            root_volume: spec.root_volume.clone(),
            extra_disk_gib: 0,
            user_data: user_data.map_err(|error| invalid(error.to_string()))?.into(),
            tags: spec.tags.clone(),
            hosts: spec.dedicated_hosts.clone(),
            placement_group: spec.placement_group.clone(),
            boot_timeout: spec.boot_timeout.map_or(Duration::from_mins(if is_mac { 30 } else { 5 }), |time| time.0),
        };
        let (launch_spec, zones) = (launch_spec.hashed(), environment.zones.clone());
        let mut resolved = Self {
            spec: spec.clone(),
            node: node.clone(),
            launch_spec,
            types: types.into(),
            zones,
            accelerated_images,
            pool: None,
        };
        resolved.pool = resolved.plan_pool().map_err(invalid)?;
        Ok(resolved)
    }

    pub fn launch_spec(&self) -> &LaunchSpec {
        &self.launch_spec
    }

    pub fn overhead(&self) -> Overhead {
        self.spec.overhead
    }

    pub fn boot_timeout(&self) -> Duration {
        self.launch_spec.boot_timeout
    }

    /// What a pod with no requests and no annotations needs.
    #[cfg(feature = "ec2")]
    pub fn least_requirements(&self) -> Option<Requirements> {
        self.requirements(self.launch_spec.clone(), self.types.iter().collect())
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
        let requirements = self.requirements(self.launch_spec.clone(), fitting.collect()).ok_or_else(|| {
            format!(
                "the warm pool has no type on node {}; change warmPool.instanceType to one of instanceTypes, or leave \
                 the node out of warmPool.nodes",
                self.node.name
            )
        })?;
        Ok(Some(Pool { requirements: requirements.into(), spec: pool.clone() }))
    }

    pub(super) fn markets(&self) -> &'static [CapacityType] {
        match self.spec.market {
            MarketPolicy::OnDemand => &[CapacityType::OnDemand],
            MarketPolicy::Spot => &[CapacityType::Spot],
            MarketPolicy::SpotThenOnDemand => &[CapacityType::Spot, CapacityType::OnDemand],
        }
    }

    pub(super) fn requirements(
        &self,
        launch_spec: Arc<LaunchSpec>,
        fitting: Vec<&InstanceType>,
    ) -> Option<Requirements> {
        let (gpus, smallest) = size(fitting.first()?);
        let maker = &fitting.first()?.gpu_maker;
        let launch_spec = match self.accelerated_images.get(maker).cloned() {
            Some((image_source, image)) if launch_spec.image_source == self.launch_spec.image_source => {
                LaunchSpec { image, image_source, ..LaunchSpec::clone(&launch_spec) }.hashed()
            }
            _ => launch_spec,
        };
        let is_near = |candidate: &&InstanceType| candidate.gpus == gpus && size(candidate).1 <= smallest * MAX_GROWTH;
        let names: BTreeSet<_> = fitting.iter().map(|it| &it.name).collect();
        let pooled = self.pool.iter().flat_map(|pool| pool.requirements.all_types());
        let pooled = pooled.filter(|it| names.contains(&it.name) && !is_near(it));
        let types: Vec<_> = fitting.iter().copied().filter(is_near).take(MAX_TYPES).collect();
        let mut families: BTreeSet<_> = types.iter().map(|candidate| family(&candidate.name)).collect();
        let others =
            fitting.iter().filter(|candidate| candidate.gpus == gpus && families.insert(family(&candidate.name)));
        let more: BTreeSet<_> = fitting.iter().copied().filter(is_near).skip(MAX_TYPES).map(|it| &it.name).collect();
        let indexes = (0..self.types.len()).filter(|index| more.contains(&self.types[*index].name)).collect();
        Some(Requirements {
            launch_spec,
            more_types: TypeSubset { all: self.types.clone(), indexes },
            budget: None,
            cache_gib: 0,
            group: None,
            reservations: self.spec.capacity_reservations.clone(),
            other_families: others.take(MAX_TYPES).map(|&candidate| candidate.clone()).collect(),
            types: types.into_iter().cloned().collect(),
            pooled_types: pooled.map(|pooled| pooled.name.clone()).collect(),
            markets: self.markets(),
            subnets: self.node.subnets.clone(),
            preferred_subnets: Vec::new(),
            shortfall: None,
        })
    }
}

/// The SSM parameters that a class needs for these nodes.
pub(crate) fn image_parameters(
    spec: &InstanceClassSpec,
    settings: &FleetSettings,
    all: &[InstanceType],
) -> BTreeSet<String> {
    let mut names = BTreeSet::new();
    for node in &settings.nodes {
        let types = allowed_types(spec, node, all);
        for instance_type in types.iter().filter(|it| it.gpus > 0).map(Some).chain([None]) {
            if let Some(ImageSource::Parameter(name)) =
                spec.images.source(node, settings.kubernetes_version.as_deref(), instance_type)
            {
                names.insert(name);
            }
        }
    }
    names
}

pub(super) fn matches_any(patterns: &[String], text: &str) -> bool {
    patterns.iter().any(|pattern| WildMatch::new(pattern).matches(text))
}

pub(super) fn family(type_or_pattern: &str) -> &str {
    type_or_pattern.split_once('.').map_or(type_or_pattern, |(family, _)| family)
}

pub(super) fn suits(candidate: &InstanceType, spec: &InstanceClassSpec, node: &VirtualNode) -> bool {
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
    let distinct = BTreeSet::from_iter(&spec.daemon_sets).len();
    require(distinct == spec.daemon_sets.len(), "daemonSets names one twice")?;
    let max_age = spec.warm_pool.max_age.0;
    require(max_age >= Duration::from_mins(10), "warmPool.maxAge must be at least 10m")?;
    require(spec.boot_timeout.is_none_or(|time| time.0.as_secs() >= 1), "bootTimeout must be at least 1s")?;
    require(spec.max_lifetime.is_none_or(|time| time.0.as_secs() >= 1), "maxLifetime must be at least 1s")?;
    let timeout = spec.start_together_timeout;
    require(timeout.is_none_or(|time| time.0.as_secs() >= 1), "startTogetherTimeout must be at least 1s")?;
    let is_in_range = |time: Duration| (Duration::from_secs(1)..=LONGEST_KEEP).contains(&time);
    require(spec.keep_failed_for.is_none_or(|time| time.0 <= LONGEST_KEEP), "keepFailedFor must be at most a year")?;
    require(timeout.is_none_or(|time| time.0 <= LONGEST_KEEP), "startTogetherTimeout must be at most a year")?;
    require(spec.cache.is_none_or(|it| is_in_range(it.keep_for.0)), "cache.keepFor must be from 1s to a year")?;
    require(spec.cache.is_none_or(|it| (1..=16_384).contains(&it.size_gib)), "cache.sizeGiB must be from 1 to 16384")?;
    require(spec.placement_group.is_none() || !has_hosts, "placementGroup cannot be used with dedicatedHosts")?;
    let can_reserve = spec.market != MarketPolicy::Spot && !has_hosts;
    let why = "capacityReservations needs a market other than Spot, and no dedicatedHosts";
    require(spec.capacity_reservations.is_empty() || can_reserve, why)?;
    require(spec.security_groups.len() <= MAX_GROUPS, &format!("securityGroups has more than {MAX_GROUPS} groups"))?;
    let too_many = format!("tags and labelTags have more than {} entries between them", tags::MAX_CUSTOM);
    require(spec.tags.len() + spec.label_tags.len() <= tags::MAX_CUSTOM, &too_many)?;
    for key in &spec.label_tags {
        require(!spec.tags.contains_key(key), &format!("{key:?} is in both tags and labelTags"))?;
        tags::check_custom(key, "").map_err(|why| format!("labelTags: {why}"))?;
    }
    spec.tags.iter().try_for_each(|(key, value)| tags::check_custom(key, value)).map_err(|why| format!("tags: {why}"))
}
