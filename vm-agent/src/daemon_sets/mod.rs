//! The pods of DaemonSets. Each has a supervisor, a runtime and directories of its own, beside the instance's pod.

mod member;
mod timing;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use futures::future::join_all;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::task::JoinSet;
use vm_agent_proto::MAX_DAEMON_SETS;
use vm_agent_proto::v1::{DaemonSetPods, DaemonSetStatus, DaemonSetStatuses};

use self::member::{Identity, Member};
use crate::image::ImageStore;
use crate::runtime::{self, Runtime};
use crate::supervisor::{Host, Refusal, Supervisor};
use crate::volumes::Backing;

/// Holds their files, in the state and run directories.
pub(crate) const DIR: &str = "daemon-sets";

/// Takes a state directory and a run directory, whose last part is the same and is no other pod's.
pub(crate) type OpenRuntime = Box<dyn Fn(&Path, &Path) -> Result<Arc<dyn Runtime>, runtime::Error> + Send + Sync>;

/// What all of them are made from.
pub(crate) struct Parts {
    pub open_runtime: Option<OpenRuntime>,
    pub state_dir: PathBuf,
    pub run_dir: PathBuf,
    pub images: Option<ImageStore>,
    pub backing: Backing,
    /// The instance's own.
    pub pod: Supervisor,
}

/// Dropping it leaves the containers running.
pub(crate) struct DaemonSets {
    parts: Arc<Parts>,
    members: Mutex<BTreeMap<String, Arc<Member>>>,
    statuses: watch::Sender<DaemonSetStatuses>,
    tasks: Mutex<JoinSet<()>>,
}

impl DaemonSets {
    /// Takes over what an earlier agent left.
    pub fn open(parts: Parts) -> Self {
        let (members, statuses, tasks) = Default::default();
        let this = Self { parts: Arc::new(parts), members, statuses, tasks };
        for (identity, dir_name) in Identity::stored(&this.parts.state_dir) {
            this.member(identity, Some(dir_name));
        }
        this
    }

    pub fn apply(&self, wanted: DaemonSetPods) -> Result<(), Refusal> {
        if wanted.pod_uid.is_empty() || self.parts.pod.view().status.pod_uid != wanted.pod_uid {
            return Err(Refusal::Unclaimed);
        } else if self.parts.open_runtime.is_none() {
            return Err(Refusal::Invalid("this agent's runtime runs no DaemonSets".into()));
        } else if wanted.pods.len() > MAX_DAEMON_SETS {
            return Err(Refusal::Invalid(format!("an instance runs at most {MAX_DAEMON_SETS} DaemonSets")));
        }
        for pod in wanted.pods {
            self.member(Identity::of(&pod), None).wanted.send_replace(Some(Arc::new(pod)));
        }
        Ok(())
    }

    pub fn watch(&self) -> watch::Receiver<DaemonSetStatuses> {
        self.statuses.subscribe()
    }

    pub fn pod_of(&self, daemon_set: &str) -> Option<(Supervisor, Arc<Host>)> {
        self.members.lock().get(daemon_set)?.running.lock().clone()
    }

    pub async fn shut_down(&self) {
        let running: Vec<_> = self.members.lock().values().filter_map(|it| it.running.lock().clone()).collect();
        join_all(running.iter().map(|(supervisor, _)| supervisor.shut_down())).await;
    }

    fn member(&self, identity: Identity, dir_name: Option<String>) -> Arc<Member> {
        let mut members = self.members.lock();
        let member = members.entry(identity.daemon_set.clone()).or_insert_with(|| {
            let (daemon_set, revision) = (identity.daemon_set.clone(), identity.revision.clone());
            let member = Arc::new(Member::new(self.parts.clone(), self.statuses.clone()));
            self.statuses
                .send_modify(|all| all.pods.push(DaemonSetStatus { daemon_set, revision, ..Default::default() }));
            self.tasks.lock().spawn(member.clone().run(identity, dir_name));
            member
        });
        member.clone()
    }
}
