//! What is known of one pod's persistent volumes.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::watch;
use vm_agent_proto::v1;

use crate::agent::Agent;
use crate::volumes::{Hold, PodVolume, Volumes};

pub(super) struct VolumeState {
    pub volumes: Arc<Volumes>,
    /// `None` until the claims have been read. No spec is sent without them.
    pub known: Mutex<Option<Vec<PodVolume>>>,
    /// By name, as the agent reports them.
    pub sizes: watch::Sender<BTreeMap<String, u64>>,
    pub hold: Mutex<Option<Hold>>,
    /// The agent that may have mounted them.
    pub agent: Mutex<Option<Arc<dyn Agent>>>,
}

impl VolumeState {
    pub fn new(volumes: Arc<Volumes>) -> Self {
        let (known, sizes, hold, agent) = Default::default();
        Self { volumes, known, sizes, hold, agent }
    }

    pub fn known(&self) -> Option<Vec<PodVolume>> {
        self.known.lock().clone()
    }

    pub fn observe(&self, status: &v1::PodStatus) {
        let size = |volume: &PodVolume| {
            Some((volume.name.clone(), status.volume_sizes.iter().find(|it| it.name == volume.name)?.bytes))
        };
        let sizes = BTreeMap::from_iter(self.known.lock().iter().flatten().filter_map(size));
        self.sizes.send_if_modified(|old| std::mem::replace(old, sizes.clone()) != sizes);
    }

    /// Nothing is mounted any more, or nothing can be done about it.
    pub fn forget_instance(&self) {
        *self.agent.lock() = None;
        self.sizes.send_replace(BTreeMap::new());
    }

    /// Lets another pod have them.
    pub fn drop_hold(&self) {
        *self.hold.lock() = None;
    }
}
