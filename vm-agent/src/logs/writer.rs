//! Appends to a log, and rotates it.

use std::fs::{self, File, OpenOptions};
use std::io;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use jiff::Timestamp;

use super::format::{self, MAX_TEXT_BYTES, READ_BYTES};
use super::location;
use crate::files::ignore_missing;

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
    path: PathBuf,
    limits: Limits,
    file: File,
    length: u64,
    /// In the name of the last file that was rotated, in Unix time.
    rotated_at: i64,
}

impl Writer {
    /// Begins a log in `dir`, which is created if need be.
    ///
    /// # Errors
    /// If the directory or the first file cannot be created.
    pub fn create(dir: impl Into<PathBuf>, limits: Limits) -> io::Result<Self> {
        let dir = dir.into();
        fs::create_dir_all(&dir)?;
        let path = location::current(&dir);
        let file = open(&path)?;
        Ok(Self { length: file.metadata()?.len(), file, path, limits, rotated_at: 0 })
    }

    /// Appends output.
    ///
    /// # Errors
    /// If a file cannot be written, as on a full disk. The log stays intact, and later writes may succeed.
    pub fn write(&mut self, stderr: bool, time: i64, data: &[u8]) -> io::Result<()> {
        let (start, mut lines) = (format::line_start(time, stderr), Vec::new());
        for output in data.split_inclusive(|&byte| byte == b'\n').flat_map(|line| line.chunks(MAX_TEXT_BYTES)) {
            format::encode(&start, output, &mut lines);
            if lines.len() >= READ_BYTES {
                self.append(&lines)?;
                lines.clear();
            }
        }
        if lines.is_empty() { Ok(()) } else { self.append(&lines) }
    }

    fn append(&mut self, lines: &[u8]) -> io::Result<()> {
        if self.length >= self.limits.file_bytes.max(1) {
            self.rotate()?;
        }
        if let Err(error) = self.file.write_all_at(lines, self.length) {
            self.file.set_len(self.length)?;
            return Err(error);
        }
        self.length += lines.len() as u64;
        Ok(())
    }

    fn rotate(&mut self) -> io::Result<()> {
        // The names tell the order, so two files in one second must not share one.
        self.rotated_at = Timestamp::now().as_second().max(self.rotated_at + 1);
        let time = Timestamp::from_second(self.rotated_at).map_err(io::Error::other)?.strftime("%Y%m%d-%H%M%S");
        // It is gone already if an earlier try got this far.
        ignore_missing(fs::rename(&self.path, self.path.with_added_extension(time.to_string())))?;
        let kept = self.limits.files.saturating_sub(1) as usize;
        location::rotated(&self.path)?.iter().rev().skip(kept).rev().try_for_each(fs::remove_file)?;
        (self.file, self.length) = (open(&self.path)?, 0);
        Ok(())
    }
}

pub(super) fn open(path: &Path) -> io::Result<File> {
    OpenOptions::new().write(true).create(true).truncate(false).mode(0o640).open(path)
}
