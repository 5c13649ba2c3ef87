//! Making, checking, mounting and growing the file system on a device.

use std::fs::File;
use std::io;
use std::path::Path;

use vm_agent_proto::v1::EbsVolume;

use super::super::access::invalid;
use super::programs::{self, Program};
use super::{blank, device};

const XFS: &str = "xfs";
const DEFAULT: &str = "ext4";
const KNOWN: [&str; 4] = ["ext2", "ext3", DEFAULT, XFS];
/// `blkid` ends with this if it finds no signature.
const NOTHING_FOUND: i32 = 2;
/// `e2fsck` ends with this if it has repaired all that was wrong.
const REPAIRED: i32 = 1;
/// And with this if the file system has a feature that it does not know. Then the kernel decides, as on a node.
const TOO_NEW: i32 = 12;

/// Formats the device first if it is blank, and in no other case.
pub(super) fn mount(device: &Path, target: &Path, volume: &EbsVolume, read_only: bool) -> io::Result<()> {
    let wanted = volume.fs_type.to_ascii_lowercase();
    if !wanted.is_empty() && !KNOWN.contains(&&*wanted) {
        return Err(invalid(format!("the fsType {wanted:?} is none of {}", KNOWN.join(", "))));
    }
    let kind = match signature(device)? {
        None => format(device, if wanted.is_empty() { DEFAULT } else { &wanted }, volume, read_only)?,
        Some(found) if !KNOWN.contains(&&*found) => return Err(left_alone(&format!("it holds {found}"))),
        Some(found) if !wanted.is_empty() && (wanted == XFS) != (found == XFS) => {
            return Err(left_alone(&format!("it holds {found}, and its fsType is {wanted}")));
        }
        Some(found) => {
            if found != XFS && !read_only {
                let checked = Program::new("e2fsck").arg("-p").arg(device).allowing(&[REPAIRED, TOO_NEW]).run();
                checked.map_err(|error| left_alone(&format!("its file system is damaged ({error})")))?;
            }
            found
        }
    };
    // Volumes from one snapshot share their UUID.
    let own = [(kind == XFS).then_some("nouuid"), read_only.then_some("ro")];
    programs::mount(
        &kind,
        device,
        target,
        volume.mount_options.iter().map(String::as_str).chain(own.into_iter().flatten()),
    )
}

/// Does nothing if it fills the device already.
pub(super) fn grow(device: &Path, target: &Path) -> io::Result<()> {
    let program = match signature(device)?.as_deref() {
        Some(XFS) => Program::new("xfs_growfs").arg("-d").arg(target),
        _ => Program::new("resize2fs").arg(device),
    };
    program.run().map(drop)
}

fn format(device: &Path, kind: &str, volume: &EbsVolume, read_only: bool) -> io::Result<String> {
    let file = File::open(device)?;
    if !blank::is_blank(&file, device::size(&file)?, volume.may_read_random)? {
        return Err(left_alone("it has no file system that can be read, and is not blank"));
    }
    if read_only {
        return Err(left_alone("it is blank, and read-only"));
    }
    let program = Program::new(&format!("mkfs.{kind}")).arg("-q");
    // As on a node, no blocks are set aside for root.
    let program = if kind == XFS { program } else { program.arg("-m0") };
    volume.format_options.iter().fold(program, Program::arg).arg(device).run()?;
    Ok(kind.to_owned())
}

/// The kind of file system, or in words whatever else is there.
fn signature(device: &Path) -> io::Result<Option<String>> {
    let probe = Program::new("blkid").arg("-p").arg("-o").arg("export").arg(device).allowing(&[NOTHING_FOUND]);
    let found = probe.run().map_err(|error| left_alone(&format!("what it holds cannot be told ({error})")))?;
    let value = |key: &str| found.lines().find_map(|line| line.strip_prefix(key));
    Ok(value("TYPE=").or(value("PTTYPE=").map(|_| "a partition table")).map(str::to_owned))
}

fn left_alone(why: &str) -> io::Error {
    io::Error::other(format!("the device is not formatted or mounted: {why}"))
}
