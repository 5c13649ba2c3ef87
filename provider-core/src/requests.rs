//! Requests that are bounded in number and time.

use std::fmt::Debug;
use std::sync::Arc;
use std::time::Duration;

use kube::Api;
use kube::api::DeleteParams;
use serde::de::DeserializeOwned;
use tokio::sync::Semaphore;
use tokio::time::timeout;

use crate::cloud::Backoff;

const REQUEST_TIMEOUT: Duration = Duration::from_secs(15);
/// The pauses between failed requests.
pub(crate) const RETRY: Backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(8));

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
pub(crate) struct ConcurrencyLimit(Arc<Semaphore>);

impl ConcurrencyLimit {
    pub(crate) fn new(permits: usize) -> Self {
        Self(Arc::new(Semaphore::new(permits)))
    }

    pub(crate) fn is_full(&self) -> bool {
        self.0.available_permits() == 0
    }

    /// The request is made only once it has a permit, so that thousands can wait in little memory.
    pub(crate) async fn send<T, F>(&self, request: impl FnOnce() -> F) -> Result<T, RequestError>
    where
        F: Future<Output = kube::Result<T>>,
    {
        self.admit(|| within(REQUEST_TIMEOUT, request())).await
    }

    /// Like [`send`](Self::send), for work that has a time limit of its own.
    pub(crate) async fn admit<F: Future>(&self, work: impl FnOnce() -> F) -> F::Output {
        let _permit = self.0.acquire().await;
        Box::pin(work()).await
    }
}
