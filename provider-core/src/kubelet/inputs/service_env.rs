//! The variables that tell a container where Services are.

use std::collections::BTreeMap;
use std::sync::Arc;

use k8s_openapi::api::core::v1::{Service, ServicePort};
use kube::{Api, Client, ResourceExt};
use parking_lot::Mutex;
use tokio::sync::watch;

use super::sources::{FetchState, ServiceVariables, Variables};
use super::subscription::Subscription;
use crate::pod::ServiceLinks;
use crate::watch::{Change, Watch};

const API_NAMESPACE: &str = "default";
const API_SERVICE: &str = "kubernetes";

pub(super) struct ServiceEnv {
    client: Client,
    state: Mutex<ServiceCache>,
}

#[derive(Default)]
struct ServiceCache {
    /// By namespace and name.
    services: FetchState<BTreeMap<(String, String), Arc<Variables>>>,
    /// By namespace, and `None` for pods that want only the API server's.
    senders: BTreeMap<Option<String>, watch::Sender<FetchState<ServiceVariables>>>,
}

/// What the variables of one Service are made from.
pub(super) struct ServiceLink {
    ip: String,
    ports: Vec<ServicePort>,
}

impl ServiceEnv {
    pub(super) fn new(client: Client) -> Self {
        Self { client, state: Mutex::default() }
    }

    pub(super) fn subscribe(&self, namespace: Option<&str>) -> Subscription<ServiceVariables> {
        let ServiceCache { services, senders } = &mut *self.state.lock();
        senders.retain(|_, sender| !sender.is_closed());
        let sender = senders.entry(namespace.map(str::to_owned));
        Subscription {
            value: sender.or_insert_with(|| watch::Sender::new(visible(services, namespace))).subscribe(),
            _task: None,
        }
    }

    pub(super) async fn run(&self) {
        let reduce = |service: Service| {
            let (namespace, name) = (service.namespace().unwrap_or_default(), service.name_any());
            let variables = ServiceLink::of(service).map(|link| Arc::new(link.variables(&name)));
            ((namespace, name), variables)
        };
        let mut changes = Watch::new(Api::all(self.client.clone()), None, reduce);
        loop {
            let change = changes.next().await;
            self.state.lock().apply(change);
        }
    }
}

/// A Service's namespace and name, and its variables if it has any.
type ServiceVariablesByName = ((String, String), Option<Arc<Variables>>);

impl ServiceCache {
    fn apply(&mut self, change: Change<ServiceVariablesByName>) {
        let mut only = None;
        match (change, &mut self.services) {
            (Change::Listed(all), services) => {
                *services = FetchState::Ready(all.into_iter().filter_map(|(key, link)| Some((key, link?))).collect());
            }
            (Change::Applied((key, Some(link))), FetchState::Ready(services)) => {
                only = Some(key.clone());
                services.insert(key, link);
            }
            (Change::Applied((key, _)) | Change::Deleted((key, _)), FetchState::Ready(services)) => {
                services.remove(&key);
                only = Some(key);
            }
            (Change::Failed(error), services) => {
                tracing::warn!(error, "the watch of Services failed");
                if matches!(services, FetchState::Ready(_)) {
                    return;
                }
                *services = FetchState::Failed(error);
            }
            _ => return,
        }
        let only = only.filter(|(namespace, name)| namespace != API_NAMESPACE || name != API_SERVICE).map(|key| key.0);
        for (namespace, sender) in self.senders.iter().filter(|(namespace, _)| only.is_none() || **namespace == only) {
            visible(&self.services, namespace.as_deref()).publish(sender);
        }
    }
}

fn visible(
    services: &FetchState<BTreeMap<(String, String), Arc<Variables>>>,
    namespace: Option<&str>,
) -> FetchState<ServiceVariables> {
    let services = match services {
        FetchState::Loading => return FetchState::Loading,
        FetchState::Failed(error) => return FetchState::Failed(error.clone()),
        FetchState::Ready(services) => services,
    };
    let api_in = |namespace: &str| services.get(&(namespace.to_owned(), API_SERVICE.to_owned()));
    // As on a kubelet, a namespace's own Service of that name comes first.
    let api_server = namespace.and_then(api_in).or(api_in(API_NAMESPACE)).cloned().unwrap_or_default();
    let local = namespace.into_iter().flat_map(|namespace| {
        services.range((namespace.to_owned(), String::new())..).take_while(move |((found, _), _)| found == namespace)
    });
    let links = local.filter(|((_, name), _)| name != API_SERVICE).map(|(_, variables)| variables.clone());
    FetchState::Ready(ServiceVariables { api_server, links: ServiceLinks(links.collect()) })
}

impl ServiceLink {
    /// `None` for a Service with no address of its own.
    pub(super) fn of(service: Service) -> Option<Self> {
        let spec = service.spec?;
        let ip = spec.cluster_ip.filter(|ip| !ip.is_empty() && ip != "None")?;
        Some(Self { ip, ports: spec.ports.unwrap_or_default() })
    }

    pub(super) fn variables(&self, service: &str) -> Variables {
        let env_name = |name: &str| name.to_uppercase().replace('-', "_");
        let (prefix, ip) = (env_name(service), &self.ip);
        let host = if ip.contains(':') { format!("[{ip}]") } else { ip.clone() };
        let mut variables = Variables::from([(format!("{prefix}_SERVICE_HOST"), ip.clone())]);
        for (index, ServicePort { name, port: number, protocol, .. }) in self.ports.iter().enumerate() {
            let protocol = protocol.as_deref().unwrap_or("TCP");
            let scheme = protocol.to_lowercase();
            let url = format!("{scheme}://{host}:{number}");
            if index == 0 {
                variables.insert(format!("{prefix}_SERVICE_PORT"), number.to_string());
                variables.insert(format!("{prefix}_PORT"), url.clone());
            }
            if let Some(name) = name.as_ref().filter(|name| !name.is_empty()) {
                variables.insert(format!("{prefix}_SERVICE_PORT_{}", env_name(name)), number.to_string());
            }
            let parts = [("", url), ("_PROTO", scheme), ("_PORT", number.to_string()), ("_ADDR", ip.clone())];
            variables
                .extend(parts.map(|(suffix, value)| (format!("{prefix}_PORT_{number}_{protocol}{suffix}"), value)));
        }
        variables
    }
}
