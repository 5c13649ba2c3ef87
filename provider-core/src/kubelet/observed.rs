//! A pod as the API server sent it, with the fields that this build's types would drop unseen.

use std::borrow::Cow;
use std::sync::Arc;

use k8s_openapi::NamespaceResourceScope;
use k8s_openapi::api::core::v1::Pod;
use kube::Resource;
use kube::api::ObjectMeta;
use serde::{Deserialize, Deserializer};
use serde_ignored::Path;

use crate::pod::Cause;

/// The fields of a spec that only the control plane reads, so that nothing below them matters to a node.
const NOT_FOR_NODES: [&str; 7] = [
    "affinity",
    "evictionResponders",
    "schedulingGates",
    "schedulingGroup",
    "tolerations",
    "topologySpreadConstraints",
    "workloadRef",
];

#[derive(Clone, Debug)]
pub(super) struct ObservedPod {
    pub pod: Arc<Pod>,
    pub unknown: UnknownFields,
}

/// Paths such as `spec.containers[0].field`.
#[derive(Clone, Debug, Default)]
pub(super) struct UnknownFields(Vec<String>);

impl UnknownFields {
    pub fn refusal(&self) -> Option<Cause> {
        self.refusal_below("spec")
    }

    pub fn refusal_of_ephemeral_container(&self, index: usize) -> Option<Cause> {
        self.refusal_below(&format!("spec.ephemeralContainers[{index}]"))
    }

    fn refusal_below(&self, parent: &str) -> Option<Cause> {
        let path = self.0.iter().find(|path| path.starts_with(parent))?;
        Some(Cause::new("Unsupported", format!("{path} is not supported on this node, which is older than that field")))
    }
}

impl From<Arc<Pod>> for ObservedPod {
    fn from(pod: Arc<Pod>) -> Self {
        Self { pod, unknown: UnknownFields::default() }
    }
}

impl<'de> Deserialize<'de> for ObservedPod {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let mut unknown = Vec::new();
        let mut pod: Pod = serde_ignored::deserialize(deserializer, |path| {
            let path = spell(&path);
            let top = path.strip_prefix("spec.").and_then(|rest| rest.split(['.', '[']).next());
            if top.is_some_and(|field| !NOT_FOR_NODES.contains(&field)) {
                unknown.push(path);
            }
        })?;
        pod.metadata.managed_fields = None;
        // Parsing leaves room for four in each list, and a Volume or Container takes kilobytes. A clone has none to spare.
        Ok(Self { pod: Arc::new(pod.clone()), unknown: UnknownFields(unknown) })
    }
}

fn spell(path: &Path<'_>) -> String {
    match path {
        Path::Root => String::new(),
        Path::Map { parent: Path::Root, key } => key.clone(),
        Path::Map { parent, key } => format!("{}.{key}", spell(parent)),
        Path::Seq { parent, index } => format!("{}[{index}]", spell(parent)),
        Path::Some { parent } | Path::NewtypeStruct { parent } | Path::NewtypeVariant { parent } => spell(parent),
    }
}

impl Resource for ObservedPod {
    type DynamicType = ();
    type Scope = NamespaceResourceScope;

    fn kind(kind: &()) -> Cow<'_, str> {
        Pod::kind(kind)
    }

    fn group(kind: &()) -> Cow<'_, str> {
        Pod::group(kind)
    }

    fn version(kind: &()) -> Cow<'_, str> {
        Pod::version(kind)
    }

    fn plural(kind: &()) -> Cow<'_, str> {
        Pod::plural(kind)
    }

    fn meta(&self) -> &ObjectMeta {
        &self.pod.metadata
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        &mut Arc::make_mut(&mut self.pod).metadata
    }
}

#[cfg(test)]
mod tests {
    use kube::core::WatchEvent;
    use serde_json::{Value, json};

    use super::*;

    fn unknown_in(spec: Value) -> UnknownFields {
        let pod = json!({"metadata": {"novel": 1}, "spec": spec, "status": {"novel": 1}});
        let event = serde_json::from_str(&json!({"type": "ADDED", "object": pod}).to_string()).unwrap();
        let WatchEvent::<ObservedPod>::Added(observed) = event else { panic!("{event:?}") };
        observed.unknown
    }

    #[test]
    fn a_field_that_a_node_would_have_to_act_on_is_named() {
        let mounts = json!([{"name": "v", "mountPath": "/v", "novel": {"a": 1}}]);
        let unknown = unknown_in(json!({"containers": [{"name": "a"}, {"name": "b", "volumeMounts": mounts}]}));
        assert!(unknown.refusal().unwrap().message.starts_with("spec.containers[1].volumeMounts[0].novel is not"));
        assert_eq!(unknown_in(json!({"tolerations": [{"novel": 1}], "affinity": {"novel": 1}})).refusal(), None);

        let unknown = unknown_in(json!({"ephemeralContainers": [{"name": "a"}, {"name": "b", "novel": true}]}));
        assert_eq!([0, 1].map(|index| unknown.refusal_of_ephemeral_container(index).is_some()), [false, true]);
    }
}
