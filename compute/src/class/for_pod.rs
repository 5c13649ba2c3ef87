//! From a resolved class and a pod to the instances that will do.

use std::sync::Arc;

use k8s_openapi::api::core::v1::{Pod, PodSpec};
use provider_core::pod::selection::names_zone;
use provider_core::pod::{Cause, node_name};
use provider_core::{OperatingSystem, SubnetId, zone_in_name};

use super::annotations::{self, Overrides};
use super::images::ImageSource;
use super::jobs::{CacheRequest, GroupKey, PodGroup};
use super::launch_spec::LaunchSpec;
use super::resolved::{NamespaceBudget, Requirements, ResolvedClass, family, matches_any, suits};
use super::selectors::{Selectors, zones_of};
use super::sizing::{Requests, allocatable, size};
use super::spec::{InstanceClassSpec, MarketPolicy, OverrideRule};
use crate::ec2::{CapacityType, InstanceType, Tags};
use crate::tags;

/// The root volume of the usual images, and what a pod may count on there.
pub(crate) const USUAL_ROOT_GIB: u32 = 8;
const USUAL_FREE_GIB: u32 = 4;
const MAX_EXTRA_DISK_GIB: u64 = 16_000;

impl ResolvedClass {
    /// What `pod` needs, or why it may not have it.
    pub fn resolve(&self, pod: &Pod, all_types: &[InstanceType]) -> Result<Requirements, Cause> {
        let class = &self.launch_spec.owner.class;
        let namespace = pod.metadata.namespace.as_deref().unwrap_or_default();
        if !matches_any(&self.spec.namespaces, namespace) {
            let message = format!("namespace {namespace} may not use InstanceClass {class}; add it to spec.namespaces");
            return Err(Cause::new("ClassNotAllowed", message));
        }
        let persistent = pod.spec.iter().flat_map(crate::volumes::used_by).next();
        if let Some(volume) = persistent.filter(|_| self.node.os != OperatingSystem::Linux) {
            let message = format!("volume {:?}: a persistent volume is not supported on a Mac", volume.name);
            return Err(Cause::new("Unsupported", message));
        }
        if !self.spec.daemon_sets.is_empty() && pod.spec.as_ref().is_some_and(sees_only_the_hosts_processes) {
            let why = "with hostPID the pod could read their tokens";
            return Err(Cause::new("Unsupported", format!("InstanceClass {class} has daemonSets, and {why}")));
        }
        let (asked, cache_gib) = (Overrides::of(pod)?, self.cache_gib(pod)?);
        let timeout = self.spec.start_together_timeout.map_or(self.boot_timeout().saturating_mul(2), |time| time.0);
        let group = GroupKey::of(pod)?.map(|key| PodGroup { key, timeout });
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
        let selectors = Selectors::of(pod, &self.node);
        let markets = self.markets_for(&selectors)?;
        let mut candidates: Vec<_> = named.map_or_else(|| self.types.iter().collect(), |named| vec![named]);
        candidates.retain(|candidate| selectors.allow_type(&candidate.name));
        if candidates.is_empty() && named.is_none() {
            candidates = self.overriding_types(&selectors, namespace, all_types);
        }
        let is_sold = |candidate: &InstanceType| candidate.supports_spot || markets != [CapacityType::Spot];
        candidates.retain(|candidate| is_sold(candidate) && requests.fit(candidate, self.spec.overhead));
        let volumes = annotations::get(pod, annotations::VOLUME_COUNT).and_then(|it| it.parse().ok()).unwrap_or(0);
        let volumes = u32::from(cache_gib > 0).saturating_add(volumes);
        if let Some(most) = candidates.iter().map(|it| it.max_volumes).max().filter(|most| *most < volumes) {
            let message =
                format!("the pod has {volumes} EBS volumes, and no type that it can have attaches more than {most}");
            return Err(Cause::new("TooManyVolumes", message));
        }
        candidates.retain(|candidate| candidate.max_volumes >= volumes);
        let (fitting, shortfall) = self.holding_peak(candidates, &requests);
        let extra_disk_gib = self.extra_disk_gib(requests.disk_bytes.saturating_add(annotations::image_size(pod)?))?;
        let launch_spec = self.launch_spec_for(&asked, extra_disk_gib);
        let has_host_network = pod.spec.as_ref().is_some_and(|spec| spec.host_network == Some(true));
        if has_host_network && launch_spec.profile.is_some() && !launch_spec.owner.pod_has_profile {
            let why = "with hostNetwork it cannot be kept from the metadata service";
            return Err(Cause::new("Unsupported", format!("InstanceClass {class} has an agentOnlyProfile, and {why}")));
        }
        let requirements = self.requirements(launch_spec, fitting).ok_or_else(|| {
            let (what, setting) = match named {
                Some(named) => (format!("{} does not have", named.name), annotations::INSTANCE_TYPE),
                None => (format!("no type of InstanceClass {class} has"), "its spec.instanceTypes"),
            };
            let selected =
                if self.types.iter().all(|it| selectors.allow_type(&it.name)) { "" } else { ", its selector" };
            let message = format!(
                "{what} {requests} on top of the system's overhead; change {setting}{selected} or the requests"
            );
            Cause::new("NoInstanceTypeFits", message)
        })?;
        let (subnets, preferred_subnets) = self.subnets_for(pod, asked.subnet)?;
        let budgets = self.spec.budgets.iter().filter(|budget| matches_any(&budget.namespaces, namespace));
        let budget = budgets.map(|budget| budget.max_hourly).min();
        let budget = budget.map(|max_hourly| NamespaceBudget { namespace: namespace.into(), max_hourly });
        Ok(Requirements { markets, subnets, preferred_subnets, shortfall, budget, cache_gib, group, ..requirements })
    }

    fn cache_gib(&self, pod: &Pod) -> Result<u32, Cause> {
        match (CacheRequest::of(pod)?, self.spec.cache) {
            (None, _) => Ok(0),
            _ if self.node.os != OperatingSystem::Linux => {
                Err(Cause::new("Unsupported", "a cache is not supported on a Mac"))
            }
            (Some(_), Some(cache)) => Ok(cache.size_gib),
            (Some(_), None) => {
                let class = &self.launch_spec.owner.class;
                let message = format!("the pod asks for a cache, and InstanceClass {class} has no spec.cache");
                Err(Cause::new("CacheNotAllowed", message))
            }
        }
    }

    /// A pod may always choose Spot, which costs less.
    fn markets_for(&self, selectors: &Selectors) -> Result<&'static [CapacityType], Cause> {
        match [CapacityType::OnDemand, CapacityType::Spot].map(|it| selectors.allow_capacity_type(it)) {
            [true, true] => Ok(self.markets()),
            [true, false] if self.spec.market != MarketPolicy::Spot => Ok(&[CapacityType::OnDemand]),
            [false, true] if self.spec.dedicated_hosts.is_none() => Ok(&[CapacityType::Spot]),
            _ => {
                let class = &self.launch_spec.owner.class;
                let message =
                    format!("the pod selects a capacity type that spec.market of InstanceClass {class} rules out");
                Err(Cause::new("CapacityTypeNotAllowed", message))
            }
        }
    }

    /// The selected types that the namespace could ask for by annotation, smallest first.
    fn overriding_types<'a>(
        &self,
        selectors: &Selectors,
        namespace: &str,
        all: &'a [InstanceType],
    ) -> Vec<&'a InstanceType> {
        let rules = || self.spec.overrides.iter().filter(|rule| matches_any(&rule.namespaces, namespace));
        let is_allowed = |it: &InstanceType| rules().any(|rule| matches_any(&rule.instance_types, &it.name));
        let selected = all.iter().filter(|it| selectors.allow_type(&it.name) && suits(it, &self.spec, &self.node));
        let mut types: Vec<_> = selected.filter(|it| is_allowed(it) && self.may_use(it, namespace)).collect();
        types.sort_by_key(|it| size(it));
        types
    }

    /// Those that hold all the memory that the pod may use, or else the largest. Memory is no reason to pay for GPUs.
    fn holding_peak<'a>(
        &self,
        mut fitting: Vec<&'a InstanceType>,
        requests: &Requests,
    ) -> (Vec<&'a InstanceType>, Option<Cause>) {
        let memory = |it: &InstanceType| allocatable(it, self.spec.overhead).unwrap_or_default().memory_mib;
        let (gpus, wanted) = (fitting.first().map(|it| it.gpus), requests.peak_memory_mib);
        let most = fitting.iter().filter(|it| Some(it.gpus) == gpus).map(|it| memory(it)).max().unwrap_or(wanted);
        fitting.retain(|it| memory(it) >= wanted.min(most));
        let message = format!(
            "The pod may use {wanted}Mi of memory, and the largest instance type that it can have gives it {most}Mi"
        );
        (fitting, (most < wanted).then(|| Cause::new("LimitExceedsInstance", message)))
    }

    /// Nothing if the class's own root volume will do, so that the pod can have a warm instance.
    fn extra_disk_gib(&self, bytes: u64) -> Result<u32, Cause> {
        let wanted = bytes.div_ceil(1 << 30);
        if wanted > MAX_EXTRA_DISK_GIB {
            let message =
                format!("the pod asks for {wanted} GiB of disk, and a root volume can have {MAX_EXTRA_DISK_GIB}");
            return Err(Cause::new("InvalidResources", message));
        }
        let configured = self.spec.root_volume.as_ref().and_then(|volume| u32::try_from(volume.size_gib?).ok());
        let free = configured.unwrap_or(0).saturating_sub(USUAL_ROOT_GIB) + USUAL_FREE_GIB;
        Ok(Some(wanted as u32).filter(|wanted| *wanted > free).unwrap_or(0))
    }

    /// The subnets that will do, and the preferred ones. A Node's zone is a promise only to a pod that names the zone.
    fn subnets_for(&self, pod: &Pod, asked: Option<SubnetId>) -> Result<(Vec<SubnetId>, Vec<SubnetId>), Cause> {
        let of_node = zone_in_name(node_name(pod)).or(zones_of(&self.node, &self.zones).next().map(String::as_str));
        let of_volumes = annotations::get(pod, annotations::VOLUME_ZONE);
        let zone = of_volumes.or(of_node);
        let subnets = asked.map_or_else(|| self.node.subnets.clone(), |subnet| vec![subnet]);
        let near: Vec<_> =
            subnets.iter().filter(|it| self.zones.get(*it).map(String::as_str) == zone).cloned().collect();
        match zone.filter(|_| of_volumes.is_some() || pod.spec.as_ref().is_some_and(names_zone)) {
            None => Ok((subnets, near)),
            Some(_) if !near.is_empty() => Ok((near, Vec::new())),
            Some(zone) => {
                let whose = if of_volumes.is_some() { "volumes'" } else { "Node's" };
                let message = format!(
                    "the pod depends on its {whose} zone, {zone}, and none of the subnets that it may use is known to be \
                     there; a pod that names a subnet must select its zone too, before its claims are bound"
                );
                Err(Cause::new("NoSubnetInZone", message))
            }
        }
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

    fn launch_spec_for(&self, asked: &Overrides, extra_disk_gib: u32) -> Arc<LaunchSpec> {
        let is_plain = (&asked.image, &asked.profile, &asked.key_pair) == (&None, &None, &None);
        if is_plain && asked.groups.is_empty() && extra_disk_gib == 0 {
            return self.launch_spec.clone();
        }
        let mut launch_spec = LaunchSpec { extra_disk_gib, ..LaunchSpec::clone(&self.launch_spec) };
        if let Some(id) = asked.image.clone().filter(|id| *id != launch_spec.image) {
            (launch_spec.image_source, launch_spec.image) = (ImageSource::Id(id.clone()), id);
        }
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

/// One that is privileged has been given the whole instance anyway.
pub(crate) fn sees_only_the_hosts_processes(spec: &PodSpec) -> bool {
    let mut contexts =
        spec.init_containers.iter().flatten().chain(&spec.containers).flat_map(|it| &it.security_context);
    spec.host_pid == Some(true) && !contexts.any(|it| it.privileged == Some(true))
}

fn profile_name(name_or_arn: &str) -> &str {
    name_or_arn.rsplit_once('/').filter(|_| name_or_arn.starts_with("arn:")).map_or(name_or_arn, |(_, name)| name)
}
