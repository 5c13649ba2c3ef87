//! Holds a pod to its `ephemeral-storage` limits.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use vm_agent_proto::v1::{Container, ContainerKind, PodSpec};

use crate::disk_use::{of_file_system, used};
use crate::quantity::quantity;
use crate::{daemon_sets, image, logs};

/// Why the pod must be evicted, if it must. `runs` has each running container's directory, and that of its log.
pub(super) fn over_limit(
    spec: &PodSpec,
    runs: &BTreeMap<String, [PathBuf; 2]>,
    empty_dirs: &[PathBuf],
) -> Option<String> {
    let total_limit = Some(total_limit(spec)).filter(|limit| *limit > 0)?;
    let mut total: u64 = empty_dirs.iter().map(|dir| used(dir, total_limit)).sum();
    for container in &spec.containers {
        let own = runs.get(&container.name).map_or(0, |[dir, log]| used(dir, total_limit) + logs::bytes_elsewhere(log));
        let limit = limit(container);
        if limit > 0 && own > limit {
            let (name, limit) = (&container.name, quantity(limit));
            return Some(format!("Container {name} exceeded its local ephemeral storage limit {limit:?}. "));
        }
        total += own;
    }
    let limit = quantity(total_limit);
    (total > total_limit)
        .then(|| format!("Pod ephemeral local storage usage exceeds the total limit of containers {limit}. "))
}

/// Whether the pod is to blame for a full disk: it is alone there, or holds a tenth of it.
pub(super) fn has_filled_disk(state_dir: &Path) -> bool {
    of_file_system("", state_dir).is_none_or(|disk| is_alone_or_holds(state_dir, disk.capacity_bytes / 10))
}

fn is_alone_or_holds(state_dir: &Path, bytes: u64) -> bool {
    let entries = |dir: &Path| fs::read_dir(dir).into_iter().flatten().flatten();
    let own = entries(state_dir).filter(|it| it.file_name() != daemon_sets::DIR && it.file_name() != image::DIR);
    entries(&state_dir.join(daemon_sets::DIR)).next().is_none()
        || own.map(|it| used(&it.path(), bytes)).sum::<u64>() >= bytes
}

fn limit(container: &Container) -> u64 {
    container.resources.map_or(0, |resources| resources.storage_limit_bytes)
}

/// The most that containers which run at one time may use. As on a kubelet, one without a limit adds nothing.
fn total_limit(spec: &PodSpec) -> u64 {
    let (mut long_running, mut most) = (0_u64, 0);
    for container in &spec.containers {
        let together = long_running.saturating_add(limit(container));
        most = most.max(together);
        if container.kind() != ContainerKind::Init {
            long_running = together;
        }
    }
    most
}

#[cfg(test)]
mod tests {
    use vm_agent_proto::v1::Resources;

    use super::*;

    #[test]
    fn a_container_is_held_to_its_own_limit_and_the_pod_to_their_sum() {
        let [a, b, volume] = [(); 3].map(|()| tempfile::tempdir().unwrap());
        let container = |name: &str, kind: ContainerKind, mebibytes: u64| Container {
            name: name.into(),
            kind: kind.into(),
            resources: Some(Resources { storage_limit_bytes: mebibytes << 20, ..Resources::default() }),
            ..Container::default()
        };
        let containers = [
            container("i", ContainerKind::Init, 2),
            container("a", ContainerKind::App, 1),
            container("b", ContainerKind::App, 2),
        ];
        let spec = PodSpec { containers: containers.into(), ..PodSpec::default() };
        let runs = BTreeMap::from(
            [("a", &a), ("b", &b)].map(|(name, dir)| (name.into(), [(); 2].map(|()| dir.path().into()))),
        );
        let after_writing = |dir: &tempfile::TempDir, kibibytes: usize| {
            std::fs::write(dir.path().join("file"), vec![1; kibibytes << 10]).unwrap();
            over_limit(&spec, &runs, &[volume.path().into()]).unwrap_or_default()
        };
        assert_eq!(after_writing(&b, 1500), "");
        assert_eq!(
            after_writing(&volume, 1600),
            "Pod ephemeral local storage usage exceeds the total limit of containers 3Mi. "
        );
        assert_eq!(after_writing(&a, 1100), r#"Container a exceeded its local ephemeral storage limit "1Mi". "#);
        assert_eq!(over_limit(&PodSpec::default(), &runs, &[volume.path().into()]), None);
    }

    #[test]
    fn beside_daemon_sets_only_the_pods_own_files_count_against_it() {
        let state = tempfile::tempdir().unwrap();
        let after_writing = |dir: &str| {
            fs::create_dir_all(state.path().join(dir)).unwrap();
            fs::write(state.path().join(dir).join("file"), vec![1; 2 << 20]).unwrap();
            is_alone_or_holds(state.path(), 1 << 20)
        };
        assert_eq!([image::DIR, daemon_sets::DIR, "volumes"].map(after_writing), [true, false, true]);
    }
}
