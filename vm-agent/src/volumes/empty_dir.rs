//! Scratch volumes, on disk and in memory.

use std::fs::{self, DirBuilder};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::Path;

use vm_agent_proto::v1::{EmptyDir, PodSpec};

use super::access::{make_dirs, set_dir_access};
use super::mounting::{self, Backing};

/// Returns whether it is still unfinished. It starts with no permissions, and later they are the containers' to change.
pub(super) fn create_unfinished(path: &Path) -> io::Result<bool> {
    if !path.exists() {
        path.parent().map_or(Ok(()), make_dirs)?;
        DirBuilder::new().mode(0o0).create(path)?;
    }
    Ok(fs::metadata(path)?.mode() & 0o777 == 0)
}

pub(super) fn set_up(path: &Path, settings: &EmptyDir, spec: &PodSpec, backing: Backing) -> io::Result<()> {
    create_unfinished(path)?;
    if settings.memory && backing == Backing::Mounts {
        let pod_limit = spec.resources.map_or(0, |resources| resources.memory_limit_bytes);
        let size = [settings.size_limit_bytes, pod_limit].into_iter().filter(|limit| *limit > 0).min();
        mounting::ensure_tmpfs(path, &format!("mode=0,size={}", size.map_or("100%".into(), |size| size.to_string())))?;
    }
    if create_unfinished(path)? {
        set_dir_access(path, spec.fs_group, if settings.memory { 0o1777 } else { 0o777 })?;
    }
    Ok(())
}
