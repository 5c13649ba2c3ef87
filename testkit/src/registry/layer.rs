//! Builds one layer's archive.

use std::io::Write;

use bytes::Bytes;
use tar::{Builder, EntryType, Header};

const IN_MEMORY: &str = "writing to memory fails only for a path that is absolute or holds `..`";

/// How a layer's archive is compressed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Compression {
    /// With gzip.
    #[default]
    Gzip,
    /// With zstd.
    Zstd,
    /// Not at all.
    None,
}

/// The files of one layer. Paths are relative to the image's root.
///
/// # Panics
/// Each method panics on a path that is absolute or holds `..`.
pub struct Layer {
    archive: Builder<Vec<u8>>,
    /// If so, the archive gets no blank blocks at its end.
    is_verbatim: bool,
    owner: (u32, u32),
    pub(super) compression: Compression,
}

impl Default for Layer {
    fn default() -> Self {
        Self {
            archive: Builder::new(Vec::new()),
            is_verbatim: false,
            owner: (0, 0),
            compression: Compression::default(),
        }
    }
}

impl Layer {
    /// An empty gzip layer, whose entries belong to root.
    pub fn new() -> Self {
        Self::default()
    }

    /// A gzip layer of exactly these bytes, for an archive that is odd or damaged.
    pub fn verbatim(archive: Vec<u8>) -> Self {
        Self { archive: Builder::new(archive), is_verbatim: true, ..Self::default() }
    }

    /// Chooses the compression.
    pub fn compression(self, compression: Compression) -> Self {
        Self { compression, ..self }
    }

    /// Gives the entries that follow to this user and group.
    pub fn owner(self, user: u32, group: u32) -> Self {
        Self { owner: (user, group), ..self }
    }

    /// Adds a file.
    pub fn file(self, path: &str, mode: u32, content: impl AsRef<[u8]>) -> Self {
        self.entry(EntryType::Regular, path, mode, content.as_ref())
    }

    /// Adds a directory.
    pub fn dir(self, path: &str, mode: u32) -> Self {
        self.entry(EntryType::Directory, path, mode, &[])
    }

    /// Adds a symbolic link.
    pub fn symlink(mut self, path: &str, target: &str) -> Self {
        let mut header = self.header(EntryType::Symlink, 0o777, 0);
        self.archive.append_link(&mut header, path, target).expect(IN_MEMORY);
        self
    }

    /// Deletes a path of the layers below.
    pub fn whiteout(self, path: &str) -> Self {
        let (dir, name) = path.rsplit_once('/').unwrap_or((".", path));
        self.file(&format!("{dir}/.wh.{name}"), 0, [])
    }

    /// Hides all that the layers below have in a directory.
    pub fn opaque(self, dir: &str) -> Self {
        self.file(&format!("{dir}/.wh..wh..opq"), 0, [])
    }

    /// The archive, before and after compression.
    pub(super) fn finish(mut self) -> (Bytes, Bytes) {
        if !self.is_verbatim {
            self.archive.finish().expect(IN_MEMORY);
        }
        let plain = Bytes::from(std::mem::take(self.archive.get_mut()));
        let packed = match self.compression {
            Compression::None => plain.clone(),
            Compression::Zstd => zstd::encode_all(&plain[..], 1).expect(IN_MEMORY).into(),
            Compression::Gzip => {
                let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
                encoder.write_all(&plain).and_then(|()| encoder.finish()).expect(IN_MEMORY).into()
            }
        };
        (plain, packed)
    }

    fn entry(mut self, kind: EntryType, path: &str, mode: u32, content: &[u8]) -> Self {
        let mut header = self.header(kind, mode, content.len());
        self.archive.append_data(&mut header, path, content).expect(IN_MEMORY);
        self
    }

    fn header(&self, kind: EntryType, mode: u32, size: usize) -> Header {
        let mut header = Header::new_gnu();
        header.set_entry_type(kind);
        header.set_mode(mode);
        header.set_size(size as u64);
        header.set_uid(self.owner.0.into());
        header.set_gid(self.owner.1.into());
        header.set_mtime(1_700_000_000);
        header
    }
}
