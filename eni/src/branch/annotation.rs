//! The pod annotation that the VPC CNI reads. Whoever can edit a pod can write it, so it proves no ownership.

use std::collections::BTreeMap;
use std::sync::Arc;

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use provider_core::node::{RequestingPods, Subnet};
use provider_core::{EniId, PodUid};
use serde::{Deserialize, Serialize};

use crate::ec2::Interface;
use crate::{POD_ENI_ANNOTATION, POD_ENI_RESOURCE, VlanId};

/// One branch. What it lacks is an empty string.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct BranchEntry {
    pub(super) eni_id: EniId,
    #[serde(default)]
    if_address: String,
    #[serde(default)]
    private_ip: String,
    #[serde(default)]
    ipv6_addr: String,
    pub(super) vlan_id: VlanId,
    #[serde(default)]
    subnet_cidr: String,
    #[serde(default)]
    subnet_v6_cidr: String,
    #[serde(default, rename = "associationID")]
    pub(super) association_id: String,
}

impl BranchEntry {
    pub(super) fn new(branch: &Interface, vlan_id: VlanId, subnet: &Subnet, association_id: String) -> Self {
        fn text(value: Option<impl ToString>) -> String {
            value.map(|value| value.to_string()).unwrap_or_default()
        }
        Self {
            eni_id: branch.id.clone(),
            if_address: branch.mac.clone(),
            private_ip: text(branch.ipv4),
            ipv6_addr: text(branch.ipv6),
            vlan_id,
            subnet_cidr: text(subnet.ipv4),
            subnet_v6_cidr: text(subnet.ipv6),
            association_id,
        }
    }
}

/// `None` if the pod is not annotated.
pub(super) fn read(pod: &Pod) -> Option<serde_json::Result<Vec<BranchEntry>>> {
    pod.annotations().get(POD_ENI_ANNOTATION).map(|text| serde_json::from_str(text))
}

/// The entries of a well-formed annotation, and otherwise none.
pub(super) fn entries(pod: &Pod) -> Vec<BranchEntry> {
    read(pod).and_then(Result::ok).unwrap_or_default()
}

/// For each interface that one of `pods` names, that pod and the VLAN.
pub(super) fn by_interface(pods: &[Arc<Pod>]) -> BTreeMap<EniId, (PodUid, VlanId)> {
    let of_pod = |pod: &Arc<Pod>| {
        let (uid, requested) = (PodUid::of(pod).ok(), RequestingPods::requested(pod, POD_ENI_RESOURCE) as usize);
        entries(pod).into_iter().take(requested).filter_map(move |it| Some((it.eni_id, (uid.clone()?, it.vlan_id))))
    };
    pods.iter().flat_map(of_pod).collect()
}
