//! How much of the disk a directory uses.

use std::collections::HashSet;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use vm_agent_proto::v1::VolumeUsage;

pub(crate) fn of_file_system(name: &str, path: &Path) -> Option<VolumeUsage> {
    let disk = rustix::fs::statvfs(path).ok()?;
    let bytes = |blocks: u64| blocks.saturating_mul(disk.f_frsize);
    Some(VolumeUsage {
        name: name.to_owned(),
        capacity_bytes: bytes(disk.f_blocks),
        used_bytes: bytes(disk.f_blocks.saturating_sub(disk.f_bfree)),
        available_bytes: bytes(disk.f_bavail),
        inodes: disk.f_files,
        inodes_free: disk.f_ffree,
    })
}

/// Counts blocks in use, each file once. Files come and go meanwhile, so one that cannot be read counts as nothing.
/// Stops counting once it is past `limit`.
pub(crate) fn used(root: &Path, limit: u64) -> u64 {
    let Ok(device) = fs::metadata(root).map(|found| found.dev()) else { return 0 };
    let (mut dirs, mut linked, mut used) = (vec![root.to_owned()], HashSet::new(), 0);
    while let Some(dir) = dirs.pop() {
        for entry in fs::read_dir(dir).into_iter().flatten().flatten() {
            let Some(found) = entry.metadata().ok().filter(|found| found.dev() == device) else { continue };
            if found.is_dir() {
                dirs.push(entry.path());
            } else if found.nlink() > 1 && !linked.insert(found.ino()) {
                continue;
            }
            used += found.blocks() * 512;
            if used > limit {
                return used;
            }
        }
    }
    used
}
