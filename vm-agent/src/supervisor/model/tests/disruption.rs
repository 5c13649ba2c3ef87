use vm_agent_proto::v1::RestartPolicy::{Always, Never, OnFailure};

use super::*;
use crate::metadata::{Notice, Notices};

fn notice(seconds_ahead: i64) -> Option<Notice> {
    Some(Notice { cause: Cause::new("Going", "soon"), time: BEGINNING + seconds_ahead * SECOND })
}

#[test]
fn an_interrupted_pod_ends_before_its_instance() {
    let spot = || Outcome::Notices(Notices { spot: notice(120), ..Notices::default() });
    for (termination_grace_seconds, killed_at) in [(30, 30.), (600, 105.)] {
        let mut world = World::running(PodSpec { termination_grace_seconds, ..pod(Always, [app("a")]) });
        world.tell(spot());
        world.pass(killed_at);
        assert_eq!((world.times("term a"), world.times("kill a")), (vec![0.], vec![killed_at]));
        world.assert_event("Going: soon");
    }
    for outcome in [spot(), Outcome::ShuttingDown] {
        let mut unclaimed = PodModel::new(Record::default(), None);
        unclaimed.observe(outcome, BEGINNING);
        assert_eq!(unclaimed.claim("uid"), Err(Refusal::Interrupted));
    }
}

#[test]
fn a_scheduled_event_warns_then_asks_for_an_eviction_and_then_stops_the_pod() {
    let mut world = World::running(pod(Always, [app("a")]));
    world.tell(Outcome::Notices(Notices { scheduled: notice(10_000), ..Notices::default() }));
    world.assert_event("Going: soon");
    world.pass(10_000 - 3600 - 31);
    assert_eq!(world.model.status().eviction, None);
    world.pass(1);
    assert!(world.model.status().eviction.is_some() && world.model.status().interruption.is_none());
    world.pass(3330);
    assert_eq!((world.times("term a"), world.times("kill a")), (vec![9670.], vec![9700.]));
    assert_eq!(world.model.status().interruption.unwrap().reason, "Going");
}

#[test]
fn an_event_that_is_called_off_and_a_rebalance_recommendation_stop_nothing() {
    let mut world = World::running(pod(Always, [app("a")]));
    world.tell(Outcome::Notices(Notices { scheduled: notice(1000), ..Notices::default() }));
    world.tell(Outcome::Notices(Notices { rebalance: Some(Cause::new("Risky", "maybe")), ..Notices::default() }));
    world.pass(2000);
    assert_eq!(
        (world.state("a"), world.times("term a"), world.model.status().eviction),
        ("running".into(), vec![], None)
    );
    assert_eq!(world.model.at_risk().unwrap().reason, "Risky");
}

#[test]
fn a_shutdown_stops_containers_gracefully_and_they_run_again_after_the_boot() {
    for policy in [Always, OnFailure] {
        let spec = pod(policy, [sidecar("s"), Container { pre_stop: action(), ..app("a") }]);
        let mut world = World::running(spec.clone());
        world.tell(Outcome::ShuttingDown);
        assert_eq!((world.objects("PreStop"), world.objects("term")), (vec!["a"], vec!["a"]));
        assert!(!world.status("a").ready);
        world.exit("a", 0);
        world.exit("s", 0);
        world.pass(60);
        assert_eq!(world.model.status().problem.unwrap().reason, "InstanceShutdown");
        assert!(!world.finished() && !world.model.is_active());

        world.model = PodModel::new(world.model.record().durable(), None);
        world.model.resume(true);
        world.tell(Outcome::NetworkSynced(NetworkState::Loaded));
        world.apply(spec);
        world.pass(1);
        assert_eq!((world.state("a"), world.status("a").restart_count), ("running".into(), 1), "{policy:?}");
    }
}

#[test]
fn a_shutdown_fails_a_pod_that_runs_once_within_three_minutes() {
    let mut world = World::running(PodSpec { termination_grace_seconds: 600, ..pod(Never, [app("a")]) });
    world.tell(Outcome::ShuttingDown);
    world.pass(180);
    assert_eq!((world.times("term a"), world.times("kill a")), (vec![0.], vec![180.]));
    world.exit("a", 137);
    assert!(world.finished());
    assert_eq!(world.model.status().interruption.unwrap().reason, "Terminated");
}
