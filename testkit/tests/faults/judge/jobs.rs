//! Caches, and pods that start together.

use std::collections::BTreeSet;

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use provider_core::pod::recorded_placement;
use testkit::ec2::Snapshot;

use super::{is_wanted, reason, uid};
use crate::journal::Invariant;
use crate::workload::GROUP_ANNOTATION;
use crate::world::World;

pub fn snapshot_taken(world: &World, volume: &str) {
    let users = world.machines.find(|machine| machine.cache == Some(Some(volume.to_owned())));
    let is_whole =
        |id: &String| world.machines.read(id, |it| it.exit_code() == Some(0) && !it.mounted.contains(volume));
    if users.len() != 1 || is_whole(&users[0]) != Some(true) {
        world.journal.violate(Invariant::OnlyWholeCachesAreSaved, format_args!("{volume} of {users:?} is saved"));
    }
}

/// Its owner and its size.
pub fn group_of(pod: &Pod) -> Option<(&str, usize)> {
    Some((&pod.owner_references().first()?.uid, pod.annotations().get(GROUP_ANNOTATION)?.parse().unwrap()))
}

pub fn member_created(world: &World, pod: &Pod) {
    if let Some((owner, _)) = group_of(pod) {
        *world.history.lock().members.entry(owner.into()).or_default() += 1;
    }
}

pub fn member_placed(world: &World, pod: &Pod) {
    let Some((owner, size)) = group_of(pod) else { return };
    world.journal.count("a member that started");
    if world.history.lock().members[owner] < size {
        world.journal.violate(Invariant::GroupsStartWhole, format_args!("{} starts without the others", uid(pod)));
    }
}

/// Whether a member is right to wait for ever: its group is short of pods, or pods that run for ever have its room.
pub fn must_wait(pods: &[Pod], pod: &Pod, room: u64) -> bool {
    let members = || pods.iter().filter(|other| is_wanted(other) && group_of(other) == group_of(pod));
    let (size, running) = (group_of(pod).unwrap().1, members().filter(|it| recorded_placement(it).is_some()).count());
    match reason(pod) {
        "WaitingForGroup" if members().count() < size => true,
        "WaitingForGroup" | "InstanceCapReached" | "GroupTimedOut" => room < size.saturating_sub(running).max(1) as u64,
        _ => false,
    }
}

/// Without a lease, two controllers may each choose a zone.
pub fn scattered_groups<'a>(world: &World, account: &Snapshot, pods: &'a [Pod]) -> BTreeSet<&'a str> {
    let zone = |pod: &Pod| Some(&account.instances.get(recorded_placement(pod).filter(|_| is_wanted(pod))?)?.zone);
    let is_apart = |pod: &&Pod| {
        pods.iter()
            .any(|other| group_of(other) == group_of(pod) && zone(other).zip(zone(pod)).is_some_and(|(a, b)| a != b))
    };
    let was_alone = world.history.lock().overlaps.is_empty();
    pods.iter().filter(|_| was_alone).filter(is_apart).filter_map(|pod| Some(group_of(pod)?.0)).collect()
}
