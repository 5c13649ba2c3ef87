use std::fs;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};

use tempfile::TempDir;
use vm_agent_proto::v1::volume::Source;
use vm_agent_proto::v1::{Cause, Container, EmptyDir, File, Files, HostPath, HostPathKind, Mount, PodSpec, Volume};

use super::mounting::Backing;
use super::{VolumeError, Volumes};

/// Opens its volumes anew for each call, as a restarted agent would.
struct Fixture(TempDir, Backing);

impl Fixture {
    fn new(backing: Backing) -> Self {
        Self(tempfile::tempdir().unwrap(), backing)
    }

    fn volumes(&self) -> Volumes {
        Volumes::new(&self.0.path().join("disk"), &self.0.path().join("run"), self.1)
    }

    fn mount(&self, spec: &PodSpec, sub_path: &str) -> Result<PathBuf, VolumeError> {
        self.volumes().sync(spec)?;
        let mount = Mount { volume: "v".into(), sub_path: sub_path.into(), ..Mount::default() };
        let container = Container { name: "c".into(), mounts: vec![mount], ..Container::default() };
        let found = self.volumes().mounts(spec, &container, &Default::default())?.remove(0);
        let writable = matches!(spec.volumes[0].source, Some(Source::EmptyDir(_) | Source::HostPath(_)));
        assert_eq!(found.mount.read_only, !writable);
        Ok(found.source)
    }
}

fn pod(source: Source) -> PodSpec {
    PodSpec { volumes: vec![Volume { name: "v".into(), source: Some(source) }], ..PodSpec::default() }
}

fn scratch(memory: bool, size_limit_bytes: u64) -> PodSpec {
    pod(Source::EmptyDir(EmptyDir { memory, size_limit_bytes, cache: None }))
}

fn files(entries: &[(&str, &'static str)]) -> PodSpec {
    let file = |&(path, text): &(&str, &'static str)| File {
        path: path.into(),
        content: text.into(),
        mode: 0o600,
        owner: None,
    };
    pod(Source::Files(Files { files: entries.iter().map(file).collect(), mode: 0 }))
}

fn read(path: impl AsRef<Path>) -> String {
    fs::read_to_string(path).unwrap()
}

fn mode(path: impl AsRef<Path>) -> u32 {
    fs::metadata(path).unwrap().mode() & 0o7777
}

#[test]
fn files_change_together_and_only_when_they_differ() {
    let fixture = Fixture::new(Backing::Directories);
    let first = files(&[("a", "1"), ("./deep/b", "2")]);
    let volume = fixture.mount(&first, "").unwrap();
    let version = || fs::read_link(volume.join("..data")).unwrap();
    let before = version();
    assert_eq!((read(volume.join("deep/b")), mode(volume.join("a"))), ("2".into(), 0o600));
    assert_eq!(fs::read_link(volume.join("deep")).unwrap(), Path::new("..data/deep"));
    fixture.mount(&first, "").unwrap();
    assert_eq!(version(), before);

    fixture.mount(&files(&[("a", "3"), ("c", "4")]), "").unwrap();
    let mut names: Vec<PathBuf> = fs::read_dir(&volume).unwrap().map(|it| it.unwrap().file_name().into()).collect();
    names.sort();
    assert_eq!(names, [version(), "..data".into(), "a".into(), "c".into()]);
    assert_eq!(read(volume.join("a")), "3");
}

#[test]
fn a_bad_or_missing_update_leaves_the_files_as_they_were() {
    let fixture = Fixture::new(Backing::Directories);
    let cause = Cause { reason: "FailedMount".into(), message: "secret \"s\" not found".into() };
    let missing = pod(Source::Unavailable(cause.clone()));
    assert_eq!(fixture.mount(&missing, "").unwrap_err().cause(), cause);

    fixture.mount(&files(&[("a", "kept")]), "").unwrap();
    for path in ["../x", "/x", "..data", "a/../../x", "", "a/below-a-file"] {
        let cause = fixture.mount(&files(&[("a", "lost"), (path, "")]), "").unwrap_err().cause();
        assert!(cause.reason == "FailedMount" && cause.message.contains("volume \"v\""), "{cause:?}");
        assert_eq!(read(fixture.mount(&missing, "a").unwrap()), "kept");
    }
}

#[test]
fn an_fs_group_may_read_files_and_owns_scratch_space() {
    let real_root = !crate::privilege::needs_userxattr();
    let (user, group) = if real_root {
        (1000, 2000)
    } else {
        (rustix::process::geteuid().as_raw(), rustix::process::getegid().as_raw())
    };
    let token = File { path: "token".into(), mode: 0o600, owner: Some(user), ..File::default() };
    for (spec, path, expected) in [
        (pod(Source::Files(Files { files: vec![token], mode: 0 })), "token", 0o640),
        (scratch(false, 0), "made", 0o2777),
    ] {
        let fixture = Fixture::new(Backing::Directories);
        let path = fixture.mount(&PodSpec { fs_group: Some(group), ..spec }, path).unwrap();
        let found = fs::metadata(&path).unwrap();
        assert_eq!((mode(&path), found.gid()), (expected, group));
        assert!(found.is_dir() || found.uid() == user);
    }
}

#[test]
fn scratch_space_is_kept_and_measured() {
    let (fixture, spec) = (Fixture::new(Backing::Directories), scratch(false, 1 << 20));
    let volume = fixture.mount(&spec, "").unwrap();
    assert_eq!(mode(&volume), 0o777);
    let noise =
        || (0..700_000_u32).map(|n| (n.wrapping_mul(n).wrapping_mul(2_654_435_761) >> 24) as u8).collect::<Vec<_>>();
    fs::write(volume.join("a"), noise()).unwrap();
    fs::hard_link(volume.join("a"), volume.join("same")).unwrap();
    assert_eq!(fixture.volumes().over_limit(&spec), None);
    fs::write(fixture.mount(&spec, "deep/er").unwrap().join("b"), noise()).unwrap();
    assert_eq!(
        fixture.volumes().over_limit(&spec).unwrap(),
        r#"Usage of EmptyDir volume "v" exceeds the limit "1Mi". "#
    );
    assert_eq!(fixture.volumes().over_limit(&scratch(false, 0)), None);
}

#[test]
fn a_sub_path_follows_links_only_within_its_volume() {
    let (fixture, spec) = (Fixture::new(Backing::Directories), scratch(false, 0));
    let volume = fixture.mount(&spec, "").unwrap().canonicalize().unwrap();
    let outside = fixture.0.path().join("outside");
    fs::create_dir(&outside).and_then(|()| fs::create_dir(volume.join("dir"))).unwrap();
    for (name, target) in [("dir/back", "../dir".into()), ("whole", volume.join("dir")), ("up", "..".into())] {
        symlink::<PathBuf, _>(target, volume.join(name)).unwrap();
    }
    symlink(&outside, volume.join("out")).and_then(|()| symlink("loop", volume.join("loop"))).unwrap();
    assert_eq!(fixture.mount(&spec, "./whole/back/new").unwrap(), volume.join("dir/new"));
    for path in ["..", "dir/../dir", "/dir", "up", "up/v", "out", "out/new", "loop"] {
        assert_eq!(fixture.mount(&spec, path).unwrap_err().cause().reason, "CreateContainerConfigError", "{path}");
    }
    assert!(!outside.join("new").exists());
}

#[test]
fn host_paths_are_checked_or_made() {
    use HostPathKind::*;
    let fixture = Fixture::new(Backing::Directories);
    let _socket = std::os::unix::net::UnixListener::bind(fixture.0.path().join("socket")).unwrap();
    for (kind, name, refusal) in [
        (Directory, "a/b", Some("is not a directory")),
        (FileOrCreate, "a/file", Some("No such file")),
        (DirectoryOrCreate, "a/b", None),
        (Directory, "a/b", None),
        (FileOrCreate, "a/file", None),
        (File, "a/file", None),
        (File, "a/b", Some("is not a file")),
        (Unchecked, "new", None),
        (Socket, "socket", None),
        (CharDevice, "/dev/null", None),
        (BlockDevice, "/dev/null", Some("is not a block device")),
    ] {
        let path = fixture.0.path().join(name);
        let spec = pod(Source::HostPath(HostPath { path: path.to_str().unwrap().into(), kind: kind.into() }));
        match (fixture.mount(&spec, ""), refusal) {
            (Ok(source), None) => assert!(source == path && path.exists()),
            (Err(error), Some(refusal)) => assert!(error.cause().message.contains(refusal), "{error:?}"),
            (other, _) => panic!("{kind:?} {name}: {other:?}"),
        }
    }
}

#[test]
fn the_hosts_file_keeps_its_inode_and_a_containers_edits() {
    let fixture = Fixture::new(Backing::Directories);
    let sync = |text: &str| fixture.volumes().sync(&PodSpec { hosts_file: text.into(), ..PodSpec::default() }).unwrap();
    let path = fixture.volumes().hosts_file();
    sync("first");
    let mounted = fixture.0.path().join("mounted");
    fs::hard_link(&path, &mounted).and_then(|()| fs::write(&mounted, "edited")).unwrap();
    sync("first");
    assert_eq!(read(&path), "edited");
    sync("second");
    assert_eq!((read(&mounted), mode(fixture.volumes().resolv_conf())), ("second".into(), 0o644));
}

#[cfg(target_os = "linux")]
mod mounted {
    use std::sync::atomic::{AtomicBool, Ordering};

    use rustix::fs::{CWD, RenameFlags, renameat_with, statfs};

    use super::*;
    use crate::test_support::{Privilege, isolated};

    #[test]
    fn memory_volumes_are_tmpfs_and_mounted_once() {
        isolated(Privilege::OneId, || {
            let (fixture, spec) =
                (Fixture::new(Backing::Mounts), PodSpec { fs_group: Some(7), ..scratch(true, 1 << 20) });
            let volume = fixture.mount(&spec, "").unwrap();
            fs::write(volume.join("a"), "kept").unwrap();
            assert_eq!((read(fixture.mount(&spec, "a").unwrap()), mode(&volume)), ("kept".into(), 0o3777));
            assert_eq!(
                fs::write(volume.join("b"), vec![1; 2 << 20]).unwrap_err().kind(),
                std::io::ErrorKind::StorageFull
            );

            let secret = fixture.mount(&files(&[("key", "old")]), "key").unwrap();
            assert_eq!(statfs(&secret).unwrap().f_type, libc::TMPFS_MAGIC);
            fixture.volumes().sync(&files(&[("key", "new")])).unwrap();
            assert_eq!(read(&secret), "old");
            assert_eq!(read(fixture.mount(&files(&[("key", "new")]), "key").unwrap()), "new");
        });
    }

    #[test]
    fn a_sub_path_stays_inside_while_a_link_is_swapped_in() {
        isolated(Privilege::Full, || {
            let (fixture, spec) = (Fixture::new(Backing::Mounts), scratch(false, 0));
            let (volume, outside) = (fixture.mount(&spec, "").unwrap(), fixture.0.path().join("outside"));
            for (dir, text) in [(volume.join("a/b"), "inside"), (outside.join("b"), "outside")] {
                fs::create_dir_all(&dir).and_then(|()| fs::write(dir.join("where"), text)).unwrap();
            }
            symlink(&outside, volume.join("link")).unwrap();
            let swap =
                || renameat_with(CWD, volume.join("a"), CWD, volume.join("link"), RenameFlags::EXCHANGE).unwrap();

            let pinned = fixture.mount(&spec, "a/b").unwrap();
            swap();
            assert_eq!(read(pinned.join("where")), "inside");

            let done = AtomicBool::new(false);
            let seen: Vec<_> = std::thread::scope(|scope| {
                scope.spawn(|| {
                    while !done.load(Ordering::Relaxed) {
                        swap();
                    }
                });
                let pins = std::iter::repeat_with(|| fixture.mount(&spec, "a/b")).flatten();
                let seen = pins.take(50).map(|pin| fs::read_to_string(pin.join("where")).ok()).collect();
                done.store(true, Ordering::Relaxed);
                seen
            });
            assert!(seen.iter().all(|text| text.as_deref() == Some("inside")), "{seen:?}");
        });
    }
}
