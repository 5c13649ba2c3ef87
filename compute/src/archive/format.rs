//! Version 1 of an archived log: for each record its time in nanoseconds (8 bytes), its length (4 bytes), both
//! big-endian, and its bytes: any number of lines, or a part of one.

use std::io;

use bytes::{Buf, BufMut, BytesMut};
use provider_core::pod::LogRecord;
use tokio_util::codec::Decoder;
use vm_agent_proto::{MAX_REPLY_BYTES, v1};

use crate::untrusted::timestamp;

const HEADER_BYTES: usize = 12;

/// Lines of the same time share a record, or the headers of short ones would take most of the room.
pub(super) fn encode(records: &[v1::LogRecord]) -> Vec<u8> {
    let mut bytes = Vec::new();
    for lines in records.chunk_by(|a, b| a.time == b.time) {
        bytes.put_i64(lines[0].time);
        // The lines are part of one reply, so their length fits.
        bytes.put_u32(lines.iter().map(|line| line.data.len() as u32).sum());
        lines.iter().for_each(|line| bytes.put_slice(&line.data));
    }
    bytes
}

pub(super) fn count_lines(data: &[u8]) -> u64 {
    data.iter().filter(|&&byte| byte == b'\n').count() as u64
}

/// Each line of a record, and what follows the last.
pub(super) fn lines(LogRecord { time, mut data }: LogRecord) -> impl Iterator<Item = LogRecord> {
    std::iter::from_fn(move || {
        let length = data.iter().position(|&byte| byte == b'\n').map_or(data.len(), |newline| newline + 1);
        (length > 0).then(|| LogRecord { time, data: data.split_to(length) })
    })
}

pub(super) struct RecordDecoder;

impl Decoder for RecordDecoder {
    type Item = LogRecord;
    type Error = io::Error;

    fn decode(&mut self, buffer: &mut BytesMut) -> io::Result<Option<LogRecord>> {
        let Some(mut header) = buffer.get(..HEADER_BYTES) else { return Ok(None) };
        let (time, length) = (header.get_i64(), header.get_u32() as usize);
        if length > MAX_REPLY_BYTES {
            return Err(io::Error::new(io::ErrorKind::InvalidData, "the archived log is damaged"));
        }
        if buffer.len() < HEADER_BYTES + length {
            return Ok(None);
        }
        buffer.advance(HEADER_BYTES);
        Ok(Some(LogRecord { time: timestamp(time), data: buffer.split_to(length).freeze() }))
    }
}
