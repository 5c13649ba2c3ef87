//! One Node of a group, as the plan sees it.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{Node, Taint};
use kube::ResourceExt;

use super::demand::{Needs, Usage};
use super::ownership::is_cordoned_by_others;
use crate::kubelet::resources::{Amounts, amount, amounts};
use crate::pod::selection::ZONE_LABELS;
use crate::{NodeTopology, OperatingSystem, VirtualNode, zone_in_name};

pub(super) const REGION_LABEL: &str = "topology.kubernetes.io/region";
pub(super) const HOSTNAME_LABEL: &str = "kubernetes.io/hostname";
pub(super) const OS_LABEL: &str = "kubernetes.io/os";
const GROUP_LABEL: &str = "solopod.io/node-group";
const MAX_LABEL_VALUE: usize = 63;

pub(super) type Labels = BTreeMap<String, String>;

#[derive(Clone, Debug, Default)]
pub(super) struct Member {
    pub name: String,
    pub zone: Option<String>,
    pub labels: Labels,
    pub taints: Vec<Taint>,
    pub is_cordoned: bool,
    pub usage: Usage,
    /// As the scheduler sees it now; empty for a Node that is yet to be made.
    pub allocatable: Amounts,
    /// It is not the one that its zone always has.
    pub is_extra: bool,
    /// Its group has left the settings, or its zone the group.
    pub is_retired: bool,
    /// It is empty, and kept for pods that wait.
    pub is_reserved: bool,
}

impl Member {
    pub fn new(group: &VirtualNode, topology: Option<&NodeTopology>, name: String) -> Self {
        let first = || topology?.zones.first().filter(|_| name == group.name).map(String::as_str);
        let zone = zone_in_name(&name).or_else(first).map(str::to_owned);
        let mut labels = fixed_labels(group, &name);
        labels.extend(place_labels(zone.as_deref(), topology.and_then(|it| it.region.as_deref())));
        labels.extend(group.labels.clone());
        Self { name, zone, labels, taints: taints(group), ..Self::default() }
    }

    /// With what others have added to its Node.
    pub fn found(mut self, node: &Node) -> Self {
        self.labels = node.labels().clone().into_iter().chain(self.labels).collect();
        let taints = node.spec.iter().flat_map(|spec| spec.taints.iter().flatten());
        // Those of the control plane pass by themselves.
        self.taints.extend(taints.filter(|taint| !taint.key.starts_with("node.kubernetes.io/")).cloned());
        self.is_cordoned = is_cordoned_by_others(node);
        self.allocatable = node.status.as_ref().and_then(|it| it.allocatable.as_ref()).map(amounts).unwrap_or_default();
        self
    }

    pub fn is_open(&self) -> bool {
        !self.is_cordoned && !self.is_retired
    }

    pub fn is_selected_by(&self, needs: &Needs) -> bool {
        self.is_open() && needs.selection.mismatch(&self.name, &self.labels).is_none()
    }

    pub fn suits(&self, needs: &Needs) -> bool {
        self.is_selected_by(needs) && self.taints.iter().all(|taint| needs.tolerates(taint))
    }

    pub fn has_room_for(&self, needs: &Needs) -> bool {
        let free = |name| amount(&self.allocatable, name).saturating_sub(amount(&self.usage.requests, name));
        needs.requests.iter().all(|(name, wanted)| *wanted <= free(name))
    }

    pub fn is_surplus(&self) -> bool {
        self.usage.all == 0 && (self.is_retired || self.is_extra && !self.is_reserved)
    }
}

pub(super) fn fixed_labels(group: &VirtualNode, name: &str) -> Labels {
    // The end of a name is what tells a group's Nodes apart.
    let value = |name: &str| name[name.ceil_char_boundary(name.len().saturating_sub(MAX_LABEL_VALUE))..].to_owned();
    let labels = [
        (HOSTNAME_LABEL, value(name)),
        (GROUP_LABEL, value(&group.name)),
        (OS_LABEL, group.os.as_str().into()),
        ("kubernetes.io/arch", group.architecture.as_str().into()),
        ("type", "virtual-kubelet".into()),
        ("node.kubernetes.io/exclude-from-external-load-balancers", "true".into()),
    ];
    labels.into_iter().map(|(key, value)| (key.to_owned(), value.trim_matches(['-', '.']).to_owned())).collect()
}

pub(super) fn place_labels(zone: Option<&str>, region: Option<&str>) -> Labels {
    let labels = [(ZONE_LABELS[0], zone), (ZONE_LABELS[2], zone), (REGION_LABEL, region)];
    labels.into_iter().filter_map(|(key, value)| Some((key.to_owned(), value?.to_owned()))).collect()
}

pub(super) fn taints(group: &VirtualNode) -> Vec<Taint> {
    let mac = (group.os == OperatingSystem::Darwin).then(mac_taint);
    [taint("virtual-kubelet.io/provider", "solopod")].into_iter().chain(mac).collect()
}

/// Most Linux pods name no operating system, so only a taint keeps them off a Mac.
pub(super) fn mac_taint() -> Taint {
    taint("solopod.io/os", OperatingSystem::Darwin.as_str())
}

fn taint(key: &str, value: &str) -> Taint {
    Taint { key: key.into(), value: Some(value.into()), effect: "NoSchedule".into(), ..Taint::default() }
}
