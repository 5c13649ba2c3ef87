//! One term of leadership.

use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tokio_util::task::AbortOnDropHandle;

use super::client::{LeaseClient, RETRY};
use super::fence::Fence;
use super::record::same_term;
use crate::{BoxError, error_chain};

/// A term of leadership, which renews its Lease in the background.
///
/// Dropping it ends the term but leaves the Lease to run out, as a crash would.
#[must_use]
pub struct Term {
    client: LeaseClient,
    lease: Lease,
    fence: Fence,
    renewing: AbortOnDropHandle<()>,
}

impl Term {
    /// The deadline counts from when a write was `sent`, which is before any standby can have seen it.
    pub(super) fn begin(client: LeaseClient, lease: Lease, sent: Instant) -> Self {
        let fence = Fence::until(sent + client.settings.renew_deadline.0);
        let renewing = tokio::spawn(keep_renewing(client.clone(), lease.clone(), fence.clone(), sent));
        Self { client, lease, fence, renewing: AbortOnDropHandle::new(renewing) }
    }

    /// This term's fence.
    pub fn fence(&self) -> Fence {
        self.fence.clone()
    }

    /// Resolves when the Lease could not be renewed in time, or another replica has taken it.
    pub async fn lost(&self) {
        self.fence.lapsed().await;
    }

    /// Ends the term and frees the Lease, so that a standby takes over at once. Stop the work first.
    ///
    /// If the API server does not answer within a third of `renewDeadline`, the Lease is left to run out.
    pub async fn release(self) {
        self.fence.revoke();
        self.renewing.abort();
        let vacate = |lease: &mut Lease| lease.spec.get_or_insert_default().holder_identity = None;
        let releasing = async {
            while let Err(error) = update(&self.client, self.lease.clone(), vacate).await {
                tracing::warn!(error = error_chain(&error), "could not release the lease");
                sleep(RETRY).await;
            }
        };
        let _ = timeout(self.client.request_limit(), releasing).await;
    }
}

impl Drop for Term {
    fn drop(&mut self) {
        self.fence.revoke();
    }
}

async fn keep_renewing(client: LeaseClient, mut lease: Lease, fence: Fence, sent: Instant) {
    let settings = &client.settings;
    let renew = |lease: &mut Lease| lease.spec.get_or_insert_default().renew_time = Some(MicroTime(client.clock.now()));
    let renewing = async {
        let mut next = sent + settings.renew_period.0;
        loop {
            sleep_until(next).await;
            let sent = Instant::now();
            let attempt = async { Ok(timeout(client.request_limit(), update(&client, lease.clone(), renew)).await??) };
            let outcome: Result<_, BoxError> = attempt.await;
            match outcome {
                Ok(Some(renewed)) => {
                    fence.extend(sent + settings.renew_deadline.0);
                    (lease, next) = (renewed, sent + settings.renew_period.0);
                }
                Ok(None) => return "another replica took it",
                Err(error) => {
                    tracing::warn!(error = error_chain(&*error), "could not renew the lease");
                    next = sent + RETRY;
                }
            }
        }
    };
    let why = fence.run(renewing).await.unwrap_or("it was not renewed in time");
    tracing::warn!(lease = settings.lease(), "lost the lease: {why}");
    fence.revoke();
}

/// Writes a change to the Lease, if that is still in the term of `own`.
async fn update(client: &LeaseClient, mut own: Lease, change: impl Fn(&mut Lease)) -> kube::Result<Option<Lease>> {
    let mut wanted = own.clone();
    change(&mut wanted);
    match client.write(wanted).await {
        // An earlier write whose reply was lost, someone's edit or deletion, or another leader.
        Err(kube::Error::Api(status)) if matches!(status.code, 404 | 409) => {}
        outcome => return outcome.map(Some),
    }
    match client.leases.get_opt(client.settings.lease()).await? {
        Some(current) if same_term(&current, &own) => own = current,
        Some(_) => return Ok(None),
        None => own.metadata = Default::default(),
    }
    change(&mut own);
    client.write(own).await.map(Some)
}
