//! The variables that tell a container where Services are.

use std::collections::BTreeMap;
use std::sync::Arc;

use k8s_openapi::api::core::v1::Service;
use kube::{Api, Client, ResourceExt};
use parking_lot::Mutex;
use tokio::sync::watch;

use super::Feed;
use super::sources::Load;
use crate::watch::{Change, Watch};

pub(super) type Variables = BTreeMap<String, String>;

const API_NAMESPACE: &str = "default";
const API_SERVICE: &str = "kubernetes";

pub(super) struct Links {
    client: Client,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// By namespace and name.
    services: Load<BTreeMap<(String, String), Link>>,
    /// By namespace, and `None` for pods that want only the API server's.
    feeds: BTreeMap<Option<String>, watch::Sender<Load<Arc<Variables>>>>,
}

/// What the variables of one Service are made from.
#[derive(PartialEq)]
pub(super) struct Link {
    ip: String,
    ports: Vec<Port>,
}

#[derive(PartialEq)]
struct Port {
    name: Option<String>,
    number: i32,
    protocol: String,
}

impl Links {
    pub(super) fn new(client: Client) -> Self {
        Self { client, state: Mutex::default() }
    }

    pub(super) fn subscribe(&self, namespace: Option<&str>) -> Feed<Arc<Variables>> {
        let State { services, feeds } = &mut *self.state.lock();
        feeds.retain(|_, feed| !feed.is_closed());
        let feed = feeds.entry(namespace.map(str::to_owned));
        Feed {
            value: feed.or_insert_with(|| watch::Sender::new(visible(services, namespace))).subscribe(),
            _task: None,
        }
    }

    pub(super) async fn run(&self) {
        let reduce =
            |service: Service| ((service.namespace().unwrap_or_default(), service.name_any()), Link::of(service));
        let mut changes = Watch::new(Api::all(self.client.clone()), None, reduce);
        loop {
            let change = changes.next().await;
            self.state.lock().apply(change);
        }
    }
}

impl State {
    fn apply(&mut self, change: Change<((String, String), Option<Link>)>) {
        let mut only = None;
        match (change, &mut self.services) {
            (Change::Listed(all), services) => {
                *services = Load::Ready(all.into_iter().filter_map(|(key, link)| Some((key, link?))).collect());
            }
            (Change::Applied((key, Some(link))), Load::Ready(services)) => {
                only = Some(key.0.clone());
                services.insert(key, link);
            }
            (Change::Applied((key, _)) | Change::Deleted((key, _)), Load::Ready(services)) => {
                services.remove(&key);
                only = Some(key.0);
            }
            (Change::Failed(error), services) => {
                tracing::warn!(error, "the watch of Services failed");
                if matches!(services, Load::Ready(_)) {
                    return;
                }
                *services = Load::Failed(error);
            }
            _ => return,
        }
        only.take_if(|namespace| namespace == API_NAMESPACE);
        for (namespace, feed) in self.feeds.iter().filter(|(namespace, _)| only.is_none() || **namespace == only) {
            visible(&self.services, namespace.as_deref()).publish(feed);
        }
    }
}

fn visible(services: &Load<BTreeMap<(String, String), Link>>, namespace: Option<&str>) -> Load<Arc<Variables>> {
    let services = match services {
        Load::Loading => return Load::Loading,
        Load::Failed(error) => return Load::Failed(error.clone()),
        Load::Ready(services) => services,
    };
    let api = services.get_key_value(&(API_NAMESPACE.to_owned(), API_SERVICE.to_owned()));
    let local = namespace.into_iter().flat_map(|namespace| {
        services.range((namespace.to_owned(), String::new())..).take_while(move |((found, _), _)| found == namespace)
    });
    Load::Ready(Arc::new(api.into_iter().chain(local).flat_map(|((_, name), link)| link.variables(name)).collect()))
}

impl Link {
    /// `None` for a Service with no address of its own.
    pub(super) fn of(service: Service) -> Option<Self> {
        let spec = service.spec?;
        let ip = spec.cluster_ip.filter(|ip| !ip.is_empty() && ip != "None")?;
        let ports = spec.ports.into_iter().flatten().map(|port| Port {
            name: port.name.filter(|name| !name.is_empty()),
            number: port.port,
            protocol: port.protocol.unwrap_or_else(|| "TCP".into()),
        });
        Some(Self { ip, ports: ports.collect() })
    }

    pub(super) fn variables(&self, service: &str) -> Variables {
        let shout = |name: &str| name.to_uppercase().replace('-', "_");
        let (prefix, ip) = (shout(service), &self.ip);
        let host = if ip.contains(':') { format!("[{ip}]") } else { ip.clone() };
        let mut variables = Variables::from([(format!("{prefix}_SERVICE_HOST"), ip.clone())]);
        for (index, Port { name, number, protocol }) in self.ports.iter().enumerate() {
            let scheme = protocol.to_lowercase();
            let url = format!("{scheme}://{host}:{number}");
            if index == 0 {
                variables.insert(format!("{prefix}_SERVICE_PORT"), number.to_string());
                variables.insert(format!("{prefix}_PORT"), url.clone());
            }
            if let Some(name) = name {
                variables.insert(format!("{prefix}_SERVICE_PORT_{}", shout(name)), number.to_string());
            }
            let parts = [("", url), ("_PROTO", scheme), ("_PORT", number.to_string()), ("_ADDR", ip.clone())];
            variables
                .extend(parts.map(|(suffix, value)| (format!("{prefix}_PORT_{number}_{protocol}{suffix}"), value)));
        }
        variables
    }
}
