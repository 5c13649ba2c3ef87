//! The invariants that must hold at every moment. They are judged on the world's own state, not on a controller's.

mod at_rest;
mod branches;
mod jobs;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::time::Duration;

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use provider_core::node_group;
use provider_core::pod::{is_terminal, node_name, recorded_placement};
use tokio::time::Instant;
use vm_agent_proto::v1::{PodSpec, RestartPolicy};

pub use self::at_rest::unrest;
pub use self::branches::branch_removed;
pub use self::jobs::snapshot_taken;
use crate::agents::Machine;
use crate::controller::{GIVE_UP_AFTER, NODE};
use crate::journal::Invariant;
use crate::scheduler::ZONE_LABEL;
use crate::wire::Wire;
use crate::world::World;

/// The reason in the status of a pod that something other than its kubelet has failed.
pub const FAILED_BY_USER: &str = "FailedFromOutside";

/// For so long after an overlap, a controller may still act on what it decided then.
const AFTERMATH: Duration = Duration::from_secs(60);

/// What has happened to pods, by UID, and to instances.
#[derive(Default)]
pub struct History {
    started: BTreeSet<String>,
    succeeded: BTreeSet<String>,
    /// The pod that each instance has run, or been recorded for.
    tenants: BTreeMap<String, String>,
    /// Instances that were lost to two controllers acting at once.
    contested: BTreeSet<String>,
    /// When each instance was recorded in a pod's status.
    recorded_at: BTreeMap<String, Instant>,
    /// How many pods each group has ever had.
    members: BTreeMap<String, usize>,
    /// When two controllers ran at once.
    pub overlaps: Vec<Range<Instant>>,
}

pub fn container_started(world: &World, instance: &str, spec: &PodSpec) {
    let (journal, uid, mut history) = (&world.journal, &spec.uid, world.history.lock());
    journal.note("machine", format_args!("{instance} starts the container of {uid}"));
    journal.count("a container's start");
    let is_repeat = !history.started.insert(uid.clone());
    let is_spent = match spec.restart_policy() {
        RestartPolicy::Never => is_repeat,
        RestartPolicy::OnFailure => history.succeeded.contains(uid),
        RestartPolicy::Always => false,
    };
    if is_spent {
        journal.violate(Invariant::RunOnce, format_args!("{uid} ran again, on {instance}"));
    }
    for other in world.machines.find_besides(instance, |other| other.pod_uid.as_ref() == Some(uid) && other.is_live()) {
        journal.violate(Invariant::OneInstancePerPod, format_args!("{uid} runs on both {other} and {instance}"));
    }
    drop(history);
    check_tenancy(world, instance, uid);
}

fn check_tenancy(world: &World, instance: &str, uid: &str) {
    let earlier = world.history.lock().tenants.insert(instance.into(), uid.into());
    if let Some(earlier) = earlier.filter(|earlier| earlier != uid) {
        world.journal.violate(Invariant::OnePodPerInstance, format_args!("{instance} had {earlier} and then {uid}"));
    }
}

pub fn container_ended(world: &World, instance: &str, uid: &str, exit_code: i32) {
    world.journal.note("machine", format_args!("{instance}: the container of {uid} ends with {exit_code}"));
    if exit_code == 0 {
        world.history.lock().succeeded.insert(uid.into());
    }
}

/// A controller asks EC2 to stop or terminate an instance.
pub fn ending(wire: &Wire, instance: &str) {
    let world = &wire.world;
    if is_contested(wire, instance) {
        world.history.lock().contested.insert(instance.into());
    }
    if world.machines.read(instance, |machine| machine.is_live() && machine.downtime > GIVE_UP_AFTER) == Some(true) {
        world.journal.count("the end of a silent instance");
    }
    world.machines.read(instance, |machine| check_loss(world, machine, "was ended"));
}

/// Without a lease, nothing keeps one controller from ending as surplus what the other has just handed to a pod.
fn is_contested(wire: &Wire, instance: &str) -> bool {
    let claimed = wire.world.machines.read(instance, |machine| machine.claimed).flatten();
    let history = wire.world.history.lock();
    let was_open_in = |overlap: &Range<Instant>| {
        Instant::now() < overlap.end + AFTERMATH
            && history.recorded_at.get(instance).is_none_or(|at| *at >= overlap.start)
    };
    // A dead controller's last calls can also cross those of the next.
    claimed.is_none_or(|(claimant, at)| claimant != wire.number && at >= wire.opened_at)
        || history.overlaps.iter().any(was_open_in)
}

/// A controller tells an agent to stop its pod.
pub fn stopping(world: &World, machine: &Machine) {
    check_loss(world, machine, "was told to stop");
}

fn check_loss(world: &World, machine: &Machine, how: &str) {
    let pods = world.api.pods();
    let owner = pods.iter().find(|pod| recorded_placement(pod) == Some(&machine.id) && is_wanted(pod));
    if let Some(pod) = owner.filter(|_| is_sound(world, machine)) {
        let how = format!("{} {how} under {}", machine.id, uid(pod));
        world.journal.violate(Invariant::HealthyPodKeepsInstance, how);
    }
}

/// Whether a controller has no excuse for taking the instance from its pod.
fn is_sound(world: &World, machine: &Machine) -> bool {
    // Half, as a controller needs some tries to see that an agent is back.
    let may_be_given_up = machine.downtime >= GIVE_UP_AFTER / 2;
    !machine.is_doomed && !may_be_given_up && !world.history.lock().contested.contains(&machine.id)
}

fn is_wanted(pod: &Pod) -> bool {
    !is_terminal(pod) && pod.metadata.deletion_timestamp.is_none()
}

pub fn pod_changed(world: &World, before: Option<&Pod>, after: Option<&Pod>) {
    let journal = &world.journal;
    let Some(after) = after else { return journal.note("api", format_args!("{} is gone", uid(before.unwrap()))) };
    if before.map(summary) != Some(summary(after)) {
        journal.note("api", summary(after));
    }
    let Some(before) = before else { return jobs::member_created(world, after) };
    if [before, after].map(|pod| pod.annotations().contains_key("solopod.io/kept-until")) == [false, true] {
        journal.count("a kept instance");
    }
    if !is_on_virtual_node(after) {
        return branches::pod_changed(world, before, after);
    }
    if is_terminal(before) && phase(before) != phase(after) {
        let how = format!("{} went from {} to {}", uid(after), phase(before), phase(after));
        journal.violate(Invariant::TerminalPhaseStays, how);
    }
    if phase(after) == "Succeeded" && !world.history.lock().succeeded.contains(uid(after)) {
        journal.violate(Invariant::TrueOutcome, format_args!("{} has not succeeded", uid(after)));
    }
    if phase(before) != phase(after) {
        journal.count(format_args!("a pod that turned {}", phase(after)));
    }
    if let Some(instance) = recorded_placement(after).filter(|id| recorded_placement(before) != Some(id)) {
        check_tenancy(world, instance, uid(after));
        jobs::member_placed(world, after);
        let wanted = after.spec.as_ref().and_then(|spec| spec.node_selector.as_ref()?.get(ZONE_LABEL));
        if wanted.is_some_and(|zone| world.ec2.snapshot().instances[instance].zone != *zone) {
            journal.violate(Invariant::ZoneIsKept, format_args!("{} is not in its zone on {instance}", uid(after)));
        }
        world.history.lock().recorded_at.insert(instance.into(), Instant::now());
    }
    let has_moved = recorded_placement(before).is_some_and(|id| recorded_placement(after) != Some(id));
    if has_moved {
        journal.count("a pod that moved");
    }
    let has_failed = phase(after) == "Failed" && reason(after) != FAILED_BY_USER;
    if is_wanted(before) && (has_moved || has_failed) {
        let is_excused = |machine: &Machine| {
            !is_sound(world, machine) || (machine.is_finished && !has_moved && machine.exit_code() != Some(0))
        };
        if recorded_placement(after).and(recorded_placement(before)).and_then(|id| world.machines.read(id, is_excused))
            == Some(false)
        {
            let how = format!("nothing was wrong with the instance of {}, now {}", summary(before), summary(after));
            journal.violate(Invariant::HealthyPodKeepsInstance, how);
        }
    }
}

pub fn is_on_virtual_node(pod: &Pod) -> bool {
    ["", NODE].contains(&node_group(node_name(pod)))
}

/// A controller deletes a Node.
pub fn node_deleted(world: &World, node: &str) {
    world.journal.count("the removal of an extra Node");
    // Two controllers at once can undo each other's cordon.
    let is_alone = world.history.lock().overlaps.iter().all(|overlap| Instant::now() > overlap.end + AFTERMATH);
    for pod in world.api.pods().iter().filter(|pod| is_alone && node_name(pod) == node) {
        world.journal.violate(Invariant::PodKeepsNode, format_args!("{node} was deleted under {}", uid(pod)));
    }
}

fn uid(pod: &Pod) -> &str {
    pod.metadata.uid.as_deref().unwrap()
}

fn phase(pod: &Pod) -> &str {
    pod.status.as_ref().and_then(|status| status.phase.as_deref()).unwrap_or_default()
}

fn reason(pod: &Pod) -> &str {
    pod.status.as_ref().and_then(|status| status.reason.as_deref()).unwrap_or_default()
}

fn is_ready(pod: &Pod) -> bool {
    let mut conditions = pod.status.iter().flat_map(|status| status.conditions.iter().flatten());
    conditions.any(|condition| condition.type_ == "Ready" && condition.status == "True")
}

fn summary(pod: &Pod) -> String {
    let words = [
        uid(pod),
        phase(pod),
        reason(pod),
        recorded_placement(pod).unwrap_or_default(),
        pod.annotations().get(eni::POD_ENI_ANNOTATION).map_or("", String::as_str),
        if is_ready(pod) { "Ready" } else { "" },
        if pod.metadata.deletion_timestamp.is_some() { "Terminating" } else { "" },
    ];
    words.into_iter().filter(|word| !word.is_empty()).collect::<Vec<_>>().join(" ")
}
