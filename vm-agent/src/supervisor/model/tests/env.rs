use super::*;

fn with_secret(name: &str) -> Container {
    Container { has_mutable_env: true, ..app(name) }
}

impl World {
    fn answer(&mut self, name: &str, blocked: Option<&str>) {
        let id = self.status(name).env_request.expect("there is no request").id;
        self.edit(|spec| {
            let container = spec.containers.iter_mut().find(|container| container.name == name).unwrap();
            container.env_request = id;
            container.blocked = blocked.map(|why| Cause::new("CreateContainerConfigError", why).into());
        });
    }
}

#[test]
fn a_container_after_an_init_container_waits_for_fresh_variables_however_long() {
    let mut world = World::running(pod(RestartPolicy::Never, [init("init"), with_secret("app"), app("later")]));
    assert_eq!(world.status("app").env_request, None);
    world.exit("init", 0);
    world.pass(600);
    assert_eq!(world.objects("start"), ["init"]);
    world.answer("app", None);
    assert_eq!(world.objects("start"), ["init", "app", "later"]);
    assert_eq!(world.status("app").env_request, None);
}

#[test]
fn a_first_container_asks_for_nothing_and_its_restart_waits_two_seconds_at_most() {
    let mut world = World::running(pod(RestartPolicy::Always, [with_secret("app")]));
    world.exit("app", 1);
    assert!(world.status("app").env_request.is_some());
    world.pass(5);
    assert_eq!(world.times("start app"), [0.0, 2.0]);
}

#[test]
fn an_env_file_is_read_before_each_start_and_again_while_it_lacks_a_key() {
    let reader = Container { env_file_keys: vec![v1::EnvFileKey::default()], ..app("app") };
    let mut world = World::running(pod(RestartPolicy::Always, [reader]));
    world.answer("app", Some("no such key"));
    world.pass(15);
    assert_eq!((world.state("app"), world.times("read app")), ("CreateContainerConfigError".into(), vec![0.0, 10.0]));
    world.answer("app", None);
    world.exit("app", 1);
    world.pass(60);
    assert_eq!((world.times("start app"), world.times("read app")), (vec![15.0], vec![0.0, 10.0, 15.0]));
}
