//! How much of the disk a directory uses.

use std::collections::HashSet;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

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
