//! Requests and watches that are bounded in number and time.

use std::fmt::Debug;
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::BoxStream;
use kube::api::DeleteParams;
use kube::runtime::watcher::{self, watcher};
use kube::{Api, Resource};
use serde::de::DeserializeOwned;
use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep_until, timeout};

use crate::cloud::Backoff;
use crate::error_chain;

const REQUEST_TIMEOUT: Duration = Duration::from_secs(15);
/// Freshly parsed pods take several times the memory of those that are kept, so pages are small.
const PAGE_SIZE: u32 = 200;
const PAGE_TIMEOUT: Duration = Duration::from_secs(60);
/// The pauses between failed requests.
pub(crate) const RETRY: Backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(8));

/// Selects the objects whose `field` is exactly `value`, whatever that holds.
pub fn field_selector(field: &str, value: &str) -> String {
    format!("{field}={}", value.replace('\\', r"\\").replace(',', r"\,").replace('=', r"\="))
}

/// The settings for a watch that notices a silently dead connection within 45 s, as a kubelet does.
pub fn watch_config() -> watcher::Config {
    // The watcher gives the server five seconds more than this to end the watch.
    watcher::Config::default().timeout(40)
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum RequestError {
    #[error("{}", .0.message)]
    Refused(Box<kube::core::Status>),
    #[error(transparent)]
    Failed(Box<kube::Error>),
    #[error("the API server did not answer in time")]
    TimedOut,
}

impl RequestError {
    /// The HTTP status of the answer, if there was one.
    pub(crate) fn code(&self) -> Option<u16> {
        match self {
            Self::Refused(status) => Some(status.code),
            _ => None,
        }
    }
}

pub(crate) async fn within<T>(
    limit: Duration,
    request: impl Future<Output = kube::Result<T>>,
) -> Result<T, RequestError> {
    timeout(limit, request).await.map_err(|_| RequestError::TimedOut)?.map_err(|error| match error {
        kube::Error::Api(status) => RequestError::Refused(status),
        other => RequestError::Failed(Box::new(other)),
    })
}

/// Deletes the object with this UID, and never a later one of its name. It is no error if it is gone.
///
/// Returns the object if the API server sends it back. A conflict is an error only if `params` names a version.
pub(crate) async fn delete_exactly<K: Clone + DeserializeOwned + Debug>(
    api: &Api<K>,
    name: &str,
    uid: Option<String>,
    mut params: DeleteParams,
) -> kube::Result<Option<K>> {
    let preconditions = params.preconditions.get_or_insert_default();
    let conflict_means_gone = uid.is_some() && preconditions.resource_version.is_none();
    preconditions.uid = uid;
    match api.delete(name, &params).await {
        Err(kube::Error::Api(status)) if status.code == 404 || status.code == 409 && conflict_means_gone => Ok(None),
        reply => Ok(reply?.left()),
    }
}

/// Lets a fixed number of requests through at a time, first come first served.
#[derive(Clone)]
pub(crate) struct Lane(Arc<Semaphore>);

impl Lane {
    pub(crate) fn new(width: usize) -> Self {
        Self(Arc::new(Semaphore::new(width)))
    }

    pub(crate) fn is_full(&self) -> bool {
        self.0.available_permits() == 0
    }

    /// The request is made only once it has its turn, so that thousands can wait in little memory.
    pub(crate) async fn send<T, F>(&self, request: impl FnOnce() -> F) -> Result<T, RequestError>
    where
        F: Future<Output = kube::Result<T>>,
    {
        self.admit(|| within(REQUEST_TIMEOUT, request())).await
    }

    /// Like [`send`](Self::send), for work that has a time limit of its own.
    pub(crate) async fn admit<F: Future>(&self, work: impl FnOnce() -> F) -> F::Output {
        let _turn = self.0.acquire().await;
        Box::pin(work()).await
    }
}

/// What a [`Watch`] saw, with each object reduced to what its reader keeps.
pub(crate) enum Change<T> {
    /// Every object that there is.
    Listed(Vec<T>),
    Applied(T),
    Deleted(T),
    /// The watch will try again by itself.
    Failed(String),
}

/// A list and then a watch, which shows no list before it is complete and recovers from every failure.
pub(crate) struct Watch<K, T> {
    api: Api<K>,
    config: watcher::Config,
    reduce: fn(K) -> T,
    events: Option<BoxStream<'static, watcher::Result<watcher::Event<K>>>>,
    listing: Option<Vec<T>>,
    backoff: Backoff,
    resume_at: Option<Instant>,
}

impl<K: Resource + Clone + DeserializeOwned + Debug + Send + 'static, T> Watch<K, T> {
    pub(crate) fn new(api: Api<K>, field_selector: Option<String>, reduce: fn(K) -> T) -> Self {
        Self::selecting(api, watcher::Config { field_selector, ..watch_config() }, reduce)
    }

    pub(crate) fn selecting(api: Api<K>, selection: watcher::Config, reduce: fn(K) -> T) -> Self {
        let config = selection.page_size(PAGE_SIZE);
        Self { api, config, reduce, events: None, listing: None, backoff: RETRY, resume_at: None }
    }

    /// There may be thousands of these, so they reconnect only every five minutes.
    pub(crate) fn named(api: Api<K>, name: &str, reduce: fn(K) -> T) -> Self {
        Self::selecting(api, watcher::Config::default().fields(&field_selector("metadata.name", name)), reduce)
    }

    /// Dropping the future loses nothing.
    pub(crate) async fn next(&mut self) -> Change<T> {
        if let Some(time) = self.resume_at.filter(|time| *time > Instant::now()) {
            sleep_until(time).await;
        }
        loop {
            let events = self.events.get_or_insert_with(|| watcher(self.api.clone(), self.config.clone()).boxed());
            let event = match self.listing {
                Some(_) => timeout(PAGE_TIMEOUT, events.next()).await.unwrap_or_default(),
                None => events.next().await,
            };
            let change = match event {
                Some(Ok(watcher::Event::Init)) => {
                    self.listing = Some(Vec::new());
                    continue;
                }
                Some(Ok(watcher::Event::InitApply(object))) => {
                    self.listing.get_or_insert_default().push((self.reduce)(object));
                    continue;
                }
                Some(Ok(watcher::Event::InitDone)) => return Change::Listed(self.listing.take().unwrap_or_default()),
                Some(Ok(watcher::Event::Apply(object))) => Change::Applied((self.reduce)(object)),
                Some(Ok(watcher::Event::Delete(object))) => Change::Deleted((self.reduce)(object)),
                Some(Err(error)) => {
                    // A version that the server has refused would be refused for ever.
                    let must_list = match &error {
                        watcher::Error::WatchStartFailed(kube::Error::Api(status)) => matches!(status.code, 410 | 504),
                        other => matches!(other, watcher::Error::WatchError(_)),
                    };
                    return self.fail(must_list, error_chain(&error));
                }
                None => return self.fail(true, RequestError::TimedOut.to_string()),
            };
            self.backoff = RETRY;
            return change;
        }
    }

    fn fail(&mut self, must_list: bool, message: String) -> Change<T> {
        if must_list {
            self.events = None;
        }
        // A watch that sees no change has no other way to show that it was well.
        if self.resume_at.is_some_and(|time| time.elapsed() > 2 * PAGE_TIMEOUT) {
            self.backoff = RETRY;
        }
        self.listing = None;
        self.resume_at = Some(Instant::now() + self.backoff.step());
        Change::Failed(message)
    }
}
