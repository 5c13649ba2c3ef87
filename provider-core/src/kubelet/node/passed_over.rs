//! Pods that the scheduler does not put on the empty Nodes that were kept for them. Pure.
//!
//! Such a pod waits for something else, such as a claim. Other pods would take those Nodes, and it would get ever more.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use tokio::time::Instant;

/// The scheduler tries again within ten seconds.
const PATIENCE: Duration = Duration::from_secs(20);
const FIRST_PAUSE: Duration = Duration::from_mins(1);
const LONGEST_PAUSE: Duration = Duration::from_mins(8);

/// By the pod's UID.
#[derive(Default)]
pub(super) struct PassedOver(BTreeMap<String, Offer>);

struct Offer {
    nodes: BTreeSet<String>,
    since: Instant,
    pause: Duration,
    paused_until: Instant,
}

impl PassedOver {
    /// Takes each unschedulable pod, with the empty Nodes that are kept for it.
    pub fn observe<'a>(&mut self, pods: impl Iterator<Item = (&'a str, &'a BTreeSet<String>)>, now: Instant) {
        let mut earlier = std::mem::take(&mut self.0);
        for (uid, nodes) in pods {
            let fresh = || Offer { nodes: nodes.clone(), since: now, pause: FIRST_PAUSE, paused_until: now };
            let mut offer = earlier.remove(uid).unwrap_or_else(fresh);
            if offer.nodes != *nodes || nodes.is_empty() || now < offer.paused_until {
                (offer.nodes, offer.since) = (nodes.clone(), now);
            } else if now >= offer.since + PATIENCE {
                (offer.paused_until, offer.pause) = (now + offer.pause, (offer.pause * 2).min(LONGEST_PAUSE));
            }
            self.0.insert(uid.to_owned(), offer);
        }
    }

    /// Those for which no Node is made or kept at present.
    pub fn paused(&self, now: Instant) -> BTreeSet<String> {
        self.0.iter().filter(|(_, offer)| now < offer.paused_until).map(|(uid, _)| uid.clone()).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pod_pauses_for_longer_each_time_that_the_same_nodes_stay_empty() {
        let (mut pods, start, same) = (PassedOver::default(), Instant::now(), BTreeSet::from(["a".to_owned()]));
        let paused = Vec::from_iter((0..25).map(|step| {
            let (now, taken) = (start + Duration::from_secs(step * 10), BTreeSet::from([step.to_string()]));
            pods.observe([("stuck", &same), ("in line", &taken), ("capped", &BTreeSet::new())].into_iter(), now);
            Vec::from_iter(pods.paused(now)).concat().replace("stuck", "x").pop().unwrap_or('.')
        }));
        assert_eq!(String::from_iter(paused), "..xxxxxx.xxxxxxxxxxxx.xxx");
    }
}
