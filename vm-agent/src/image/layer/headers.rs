//! Watches the tar reader as it gathers an entry's headers, for two things that it does not do itself:
//! bounding their size, and reading pax values that hold a newline, as file capabilities can.

use std::cell::RefCell;
use std::io::{self, Read};

use crate::image::error::invalid;

const BLOCK: usize = 512;

/// Copies all that is read into `headers` while that is `Some`.
pub(super) struct Recorder<'a, R> {
    pub(super) inner: R,
    pub(super) headers: &'a RefCell<Option<Vec<u8>>>,
    pub(super) limit: usize,
}

impl<R: Read> Read for Recorder<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.inner.read(buffer)?;
        if let Some(headers) = &mut *self.headers.borrow_mut() {
            if headers.len() + count > self.limit {
                return Err(invalid(format!("an entry's headers are larger than the limit of {} bytes", self.limit)));
            }
            headers.extend_from_slice(&buffer[..count]);
        }
        Ok(count)
    }
}

/// The names and values of the extended attributes in one entry's recorded headers.
pub(super) fn extended_attributes(recorded: &[u8]) -> impl Iterator<Item = (&[u8], &[u8])> {
    let mut records = pax_records(recorded).unwrap_or_default();
    // Each is "LENGTH KEY=VALUE\n", where the length counts the whole.
    let next = move || {
        let space = records.iter().position(|byte| *byte == b' ')?;
        let record;
        (record, records) = records.split_at_checked(str::from_utf8(&records[..space]).ok()?.parse().ok()?)?;
        let pair = record.get(space + 1..)?.strip_suffix(b"\n")?;
        let equals = pair.iter().position(|byte| *byte == b'=')?;
        Some((&pair[..equals], &pair[equals + 1..]))
    };
    std::iter::from_fn(next).filter_map(|(key, value)| Some((key.strip_prefix(b"SCHILY.xattr.")?, value)))
}

fn pax_records(recorded: &[u8]) -> Option<&[u8]> {
    // The recording begins with the padding of the entry before.
    let mut rest = &recorded[recorded.len() % BLOCK..];
    loop {
        let (header, body) = rest.split_at_checked(BLOCK)?;
        let header = tar::Header::from_byte_slice(header);
        let size = usize::try_from(header.entry_size().ok()?).ok()?;
        if header.entry_type().is_pax_local_extensions() {
            return body.get(..size);
        }
        rest = body.get(size.checked_next_multiple_of(BLOCK)?..)?;
    }
}
