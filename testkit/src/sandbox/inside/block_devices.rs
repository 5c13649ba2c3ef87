//! Volumes as loop devices, which an instance that is a set of namespaces sees as NVMe devices.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use rustix::fs::{CWD, FileType, Mode, OFlags, major, minor};
use rustix::ioctl::{Opcode, Setter, opcode};

use crate::ec2::Volume;
use crate::sandbox::layout::SandboxDir;
use crate::tools;

/// Makes or grows the sparse file that holds a volume's content.
pub fn backing_file(dir: &SandboxDir, volume: &Volume) -> io::Result<PathBuf> {
    let path = dir.volume(&volume.id);
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    let source = volume.source_volume_id.as_deref().map(|id| dir.volume(id));
    if let Some(source) = source.filter(|source| source.exists() && !path.exists()) {
        let copied = Command::new("cp").arg("--sparse=always").arg(source).arg(&path).status()?;
        copied.success().then_some(()).ok_or_else(|| io::Error::other(format!("cp ended with {copied}")))?;
    }
    File::options().create(true).append(true).open(&path)?.set_len(u64::from(volume.spec.size_gib) << 30)?;
    Ok(path)
}

/// The kernel frees it when this is dropped, or the sandbox is killed.
pub struct LoopDevice {
    path: PathBuf,
    number: u64,
    _open: File,
}

impl LoopDevice {
    pub fn new(file: &Path) -> Result<Self> {
        let path = PathBuf::from(losetup(&["--find", "--show"], file)?.trim());
        let open = File::open(&path)?;
        // While it is open, this only marks it.
        losetup(&["--detach"], &path)?;
        Ok(Self { path, number: open.metadata()?.rdev(), _open: open })
    }

    /// Gives it a node and a serial in the instance whose first process is `init`, with the size that its file has now.
    pub fn show(&self, init: u32, volume_id: &str) -> Result<()> {
        losetup(&["--set-capacity"], &self.path)?;
        let (node, listing) = self.places(init);
        if !node.exists() {
            rustix::fs::mknodat(CWD, &node, FileType::BlockDevice, Mode::from_raw_mode(0o660), self.number)?;
        }
        fs::create_dir_all(listing.join("device"))?;
        Ok(fs::write(listing.join("device/serial"), format!("{:20}\n", volume_id.replace('-', "")))?)
    }

    pub fn hide(&self, init: u32) {
        let (node, listing) = self.places(init);
        let _ = (fs::remove_file(node), fs::remove_dir_all(listing));
    }

    fn places(&self, init: u32) -> (PathBuf, PathBuf) {
        let (root, name) = (root_of(init), format!("nvme{}n1", minor(self.number) + 1));
        (root.join("dev").join(&name), root.join("sys/block").join(name))
    }

    pub fn is_mounted(&self) -> bool {
        let exclusive = File::options().read(true).custom_flags(OFlags::EXCL.bits() as i32).open(&self.path);
        exclusive.is_err_and(|error| error.kind() == io::ErrorKind::ResourceBusy)
    }

    /// Has its file system drop what it has not written yet. The end of a mount namespace alone would unmount it cleanly.
    #[allow(unsafe_code)]
    pub fn lose_power(&self, init: u32) -> io::Result<()> {
        const FS_IOC_SHUTDOWN: Opcode = opcode::read::<u32>(b'X', 125);
        const WITHOUT_FLUSHING_THE_LOG: u32 = 2;
        let mounts = fs::read_to_string(format!("/proc/{init}/mountinfo"))?;
        let device = format!("{}:{}", major(self.number), minor(self.number));
        let mut mounts = mounts.lines().map(|line| Vec::from_iter(line.split(' ')));
        let Some(place) = mounts.find(|it| it.get(2) == Some(&&*device)).and_then(|it| it.get(4).copied()) else {
            return Ok(());
        };
        let top = File::open(root_of(init).join(place.trim_start_matches('/')))?;
        // No other file system may ever get this call.
        if top.metadata()?.dev() == self.number {
            // SAFETY: for this opcode, ext4 and XFS only read a `u32`.
            unsafe { rustix::ioctl::ioctl(&top, Setter::<FS_IOC_SHUTDOWN, u32>::new(WITHOUT_FLUSHING_THE_LOG)) }?;
        }
        Ok(())
    }
}

fn root_of(process: u32) -> PathBuf {
    format!("/proc/{process}/root").into()
}

fn losetup(flags: &[&str], path: &Path) -> Result<String> {
    let output = Command::new(tools::find("losetup")?).args(flags).arg(path).output().context("cannot run losetup")?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr).trim_end());
    Ok(String::from_utf8(output.stdout)?)
}
