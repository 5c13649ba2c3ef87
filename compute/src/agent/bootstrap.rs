//! Whom to certify, and when.

use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

use jiff::Timestamp;
use provider_core::InstanceId;
use vm_agent_proto::PROTOCOL_REVISION;
use vm_agent_proto::v1::Description;

const MAX_REMEMBERED: usize = 20_000;

/// What to do with whoever answered at an instance's address.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum BootstrapAction {
    Current,
    Certify,
    /// It might ignore something that a new pod depends on.
    OtherRevision,
    Refuse(&'static str),
}

/// What is known of the peer apart from its own word.
pub(super) struct PeerCertificate {
    /// How long its certificate for the instance has left; none if it showed no such certificate.
    pub remaining: Option<Duration>,
    /// Whether the instance has shown or been given one before.
    pub bootstrapped_before: bool,
}

pub(super) fn decide(
    id: &InstanceId,
    description: &Description,
    peer: &PeerCertificate,
    lifetime: Duration,
) -> BootstrapAction {
    match peer.remaining {
        _ if description.instance_id != id.as_str() => {
            BootstrapAction::Refuse("another instance answers at its address")
        }
        _ if description.pod_uid.is_empty() && description.protocol_revision != PROTOCOL_REVISION => {
            BootstrapAction::OtherRevision
        }
        Some(remaining) if remaining > lifetime / 2 => BootstrapAction::Current,
        Some(_) => BootstrapAction::Certify,
        // The address may have gone to an instance whose pod has taken over its agent.
        None if peer.bootstrapped_before || !description.pod_uid.is_empty() => {
            BootstrapAction::Refuse("the agent at its address lacks the certificate that it was given")
        }
        None => BootstrapAction::Certify,
    }
}

/// When a certificate that runs out at `end` is renewed.
pub(super) fn renewal_time(end: Timestamp, lifetime: Duration) -> Timestamp {
    end.checked_sub(lifetime / 2).unwrap_or(Timestamp::MIN)
}

/// The instances that were most lately bootstrapped.
#[derive(Default)]
pub(super) struct Bootstrapped {
    ids: BTreeSet<InstanceId>,
    oldest_first: VecDeque<InstanceId>,
}

impl Bootstrapped {
    pub fn contains(&self, id: &InstanceId) -> bool {
        self.ids.contains(id)
    }

    pub fn insert(&mut self, id: &InstanceId) {
        if self.ids.insert(id.clone()) {
            self.oldest_first.push_back(id.clone());
        }
        if self.ids.len() > MAX_REMEMBERED
            && let Some(oldest) = self.oldest_first.pop_front()
        {
            self.ids.remove(&oldest);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn verdict(says: &str, pod: &str, days_left: Option<u64>, bootstrapped_before: bool) -> BootstrapAction {
        let days = |count: u64| Duration::from_secs(count * 86_400);
        let description = Description { instance_id: says.into(), pod_uid: pod.into(), ..Description::default() };
        let description = Description { protocol_revision: PROTOCOL_REVISION, ..description };
        let peer = PeerCertificate { remaining: days_left.map(days), bootstrapped_before };
        decide(&"i-1".parse().unwrap(), &description, &peer, days(30))
    }

    #[test]
    fn a_new_agent_is_certified_and_renewed_at_half_time() {
        assert_eq!(verdict("i-1", "", None, false), BootstrapAction::Certify);
        assert_eq!(verdict("i-1", "pod", Some(16), true), BootstrapAction::Current);
        assert_eq!(verdict("i-1", "pod", Some(15), true), BootstrapAction::Certify);
        assert_eq!(verdict("i-1", "", Some(0), false), BootstrapAction::Certify);
    }

    #[test]
    fn a_recycled_address_gets_no_certificate() {
        assert!(matches!(verdict("i-2", "", None, false), BootstrapAction::Refuse(_)));
        assert!(matches!(verdict("i-1", "", None, true), BootstrapAction::Refuse(_)));
        assert!(matches!(verdict("i-1", "pod", None, false), BootstrapAction::Refuse(_)));
    }

    #[test]
    fn an_agent_of_another_revision_keeps_its_pod_and_gets_no_new_one() {
        let verdict = |pod: &str| {
            let description = Description { instance_id: "i-1".into(), pod_uid: pod.into(), ..Description::default() };
            let peer = PeerCertificate { remaining: Some(Duration::MAX), bootstrapped_before: true };
            decide(&"i-1".parse().unwrap(), &description, &peer, Duration::ZERO)
        };
        assert_eq!((verdict("pod"), verdict("")), (BootstrapAction::Current, BootstrapAction::OtherRevision));
    }
}
