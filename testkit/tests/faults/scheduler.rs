//! Stands in for the scheduler, for pods that must each have a Node to themselves.

use std::sync::Arc;

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use provider_core::pod::{is_terminal, node_name};
use serde_json::{Value, json};

use crate::api::{self, Key};
use crate::world::World;

pub const ZONE_LABEL: &str = "topology.kubernetes.io/zone";

/// Tries until the pod is bound or gone. A binding arrives a while after the choice.
pub fn schedule(world: &Arc<World>, name: String, uid: String) {
    let key = Key::pod(&name);
    let Some(pod) = world.api.pod(&key).filter(|pod| is_waiting(pod, &uid)) else { return };
    let pods = world.api.pods();
    let suits = |node: &Arc<Value>| {
        let zone = pod.spec.as_ref().and_then(|spec| spec.node_selector.as_ref()?.get(ZONE_LABEL));
        node["spec"]["unschedulable"] != true
            && zone.is_none_or(|zone| node["metadata"]["labels"][ZONE_LABEL] == **zone)
            && pods.iter().all(|other| is_terminal(other) || node["metadata"]["name"] != node_name(other))
    };
    let Some(node) = world.dice.pick(world.api.virtual_nodes().into_iter().filter(suits)) else {
        if pod.status.as_ref().is_none_or(|status| status.conditions.is_none()) {
            let condition = json!({"type": "PodScheduled", "status": "False", "reason": "Unschedulable"});
            api::edit(world, &key, &json!({"status": {"conditions": [condition]}}));
        }
        return world.after(world.dice.millis(1000..10_000), move |world| schedule(world, name, uid));
    };
    world.after(world.dice.millis(0..2000), move |world| {
        if world.api.pod(&key).is_some_and(|pod| is_waiting(&pod, &uid)) {
            let binding = json!({"spec": {"nodeName": node["metadata"]["name"]}, "status": {"conditions": null}});
            api::edit(world, &key, &binding);
        }
    });
}

fn is_waiting(pod: &Pod, uid: &str) -> bool {
    pod.uid().as_deref() == Some(uid) && node_name(pod).is_empty() && !is_terminal(pod)
}

/// An operator deletes one of the virtual Nodes.
pub fn delete_node(world: &Arc<World>) {
    if let Some(node) = world.dice.pick(world.api.virtual_nodes()) {
        let name = node["metadata"]["name"].as_str().unwrap();
        world.journal.note("user", format_args!("deletes the Node {name}"));
        api::delete(world, &Key::new("nodes", "", name), &json!({})).unwrap();
    }
}
