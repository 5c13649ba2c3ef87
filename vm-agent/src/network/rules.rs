//! Keeps the kernel's rules in step with the pod's spec and the Service table.

use std::io;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::net::{TcpSocket, TcpStream};
use tokio::sync::Mutex;
use vm_agent_proto::v1::{PodSpec, ServiceChanges};

use super::error::NetworkError;
use super::generation::{self, Changes};
use super::guard::Guard;
use super::nft::{self, TABLE};
use super::pod::PodRules;
use super::services::{self, LiveEndpoints, Services};
use crate::error_chain::error_chain;
use crate::files::{create_private_dir, read_if_present, replace};

/// The least time between two restorations, in case another program undoes each.
const RESTORE_GAP: Duration = Duration::from_millis(250);

/// What a restarted agent needs in order to leave a running pod undisturbed.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Saved {
    /// Picks this instance's endpoint of a sticky Service.
    pub seed: u32,
    pub pod: PodRules,
}

pub(crate) struct Network {
    guard: Guard,
    file: PathBuf,
    state: Mutex<RuleState>,
}

struct RuleState {
    saved: Saved,
    services: Services,
    /// The kernel's generation for as long as its rules are these. `None` from the start of an nft run until its
    /// success, since a failed or cancelled one may or may not have applied.
    generation: Option<u32>,
}

impl Network {
    /// Installs all that does not depend on the pod. After a restart, the pod's rules stay in force throughout.
    pub(crate) async fn prepare(dir: &Path, agent_port: u16, metadata: &[SocketAddr]) -> Result<Self, NetworkError> {
        let file = dir.join("network-v1.json");
        create_private_dir(dir).map_err(NetworkError::State)?;
        let stored = read_if_present(&file).map_err(NetworkError::State)?;
        // A file torn by a power cut is no loss: the pod's spec is applied again before anything runs.
        let saved = match stored.and_then(|bytes| serde_json::from_slice(&bytes).ok()) {
            Some(saved) => saved,
            None => Saved { seed: random()?, pod: PodRules::default() },
        };
        let mut guard = Guard::for_this_machine(agent_port, metadata, random()?.max(1));
        let mut fallbacks = guard.fallbacks().into_iter();
        let generation = loop {
            let error = match run_counted(&base_rules(&guard, &saved.pod)).await {
                Ok(generation) => break Some(generation),
                Err(error) => error,
            };
            let Some((simpler, loss)) = fallbacks.next().filter(|_| matches!(error, NetworkError::Refused(_))) else {
                return Err(error);
            };
            tracing::warn!(%error, "trying simpler rules, with which {loss}");
            guard = simpler;
        };
        save(&file, &saved)?;
        let state = RuleState { services: Services::new(saved.seed), saved, generation };
        Ok(Self { guard, file, state: Mutex::new(state) })
    }

    /// Connects to the metadata service, past the rules that close it to containers.
    pub(crate) async fn connect_metadata(&self, address: SocketAddr) -> io::Result<TcpStream> {
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        self.guard.admit(&socket)?;
        socket.connect(address).await
    }

    /// Applies the pod's host ports and its access to the metadata service. Most pods need no nft run.
    pub(crate) async fn apply_pod(&self, spec: &PodSpec) -> Result<(), NetworkError> {
        let wanted = PodRules::of(spec, self.guard.agent_port)?;
        let mut state = self.state.lock().await;
        if state.generation.is_some() && state.saved.pod == wanted {
            return Ok(());
        }
        let script = self.guard.script(wanted.allow_metadata) + &wanted.script();
        state.saved.pod = wanted;
        let saved = save(&self.file, &state.saved);
        self.commit(&mut state, &script).await?;
        // Without the file a restart would undo the rules, so the next call must try again.
        state.generation.take_if(|_| saved.is_err());
        saved
    }

    /// Applies all of the changes or, if one is malformed, none.
    pub(crate) async fn apply_services(&self, changes: &ServiceChanges) -> Result<(), NetworkError> {
        let mut state = self.state.lock().await;
        let is_first = !state.services.is_known();
        let script = state.services.apply(changes)?;
        self.commit(&mut state, &script).await?;
        let flush = flush_stale_flows(state.services.take_changed_udp());
        // A pod's start waits for the first table, and has no flows yet.
        if !is_first {
            flush.await.ok();
        }
        Ok(())
    }

    /// Writes the rules anew whenever another program has changed any. Returns only if it cannot watch them.
    pub(crate) async fn keep(&self) -> Result<(), NetworkError> {
        let changes = Changes::subscribe().map_err(NetworkError::Kernel)?;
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
        let current = generation::current().map_err(NetworkError::Kernel)?;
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
            let all = base_rules(&self.guard, &state.saved.pod) + &state.services.rewrite();
            state.generation = Some(run_counted(&all).await?);
        }
        Ok(())
    }
}

/// Returns the generation that follows if nobody else changed the rules meanwhile.
async fn run_counted(script: &str) -> Result<u32, NetworkError> {
    let before = generation::current().map_err(NetworkError::Kernel)?;
    nft::run(script).await.map(|()| before.wrapping_add(1))
}

/// Everything but the Services' routes, which it leaves as they are.
fn base_rules(guard: &Guard, pod: &PodRules) -> String {
    [format!("add table {TABLE}\n"), guard.script(pod.allow_metadata), pod.script(), services::declare_maps()].concat()
}

fn random() -> Result<u32, NetworkError> {
    let mut bytes = [0; 4];
    aws_lc_rs::rand::fill(&mut bytes).map_err(|_| NetworkError::State(io::Error::other("there is no randomness")))?;
    Ok(u32::from_ne_bytes(bytes))
}

fn save(file: &Path, saved: &Saved) -> Result<(), NetworkError> {
    serde_json::to_vec(saved).map_err(io::Error::from).and_then(|it| replace(file, &it)).map_err(NetworkError::State)
}

/// UDP has no end of connection, so a flow would keep its endpoint for as long as it kept sending.
fn flush_stale_flows(live: LiveEndpoints) -> tokio::task::JoinHandle<()> {
    #[cfg(target_os = "linux")]
    use super::conntrack::delete_stale_udp;
    #[cfg(not(target_os = "linux"))]
    let delete_stale_udp = |_: &LiveEndpoints| io::Result::Ok(());

    tokio::task::spawn_blocking(move || {
        if !live.is_empty()
            && let Err(error) = delete_stale_udp(&live)
        {
            tracing::warn!(%error, "UDP flows may keep going to endpoints that are gone");
        }
    })
}
