//! The labels by which a pod chooses its instance's type and capacity type.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::api::core::v1::Pod;
use provider_core::pod::selection::NodeSelection;
use provider_core::{NodeTopology, OperatingSystem, ParsedQuantity, SubnetId, VirtualNode};

use super::sizing::GPU_RESOURCES;
use crate::ec2::{CapacityType, EBS_DRIVER, InstanceType};

const TYPE_LABELS: [&str; 2] = ["node.kubernetes.io/instance-type", "beta.kubernetes.io/instance-type"];
/// Each with its words for On-Demand and Spot.
const CAPACITY_TYPE_LABELS: [(&str, &str, &str); 2] =
    [("karpenter.sh/capacity-type", "on-demand", "spot"), ("eks.amazonaws.com/capacityType", "ON_DEMAND", "SPOT")];
/// The same as on the driver's own nodes. For a claim that binds at once, it takes the keys from any one Node.
const EBS_TOPOLOGY_KEYS: [&str; 3] =
    ["kubernetes.io/os", "topology.ebs.csi.aws.com/zone", "topology.kubernetes.io/zone"];

pub(super) struct Selectors<'a> {
    selection: NodeSelection,
    node: &'a VirtualNode,
}

impl<'a> Selectors<'a> {
    pub fn of(pod: &Pod, node: &'a VirtualNode) -> Self {
        Self { selection: pod.spec.as_ref().map(NodeSelection::of).unwrap_or_default(), node }
    }

    pub fn allow_type(&self, name: &str) -> bool {
        TYPE_LABELS.iter().all(|key| self.allow(key, name))
    }

    pub fn allow_capacity_type(&self, wanted: CapacityType) -> bool {
        let allow =
            |&(key, on_demand, spot)| self.allow(key, if wanted == CapacityType::Spot { spot } else { on_demand });
        CAPACITY_TYPE_LABELS.iter().all(allow)
    }

    /// A label that the settings give the Nodes only picks the Node.
    fn allow(&self, key: &str, value: &str) -> bool {
        self.node.labels.contains_key(key) || self.selection.allows(key, value)
    }
}

/// The zones of a node's subnets, in their order.
pub(super) fn zones_of<'a>(
    node: &'a VirtualNode,
    zones: &'a BTreeMap<SubnetId, String>,
) -> impl Iterator<Item = &'a String> {
    let mut seen = BTreeSet::new();
    node.subnets.iter().filter_map(|subnet| zones.get(subnet)).filter(move |zone| seen.insert(*zone))
}

pub(crate) fn topology(node: &VirtualNode, zones: &BTreeMap<SubnetId, String>, types: &[InstanceType]) -> NodeTopology {
    let types = || types.iter().filter(|it| (it.architecture, it.os) == (node.architecture, node.os));
    let mut topology = NodeTopology::default();
    topology.zones = zones_of(node, zones).cloned().collect();
    topology.region = topology.zones.first().and_then(|zone| region_of(zone)).map(str::to_owned);
    let names = TYPE_LABELS.map(|key| (key.to_owned(), types().map(|it| it.name.clone()).collect()));
    let markets =
        CAPACITY_TYPE_LABELS.map(|(key, on_demand, spot)| (key.to_owned(), [on_demand.into(), spot.into()].into()));
    topology.selectable_labels = names.into_iter().chain(markets).collect();
    let most =
        |amount: &dyn Fn(&InstanceType) -> u64| ParsedQuantity::from_units(types().map(amount).max().unwrap_or(0));
    let gpus =
        GPU_RESOURCES.map(|(name, maker)| (name, most(&|it| if it.gpu_maker == maker { it.gpus.into() } else { 0 })));
    let largest = [("cpu", most(&|it| it.vcpus.into())), ("memory", most(&|it| it.memory_mib << 20))];
    topology.largest = largest.into_iter().chain(gpus).map(|(name, amount)| (name.to_owned(), amount)).collect();
    if node.os == OperatingSystem::Linux && !topology.zones.is_empty() {
        topology.csi_drivers.insert(EBS_DRIVER.into(), EBS_TOPOLOGY_KEYS.map(String::from).into());
    }
    topology
}

/// A region's name ends with the first number in its zones' names.
fn region_of(zone: &str) -> Option<&str> {
    let number = zone.find(|c: char| c.is_ascii_digit())?;
    zone.get(..number + zone[number..].find(|c: char| !c.is_ascii_digit())?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_zone_of_any_kind_gives_its_region() {
        let regions = ["us-east-1a", "us-gov-west-1b", "us-west-2-lax-1a", "zone"].map(region_of);
        assert_eq!(regions, [Some("us-east-1"), Some("us-gov-west-1"), Some("us-west-2"), None]);
    }
}
