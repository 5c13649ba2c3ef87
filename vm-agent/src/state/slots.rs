//! A value on disk that one `fdatasync` replaces, even when the disk is full.
//!
//! Two files have their room set aside once, and are overwritten in turn. Each holds a line with a SHA-256 and a
//! line of content, so a write cut short by a power failure is told from the whole one in the other file.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use aws_lc_rs::digest::{SHA256, digest};

use crate::files::{open_private, read_if_present, replace_durably};

const RESERVED_BYTES: usize = 32 << 10;

pub(super) struct Slots {
    paths: [PathBuf; 2],
    next: usize,
}

/// What one slot holds.
#[derive(Debug, PartialEq)]
pub(super) enum Slot {
    Blank,
    Torn,
    Whole(Vec<u8>),
}

impl Slots {
    pub fn open(dir: &Path) -> io::Result<(Self, [Slot; 2])> {
        let paths = [dir.join("pod.0"), dir.join("pod.1")];
        let held = [open_slot(&paths[0])?, open_slot(&paths[1])?];
        Ok((Self { paths, next: 0 }, held))
    }

    /// Has the next write spare this slot.
    pub fn keep(&mut self, slot: usize) {
        self.next = 1 - slot;
    }

    /// `line` must hold no newline.
    pub fn write(&mut self, line: &[u8]) -> io::Result<()> {
        let file: File = open_private(&self.paths[self.next])?;
        file.write_all_at(&[checksum(line).as_bytes(), b"\n", line, b"\n"].concat(), 0)?;
        file.sync_data()?;
        self.keep(self.next);
        Ok(())
    }
}

fn open_slot(path: &Path) -> io::Result<Slot> {
    let Some(content) = read_if_present(path)? else {
        return replace_durably(path, &vec![b'\n'; RESERVED_BYTES]).map(|()| Slot::Blank);
    };
    let mut lines = content.split(|&byte| byte == b'\n');
    Ok(match (lines.next(), lines.next()) {
        (Some([]), Some([])) => Slot::Blank,
        (Some(sum), Some(line)) if sum == checksum(line).as_bytes() => Slot::Whole(line.to_vec()),
        _ => Slot::Torn,
    })
}

fn checksum(line: &[u8]) -> String {
    hex::encode(digest(&SHA256, line))
}
