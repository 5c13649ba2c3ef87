//! Paths of the instance itself.

use std::fs::{self, DirBuilder, OpenOptions};
use std::io;
use std::os::unix::fs::{DirBuilderExt, FileTypeExt, OpenOptionsExt};
use std::path::Path;

use vm_agent_proto::v1::{HostPath, HostPathKind as Kind};

use super::access::invalid;

pub(super) fn set_up(host: &HostPath) -> io::Result<()> {
    let path = Path::new(&host.path);
    if !path.is_absolute() {
        return Err(invalid(format!("hostPath {:?} is not absolute", host.path)));
    }
    match host.kind() {
        _ if path.exists() => {}
        // Under a kubelet it is the container runtime that makes a missing unchecked path.
        Kind::Unchecked | Kind::DirectoryOrCreate => DirBuilder::new().recursive(true).mode(0o755).create(path)?,
        Kind::FileOrCreate => drop(OpenOptions::new().append(true).create(true).mode(0o644).open(path)?),
        _ => {}
    }
    let (fits, wanted): (fn(&fs::FileType) -> bool, _) = match host.kind() {
        Kind::Unchecked => return Ok(()),
        Kind::Directory | Kind::DirectoryOrCreate => (fs::FileType::is_dir, "directory"),
        Kind::File | Kind::FileOrCreate => (fs::FileType::is_file, "file"),
        Kind::Socket => (FileTypeExt::is_socket, "socket file"),
        Kind::CharDevice => (FileTypeExt::is_char_device, "character device"),
        Kind::BlockDevice => (FileTypeExt::is_block_device, "block device"),
    };
    if fs::metadata(path).is_ok_and(|found| fits(&found.file_type())) {
        return Ok(());
    }
    Err(invalid(format!("hostPath type check failed: {} is not a {wanted}", host.path)))
}
