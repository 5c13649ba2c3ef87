//! What instances that can stand in for each other have in common.

use std::sync::Arc;
use std::time::Duration;

use aws_lc_rs::digest::{SHA256, digest};
use provider_core::ImageId;

use super::{DedicatedHosts, RootVolume};
use crate::ec2::Tags;
use crate::fleet::tags::Marks;

/// All of a launch but its type, market and subnet.
#[derive(Clone, Debug)]
pub(crate) struct Template {
    /// Node, class and groups, and the digest that identifies this template.
    pub marks: Marks,
    pub image: ImageId,
    pub profile: Option<String>,
    pub key_pair: Option<String>,
    pub root_volume: Option<RootVolume>,
    pub user_data: Arc<str>,
    pub tags: Tags,
    pub hosts: Option<DedicatedHosts>,
    pub boot_timeout: Duration,
}

impl Template {
    /// Works out the shape. What does not change an instance, such as the boot time-out, is no part of it.
    pub(super) fn sealed(mut self) -> Arc<Self> {
        let Marks { node, class, groups, pod_has_profile, .. } = &self.marks;
        let parts = serde_json::json!([
            node,
            class,
            groups,
            pod_has_profile,
            self.image,
            self.profile,
            self.key_pair,
            self.root_volume,
            self.user_data,
            self.tags,
            self.hosts.is_some(),
            // A stopped member cannot be asked which agent it has.
            vm_agent_proto::PROTOCOL_REVISION,
        ]);
        self.marks.shape = hex::encode(&digest(&SHA256, parts.to_string().as_bytes()).as_ref()[..16]);
        Arc::new(self)
    }

    pub fn shape(&self) -> &str {
        &self.marks.shape
    }
}

impl PartialEq for Template {
    fn eq(&self, other: &Self) -> bool {
        (self.shape(), &self.hosts, self.boot_timeout) == (other.shape(), &other.hosts, other.boot_timeout)
    }
}
