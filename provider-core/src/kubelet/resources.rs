//! Lists of resources, and what a virtual node offers.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::PodSpec;
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;

use crate::pod::requests::{effective, requested};
use crate::{ParsedQuantity, VirtualNode};

pub(super) type Resources = BTreeMap<String, Quantity>;
/// In thousandths.
pub(super) type Amounts = BTreeMap<String, u64>;

const GIB: u64 = 1 << 30;
/// DNS autoscalers go by the cluster's CPUs, so a Node without pods has few.
pub(super) const IDLE_CPUS: u64 = 64;

/// The least that a Node with this many CPUs has.
pub(super) fn least(cpus: u64) -> Amounts {
    let units = [
        ("cpu", cpus),
        ("memory", cpus * 16 * GIB),
        ("ephemeral-storage", cpus * 256 * GIB),
        ("pods", 1024),
        ("nvidia.com/gpu", cpus / 2),
        ("amd.com/gpu", cpus / 2),
        ("aws.amazon.com/neuron", cpus / 2),
        // A webhook adds this request to pods that have their own security groups, wherever they will run.
        ("vpc.amazonaws.com/pod-eni", 1024),
    ];
    units.into_iter().map(|(name, units)| (name.to_owned(), units * 1000)).collect()
}

pub(super) fn idle_capacity(node: &VirtualNode) -> Resources {
    quantities(&least(IDLE_CPUS)).into_iter().chain(node.capacity.clone()).collect()
}

pub(super) fn amounts(resources: &Resources) -> Amounts {
    let parse =
        |(name, quantity): (&String, _)| Some((name.clone(), ParsedQuantity::try_from(quantity).ok()?.millis()));
    resources.iter().filter_map(parse).collect()
}

pub(super) fn quantities(amounts: &Amounts) -> Resources {
    let spell = |millis: u64| match millis {
        _ if millis > 0 && millis.is_multiple_of(GIB * 1000) => format!("{}Gi", millis / GIB / 1000),
        _ if millis.is_multiple_of(1000) => (millis / 1000).to_string(),
        _ => format!("{millis}m"),
    };
    amounts.iter().map(|(name, millis)| (name.clone(), Quantity(spell(*millis)))).collect()
}

/// What the scheduler counts for a pod.
pub(super) fn requests(spec: &PodSpec) -> Amounts {
    let containers = spec.init_containers.iter().flatten().chain(&spec.containers);
    let lists = containers.map(|it| &it.resources).chain([&spec.resources]).flatten().flat_map(|it| &it.requests);
    let names = lists.chain(&spec.overhead).flat_map(BTreeMap::keys);
    let amounts = names.filter_map(|name| Some((name.clone(), effective(spec, name, requested).ok()?.millis())));
    amounts.filter(|(_, amount)| *amount > 0).chain([("pods".to_owned(), 1000)]).collect()
}

pub(super) fn amount(amounts: &Amounts, resource: &str) -> u64 {
    amounts.get(resource).copied().unwrap_or(0)
}

pub(super) fn add(total: &mut Amounts, more: &Amounts) {
    for (name, more) in more {
        let sum = amount(total, name).saturating_add(*more);
        total.insert(name.clone(), sum);
    }
}

/// Whether `list` has each amount of `wanted`, however it is spelled: the API server rewrites `1000` as `1k`.
pub(super) fn includes(list: Option<&Resources>, wanted: &Resources) -> bool {
    wanted.iter().all(|(name, wanted)| {
        list.and_then(|list| list.get(name))
            .is_some_and(|found| ParsedQuantity::try_from(found) == ParsedQuantity::try_from(wanted))
    })
}
