use vm_agent_proto::v1::RestartPolicy::{Always, Never};

use super::*;
use crate::runtime::Resource;

#[test]
fn an_overfull_empty_dir_evicts_with_no_grace_period() {
    let mut world = World::running(pod(Always, [app("a")]));
    world.tell(Outcome::Inspected { disk_full: false, over_limit: Some("too much".into()), exhausted: None });
    world.pass(3);
    assert_eq!(world.model.status().failure, Some(Cause::new("Evicted", "too much").into()));
    assert_eq!(world.times("kill a"), [2.]);
}

#[test]
fn a_pod_that_has_used_up_its_instance_is_evicted() {
    for (resource, name) in
        [(Resource::Memory, "memory"), (Resource::Pids, "pids"), (Resource::EphemeralStorage, "ephemeral-storage")]
    {
        let mut world = World::running(pod(Always, [app("a")]));
        world.tell(Outcome::Exhausted(resource));
        let failure = world.model.status().failure.unwrap();
        assert!(failure.message.starts_with(&format!("The node was low on resource: {name}. ")), "{failure:?}");
        assert_eq!((failure.reason.as_str(), world.times("term a")), ("Evicted", vec![0.]));
    }
}

#[test]
fn a_disk_that_an_image_fills_evicts_nobody() {
    let never_ran = World::claimed().failing("find a").applying(pod(Never, [app("a")]));
    let pulling = World::claimed().holding("find b").applying(pod(Never, [app("a"), app("b")]));
    assert_eq!(pulling.state("a"), "running");
    for mut world in [never_ran, pulling] {
        world.tell(Outcome::Exhausted(Resource::EphemeralStorage));
        assert_eq!(world.model.status().failure, None);
    }
}
