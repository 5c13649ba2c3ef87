//! The pod's `/etc/hosts` and `/etc/resolv.conf`.

use std::path::Path;
use std::{fs, io};

use vm_agent_proto::v1::PodSpec;

use super::access::{make_dirs, set_access};
use super::resolver;
use crate::files::{read_if_present, replace};

pub(super) fn write_hosts(path: &Path, memory: &Path, spec: &PodSpec) -> io::Result<()> {
    match spec.hosts_file.as_str() {
        "" => write(path, memory, &read_if_present(Path::new("/etc/hosts"))?.unwrap_or_default()),
        given => write(path, memory, given.as_bytes()),
    }
}

pub(super) fn write_resolv_conf(path: &Path, memory: &Path, spec: &PodSpec) -> io::Result<()> {
    write(path, memory, resolver::merge(&resolver::of_instance(Path::new("/"))?, spec.dns.as_ref())?.as_bytes())
}

/// Writes in place, as containers have the file itself mounted, and only on a change, as they may edit it.
/// The record of what was written is in `memory`, so that a reboot, which may have torn the file, renews it.
fn write(path: &Path, memory: &Path, content: &[u8]) -> io::Result<()> {
    let record = memory.join(path.file_name().unwrap_or_default()).with_added_extension("written");
    if path.exists() && read_if_present(&record)?.as_deref() == Some(content) {
        return Ok(());
    }
    path.parent().into_iter().chain([memory]).try_for_each(make_dirs)?;
    fs::write(path, content)?;
    set_access(path, None, None, 0o644)?;
    replace(&record, content)
}
