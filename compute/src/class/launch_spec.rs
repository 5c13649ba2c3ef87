//! What interchangeable instances have in common.

use std::sync::Arc;
use std::time::Duration;

use aws_lc_rs::digest::{SHA256, digest};
use provider_core::ImageId;

use super::images::ImageSource;
use super::spec::DedicatedHosts;
use crate::cost::Disk;
use crate::ec2::{RootVolume, Tags};
use crate::tags::OwnerTags;

/// All of a launch but its type, market and subnet.
#[derive(Clone, Debug)]
pub(crate) struct LaunchSpec {
    /// Node, class and groups, and the digest that identifies this launch spec.
    pub owner: OwnerTags,
    pub image: ImageId,
    /// Instances from any image that a parameter has named are interchangeable, so a new one does not empty the pool.
    pub image_source: ImageSource,
    pub profile: Option<String>,
    pub key_pair: Option<String>,
    pub root_volume: Option<RootVolume>,
    /// What the root volume has beyond its image, at the least.
    pub extra_disk_gib: u32,
    pub user_data: Arc<str>,
    pub tags: Tags,
    pub hosts: Option<DedicatedHosts>,
    pub placement_group: Option<String>,
    pub boot_timeout: Duration,
}

impl LaunchSpec {
    /// Works out the hash. What does not change an instance, such as the boot time-out, is no part of it.
    pub(super) fn hashed(mut self) -> Arc<Self> {
        let OwnerTags { node, class, groups, pod_has_profile, .. } = &self.owner;
        let mut parts = serde_json::json!([
            node,
            class,
            groups,
            pod_has_profile,
            self.image_source,
            self.profile,
            self.key_pair,
            self.root_volume,
            self.extra_disk_gib,
            self.user_data,
            self.tags,
            self.hosts.is_some(),
            // A stopped member cannot be asked which agent it has.
            vm_agent_proto::PROTOCOL_REVISION,
        ]);
        parts.as_array_mut().into_iter().for_each(|parts| parts.extend(self.placement_group.clone().map(Into::into)));
        self.owner.spec_hash = hex::encode(&digest(&SHA256, parts.to_string().as_bytes()).as_ref()[..16]);
        Arc::new(self)
    }

    /// For an image whose own root volume has this size.
    pub fn root_volume(&self, image_gib: u32) -> Option<RootVolume> {
        if self.extra_disk_gib == 0 {
            return self.root_volume.clone();
        }
        let volume = self.root_volume.clone().unwrap_or_default();
        let least = i32::try_from(image_gib.saturating_add(self.extra_disk_gib)).ok();
        Some(RootVolume { size_gib: volume.size_gib.max(least), ..volume })
    }

    /// The root volume, for its price.
    pub fn disk(&self, image_gib: u32) -> Disk {
        let RootVolume { size_gib, volume_type, .. } = self.root_volume(image_gib).unwrap_or_default();
        let size_gib = size_gib.and_then(|size| size.try_into().ok()).unwrap_or(image_gib);
        Disk { size_gib, volume_type: volume_type.unwrap_or_else(|| "gp3".into()) }
    }

    pub fn spec_hash(&self) -> &str {
        &self.owner.spec_hash
    }
}

impl PartialEq for LaunchSpec {
    fn eq(&self, other: &Self) -> bool {
        (self.spec_hash(), &self.image, &self.hosts, self.boot_timeout)
            == (other.spec_hash(), &other.image, &other.hosts, other.boot_timeout)
    }
}
