//! Reads the DaemonSets that classes name.
//!
//! A template becomes a pod through a dry run of its creation. So it gets what admission gives the DaemonSet's pods on
//! ordinary nodes: defaults, its service account's token and pull secrets, and what webhooks add, as for IRSA.

use std::sync::Arc;
use std::time::Duration;

use aws_lc_rs::digest::{SHA256, digest};
use futures::StreamExt;
use futures::stream::{self, BoxStream};
use image_reference::Reference;
use k8s_openapi::api::apps::v1::{ControllerRevision, DaemonSet};
use k8s_openapi::api::core::v1::{Pod, PodSpec, PodTemplateSpec};
use kube::api::{ListParams, ObjectMeta, PostParams};
use kube::{Api, Client};
use provider_core::cloud::Backoff;
use provider_core::kubelet::SharedInputs;
use provider_core::{Watch, error_chain};
use serde_json::{Value, json};
use tokio::sync::Mutex;
use tokio::time::{Instant, timeout, timeout_at};

use crate::class::{DaemonSetName, DaemonSetSource, Lookup, Template};
use crate::refusal::refusal;

/// Admission may come to give another pod, as when the service account gets a role.
const ADMIT_EVERY: Duration = Duration::from_mins(5);
const RETRY: Backoff = Backoff::new(Duration::from_millis(500), Duration::from_secs(15));
const REQUEST_LIMIT: Duration = Duration::from_secs(30);
const TOKEN_VOLUME: &str = "kube-api-access";

#[derive(Debug, thiserror::Error)]
enum Failure {
    /// The API server or a webhook gave no answer.
    #[error("its pod is not admitted: {0}")]
    Passing(String),
    #[error("its pod is not admitted: {0}")]
    Refused(String),
    #[error("{0}")]
    Unusable(String),
}

type Revisions = Vec<(DaemonSetName, Arc<Template>)>;

/// The cluster's DaemonSets. Clones share it.
///
/// It lists and watches `daemonsets`, lists `controllerrevisions`, and creates `pods` in dry runs.
#[derive(Clone)]
pub struct DaemonSets {
    client: Client,
    pub(crate) inputs: SharedInputs,
    /// After a restart, thousands of pods may ask for the same few.
    earlier: Arc<Mutex<Revisions>>,
}

impl DaemonSets {
    /// Give `inputs` to `Kubelet::share_inputs` too.
    pub fn new(client: Client, inputs: SharedInputs) -> Self {
        Self { client, inputs, earlier: Arc::default() }
    }

    /// An earlier template, if the cluster still has it and it can still run.
    pub(crate) async fn revision(&self, name: &DaemonSetName, wanted: &str) -> Result<Option<Arc<Template>>, String> {
        let mut earlier = self.earlier.lock().await;
        if let Some((_, known)) = earlier.iter().find(|(own, it)| own == name && it.revision == wanted) {
            return Ok(Some(known.clone()));
        }
        let api = Api::<ControllerRevision>::namespaced(self.client.clone(), &name.namespace);
        let listed = request(api.list(&ListParams::default().match_any())).await.map_err(|it| it.to_string())?;
        let is_own = |it: &ControllerRevision| {
            it.metadata.owner_references.iter().flatten().any(|it| it.kind == "DaemonSet" && it.name == name.name)
        };
        let template_in = |it: ControllerRevision| template_of(&json!(it)["data"]);
        let found = listed.into_iter().filter(is_own).filter_map(template_in).find(|it| revision_of(it) == wanted);
        let Some(template) = found else { return Ok(None) };
        let admitted = match self.admit(name, &template).await {
            Err(Failure::Passing(why)) => return Err(why),
            admitted => admitted.ok(),
        };
        earlier.extend(admitted.clone().map(|template| (name.clone(), template)));
        Ok(admitted)
    }

    async fn admit(&self, name: &DaemonSetName, template: &PodTemplateSpec) -> Result<Arc<Template>, Failure> {
        let ObjectMeta { labels, annotations, .. } = template.metadata.clone().unwrap_or_default();
        let metadata =
            ObjectMeta { generate_name: Some(format!("{}-", name.name)), labels, annotations, ..Default::default() };
        let (api, asked) = (
            Api::namespaced(self.client.clone(), &name.namespace),
            Pod { metadata, spec: template.spec.clone(), status: None },
        );
        let admitted = request(api.create(&PostParams { dry_run: true, field_manager: None }, &asked)).await;
        let Pod { metadata: ObjectMeta { labels, annotations, namespace, .. }, spec, .. } = admitted?;
        let metadata = ObjectMeta { labels, annotations, namespace, ..ObjectMeta::default() };
        let pod = Pod { metadata, spec: spec.map(with_one_token_volume_name), status: None };
        match obstacle(&pod) {
            Some(why) => Err(Failure::Unusable(why)),
            None => Ok(Arc::new(Template { revision: revision_of(template), pod })),
        }
    }
}

impl DaemonSetSource for DaemonSets {
    fn watch(&self, name: &DaemonSetName) -> BoxStream<'static, Lookup> {
        let api = Api::<DaemonSet>::namespaced(self.client.clone(), &name.namespace);
        let watch = Watch::named(api, &name.name, |it| template_of(&json!(it)).unwrap_or_default());
        let (source, name, due) = (self.clone(), name.clone(), Instant::now() + ADMIT_EVERY);
        let follower =
            Follower { source, name, watch, template: None, last: None, due, backoff: RETRY, patient_until: due };
        stream::unfold(follower, async |mut follower| Some((follower.next().await, follower))).boxed()
    }
}

struct Follower {
    source: DaemonSets,
    name: DaemonSetName,
    watch: Watch<DaemonSet, PodTemplateSpec>,
    /// As the watch last showed it.
    template: Option<Result<PodTemplateSpec, String>>,
    last: Option<Lookup>,
    due: Instant,
    backoff: Backoff,
    /// Until then, no answer to the first admission is no verdict, which would end the class's warm pool.
    patient_until: Instant,
}

impl Follower {
    async fn next(&mut self) -> Lookup {
        loop {
            if let Ok(change) = timeout_at(self.due, self.watch.next()).await {
                let seen = match change.into_latest() {
                    Err(_) if matches!(self.template, Some(Ok(_))) => continue,
                    seen => seen.and_then(|it| it.ok_or_else(|| "it does not exist".into())),
                };
                if self.template.replace(seen) == self.template {
                    continue;
                }
            }
            self.due = Instant::now() + ADMIT_EVERY;
            let lookup = match self.template.clone() {
                None => continue,
                Some(Ok(template)) => match self.admit(&template).await {
                    Err(Failure::Passing(_)) if self.last.is_none() && Instant::now() < self.patient_until => continue,
                    admitted => admitted.map_err(|why| why.to_string()),
                },
                Some(Err(why)) => Err(why),
            };
            if self.last.replace(lookup.clone()) != self.last {
                return lookup;
            }
        }
    }

    /// A webhook that is down must not hold up a class whose DaemonSet has not changed.
    async fn admit(&mut self, template: &PodTemplateSpec) -> Result<Arc<Template>, Failure> {
        let admitted = self.source.admit(&self.name, template).await;
        match &admitted {
            Ok(_) => self.backoff = RETRY,
            Err(_) => self.due = Instant::now() + self.backoff.step(),
        }
        let known = self.last.clone().and_then(Result::ok).filter(|it| it.revision == revision_of(template));
        admitted.or_else(|why| known.ok_or(why))
    }
}

async fn request<T>(call: impl Future<Output = kube::Result<T>>) -> Result<T, Failure> {
    timeout(REQUEST_LIMIT, call).await.map_err(|late| Failure::Passing(late.to_string()))?.map_err(
        |error| match error {
            kube::Error::Api(status) if status.code < 500 && status.code != 429 => Failure::Refused(status.message),
            kube::Error::Api(status) => Failure::Passing(status.message),
            other => Failure::Passing(error_chain(&other)),
        },
    )
}

/// By way of JSON, as the fields on the way are optional in some versions of Kubernetes.
fn template_of(daemon_set: &Value) -> Option<PodTemplateSpec> {
    serde_json::from_value(daemon_set["spec"]["template"].clone()).ok()
}

fn revision_of(template: &PodTemplateSpec) -> String {
    hex::encode(&digest(&SHA256, json!(template).to_string().as_bytes()).as_ref()[..8])
}

/// Admission draws a new name each time, and a running container would keep the volume of the old one.
fn with_one_token_volume_name(mut spec: PodSpec) -> PodSpec {
    let containers = spec.init_containers.iter_mut().flatten().chain(&mut spec.containers);
    let mounts = containers.flat_map(|it| it.volume_mounts.iter_mut().flatten()).map(|it| &mut it.name);
    for name in mounts.chain(spec.volumes.iter_mut().flatten().map(|it| &mut it.name)) {
        if name.strip_prefix(TOKEN_VOLUME).is_some_and(|rest| rest.len() == "-xxxxx".len()) {
            *name = TOKEN_VOLUME.into();
        }
    }
    spec
}

fn obstacle(pod: &Pod) -> Option<String> {
    let spec = pod.spec.as_ref()?;
    let mut sysctls = spec.security_context.iter().flat_map(|it| it.sysctls.iter().flatten());
    let mut images = spec.init_containers.iter().flatten().chain(&spec.containers).flat_map(|it| &it.image);
    let of_network = sysctls.find(|it| it.name.starts_with("net"));
    (refusal(pod, false).map(|cause| cause.message))
        .or_else(|| Some(format!("the sysctl {} would change the instance's own network", of_network?.name)))
        .or_else(|| {
            images.find_map(|image| Some(format!("the image {image:?}: {}", image.parse::<Reference>().err()?)))
        })
}
