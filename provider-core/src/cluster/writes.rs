//! A context's single requests.

use std::collections::BTreeMap;
use std::fmt::{self, Debug};
use std::time::Duration;

use http::HeaderValue;
use k8s_openapi::NamespaceResourceScope;
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::api::{DeleteParams, Patch, PatchParams, PostParams};
use kube::core::{Request, Status};
use kube::{Api, Client, Resource, ResourceExt};
use rand::distr::{Alphanumeric, SampleString};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::json;

use super::{ClusterError, Owner};
use crate::requests::{delete_exactly, within};
use crate::stats::Summary;

/// Longer than the 30 seconds that admission webhooks may take.
const TIME_LIMIT: Duration = Duration::from_secs(45);
/// Generated names fit in a label, and are random enough that a clash needs no retry.
const GENERATED_PREFIX: usize = 53;
const GENERATED_SUFFIX: usize = 10;

pub(super) trait Namespaced:
    Resource<DynamicType = (), Scope = NamespaceResourceScope> + Clone + Debug + Serialize + DeserializeOwned
{
}

impl<K> Namespaced for K where
    K: Resource<DynamicType = (), Scope = NamespaceResourceScope> + Clone + Debug + Serialize + DeserializeOwned
{
}

/// An object to act on, with a namespace and a name that are safe in a URL.
#[derive(Clone)]
pub(super) struct Target {
    namespace: String,
    name: String,
    pub(super) uid: Option<String>,
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.namespace, self.name)
    }
}

#[derive(Clone)]
pub(super) struct Writes {
    pub(super) client: Client,
    pub(super) default_namespace: String,
}

impl Writes {
    pub(super) fn namespace_of(&self, object: &impl Resource) -> String {
        object.namespace().filter(|name| !name.is_empty()).unwrap_or_else(|| self.default_namespace.clone())
    }

    pub(super) fn target(&self, object: &impl Resource) -> Result<Target, ClusterError> {
        let (namespace, name) = (self.namespace_of(object), object.meta().name.clone().unwrap_or_default());
        check_name(&namespace)?;
        check_name(&name)?;
        Ok(Target { namespace, name, uid: object.uid() })
    }

    fn api<K: Namespaced>(&self, target: &Target) -> Api<K> {
        Api::namespaced(self.client.clone(), &target.namespace)
    }

    /// Settles the namespace and the name here, as reads must know a submitted pod before the API server answers.
    pub(super) fn complete(&self, object: &mut impl Resource) {
        let namespace = self.namespace_of(object);
        let meta = object.meta_mut();
        meta.namespace = Some(namespace);
        if let (None | Some(""), Some(prefix)) = (meta.name.as_deref(), &meta.generate_name) {
            let suffix = Alphanumeric.sample_string(&mut rand::rng(), GENERATED_SUFFIX).to_ascii_lowercase();
            meta.name = Some(prefix.chars().take(GENERATED_PREFIX).chain(suffix.chars()).collect());
        }
    }

    pub(super) async fn create<K: Namespaced>(&self, mut object: K, owner: Option<&Owner>) -> Result<K, ClusterError> {
        self.complete(&mut object);
        let target = self.target(&object)?;
        let mut action = format!("create {} {target}", K::kind(&()));
        let mut headers = http::HeaderMap::new();
        if let Some(Owner { user, groups }) = owner {
            action = format!("{action} as {user}");
            headers.append("impersonate-user", identity_header(user)?);
            for group in groups {
                headers.append("impersonate-group", identity_header(group)?);
            }
        }
        send(action, async {
            let body = serde_json::to_vec(&object).map_err(kube::Error::SerdeError)?;
            let request = Request::new(K::url_path(&(), Some(&target.namespace))).create(&PostParams::default(), body);
            let mut request = request.map_err(kube::Error::BuildRequest)?;
            request.headers_mut().extend(headers);
            self.client.request(request).await
        })
        .await
    }

    /// Returns the object if the API server sent it back, as it does with one that takes time to go.
    pub(super) async fn delete<K: Namespaced>(
        &self,
        target: &Target,
        params: DeleteParams,
    ) -> Result<Option<K>, ClusterError> {
        let action = format!("delete {} {target}", K::kind(&()));
        send(action, delete_exactly(&self.api(target), &target.name, target.uid.clone(), params)).await
    }

    /// `None` if it is gone.
    pub(super) async fn reread(&self, target: &Target) -> Result<Option<Pod>, ClusterError> {
        let found = send(format!("read Pod {target}"), self.api::<Pod>(target).get_opt(&target.name)).await?;
        Ok(found.filter(|pod| pod.metadata.uid == target.uid))
    }

    pub(super) async fn annotate(
        &self,
        target: &Target,
        annotations: BTreeMap<String, String>,
    ) -> Result<(), ClusterError> {
        let mut patch = json!({ "metadata": { "annotations": annotations } });
        if let Some(uid) = &target.uid {
            // A UID cannot change, so the patch fails on a later pod of this name.
            patch["metadata"]["uid"] = json!(uid);
        }
        let was_found = send(format!("annotate Pod {target}"), async {
            match self.api::<Pod>(target).patch(&target.name, &PatchParams::default(), &Patch::Merge(patch)).await {
                Err(kube::Error::Api(status)) if status.code == 404 || blames_uid(&status) => Ok(false),
                result => result.map(|_| true),
            }
        });
        was_found.await?.then_some(()).ok_or_else(|| ClusterError::Gone(target.to_string()))
    }

    pub(super) async fn node_stats(&self, node: &str) -> Result<Summary, ClusterError> {
        check_name(node)?;
        send(format!("read the stats of node {node}"), async {
            let request = Request::new(Node::url_path(&(), None)).get_subresource("proxy/stats/summary", node);
            self.client.request(request.map_err(kube::Error::BuildRequest)?).await
        })
        .await
    }
}

async fn send<T>(action: String, request: impl Future<Output = kube::Result<T>>) -> Result<T, ClusterError> {
    within(TIME_LIMIT, request).await.map_err(|error| ClusterError::request(action, error))
}

fn blames_uid(status: &Status) -> bool {
    status.details.iter().flat_map(|details| &details.causes).any(|cause| cause.field == "metadata.uid")
}

fn check_name(name: &str) -> Result<(), ClusterError> {
    let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-.".contains(&byte));
    if is_plain && name.len() <= 253 && name.starts_with(|first: char| first.is_ascii_alphanumeric()) {
        return Ok(());
    }
    Err(ClusterError::Invalid(format!("{:?} is not a Kubernetes name", name.chars().take(254).collect::<String>())))
}

/// HTTP drops outer spaces, and the API server takes an empty user for no impersonation at all.
fn identity_header(name: &str) -> Result<HeaderValue, ClusterError> {
    let header = HeaderValue::from_bytes(name.as_bytes()).ok().filter(|_| !name.is_empty() && name.trim() == name);
    header.ok_or_else(|| ClusterError::Invalid(format!("{name:?} is not the name of a user or a group")))
}
