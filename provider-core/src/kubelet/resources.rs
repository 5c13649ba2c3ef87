//! Lists of resources, and what a virtual node offers.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::api::resource::Quantity;

use crate::{ParsedQuantity, VirtualNode};

pub(super) type Resources = BTreeMap<String, Quantity>;

const DEFAULT_CAPACITY: [(&str, &str); 8] = [
    ("pods", "10k"),
    ("cpu", "100k"),
    ("memory", "800Ti"),
    ("ephemeral-storage", "4Pi"),
    ("nvidia.com/gpu", "10k"),
    ("amd.com/gpu", "10k"),
    ("aws.amazon.com/neuron", "10k"),
    // A webhook adds this request to pods that have their own security groups, wherever they will run.
    ("vpc.amazonaws.com/pod-eni", "10k"),
];

pub(super) fn capacity(node: &VirtualNode) -> Resources {
    let defaults = DEFAULT_CAPACITY.map(|(name, amount)| (name.to_owned(), Quantity(amount.into())));
    defaults.into_iter().chain(node.capacity.clone()).collect()
}

/// Whether `list` has each amount of `wanted`, however it is spelled: the API server rewrites `1000` as `1k`.
pub(super) fn includes(list: Option<&Resources>, wanted: &Resources) -> bool {
    wanted.iter().all(|(name, wanted)| {
        list.and_then(|list| list.get(name))
            .is_some_and(|found| ParsedQuantity::try_from(found) == ParsedQuantity::try_from(wanted))
    })
}
