//! Mounting EFS and other NFS servers.

use std::io;
use std::path::Path;

use vm_agent_proto::v1::{NfsMount, NfsVolume};

use super::super::access::invalid;
use super::programs;

pub(super) fn mount(volume: &NfsVolume, target: &Path) -> io::Result<()> {
    let (kind, NfsMount { source, options }) = choose(volume, programs::has_mount_helper)?;
    let options = options.iter().map(String::as_str).chain(volume.read_only.then_some("ro"));
    programs::mount(kind, Path::new(source), target, options)
}

pub(super) fn choose(volume: &NfsVolume, has_helper: impl Fn(&str) -> bool) -> io::Result<(&'static str, &NfsMount)> {
    let (kind, mount) = match (&volume.efs, &volume.plain) {
        (Some(efs), _) if has_helper("efs") => ("efs", efs),
        (_, Some(plain)) if has_helper("nfs") => ("nfs", plain),
        (_, Some(_)) => return Err(invalid("the instance's image lacks mount.nfs, from nfs-utils or nfs-common")),
        (_, None) => {
            let why = "which TLS, IAM and access points need";
            return Err(invalid(format!("the instance's image lacks mount.efs, from amazon-efs-utils, {why}")));
        }
    };
    // A helper gets the source as its first argument.
    if mount.source.starts_with('-') { Err(invalid("its server is no host")) } else { Ok((kind, mount)) }
}
