//! Other providers than that of branches.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use async_trait::async_trait;
use eni::vpc_cni::CniNode;
use k8s_openapi::api::core::v1::Pod;
use kube::core::Selector;
use kube::{Api, ResourceExt};
use provider_core::events::Recorder;
use provider_core::node::{
    InstanceDetails, ManagedNode, NodeError, NodeManager, NodeManagerSettings, ResourceError, ResourceProvider, Support,
};
use provider_core::{Clock, PodUid};
use serde_json::json;
use tokio_util::task::AbortOnDropHandle;

use crate::own_resource_provider;
use crate::world::World;

const WIDGET: &str = "example.com/widget";

/// Fails to initialise until it is repaired, and never ends an allocation.
#[derive(Default)]
struct Widgets {
    is_repaired: AtomicBool,
    is_allocating: AtomicBool,
}

#[async_trait]
impl ResourceProvider for Widgets {
    fn resource(&self) -> &'static str {
        WIDGET
    }

    fn supports(&self, instance: &InstanceDetails) -> Support {
        if instance.instance_type == "m5.large" { Support::Yes } else { Support::UnknownType }
    }

    async fn initialise(&self, _: &ManagedNode) -> Result<(), ResourceError> {
        if self.is_repaired.load(SeqCst) { Ok(()) } else { Err(ResourceError::other("out of widgets")) }
    }

    async fn deinitialise(&self, _: &ManagedNode) -> Result<(), ResourceError> {
        Ok(())
    }

    fn capacity(&self, _: &ManagedNode) -> u32 {
        1
    }

    async fn allocate(&self, _: &ManagedNode, _: &Pod, _: u32) -> Result<(), ResourceError> {
        self.is_allocating.store(true, SeqCst);
        std::future::pending().await
    }

    async fn release(&self, _: &ManagedNode, _: &PodUid) -> Result<(), ResourceError> {
        Ok(())
    }
}

#[tokio::test]
async fn a_node_is_rolled_back_and_retried_when_its_second_provider_fails() {
    let (world, widgets) = (World::new().await, Arc::new(Widgets::default()));
    let running = world.start_with(|controller| controller.provider(widgets.clone()));
    world.add_node("a").await;
    world.add_pod("web", "a", 1).await;
    assert!(world.event("a", "NodeResourcesFailed").await.contains("example.com/widget: out of widgets"));
    assert_eq!(running.handle.nodes().node(&world.node_name("a")), None);
    assert_eq!((world.capacity("a").await, world.annotation("web").await), (json!(null), None));
    let state = async || running.handle.nodes().node_state(&world.node_name("a")).unwrap();
    let failed = world.until("the error", state, |it| it.error.is_some()).await;
    assert!(failed.is_managed && !failed.is_ready());
    let Some(NodeError::Initialise(errors)) = failed.error.as_deref() else { panic!("{failed:?}") };
    assert!(matches!(errors.0[..], [(WIDGET, ResourceError::Other(_))]), "{errors}");
    widgets.is_repaired.store(true, SeqCst);
    world.await_capacity("a", json!("9")).await;
    world.until("no error", state, |it| it.is_ready() && it.error.is_none()).await;
    world.entries("web").await;
    assert_eq!(world.made("trunk").len(), 1);
}

#[tokio::test]
async fn the_health_check_fails_when_work_is_stuck() {
    let (world, widgets) = (World::new().await, Arc::new(Widgets { is_repaired: true.into(), ..Widgets::default() }));
    let mut settings = NodeManagerSettings::default();
    settings.stuck_after = Duration::from_millis(200);
    let recorder = Recorder::new(world.client.clone(), "test", Clock::default());
    let manager = NodeManager::without_ec2(world.own_client(), recorder, settings);
    let handle = manager.handle();
    let _running = AbortOnDropHandle::new(tokio::spawn(manager.provider(widgets.clone()).run()));
    world.add_node("a").await;
    handle.health().unwrap();
    world.add_pod_requesting("stuck", "a", WIDGET, 1).await;
    let health = world.until("a failed check", async || handle.health(), Result::is_err).await;
    assert!(widgets.is_allocating.load(SeqCst) && health.unwrap_err().to_string().contains("work on a pod"));
}

#[tokio::test]
async fn the_example_hands_out_seats_across_a_restart() {
    const SEAT: &str = "example.com/seat";
    let world = World::new().await;
    let start = || AbortOnDropHandle::new(tokio::spawn(own_resource_provider::serve(world.own_client())));
    let seats = async |pod: &str| {
        let look = async || world.pods().get(pod).await.unwrap().annotations().get(SEAT).cloned();
        world.until("seats", look, Option::is_some).await.unwrap()
    };
    let first = start();
    let labels = json!({"example.com/licensed": "true", "vpc.amazonaws.com/has-trunk-attached": null});
    world.add_node_with("a", "m5.large", json!({"metadata": {"labels": labels}})).await;
    world.add_pod_requesting("three", "a", SEAT, 3).await;
    assert_eq!(seats("three").await, "[1,2,3]");
    drop(first);
    let _second = start();
    world.add_pod_requesting("one", "a", SEAT, 1).await;
    assert_eq!(seats("one").await, "[4]");
    world.add_pod_requesting("two", "a", SEAT, 2).await;
    world.delete_pod("three").await;
    assert_eq!(seats("two").await, "[1,2]");
}

#[tokio::test]
async fn a_node_of_a_type_that_one_provider_does_not_know_is_served_by_the_others() {
    let world = World::new().await;
    let _running = world.start_with(|controller| controller.provider(Arc::new(Widgets::default())));
    world.add_node_with("a", "m5.xlarge", json!({})).await;
    assert!(world.event("a", "UnsupportedInstanceType").await.ends_with("m5.xlarge is unknown"));
    world.await_capacity("a", json!("18")).await;
}

#[tokio::test]
async fn a_node_selector_replaces_the_default_label_and_no_cni_node_is_created() {
    let world = World::new().await;
    world.add_node("default").await;
    let labels = json!({"tier": "web", "vpc.amazonaws.com/has-trunk-attached": null});
    world.add_node_with("web", "m5.large", json!({"metadata": {"labels": labels}})).await;
    for (selector, chosen, other) in
        [(None, "default", "web"), (Some(Selector::from_iter([("tier", "web")])), "web", "default")]
    {
        let recorder = Recorder::new(world.client.clone(), "test", Clock::default());
        let mut manager = NodeManager::without_ec2(world.own_client(), recorder, NodeManagerSettings::default());
        if let Some(selector) = selector {
            manager = manager.node_selector(selector);
        }
        let (handle, widgets) =
            (manager.handle(), Arc::new(Widgets { is_repaired: true.into(), ..Widgets::default() }));
        let _running = AbortOnDropHandle::new(tokio::spawn(manager.provider(widgets).run()));
        let state = |short| handle.node_state(&world.node_name(short));
        let node = world.until("a ready node", async || state(chosen)?.initialised, Option::is_some).await.unwrap();
        assert_eq!((&*node.instance.instance_type, node.subnet), ("m5.large", None));
        assert!(!state(other).unwrap().is_managed);
        let cni_node = Api::<CniNode>::all(world.client.clone()).get_opt(&node.name).await.unwrap();
        assert!(cni_node.is_none());
    }
}
