use std::fs;
use std::io::{self, Read, Write};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tar::EntryType::{self, Char, Directory, Fifo, Link, Regular, Symlink};
use tempfile::{TempDir, tempdir};

use super::{Limits, unpack};
use crate::privilege::needs_userxattr;
use crate::test_support::{Privilege, isolated};

/// Writes names as they are, which the tar crate's own setters refuse to do.
struct Archive(tar::Builder<Vec<u8>>);

impl Archive {
    fn new() -> Self {
        Self(tar::Builder::new(Vec::new()))
    }

    /// `text` is a file's content or a link's target.
    fn add(self, kind: EntryType, path: &str, text: &str) -> Self {
        self.owned(kind, path, text, 0o755, 0)
    }

    fn owned(mut self, kind: EntryType, path: &str, text: &str, mode: u32, owner: u64) -> Self {
        let mut header = tar::Header::new_gnu();
        let (content, link) = if kind == Regular { (text, "") } else { ("", text) };
        header.as_old_mut().name[..path.len()].copy_from_slice(path.as_bytes());
        header.as_old_mut().linkname[..link.len()].copy_from_slice(link.as_bytes());
        header.set_entry_type(kind);
        header.set_size(content.len() as u64);
        header.set_mode(mode);
        header.set_uid(owner);
        header.set_gid(owner);
        header.set_mtime(1234);
        header.set_device_major(1).and_then(|()| header.set_device_minor(3)).unwrap();
        header.set_cksum();
        self.0.append(&header, content.as_bytes()).unwrap();
        self
    }

    fn attribute(self, name: &str, value: &[u8]) -> Self {
        self.records(&[(&format!("SCHILY.xattr.{name}"), value)])
    }

    fn records(mut self, records: &[(&str, &[u8])]) -> Self {
        self.0.append_pax_extensions(records.iter().copied()).unwrap();
        self
    }

    /// Changes the last header, which must have no content.
    fn edited(mut self, edit: impl FnOnce(&mut tar::Header)) -> Self {
        let start = self.0.get_ref().len() - 512;
        let block = &mut self.0.get_mut()[start..];
        let mut header = tar::Header::from_byte_slice(block).clone();
        edit(&mut header);
        header.set_cksum();
        block.copy_from_slice(header.as_bytes());
        self
    }

    fn bytes(self) -> Vec<u8> {
        self.0.into_inner().unwrap()
    }

    fn unpack_on(self, lower: &[PathBuf]) -> io::Result<TempDir> {
        let root = tempdir()?;
        unpack(&self.bytes()[..], root.path(), Limits::default())?.inherit(lower)?;
        Ok(root)
    }
}

fn attribute(path: &Path, name: &str) -> Option<Vec<u8>> {
    let mut value = [0_u8; 64];
    let length = rustix::fs::lgetxattr(path, name, &mut value[..]).ok()?;
    Some(value[..length].to_owned())
}

/// Every path below the directory, sorted, following no link.
fn listing(dir: &Path) -> Vec<String> {
    let mut found = Vec::new();
    for entry in fs::read_dir(dir).unwrap().map(Result::unwrap) {
        let name = entry.file_name().into_string().unwrap();
        if entry.file_type().unwrap().is_dir() {
            found.extend(listing(&entry.path()).into_iter().map(|below| format!("{name}/{below}")));
        }
        found.push(name);
    }
    found.sort();
    found
}

fn every_kind_of_entry_is_kept() {
    // Version 2 capabilities with the bits 1 and 3, which make a newline: a trap for readers of pax records.
    let capability = [[1, 0, 0, 2], [b'\n', 0, 0, 0], [0; 4], [0; 4], [0; 4]].concat();
    let archive = Archive::new()
        .owned(Directory, "./bin/", "", 0o750, 0)
        .attribute("user.note", b"kept")
        .owned(Regular, "bin/su", "program", 0o4755, 0)
        .attribute("security.capability", &capability)
        .add(Regular, "bin/ping", "")
        .owned(Regular, "/bin/theirs", "", 0o6755, 1000)
        .owned(Link, "bin/same", "bin/su", 0o4755, 0)
        .add(Symlink, "sbin", "/bin")
        .add(Regular, "sbin/through", "link")
        .add(Fifo, "pipe", "")
        .add(Char, "null", "")
        .attribute("user.overlay.redirect", b"/etc")
        .add(Directory, "sly", "");
    let root = archive.unpack_on(&[]).unwrap();
    let at = |path| root.path().join(path);
    let stat = |path| fs::symlink_metadata(at(path)).unwrap();
    assert_eq!((stat("bin").mode() & 0o7777, stat("bin").mtime()), (0o750, 1234));
    assert_eq!((stat("bin/su").mode() & 0o7777, stat("bin/su").mtime()), (0o4755, 1234));
    assert_eq!(stat("bin/same").ino(), stat("bin/su").ino());
    assert_eq!(fs::read(at("bin/through")).unwrap(), b"link");
    assert_eq!(fs::read_link(at("sbin")).unwrap(), Path::new("/bin"));
    assert!(stat("pipe").file_type().is_fifo());
    assert_eq!(attribute(&at("bin/su"), "user.note").unwrap(), b"kept");
    assert_eq!(attribute(&at("bin/ping"), "security.capability").unwrap()[4], b'\n');
    assert_eq!(attribute(&at("sly"), "user.overlay.redirect"), None);
    let theirs = (stat("bin/theirs").uid(), stat("bin/theirs").mode() & 0o7777, at("null").exists());
    assert_eq!(theirs, if needs_userxattr() { (0, 0o755, false) } else { (1000, 0o6755, true) });
}

fn overlayfs_shows_what_the_layers_mean() {
    let lower = ["gone", "kept", "emptied/old", "before/old", "after/old", "tmp/old", "emptied/secret/old"]
        .into_iter()
        .fold(Archive::new(), |archive, path| archive.add(Regular, path, "lower"))
        .owned(Directory, "tmp", "", 0o1777, 0)
        .owned(Directory, "emptied/secret", "", 0o700, 0)
        .unpack_on(&[])
        .unwrap();
    let upper = [
        ".wh.gone",
        "emptied/secret/new",
        "emptied/.wh..wh..opq",
        ".wh.before",
        "before/new",
        "after/new",
        ".wh.after",
        "tmp/new",
        ".wh..wh.plnk/1",
    ]
    .into_iter()
    .fold(Archive::new(), |archive, path| archive.add(Regular, path, ""))
    .unpack_on(&[lower.path().to_owned()])
    .unwrap();

    let merged = tempdir().unwrap();
    let extra = if needs_userxattr() { ",userxattr" } else { "" };
    let options = format!("lowerdir={}:{}{extra}", upper.path().display(), lower.path().display());
    let options = std::ffi::CString::new(options).unwrap();
    rustix::mount::mount("overlay", merged.path(), "overlay", rustix::mount::MountFlags::RDONLY, &*options).unwrap();
    let files: Vec<_> = listing(merged.path()).into_iter().filter(|it| merged.path().join(it).is_file()).collect();
    let modes = ["tmp", "emptied/secret"].map(|path| fs::metadata(merged.path().join(path)).unwrap().mode() & 0o7777);
    rustix::mount::unmount(merged.path(), rustix::mount::UnmountFlags::empty()).unwrap();
    assert_eq!(files, ["after/new", "before/new", "emptied/secret/new", "kept", "tmp/new", "tmp/old"]);
    assert_eq!(modes, [0o1777, 0o755]);
}

#[test]
fn layers_work_with_all_the_privilege_at_hand() {
    isolated(Privilege::Full, || {
        every_kind_of_entry_is_kept();
        overlayfs_shows_what_the_layers_mean();
    });
}

#[test]
fn layers_work_in_a_user_namespace_with_one_id() {
    isolated(Privilege::OneId, || {
        assert!(needs_userxattr());
        every_kind_of_entry_is_kept();
        overlayfs_shows_what_the_layers_mean();
    });
}

#[test]
fn compression_is_told_from_the_content_and_the_source_is_drained() {
    let plain = Archive::new().add(Regular, "a", "text").bytes();
    let gzip = |part: &[u8]| {
        let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
        encoder.write_all(part).and_then(|()| encoder.finish()).unwrap()
    };
    let members = [gzip(&plain[..100]), gzip(&plain[100..])].concat();
    let padded = [plain.clone(), vec![0; 1 << 20]].concat();
    for packed in [gzip(&plain), members, zstd::encode_all(&plain[..], 1).unwrap(), padded] {
        let (root, mut source) = (tempdir().unwrap(), &packed[..]);
        unpack(Read::by_ref(&mut source), root.path(), Limits::default()).unwrap();
        assert_eq!((fs::read(root.path().join("a")).unwrap(), source.len()), (b"text".to_vec(), 0));
    }
}

#[test]
fn an_archive_may_end_after_any_last_byte() {
    let whole = Archive::new().add(Regular, "a", "text").bytes();
    for (length, expected) in [
        (516, Ok(())),
        (600, Ok(())),
        (1024, Ok(())),
        (1536, Ok(())),
        (515, Err("within the file")),
        (100, Err("within a header")),
    ] {
        let root = tempdir().unwrap();
        match (unpack(&whole[..length], root.path(), Limits::default()), expected) {
            (Ok(_), Ok(())) => assert_eq!(fs::read(root.path().join("a")).unwrap(), b"text"),
            (Err(error), Err(cause)) => assert!(error.to_string().contains(cause), "{error}"),
            (other, _) => panic!("{length}: {other:?}"),
        }
    }
}

#[test]
fn every_form_of_sparse_file_gives_the_same_bytes() {
    let named = |archive: Archive, content: &str| archive.add(Regular, "GNUSparseFile.0/holes", content);
    let (name, size) = (("GNU.sparse.name", &b"holes"[..]), ("GNU.sparse.size", &b"9"[..]));
    let extent = |offset: &'static [u8]| [("GNU.sparse.offset", offset), ("GNU.sparse.numbytes", b"2")];
    let mut gnu = Archive::new().add(EntryType::GNUSparse, "holes", "").edited(|header| {
        header.set_size(4);
        let gnu = header.as_gnu_mut().unwrap();
        gnu.set_real_size(9);
        gnu.sparse[0].set_offset(1);
        gnu.sparse[0].set_length(2);
        gnu.set_is_extended(true);
    });
    let mut more = tar::GnuExtSparseHeader::new();
    more.sparse_mut()[0].set_offset(5);
    more.sparse_mut()[0].set_length(2);
    gnu.0.get_mut().extend([more.as_bytes(), format!("{:\0<512}", "abcd").as_bytes()].concat());
    for archive in [
        gnu,
        Archive::new().records(&[&[size][..], &extent(b"1"), &extent(b"5")].concat()).add(Regular, "holes", "abcd"),
        named(Archive::new().records(&[name, size, ("GNU.sparse.map", b"1,2,5,2")]), "abcd"),
        named(
            Archive::new().records(&[
                name,
                ("GNU.sparse.major", b"1"),
                ("GNU.sparse.minor", b"0"),
                ("GNU.sparse.realsize", b"9"),
            ]),
            &format!("{:\0<512}abcd", "3\n1\n2\n5\n2\n9\n0\n"),
        ),
    ] {
        let root = archive.add(Regular, "next", "").unpack_on(&[]).unwrap();
        assert_eq!(listing(root.path()), ["holes", "next"]);
        assert_eq!(fs::read(root.path().join("holes")).unwrap(), b"\0ab\0\0cd\0\0");
    }
}

#[test]
fn headers_mean_what_they_mean_to_containerd() {
    let archive = Archive::new()
        .records(&[("SCHILY.xattr.user.note", b"\n14 path=wrong\n"), ("path", b"two\nlines"), ("mtime", b"7.25")])
        .add(Regular, "short", "")
        .add(Regular, "target", "text")
        .owned(Link, "sized", "target", 0o600, 0)
        .edited(|header| header.set_size(4))
        .add(Regular, "old/", "")
        .edited(|header| header.as_old_mut().linkflag = [0])
        .add(Regular, "name", "")
        .edited(|header| header.as_mut_bytes()[345..351].copy_from_slice(b"prefix"))
        .records(&[("mtime", b"-5")])
        .add(Regular, "early", "");
    let root = archive.unpack_on(&[]).unwrap();
    let stat = |path| fs::metadata(root.path().join(path)).unwrap();
    assert_eq!(listing(root.path()), ["early", "old", "prefix", "prefix/name", "sized", "target", "two\nlines"]);
    assert_eq!(
        (stat("two\nlines").mtime(), stat("two\nlines").mtime_nsec(), stat("early").mtime()),
        (7, 250_000_000, 0)
    );
    assert_eq!((stat("target").mode() & 0o777, stat("old").is_dir()), (0o600, true));
}

#[test]
fn bad_entries_are_refused_by_name() {
    for (archive, expected) in [
        (Archive::new().add(Regular, "a/../../b", ""), r#""a/../../b": the path leaves the image's root"#),
        (Archive::new().add(Link, "a", "../b"), "leaves the image's root"),
        (Archive::new().add(Link, "a", "etc/passwd"), "not in the same layer"),
        (Archive::new().add(Regular, ".wh...", ""), "names no file"),
        (Archive::new().add(Symlink, "a", "a").add(Regular, "a/b", ""), "too many levels"),
        (Archive::new().add(Regular, "a", "").add(Regular, "a/b", ""), "not a directory"),
        (Archive::new().records(&[("GNU.sparse.major", b"2")]).add(Regular, "a", ""), "form of sparse file"),
        (
            Archive::new()
                .records(&[("GNU.sparse.size", b"9"), ("GNU.sparse.map", b"4,1,0,1")])
                .add(Regular, "a", "xy"),
            "does not fit",
        ),
        (Archive::new().add(EntryType::new(b'V'), "a", ""), "not supported"),
        (Archive::new().owned(Regular, "a", "", 0o644, u32::MAX.into()), "out of range"),
    ] {
        let message = archive.unpack_on(&[]).unwrap_err().to_string();
        assert!(message.contains(expected), "{message}");
    }
}

#[test]
fn limits_are_met_before_the_excess_is_read() {
    let refusal = |source: &mut (dyn Read + Send), limits| {
        unpack(source, tempdir().unwrap().path(), limits).unwrap_err().to_string()
    };
    for (kind, expected) in [(EntryType::GNULongName, "headers are larger"), (Regular, "unpacks to more")] {
        let mut header = tar::Header::new_gnu();
        header.set_entry_type(kind);
        header.set_size(1 << 50);
        header.set_cksum();
        let message = refusal(&mut header.as_bytes().chain(io::repeat(b'a')), Limits::default());
        assert!(message.contains(expected), "{message}");
    }
    let two = Archive::new().add(Directory, "a", "").add(Regular, "a/b", "text").bytes();
    assert!(refusal(&mut &two[..], Limits { entries: 1, ..Limits::default() }).contains("limit of 1 entries"));
    assert!(refusal(&mut &two[..], Limits::within(8191)).contains("limit of 8191 bytes"));
    assert!(refusal(&mut &two[..], Limits { dir_bytes: 1, ..Limits::default() }).contains("too many directories"));
    assert!(refusal(&mut &two[..1026], Limits::default()).contains("ends within the file"));
}

#[test]
fn an_empty_long_name_leaves_the_name_in_the_header() {
    let archive = Archive::new().add(EntryType::GNULongName, "././@LongLink", "").add(Regular, "kept", "text");
    assert_eq!(listing(archive.unpack_on(&[]).unwrap().path()), ["kept"]);
}

fn path_of(names: &'static [&'static str]) -> impl Strategy<Value = String> {
    prop::collection::vec(prop::sample::select(names), 1..4).prop_map(|names| names.join("/"))
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..ProptestConfig::with_cases(300) })]

    #[test]
    fn no_archive_touches_anything_outside_its_root(entries in prop::collection::vec((
        prop::sample::select(&[Regular, Directory, Directory, Symlink, Symlink, Symlink, Link][..]),
        path_of(&["a", "a", "a", "b", "b", "victim", ".wh.victim"]),
        prop_oneof![path_of(&["a", "b", "..", "outside", "victim"]), Just("ABSOLUTE".to_owned()), Just("../outside".to_owned())],
    ), 1..10)) {
        let world = tempdir().unwrap();
        // Deep enough that a faulty unpacker would still stay within the test's directory.
        let base = world.path().join("1/2/3/4/5/6");
        let (root, outside) = (base.join("root"), base.join("outside"));
        fs::create_dir_all(&root).and_then(|()| fs::create_dir_all(outside.join("a"))).unwrap();
        fs::write(outside.join("victim"), "untouched").unwrap();
        let snapshot = || {
            let paths = listing(world.path()).into_iter().filter(|path| !path.contains("6/root"));
            let stat = |path: &str| fs::symlink_metadata(world.path().join(path)).unwrap();
            paths.map(|path| (stat(&path), path)).map(|(it, path)| (path, it.mode(), it.nlink(), it.mtime(), it.len())).collect::<Vec<_>>()
        };
        let before = snapshot();
        let archive = entries.iter().fold(Archive::new(), |archive, (kind, path, target)| {
            archive.owned(*kind, path, &target.replace("ABSOLUTE", outside.to_str().unwrap()), 0o711, 0)
        });
        // Refusing is as good as confining.
        unpack(&archive.bytes()[..], &root, Limits::default()).and_then(|it| it.inherit(&[])).ok();
        prop_assert_eq!(snapshot(), before);
    }

    #[test]
    fn the_last_entry_of_each_name_wins(files in prop::collection::vec((path_of(&["a", "b"]), "[xy]", "[a-z]{0,600}"), 0..12)) {
        let files: Vec<_> = files.into_iter().map(|(dir, name, text)| (format!("{dir}/{name}"), text)).collect();
        let root = files.iter().fold(Archive::new(), |archive, (path, text)| archive.add(Regular, path, text)).unpack_on(&[]).unwrap();
        let read = |path: String| Some((path.clone(), fs::read_to_string(root.path().join(path)).ok()?));
        let found: std::collections::BTreeMap<_, _> = listing(root.path()).into_iter().filter_map(read).collect();
        prop_assert_eq!(found, files.into_iter().collect());
    }
}
