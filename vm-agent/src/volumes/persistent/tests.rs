use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt};

use tempfile::TempDir;
use vm_agent_proto::v1::NfsMount;

use super::programs::Program;
use super::*;

const MIB: u64 = 1 << 20;

/// A file does for a device, up to the mount.
struct Disk {
    dir: TempDir,
    path: PathBuf,
    file: File,
}

impl Disk {
    fn of(size: u64) -> Self {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("disk");
        let file = File::create_new(&path).unwrap();
        file.set_len(size).unwrap();
        Self { dir, path, file }
    }

    fn with_ext4(self) -> Self {
        Program::new("mkfs.ext4").arg("-q").arg(&self.path).run().unwrap();
        self
    }

    fn writing(self, offset: u64, bytes: &[u8]) -> Self {
        self.file.write_all_at(bytes, offset).unwrap();
        self
    }

    fn is_blank(&self, may_read_random: bool) -> bool {
        blank::is_blank(&self.file, device::size(&self.file).unwrap(), may_read_random).unwrap()
    }

    fn refusal(&self, fs_type: &str, read_only: bool) -> String {
        let before = fs::read(&self.path).unwrap();
        let volume = EbsVolume { fs_type: fs_type.into(), ..EbsVolume::default() };
        let error = file_system::mount(&self.path, &self.dir.path().join("absent"), &volume, read_only).unwrap_err();
        assert!(fs::read(&self.path).unwrap() == before, "it was changed, and then: {error}");
        error.to_string()
    }
}

fn noise(length: u64) -> Vec<u8> {
    let mut bytes = vec![0; length as usize];
    aws_lc_rs::rand::fill(&mut bytes).unwrap();
    bytes
}

#[test]
fn zeros_are_blank_and_noise_only_on_an_encrypted_volume() {
    let noisy = || Disk::of(16 * MIB).writing(0, &noise(16 * MIB));
    assert!(Disk::of(1024 * MIB).is_blank(false) && Disk::of(1024 * MIB).is_blank(true));
    assert!(noisy().is_blank(true) && !noisy().is_blank(false));
    assert!(!noisy().writing(MIB, &[0; 4096]).is_blank(true));
    assert!(!Disk::of(0).is_blank(false));
    for offset in [0, 5 * MIB, 128 * MIB, 1024 * MIB - 1] {
        assert!(!Disk::of(1024 * MIB).writing(offset, b"x").is_blank(true), "{offset}");
    }
}

#[test]
fn a_file_system_that_has_lost_its_start_is_not_blank() {
    for start in [vec![0; 64 << 20], noise(64 * MIB)] {
        let disk = Disk::of(1024 * MIB).with_ext4().writing(0, &start);
        assert!(!disk.is_blank(false) && !disk.is_blank(true));
    }
}

#[test]
fn what_is_unknown_damaged_or_of_another_kind_is_left_as_it_is() {
    let disk = || Disk::of(16 * MIB);
    let table = [[0x80, 0, 0, 0, 0x83, 0, 0, 0, 0, 8, 0, 0, 0, 8, 0, 0], [0; 16], [0; 16], [0; 16]].concat();
    for (disk, fs_type, read_only, why) in [
        (disk().writing(4096, b"rows"), "", false, "is not blank"),
        (disk().with_ext4().writing(1024, &[0; 1024]), "", false, "is not blank"),
        (disk().with_ext4(), "xfs", false, "it holds ext4, and its fsType is xfs"),
        (disk().writing(446, &table).writing(510, &[0x55, 0xaa]), "", false, "a partition table"),
        (disk(), "", true, "blank, and read-only"),
        (disk(), "../ntfs", false, "is none of"),
    ] {
        let refusal = disk.refusal(fs_type, read_only);
        assert!(refusal.contains(why), "{refusal}");
    }
}

#[test]
fn a_device_is_known_by_its_serial_alone() {
    let dir = tempfile::tempdir().unwrap();
    let devices = device::Devices { listing: dir.path().join("block"), nodes: dir.path().into() };
    for (name, serial) in [("nvme0n1", "vol0aa1"), ("nvme1n1", "vol0aa     \n")] {
        fs::create_dir_all(devices.listing.join(name).join("device")).unwrap();
        fs::write(devices.listing.join(name).join("device/serial"), serial).unwrap();
    }
    ["nvme0n1", "nvme1n1", "nvme1n1p2"].iter().for_each(|name| fs::write(dir.path().join(name), "").unwrap());
    let found = [0, 2].map(|partition| devices.find("vol-0aa", partition).unwrap());
    assert_eq!(found, ["nvme1n1", "nvme1n1p2"].map(|name| dir.path().join(name)));
}

#[test]
fn the_group_gets_every_entry_but_not_what_a_link_leads_to() {
    let (volume, outside) = (tempfile::tempdir().unwrap(), tempfile::NamedTempFile::new().unwrap());
    let (root, file) = (volume.path(), volume.path().join("dir/file"));
    fs::create_dir(root.join("dir")).unwrap();
    fs::write(&file, "").unwrap();
    fs::set_permissions(&file, fs::Permissions::from_mode(0o4500)).unwrap();
    symlink(outside.path(), root.join("link")).unwrap();
    let access = |path: &Path| fs::metadata(path).map(|it| (it.gid(), it.mode() & 0o7770)).unwrap();
    ownership::give_to_group(root, 7, true).unwrap();
    assert_eq!([&file, &root.join("dir"), outside.path()].map(access), [(7, 0o4760), (7, 0o2770), (0, 0o600)]);

    std::os::unix::fs::chown(&file, None, Some(8)).unwrap();
    let groups =
        [true, false].map(|on_mismatch| ownership::give_to_group(root, 7, on_mismatch).map(|()| access(&file).0));
    assert_eq!(groups.map(Result::unwrap), [8, 7]);
}

#[test]
fn efs_is_never_mounted_in_the_clear_for_lack_of_its_helper() {
    let way = |source: &str| Some(NfsMount { source: source.into(), options: Vec::new() });
    let kind = |efs, plain, helpers: &[&str]| {
        let volume = NfsVolume { efs, plain, read_only: false };
        nfs::choose(&volume, |kind| helpers.contains(&kind)).map(|(kind, _)| kind).map_err(|error| error.to_string())
    };
    assert_eq!(kind(way("fs-1:/"), way("host:/"), &["efs", "nfs"]), Ok("efs"));
    assert_eq!(kind(way("fs-1:/"), way("host:/"), &["nfs"]), Ok("nfs"));
    assert!(kind(way("fs-1:/"), None, &["nfs"]).unwrap_err().contains("amazon-efs-utils"));
    assert!(kind(None, way("-o:/"), &["nfs"]).unwrap_err().contains("no host"));
}

#[test]
fn nothing_is_set_up_after_a_release() {
    let dir = tempfile::tempdir().unwrap();
    let volumes = Persistent::new(dir.path().into());
    volumes.release().unwrap();
    let error = volumes.set_up_ebs(&EbsVolume { id: "vol-1".into(), ..EbsVolume::default() }, &PodSpec::default());
    assert!(error.unwrap_err().to_string().contains("released"));
}
