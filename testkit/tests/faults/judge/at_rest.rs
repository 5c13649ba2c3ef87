//! What must hold once the faults have stopped and the controllers have had time.

use std::collections::BTreeSet;

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use provider_core::pod::{is_terminal, node_name, recorded_placement};
use testkit::ec2::{HostState, Snapshot, account};
use testkit::sandbox::audit::{Audit, Finding};
use tokio::time::Instant;

use super::{branches, is_on_virtual_node, is_ready, is_wanted, jobs, reason, summary};
use crate::agents::Machine;
use crate::controller::NODE;
use crate::journal::{Invariant, Violation};
use crate::volumes::{Content, claims_of};
use crate::workers::group_of;
use crate::workload::{CLASS_ANNOTATION, Program, Workload};
use crate::world::World;

/// All that is not as it should be in the end.
pub fn unrest(world: &World, workload: &Workload) -> Vec<Violation> {
    let pods: Vec<Pod> = world.api.pods().iter().map(|pod| Pod::clone(pod)).collect();
    let (account, touched) = (world.ec2.snapshot(), world.ec2.foreign_writes());
    let findings = Audit::new(&account, &pods).pools(workload.pools()).foreign_writes(&touched).findings();
    let mut unrest: Vec<_> = findings.iter().map(|finding| (invariant_of(finding), finding.to_string())).collect();

    let hosts = account.hosts.values().filter(|host| !account.foreign.contains(&host.id));
    let idle = hosts.filter(|host| host.state != HostState::Released && host.instances.is_empty());
    unrest.extend(idle.map(|host| (Invariant::NothingOwnerless, format!("host {} is idle", host.id))));

    let snapshots = account.ebs_snapshots.keys();
    unrest.extend(snapshots.map(|id| (Invariant::NothingOwnerless, format!("snapshot {id} has outlived its time"))));
    let scattered = jobs::scattered_groups(world, &account, &pods).into_iter();
    unrest.extend(scattered.map(|group| (Invariant::ZoneIsKept, format!("the group {group} is in two zones"))));

    // The audit goes by tags and statuses, to which a claimed instance can look like a member of a pool.
    let is_placed = |machine: &Machine| pods.iter().any(|pod| recorded_placement(pod) == Some(&machine.id));
    let strays = world.machines.find(|machine| machine.pod_uid.is_some() && !is_placed(machine));
    unrest.extend(strays.iter().map(|id| (Invariant::NothingOwnerless, format!("{id} is claimed by no pod's status"))));

    // One for each of the two zones, and those that have pods.
    let nodes = world.api.virtual_nodes().into_iter().map(|node| node["metadata"]["name"].as_str().unwrap().to_owned());
    let used = pods.iter().filter(|pod| is_on_virtual_node(pod)).map(|pod| node_name(pod).to_owned());
    let wanted: BTreeSet<_> =
        used.filter(|name| !name.is_empty()).chain([NODE.into(), format!("{NODE}.{}.0", account::ZONES[1])]).collect();
    let nodes: BTreeSet<_> = nodes.collect();
    unrest.extend(
        nodes
            .symmetric_difference(&wanted)
            .map(|name| (Invariant::PodKeepsNode, format!("the Node {name} is missing or surplus"))),
    );

    let stuck = pods.iter().filter(|pod| !is_at_rest(world, workload, &account, &pods, pod));
    unrest.extend(stuck.map(|pod| (Invariant::Liveness, format!("stuck: {}", summary(pod)))));
    unrest.extend(
        short_pools(&account, workload, &pods).map(|class| (Invariant::Liveness, format!("pool {class} is short"))),
    );
    unrest
}

fn invariant_of(finding: &Finding) -> Invariant {
    match finding {
        Finding::PodWithTwoInstances(..) => Invariant::OneInstancePerPod,
        Finding::InstanceWithTwoPods(..) => Invariant::OnePodPerInstance,
        Finding::SharedVlan(..) => Invariant::NoSharedVlan,
        Finding::ForeignResourceTouched(_) => Invariant::NothingForeignTouched,
        _ => Invariant::NothingOwnerless,
    }
}

fn is_at_rest(world: &World, workload: &Workload, account: &Snapshot, pods: &[Pod], pod: &Pod) -> bool {
    if pod.metadata.deletion_timestamp.is_some() {
        return false;
    }
    if is_terminal(pod) {
        return true;
    }
    if !is_on_virtual_node(pod) {
        return branches::is_served(account, pod);
    }
    if reason(pod) == "VolumeInUse" {
        let shares_claim = |other: &&Pod| claims_of(other).any(|claim| claims_of(pod).any(|own| own == claim));
        return pods.iter().filter(shares_claim).any(|other| is_wanted(other) && reason(other) != "VolumeInUse");
    }
    let class = &pod.annotations()[CLASS_ANNOTATION];
    if jobs::group_of(pod).is_some() && recorded_placement(pod).is_none() {
        let cap = workload.class_spec(class)["maxInstances"].as_u64().unwrap();
        return jobs::must_wait(pods, pod, cap.saturating_sub(running_in(world, pods, class)));
    }
    // All the hosts that the class may have are in use, in another zone than the pod's volumes or its Node.
    let is_scheduled = pod.spec.as_ref().is_some_and(|spec| spec.tolerations.is_some());
    if reason(pod) == "NoFreeHost" && (is_scheduled || claims_of(pod).next().is_some()) {
        let in_use = account.hosts.values().filter(|host| !host.instances.is_empty()).count() as u64;
        return Some(in_use) >= workload.class_spec(class)["dedicatedHosts"]["maxAllocated"].as_u64();
    }
    if reason(pod) == "InstanceCapReached" {
        return Some(running_in(world, pods, class))
            >= workload.class_spec(class)["maxInstances"].as_u64().or(Some(u64::MAX));
    }
    // No silent agent is given up while they are half of all, or after that until another answers.
    let hangs = |machine: &Machine| machine.network_back_at > Instant::now();
    let silent = world.machines.find(|machine| machine.pod_uid.is_some() && hangs(machine));
    if silent.iter().any(|id| recorded_placement(pod) == Some(id)) {
        let answering = world.machines.find(|machine| machine.pod_uid.is_some() && !hangs(machine)).len();
        return !is_ready(pod) && (answering == 0 || silent.len() >= answering.max(2));
    }
    let unreadable = |id: &String| world.contents.lock().get(id) == Some(&Content::Ciphertext);
    let waits = |machine: &Machine| machine.devices.iter().any(unreadable) && machine.mounted.is_empty();
    if recorded_placement(pod).and_then(|id| world.machines.read(id, waits)) == Some(true) {
        return !is_ready(pod);
    }
    let program = Program::of(pod.spec.as_ref().unwrap().containers[0].args.as_deref().unwrap_or_default());
    let runs = |machine: &Machine| machine.is_running_its_pod() && machine.pod_uid == pod.uid();
    let runs = recorded_placement(pod).and_then(|id| world.machines.read(id, runs)) == Some(true);
    let has_groups = |id| !world.has_policies || account.instances[id].groups == [group_of(pod)];
    runs && recorded_placement(pod).is_some_and(has_groups) && is_ready(pod) && program.duration.is_none()
}

fn running_in(world: &World, pods: &[Pod], class: &str) -> u64 {
    let is_on = |id| world.machines.read(id, |machine| machine.is_on) == Some(true);
    of_class(pods, class).filter(|pod| recorded_placement(pod).is_some_and(is_on)).count() as u64
}

fn of_class<'a>(pods: &'a [Pod], class: &'a str) -> impl Iterator<Item = &'a Pod> {
    pods.iter()
        .filter(move |pod| is_wanted(pod) && pod.annotations().get(CLASS_ANNOTATION).is_some_and(|own| own == class))
}

fn short_pools(account: &Snapshot, workload: &Workload, pods: &[Pod]) -> impl Iterator<Item = String> {
    workload.pools().into_iter().filter_map(move |(class, size)| {
        let cap = workload.class_spec(&class)["maxInstances"].as_u64().map_or(usize::MAX, |cap| cap as usize);
        let instances = account.live_instances().filter(|instance| !instance.seeded);
        let instances = instances.filter(|instance| instance.tags.get(compute::tags::CLASS) == Some(&class));
        (instances.count()
            < cap.min(
                size + of_class(pods, &class)
                    .filter(|pod| {
                        !matches!(reason(pod), "VolumeInUse" | "NoFreeHost") && jobs::group_of(pod).is_none()
                            || account.live_instances().any(|it| recorded_placement(pod) == Some(&it.id))
                    })
                    .count(),
            ))
        .then_some(class)
    })
}
