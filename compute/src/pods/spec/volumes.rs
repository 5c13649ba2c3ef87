//! Volumes of the agent's spec.

use k8s_openapi::api::core::v1::{HostPathVolumeSource, Volume};
use provider_core::ParsedQuantity;
use provider_core::pod::{Cause, PodInputs, VolumeFile};
use vm_agent_proto::v1::{self, HostPathKind, volume::Source};

use super::{cause, image};
use crate::refusal;
use crate::volumes::{PodVolume, is_persistent};

/// A refused container uses none: a volume that cannot be set up would keep all others from restarting.
pub(super) fn is_used_by(container: &v1::Container, volume: &str) -> bool {
    let is_named = container.mounts.iter().any(|mount| mount.volume == volume)
        || container.env_file_keys.iter().any(|key| key.volume == volume);
    is_named && container.blocked.as_ref().is_none_or(|why| why.reason != "Unsupported")
}

/// `None` for a kind that an instance cannot give.
pub(super) fn build(volume: &Volume, inputs: &PodInputs, persistent: &[PodVolume]) -> Option<v1::Volume> {
    let source = if refusal::of_volume_kind(volume).is_some() {
        return None;
    } else if is_persistent(volume) {
        persistent.iter().find(|it| it.name == volume.name)?.source.clone()
    } else if let Some(empty) = &volume.empty_dir {
        let limit =
            empty.size_limit.as_ref().and_then(|limit| ParsedQuantity::try_from(limit).ok()).unwrap_or_default();
        Source::EmptyDir(v1::EmptyDir {
            memory: empty.medium.as_deref() == Some("Memory"),
            size_limit_bytes: limit.units(),
            cache: None,
        })
    } else if let Some(host) = &volume.host_path {
        Source::HostPath(host_path(host))
    } else if let Some(source) = &volume.image {
        let logins = inputs.image_volume_credentials.get(&volume.name).map_or(&[][..], Vec::as_slice);
        Source::Image(image::build(&source.reference, &source.pull_policy, logins))
    } else {
        // A kubelet has these modes from the emptyDir that it writes to, on disk or in memory.
        let mode = if volume.config_map.is_some() { 0o777 } else { 0o1777 };
        match inputs.volumes.get(&volume.name) {
            Some(Ok(files)) => Source::Files(v1::Files { files: files.iter().map(file).collect(), mode }),
            Some(Err(why)) => Source::Unavailable(cause(why)),
            None => Source::Unavailable(cause(&Cause::new("ContainerCreating", ""))),
        }
    };
    Some(v1::Volume { name: volume.name.clone(), source: Some(source) })
}

fn file(file: &VolumeFile) -> v1::File {
    v1::File { path: file.path.clone(), content: file.content.clone(), mode: file.mode, owner: file.owner }
}

fn host_path(host: &HostPathVolumeSource) -> v1::HostPath {
    let kind = match host.type_.as_deref() {
        Some("DirectoryOrCreate") => HostPathKind::DirectoryOrCreate,
        Some("Directory") => HostPathKind::Directory,
        Some("FileOrCreate") => HostPathKind::FileOrCreate,
        Some("File") => HostPathKind::File,
        Some("Socket") => HostPathKind::Socket,
        Some("CharDevice") => HostPathKind::CharDevice,
        Some("BlockDevice") => HostPathKind::BlockDevice,
        _ => HostPathKind::Unchecked,
    };
    v1::HostPath { path: host.path.clone(), kind: kind.into() }
}
