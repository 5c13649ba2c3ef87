//! One DaemonSet's pod. After an eviction, or for another revision, it is begun afresh in new directories.

use std::error::Error;
use std::fs;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use vm_agent_proto::v1::container_state::State;
use vm_agent_proto::v1::{DaemonSetPod, DaemonSetStatus, DaemonSetStatuses, PodSpec, PodStatus};

use super::{Parts, timing};
use crate::blocking::blocking;
use crate::error_chain::error_chain;
use crate::files::{create_private_dir, replace_durably};
use crate::state::Store;
use crate::supervisor::{Executor, Host, NetworkState, Request, Supervisor};
use crate::time;
use crate::volumes::Volumes;

const IDENTITY_FILE: &str = "daemon-set-v1.json";
const RETRY: Duration = Duration::from_secs(10);

type BoxError = Box<dyn Error + Send + Sync>;

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Identity {
    pub daemon_set: String,
    pub revision: String,
    uid: String,
}

impl Identity {
    pub fn of(pod: &DaemonSetPod) -> Self {
        let uid = pod.spec.as_ref().map(|spec| spec.uid.clone()).unwrap_or_default();
        Self { daemon_set: pod.daemon_set.clone(), revision: pod.revision.clone(), uid }
    }

    /// Each with the name of its directories.
    pub fn stored(state_dir: &Path) -> Vec<(Self, String)> {
        let read = |dir: fs::DirEntry| {
            let identity = serde_json::from_slice(&fs::read(dir.path().join(IDENTITY_FILE)).ok()?).ok()?;
            Some((identity, dir.file_name().into_string().ok()?))
        };
        fs::read_dir(state_dir).into_iter().flatten().flatten().filter_map(read).collect()
    }
}

pub(super) struct Member {
    parts: Arc<Parts>,
    statuses: watch::Sender<DaemonSetStatuses>,
    /// `None` until the controller has spoken to this process.
    pub wanted: watch::Sender<Option<Arc<DaemonSetPod>>>,
    pub running: Mutex<Option<(Supervisor, Arc<Host>)>>,
}

impl Member {
    pub fn new(parts: Arc<Parts>, statuses: watch::Sender<DaemonSetStatuses>) -> Self {
        Self { parts, statuses, wanted: watch::Sender::new(None), running: Mutex::default() }
    }

    pub async fn run(self: Arc<Self>, mut identity: Identity, dir_name: Option<String>) {
        let new_name = || format!("daemon-set-{}", time::now());
        let mut dir_name = dir_name.unwrap_or_else(new_name);
        loop {
            let ended = self.supervise(&identity, &dir_name).await;
            if let Err(error) = &ended {
                tracing::error!(identity.daemon_set, error = error_chain(&**error), "cannot run the DaemonSet's pod");
            }
            if self.parts.pod.view().status.finished {
                return self.publish(&identity, |it| it.has_ended = true);
            }
            if !matches!(&ended, Ok(status) if status.failure.is_none()) {
                self.publish(&identity, |it| it.evictions += u32::from(ended.is_ok()));
                tokio::time::sleep(RETRY).await;
            }
            if ended.is_ok() {
                self.discard(&dir_name).await;
                identity = self.wanted.borrow().as_deref().map_or(identity, Identity::of);
                dir_name = new_name();
            }
        }
    }

    /// Returns the pod's last status.
    async fn supervise(&self, identity: &Identity, dir_name: &str) -> Result<PodStatus, BoxError> {
        let (executor, supervisor) = self.open(identity, dir_name).await?;
        let direct = async {
            supervisor.request(Request::Claim { uid: identity.uid.clone() }).await?;
            let start = async {
                timing::await_start(&self.parts.pod).await;
                let _ = supervisor.request(Request::NetworkSynced(NetworkState::Loaded)).await;
                std::future::pending().await
            };
            tokio::select! {
                () = self.apply_until_replaced(identity, &supervisor) => {}
                () = timing::await_stop(&self.parts.pod, &supervisor) => {}
                () = start => {}
            }
            let grace_ends = timing::grace_ends(&supervisor.view().spec);
            supervisor.request(Request::Stop { uid: identity.uid.clone(), grace_ends }).await?;
            std::future::pending().await
        };
        tokio::select! {
            () = executor.run() => Err("its supervisor has ended".into()),
            failed = direct => failed,
            status = self.report_until_finished(identity, &supervisor) => Ok(status),
        }
    }

    async fn open(&self, identity: &Identity, dir_name: &str) -> Result<(Executor, Supervisor), BoxError> {
        let (parts, record) = (self.parts.clone(), serde_json::to_vec(identity)?);
        let (state_dir, run_dir) = (parts.state_dir.join(dir_name), parts.run_dir.join(dir_name));
        let (store, recovered, host) = blocking(move || {
            // So that a plain process cannot get at the volumes below them.
            [&parts.state_dir, &parts.run_dir].into_iter().try_for_each(|dir| create_private_dir(dir))?;
            let (store, recovered) = Store::open(&state_dir, &run_dir)?;
            replace_durably(&state_dir.join(IDENTITY_FILE), &record)?;
            let runtime = parts.open_runtime.as_ref().ok_or("this agent's runtime runs none")?(&state_dir, &run_dir)?;
            let volumes =
                Volumes::new(&state_dir.join("volumes"), &run_dir.join("volumes"), parts.backing).for_containers(true);
            let host = Host { runtime, images: parts.images.clone(), volumes, firewall: Arc::default(), state_dir };
            Ok::<_, BoxError>((store, recovered, Arc::new(host)))
        })
        .await?;
        let (executor, supervisor) = Executor::open(host.clone(), store, recovered).await?;
        *self.running.lock() = Some((supervisor.clone(), host));
        Ok((executor, supervisor))
    }

    async fn apply_until_replaced(&self, identity: &Identity, supervisor: &Supervisor) {
        let (mut updates, mut generation) = (self.wanted.subscribe(), supervisor.view().spec.generation);
        loop {
            let wanted = updates.borrow_and_update().clone();
            if let Some(pod) = wanted {
                if Identity::of(&pod) != *identity {
                    return;
                }
                generation += 1;
                let spec = PodSpec { generation, host_network: true, ..pod.spec.clone().unwrap_or_default() };
                if let Err(error) = supervisor.request(Request::Apply(spec.into())).await {
                    tracing::error!(
                        identity.daemon_set,
                        error = error_chain(&error),
                        "cannot apply the DaemonSet's pod"
                    );
                }
            }
            let _ = updates.changed().await;
        }
    }

    async fn report_until_finished(&self, identity: &Identity, supervisor: &Supervisor) -> PodStatus {
        let mut views = supervisor.watch();
        loop {
            let status = brief(views.borrow_and_update().status.clone());
            self.publish(identity, |it| it.status = Some(status.clone()));
            if status.finished || views.changed().await.is_err() {
                return status;
            }
        }
    }

    fn publish(&self, identity: &Identity, change: impl FnOnce(&mut DaemonSetStatus)) {
        self.statuses.send_modify(|all| {
            if let Some(own) = all.pods.iter_mut().find(|it| it.daemon_set == identity.daemon_set) {
                own.revision.clone_from(&identity.revision);
                change(own);
            }
        });
    }

    /// Frees the disk. The run directory stays, as the instance's own paths may be mounted in it.
    async fn discard(&self, dir_name: &str) {
        let running = self.running.lock().take();
        if let Some((supervisor, host)) = running {
            let _ = host.runtime.release_pod().await;
            for runs in supervisor.view().containers.values() {
                let _ = host.runtime.remove(&runs.latest).await;
                let _ = host.runtime.remove(runs.last.as_ref().unwrap_or(&runs.latest)).await;
            }
        }
        let dir = self.parts.state_dir.join(dir_name);
        let removed = blocking(move || fs::remove_file(dir.join(IDENTITY_FILE)).and_then(|()| fs::remove_dir_all(dir)));
        if let Err(error) = removed.await {
            tracing::warn!(%error, "cannot remove the files of a DaemonSet's pod");
        }
    }
}

/// All statuses must fit in one reply.
fn brief(mut status: PodStatus) -> PodStatus {
    status.events.clear();
    for container in &mut status.containers {
        container.last = None;
        if let Some(State::Terminated(end)) = container.state.as_mut().and_then(|it| it.state.as_mut()) {
            end.message.clear();
        }
    }
    status
}
