//! Writing, reading and removing the logs of one pod.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::{Stream, StreamExt, TryStreamExt, future, stream};
use object_store::buffered::BufWriter;
use object_store::path::Path;
use object_store::{ObjectStore, ObjectStoreExt};
use provider_core::BoxError;
use provider_core::pod::{LifecycleError, LogOptions, LogRecord, LogStream};
use tokio::io::AsyncWriteExt;
use tokio::time::{Instant, timeout, timeout_at};
use tokio_util::codec::FramedRead;
use tokio_util::io::StreamReader;
use vm_agent_proto::v1;

use super::{ArchiveError, LogArchive, format, store_failed};
use crate::agent::{AgentError, Replies};

/// Above what an agent keeps of one run.
pub(super) const MAX_LOG_BYTES: usize = 128 << 20;
/// The smallest part that S3 takes.
const PART_BYTES: usize = 5 << 20;
/// A log is read in requests of this size, as the store ends one that a slow reader draws out.
pub(super) const RANGE_BYTES: u64 = 2 << 20;
/// The store's own retries go on for minutes.
const STORE_LIMIT: Duration = Duration::from_secs(20);

/// One pod's part of the archive.
pub(crate) struct ArchivedPod {
    pub(super) archive: LogArchive,
    pub(super) path: Path,
}

/// Where a log is written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Place {
    Archive,
    Spool,
}

/// Why a log was not stored whole.
#[derive(Debug)]
pub(crate) enum WriteError {
    Store(ArchiveError),
    Agent(AgentError),
    /// It passed a limit after this many lines.
    Limit(u64, &'static str),
}

async fn in_time<T, E: Into<BoxError>>(call: impl Future<Output = Result<T, E>>) -> Result<T, ArchiveError> {
    timeout(STORE_LIMIT, call).await.map_err(store_failed)?.map_err(store_failed)
}

/// `None` if the object is not there.
fn found<T>(result: object_store::Result<T>) -> object_store::Result<Option<T>> {
    match result {
        Err(object_store::Error::NotFound { .. }) => Ok(None),
        result => result.map(Some),
    }
}

pub(super) async fn delete(store: &dyn ObjectStore, path: &Path) -> Result<(), ArchiveError> {
    found(store.delete(path).await).map(drop).map_err(store_failed)
}

/// An object that appears whole or not at all.
pub(super) struct Upload(BufWriter);

impl Upload {
    pub fn new(store: Arc<dyn ObjectStore>, path: Path) -> Self {
        Self(BufWriter::with_capacity(store, path, PART_BYTES).with_max_concurrency(1))
    }

    pub async fn put(&mut self, bytes: Bytes) -> Result<(), ArchiveError> {
        let result = in_time(self.0.put(bytes)).await;
        if result.is_err() {
            self.abort().await;
        }
        result
    }

    pub async fn finish(mut self) -> Result<(), ArchiveError> {
        in_time(self.0.shutdown()).await
    }

    /// S3 bills for the parts of an upload that is neither completed nor aborted.
    async fn abort(&mut self) {
        let _ = in_time(self.0.abort()).await;
    }
}

impl ArchivedPod {
    fn path_of(&self, container: &str, previous: bool) -> Path {
        self.path.parts().chain([container.into(), if previous { "previous" } else { "latest" }.into()]).collect()
    }

    pub fn has_spool(&self) -> bool {
        self.archive.spool.is_some()
    }

    /// Whether this run's log is known to be stored.
    pub async fn has(&self, request: &v1::LogRequest) -> bool {
        in_time(self.size(&self.path_of(&request.container, request.previous))).await.is_ok_and(|size| size.is_some())
    }

    /// Stores a log. If it breaks off or passes a limit, what has arrived is stored unless something is there already.
    pub async fn write(
        &self,
        place: Place,
        request: &v1::LogRequest,
        mut batches: Replies<v1::LogBatch>,
        deadline: Instant,
    ) -> Result<(), WriteError> {
        let store = self.archive.spool.as_ref().filter(|_| place == Place::Spool).unwrap_or(&self.archive.store);
        let mut upload = Upload::new(store.clone(), self.path_of(&request.container, request.previous));
        let (mut written, mut lines) = (0, 0);
        let cut = loop {
            let records = match timeout_at(deadline, batches.next()).await {
                Ok(None) => return upload.finish().await.map_err(WriteError::Store),
                Ok(Some(Ok(_))) if written > MAX_LOG_BYTES => break WriteError::Limit(lines, "it is over 128 MiB"),
                Ok(Some(Ok(batch))) if Instant::now() < deadline => batch.records,
                Ok(Some(Err(error))) => break WriteError::Agent(error),
                _ => break WriteError::Limit(lines, "pods.archiveTimeLimit passed"),
            };
            let bytes = format::encode(&records);
            written += bytes.len();
            lines += records.iter().map(|record| format::count_lines(&record.data)).sum::<u64>();
            upload.put(bytes.into()).await.map_err(WriteError::Store)?;
        };
        if written == 0 || self.has(request).await {
            upload.abort().await;
        } else {
            upload.finish().await.map_err(WriteError::Store)?;
        }
        Err(cut)
    }

    /// Reads a log; none if it was not archived.
    pub async fn read(&self, container: &str, options: &LogOptions) -> Result<Option<LogStream>, ArchiveError> {
        let path = self.path_of(container, options.previous);
        let Some(size) = self.size(&path).await.map_err(store_failed)? else { return Ok(None) };
        // Counting first keeps memory flat however long the tail is.
        let mut lines_to_skip = 0;
        if let Some(tail) = options.tail_lines {
            let count = |(ended, _), LogRecord { data, .. }| {
                future::ok((ended + format::count_lines(&data), data.last().is_some_and(|last| *last != b'\n')))
            };
            let (ended, unfinished) =
                self.records(&path, size).try_fold((0, false), count).await.map_err(store_failed)?;
            lines_to_skip = (ended + u64::from(unfinished)).saturating_sub(tail);
        }
        let since = options.since;
        let wanted = self.records(&path, size).map_ok(move |record| {
            let skipped = if lines_to_skip == 0 { 0 } else { lines_to_skip.min(format::count_lines(&record.data)) };
            lines_to_skip -= skipped;
            let is_wanted = lines_to_skip == 0 && since.is_none_or(|since| record.time >= since);
            let lines = is_wanted.then(|| format::lines(record).skip(skipped as usize));
            stream::iter(lines.into_iter().flatten().map(io::Result::Ok))
        });
        Ok(Some(wanted.try_flatten().map_err(LifecycleError::other).boxed()))
    }

    async fn size(&self, path: &Path) -> object_store::Result<Option<u64>> {
        for store in self.archive.stores() {
            if let Some(object) = found(store.head(path).await)? {
                return Ok(Some(object.size));
            }
        }
        Ok(None)
    }

    fn records(&self, path: &Path, size: u64) -> impl Stream<Item = io::Result<LogRecord>> + use<> {
        let (archive, path) = (self.archive.clone(), path.clone());
        let ranges = stream::iter((0..size).step_by(RANGE_BYTES as usize)).then(move |start| {
            let (stores, path): (Vec<_>, _) = (archive.stores().cloned().collect(), path.clone());
            async move {
                // The log may move from the spool to the archive while it is read.
                for store in stores {
                    if let Some(bytes) = found(store.get_range(&path, start..size.min(start + RANGE_BYTES)).await)? {
                        return Ok(bytes);
                    }
                }
                Err(io::Error::other("the log has been removed"))
            }
        });
        FramedRead::new(StreamReader::new(ranges.boxed()), format::RecordDecoder)
    }

    pub async fn remove(&self) -> Result<(), ArchiveError> {
        for store in self.archive.stores() {
            for object in store.list(Some(&self.path)).try_collect::<Vec<_>>().await.map_err(store_failed)? {
                delete(&**store, &object.location).await?;
            }
        }
        Ok(())
    }
}
