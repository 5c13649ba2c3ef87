use super::RestartPolicy::{Always, Never, OnFailure};
use super::*;

#[test]
fn readiness_follows_its_thresholds_and_restarts_nothing() {
    let readiness_probe = Some(v1::Probe { initial_delay_seconds: 15, success_threshold: 2, ..probe() });
    let mut world = World::running(pod(Always, [Container { readiness_probe, ..app("a") }]));
    for (seconds, passes, ready) in [(24, true, false), (1, true, true), (29, false, true), (1, false, false)] {
        world.failing = BTreeSet::from_iter((!passes).then(|| "Readiness a".into()));
        world.pass(seconds);
        assert_eq!(world.status("a").ready, ready, "{:?}", world.actions);
    }
    assert_eq!((world.times("Readiness a"), world.objects("term")), (vec![15., 25., 35., 45., 55.], vec![]));
    world.assert_event("Unhealthy: Readiness probe failed: no");
}

#[test]
fn a_server_that_is_up_in_a_moment_is_ready_in_a_moment() {
    let server = Container { readiness_probe: Some(probe()), ..app("a") };
    let mut world = World::claimed().failing("Readiness a").applying(pod(Always, [server]));
    world.pass(0.2);
    world.failing.clear();
    world.pass(0.1);
    assert!(world.status("a").ready);
    assert!(!world.events().concat().contains("Unhealthy"));
}

#[test]
fn failed_liveness_kills_with_the_probes_own_grace_period() {
    for (policy, restarts) in [(Always, 1), (OnFailure, 1), (Never, 0)] {
        let liveness_probe = Some(v1::Probe { termination_grace_seconds: Some(5), ..probe() });
        let spec = pod(policy, [Container { liveness_probe, ..app("a") }]);
        let mut world = World::claimed().failing("Liveness a").applying(spec);
        world.pass(36);
        assert_eq!(world.times("Liveness a"), [10., 20., 30.]);
        assert_eq!((world.times("term a"), world.times("kill a")), (vec![30.], vec![35.]));
        world.exit("a", 0);
        assert_eq!(world.status("a").restart_count, restarts, "{policy:?}");
    }
}

#[test]
fn liveness_that_keeps_failing_counts_each_restart_once() {
    let spec = pod(Always, [Container { liveness_probe: Some(probe()), ..app("a") }]);
    let mut world = World::claimed().failing("Liveness a").applying(spec);
    for (restarts, back_off) in (1..).zip([0, 10, 20, 40, 80]) {
        world.pass(30);
        assert_eq!(world.times("term a").len(), restarts as usize);
        world.exit("a", 0);
        world.pass(back_off);
        assert_eq!(world.status("a").restart_count, restarts);
    }
}

fn with_all_probes() -> PodSpec {
    let (startup_probe, readiness_probe, liveness_probe) = (Some(probe()), Some(probe()), Some(probe()));
    pod(Always, [Container { startup_probe, readiness_probe, liveness_probe, ..app("a") }])
}

#[test]
fn a_startup_probe_has_its_whole_budget() {
    let mut world = World::claimed().failing("Startup a").applying(with_all_probes());
    world.pass(40);
    assert_eq!(
        (world.times("term a"), world.objects("Liveness"), world.objects("Readiness")),
        (vec![30.], vec![], vec![])
    );
    world.assert_event("Killing: Container a failed startup probe, will be restarted");
}

#[test]
fn the_other_probes_begin_as_soon_as_startup_passes() {
    let mut world = World::claimed().failing("Startup a").applying(with_all_probes());
    world.pass(15);
    assert!(!world.status("a").started);
    world.failing.clear();
    world.pass(15);
    assert_eq!([world.times("Readiness a"), world.times("Liveness a")], [[20., 30.]; 2]);
    assert_eq!(world.times("Startup a").last(), Some(&20.));
}

#[test]
fn only_readiness_goes_on_during_a_stop() {
    let mut world = World::running(with_all_probes());
    world.failing.extend(["Readiness a".into(), "Liveness a".into()]);
    world.stop(100);
    world.pass(30);
    assert_eq!((world.status("a").ready, world.objects("Liveness")), (false, vec![]));
}

#[test]
fn a_probe_that_cannot_be_made_kills_nothing() {
    let liveness_probe = Some(v1::Probe { failure_threshold: 1, ..probe() });
    let spec = pod(Always, [Container { liveness_probe, ..app("a") }]);
    let mut world = World::claimed().holding("Liveness a").applying(spec);
    world.pass(10);
    let run = RunId { container: "a".into(), attempt: 0 };
    world.tell(Outcome::Probed { run, kind: ProbeKind::Liveness, result: ProbeResult::Errored("no port".into()) });
    assert_eq!(world.objects("term"), [""; 0]);
    world.assert_event("Unhealthy: Liveness probe errored and resulted in unknown state: no port");
}

#[test]
fn a_late_verdict_is_not_held_against_the_next_run() {
    let liveness_probe = Some(v1::Probe { failure_threshold: 1, ..probe() });
    let spec = pod(Always, [Container { liveness_probe, ..app("a") }]);
    let mut world = World::claimed().failing("Liveness a").holding("Liveness a").applying(spec);
    world.pass(10);
    world.exit("a", 1);
    world.release();
    assert_eq!(world.objects("term"), [""; 0]);
}
