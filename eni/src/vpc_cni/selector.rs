//! Selects the nodes for which the VPC CNI asks for a trunk.

use std::collections::BTreeMap;
use std::time::Duration;

use async_trait::async_trait;
use futures::stream::{self, BoxStream};
use futures::{Stream, StreamExt};
use k8s_openapi::api::core::v1::{Node, ObjectReference};
use kube::api::{ApiResource, DynamicObject, ListParams, ObjectMeta, PostParams};
use kube::{Api, Client, Resource, ResourceExt};
use parking_lot::Mutex;
use provider_core::events::Cause;
use provider_core::node::{AffectedNodes, CustomNetwork, NodeSelector, ObjectStore, Selection};
use provider_core::{BoxError, Change, IdError, Watch};
use serde::de::DeserializeOwned;
use tokio::time::timeout;

use super::resources::{CniFeature, CniNode, CniNodeSpec, EniConfig, EniConfigSpec};

const MANAGED_LABEL: &str = "vpc.amazonaws.com/has-trunk-attached";
const ENI_CONFIG_LABEL: &str = "vpc.amazonaws.com/eniConfig";
const MANAGED_FEATURE: &str = "SecurityGroupsForPods";
const ENI_CONFIG_FEATURE: &str = "CustomNetworking";
const REQUEST_LIMIT: Duration = Duration::from_secs(15);

/// Selects a node by its label or its `CNINode`. The two custom resources need not be installed.
pub(crate) struct VpcCniSelector {
    client: Client,
    objects: Mutex<CniObjects>,
}

#[derive(Debug, thiserror::Error)]
#[error("cannot create the node's CNINode")]
struct CreateError(#[source] BoxError);

impl VpcCniSelector {
    pub(crate) fn new(client: Client) -> Self {
        Self { client, objects: Mutex::default() }
    }

    /// The changes to a kind, with `None` in place of a failure that is due to its not being installed.
    fn changes<K, T>(&self) -> impl Stream<Item = Option<Change<(String, Parsed<T>)>>>
    where
        K: Resource<DynamicType = ()>,
        T: DeserializeOwned + Default + Send + 'static,
    {
        let api = Api::<DynamicObject>::all_with(self.client.clone(), &ApiResource::erase::<K>(&()));
        Watch::new(api.clone(), None, parse).into_stream().then(move |change| {
            let api = matches!(change, Change::Failed(_)).then(|| api.clone());
            async move {
                let Some(api) = api else { return Some(change) };
                let listed = timeout(REQUEST_LIMIT, api.list(&ListParams::default().limit(1))).await;
                (!matches!(listed, Ok(Err(kube::Error::Api(status))) if status.code == 404)).then_some(change)
            }
        })
    }
}

#[async_trait]
impl NodeSelector for VpcCniSelector {
    fn select(&self, name: &str, labels: &BTreeMap<String, String>) -> Selection {
        self.objects.lock().select(name, labels).unwrap_or_else(Selection::Invalid)
    }

    fn watch(&self) -> BoxStream<'_, AffectedNodes> {
        let eni_configs = self.changes::<EniConfig, _>().map(|change| {
            let changed = self.objects.lock().eni_configs.apply(change.unwrap_or(Change::Listed(vec![])), "ENIConfigs");
            if changed.is_empty() { AffectedNodes::Named(changed) } else { AffectedNodes::All }
        });
        let cni_nodes = self.changes::<CniNode, _>().map(|change| {
            let mut objects = self.objects.lock();
            let is_newly_installed = matches!(change, Some(Change::Listed(_))) && !objects.has_cni_node_kind;
            objects.has_cni_node_kind |= is_newly_installed;
            let changed = objects.cni_nodes.apply(change.unwrap_or(Change::Listed(vec![])), "CNINodes");
            if is_newly_installed { AffectedNodes::All } else { AffectedNodes::Named(changed) }
        });
        stream::select(eni_configs, cni_nodes).boxed()
    }

    fn is_synced(&self) -> bool {
        let objects = self.objects.lock();
        objects.cni_nodes.is_synced() && objects.eni_configs.is_synced()
    }

    /// The VPC CNI edits a node's `CNINode`, but leaves it to the controller to make one.
    fn needs_set_up(&self, name: &str) -> bool {
        let objects = self.objects.lock();
        objects.has_cni_node_kind && objects.cni_nodes.get(name).is_none()
    }

    async fn set_up(&self, node: &ObjectReference) -> Result<(), BoxError> {
        let metadata = ObjectMeta { name: node.name.clone(), uid: node.uid.clone(), ..ObjectMeta::default() };
        let node = Node { metadata, ..Node::default() };
        let mut object = CniNode::new(&node.name_any(), CniNodeSpec::default());
        object.owner_references_mut().extend(node.controller_owner_ref(&()));
        let api = Api::<CniNode>::all(self.client.clone());
        let created = timeout(REQUEST_LIMIT, api.create(&PostParams::default(), &object)).await;
        match created.map_err(|elapsed| CreateError(elapsed.into()))? {
            Err(kube::Error::Api(status)) if status.code == 409 => Ok(()),
            created => Ok(created.map(drop).map_err(|error| CreateError(error.into()))?),
        }
    }
}

/// A custom resource's spec, or why it cannot be read. One bad object must not fail the list of all.
type Parsed<T> = Result<T, String>;

fn parse<T: DeserializeOwned + Default>(mut object: DynamicObject) -> (String, Parsed<T>) {
    let spec = object.data.get_mut("spec").map(serde_json::Value::take).unwrap_or_default();
    let spec = serde_json::from_value::<Option<T>>(spec).map(Option::unwrap_or_default);
    (object.name_any(), spec.map_err(|error| error.to_string()))
}

#[derive(Default)]
struct CniObjects {
    cni_nodes: ObjectStore<Parsed<CniNodeSpec>>,
    eni_configs: ObjectStore<Parsed<EniConfigSpec>>,
    has_cni_node_kind: bool,
}

impl CniObjects {
    fn select(&self, name: &str, labels: &BTreeMap<String, String>) -> Result<Selection, Cause> {
        let features: &[CniFeature] = match self.cni_nodes.get(name) {
            Some(Ok(spec)) => &spec.features,
            Some(Err(error)) => return Err(Cause::new("InvalidCNINode", format!("The CNINode is malformed: {error}"))),
            None => &[],
        };
        let feature = |name: &str| features.iter().find(|feature| feature.name == name);
        if !labels.contains_key(MANAGED_LABEL) && feature(MANAGED_FEATURE).is_none() {
            return Ok(Selection::Unmanaged);
        }
        let config = labels.get(ENI_CONFIG_LABEL).or(feature(ENI_CONFIG_FEATURE).map(|feature| &feature.value));
        let network = config.filter(|name| !name.is_empty()).map(|name| {
            let unusable = |why| Cause::new("InvalidENIConfig", format!("The ENIConfig {name} cannot be used: {why}"));
            self.network(name).map_err(unusable)
        });
        Ok(Selection::Managed(network.transpose()?))
    }

    fn network(&self, name: &str) -> Result<CustomNetwork, String> {
        let spec = self.eni_configs.get(name).ok_or("it does not exist")?.as_ref()?;
        let checked = || -> Result<_, IdError> {
            let groups = spec.security_groups.iter().map(|id| id.parse()).collect::<Result<_, _>>()?;
            Ok(CustomNetwork { subnet: spec.subnet.parse()?, groups })
        };
        checked().map_err(|error| error.to_string())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn listed<T: DeserializeOwned + Default>(name: &str, spec: Value) -> Change<(String, Parsed<T>)> {
        Change::Listed(vec![parse(
            serde_json::from_value(json!({ "metadata": { "name": name }, "spec": spec })).unwrap(),
        )])
    }

    fn select(labels: Value, features: Value, config: Value) -> Result<Selection, Cause> {
        let mut objects = CniObjects::default();
        objects.cni_nodes.apply(listed("n", json!({ "features": features })), "CNINodes");
        objects.eni_configs.apply(listed("c", config), "ENIConfigs");
        objects.select("n", &serde_json::from_value(labels).unwrap())
    }

    #[test]
    fn the_label_or_the_feature_makes_a_node_managed() {
        let managed = Ok(Selection::Managed(None));
        assert_eq!(select(json!({}), json!([]), json!({})), Ok(Selection::Unmanaged));
        assert_eq!(select(json!({ MANAGED_LABEL: "false" }), json!([]), json!({})), managed);
        assert_eq!(select(json!({}), json!([{ "name": MANAGED_FEATURE }]), json!({})), managed);
    }

    #[test]
    fn the_label_names_the_eni_config_before_the_feature_does() {
        let network = CustomNetwork { subnet: "subnet-2".parse().unwrap(), groups: vec!["sg-2".parse().unwrap()] };
        let expected = Ok(Selection::Managed(Some(network)));
        let config = json!({ "subnet": "subnet-2", "securityGroups": ["sg-2"] });
        let features = |name| json!([{ "name": MANAGED_FEATURE }, { "name": ENI_CONFIG_FEATURE, "value": name }]);
        assert_eq!(select(json!({}), features("c"), config.clone()), expected);
        assert_eq!(select(json!({ ENI_CONFIG_LABEL: "c" }), features("other"), config), expected);
    }

    #[test]
    fn a_malformed_object_is_named_in_the_warning() {
        let uses = |name| json!({ MANAGED_LABEL: "true", ENI_CONFIG_LABEL: name });
        for (found, reason, part) in [
            (select(uses(""), json!(7), json!({})), "InvalidCNINode", "invalid type"),
            (select(uses("other"), json!([]), json!({})), "InvalidENIConfig", "does not exist"),
            (select(uses("c"), json!([]), json!({ "subnet": 7 })), "InvalidENIConfig", "invalid type"),
            (select(uses("c"), json!([]), json!({ "subnet": "sg-1" })), "InvalidENIConfig", "not a subnet id"),
        ] {
            assert!(matches!(&found, Err(it) if it.reason == reason && it.message.contains(part)), "{found:?}");
        }
    }
}
