//! Gives an instance its cache volume, and takes the snapshot.

use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use provider_core::cloud::{Backoff, CloudError, ErrorClass};
use provider_core::pod::node_name;
use provider_core::{InstanceId, SnapshotId, node_group};

use super::tagging::{cluster_digest, key_digest};
use super::{Caches, retention};
use crate::class::{Cache, CacheRequest, InstanceClassSpec};
use crate::ec2::{Ec2Client, Tags, Volume, VolumeRequest, action};
use crate::tags::{self, OwnerTags};

/// The last of the names that the EBS CSI driver uses, so no claim has it.
const DEVICE: &str = "/dev/xvddx";
const POLL: Backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(2));

/// All that decides what volume an instance gets.
pub(crate) struct CacheOrder<'a> {
    pub pod: &'a Pod,
    pub request: &'a CacheRequest,
    pub instance: &'a InstanceId,
    pub zone: &'a str,
    pub class: &'a str,
    pub spec: &'a InstanceClassSpec,
    pub cache: Cache,
}

#[derive(Clone)]
pub(crate) struct CacheVolume {
    pub volume: Volume,
    /// What it holds, in words, if this process has made it.
    pub origin: Option<String>,
}

impl Caches {
    pub(crate) async fn find(&self, instance: &InstanceId) -> Result<Option<Volume>, CloudError> {
        let listed = self.ec2.tagged_volumes(tags::CACHE_INSTANCE, instance.as_str()).await?;
        Ok(listed.into_iter().max_by_key(|volume| volume.attachment.is_some()))
    }

    /// Returns when the volume is attached. It can be repeated, also by another process.
    pub(crate) async fn provide(&self, order: &CacheOrder<'_>) -> Result<CacheVolume, CloudError> {
        let mut backoff = POLL;
        let CacheVolume { mut volume, origin } = loop {
            if let Some(volume) = self.find(order.instance).await? {
                break CacheVolume { volume, origin: None };
            }
            match self.create(order).await {
                // An earlier try chose another snapshot and is not listed yet, or this one has just been deleted.
                Err(error) if error.code == "IdempotentParameterMismatch" || error.class == ErrorClass::NotFound => {}
                created => break created?,
            }
            backoff.wait().await;
        };
        let (Ec2Client { api, gate, .. }, id) = (&self.ec2, volume.id.clone());
        while !volume.attachment.as_ref().is_some_and(|it| it.is_attached) {
            if volume.is_available {
                match gate.call(action::ATTACH_VOLUME, || api.attach_volume(&id, order.instance, DEVICE)).await {
                    // An earlier try may have worked, or a listing is behind.
                    Err(error) if error.code == "VolumeInUse" => {}
                    Err(error) if matches!(error.class, ErrorClass::NotFound | ErrorClass::Busy) => {}
                    attached => attached?,
                }
                backoff = POLL;
            }
            backoff.wait().await;
            volume = self.describe.request(id.clone()).await?.unwrap_or(volume);
        }
        Ok(CacheVolume { volume, origin })
    }

    async fn create(&self, order: &CacheOrder<'_>) -> Result<CacheVolume, CloudError> {
        let CacheOrder { pod, request, instance, cache, .. } = order;
        let keys: Vec<_> = [&request.key].into_iter().chain(&request.fallback_keys).collect();
        let digests: Vec<_> = keys.iter().map(|key| key_digest(&self.settings, pod, key)).collect();
        let listed = self.ec2.snapshots(tags::CACHE_KEY, &digests).await?;
        let chosen = retention::choose(&listed, &digests, cache.size_gib, self.meter.now());
        let origin = match chosen {
            Some((index, snapshot)) => format!("The cache is from {}, of the key {:?}", snapshot.id, keys[index]),
            None => format!("The cache is empty, as no key of {keys:?} has a snapshot that fits"),
        };
        let mut tags = order.spec.tags.clone();
        let owner =
            OwnerTags { node: node_group(node_name(pod)).into(), class: order.class.into(), ..Default::default() };
        tags.extend(owner.write(&self.settings));
        let own = [
            (tags::POD_NAMESPACE, pod.namespace().unwrap_or_default()),
            (tags::CACHE_CLUSTER, cluster_digest(&self.settings)),
            (tags::CACHE_KEY, key_digest(&self.settings, pod, &request.key)),
            (tags::CACHE_INSTANCE, instance.to_string()),
        ];
        tags.extend(own.map(|(key, value)| (key.to_owned(), value)));
        let request = VolumeRequest {
            client_token: format!("solopod-cache-{instance}"),
            zone: order.zone.into(),
            size_gib: cache.size_gib,
            snapshot: chosen.map(|(_, snapshot)| snapshot.id.clone()),
            kms_key_id: order.spec.root_volume.as_ref().and_then(|root| root.kms_key_id.clone()),
            tags,
        };
        let volume = self.ec2.gate.call(action::CREATE_VOLUME, || self.ec2.api.create_volume(&request)).await?;
        Ok(CacheVolume { volume, origin: Some(origin) })
    }

    /// The volume must be unmounted. Its own tags give the key, so an edit of the pod cannot move it to another.
    pub(crate) async fn save(&self, volume: &Volume, saved: Timestamp, cache: Cache) -> Result<SnapshotId, CloudError> {
        let is_copied = |(key, _): &(String, String)| !key.starts_with("aws:") && key != tags::CACHE_INSTANCE;
        let mut tags: Tags = volume.tags.clone().into_iter().filter(is_copied).collect();
        let expires = saved.saturating_add(cache.keep_for.0).unwrap_or(saved);
        tags.extend(
            [(tags::CACHE_SAVED, saved), (tags::CACHE_EXPIRES, expires)].map(|(key, it)| (key.into(), it.to_string())),
        );
        // A listing by this would otherwise miss it, and the sweep with it.
        tags.insert(tags::CACHE_CLUSTER.into(), cluster_digest(&self.settings));
        let taken =
            self.ec2.gate.call(action::CREATE_SNAPSHOT, || self.ec2.api.create_snapshot(&volume.id, &tags)).await;
        self.snapshot_taken.notify_one();
        taken
    }

    /// An instance that may have had a volume is being terminated.
    pub(crate) fn released(&self) {
        self.volume_released.notify_one();
    }
}
