//! The four ways in which a tar archive says where a sparse file has data.

use std::io::{self, Read};

use super::header::{BLOCK, Header, unsigned};
use super::pax::{Records, decimal};
use crate::image::error::invalid;

/// A run of a file's bytes that the archive holds.
#[derive(Clone, Copy)]
pub(super) struct Extent {
    pub offset: u64,
    pub length: u64,
}

/// The file's size, and its extents.
type Map = (u64, Vec<Extent>);

/// The old GNU form, which has the map in the header and in blocks that follow it.
pub(super) fn read_gnu_map(header: &Header, source: &mut impl Read, limit: u64) -> io::Result<Map> {
    let (mut source, mut extents) = (source.take(limit), Vec::new());
    let mut part = header.0[386..483].to_owned();
    loop {
        // Each part ends with a byte that says whether another follows.
        let (entries, flag) = part.as_chunks::<24>();
        for entry in entries.iter().take_while(|entry| entry[0] != 0) {
            extents.push(Extent { offset: unsigned(&entry[..12])?, length: unsigned(&entry[12..])? });
        }
        if flag.first().is_none_or(|flag| *flag == 0) {
            return Ok((unsigned(&header.0[483..495])?, extents));
        }
        part = read_map_block(&mut source)?.into();
    }
}

/// `None` unless the records describe a sparse file.
pub(super) fn read_pax_map(records: &Records, content: &mut impl Read, limit: u64) -> io::Result<Option<Map>> {
    let pairs = records.all(&["GNU.sparse.offset", "GNU.sparse.numbytes"]);
    let numbers = match (records.get("GNU.sparse.major"), records.get("GNU.sparse.map")) {
        (Some(b"1"), _) if records.get("GNU.sparse.minor") == Some(b"0") => read_leading_map(&mut content.take(limit))?,
        (None | Some(b"0"), Some(list)) => list.split(|byte| *byte == b',').map(decimal).collect::<io::Result<_>>()?,
        (None, None) if pairs.is_empty() => return Ok(None),
        (None | Some(b"0"), None) => pairs.into_iter().map(decimal).collect::<io::Result<_>>()?,
        _ => return Err(invalid("its form of sparse file is not supported")),
    };
    let size = records.get("GNU.sparse.size").or(records.get("GNU.sparse.realsize"));
    let extents = numbers.as_chunks().0.iter().map(|&[offset, length]| Extent { offset, length });
    Ok(Some((decimal(size.unwrap_or_default())?, extents.collect())))
}

/// In version 1.0 the content begins with lines: how many extents there are, and two numbers for each.
fn read_leading_map(content: &mut impl Read) -> io::Result<Vec<u64>> {
    let (mut numbers, mut line) = (Vec::<u64>::new(), Vec::new());
    loop {
        for byte in read_map_block(content)? {
            if byte != b'\n' {
                line.push(byte);
                continue;
            }
            numbers.push(decimal(&std::mem::take(&mut line))?);
            if numbers[0].saturating_mul(2) < numbers.len() as u64 {
                return Ok(numbers.split_off(1));
            }
        }
    }
}

fn read_map_block(source: &mut impl Read) -> io::Result<[u8; BLOCK]> {
    let mut block = [0; BLOCK];
    source.read_exact(&mut block).map_err(|_| invalid("a sparse file's map is cut short, or larger than the limit"))?;
    Ok(block)
}

/// The extents must follow one another within the file, and account for all that is `stored`.
pub(super) fn check(size: u64, extents: &[Extent], stored: u64) -> io::Result<()> {
    let advance = |end: u64, next: &Extent| next.offset.checked_add(next.length).filter(|_| next.offset >= end);
    let is_within = extents.iter().try_fold(0, advance).is_some_and(|end| end <= size);
    if is_within && extents.iter().map(|extent| extent.length).sum::<u64>() == stored {
        return Ok(());
    }
    Err(invalid("a sparse file's map does not fit its content"))
}
