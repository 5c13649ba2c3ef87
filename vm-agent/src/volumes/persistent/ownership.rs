//! `fsGroup` on a volume that has content.

use std::fs::{self, Metadata, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt, lchown};
use std::path::Path;

const FILE_MODE: u32 = 0o660;
const DIRECTORY_MODE: u32 = 0o2770;

/// No container runs yet, so nothing changes under the walk. As on a kubelet, an entry that fails is passed over.
pub(super) fn give_to_group(root: &Path, group: u32, only_on_mismatch: bool) -> io::Result<()> {
    let top = fs::metadata(root)?;
    if only_on_mismatch && top.gid() == group && top.mode() & DIRECTORY_MODE == DIRECTORY_MODE {
        return Ok(());
    }
    let mut unread = vec![root.to_owned()];
    while let Some(dir) = unread.pop() {
        for entry in fs::read_dir(&dir).into_iter().flatten().flatten() {
            let (path, Ok(found)) = (entry.path(), entry.metadata()) else { continue };
            if let Err(error) = change(&path, &found, group) {
                tracing::warn!(%error, "an entry of a volume keeps its group");
            }
            unread.extend(found.is_dir().then_some(path));
        }
    }
    // Last, as it stands for all the rest.
    change(root, &top, group)
}

fn change(path: &Path, found: &Metadata, group: u32) -> io::Result<()> {
    let mode = found.mode() & 0o7777 | if found.is_dir() { DIRECTORY_MODE } else { FILE_MODE };
    if found.gid() != group {
        lchown(path, None, Some(group))?;
    }
    // A change of group clears the set-id bits.
    if !found.is_symlink() && (found.gid() != group || found.mode() & 0o7777 != mode) {
        fs::set_permissions(path, Permissions::from_mode(mode))?;
    }
    Ok(())
}
