//! Has a container's variables resolved when it starts, so that it sees what earlier containers wrote.

use vm_agent_proto::v1::{Container, ContainerKind, EnvFileValue, EnvRequest};

use super::messages::Effect;
use super::pod::{CREATE_RETRY, PodModel};
use super::progress::EnvState;
use crate::time::{Nanos, SECOND};

/// How long a restart waits for the answer. A server must come back even while the controller is away.
const RESTART_PATIENCE: Nanos = 2 * SECOND;

impl PodModel {
    /// Whether the spec has the variables with which the container may start now. If not, they are asked for.
    pub(super) fn env_is_current(&mut self, index: usize, container: &Container) -> bool {
        let name = &container.name;
        let reads_files = !container.env_file_keys.is_empty();
        let is_restart = self.history(name).latest.is_some();
        let may_be_outdated = container.has_mutable_env && (is_restart || self.follows_other_work(index))
            || container.has_service_links && is_restart;
        if !reads_files && !may_be_outdated {
            return true;
        }
        // A file may yet be written, and no watch tells of that.
        if let Some((at, true)) = self.env_answer(container)
            && reads_files
            && container.blocked.is_some()
            && self.reached(at + CREATE_RETRY)
        {
            self.work(name).preparation.env = EnvState::NotRequested;
        }
        if matches!(self.work(name).preparation.env, EnvState::NotRequested) {
            if reads_files {
                self.work(name).preparation.env = EnvState::ReadingFiles;
                self.plan.effects.push(Effect::ReadEnvFiles { container: name.clone() });
            } else {
                self.request_env(name, Vec::new());
            }
        }
        self.env_answer(container).is_some_and(|(at, is_answered)| {
            is_answered || is_restart && !reads_files && self.reached(at + RESTART_PATIENCE)
        })
    }

    pub(super) fn request_env(&mut self, container: &str, values: Vec<EnvFileValue>) {
        let (at, request) = (self.now, EnvRequest { id: self.next_sequence(), values });
        self.work(container).preparation.env = EnvState::Requested { at, request };
    }

    /// The request that the controller has yet to answer.
    pub(super) fn open_env_request(&self, container: &Container) -> Option<&EnvRequest> {
        match &self.work.get(&container.name)?.preparation.env {
            EnvState::Requested { request, .. } if request.id != container.env_request => Some(request),
            _ => None,
        }
    }

    /// When the request was made, and whether the spec answers it.
    fn env_answer(&self, container: &Container) -> Option<(Nanos, bool)> {
        match &self.work.get(&container.name)?.preparation.env {
            EnvState::Requested { at, request } => Some((*at, request.id == container.env_request)),
            _ => None,
        }
    }

    /// Whether the container's start waits for something of the pod's own to have run.
    fn follows_other_work(&self, index: usize) -> bool {
        let runs_first = |earlier: &Container| earlier.kind() != ContainerKind::App || earlier.post_start.is_some();
        self.spec.containers[..index].iter().any(runs_first)
    }
}
