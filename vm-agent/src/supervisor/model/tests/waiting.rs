use super::RestartPolicy::{Always, Never};
use super::*;

#[test]
fn a_failing_pull_backs_off_and_holds_up_no_other_container() {
    let mut world = World::claimed().failing("find a").applying(pod(Never, [app("a"), app("b")]));
    assert_eq!([world.state("a"), world.state("b")], ["ErrImagePull", "running"]);
    world.pass(1);
    assert_eq!(world.state("a"), "ImagePullBackOff");
    world.assert_event("Failed: Failed to pull image \"busybox:1\": no");
    world.assert_event("BackOff: Back-off pulling image \"busybox:1\"");
    world.pass(1000);
    assert_eq!(world.times("find a"), [0., 10., 30., 70., 150., 310., 610., 910.]);

    world.failing.clear();
    world.edit(|spec| spec.containers[0].image.as_mut().unwrap().credentials.push(v1::Credential::default()));
    assert_eq!(world.state("a"), "running");
}

#[test]
fn a_missing_input_keeps_a_container_from_starting_but_not_from_running() {
    let blocked = Some(Cause::new("CreateContainerConfigError", "secret \"s\" not found").into());
    let mut world = World::running(pod(Always, [Container { blocked: blocked.clone(), ..app("a") }, app("b")]));
    assert_eq!([world.state("a"), world.state("b")], ["CreateContainerConfigError", "running"]);
    world.assert_event("Failed: Error: secret \"s\" not found");
    world.edit(|spec| spec.containers[0].blocked = None);
    world.edit(|spec| spec.containers[0].blocked = blocked);
    assert_eq!(world.state("a"), "running");
    world.exit("a", 1);
    assert_eq!((world.state("a"), world.status("a").last.unwrap().exit_code), ("CreateContainerConfigError".into(), 1));
}

#[test]
fn a_command_that_cannot_start_counts_as_a_run() {
    let world = World::claimed().failing("start a").applying(pod(Never, [app("a")]));
    assert_eq!((world.state("a"), world.finished()), ("exit 128".into(), true));

    let mut world = World::claimed().failing("start a").applying(pod(Always, [app("a")]));
    world.pass(31);
    assert_eq!((world.times("start a"), world.state("a")), (vec![0., 0., 10., 30.], "CrashLoopBackOff".into()));
}

#[test]
fn a_container_that_cannot_be_created_waits_and_names_a_full_disk() {
    let mut world = World::claimed().failing("start a");
    world.start_failure = || {
        let error =
            crate::runtime::Error::Io { action: "write".into(), source: std::io::ErrorKind::StorageFull.into() };
        StartFailure::Wait(Cause::new("CreateContainerError", "cannot write").caused_by(&error))
    };
    world.apply(pod(Never, [app("a")]));
    assert_eq!(world.state("a"), "CreateContainerError");
    assert_eq!(world.model.status().problem.unwrap().reason, "DiskFull");
    world.failing.clear();
    world.pass(10);
    assert_eq!(world.times("find a"), [0., 10.]);
    assert_eq!((world.state("a"), world.status("a").restart_count), ("running".into(), 0));
    assert_eq!(world.model.status().problem, None);
}

#[test]
fn nothing_starts_until_the_sandbox_is_up() {
    let mut world = World::claimed().failing("sync").applying(pod(Always, [app("a")]));
    world.pass(8);
    assert_eq!((world.times("sync"), world.state("a")), (vec![0., 0.5, 1.5, 3.5, 7.5], "ContainerCreating".into()));
    let status = world.model.status();
    assert_eq!((status.sandbox_ready, status.problem.unwrap().reason), (false, "FailedMount".into()));
    world.assert_event("FailedMount: no");

    world.failing.clear();
    world.edit(|_| {});
    assert_eq!((world.times("start a"), world.model.status().problem), (vec![8.], None));
}

#[test]
fn nothing_starts_until_the_services_and_the_policy_are_in_force() {
    let failed = NetworkState::Failed(Cause::new("Broken", "no"));
    for (state, reason) in
        [(NetworkState::Awaited, ""), (NetworkState::Unenforceable, "NetworkPolicyUnsupported"), (failed, "Broken")]
    {
        let mut world = World::claimed();
        world.tell(Outcome::NetworkSynced(state));
        world.apply(pod(Always, [app("a")]));
        world.pass(3600);
        assert_eq!(world.model.status().problem.unwrap_or_default().reason, reason);
        world.tell(Outcome::NetworkSynced(NetworkState::Loaded));
        assert_eq!(world.times("start a"), [3600.]);
    }
}

#[test]
fn a_disk_that_fills_under_a_running_pod_is_reported_until_it_has_room() {
    let mut world = World::running(pod(Always, [app("a")]));
    world.tell(Outcome::Inspected { disk_full: true, over_limit: None, exhausted: None });
    assert_eq!((world.model.status().problem.unwrap().reason, world.state("a")), ("DiskFull".into(), "running".into()));
    world.pass(10);
    assert_eq!(world.model.status().problem, None);
}

#[test]
fn a_spec_with_unusable_names_is_refused() {
    let world = World::running(pod(Always, [app("a")]));
    for (containers, why) in [
        (vec![], "a pod has 1 to 128 containers"),
        (vec![app("a"), app("../b")], "the container name \"../b\" is not a DNS label"),
        (vec![app("a"), app("a")], "two containers are named \"a\""),
        (vec![app("b")], "the container \"a\" cannot be removed"),
    ] {
        let spec = PodSpec { generation: 2, ..pod(Always, containers) };
        assert_eq!(world.model.check(&spec), Err(Refusal::Invalid(why.into())));
    }
}

#[test]
fn a_refusal_quotes_only_the_beginning_of_a_long_name() {
    let spec = pod(Always, [app(&"a".repeat(10_000))]);
    assert!(World::claimed().model.check(&spec).unwrap_err().to_string().len() < 200);
}

#[test]
fn an_image_volume_holds_up_only_the_containers_that_mount_it() {
    let mounts = vec![v1::Mount { volume: "data".into(), ..Default::default() }];
    let mut spec = pod(RestartPolicy::Always, [Container { mounts, ..app("reader") }, app("other")]);
    spec.volumes = vec![v1::Volume { name: "data".into(), source: app("").image.map(v1::volume::Source::Image) }];
    let mut world = World::claimed().failing("find volume/data").applying(spec);
    world.pass(2);
    assert_eq!([world.state("reader"), world.state("other")], ["ImagePullBackOff", "running"]);
    world.failing.clear();
    world.pass(20);
    assert_eq!(world.state("reader"), "running");
}

#[test]
fn only_a_pod_that_has_never_run_and_keeps_failing_is_given_up() {
    for (world, containers, is_given_up) in [
        (World::claimed().failing("find a"), vec![app("a")], true),
        (World::claimed().failing("find a"), vec![app("a"), app("b")], false),
        (World::claimed().holding("find a"), vec![app("a")], false),
    ] {
        let mut world = world.applying(PodSpec { start_timeout_seconds: 300, ..pod(Never, containers) });
        world.pass(299);
        assert!(!world.finished());
        world.pass(2);
        let reason = world.model.status().failure.map(|cause| cause.reason);
        assert_eq!((world.finished(), reason), (is_given_up, is_given_up.then(|| "StartTimeout".into())));
    }
}
