//! Where [`Record`]s are kept, as lines of JSON.
//!
//! `records/v1/journal/<installation>/<time>` has each change. Now and then the leader moves the records that are complete
//! to `records/v1/ended/<time>`, and replaces its journal with one file of the others.

use std::collections::BTreeMap;
use std::time::Duration;

use futures::{StreamExt, TryStreamExt, stream};
use jiff::Timestamp;
use object_store::ObjectStoreExt;
use object_store::path::Path;

use super::{ArchiveError, LogArchive, store_failed};
use crate::cost::{FORMAT_VERSION, Record, latest};

const JOURNAL: &str = "records/v1/journal";
const ENDED: &str = "records/v1/ended";
const CONCURRENCY: usize = 32;
const MAX_JOURNAL_FILES: usize = 600;
const COMPACT_AFTER: Duration = Duration::from_hours(1);
/// A reader starts again if the leader has replaced a file meanwhile.
const READ_TRIES: u32 = 4;

/// One installation's journal. Only its leader writes to it.
pub(crate) struct Journal {
    archive: LogArchive,
    dir: Path,
    files: Vec<Path>,
    /// What those files hold.
    records: BTreeMap<String, Record>,
}

/// It sorts by time, and no two processes choose the same.
fn file_in(dir: &Path, now: Timestamp) -> Path {
    dir.clone().join(format!("{:014}-{:08x}.jsonl", now.as_millisecond(), rand::random::<u32>()))
}

fn written_at(file: &Path) -> Option<Timestamp> {
    Timestamp::from_millisecond(file.filename()?.split_once('-')?.0.parse().ok()?).ok()
}

impl LogArchive {
    /// The records of all installations that share the archive, apart from those that ended before `since`.
    ///
    /// # Errors
    /// If the store fails, or a record is damaged or of a later version.
    pub async fn records(&self, since: Timestamp) -> Result<Vec<Record>, ArchiveError> {
        let mut tries = 0;
        loop {
            tries += 1;
            // In this order, a record that moves is in at least one listing.
            let journals = self.list(&JOURNAL.into()).await?;
            let mut files = self.list(&ENDED.into()).await?;
            files.retain(|file| written_at(file) >= Some(since));
            // Last, as a journal may correct a record that has moved.
            files.extend(journals);
            match self.read(&files).await {
                Err(ArchiveError::Store(_)) if tries < READ_TRIES => {}
                read => {
                    return Ok(read?.into_values().filter(|it| it.ended_at.is_none_or(|end| end >= since)).collect());
                }
            }
        }
    }

    pub(crate) async fn journal(&self, installation: &str) -> Result<Journal, ArchiveError> {
        let dir = Path::from(JOURNAL).join(installation);
        let files = self.list(&dir).await?;
        Ok(Journal { records: self.read(&files).await?, archive: self.clone(), dir, files })
    }

    async fn list(&self, dir: &Path) -> Result<Vec<Path>, ArchiveError> {
        let files = self.store.list(Some(dir)).map_ok(|file| file.location);
        let mut files: Vec<_> = files.try_collect().await.map_err(store_failed)?;
        files.retain(|file| written_at(file).is_some());
        files.sort_by_key(written_at);
        Ok(files)
    }

    async fn read(&self, files: &[Path]) -> Result<BTreeMap<String, Record>, ArchiveError> {
        let read = |file: Path| async move {
            let bytes = async { self.store.get(&file).await?.bytes().await }.await.map_err(store_failed)?;
            let damaged = |why: String| ArchiveError::Records(file.to_string(), why);
            let records: Result<Vec<Record>, _> = serde_json::Deserializer::from_slice(&bytes).into_iter().collect();
            let records = records.map_err(|error| damaged(error.to_string()))?;
            match records.iter().find(|record| record.version != FORMAT_VERSION) {
                Some(other) => Err(damaged(format!("it is of version {}", other.version))),
                None => Ok(records),
            }
        };
        let all: Vec<_> = stream::iter(files.to_vec()).map(read).buffered(CONCURRENCY).try_collect().await?;
        Ok(latest(all.into_iter().flatten()))
    }

    async fn write<'a>(&self, file: &Path, records: impl Iterator<Item = &'a Record>) -> Result<(), ArchiveError> {
        let lines: Result<String, _> =
            records.map(|record| serde_json::to_string(record).map(|it| it + "\n")).collect();
        self.store.put(file, lines.map_err(store_failed)?.into()).await.map(drop).map_err(store_failed)
    }

    async fn delete(&self, files: Vec<Path>) -> Result<(), ArchiveError> {
        let delete = |file: Path| async move {
            match self.store.delete(&file).await {
                Ok(()) | Err(object_store::Error::NotFound { .. }) => Ok(()),
                Err(error) => Err(store_failed(error)),
            }
        };
        stream::iter(files).map(delete).buffer_unordered(CONCURRENCY).try_collect().await
    }
}

impl Journal {
    pub fn records(&self) -> &BTreeMap<String, Record> {
        &self.records
    }

    pub fn last_write(&self) -> Option<Timestamp> {
        self.files.last().and_then(written_at)
    }

    pub async fn append(&mut self, records: &[Record], now: Timestamp) -> Result<(), ArchiveError> {
        let file = self.next_file(now);
        self.archive.write(&file, records.iter()).await?;
        self.files.push(file);
        self.records.extend(records.iter().map(|record| (record.id.clone(), record.clone())));
        Ok(())
    }

    /// If that is due, shortens the journal and deletes the records that ended more than `keep_for` ago.
    pub async fn compact(&mut self, keep_for: Duration, now: Timestamp) -> Result<(), ArchiveError> {
        let is_old =
            |file: &Path, age| written_at(file).is_some_and(|time| time.saturating_add(age).is_ok_and(|it| it <= now));
        let is_due = |first| is_old(first, COMPACT_AFTER.min(keep_for)) || self.files.len() >= MAX_JOURNAL_FILES;
        if !self.files.first().is_some_and(is_due) {
            return Ok(());
        }
        let (archive, ended, file) = (&self.archive, Path::from(ENDED), self.next_file(now));
        let complete = || self.records.values().filter(|record| record.is_complete());
        if let Some(last_end) = complete().filter_map(|record| record.ended_at).max() {
            archive.write(&file_in(&ended, last_end), complete()).await?;
            self.records.retain(|_, record| !record.is_complete());
        }
        archive.write(&file, self.records.values()).await?;
        self.files.push(file.clone());
        archive.delete(self.files[..self.files.len() - 1].to_vec()).await?;
        self.files = vec![file];
        archive.delete(archive.list(&ended).await?.into_iter().filter(|file| is_old(file, keep_for)).collect()).await
    }

    /// Later than the last, even if that leader's clock was ahead.
    fn next_file(&self, now: Timestamp) -> Path {
        let after_last = self.last_write().and_then(|last| last.checked_add(Duration::from_millis(1)).ok());
        file_in(&self.dir, after_last.map_or(now, |least| least.max(now)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(hours: i64) -> Timestamp {
        Timestamp::from_second(hours * 3600).unwrap()
    }

    #[tokio::test]
    async fn records_outlast_compaction_and_go_when_their_time_is_up() {
        let (archive, keep_for) = (LogArchive::in_memory(), Duration::from_hours(10));
        let (open, mut ended) = (Record::new("i-1", at(0)), Record::new("i-2", at(0)));
        let mut journal = archive.journal("a").await.unwrap();
        journal.append(&[open.clone(), ended.clone()], at(0)).await.unwrap();
        ended.end(at(1));
        journal.append(&[ended.clone()], at(1)).await.unwrap();
        journal.compact(keep_for, at(2)).await.unwrap();
        assert_eq!(archive.records(at(0)).await.unwrap(), [open.clone(), ended]);

        let mut journal = archive.journal("a").await.unwrap();
        assert_eq!((journal.files.len(), journal.records.len()), (1, 1));
        journal.compact(keep_for, at(11)).await.unwrap();
        assert_eq!(archive.records(at(0)).await.unwrap(), [open]);
    }

    #[tokio::test]
    async fn a_later_version_is_named_and_not_guessed_at() {
        let archive = LogArchive::in_memory();
        let later = Record { version: 2, ..Record::new("i-1", at(0)) };
        archive.journal("a").await.unwrap().append(&[later], at(0)).await.unwrap();
        assert!(archive.records(at(0)).await.unwrap_err().to_string().contains("version 2"));
    }
}
