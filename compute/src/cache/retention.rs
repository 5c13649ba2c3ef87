//! Which snapshot a pod gets, and which have had their time. Pure.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use jiff::Timestamp;

use super::tagging::time;
use crate::ec2::{Snapshot, SnapshotState};
use crate::tags;

/// The one before the newest stays, as a pod may just have chosen it.
pub(super) const MAX_PER_KEY: usize = 2;
/// Keys cost a pod nothing, and each snapshot costs the account.
pub(super) const MAX_PER_NAMESPACE: usize = 100;

/// Snapshots need not be taken in the order in which their pods succeeded.
fn recency(snapshot: &Snapshot) -> impl Ord + use<> {
    (time(&snapshot.tags, tags::CACHE_SAVED), snapshot.started_at, snapshot.id.clone())
}

pub(super) fn expiry(snapshot: &Snapshot) -> Timestamp {
    time(&snapshot.tags, tags::CACHE_EXPIRES).unwrap_or(snapshot.started_at)
}

/// The newest usable snapshot of the first key that has one, with that key's index.
pub(super) fn choose<'a>(
    listed: &'a [Snapshot],
    key_digests: &[String],
    size_gib: u32,
    now: Timestamp,
) -> Option<(usize, &'a Snapshot)> {
    let usable =
        listed.iter().filter(|it| it.state == SnapshotState::Completed && it.size_gib <= size_gib && now < expiry(it));
    key_digests.iter().enumerate().find_map(|(index, key)| {
        let of_key = usable.clone().filter(|it| it.tags.get(tags::CACHE_KEY) == Some(key));
        Some((index, of_key.max_by_key(|it| recency(it))?))
    })
}

pub(super) fn surplus(listed: &[Snapshot], now: Timestamp) -> Vec<&Snapshot> {
    let mut newest_first: Vec<_> = listed.iter().collect();
    newest_first.sort_by_cached_key(|it| Reverse(recency(it)));
    let (mut by_key, mut by_namespace) = (BTreeMap::<_, usize>::new(), BTreeMap::<_, usize>::new());
    newest_first.retain(|snapshot| {
        let of_key = by_key.entry(snapshot.tags.get(tags::CACHE_KEY)).or_default();
        let of_namespace = by_namespace.entry(snapshot.tags.get(tags::POD_NAMESPACE)).or_default();
        let is_useless = snapshot.state == SnapshotState::Error || now >= expiry(snapshot);
        let goes = is_useless || *of_key >= MAX_PER_KEY || *of_namespace >= MAX_PER_NAMESPACE;
        // One that is still being written may yet fail, so it displaces none.
        if !goes && snapshot.state == SnapshotState::Completed {
            (*of_key, *of_namespace) = (*of_key + 1, *of_namespace + 1);
        }
        goes
    });
    newest_first
}
