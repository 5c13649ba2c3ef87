//! Appends to a log, and rotates it.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use super::format::{self, FIRST_ENTRY, MAGIC, MAX_DATA_BYTES};

/// Bounds one run's log. The oldest file is deleted to make room for a new one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Limits {
    /// A file is closed once it has reached this size.
    pub file_bytes: u64,
    /// How many files are kept.
    pub files: u32,
}

impl Default for Limits {
    fn default() -> Self {
        Self { file_bytes: 10 << 20, files: 5 }
    }
}

/// The only writer of one run's log.
#[derive(Debug)]
pub struct Writer {
    dir: PathBuf,
    limits: Limits,
    file: File,
    number: u64,
    length: u64,
}

impl Writer {
    /// Begins a log in `dir`, which is created if need be.
    ///
    /// # Errors
    /// If the directory or the first file cannot be created.
    pub fn create(dir: impl Into<PathBuf>, limits: Limits) -> io::Result<Self> {
        let dir = dir.into();
        fs::create_dir_all(&dir)?;
        let number = format::file_numbers(&dir)?.last().map_or(0, |last| last + 1);
        Ok(Self { file: create_file(&dir, number)?, dir, limits, number, length: FIRST_ENTRY })
    }

    /// Appends output.
    ///
    /// # Errors
    /// If a file cannot be written, as on a full disk. The log stays intact, and later writes may succeed.
    pub fn write(&mut self, stderr: bool, time: i64, mut data: &[u8]) -> io::Result<()> {
        while !data.is_empty() {
            let (part, rest) = data.split_at(entry_length(data));
            self.append(&format::encode(time, stderr, part))?;
            data = rest;
        }
        Ok(())
    }

    fn append(&mut self, entry: &[u8]) -> io::Result<()> {
        if self.length >= self.limits.file_bytes.max(FIRST_ENTRY + 1) {
            self.rotate()?;
        }
        if let Err(error) = self.file.write_all_at(entry, self.length) {
            self.file.set_len(self.length)?;
            return Err(error);
        }
        self.length += entry.len() as u64;
        Ok(())
    }

    fn rotate(&mut self) -> io::Result<()> {
        let next = self.number + 1;
        if let Some(oldest) = next.checked_sub(self.limits.files.max(1).into()) {
            // It is gone already if an earlier try got this far.
            let _ = fs::remove_file(format::file_path(&self.dir, oldest));
        }
        self.file = create_file(&self.dir, next)?;
        (self.number, self.length) = (next, FIRST_ENTRY);
        Ok(())
    }
}

fn create_file(dir: &Path, number: u64) -> io::Result<File> {
    let mut file = File::create(format::file_path(dir, number))?;
    file.write_all(MAGIC)?;
    Ok(file)
}

/// Cuts between lines where it can, so that rotation does not leave half a line at the start of the log.
fn entry_length(data: &[u8]) -> usize {
    if data.len() <= MAX_DATA_BYTES {
        return data.len();
    }
    data[..MAX_DATA_BYTES].iter().rposition(|&byte| byte == b'\n').map_or(MAX_DATA_BYTES, |newline| newline + 1)
}
