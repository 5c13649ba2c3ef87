//! What the functions that resolve a pod's inputs may read.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;

use k8s_openapi::api::core::v1::{Pod, PodSpec};

use super::sources::{Budget, Sources};
use crate::VirtualNode;
use crate::kubelet::KubeletSettings;
use crate::kubelet::resources::{Resources, idle_capacity};

/// All that one resolution may read.
pub(super) struct Scope<'a> {
    pub(super) pod: &'a Pod,
    pub(super) spec: &'a PodSpec,
    pub(super) sources: &'a Sources,
    pub(super) environment: &'a Environment,
    pub(super) budget: Budget,
}

impl Scope<'_> {
    pub(super) fn ip(&self) -> Option<&str> {
        self.pod.status.as_ref()?.pod_ip.as_deref()
    }
}

/// What a node contributes to its pods' inputs.
#[derive(Default)]
pub(in crate::kubelet) struct Environment {
    pub(super) allocatable: Resources,
    pub(super) cluster_dns: Vec<IpAddr>,
    pub(super) cluster_domain: String,
    pub(super) registry_mirrors: BTreeMap<String, String>,
}

impl Environment {
    pub(in crate::kubelet) fn new(
        node: &VirtualNode,
        settings: &KubeletSettings,
        registry_mirrors: BTreeMap<String, String>,
    ) -> Arc<Self> {
        Arc::new(Self {
            allocatable: idle_capacity(node),
            cluster_dns: settings.cluster_dns.clone(),
            cluster_domain: settings.cluster_domain.clone(),
            registry_mirrors,
        })
    }
}
