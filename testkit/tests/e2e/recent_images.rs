//! A pool that learns its class's images.

use serde_json::json;
use testkit::registry::{Image, Layer, Registry};

use crate::harness::Cluster;
use crate::harness::pods::{IDLE, instance, spec};

#[tokio::test]
async fn a_pools_next_member_has_the_layers_of_an_image_that_the_pool_does_not_name() {
    let registry = Registry::new();
    registry.push("app", "1", &Image::busybox().unwrap().layer(Layer::new().file("says", 0o644, "hello")));
    let cluster = Cluster::with_registry("own.test", registry, &["--warm", "1"]).await;
    let (space, mut spec) = (cluster.space().await, spec(IDLE));
    spec["containers"][0]["image"] = json!("own.test/app:1");
    let first = instance(&space.start("first", spec.clone()).await);

    let has_layer = async || {
        let member = cluster.launched().await.into_iter().find(|it| it.id != first)?.id;
        let look = ["sh", "-c", "cat /var/lib/solopod/images/v1/layers/*/says"];
        (cluster.exec(&member, &look).await.ok()?.stdout == "hello").then_some(member)
    };
    let member = space.eventually("a member with the layer", has_layer).await;
    assert_eq!(instance(&space.start("second", spec).await), member);
    assert_eq!(space.exec("second", "cat /says").await, "hello");
    cluster.finish().await;
}
