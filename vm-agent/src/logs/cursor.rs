//! A place in one file of a log. It holds the file open, so a rotation does not disturb it.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;

use super::format::{self, LogEntry};
use super::location;
use super::version_1::{self, MAGIC};
use crate::files::if_present;

pub(super) struct Cursor {
    file: File,
    pub inode: u64,
    /// When it was opened.
    pub length: u64,
    pub offset: u64,
    is_of_version_1: bool,
}

impl Cursor {
    /// The start of each of a log's files, oldest first.
    pub fn all(dir: &Path) -> io::Result<VecDeque<Self>> {
        let path = location::current(dir);
        // First: it may be renamed at any moment, and is then among the others.
        let current = Self::open(&path, false)?;
        let mut all = VecDeque::new();
        for file in location::rotated(&path)? {
            all.extend(Self::open(&file, false)?);
        }
        if let Some(current) = current.filter(|it| all.iter().all(|other: &Self| other.inode != it.inode))
            && current.file.metadata()?.nlink() > 0
        {
            all.push_back(current);
        }
        for file in if all.is_empty() { location::of_version_1(dir)? } else { Vec::new() } {
            all.extend(Self::open(&file, true)?);
        }
        Ok(all)
    }

    fn open(path: &Path, is_of_version_1: bool) -> io::Result<Option<Self>> {
        let Some(file) = if_present(File::open(path))? else { return Ok(None) };
        let mut magic = [0; MAGIC.len()];
        let length = if is_of_version_1 { file.read_at(&mut magic, 0)? } else { 0 };
        // A power cut can leave a file of zeros, which reads as empty.
        if magic[..length] != MAGIC[..length] && magic != [0; MAGIC.len()] {
            let name = path.file_name().unwrap_or_default().display();
            return Err(io::Error::new(ErrorKind::InvalidData, format!("{name} is not a log of version 1")));
        }
        let found = file.metadata()?;
        let mut cursor = Self { file, inode: found.ino(), length: found.len(), offset: 0, is_of_version_1 };
        cursor.rewind();
        Ok(Some(cursor))
    }

    pub fn rewind(&mut self) {
        self.offset = if self.is_of_version_1 { MAGIC.len() as u64 } else { 0 };
    }

    /// The next few entries; none at the end of the file.
    pub fn next_entries(&mut self) -> io::Result<Vec<LogEntry>> {
        loop {
            let mut buffer = vec![0; if self.is_of_version_1 { version_1::READ_BYTES } else { format::READ_BYTES }];
            let length = self.file.read_at(&mut buffer, self.offset)?;
            buffer.truncate(length);
            let (entries, taken) =
                if self.is_of_version_1 { version_1::decode(buffer.into()) } else { format::decode(&buffer) };
            self.offset += taken as u64;
            if !entries.is_empty() || taken == 0 {
                return Ok(entries);
            }
        }
    }
}
