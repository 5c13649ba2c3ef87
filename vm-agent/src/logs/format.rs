//! The files of a log.
//!
//! `N.log` begins with [`MAGIC`], whose last byte is the version. Entries follow, each with the time (`i64`), the
//! stream (1 or 2) and the length of the data (`u32`), all big-endian, and then the data: any number of lines.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use bytes::{Buf, BufMut, Bytes};

use crate::files::if_present;

pub(super) const MAGIC: &[u8; 8] = b"SOLOLOG\x01";
pub(super) const FIRST_ENTRY: u64 = MAGIC.len() as u64;
pub(super) const MAX_DATA_BYTES: usize = 64 << 10;
const HEADER_BYTES: usize = 13;
const READ_BYTES: usize = 2 * MAX_DATA_BYTES;

/// Output that one stream gave at one time.
pub(super) struct LogEntry {
    pub time: i64,
    pub stderr: bool,
    pub data: Bytes,
}

pub(super) fn encode(time: i64, stderr: bool, data: &[u8]) -> Vec<u8> {
    let mut entry = Vec::with_capacity(HEADER_BYTES + data.len());
    entry.put_i64(time);
    entry.put_u8(1 + u8::from(stderr));
    entry.put_u32(data.len() as u32);
    entry.put_slice(data);
    entry
}

pub(super) fn file_path(dir: &Path, number: u64) -> PathBuf {
    dir.join(format!("{number}.log"))
}

/// The numbers of the log's files, oldest first.
pub(super) fn file_numbers(dir: &Path) -> io::Result<Vec<u64>> {
    let mut numbers = Vec::new();
    for entry in if_present(fs::read_dir(dir))?.into_iter().flatten() {
        numbers.extend(entry?.file_name().to_str().and_then(|name| name.strip_suffix(".log")?.parse::<u64>().ok()));
    }
    numbers.sort_unstable();
    Ok(numbers)
}

/// A place in one file, which may still be growing.
pub(super) struct Cursor {
    file: File,
    pub number: u64,
    pub offset: u64,
}

impl Cursor {
    /// `None` if the file has been rotated away.
    pub fn open(dir: &Path, number: u64) -> io::Result<Option<Self>> {
        let Some(file) = if_present(File::open(file_path(dir, number)))? else { return Ok(None) };
        let mut magic = [0; MAGIC.len()];
        let length = file.read_at(&mut magic, 0)?;
        // A power cut can leave a file of zeros, which reads as empty.
        if magic[..length] != MAGIC[..length] && magic != [0; MAGIC.len()] {
            return Err(io::Error::new(ErrorKind::InvalidData, format!("{number}.log is not a log of version 1")));
        }
        Ok(Some(Self { file, number, offset: FIRST_ENTRY }))
    }

    /// The next few entries. None is returned at the end of the file, or at an entry that is torn or damaged.
    pub fn next_entries(&mut self) -> io::Result<Vec<LogEntry>> {
        let mut buffer = vec![0; READ_BYTES];
        let length = self.file.read_at(&mut buffer, self.offset)?;
        buffer.truncate(length);
        let mut rest = Bytes::from(buffer);
        let mut entries = Vec::new();
        while rest.len() >= HEADER_BYTES {
            let (time, stream, length) = (rest.get_i64(), rest.get_u8(), rest.get_u32() as usize);
            if !matches!(stream, 1 | 2) || length > rest.len() {
                break;
            }
            entries.push(LogEntry { time, stderr: stream == 2, data: rest.split_to(length) });
            self.offset += (HEADER_BYTES + length) as u64;
        }
        Ok(entries)
    }
}
