//! The DaemonSets that a class names, and what they add to its instances.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use futures::stream::BoxStream;
use k8s_openapi::api::core::v1::Pod;
use provider_core::{OperatingSystem, VirtualNode};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::resolved::ClassError;
use super::sizing::Requests;
use super::spec::InstanceClassSpec;
use crate::boot_script::Runtime;

/// A DaemonSet of the cluster.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct DaemonSetName {
    /// Its namespace.
    #[schemars(length(max = 63), regex(pattern = "^[a-z0-9-]+$"))]
    pub namespace: String,
    /// Its name.
    #[schemars(length(max = 253), regex(pattern = "^[a-z0-9][a-z0-9.-]*$"))]
    pub name: String,
}

impl fmt::Display for DaemonSetName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.namespace, self.name)
    }
}

/// One revision of a DaemonSet's template.
#[derive(Debug, PartialEq)]
pub(crate) struct Template {
    pub revision: String,
    /// As the API server's admission makes it.
    pub pod: Pod,
}

/// The template, or why there is none that can run.
pub(crate) type Lookup = Result<Arc<Template>, String>;

/// One that has not been read yet is missing.
pub(crate) type KnownDaemonSets = BTreeMap<DaemonSetName, Lookup>;

pub(crate) trait DaemonSetSource: Send + Sync {
    /// At first, and after each change.
    fn watch(&self, name: &DaemonSetName) -> BoxStream<'static, Lookup>;
}

/// The class with its DaemonSets' needs in its overhead, and their images among those of its pool.
pub(crate) fn with_daemon_sets(
    spec: &Arc<InstanceClassSpec>,
    node: &VirtualNode,
    known: &KnownDaemonSets,
) -> Result<Arc<InstanceClassSpec>, ClassError> {
    let mut spec = spec.clone();
    for name in &spec.daemon_sets.clone() {
        let unusable = |why: &dyn fmt::Display| ClassError::DaemonSetUnusable(Some(format!("DaemonSet {name}: {why}")));
        if node.os != OperatingSystem::Linux {
            return Err(ClassError::NotForNode(format!("daemonSets need Linux, which node {} lacks", node.name)));
        } else if spec.runtime == Some(Runtime::Process) {
            return Err(unusable(&"it needs the runtime Container"));
        }
        let template =
            known.get(name).ok_or(ClassError::DaemonSetUnusable(None))?.as_ref().map_err(|why| unusable(why))?;
        let Some(pod) = &template.pod.spec else { continue };
        let (needs, class) = (Requests::of(pod).map_err(|why| unusable(&why))?, Arc::make_mut(&mut spec));
        let add = |sum: &mut u32, more: u64| *sum = sum.saturating_add(more.try_into().unwrap_or(u32::MAX));
        add(&mut class.overhead.cpu_millis, needs.cpu_millis);
        add(&mut class.overhead.memory_mib, needs.peak_memory_mib);
        // A pool's members have no pull secret.
        if pod.image_pull_secrets.as_ref().is_none_or(Vec::is_empty) {
            let containers = pod.init_containers.iter().flatten().chain(&pod.containers);
            let pulled = containers.filter(|it| it.image_pull_policy.as_deref() != Some("Never"));
            for image in pulled.filter_map(|it| it.image.as_ref()) {
                if !class.warm_pool.images.contains(image) {
                    class.warm_pool.images.push(image.clone());
                }
            }
        }
    }
    Ok(spec)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::class::tests::{settings, spec};

    #[test]
    fn daemon_sets_count_in_the_overhead_and_are_pulled_ahead_unless_they_need_a_secret() {
        let names = json!([{"namespace": "n", "name": "open"}, {"namespace": "n", "name": "private"}]);
        let (class, node) = (Arc::new(spec(json!({"daemonSets": names}))), &settings().nodes[0]);
        let template = |image, secrets| {
            let resources = json!({"requests": {"cpu": "100m", "memory": "10Mi"}, "limits": {"memory": "64Mi"}});
            let pod = json!({"containers": [{"name": "c", "image": image, "resources": resources}], "imagePullSecrets": secrets});
            Ok(Arc::new(Template { revision: "1".into(), pod: serde_json::from_value(json!({"spec": pod})).unwrap() }))
        };
        let mut known = KnownDaemonSets::from([(class.daemon_sets[0].clone(), template("a", json!([])))]);
        assert!(matches!(with_daemon_sets(&class, node, &known), Err(ClassError::DaemonSetUnusable(None))));

        known.insert(class.daemon_sets[1].clone(), template("b", json!([{"name": "login"}])));
        let grown = with_daemon_sets(&class, node, &known).unwrap();
        assert_eq!((grown.overhead.cpu_millis, grown.overhead.memory_mib), (50 + 200, 192 + 128));
        assert_eq!(grown.warm_pool.images, ["a"]);
        assert_eq!(with_daemon_sets(&grown, node, &known).unwrap().warm_pool.images, ["a"], "each is pulled once");
    }
}
