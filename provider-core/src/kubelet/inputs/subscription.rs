//! A pod's subscription to one input.

use std::sync::Arc;

use futures::FutureExt;
use futures::future::BoxFuture;
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

use super::sources::FetchState;

/// One input as it changes. The task that fetches it ends with the last clone.
#[derive(Clone)]
pub(super) struct Subscription<T> {
    pub(super) value: watch::Receiver<FetchState<T>>,
    pub(super) _task: Option<Arc<AbortOnDropHandle<()>>>,
}

impl<T: Clone + Send + Sync> Subscription<T> {
    pub(super) fn read(&mut self) -> FetchState<T> {
        self.value.borrow_and_update().clone()
    }

    pub(super) fn has_changed(&self) -> bool {
        self.value.has_changed().unwrap_or(false)
    }

    pub(super) fn changed(&mut self) -> BoxFuture<'_, ()> {
        async {
            if self.value.changed().await.is_err() {
                std::future::pending::<()>().await;
            }
        }
        .boxed()
    }
}
