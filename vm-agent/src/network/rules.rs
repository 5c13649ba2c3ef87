//! Keeps the kernel in step with the pod's spec, its policy and the Service table.

use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::sync::Mutex;
use vm_agent_proto::v1::{PodSpec, ServiceChanges};

use super::error::NetworkError;
use super::kernel::{self, RuleChanges};
use super::nft::{self, TABLE};
use super::pod::PodRules;
use super::policy::Policy;
use super::services::{self, LiveEndpoints, Services};
use super::{guard, steering};
use crate::error_chain::error_chain;
use crate::files::{create_private_dir, read_if_present, replace};

/// The least time between two restorations, in case another program undoes each.
const RESTORE_GAP: Duration = Duration::from_millis(250);
const SSH_PORT: u16 = 22;

#[derive(Clone)]
pub(crate) struct NetworkSettings {
    /// It is emptied by a reboot, as the rules are.
    pub dir: PathBuf,
    pub agent_port: u16,
    pub has_key_pair: bool,
    pub zone: Option<String>,
    /// Closed to the pod.
    pub metadata: Vec<SocketAddr>,
    /// Whether the runtime can put the pod in a namespace.
    pub uses_namespace: bool,
}

impl NetworkSettings {
    /// Where the pod's namespace is pinned, if it gets one.
    pub fn namespace(&self) -> Option<PathBuf> {
        (self.uses_namespace && !self.version_1_file().exists()).then(|| self.dir.join("namespace"))
    }

    /// The agent that wrote it kept the pod in the instance's namespace. So it stays, until the next boot.
    fn version_1_file(&self) -> PathBuf {
        self.dir.join("network-v1.json")
    }

    /// Those at which outside callers reach the instance, not the pod.
    pub(super) fn kept_tcp_ports(&self) -> Vec<u16> {
        [self.agent_port].into_iter().chain(self.has_key_pair.then_some(SSH_PORT)).collect()
    }
}

/// What a restarted agent needs in order to leave a running pod undisturbed.
#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct Saved {
    pod: PodRules,
    policy: Policy,
    /// The namespace has been set up for the pod, which may have changed it since.
    has_address: bool,
}

pub(crate) struct Network {
    settings: NetworkSettings,
    namespace: Option<PathBuf>,
    file: PathBuf,
    state: Mutex<RuleState>,
}

struct RuleState {
    saved: Saved,
    /// Whether the file has `saved`.
    is_stored: bool,
    services: Services,
    /// The kernel's generation for as long as its rules are these. `None` from the start of an nft run until its
    /// success, since a failed or cancelled one may or may not have applied.
    generation: Option<u32>,
}

impl Network {
    /// Sets up all that does not depend on the pod. After a restart, the pod's rules stay in force throughout.
    pub(crate) async fn prepare(settings: NetworkSettings) -> Result<Self, NetworkError> {
        create_private_dir(&settings.dir).map_err(NetworkError::State)?;
        let file = settings.dir.join("network-v2.json");
        let read = |file| read_if_present(file).map_err(NetworkError::State);
        let (stored, version_1) = (read(&file)?, settings.version_1_file());
        let inherited = read(&version_1)?.filter(|_| stored.is_none());
        if inherited.is_some() {
            // Its filter on interfaces lets only that agent reach the metadata service.
            nft::run("add table netdev solopod\ndelete table netdev solopod\n").await?;
        }
        let saved = stored.or(inherited).map(|bytes| serde_json::from_slice(&bytes)).transpose();
        let saved = saved.map_err(|error| NetworkError::State(error.into()))?.unwrap_or_default();
        let namespace = settings.namespace();
        namespace.as_deref().map(kernel::create_namespace).transpose().map_err(NetworkError::Namespace)?;
        let state =
            RuleState { saved, is_stored: false, services: Services::new(settings.zone.clone()), generation: None };
        let network = Self { settings, namespace, file, state: Mutex::new(state) };
        network.commit(&mut *network.state.lock().await, "").await?;
        Ok(network)
    }

    /// Applies the pod's host ports and its access to the metadata service, and gives it its address. Most pods need no
    /// nft run.
    pub(crate) async fn apply_pod(&self, spec: &PodSpec) -> Result<(), NetworkError> {
        let wanted = PodRules::of(spec, &self.settings.kept_tcp_ports())?;
        let mut state = self.state.lock().await;
        let mut script = String::new();
        if state.saved.pod != wanted {
            script = self.pod_rules(&wanted);
            (state.saved.pod, state.is_stored) = (wanted, false);
        }
        self.commit(&mut state, &script).await?;
        if let Some(namespace) = self.namespace.as_deref().filter(|_| !spec.host_network && !state.saved.has_address) {
            let no_address =
                || format!("{:?} is no IPv4 address, so the pod needs hostNetwork", format!("{:.64}", spec.ip));
            let address: Ipv4Addr = spec.ip.parse().map_err(|_| NetworkError::BadInput(no_address()))?;
            kernel::give_address(namespace, address).map_err(NetworkError::Namespace)?;
            nft::run_in(Some(namespace), &state.saved.pod.script_for_pod(address)).await?;
            (state.saved.has_address, state.is_stored) = (true, false);
        }
        self.store(&mut state)
    }

    /// Applies the policy, and all of the Service changes or, if one is malformed, none.
    pub(crate) async fn apply_changes(&self, changes: &ServiceChanges) -> Result<(), NetworkError> {
        let policy = changes.policy.as_ref().map(Policy::parse).transpose()?;
        let mut state = self.state.lock().await;
        let is_first = !state.services.is_known();
        let routes = state.services.apply(changes);
        let mut script = routes.as_ref().cloned().unwrap_or_default();
        if let Some(policy) = policy.filter(|policy| *policy != state.saved.policy) {
            script += &policy.script();
            (state.saved.policy, state.is_stored) = (policy, false);
        }
        self.commit(&mut state, &script).await?;
        let flush = flush_stale_flows(state.services.take_changed_udp());
        // A pod's start waits for the first table, and has no flows yet.
        if !is_first {
            flush.await.ok();
        }
        routes.map(drop)
    }

    fn pod_rules(&self, pod: &PodRules) -> String {
        let shares_network = pod.host_network || self.namespace.is_none();
        let kept = (!shares_network).then(|| self.settings.kept_tcp_ports());
        let guard = guard::script(&self.settings.metadata, pod.allow_metadata, shares_network);
        [guard, steering::script(kept.as_deref()), pod.script()].concat()
    }

    fn store(&self, state: &mut RuleState) -> Result<(), NetworkError> {
        if !state.is_stored {
            let bytes = serde_json::to_vec(&state.saved).map_err(io::Error::from);
            bytes.and_then(|bytes| replace(&self.file, &bytes)).map_err(NetworkError::State)?;
            state.is_stored = true;
        }
        Ok(())
    }

    /// Writes the rules anew whenever another program has changed any. Returns only if it cannot watch them.
    pub(crate) async fn keep(&self) -> Result<(), NetworkError> {
        let changes = RuleChanges::subscribe().map_err(NetworkError::Kernel)?;
        loop {
            let mut state = self.state.lock().await;
            let known = state.generation;
            let restored = self.commit(&mut state, "").await;
            let has_written = state.generation != known;
            drop(state);
            if let Err(error) = &restored {
                tracing::error!(error = error_chain(error), "cannot restore the network rules");
            }
            if has_written || restored.is_err() {
                tokio::time::sleep(RESTORE_GAP).await;
            } else {
                changes.next().await.map_err(NetworkError::Kernel)?;
            }
        }
    }

    /// Runs the script. If the kernel's rules may not be what it builds on, writes them all anew.
    async fn commit(&self, state: &mut RuleState, script: &str) -> Result<(), NetworkError> {
        let current = kernel::generation().map_err(NetworkError::Kernel)?;
        match state.generation.take() {
            Some(known) if known != current => tracing::warn!("another program changed nftables; restoring the rules"),
            Some(known) if script.is_empty() => state.generation = Some(known),
            Some(known) => match nft::run(script).await {
                Ok(()) => state.generation = Some(known.wrapping_add(1)),
                Err(error) => tracing::warn!(error = error_chain(&error), "writing all network rules anew"),
            },
            None => {}
        }
        if state.generation.is_none() {
            let RuleState { saved, services, .. } = state;
            let table = format!("add table {TABLE}\n");
            let all = [
                table,
                services::declare_maps(),
                self.pod_rules(&saved.pod),
                saved.policy.script(),
                services.rewrite(),
            ];
            state.generation = Some(run_counted(&all.concat()).await?);
        }
        // Without the file, a restart would undo the rules.
        self.store(state)
    }
}

/// Returns the generation that follows if nobody else changed the rules meanwhile.
async fn run_counted(script: &str) -> Result<u32, NetworkError> {
    let before = kernel::generation().map_err(NetworkError::Kernel)?;
    nft::run(script).await.map(|()| before.wrapping_add(1))
}

/// UDP has no end of connection, so a flow would keep its endpoint for as long as it kept sending.
fn flush_stale_flows(live: LiveEndpoints) -> tokio::task::JoinHandle<()> {
    tokio::task::spawn_blocking(move || {
        if !live.is_empty()
            && let Err(error) = kernel::delete_stale_udp(&live)
        {
            tracing::warn!(%error, "UDP flows may keep going to endpoints that are gone");
        }
    })
}
