use super::*;

fn sized(cpu_limit_millis: u64, memory_limit_bytes: u64) -> Option<v1::Resources> {
    Some(v1::Resources { cpu_limit_millis, memory_limit_bytes, ..Default::default() })
}

fn server() -> PodSpec {
    pod(
        RestartPolicy::OnFailure,
        [Container { resources: sized(100, 64), restart_on_memory_resize: true, ..app("app") }],
    )
}

#[test]
fn a_resize_restarts_only_if_the_policy_of_a_changed_resource_says_so() {
    let mut world = World::running(server());
    world.edit(|spec| spec.containers[0].resources = sized(200, 64));
    assert_eq!((world.objects("resize"), world.status("app").resources), (vec!["app"], sized(200, 64)));

    world.edit(|spec| spec.containers[0].resources = sized(200, 128));
    assert_eq!((world.objects("term"), world.status("app").resources), (vec!["app"], sized(200, 64)));
    world.exit("app", 0);
    let status = world.status("app");
    assert_eq!((status.restart_count, status.resources, world.objects("resize").len()), (1, sized(200, 128), 1));
}

#[test]
fn a_failed_resize_is_shown_and_tried_again_until_it_is_taken_back() {
    let mut world = World::running(server()).failing("resize app");
    world.edit(|spec| spec.containers[0].resources = sized(50, 64));
    world.pass(5);
    let status = world.status("app");
    assert_eq!((&*status.resize_error, status.resources), ("no", sized(100, 64)));
    world.edit(|spec| spec.containers[0].resources = sized(100, 64));
    world.pass(5);
    assert_eq!((&*world.status("app").resize_error, world.times("resize app")), ("", vec![0.0, 2.0, 4.0]));
}

#[test]
fn a_run_that_an_older_agent_started_is_resized_too() {
    let mut world = World::running(server());
    world.model.live("app").unwrap().launch.allocation = None;
    world.settle();
    world.edit(|spec| spec.containers[0].resources = sized(200, 64));
    assert_eq!(world.objects("resize"), ["app"]);
}
