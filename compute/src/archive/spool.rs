//! A directory on the controller's own disk, which holds logs while the archive does not take them.

use std::convert::Infallible;
use std::time::Duration;

use futures::TryStreamExt;
use object_store::{ObjectStore, ObjectStoreExt};
use provider_core::cloud::Backoff;
use provider_core::error_chain;

use super::entry::{Upload, delete};
use super::{ArchiveError, LogArchive, open_dir, store_failed};

const RETRY: Backoff = Backoff::new(Duration::from_secs(2), Duration::from_secs(15));

impl LogArchive {
    /// Keeps in `dir`, and serves from there, the logs that the archive does not take.
    /// [`keep_uploading`](Self::keep_uploading) must run to move them on.
    ///
    /// # Errors
    /// If the directory cannot be made.
    pub fn with_spool(self, dir: &std::path::Path) -> Result<Self, ArchiveError> {
        Ok(Self { spool: Some(open_dir(dir)?), ..self })
    }

    /// Moves the spooled logs to the archive as soon as it takes them, those of an earlier process too.
    pub async fn keep_uploading(&self) -> Infallible {
        let mut backoff = RETRY;
        loop {
            match self.upload_spooled().await {
                Ok(()) => backoff = RETRY,
                Err(error) => tracing::warn!(error = error_chain(&error), "logs wait on this replica's disk"),
            }
            backoff.wait().await;
        }
    }

    /// Makes one try to move each spooled log to the archive.
    ///
    /// # Errors
    /// If the archive or the disk fails. What is not moved stays.
    pub async fn upload_spooled(&self) -> Result<(), ArchiveError> {
        let Some(spool) = &self.spool else { return Ok(()) };
        let mut outcome = Ok(());
        for log in spool.list(None).try_collect::<Vec<_>>().await.map_err(store_failed)? {
            let moved = async {
                let mut upload = Upload::new(self.store.clone(), log.location.clone());
                let mut parts = spool.get(&log.location).await.map_err(store_failed)?.into_stream();
                while let Some(part) = parts.try_next().await.map_err(store_failed)? {
                    upload.put(part).await?;
                }
                upload.finish().await?;
                delete(&**spool, &log.location).await
            };
            outcome = outcome.and(moved.await);
        }
        outcome
    }
}
