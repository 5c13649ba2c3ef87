//! EC2 with pacing, retries, paging and batching.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use futures::TryFutureExt;
use parking_lot::Mutex;
use provider_core::cloud::{Batcher, CloudError, ErrorClass, Gate, all_pages};
use provider_core::{HostId, ImageId, InstanceId, SecurityGroupId, SnapshotId, SubnetId, VolumeId};

use super::api::{Ec2, action};
use super::types::{
    CapacityReservation, Host, ImageVolumes, Instance, InstanceFilter, InstanceType, Page, Snapshot, Volume,
};
use crate::settings::FleetSettings;

/// How long EC2 may deny that a new resource exists.
pub const VISIBLE_WITHIN: Duration = Duration::from_mins(5);
pub const MAX_BATCH: usize = 500;
pub const MAX_FILTER_VALUES: usize = 200;
const MAX_CACHED_IMAGES: usize = 256;

/// A stopped instance, with what decides whether EC2 has room to start it.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct StoppedInstance {
    pub instance_type: String,
    pub subnet: SubnetId,
    pub id: InstanceId,
}

impl StoppedInstance {
    fn shares_capacity(&self, other: &Self) -> bool {
        self.instance_type == other.instance_type && self.subnet == other.subnet
    }
}

pub(crate) struct Ec2Client {
    pub api: Arc<dyn Ec2>,
    pub gate: Gate,
    pub describe: Batcher<InstanceId, Instance>,
    pub start: Batcher<StoppedInstance, ()>,
    pub stop: Batcher<InstanceId, ()>,
    pub terminate: Batcher<InstanceId, ()>,
    images: Mutex<BTreeMap<ImageId, ImageVolumes>>,
    default_groups: tokio::sync::Mutex<BTreeMap<SubnetId, SecurityGroupId>>,
    named_groups: tokio::sync::Mutex<BTreeMap<String, SecurityGroupId>>,
}

impl Ec2Client {
    pub fn new(ec2: Arc<dyn Ec2>, gate: Gate) -> Self {
        let millis = Duration::from_millis;
        Self {
            api: ec2,
            gate,
            describe: Batcher::new(action::DESCRIBE_INSTANCES, MAX_FILTER_VALUES, millis(200)),
            start: Batcher::new(action::START_INSTANCES, MAX_BATCH, millis(50))
                .sharing_capacity(StoppedInstance::shares_capacity),
            stop: Batcher::new(action::STOP_INSTANCES, MAX_BATCH, millis(200)),
            terminate: Batcher::new(action::TERMINATE_INSTANCES, MAX_BATCH, millis(20)),
            images: Mutex::default(),
            default_groups: Default::default(),
            named_groups: Default::default(),
        }
    }

    /// Serves the batchers, for ever.
    pub async fn run(&self) {
        let (ec2, gate, nothing) = (&self.api, &self.gate, |()| BTreeMap::new());
        tokio::join!(
            self.describe.run(|ids| async move { self.instances_by_id(&ids).await }),
            self.start.run(|stopped: Vec<StoppedInstance>| async move {
                let ids: Vec<InstanceId> = stopped.into_iter().map(|it| it.id).collect();
                gate.call(action::START_INSTANCES, || ec2.start_instances(&ids)).await.map(|()| BTreeMap::new())
            }),
            self.stop.run(|ids| async move {
                gate.call(action::STOP_INSTANCES, || ec2.stop_instances(&ids)).await.map(nothing)
            }),
            self.terminate.run(|ids| async move {
                gate.call(action::TERMINATE_INSTANCES, || ec2.terminate_instances(&ids)).await.map(nothing)
            }),
        );
    }

    /// The instances that match any of `filters`.
    pub async fn instances(&self, filters: &[InstanceFilter]) -> Result<BTreeMap<InstanceId, Instance>, CloudError> {
        let mut found = BTreeMap::new();
        for filter in filters {
            let listed = self.all_pages(action::DESCRIBE_INSTANCES, |token| self.api.describe_instances(filter, token));
            found.extend(listed.await?.into_iter().map(|instance| (instance.id.clone(), instance)));
        }
        Ok(found)
    }

    pub async fn default_group(&self, subnet: &SubnetId) -> Result<SecurityGroupId, CloudError> {
        let mut known = self.default_groups.lock().await;
        if let Some(group) = known.get(subnet) {
            return Ok(group.clone());
        }
        let group = self.gate.call(action::DESCRIBE_GROUPS, || self.api.describe_default_group(subnet)).await?;
        known.insert(subnet.clone(), group.clone());
        Ok(group)
    }

    /// The groups of an instance whose class or pod names these. With none at all, EC2 gives it the VPC's default.
    pub async fn launch_groups(
        &self,
        settings: &FleetSettings,
        own: &[SecurityGroupId],
    ) -> Result<Vec<SecurityGroupId>, CloudError> {
        let default = settings.default_security_group_name.as_deref().filter(|_| own.is_empty());
        let default = self.named_group(settings, default).await?;
        self.with_agent_group(settings, &[own, default.as_slice()].concat()).await
    }

    pub async fn with_agent_group(
        &self,
        settings: &FleetSettings,
        groups: &[SecurityGroupId],
    ) -> Result<Vec<SecurityGroupId>, CloudError> {
        let named = self.named_group(settings, settings.agent.security_group_name.as_deref()).await?;
        let all: BTreeSet<_> = groups.iter().chain(&settings.agent.security_group).chain(&named).cloned().collect();
        Ok(all.into_iter().collect())
    }

    async fn named_group(
        &self,
        settings: &FleetSettings,
        name: Option<&str>,
    ) -> Result<Option<SecurityGroupId>, CloudError> {
        let Some((name, subnet)) = name.zip(settings.nodes.iter().find_map(|node| node.subnets.first())) else {
            return Ok(None);
        };
        let mut known = self.named_groups.lock().await;
        if !known.contains_key(name) {
            let group = self.gate.call(action::DESCRIBE_GROUPS, || self.api.describe_named_group(subnet, name)).await?;
            known.insert(name.to_owned(), group);
        }
        Ok(known.get(name).cloned())
    }

    /// Those of these instances that EC2 knows, in as few calls as it allows.
    pub async fn instances_by_id(&self, ids: &[InstanceId]) -> Result<BTreeMap<InstanceId, Instance>, CloudError> {
        let filters: Vec<_> = ids.chunks(MAX_FILTER_VALUES).map(|ids| InstanceFilter::Ids(ids.to_vec())).collect();
        self.instances(&filters).await
    }

    pub async fn instance_types(&self) -> Result<Vec<InstanceType>, CloudError> {
        self.all_pages(action::DESCRIBE_INSTANCE_TYPES, |token| self.api.describe_instance_types(token)).await
    }

    pub async fn hosts(&self) -> Result<Vec<Host>, CloudError> {
        self.all_pages(action::DESCRIBE_HOSTS, |token| self.api.describe_hosts(token)).await
    }

    pub async fn reservations(&self) -> Result<Vec<CapacityReservation>, CloudError> {
        self.all_pages(action::DESCRIBE_RESERVATIONS, |token| self.api.describe_reservations(token)).await
    }

    pub async fn tagged_volumes(&self, key: &str, value: &str) -> Result<Vec<Volume>, CloudError> {
        self.all_pages(action::DESCRIBE_VOLUMES, |token| self.api.describe_tagged_volumes(key, value, token)).await
    }

    pub async fn snapshots(&self, key: &str, values: &[String]) -> Result<Vec<Snapshot>, CloudError> {
        self.all_pages(action::DESCRIBE_SNAPSHOTS, |token| self.api.describe_snapshots(key, values, token)).await
    }

    pub async fn release_host(&self, id: &HostId) -> Result<(), CloudError> {
        self.gate.call(action::RELEASE_HOSTS, || self.api.release_host(id)).await.or_else(unless_gone)
    }

    pub async fn delete_volume(&self, id: &VolumeId) -> Result<(), CloudError> {
        self.gate.call(action::DELETE_VOLUME, || self.api.delete_volume(id)).await.or_else(unless_gone)
    }

    pub async fn delete_snapshot(&self, id: &SnapshotId) -> Result<(), CloudError> {
        self.gate.call(action::DELETE_SNAPSHOT, || self.api.delete_snapshot(id)).await.or_else(unless_gone)
    }

    pub async fn zones(&self, subnets: &[SubnetId]) -> Result<BTreeMap<SubnetId, String>, CloudError> {
        let mut zones = BTreeMap::new();
        for subnets in subnets.chunks(MAX_FILTER_VALUES) {
            zones.extend(self.gate.call(action::DESCRIBE_SUBNETS, || self.api.describe_subnets(subnets)).await?);
        }
        Ok(zones)
    }

    pub fn known_image_volumes(&self, image: &ImageId) -> Option<ImageVolumes> {
        self.images.lock().get(image).cloned()
    }

    pub async fn image_volumes(&self, image: &ImageId) -> Result<ImageVolumes, CloudError> {
        if let Some(volumes) = self.known_image_volumes(image) {
            return Ok(volumes);
        }
        let volumes = self.gate.call(action::DESCRIBE_IMAGES, || self.api.describe_image_volumes(image)).await?;
        let mut cache = self.images.lock();
        if cache.len() == MAX_CACHED_IMAGES {
            cache.clear();
        }
        cache.insert(image.clone(), volumes.clone());
        Ok(volumes)
    }

    /// A whole listing, or an error: never a part.
    async fn all_pages<T, F>(
        &self,
        action: &'static str,
        get: impl Fn(Option<String>) -> F,
    ) -> Result<Vec<T>, CloudError>
    where
        F: Future<Output = Result<Page<T>, CloudError>>,
    {
        let get = &get;
        let page = |token: Option<String>| self.gate.call(action, move || get(token.clone()));
        all_pages(action, |token| page(token).map_ok(|page| (page.items, page.next))).await
    }
}

/// What is gone counts as removed, as the try after a lost reply finds it so.
fn unless_gone(error: CloudError) -> Result<(), CloudError> {
    if error.class == ErrorClass::NotFound { Ok(()) } else { Err(error) }
}
