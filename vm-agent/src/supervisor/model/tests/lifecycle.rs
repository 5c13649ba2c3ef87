use super::RestartPolicy::{Always, Never, OnFailure};
use super::*;

#[test]
fn a_start_takes_no_waiting_and_tells_its_story() {
    let world = World::running(pod(Always, [app("a")]));
    let status = world.status("a");
    assert_eq!((world.state("a").as_str(), status.ready, status.started), ("running", true, true));
    let story = [
        "Pulled: Container image \"busybox:1\" already present on machine",
        "Created: Created container: a",
        "Started: Started container a",
    ];
    assert_eq!(world.events(), story);
}

#[test]
fn the_restart_policy_decides_what_follows_an_exit() {
    for (policy, code, state, restarts) in [
        (Always, 0, "running", 1),
        (Always, 1, "running", 1),
        (OnFailure, 0, "exit 0", 0),
        (OnFailure, 1, "running", 1),
        (Never, 0, "exit 0", 0),
        (Never, 1, "exit 1", 0),
    ] {
        let mut world = World::running(pod(policy, [app("a")]));
        world.exit("a", code);
        let status = world.status("a");
        let seen = (world.state("a"), status.restart_count, status.last.map(|last| last.exit_code), world.finished());
        assert_eq!(seen, (state.into(), restarts, (restarts > 0).then_some(code), restarts == 0), "{policy:?} {code}");
    }
}

#[test]
fn a_crash_loop_doubles_its_wait_up_to_five_minutes() {
    let mut world = World::running(pod(Always, [app("a")]));
    for wait in [0, 10, 20, 40, 80, 160, 300, 300] {
        world.exit("a", 7);
        world.pass(wait);
    }
    assert_eq!(world.times("start a"), [0., 0., 10., 30., 70., 150., 310., 610., 910.]);
    assert_eq!(world.objects("remove"), ["a.0", "a.1", "a.2", "a.3", "a.4", "a.5", "a.6"]);

    world.exit("a", 7);
    assert_eq!(world.state("a"), "exit 7");
    world.pass(1);
    let status = world.status("a");
    let message = "back-off 5m0s restarting failed container=a pod=p_ns(uid)";
    assert_eq!(status.state.unwrap().state, Some(State::Waiting(Cause::new("CrashLoopBackOff", message).into())));
    assert_eq!((status.restart_count, status.last.unwrap().container_id), (8, "test://a.8".into()));
    world.assert_event("BackOff: Back-off restarting failed container a in pod p_ns(uid)");
}

#[test]
fn ten_healthy_minutes_or_a_new_image_end_the_back_off() {
    let cures: [fn(&mut World); 2] = [
        |world| {
            world.pass(601);
            world.exit("a", 1);
        },
        |world| {
            world.exit("a", 1);
            world.edit(|spec| spec.containers[0].image.as_mut().unwrap().reference = "busybox:2".into());
        },
    ];
    for cure in cures {
        let mut world = World::running(pod(Always, [app("a")]));
        world.exit("a", 1);
        cure(&mut world);
        assert_eq!((world.state("a"), world.status("a").restart_count), ("running".into(), 2));
    }
}

#[test]
fn init_containers_run_in_order_while_all_images_are_fetched() {
    let mut world = World::running(pod(Never, [init("i"), init("j"), app("a")]));
    assert_eq!((world.objects("find"), world.objects("start")), (vec!["i", "j", "a"], vec!["i"]));
    assert_eq!([world.state("j"), world.state("a")], ["PodInitializing"; 2]);
    assert!(!world.status("i").ready);
    world.exit("i", 0);
    world.exit("j", 0);
    assert_eq!(world.objects("start"), ["i", "j", "a"]);
    assert!(world.status("i").ready);
}

#[test]
fn a_failed_init_container_is_retried_unless_the_policy_is_never() {
    for (policy, starts) in [(Always, vec!["i", "i"]), (OnFailure, vec!["i", "i"]), (Never, vec!["i"])] {
        let mut world = World::running(pod(policy, [init("i"), app("a")]));
        world.exit("i", 1);
        assert_eq!((world.objects("start"), world.finished()), (starts, policy == Never));
        assert_eq!(world.state("a"), "PodInitializing");
    }
}

#[test]
fn an_init_container_that_keeps_failing_backs_off_and_lets_nothing_past() {
    let mut world = World::running(pod(Always, [init("i"), init("j"), app("a")]));
    for wait in [0, 10, 20] {
        world.exit("i", 1);
        world.pass(wait);
    }
    assert_eq!((world.times("start i"), world.objects("start")), (vec![0., 0., 10., 30.], vec!["i"; 4]));
    let status = world.status("i");
    assert_eq!((status.restart_count, status.last.unwrap().exit_code), (3, 1));
    assert_eq!([world.state("j"), world.state("a")], ["PodInitializing"; 2]);
}

#[test]
fn a_sidecar_holds_the_pod_back_only_until_it_has_started_once() {
    let proxy = Container { startup_probe: Some(probe()), ..sidecar("s") };
    let mut world = World::claimed().holding("Startup s").applying(pod(Never, [proxy, init("i"), app("a")]));
    assert_eq!(world.objects("start"), ["s"]);
    world.release();
    world.exit("s", 0);
    world.exit("s", 0);
    world.exit("i", 0);
    assert_eq!(world.objects("start"), ["s", "i", "s", "a"]);
    world.pass(10);
    assert_eq!(world.state("s"), "running");
}

#[test]
fn a_post_start_hook_holds_back_its_container_and_the_next() {
    let proxy = Container { post_start: action(), ..app("a") };
    let mut world = World::claimed().holding("PostStart a").applying(pod(Always, [proxy, app("b")]));
    assert_eq!((world.state("a"), world.objects("start")), ("ContainerCreating".into(), vec!["a"]));
    world.release();
    assert_eq!([world.state("a"), world.state("b")], ["running"; 2]);
}

#[test]
fn a_failed_post_start_hook_kills_its_container() {
    let hooked = Container { post_start: action(), ..app("a") };
    let world = World::claimed().failing("PostStart a").applying(pod(Never, [hooked, app("b")]));
    assert_eq!((world.objects("term"), world.state("a")), (vec!["a"], "PostStartHookError".into()));
    assert_eq!(world.state("b"), "running");
    world.assert_event("FailedPostStartHook: PostStartHook failed");
}

#[test]
fn a_new_image_restarts_its_container_under_any_policy() {
    for policy in [Always, OnFailure, Never] {
        let mut world = World::running(pod(policy, [init("i"), app("a"), app("b")]));
        world.exit("i", 0);
        world.edit(|spec| spec.containers[..2].iter_mut().for_each(|it| it.image = Some(v1::Image::default())));
        world.assert_event("Killing: Container a definition changed, will be restarted");
        world.held.insert("find a".into());
        world.exit("a", 0);
        assert_eq!(world.state("a") == "exit 0", policy == Always, "the API server would take the exit as final");
        world.release();
        assert_eq!((world.objects("term"), world.objects("start")), (vec!["a"], vec!["i", "a", "b", "a"]));
    }
}

#[test]
fn an_ephemeral_container_starts_at_once_runs_once_and_keeps_no_pod_alive() {
    let mut world = World::running(pod(OnFailure, [init("i"), app("a")]));
    world.edit(|spec| spec.containers.extend(["d", "e"].map(|name| of_kind(name, ContainerKind::Ephemeral))));
    world.exit("d", 1);
    world.exit("i", 0);
    world.exit("a", 0);
    assert_eq!((world.objects("start"), world.objects("term")), (vec!["i", "d", "e", "a"], vec!["e"]));
}

#[test]
fn a_moved_pod_goes_on_counting_restarts() {
    let mut world = World::running(pod(Always, [Container { first_restart_count: 4, ..app("a") }]));
    assert_eq!(world.status("a").restart_count, 4);
    world.exit("a", 1);
    assert_eq!(world.status("a").restart_count, 5);
}

#[test]
fn events_and_termination_messages_are_bounded() {
    let names: Vec<_> = (0..48).map(|number| format!("c{number}")).collect();
    let mut world = World::running(pod(Never, names.iter().map(|name| app(name)).collect::<Vec<_>>()));
    let run = RunId { container: "c0".into(), attempt: 0 };
    world.tell(Outcome::Ended { run, end: End { message: "é".repeat(2048), ..End::default() } });
    let Some(State::Terminated(end)) = world.status("c0").state.unwrap().state else { panic!() };
    assert_eq!(end.message.len(), 256);
    let events = world.model.status().events;
    assert_eq!(events.len(), vm_agent_proto::MAX_EVENTS);
    assert!(events.is_sorted_by(|earlier, later| earlier.sequence < later.sequence));
}

#[test]
fn a_containers_rules_come_before_its_policy_and_that_before_the_pods() {
    use RestartPolicy::{Always, Never, OnFailure};
    let rule = |not_in| vec![v1::RestartRule { exit_codes: vec![42], not_in }];
    for (of_pod, own, restart_rules, code, restarts) in [
        (Never, Always, vec![], 0, true),
        (Never, OnFailure, vec![], 1, true),
        (Always, OnFailure, vec![], 0, false),
        (Always, Never, vec![], 1, false),
        (Never, Never, rule(false), 42, true),
        (Always, Never, rule(false), 1, false),
        (Never, Never, rule(true), 42, false),
        (Never, Never, rule(true), 0, true),
    ] {
        let container = Container { restart_policy: Some(own.into()), restart_rules, ..app("app") };
        let mut world = World::running(pod(of_pod, [container]));
        world.exit("app", code);
        assert_eq!(
            (world.state("app") == "running", world.finished()),
            (restarts, !restarts),
            "{of_pod:?} {own:?} {code}"
        );
    }
}

#[test]
fn an_init_container_that_never_restarts_fails_a_pod_that_always_does() {
    let once = Container { restart_policy: Some(RestartPolicy::Never.into()), ..init("init") };
    let mut world = World::running(pod(RestartPolicy::Always, [once, app("app")]));
    world.exit("init", 1);
    assert_eq!((world.finished(), world.objects("start")), (true, vec!["init"]));
}
