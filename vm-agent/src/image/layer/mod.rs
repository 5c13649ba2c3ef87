//! Unpacks one layer's archive into a directory that overlayfs can stack.
//!
//! Nobody else can reach the directory meanwhile, so paths are resolved here, link by link and as if the
//! directory were the root, and the kernel is handed only paths that have no link above their last name.

mod archive;
mod attributes;
mod decompress;
mod header;
mod paths;
mod pax;
mod sparse;
#[cfg(test)]
#[cfg(target_os = "linux")]
mod tests;
mod tree;

use std::io::{self, BufRead, BufReader, Read};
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
    /// What each entry counts towards that, beside its content.
    bytes_per_entry: u64,
    entries: u64,
    /// One entry's headers, with its long names and extended attributes, which are read into memory.
    header_bytes: u64,
    /// The paths of all its directories together, which are kept in memory.
    dir_bytes: usize,
}

impl Default for Limits {
    fn default() -> Self {
        Self { bytes: 256 << 30, bytes_per_entry: 0, entries: 4_000_000, header_bytes: 1 << 20, dir_bytes: 64 << 20 }
    }
}

impl Limits {
    /// For a layer that may take about this much of the disk, where each file may waste a block.
    pub(super) fn within(bytes: u64) -> Self {
        let usual = Self::default();
        Self { bytes: bytes.min(usual.bytes), bytes_per_entry: 4096, ..usual }
    }
}

/// Reads `source` to its end.
pub(super) fn unpack(source: impl Read + Send, root: &Path, limits: Limits) -> io::Result<Unpacked> {
    let mut source = BufReader::with_capacity(BUFFER_BYTES, source);
    let tree = decompress::beside(&mut source, |archive| write_tree(archive, root, limits))?;
    // What follows the archive counts towards the digest too.
    io::copy(&mut source, &mut io::sink())?;
    tree.finish()
}

fn write_tree(archive: impl BufRead, root: &Path, limits: Limits) -> io::Result<Tree> {
    let mut archive = Archive::new(archive, limits.header_bytes);
    let (mut tree, mut count, mut bytes) = (Tree::new(root, limits.dir_bytes)?, 0, 0_u64);
    while let Some(entry) = archive.next_entry()? {
        let content: u64 = entry.extents.iter().map(|extent| extent.length).sum();
        (count, bytes) = (count + 1, bytes.saturating_add(content).saturating_add(limits.bytes_per_entry));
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
    Ok(tree)
}
