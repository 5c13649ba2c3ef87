mod world;

use futures::TryStreamExt;
use provider_core::Allocatable;
use provider_core::pod::{Placement, Resize};
use serde_json::{Value, json};
use vm_agent_proto::v1::{self, container_state::State};

use self::world::{Log, World, pass, placed_on, uid};
use super::*;

fn run_once() -> Value {
    json!({ "spec": { "restartPolicy": "Never" } })
}

fn succeeded() -> Value {
    let container = json!({ "name": "c", "image": "", "imageID": "", "ready": false, "restartCount": 0 });
    placed_on("i-1", json!({ "status": { "phase": "Succeeded", "containerStatuses": [container] } }))
}

async fn log(world: &World) -> Result<Vec<u8>, LifecycleError> {
    let records = world.pods.logs(&uid(), "c", LogOptions::default()).await?;
    records.map_ok(|binding| binding.data.to_vec()).try_concat().await
}

#[tokio::test(start_paused = true)]
async fn nothing_starts_before_the_claim_is_recorded() {
    let world = World::new();
    world.show(json!({})).await;
    assert_eq!(world.report().await.placement, Some(Placement { id: "i-1".into(), replaces: None }));
    assert!(world.cloud.machine("i-1").applied.lock().is_empty());

    world.show(placed_on("i-1", json!({}))).await;
    world.show(placed_on("i-1", json!({ "status": { "phase": "Running" } }))).await;
    assert_eq!(world.cloud.machine("i-1").applied.lock().len(), 1);
}

#[tokio::test(start_paused = true)]
async fn the_loser_of_a_race_is_terminated_unused() {
    let world = World::new();
    world.show(json!({})).await;
    let winner = world.cloud.add("u");

    world.show(placed_on(&winner, json!({}))).await;

    assert_eq!(world.cloud.released(), ["i-1"]);
    assert!(world.cloud.machine("i-1").applied.lock().is_empty());
    assert_eq!(world.cloud.machine(&winner).applied.lock().len(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_refused_pod_costs_no_instance_and_can_be_deleted() {
    let world = World::new();
    world.show(json!({ "spec": { "runtimeClassName": "gvisor" } })).await;
    assert_eq!(world.report().await.waiting.unwrap().reason, "Unsupported");

    world.pods.delete_pod(&uid(), Duration::from_secs(30)).await.unwrap();
    pass(0).await;

    assert!(world.report().await.finished);
    assert!(world.cloud.machines.lock().is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_finished_pod_loses_its_instance_once_recorded_and_keeps_its_log() {
    let world = World::new();
    world.start(run_once()).await.say(State::Terminated(v1::Terminated::default()), true);
    pass(3600).await;
    assert!(world.report().await.finished && world.cloud.released().is_empty());

    world.show(succeeded()).await;
    assert_eq!(world.cloud.released(), ["i-1"]);

    world.cloud.machine("i-1").end();
    let world = world.restarted();
    world.show(succeeded()).await;
    assert_eq!(log(&world).await.unwrap(), b"out\n");

    world.pods.forget_pod(&uid()).await.unwrap();
    pass(0).await;
    world.show(succeeded()).await;
    assert!(matches!(log(&world).await, Err(LifecycleError::Invalid(_))));
}

#[tokio::test(start_paused = true)]
async fn an_adopted_agent_gets_the_next_generation() {
    let world = World::new();
    let machine = world.start(json!({})).await;
    machine.edit(|status| status.generation = 7);

    let world = world.restarted();
    world.show(placed_on("i-1", json!({}))).await;

    assert_eq!(machine.applied.lock().last().unwrap().generation, 8);
    assert_eq!((world.cloud.machines.lock().len(), world.cloud.released().len()), (1, 0));
}

#[tokio::test(start_paused = true)]
async fn a_stop_that_fails_still_ends_the_instance() {
    let world = World::new();
    let machine = world.start(json!({})).await;
    world.pods.delete_pod(&uid(), Duration::from_secs(30)).await.unwrap();

    pass(30).await;
    assert_eq!(*machine.stops.lock(), [Duration::from_secs(30)]);
    assert!(world.cloud.released().is_empty());

    pass(15).await;
    assert_eq!(world.cloud.released(), ["i-1"]);
    assert!(world.report().await.finished);
}

#[tokio::test(start_paused = true)]
async fn a_run_once_pod_fails_with_its_instance() {
    let world = World::new();
    world.start(run_once()).await.end();
    pass(0).await;

    let report = world.report().await;
    assert!(report.finished && report.disruption.is_some());
    assert_eq!(report.failure.unwrap().message, "The pod's instance is lost: terminated");
    assert_eq!(world.cloud.machines.lock().len(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_loss_does_not_fail_a_pod_that_another_controller_has_moved() {
    let world = World::new();
    world.start(run_once()).await.end();
    pass(0).await;
    assert_eq!(world.report().await.placement, Some(Placement { id: "i-1".into(), replaces: None }));

    let fresh = world.cloud.add("u");
    world.show(placed_on(&fresh, run_once())).await;

    let report = world.report().await;
    assert_eq!((report.finished, report.failure, report.disruption), (false, None, None));
    assert_eq!((world.cloud.machine(&fresh).applied.lock().len(), world.cloud.released()), (1, vec!["i-1".into()]));
}

#[tokio::test(start_paused = true)]
async fn a_result_that_was_heard_outlives_the_instance() {
    let world = World::new();
    let machine = world.start(run_once()).await;
    machine.say(State::Terminated(v1::Terminated::default()), true);
    pass(0).await;
    machine.end();
    pass(1).await;

    let report = world.report().await;
    assert!(report.finished && report.failure.is_none() && report.disruption.is_none());
}

#[tokio::test(start_paused = true)]
async fn a_silent_pod_moves_only_when_its_instance_is_seen_to_have_ended() {
    let world = World::new();
    let machine = world.start(json!({})).await;
    machine.status.send_replace(None);

    pass(5).await;
    assert_eq!(world.report().await.unreachable, None);
    pass(500).await;
    assert!(world.report().await.unreachable.is_some() && world.cloud.released().is_empty());
    pass(500).await;
    assert_eq!((world.cloud.released(), world.cloud.machines.lock().len()), (vec!["i-1".to_owned()], 1));

    machine.end();
    pass(5).await;
    let report = world.report().await;
    assert_eq!(report.placement, Some(Placement { id: "i-2".into(), replaces: Some("i-1".into()) }));
    assert_eq!(report.containers[0].restart_count, 1);
}

#[tokio::test(start_paused = true)]
async fn a_partition_terminates_nothing() {
    let world = World::new();
    for pod in ["u", "v", "w"] {
        let id = world.cloud.add(pod);
        world.show(placed_on(&id, json!({ "metadata": { "uid": pod } }))).await;
    }
    let machines: Vec<_> = world.cloud.machines.lock().values().cloned().collect();
    let statuses: Vec<_> = machines.iter().map(|machine| machine.status.send_replace(None)).collect();

    pass(3600).await;
    assert!(world.report().await.unreachable.is_some());
    for (machine, status) in machines.iter().zip(statuses) {
        machine.status.send_replace(status);
        pass(60).await;
    }

    assert_eq!((world.report().await.unreachable, world.cloud.released()), (None, vec![]));
}

#[tokio::test(start_paused = true)]
async fn a_spot_interruption_disrupts_at_once_and_fails_the_pod() {
    let world = World::new();
    let machine = world.start(run_once()).await;
    machine.edit(|status| status.interruption = Some(v1::Cause { reason: "Spot".into(), message: "reclaimed".into() }));
    pass(0).await;

    let report = world.report().await;
    assert!(!report.finished);
    assert_eq!(
        (report.disruption.unwrap().message, report.failure.unwrap().reason),
        ("reclaimed".into(), "Spot".into())
    );
}

#[tokio::test(start_paused = true)]
async fn a_run_once_pod_that_has_not_started_leaves_an_interrupted_instance() {
    let world = World::new();
    world.show(run_once()).await;
    let machine = world.cloud.machine("i-1");
    machine.edit(|status| (status.interruption, status.finished) = (Some(v1::Cause::default()), true));
    pass(0).await;
    machine.end();
    pass(5).await;

    let report = world.report().await;
    assert_eq!((report.finished, report.placement.unwrap().id.as_str()), (false, "i-2"));
}

#[tokio::test(start_paused = true)]
async fn a_run_once_pod_that_another_controller_may_have_started_does_not_move() {
    let world = World::new();
    world.show(run_once()).await;
    let machine = world.cloud.machine("i-1");
    machine.status.send_replace(None);
    pass(0).await;
    world.show(placed_on("i-1", run_once())).await;
    machine.end();
    pass(10).await;

    assert!(world.report().await.finished && machine.applied.lock().is_empty());
    assert_eq!(world.cloud.machines.lock().len(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_flood_of_statuses_is_heard_five_times_a_second() {
    let world = World::new();
    let machine = world.start(json!({})).await;
    let mut notices = world.pods.context.notices.subscribe();
    for started_at in 1..=10_000 {
        machine.say(State::Running(v1::Running { started_at: started_at * 1_000_000_000 }), false);
        pass(0).await;
    }

    let observed = std::iter::from_fn(|| notices.try_recv().ok()).count();
    assert!((50..=160).contains(&observed), "{observed}");
}

#[tokio::test(start_paused = true)]
async fn a_log_that_passes_a_limit_loses_its_start_and_never_its_end() {
    let world = World::new();
    let machine = world.start(run_once()).await;
    *machine.log.lock() = Log::Slow(10_000);
    machine.say(State::Terminated(v1::Terminated::default()), true);
    world.show(succeeded()).await;
    pass(3600).await;

    let kept = log(&world).await.unwrap();
    assert!(kept.ends_with(b"9998\n9999\n") && !kept.starts_with(b"0\n"));
    assert!(world.report().await.annotations[teardown::ARCHIVE_FAILURE_ANNOTATION].contains("only the last"));
}

#[tokio::test(start_paused = true)]
async fn dead_agents_cost_no_other_pod_its_log() {
    let world = World::new();
    for pod in (0..64).map(|number| format!("dead-{number}")).chain(["u".to_owned()]) {
        let id = world.cloud.add(&pod);
        let machine = world.cloud.machine(&id);
        *machine.log.lock() = if pod == "u" { Log::Short } else { Log::Unreachable };
        machine.say(State::Terminated(v1::Terminated::default()), true);
        world.show(placed_on(&id, json!({ "metadata": { "uid": pod }, "status": succeeded()["status"] }))).await;
    }
    pass(1).await;

    assert_eq!((world.cloud.released(), log(&world).await.unwrap()), (vec!["i-65".to_owned()], b"out\n".to_vec()));
}

#[tokio::test(start_paused = true)]
async fn a_pod_outlives_a_panic_of_its_task() {
    let world = World::new();
    let machine = world.start(json!({})).await;
    let world = world.restarted();
    *world.cloud.panics.lock() = true;
    world.show(placed_on("i-1", json!({}))).await;
    pass(5).await;

    world.pods.delete_pod(&uid(), Duration::from_secs(30)).await.unwrap();
    pass(60).await;
    assert_eq!(
        (*world.cloud.panics.lock(), machine.stops.lock().len(), world.cloud.released()),
        (false, 1, vec!["i-1".into()])
    );
}

#[tokio::test(start_paused = true)]
async fn an_agent_that_trusts_another_ca_is_never_given_up() {
    let world = World::new();
    *world.start(json!({})).await.trusts_another_ca.lock() = true;
    let world = world.restarted();
    world.show(placed_on("i-1", json!({}))).await;
    pass(7200).await;

    assert!(world.report().await.unreachable.is_some() && world.cloud.released().is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_label_that_changes_during_a_slow_look_up_reaches_the_manager() {
    let world = World::new();
    world.start(json!({})).await;
    let world = world.restarted();
    *world.cloud.delay.lock() = Duration::from_secs(3);
    world.show(placed_on("i-1", json!({"metadata": {"labels": {"role": "admin"}}}))).await;
    world.show(placed_on("i-1", json!({"metadata": {"labels": {"role": "guest"}}}))).await;
    pass(5).await;

    assert_eq!(world.cloud.last_seen.lock().metadata.labels.as_ref().unwrap()["role"], "guest");
}

#[tokio::test(start_paused = true)]
async fn an_unclaimed_instance_that_refuses_its_pod_is_replaced() {
    let world = World::new();
    *world.cloud.refusals.lock() = Some(1);
    world.show(json!({})).await;
    assert_eq!(world.report().await.placement, None);
    pass(60).await;

    assert_eq!(
        (world.cloud.released(), world.report().await.placement.unwrap().id),
        (vec!["i-1".into()], "i-2".into())
    );
}

#[tokio::test(start_paused = true)]
async fn an_upgrade_puts_no_new_limit_on_a_running_pod() {
    let limited = json!({ "spec": { "containers": [{ "name": "c", "resources": { "limits": { "memory": "8" } } }] } });
    // An older agent, a current one, and one that has lost its spec in a reboot.
    for (generation, reported, limit) in [(1, None, 0), (1, Some(v1::Resources::default()), 8), (0, None, 8)] {
        let world = World::new();
        let machine = world.start(limited.clone()).await;
        machine.edit(|status| (status.generation, status.containers[0].resources) = (generation, reported));

        let world = world.restarted();
        world.show(placed_on("i-1", limited.clone())).await;

        let applied = machine.applied.lock();
        assert_eq!((applied.len(), applied[1].resources.unwrap().memory_limit_bytes), (2, limit));
    }
}

#[tokio::test(start_paused = true)]
async fn a_resize_is_deferred_while_the_room_is_unknown() {
    let world = World::new();
    let machine = world.start(json!({})).await;
    let grown = json!({ "spec": { "containers": [{ "name": "c", "resources": { "requests": { "cpu": "1" } } }] } });
    world.show(placed_on("i-1", grown)).await;
    assert!(matches!(world.report().await.resize, Some(Resize::Deferred(_))));

    *world.cloud.room.lock() = Some(Allocatable { cpu_millis: 1000, ..Allocatable::default() });
    pass(10).await;

    assert_eq!(world.report().await.resize, None);
    assert_eq!(machine.applied.lock().last().unwrap().containers[0].resources.unwrap().cpu_request_millis, 1000);
}

#[tokio::test(start_paused = true)]
async fn a_run_once_pod_whose_image_did_not_fit_moves_while_a_larger_disk_may_help() {
    let world = World::new();
    let lack_disk = |machine: &world::Machine| {
        machine.edit(|status| {
            status.failure = Some(v1::Cause { reason: vm_agent_proto::IMAGE_TOO_LARGE.into(), message: "full".into() });
            (status.finished, status.unfitting_image_bytes) = (true, 400 << 30);
        });
    };
    let first = world.start(run_once()).await;
    lack_disk(&first);
    pass(5).await;
    first.end();
    pass(10).await;
    let report = world.report().await;
    assert_eq!(report.placement, Some(Placement { id: "i-2".into(), replaces: Some("i-1".into()) }));
    assert_eq!((report.failure, report.finished), (None, false));

    // That one had the largest disk.
    world.show(placed_on("i-2", run_once())).await;
    lack_disk(&world.cloud.machine("i-2"));
    pass(5).await;
    assert_eq!(world.report().await.failure.unwrap().reason, "ImageTooLarge");
    assert_eq!(world.cloud.machines.lock().len(), 2);
}
