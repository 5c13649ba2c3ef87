//! Reads a log as batches of lines.

use std::collections::VecDeque;
use std::io;
use std::path::PathBuf;

use futures::future::BoxFuture;
use futures::stream::{self, BoxStream};
use futures::{FutureExt, StreamExt};
use vm_agent_proto::v1::{LogBatch, LogRecord, LogRequest};

use super::changes::Changes;
use super::cursor::Cursor;
use super::format::LogEntry;
use super::location;
use crate::blocking::blocking;

/// A batch is closed at this size, so it never passes it by more than one record.
const BATCH_BYTES: usize = 128 << 10;
/// No less than what a record's time, stream and framing take on the wire.
const RECORD_OVERHEAD: usize = 24;

/// Reads the log in `dir` as `request` asks. A missing directory is an empty log.
///
/// A follower stops when `ended` has completed and all is read. One that falls behind the rotation skips the
/// files that were deleted.
pub fn read(
    dir: PathBuf,
    request: &LogRequest,
    ended: impl Future<Output = ()> + Send + 'static,
) -> BoxStream<'static, io::Result<LogBatch>> {
    let (tail_lines, since, join_lines) = (request.tail_lines, request.since, request.join_lines);
    let ended = request.follow.then(|| ended.boxed());
    let batches = async move {
        // The watch comes first, so that no write falls between it and the first read.
        let watch = || Changes::watch(location::current(&dir).parent().unwrap_or(&dir));
        let follow = ended.map(|ended| Follow { changes: watch(), ended });
        let bounded = follow.is_none();
        let reader = blocking(move || Reader::open(dir, tail_lines, since, bounded)).await?;
        let reader = Reader { join_lines, ..reader };
        Ok::<_, io::Error>(stream::try_unfold((reader, follow), next_batch))
    };
    futures::TryStreamExt::try_flatten(stream::once(batches)).boxed()
}

/// The end of a log as text: at most `lines` lines, and of those the last `bytes` bytes.
pub async fn last_lines(dir: PathBuf, lines: u64, bytes: usize) -> String {
    let mut batches = read(dir, &LogRequest { tail_lines: Some(lines), ..LogRequest::default() }, async {});
    let mut text = Vec::new();
    while let Some(Ok(batch)) = batches.next().await {
        batch.records.iter().for_each(|record| text.extend_from_slice(&record.data));
        text.drain(..text.len().saturating_sub(bytes));
    }
    String::from_utf8_lossy(&text).into_owned()
}

struct Follow {
    changes: Changes,
    ended: BoxFuture<'static, ()>,
}

type Progress = (Reader, Option<Follow>);

async fn next_batch((mut reader, mut follow): Progress) -> io::Result<Option<(LogBatch, Progress)>> {
    loop {
        let records;
        (records, reader) = blocking(move || io::Result::Ok((reader.next_records()?, reader))).await?;
        if !records.is_empty() {
            return Ok(Some((LogBatch { records }, (reader, follow))));
        }
        let Some(Follow { changes, ended }) = &mut follow else { return Ok(None) };
        tokio::select! {
            () = changes.next() => {}
            () = ended => follow = None,
        }
    }
}

struct Reader {
    dir: PathBuf,
    /// The one that is being read, and its successors.
    files: VecDeque<Cursor>,
    entries: VecDeque<LogEntry>,
    lines_to_skip: u64,
    since: i64,
    join_lines: bool,
    /// It stops where the log ended when it was opened. Otherwise a busy log would never end.
    bounded: bool,
}

impl Reader {
    fn open(dir: PathBuf, tail_lines: Option<u64>, since: i64, bounded: bool) -> io::Result<Self> {
        let mut files = Cursor::all(&dir)?;
        let lines_to_skip = tail_lines.map_or(Ok(0), |lines| find_tail(&mut files, lines))?;
        Ok(Self { dir, files, entries: VecDeque::new(), lines_to_skip, since, join_lines: false, bounded })
    }

    /// Empty when all that has been written is read.
    fn next_records(&mut self) -> io::Result<Vec<LogRecord>> {
        let (mut records, mut size) = (Vec::new(), 0);
        while size < BATCH_BYTES {
            let Some(entry) = self.entries.front_mut() else {
                self.entries = self.next_entries()?.into();
                if self.entries.is_empty() {
                    break;
                }
                continue;
            };
            let splits = !self.join_lines || self.lines_to_skip > 0;
            let newline = splits.then(|| entry.data.iter().position(|&byte| byte == b'\n')).flatten();
            let data = entry.data.split_to(newline.map_or(entry.data.len(), |newline| newline + 1));
            if self.lines_to_skip > 0 {
                self.lines_to_skip -= u64::from(newline.is_some());
            } else if entry.time >= self.since {
                size += data.len() + RECORD_OVERHEAD;
                records.push(LogRecord { time: entry.time, stderr: entry.stderr, data });
            }
            if entry.data.is_empty() {
                self.entries.pop_front();
            }
        }
        Ok(records)
    }

    fn next_entries(&mut self) -> io::Result<Vec<LogEntry>> {
        loop {
            // Known before the read: a file that had a successor by then is complete.
            let is_complete = self.files.len() > 1;
            let file = self.files.front_mut().filter(|it| is_complete || !self.bounded || it.offset < it.length);
            let entries = file.map(Cursor::next_entries).transpose()?.unwrap_or_default();
            if !entries.is_empty() {
                return Ok(entries);
            } else if is_complete {
                self.files.pop_front();
                self.lines_to_skip = 0;
            } else if self.bounded || !self.find_successors()? {
                return Ok(entries);
            }
        }
    }

    fn find_successors(&mut self) -> io::Result<bool> {
        let (mut all, last) = (Cursor::all(&self.dir)?, self.files.back().map(|it| it.inode));
        // If that one has been deleted, so have all before it.
        let newer = all.split_off(all.iter().position(|it| Some(it.inode) == last).map_or(0, |index| index + 1));
        let has_any = !newer.is_empty();
        self.files.extend(newer);
        Ok(has_any)
    }
}

/// Drops the files before the one in which the last `lines` lines begin, and says how many of its lines come before them.
fn find_tail(files: &mut VecDeque<Cursor>, lines: u64) -> io::Result<u64> {
    let mut later_lines = None;
    for index in (0..files.len()).rev() {
        let (newlines, last_byte) = count_newlines(&mut files[index])?;
        if lines == 0 {
            files.drain(..index);
            return Ok(0);
        }
        files[index].rewind();
        let Some(last_byte) = last_byte else { continue };
        // An unfinished line at the very end counts as a line.
        let found = newlines + later_lines.unwrap_or(u64::from(last_byte != b'\n'));
        if found > lines {
            files.drain(..index);
            return Ok(found - lines);
        }
        later_lines = Some(found);
    }
    Ok(0)
}

fn count_newlines(cursor: &mut Cursor) -> io::Result<(u64, Option<u8>)> {
    let (mut newlines, mut last_byte) = (0, None);
    loop {
        let entries = cursor.next_entries()?;
        if entries.is_empty() {
            return Ok((newlines, last_byte));
        }
        for entry in entries {
            newlines += entry.data.iter().filter(|&&byte| byte == b'\n').count() as u64;
            last_byte = entry.data.last().copied().or(last_byte);
        }
    }
}
