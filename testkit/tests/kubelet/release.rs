//! Nodes that change hands between releases. The API server is a script, so that minutes can pass.

use std::convert::Infallible;
use std::time::Duration;

use kube::client::Body;
use provider_core::VirtualNode;
use provider_core::kubelet::{NodeChange, ReleaseNodes};
use serde_json::json;
use tokio::time::{Instant, timeout};

/// A cluster with the Node `old` of the release `blue`, whose Lease is renewed for this long.
fn cluster(alive_for: Duration) -> kube::Client {
    let start = Instant::now();
    let answer = move |request: http::Request<Body>| async move {
        let node = json!({ "metadata": { "name": "old", "annotations": { "solopod.io/release": "blue" } } });
        let version = start.elapsed().min(alive_for).as_secs().to_string();
        let (code, body) = match request.uri().path() {
            "/api/v1/nodes" => (200, json!({ "metadata": {}, "items": [node] })),
            "/api/v1/nodes/old" => (200, node),
            path if path.ends_with("/leases/old") => (200, json!({ "metadata": { "resourceVersion": version } })),
            _ => (404, json!({ "status": "Failure", "reason": "NotFound", "code": 404 })),
        };
        Ok::<_, Infallible>(
            http::Response::builder().status(code).body(Body::from(body.to_string().into_bytes())).unwrap(),
        )
    };
    kube::Client::new(tower::service_fn(answer), "default")
}

#[tokio::test(start_paused = true)]
async fn another_releases_node_is_abandoned_only_when_its_lease_has_lapsed_and_before_its_pods_are_evicted() {
    let hour = Duration::from_hours(1);
    for (configured, least, most) in [("old", 25, 40), ("renamed", 170, 240)] {
        let nodes = ReleaseNodes::read(cluster(hour), "green", &[VirtualNode::new(configured)]).await;
        let start = Instant::now();
        let change = timeout(2 * hour, nodes.changed()).await.unwrap();
        assert_eq!(change, NodeChange::Abandoned { node: "old".into(), release: "blue".into() });
        assert!((least..most).contains(&(start.elapsed() - hour).as_secs()), "{configured}: {:?}", start.elapsed());
    }
}
