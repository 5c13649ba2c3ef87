//! Unpacks one layer's archive into a directory that overlayfs can stack.
//!
//! Nobody else can reach the directory meanwhile, so paths are resolved here, link by link and as if the
//! directory were the root, and the kernel is handed only paths that have no link above their last name.

mod archive;
mod attributes;
mod header;
mod paths;
mod pax;
mod sparse;
#[cfg(test)]
#[cfg(target_os = "linux")]
mod tests;
mod tree;

use std::io::{self, BufRead, BufReader, Cursor, Read};
use std::path::Path;

use archive::Archive;
pub(super) use tree::Unpacked;
use tree::{BUFFER_BYTES, Tree};

use super::error::{excerpt, invalid};

/// What one layer may hold.
#[derive(Clone, Copy, Debug)]
pub(super) struct Limits {
    /// The content of its files, after decompression.
    bytes: u64,
    entries: u64,
    /// One entry's headers, with its long names and extended attributes, which are read into memory.
    header_bytes: u64,
    /// The paths of all its directories together, which are kept in memory.
    dir_bytes: usize,
}

impl Default for Limits {
    fn default() -> Self {
        Self { bytes: 256 << 30, entries: 4_000_000, header_bytes: 1 << 20, dir_bytes: 64 << 20 }
    }
}

/// Reads `source` to its end. The compression is told from the content, as media types often lie about it.
pub(super) fn unpack(source: impl Read, root: &Path, limits: Limits) -> io::Result<Unpacked> {
    let mut source = BufReader::with_capacity(BUFFER_BYTES, source);
    let mut archive =
        Archive::new(BufReader::with_capacity(BUFFER_BYTES, decompress(&mut source)?), limits.header_bytes);
    let (mut tree, mut count, mut bytes) = (Tree::new(root, limits.dir_bytes)?, 0, 0_u64);
    while let Some(entry) = archive.next_entry()? {
        (count, bytes) = (count + 1, bytes.saturating_add(entry.extents.iter().map(|extent| extent.length).sum()));
        if count > limits.entries {
            return Err(invalid(format!("it has more than the limit of {} entries", limits.entries)));
        }
        if bytes > limits.bytes {
            return Err(invalid(format!("it unpacks to more than the limit of {} bytes", limits.bytes)));
        }
        tree.add(&entry, &mut archive).map_err(|error| {
            let name = excerpt(&String::from_utf8_lossy(&entry.path));
            io::Error::new(error.kind(), format!("{name:?}: {error}"))
        })?;
    }
    drop(archive);
    // What follows the archive counts towards the digest too.
    io::copy(&mut source, &mut io::sink())?;
    tree.finish()
}

fn decompress<'a>(source: &'a mut impl BufRead) -> io::Result<Box<dyn Read + 'a>> {
    let mut magic = Vec::new();
    source.take(4).read_to_end(&mut magic)?;
    let whole = Cursor::new(magic.clone()).chain(source);
    Ok(match magic[..] {
        [0x1f, 0x8b, 8, _] => Box::new(flate2::bufread::MultiGzDecoder::new(whole)),
        // A frame, or a skippable frame.
        [0x28, 0xb5, 0x2f, 0xfd] | [0x50..=0x5f, 0x2a, 0x4d, 0x18] => Box::new(zstd::Decoder::with_buffer(whole)?),
        _ => Box::new(whole),
    })
}
