//! Feeds the store from the API server, and lets pods subscribe to it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::api::networking::v1::NetworkPolicy;
use kube::api::ListParams;
use kube::{Api, Client, ResourceExt};
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep_until, timeout};

use super::PodPolicy;
use super::rule::Policy;
use super::store::{Store, SubjectId, namespace_entry, peer_entry, policy_entry};
use crate::requests::within;
use crate::{SingleFlight, Watch, error_chain};

/// The least time between two rounds of updates. A lone change does not wait.
const SPACING: Duration = Duration::from_millis(100);
const REQUEST_LIMIT: Duration = Duration::from_secs(15);
/// The watch may have passed what was listed, so the list is read again after this.
const WATCH_LIMIT: Duration = Duration::from_millis(250);

/// The cluster's NetworkPolicies. Clones share them.
#[derive(Clone)]
pub struct NetworkPolicies(Arc<Shared>);

struct Shared {
    client: Client,
    store: Mutex<Store>,
    subject_changed: Notify,
    policy_changed: watch::Sender<()>,
    listings: SingleFlight<String, Result<(), String>>,
}

/// Keeps one pod's policy current until it is dropped.
pub struct Subscription {
    shared: Arc<Shared>,
    id: SubjectId,
}

impl NetworkPolicies {
    /// It knows nothing until [`run`](Self::run) is polled.
    pub fn new(client: Client) -> Self {
        let (store, subject_changed, policy_changed, listings) = Default::default();
        Self(Arc::new(Shared { client, store, subject_changed, policy_changed, listings }))
    }

    /// Watches the policies and, once one names other pods, all pods and namespaces. It retries every error, and never ends.
    pub async fn run(self) {
        let Shared { client, store, subject_changed, policy_changed, .. } = &*self.0;
        let mut policies = Watch::new(Api::all(client.clone()), None, policy_entry);
        let mut peers = Watch::new(Api::all(client.clone()), None, peer_entry);
        let mut namespaces = Watch::new(Api::all(client.clone()), None, namespace_entry);
        let mut earliest = Instant::now();
        loop {
            let (is_due, needs_peers) = {
                let store = store.lock();
                (store.is_due(), store.needs_peers)
            };
            tokio::select! {
                biased;
                () = sleep_until(earliest), if is_due => {
                    let pods = store.lock().publish_outdated();
                    tracing::debug!(pods, "worked out NetworkPolicies anew");
                    earliest = Instant::now() + SPACING;
                }
                change = policies.next() => {
                    store.lock().apply_policy(change);
                    policy_changed.send_replace(());
                }
                change = namespaces.next(), if needs_peers => store.lock().apply_namespace(change),
                change = peers.next(), if needs_peers => store.lock().apply_peer(change),
                () = subject_changed.notified(), if !needs_peers => {}
            }
        }
    }

    /// Returns once the watch has shown a namespace's policies as they were at the call, or later. Call it before a new
    /// pod subscribes, so that a policy which was written first holds from the start. Callers share the requests.
    ///
    /// # Errors
    /// Why the policies cannot be listed.
    pub async fn catch_up(&self, namespace: &str) -> Result<(), String> {
        let Shared { client, store, policy_changed, listings, .. } = &*self.0;
        let catch_up = async {
            let (api, mut changes) =
                (Api::<NetworkPolicy>::namespaced(client.clone(), namespace), policy_changed.subscribe());
            loop {
                let listed =
                    within(REQUEST_LIMIT, api.list(&ListParams::default())).await.map_err(|it| error_chain(&it))?;
                let listed: BTreeMap<_, _> = listed.into_iter().map(|it| (it.name_any(), Policy::of(it))).collect();
                if timeout(WATCH_LIMIT, changes.wait_for(|()| store.lock().has_exactly(namespace, &listed)))
                    .await
                    .is_ok()
                {
                    return Ok(());
                }
            }
        };
        listings.share(namespace.to_owned(), catch_up).await
    }

    /// Has the pod's policy put into `sender` as soon as it is known, and after each change.
    pub fn subscribe(&self, pod: &Pod, sender: watch::Sender<Option<Arc<PodPolicy>>>) -> Subscription {
        let id = self.0.store.lock().add_subject(pod, sender);
        self.0.subject_changed.notify_one();
        Subscription { shared: self.0.clone(), id }
    }
}

impl Subscription {
    /// Takes in the pod's labels.
    pub fn update(&self, pod: &Pod) {
        self.shared.store.lock().update_subject(&self.id, pod);
        self.shared.subject_changed.notify_one();
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        self.shared.store.lock().remove_subject(&self.id);
    }
}
