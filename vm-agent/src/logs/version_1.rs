//! Reads the logs that the monitors of version 1 of the agent's state have written, and may still be writing.
//!
//! `N.log` begins with [`MAGIC`]. Entries follow, each with the time (`i64`), the stream (1 or 2) and the length of the
//! data (`u32`), all big-endian, and then the data.

use bytes::{Buf, Bytes};

use super::format::LogEntry;

pub(super) const MAGIC: &[u8; 8] = b"SOLOLOG\x01";
pub(super) const READ_BYTES: usize = 128 << 10;
const HEADER_BYTES: usize = 13;

pub(super) fn file_number(name: &str) -> Option<u64> {
    name.strip_suffix(".log")?.parse().ok()
}

/// The entries up to one that is torn or damaged, and how long they are.
pub(super) fn decode(mut rest: Bytes) -> (Vec<LogEntry>, usize) {
    let (mut entries, mut taken) = (Vec::new(), 0);
    while rest.len() >= HEADER_BYTES {
        let (time, stream, length) = (rest.get_i64(), rest.get_u8(), rest.get_u32() as usize);
        if !matches!(stream, 1 | 2) || length > rest.len() {
            break;
        }
        entries.push(LogEntry { time, stderr: stream == 2, data: rest.split_to(length) });
        taken += HEADER_BYTES + length;
    }
    (entries, taken)
}
