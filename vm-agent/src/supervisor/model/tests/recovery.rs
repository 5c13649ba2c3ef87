use super::RestartPolicy::{Always, Never, OnFailure};
use super::*;

impl World {
    fn restart_agent(&mut self) {
        self.model = PodModel::new(self.model.record().clone(), Some(PodSpec::clone(self.model.spec())));
        self.model.resume(false);
        self.pending.clear();
        self.actions.clear();
    }

    /// Returns the spec, which the agent no longer has.
    fn reboot(&mut self) -> PodSpec {
        let spec = PodSpec::clone(self.model.spec());
        self.model = PodModel::new(self.model.record().durable(), None);
        for (container, history) in self.model.record().containers.clone() {
            let outcome = match history.live() {
                Some(run) => Outcome::Ended { run: run_id(&container, run), end: End::lost(self.now) },
                None => Outcome::NotStarted { container, failure: StartFailure::Lost },
            };
            self.model.observe(outcome, self.now);
        }
        self.model.resume(true);
        self.held.clear();
        self.actions.clear();
        self.tell(Outcome::NetworkSynced(NetworkState::Loaded));
        spec
    }
}

#[test]
fn a_restart_of_the_agent_changes_no_status_and_repeats_no_hook() {
    let server =
        Container { post_start: action(), startup_probe: Some(probe()), readiness_probe: Some(probe()), ..app("a") };
    let mut world = World::running(pod(Always, [init("i"), server]));
    world.exit("i", 0);
    let before = world.model.status();
    world.restart_agent();
    assert_eq!(world.model.status(), before);
    world.settle();
    assert_eq!(world.actions, [(0., "sync".into()), (0., "Readiness a".into())]);
}

#[test]
fn a_restart_of_the_agent_keeps_the_back_off_and_the_grace_period() {
    let mut world = World::running(pod(Always, [app("a")]));
    world.exit("a", 1);
    world.exit("a", 1);
    world.restart_agent();
    world.settle();
    world.pass(10);
    assert_eq!(world.times("start a"), [10.]);

    world.stop(20);
    world.restart_agent();
    world.settle();
    world.pass(20);
    assert_eq!((world.times("term a"), world.times("kill a")), (vec![], vec![30.]));
}

#[test]
fn a_reboot_restarts_what_the_policy_restarts_and_init_containers_first() {
    for (policy, starts) in [(Always, &["i", "s", "a", "b"][..]), (OnFailure, &["i", "s", "b"]), (Never, &[])] {
        let mut world = World::running(pod(policy, [init("i"), sidecar("s"), app("a"), app("b")]));
        world.exit("i", 0);
        world.exit("a", 0);
        let spec = world.reboot();
        assert_eq!(
            (world.model.status().generation, world.state("b"), world.finished()),
            (0, "exit 137".into(), false)
        );

        world.apply(spec);
        if policy != Never {
            assert_eq!(world.objects("start"), ["i"]);
            assert_eq!(world.state("i"), if policy == Always { "running" } else { "exit 0" });
            world.exit("i", 0);
        }
        assert_eq!((world.objects("start"), world.finished()), (starts.to_vec(), policy == Never), "{policy:?}");
    }
}

#[test]
fn a_run_once_container_that_may_have_started_is_not_run_again() {
    let mut world = World::claimed().holding("start a").applying(pod(Never, [app("a")]));
    let spec = world.reboot();
    world.apply(spec);
    assert_eq!((world.objects("start"), world.state("a"), world.finished()), (vec![], "exit 137".into(), true));
}

#[test]
fn a_finished_pod_stays_finished() {
    let mut world = World::running(pod(OnFailure, [init("i"), app("a")]));
    world.exit("i", 0);
    world.exit("a", 0);
    let spec = world.reboot();
    world.apply(spec);
    assert_eq!((world.actions.len(), world.finished(), world.state("i")), (0, true, "exit 0".into()));
}
