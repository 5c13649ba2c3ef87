//! An EBS volume's block device.

use std::fs::{self, File};
use std::io::{self, Seek, SeekFrom};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use backon::{BlockingRetryable, ConstantBuilder};

/// The kernel takes a moment to show a device, and to let go of a file system after its last container has ended.
const PATIENCE: ConstantBuilder = ConstantBuilder::new().with_delay(Duration::from_millis(25)).with_max_times(400);

pub(super) struct Devices {
    pub listing: PathBuf,
    pub nodes: PathBuf,
}

impl Devices {
    pub fn of_instance() -> Self {
        Self { listing: "/sys/block".into(), nodes: "/dev".into() }
    }

    /// The name that was asked of EC2 says nothing, and udev's links can be stale, so only the serial counts.
    pub fn find(&self, volume_id: &str, partition: u32) -> io::Result<PathBuf> {
        let serial = volume_id.replace('-', "");
        let has_serial = |dir: &Path| fs::read_to_string(dir.join("device/serial")).is_ok_and(|it| it.trim() == serial);
        let suffix = if partition == 0 { String::new() } else { format!("p{partition}") };
        let look = || {
            let listed = fs::read_dir(&self.listing)?.flatten().filter(|entry| has_serial(&entry.path()));
            let mut nodes = listed.map(|entry| self.nodes.join(format!("{}{suffix}", entry.file_name().display())));
            let missing = || io::Error::other(format!("the instance has no NVMe device with the serial {serial}"));
            nodes.find(|node| node.exists()).ok_or_else(missing)
        };
        look.retry(PATIENCE).sleep(std::thread::sleep).call()
    }
}

pub(super) fn size(mut device: &File) -> io::Result<u64> {
    device.seek(SeekFrom::End(0))
}

/// The kernel refuses an exclusive open while the device is mounted in any namespace, or stacked under another.
pub(super) fn flush_unused(device: &Path) -> io::Result<()> {
    let open = || File::options().read(true).custom_flags(libc::O_EXCL).open(device);
    let is_busy = |error: &io::Error| error.kind() == io::ErrorKind::ResourceBusy;
    open.retry(PATIENCE).sleep(std::thread::sleep).when(is_busy).call()?.sync_all()
}
