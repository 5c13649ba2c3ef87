//! What a Lease says, and what follows from it. Nothing here does I/O or trusts another machine's clock.

use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::{Lease, LeaseSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use tokio::time::Instant;

pub(super) fn holder(lease: &Lease) -> Option<&str> {
    lease.spec.as_ref()?.holder_identity.as_deref().filter(|holder| !holder.is_empty())
}

/// Whether two versions belong to one term. The holder alone does not tell, as a restart may reuse an identity.
pub(super) fn same_term(a: &Lease, b: &Lease) -> bool {
    let term = |lease: &Lease| lease.spec.clone().map(|s| (s.holder_identity, s.acquire_time, s.lease_transitions));
    term(a) == term(b)
}

/// `lease` as it is to be written to begin a term.
pub(super) fn taken(mut lease: Lease, identity: &str, duration: Duration, now: Timestamp) -> Lease {
    let transitions = lease.spec.and_then(|spec| spec.lease_transitions);
    lease.spec = Some(LeaseSpec {
        holder_identity: Some(identity.to_owned()),
        lease_duration_seconds: Some(duration.as_secs_f64().ceil() as i32),
        acquire_time: Some(MicroTime(now)),
        renew_time: Some(MicroTime(now)),
        lease_transitions: Some(transitions.map_or(0, |count| count.saturating_add(1))),
        ..Default::default()
    });
    lease
}

/// What a replica has seen of the Lease.
#[derive(Default)]
pub(super) struct Observation {
    /// None if it does not exist.
    pub lease: Option<Lease>,
    /// Who holds it, and when that ends unless it is renewed.
    claim: Option<(String, Instant)>,
}

impl Observation {
    /// Takes in a version that was seen at `now`. `default_duration` is for one that states none.
    pub fn observe(&mut self, lease: Option<Lease>, now: Instant, default_duration: Duration) {
        // A holder does not know at once that its Lease was deleted, so its claim runs on.
        if let Some(new) = &lease
            && self.lease.as_ref().is_none_or(|old| old.spec != new.spec)
        {
            let seconds = new.spec.as_ref().and_then(|spec| u64::try_from(spec.lease_duration_seconds?).ok());
            let end = now + seconds.map_or(default_duration, Duration::from_secs);
            self.claim = holder(new).map(|holder| (holder.to_owned(), end));
        }
        self.lease = lease;
    }

    /// Until when `identity` must leave the Lease alone, if at all.
    pub fn held_by_other_until(&self, identity: &str) -> Option<Instant> {
        self.claim.as_ref().filter(|(holder, _)| holder != identity).map(|(_, end)| *end)
    }

    /// When the present claim ends, whoever's it is.
    pub fn claim_end(&self) -> Option<Instant> {
        self.claim.as_ref().map(|(_, end)| *end)
    }
}
