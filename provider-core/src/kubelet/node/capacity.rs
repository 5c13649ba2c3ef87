//! How large a group's Nodes are. Pure.

use std::collections::BTreeSet;

use super::demand::{Needs, Queue};
use super::group::Situation;
use super::member::Member;
use crate::VirtualNode;
use crate::kubelet::resources::{Amounts, IDLE_CPUS, amount, amounts, least};

/// The scheduler preempts a pod if one of higher priority fits nowhere. So once a zone has pods, one of its Nodes has room
/// for a large one at all times.
const BUSY_CPUS: u64 = 256;
const EXTRA_CPUS: u64 = 8;
/// The scheduler counts in 64 bits.
const MOST: u64 = (1 << 52) * 1000;

/// One for each member.
pub(super) fn allocatable(
    situation: &Situation,
    members: &[Member],
    queues: &[&Queue],
    may_shrink: bool,
) -> Vec<Amounts> {
    let selectable = || situation.topology.iter().flat_map(|topology| topology.selectable_labels.keys());
    let mut kinds = BTreeSet::new();
    let size = |member: &'_ Member, is_first: bool| {
        let cpus = match (is_first, member.usage.unfinished) {
            (true, 0) => IDLE_CPUS,
            (true, _) => BUSY_CPUS,
            (false, _) => EXTRA_CPUS,
        };
        let mut size = least(cpus);
        let waiting: Vec<_> = queues.iter().filter(|queue| member.suits(&queue.needs)).collect();
        for (name, size) in &mut size {
            let largest = waiting.iter().map(|queue| amount(&queue.needs.requests, name)).max().unwrap_or(0);
            let wanted = amount(&member.usage.requests, name).saturating_mul(2).saturating_add(largest).min(MOST);
            // In steps, so that it seldom changes.
            *size *= wanted.div_ceil(*size).next_power_of_two();
            if !may_shrink {
                *size = amount(&member.allocatable, name).max(*size);
            }
        }
        size
    };
    let mut sizes = Vec::with_capacity(members.len());
    for member in members {
        let kind = (&member.zone, Vec::from_iter(selectable().map(|key| member.labels.get(key))));
        sizes.push(size(member, member.is_open() && kinds.insert(kind)));
    }
    let shares = share_caps(situation, members, queues);
    sizes.into_iter().zip(shares).map(|(size, share)| size.into_iter().chain(share).collect()).collect()
}

/// What the configured capacity leaves.
fn unused(group: &VirtualNode, members: &[Member]) -> Amounts {
    let mut caps = amounts(&group.capacity);
    for (name, cap) in &mut caps {
        *cap = members.iter().fold(*cap, |left, member| left.saturating_sub(amount(&member.usage.requests, name)));
    }
    caps
}

fn fits(needs: &Needs, unused: &Amounts) -> bool {
    unused.iter().all(|(name, left)| amount(&needs.requests, name) <= *left)
}

pub(super) fn fits_under_cap(group: &VirtualNode, members: &[Member], needs: &Needs) -> bool {
    fits(needs, &unused(group, members))
}

/// The scheduler knows no limit for several Nodes together, so each gets a share: what it uses, what waiting pods could
/// use there, and a part of the rest.
fn share_caps(situation: &Situation, members: &[Member], queues: &[&Queue]) -> Vec<Amounts> {
    let (caps, mut left) = (amounts(&situation.group.capacity), unused(situation.group, members));
    let capped = |all: &Amounts| caps.keys().map(|name| (name.clone(), amount(all, name))).collect::<Amounts>();
    let is_whole = |(name, cap): (&String, &u64)| {
        let total = members.iter().fold(0, |sum: u64, member| sum.saturating_add(amount(&member.allocatable, name)));
        total == *cap && members.iter().all(|it| amount(&it.usage.requests, name) <= amount(&it.allocatable, name))
    };
    // A share that moves while the scheduler fills it could be used twice, so none moves without need.
    let has_new_zone = members.iter().any(|it| !it.is_extra && it.is_open() && it.allocatable.is_empty());
    let is_needed = has_new_zone || queues.iter().any(|queue| fits(&queue.needs, &left)) || !caps.iter().all(is_whole);
    if caps.is_empty() || !is_needed || situation.demand.is_none() {
        return members.iter().map(|member| capped(&member.allocatable)).collect();
    }
    let mut shares: Vec<_> = members.iter().map(|member| capped(&member.usage.requests)).collect();
    let mut give = |to: usize, name: &str, given: u64| {
        shares[to].entry(name.to_owned()).and_modify(|share| *share = share.saturating_add(given));
    };
    for Queue { needs, pods } in queues {
        let suitable: Vec<_> = (0..members.len()).filter(|index| members[*index].suits(needs)).collect();
        let empty: Vec<_> = suitable.iter().copied().filter(|index| members[*index].usage.unfinished == 0).collect();
        // Only the scheduler knows where a pod can go, so the Nodes take turns. An empty one is the most likely.
        let candidates = if empty.is_empty() || situation.turn % 2 == 1 { suitable } else { empty };
        for &to in candidates.iter().cycle().skip(situation.turn / 2 % candidates.len().max(1)).take(pods.len()) {
            if !fits(needs, &left) {
                break;
            }
            for (name, left) in &mut left {
                give(to, name, amount(&needs.requests, name));
                *left -= amount(&needs.requests, name);
            }
        }
    }
    let lasting: Vec<_> = (0..members.len()).filter(|it| !members[*it].is_extra && members[*it].is_open()).collect();
    for (name, mut left) in left {
        for (done, &to) in lasting.iter().enumerate() {
            let part = (left / (lasting.len() - done) as u64).next_multiple_of(1000).min(left);
            give(to, &name, part);
            left -= part;
        }
    }
    shares
}
