//! Fetches one blob, and a large one in ranges over several connections.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use reqwest::header::RANGE;
use reqwest::{Method, StatusCode};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};
use url::Url;

use super::digest::{hasher, is_result_of};
use super::error::PullError;
use super::manifest::Descriptor;
use super::registry::Repository;
use super::transport::{self, Retries};

/// Up to this size, more requests would cost more than they gain.
const WHOLE_BYTES: u64 = 16 << 20;
/// The first range shows whether the server knows ranges at all.
const FIRST_RANGE_BYTES: u64 = 2 << 20;
const RANGE_BYTES: u64 = 8 << 20;
const CONNECTIONS: usize = 5;
/// A range in TLS records of 16 KiB.
const CHUNKS_OF_RANGE: usize = 512;
const CHUNKS_OF_FIRST_RANGE: usize = 16;

/// Bounds the ranges that are held in memory, over all pulls.
pub(super) struct Ranges(Arc<Semaphore>);

impl Default for Ranges {
    fn default() -> Self {
        Self(Semaphore::new(6).into())
    }
}

/// How a download ended, if not by an error of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Download {
    Verified,
    Abandoned,
}

/// One range's chunks, as they arrive.
type Part = (mpsc::Receiver<Bytes>, Option<OwnedSemaphorePermit>);

impl Repository<'_> {
    /// Streams a blob into `chunks`, and checks it at the end.
    /// If the receiver gives up, the download does too, and the receiver's error is the one to report.
    pub(super) async fn download(
        &self,
        url: &Url,
        blob: &Descriptor,
        chunks: mpsc::Sender<Bytes>,
    ) -> Result<Download, PullError> {
        let (announce, mut parts) = mpsc::unbounded_channel::<Part>();
        let fetch = async {
            self.fetch_parts(url, blob, announce).await?;
            std::future::pending().await
        };
        let pass_on = async {
            let mut hasher = hasher(&blob.digest);
            while let Some((mut part, _permit)) = parts.recv().await {
                while let Some(chunk) = part.recv().await {
                    hasher.update(&chunk);
                    if chunks.send(chunk).await.is_err() {
                        return Ok(Download::Abandoned);
                    }
                }
            }
            let is_whole = is_result_of(&blob.digest, hasher);
            is_whole.then_some(Download::Verified).ok_or_else(|| PullError::Mismatch(blob.digest.clone()))
        };
        tokio::select! {
            biased;
            failure = fetch => failure,
            outcome = pass_on => outcome,
        }
    }

    async fn fetch_parts(
        &self,
        url: &Url,
        blob: &Descriptor,
        announce: mpsc::UnboundedSender<Part>,
    ) -> Result<(), PullError> {
        let open = |capacity, permit| {
            let (sender, receiver) = mpsc::channel(capacity);
            announce.send((receiver, permit)).ok();
            sender
        };
        let first = if blob.size > WHOLE_BYTES { FIRST_RANGE_BYTES } else { blob.size };
        let reached = self.fetch_range(url, blob, 0..first, open(CHUNKS_OF_FIRST_RANGE, None)).await?;
        // The permits are taken in order, so the range that is needed next never waits for a later one.
        stream::iter((reached..blob.size).step_by(RANGE_BYTES as usize))
            .then(|start| async move { (start, self.transport().ranges.0.clone().acquire_owned().await.ok()) })
            .map(|(start, permit)| {
                let range = start..blob.size.min(start.saturating_add(RANGE_BYTES));
                self.fetch_range(url, blob, range, open(CHUNKS_OF_RANGE, permit))
            })
            .buffer_unordered(CONNECTIONS)
            .boxed()
            .try_for_each(|_| std::future::ready(Ok(())))
            .await
    }

    /// Resumes where a connection broke. Returns where it has ended: a first range becomes the whole blob if the
    /// server sends that.
    async fn fetch_range(
        &self,
        url: &Url,
        blob: &Descriptor,
        Range { start, mut end }: Range<u64>,
        chunks: mpsc::Sender<Bytes>,
    ) -> Result<u64, PullError> {
        let (mut next, mut retries) = (start, Retries::default());
        while next < end {
            let before = next;
            let attempt = async {
                let range = (end - next < blob.size).then(|| (RANGE, format!("bytes={next}-{}", end - 1)));
                let mut response = self.request(Method::GET, url, range).await?;
                let is_range = response.status() == StatusCode::PARTIAL_CONTENT;
                let mut position = if is_range { next } else { 0 };
                if !is_range && start == 0 {
                    end = blob.size;
                }
                while let Some(chunk) = response.chunk().await.map_err(|it| transport::broken(response.url(), it))? {
                    let chunk_start = position;
                    position += chunk.len() as u64;
                    if position > blob.size {
                        return Err(PullError::Mismatch(blob.digest.clone()));
                    }
                    let within = |offset: u64| (offset.clamp(chunk_start, position) - chunk_start) as usize;
                    let fresh = chunk.slice(within(next)..within(end));
                    next += fresh.len() as u64;
                    if chunks.send(fresh).await.is_err() || position > end {
                        break;
                    }
                }
                Ok(())
            };
            match attempt.await {
                Ok(()) => break,
                Err(error) => {
                    // A large layer may outlast many connections, as long as each gets somewhere.
                    if next - before > 1 << 20 {
                        retries = Retries::default();
                    }
                    retries.after(error).await?;
                }
            }
        }
        Ok(end)
    }
}
