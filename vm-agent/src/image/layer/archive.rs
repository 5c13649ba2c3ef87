//! Reads a tar archive as Go does, and so as containerd does. The `tar` crate reads several forms otherwise.

use std::io::{self, Read, Take};

use super::header::{BLOCK, Header, Kind, until_nul};
use super::pax::{Records, decimal};
use super::sparse::{self, Extent};
use crate::image::error::invalid;

/// A header, with all that the headers before it say of the same file.
pub(super) struct Entry {
    pub kind: Kind,
    pub path: Vec<u8>,
    pub link: Vec<u8>,
    pub user: i64,
    pub group: i64,
    pub mode: u32,
    /// Seconds and nanoseconds.
    pub modified: (i64, u32),
    pub device: (u32, u32),
    pub extended_attributes: Vec<(Vec<u8>, Vec<u8>)>,
    /// Of the file, holes included.
    pub size: u64,
    /// Where in the file the archive's bytes go.
    pub extents: Vec<Extent>,
}

/// Reading it gives the content of the latest entry.
pub(super) struct Archive<R> {
    content: Take<R>,
    padding: u64,
    /// For all headers of one entry, which are read into memory.
    header_limit: u64,
}

impl<R: Read> Archive<R> {
    pub fn new(source: R, header_limit: u64) -> Self {
        Self { content: source.take(0), padding: 0, header_limit }
    }

    pub fn next_entry(&mut self) -> io::Result<Option<Entry>> {
        let (mut records, mut long_path, mut long_link, mut header_bytes) = (Records::default(), None, None, 0_u64);
        loop {
            let Some(header) = self.next_header()? else { return Ok(None) };
            let kind = header.kind();
            if !matches!(kind, Kind::Pax | Kind::LongPath | Kind::LongLink) {
                return self.entry(&header, &records, long_path, long_link).map(Some);
            }
            let size = header.size()?;
            header_bytes = header_bytes.saturating_add(size).saturating_add(BLOCK as u64);
            if header_bytes > self.header_limit {
                return Err(invalid(format!(
                    "an entry's headers are larger than the limit of {} bytes",
                    self.header_limit
                )));
            }
            self.begin_content(size);
            let mut text = Vec::new();
            self.read_to_end(&mut text)?;
            // An empty name counts as none.
            let name = || Some(until_nul(&text).to_owned()).filter(|name| !name.is_empty());
            match kind {
                Kind::Pax => records = Records::parse(&text)?,
                Kind::LongPath => long_path = name(),
                _ => long_link = name(),
            }
        }
    }

    fn entry(
        &mut self,
        header: &Header,
        records: &Records,
        long_path: Option<Vec<u8>>,
        long_link: Option<Vec<u8>>,
    ) -> io::Result<Entry> {
        let text = |key| records.get(key).map(<[u8]>::to_owned);
        let number = |key| records.get(key).map(decimal::<i64>);
        let path = long_path.or_else(|| text("path")).unwrap_or_else(|| header.path());
        let kind = match header.kind() {
            Kind::OldFile if path.ends_with(b"/") => Kind::Directory,
            kind => kind,
        };
        // Some tools give a link or a directory a size, and no content follows all the same.
        let size = if kind.has_content() { records.get("size").map_or_else(|| header.size(), decimal)? } else { 0 };
        self.begin_content(size);
        let map = match kind {
            Kind::Sparse => Some(sparse::read_gnu_map(header, self.content.get_mut(), self.header_limit)?),
            _ => sparse::read_pax_map(records, &mut self.content, self.header_limit)?,
        };
        let is_sparse = map.is_some();
        let (size, extents) = map.unwrap_or((size, vec![Extent { offset: 0, length: size }]));
        sparse::check(size, &extents, self.content.limit())?;
        Ok(Entry {
            kind,
            path: text("GNU.sparse.name").filter(|_| is_sparse).unwrap_or(path),
            link: long_link.or_else(|| text("linkpath")).unwrap_or_else(|| header.link().to_owned()),
            user: number("uid").unwrap_or_else(|| header.user())?,
            group: number("gid").unwrap_or_else(|| header.group())?,
            mode: header.mode()?,
            modified: records.time("mtime").unwrap_or_else(|| Ok((header.modified()?, 0)))?,
            device: header.device()?,
            extended_attributes: records.extended_attributes(),
            size,
            extents,
        })
    }

    fn begin_content(&mut self, size: u64) {
        self.content.set_limit(size);
        self.padding = size.wrapping_neg() % BLOCK as u64;
    }

    /// An archive may end after any entry's last byte, with no padding and no blank blocks.
    fn next_header(&mut self) -> io::Result<Option<Header>> {
        io::copy(self, &mut io::sink())?;
        let source = self.content.get_mut();
        io::copy(&mut source.take(self.padding), &mut io::sink())?;
        match read_block(source)? {
            Some(block) if block != [0; BLOCK] => Header::checked(block).map(Some),
            Some(_) if read_block(source)?.is_some_and(|next| next != [0; BLOCK]) => {
                Err(invalid("the archive goes on after a blank header"))
            }
            _ => Ok(None),
        }
    }
}

impl<R: Read> Read for Archive<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match self.content.read(buffer)? {
            0 if self.content.limit() > 0 && !buffer.is_empty() => Err(invalid("the archive ends within the file")),
            count => Ok(count),
        }
    }
}

fn read_block(source: &mut impl Read) -> io::Result<Option<[u8; BLOCK]>> {
    let mut block = [0; BLOCK];
    match io::copy(&mut source.take(BLOCK as u64), &mut &mut block[..])? {
        0 => Ok(None),
        count if count == BLOCK as u64 => Ok(Some(block)),
        _ => Err(invalid("the archive ends within a header")),
    }
}
