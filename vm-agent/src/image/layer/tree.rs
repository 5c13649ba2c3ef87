//! Turns an archive's entries into files.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use rustix::fs::{FileType, Timespec};

use super::archive::Entry;
use super::attributes::{Attributes, is_opaque, is_whiteout, make_opaque, make_special, make_whiteout, set_time};
use super::header::Kind;
use super::paths::{Lookup, clean, inspect, look_up, resolve_dir};
use crate::image::error::invalid;

pub(super) const BUFFER_BYTES: usize = 128 << 10;
const WHITEOUT: &[u8] = b".wh.";
const OPAQUE: &[u8] = b".wh..wh..opq";
/// Begins the names of AUFS's own files, which old layers still carry.
const AUFS_INTERNAL: &[u8] = b".wh..wh.";

#[derive(Clone, Copy, Debug)]
enum DirOrigin {
    /// It has an entry. Its time is set last, as each file put in it changes that.
    Described { modified: Timespec },
    /// It was made only to hold something.
    Implied,
}

pub(super) struct Tree {
    root: PathBuf,
    dirs: BTreeMap<PathBuf, DirOrigin>,
    dir_bytes_left: usize,
    /// The latest parent, as written and as resolved. Most entries share it with the one before.
    latest_parent: Option<(PathBuf, PathBuf)>,
    buffer: Vec<u8>,
}

impl Tree {
    pub(super) fn new(root: &Path, dir_bytes_left: usize) -> io::Result<Self> {
        Attributes::PLAIN_DIR.apply(root, false)?;
        let (root, buffer) = (root.to_owned(), vec![0; BUFFER_BYTES]);
        Ok(Self { root, dirs: BTreeMap::new(), dir_bytes_left, latest_parent: None, buffer })
    }

    pub(super) fn add(&mut self, entry: &Entry, content: &mut impl Read) -> io::Result<()> {
        if entry.kind == Kind::GlobalPax {
            return Ok(());
        }
        let written = clean(&entry.path)?;
        let (Some(parent), Some(name)) = (written.parent(), written.file_name()) else { return Ok(()) };
        if written.iter().map(OsStr::as_bytes).any(|name| name.starts_with(AUFS_INTERNAL) && name != OPAQUE) {
            return Ok(());
        }
        let parent = self.parent(parent)?;
        if name.as_bytes() == OPAQUE {
            return make_opaque(&self.root.join(parent));
        }
        if let Some(hidden) = name.as_bytes().strip_prefix(WHITEOUT) {
            return self.hide(&parent, hidden);
        }

        let (relative, attributes) = (parent.join(name), Attributes::of_entry(entry)?);
        let path = self.root.join(&relative);
        match entry.kind {
            Kind::Directory => self.make_dir(&relative, DirOrigin::Described { modified: attributes.modified })?,
            Kind::File | Kind::OldFile | Kind::Sparse => {
                return attributes.apply_to_open(&self.write_file(&path, entry, content)?, &path);
            }
            Kind::Symlink => {
                self.clear(&path)?;
                symlink(OsStr::from_bytes(&entry.link), &path)?;
            }
            Kind::HardLink => {
                self.hard_link(&path, &entry.link)?;
                // What it links to may be a symbolic link, which must not be followed.
                return attributes.apply(&path, path.is_symlink());
            }
            Kind::Fifo | Kind::CharDevice | Kind::BlockDevice => {
                self.clear(&path)?;
                let kind = match entry.kind {
                    Kind::Fifo => FileType::Fifo,
                    Kind::CharDevice => FileType::CharacterDevice,
                    _ => FileType::BlockDevice,
                };
                if !make_special(&path, kind, entry.device)? {
                    return Ok(());
                }
            }
            other => return Err(invalid(format!("entries of the type {other:?} are not supported"))),
        }
        attributes.apply(&path, entry.kind == Kind::Symlink)
    }

    pub(super) fn finish(self) -> io::Result<Unpacked> {
        let mut implied = Vec::new();
        for (relative, dir) in self.dirs {
            // A later entry may have put a link in its place, or in that of a parent.
            match (look_up(&self.root, &relative)?, dir) {
                (Lookup::Dir(path), DirOrigin::Described { modified }) => set_time(&path, modified)?,
                (Lookup::Dir(_), DirOrigin::Implied) => implied.push(relative),
                _ => {}
            }
        }
        Ok(Unpacked { root: self.root, implied })
    }

    fn parent(&mut self, written: &Path) -> io::Result<PathBuf> {
        if let Some((_, resolved)) = self.latest_parent.as_ref().filter(|(latest, _)| latest == written) {
            return Ok(resolved.clone());
        }
        let root = self.root.clone();
        let resolved = resolve_dir(&root, written, |missing| match inspect(&root.join(missing))? {
            Some(found) if !is_whiteout(&found) => Err(io::ErrorKind::NotADirectory.into()),
            _ => {
                self.make_dir(missing, DirOrigin::Implied)?;
                Attributes::PLAIN_DIR.apply(&root.join(missing), false)
            }
        })?;
        self.latest_parent = Some((written.to_owned(), resolved.clone()));
        Ok(resolved)
    }

    fn make_dir(&mut self, relative: &Path, dir: DirOrigin) -> io::Result<()> {
        let left = self.dir_bytes_left.checked_sub(relative.as_os_str().len() + size_of::<(PathBuf, DirOrigin)>());
        self.dir_bytes_left = left.ok_or_else(|| invalid("the layer has too many directories"))?;
        self.dirs.insert(relative.to_owned(), dir);
        let path = self.root.join(relative);
        match inspect(&path)? {
            Some(found) if found.is_dir() => Ok(()),
            None => fs::create_dir(path),
            // What stood here hid the lower layers' directory, which must not come back.
            Some(_) => {
                self.clear(&path)?;
                fs::create_dir(&path)?;
                make_opaque(&path)
            }
        }
    }

    /// A whiteout acts on lower layers only, wherever it stands in the archive.
    fn hide(&self, parent: &Path, name: &[u8]) -> io::Result<()> {
        if matches!(name, b"" | b"." | b"..") {
            return Err(invalid("the whiteout names no file"));
        }
        let path = self.root.join(parent).join(OsStr::from_bytes(name));
        match inspect(&path)? {
            None => make_whiteout(&path),
            Some(found) if found.is_dir() => make_opaque(&path),
            Some(_) => Ok(()),
        }
    }

    fn hard_link(&mut self, path: &Path, target: &[u8]) -> io::Result<()> {
        let outside = || invalid("its hard link's target is not in the same layer");
        let target = clean(target)?;
        let (parent, name) = target.parent().zip(target.file_name()).ok_or_else(outside)?;
        let locate = |root: &Path| io::Result::Ok(root.join(resolve_dir(root, parent, |_| Err(outside()))?).join(name));
        if locate(&self.root)? == path {
            return Ok(());
        }
        self.clear(path)?;
        let target = locate(&self.root)?;
        inspect(&target)?.ok_or_else(outside)?;
        fs::hard_link(target, path)
    }

    fn write_file(&mut self, path: &Path, entry: &Entry, content: &mut impl Read) -> io::Result<File> {
        let mut file = File::create_new(path).or_else(|_| self.clear(path).and_then(|()| File::create_new(path)))?;
        let mut position = 0;
        for extent in entry.extents.iter().filter(|extent| extent.length > 0) {
            if extent.offset != position {
                file.seek(SeekFrom::Start(extent.offset))?;
            }
            let mut part = content.take(extent.length);
            while let count @ 1.. = part.read(&mut self.buffer)? {
                file.write_all(&self.buffer[..count])?;
            }
            position = extent.offset + extent.length;
        }
        if position < entry.size { file.set_len(entry.size).map(|()| file) } else { Ok(file) }
    }

    /// A later entry replaces an earlier one.
    fn clear(&mut self, path: &Path) -> io::Result<()> {
        let Some(found) = inspect(path)? else { return Ok(()) };
        self.latest_parent = None;
        if found.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) }
    }
}

/// A layer that lacks only what it takes over from those below.
#[derive(Debug)]
pub(in crate::image) struct Unpacked {
    root: PathBuf,
    implied: Vec<PathBuf>,
}

impl Unpacked {
    /// Overlayfs shows a directory with the attributes of its top layer. So that `tmp/x` alone does not take
    /// the sticky bit off `/tmp`, directories without an entry get those of the nearest of `lower` (lowest first).
    pub(in crate::image) fn inherit(&self, lower: &[PathBuf]) -> io::Result<()> {
        for relative in &self.implied {
            let hides_below = |layer: &Path| -> io::Result<bool> {
                for parent in relative.ancestors().skip(1) {
                    if matches!(look_up(layer, parent)?, Lookup::Dir(path) if is_opaque(&path)) {
                        return Ok(true);
                    }
                }
                Ok(false)
            };
            let mut above = self.root.as_path();
            for layer in lower.iter().rev() {
                match look_up(layer, relative)? {
                    _ if hides_below(above)? => break,
                    Lookup::Absent => above = layer,
                    Lookup::Covered => break,
                    Lookup::Dir(found) => {
                        Attributes::of_dir(&fs::metadata(found)?).apply(&self.root.join(relative), false)?;
                        break;
                    }
                }
            }
        }
        Ok(())
    }
}
