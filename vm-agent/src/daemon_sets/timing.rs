//! When a DaemonSet's pod starts and stops.

use std::path::Path;
use std::time::Duration;

use tokio::time::{sleep, timeout};
use vm_agent_proto::v1::PodSpec;
use vm_agent_proto::v1::container_state::State;
use vm_agent_proto::v1::volume::Source;

use crate::supervisor::{Supervisor, View};
use crate::time::{self, Nanos};

// Together they stay below the five minutes for which the controller keeps the instance of a pod that is gone.
const LONGEST_START: Duration = Duration::from_mins(1);
const LONGEST_READING: Duration = Duration::from_mins(1);
const LONGEST_GRACE_SECONDS: u64 = 120;

/// By then the Service rules are loaded, and the pod has not had to share the CPU for its start.
pub(super) async fn await_start(pod: &Supervisor) {
    let _ = pod.watch().wait_for(|view| !view.containers.is_empty()).await;
}

/// A log agent reads no more once it is told to stop, and a short job may end before it has begun. So it first runs on
/// for its grace period.
pub(super) async fn await_stop(pod: &Supervisor, own: &Supervisor) {
    let _ = pod.watch().wait_for(|view| view.status.finished).await;
    if pod.view().containers.is_empty() {
        return;
    }
    let mut views = own.watch();
    let has_tried =
        views.wait_for(|view| view.spec.generation > 0 && (!mounts_logs(&view.spec) || has_tried_all(view)));
    let _ = timeout(LONGEST_START, has_tried).await;
    let view = own.view();
    if view.is_active && mounts_logs(&view.spec) {
        sleep(Duration::from_secs(view.spec.termination_grace_seconds).min(LONGEST_READING)).await;
    }
}

pub(super) fn grace_ends(spec: &PodSpec) -> Nanos {
    time::now() + time::seconds(spec.termination_grace_seconds.min(LONGEST_GRACE_SECONDS))
}

fn mounts_logs(spec: &PodSpec) -> bool {
    spec.volumes.iter().any(|volume| {
        let Some(Source::HostPath(host)) = &volume.source else { return false };
        let path = Path::new(&host.path);
        path != "/" && ["/var/log/pods", "/var/log/containers"].iter().any(|logs| Path::new(logs).starts_with(path))
    })
}

/// Whether its containers have all started, or one is known to fail.
fn has_tried_all(view: &View) -> bool {
    let mut states = view.status.containers.iter().filter_map(|it| it.state.as_ref()?.state.as_ref());
    view.containers.len() == view.spec.containers.len()
        || states.any(|state| matches!(state, State::Waiting(why) if !why.message.is_empty()))
}

#[cfg(test)]
mod tests {
    use vm_agent_proto::v1::{HostPath, Volume};

    use super::*;

    #[test]
    fn a_log_agent_is_known_by_its_host_paths() {
        let is_one = |path: &str| {
            let source = Some(Source::HostPath(HostPath { path: path.into(), ..HostPath::default() }));
            mounts_logs(&PodSpec { volumes: vec![Volume { source, ..Volume::default() }], ..PodSpec::default() })
        };
        assert_eq!(["/var/log/", "/var/log/pods", "/", "/var/log/journal"].map(is_one), [true, true, false, false]);
    }
}
