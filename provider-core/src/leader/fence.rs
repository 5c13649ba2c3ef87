//! Proof of leadership that runs out by itself.

use std::sync::Arc;

use http::{Method, Request};
use kube::Client;
use kube::client::Body;
use parking_lot::Mutex;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use crate::BoxError;

/// The error of a write that a [`Fence`] stopped.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("this replica is no longer the leader")]
#[non_exhaustive]
pub struct NotLeader;

/// Says whether a term still lasts. Clones are cheap and agree.
///
/// It compares the clock with the term's deadline, so it is right at once in a process that wakes from a pause. Once
/// it has lapsed it never holds again. It cannot recall a request that has already left.
#[derive(Clone, Debug)]
pub struct Fence {
    deadline: Arc<Mutex<Instant>>,
    revoked: CancellationToken,
}

impl Fence {
    pub(super) fn until(deadline: Instant) -> Self {
        Self { deadline: Arc::new(Mutex::new(deadline)), revoked: CancellationToken::new() }
    }

    /// Whether the term still lasts.
    pub fn is_held(&self) -> bool {
        !self.revoked.is_cancelled() && *self.deadline.lock() > Instant::now()
    }

    /// Resolves when the term is over.
    pub async fn lapsed(&self) {
        while self.is_held() {
            let deadline = *self.deadline.lock();
            let _ = tokio::time::timeout_at(deadline, self.revoked.cancelled()).await;
        }
    }

    /// Runs `work` while the term lasts. The fence is checked each time before `work` goes on, so it takes no further
    /// step, such as a retry, after the term.
    ///
    /// # Errors
    /// If the term ends first. `work` is then dropped.
    pub async fn run<T>(&self, work: impl Future<Output = T>) -> Result<T, NotLeader> {
        let (mut work, mut lapsed) = (std::pin::pin!(work), std::pin::pin!(self.lapsed()));
        std::future::poll_fn(|context| {
            // After a pause, the timer in `lapsed` may not have fired yet.
            if !self.is_held() || lapsed.as_mut().poll(context).is_ready() {
                return std::task::Poll::Ready(Err(NotLeader));
            }
            work.as_mut().poll(context).map(Ok)
        })
        .await
    }

    /// A client that passes everything on to `client`, except that after the term it fails writes with [`NotLeader`].
    pub fn guard(&self, client: Client) -> Client {
        let (fence, namespace) = (self.clone(), client.default_namespace().to_owned());
        let service = tower::service_fn(move |request: Request<Body>| {
            let (fence, client) = (fence.clone(), client.clone());
            async move {
                let is_read = request.method() == Method::GET;
                let reply = if is_read { client.send(request).await } else { fence.run(client.send(request)).await? };
                reply.map_err(BoxError::from)
            }
        });
        Client::new(service, namespace)
    }

    /// Moves the deadline, unless it has passed.
    pub(super) fn extend(&self, new: Instant) {
        let mut deadline = self.deadline.lock();
        if Instant::now() < *deadline {
            *deadline = new;
        }
    }

    pub(super) fn revoke(&self) {
        self.revoked.cancel();
    }
}
