//! What the agent's own privileges allow its containers.

use std::ops::Range;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::Path;
use std::{fs, io};

use oci_spec::runtime::{LinuxDevice, LinuxDeviceType};

use crate::privilege::{in_user_namespace, mapped_ids};
use crate::runtime::api::{Error, HostMount};
use crate::runtime::invocation::{User, absolute};

pub(super) struct HostAccess {
    pub user_namespace: bool,
    pub uids: Vec<Range<u64>>,
    pub gids: Vec<Range<u64>>,
    /// The bounding set, a bit for each capability.
    pub capabilities: u64,
    pub oom_score_adj: i32,
}

impl HostAccess {
    pub fn inspect() -> io::Result<Self> {
        let read = |name| fs::read_to_string(Path::new("/proc/self").join(name));
        let status = read("status")?;
        let bounding_set = status.lines().find_map(|line| line.strip_prefix("CapBnd:")).unwrap_or_default();
        Ok(Self {
            user_namespace: in_user_namespace(),
            uids: mapped_ids("uid_map"),
            gids: mapped_ids("gid_map"),
            capabilities: u64::from_str_radix(bounding_set.trim(), 16).map_err(io::Error::other)?,
            oom_score_adj: read("oom_score_adj")?.trim().parse().map_err(io::Error::other)?,
        })
    }

    pub fn has_gid(&self, gid: u32) -> bool {
        self.gids.iter().any(|range| range.contains(&gid.into()))
    }

    /// Refuses a user that does not exist in our user namespace, and leaves out such supplementary groups.
    pub fn admit(&self, mut user: User) -> Result<User, Error> {
        let User { uid, gid, .. } = user;
        if !self.uids.iter().any(|range| range.contains(&uid.into())) || !self.has_gid(gid) {
            return Err(Error::Config(format!(
                "cannot run as {uid}:{gid}: the agent runs without root, in a user namespace that lacks these ids"
            )));
        }
        if self.user_namespace && user.groups != [gid] {
            tracing::warn!(groups = ?user.groups, "supplementary groups cannot be set in a user namespace");
        }
        user.groups.retain(|_| !self.user_namespace);
        Ok(user)
    }
}

/// The device nodes below `dir`, as OCI devices, without those that each container has its own of.
pub(super) fn devices(dir: &Path) -> Vec<LinuxDevice> {
    let mut found = Vec::new();
    for entry in fs::read_dir(dir).into_iter().flatten().flatten() {
        if matches!(entry.file_name().to_str(), None | Some("pts" | "ptmx" | "shm" | "fd" | "mqueue" | "console")) {
            continue;
        }
        match entry.metadata() {
            Ok(metadata) if metadata.is_dir() => found.extend(devices(&entry.path())),
            Ok(metadata) => found.extend(device(&entry.path(), &metadata)),
            Err(_) => {}
        }
    }
    found
}

pub(super) fn volume_devices(mounts: &[HostMount]) -> io::Result<Vec<(LinuxDevice, bool)>> {
    let of = |HostMount { source, mount }: &HostMount| {
        let found = device(Path::new(&absolute(&mount.path)), &fs::metadata(source)?);
        Ok((found.ok_or_else(|| io::Error::other("it is no device"))?, mount.read_only))
    };
    mounts.iter().filter(|it| it.mount.device).map(of).collect()
}

/// The OCI device that shows a node of the instance's at `path`.
pub(super) fn device(path: &Path, node: &fs::Metadata) -> Option<LinuxDevice> {
    let kind = node.file_type();
    let kind =
        kind.is_char_device().then_some(LinuxDeviceType::C).or(kind.is_block_device().then_some(LinuxDeviceType::B))?;
    let mut device = LinuxDevice::default();
    device.set_path(path.into()).set_typ(kind).set_file_mode(Some(node.mode() & 0o777));
    device.set_major(rustix::fs::major(node.rdev()).into()).set_minor(rustix::fs::minor(node.rdev()).into());
    device.set_uid(Some(node.uid())).set_gid(Some(node.gid()));
    Some(device)
}
