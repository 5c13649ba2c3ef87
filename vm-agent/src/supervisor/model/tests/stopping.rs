use super::RestartPolicy::{Always, Never};
use super::*;

#[test]
fn sigkill_follows_the_grace_period_but_never_within_two_seconds() {
    for (graces, killed_at) in [(&[30][..], 30.), (&[0], 2.), (&[30, 5], 5.), (&[5, 30], 5.)] {
        let mut world = World::running(pod(Always, [app("a")]));
        graces.iter().for_each(|&grace| world.stop(grace));
        world.pass(killed_at + 1.);
        assert_eq!((world.times("term a"), world.times("kill a")), (vec![0.], vec![killed_at]));
        assert!(!world.finished());
        world.exit("a", 137);
        assert_eq!((world.finished(), world.state("a"), world.times("release").len()), (true, "exit 137".into(), 1));
    }
}

#[test]
fn a_pre_stop_hook_comes_first_and_is_cut_by_the_grace_period() {
    for (hook_takes, term, kill) in [(4, 4., 10.), (11, 10., 12.)] {
        let spec = pod(Always, [Container { pre_stop: action(), ..app("a") }]);
        let mut world = World::claimed().holding("PreStop a").applying(spec);
        world.stop(10);
        world.pass(hook_takes);
        world.release();
        world.pass(13 - hook_takes);
        assert_eq!([world.times("PreStop a"), world.times("term a"), world.times("kill a")], [[0.], [term], [kill]]);
    }
}

#[test]
fn sidecars_get_their_hooks_at_once_and_their_signals_last_in_reverse() {
    let hooked = Container { pre_stop: action(), ..sidecar("s") };
    let mut world = World::running(pod(Always, [hooked, sidecar("t"), app("a"), app("b")]));
    world.stop(30);
    assert_eq!(world.objects("PreStop"), ["s"]);
    for (name, signalled) in [("a", 2), ("b", 2), ("t", 3), ("s", 4)] {
        assert_eq!(world.objects("term"), ["a", "b", "t", "s"][..signalled]);
        world.exit(name, 0);
    }
    assert!(world.finished());
}

#[test]
fn a_sidecar_is_signalled_out_of_turn_when_the_grace_period_ends() {
    let mut world = World::running(pod(Always, [sidecar("s"), app("a")]));
    world.stop(10);
    world.pass(12);
    assert_eq!([world.times("kill a"), world.times("term s"), world.times("kill s")], [[10.], [10.], [12.]]);
}

#[test]
fn sidecars_stop_when_the_work_is_over() {
    for (worker, code) in [(vec![app("w")], 0), (vec![init("w"), app("a")], 1)] {
        let mut world = World::running(pod(Never, [vec![sidecar("s")], worker].concat()));
        world.exit("w", code);
        assert_eq!((world.objects("term"), world.finished()), (vec!["s"], false));
        world.exit("s", 143);
        assert_eq!((world.objects("start"), world.finished()), (vec!["s", "w"], true));
    }
}

#[test]
fn a_stop_ends_every_kind_of_wait_at_once() {
    let mut no_spec = World::claimed();
    no_spec.stop(30);
    assert!(no_spec.finished());
    assert_eq!(no_spec.applying(pod(Always, [app("a")])).objects("start"), [""; 0]);

    let mut pulling = World::claimed().holding("find a").applying(pod(Always, [app("a")]));
    pulling.stop(30);
    pulling.release();
    assert_eq!((pulling.finished(), pulling.state("a"), pulling.objects("start")), (true, "exit 137".into(), vec![]));

    let mut looping = World::running(pod(Always, [app("a")]));
    looping.exit("a", 3);
    looping.exit("a", 3);
    looping.pass(5);
    looping.stop(30);
    assert_eq!((looping.finished(), looping.state("a")), (true, "exit 3".into()));
}

#[test]
fn a_stop_waits_for_a_start_that_is_under_way() {
    let mut world = World::claimed().holding("start a").applying(pod(Always, [app("a")]));
    world.stop(30);
    assert!(!world.finished());
    world.release();
    assert_eq!(world.objects("term"), ["a"]);
}

#[test]
fn the_deadline_fails_a_pod_that_is_still_at_work() {
    for works in [true, false] {
        let mut world = World::running(PodSpec { deadline: BEGINNING + 7 * SECOND, ..pod(Never, [app("a")]) });
        if !works {
            world.exit("a", 0);
        }
        world.pass(8);
        let failure = world.model.status().failure.map(|cause| cause.reason);
        assert_eq!(failure.as_deref(), works.then_some("DeadlineExceeded"));
        assert_eq!(world.times("term a"), Vec::from_iter(works.then_some(7.)));
    }
}
