//! `kubectl logs`.

use tokio::io::{AsyncBufReadExt, BufReader};

use crate::node::{TestNode, Transport, with_timeout};

#[tokio::test]
async fn options_reach_the_provider_or_shape_the_text() {
    let node = TestNode::start().await;
    let (uid, time) = (&node.uid, "1970-01-01T00:00:00.000000000Z");
    assert_eq!(node.kubectl("logs p --timestamps").await.unwrap(), format!("{time} one\n{time} {uid}\n"));
    assert_eq!(node.kubectl("logs p --limit-bytes=2 --tail=5 --since-time=2020-01-02T03:04:05Z").await.unwrap(), "on");
    let options = node.provider.log_requests.lock().pop().unwrap();
    assert_eq!((options.tail_lines, options.since), (Some(5), "2020-01-02T03:04:05Z".parse().ok()));
}

#[tokio::test]
async fn a_follower_gets_lines_at_once_and_its_leaving_ends_the_stream() {
    let node = TestNode::start().await;
    let mut follower = node.spawn_kubectl(Transport::WebSocket, "logs -f p");
    let mut lines = BufReader::new(follower.stdout.take().unwrap()).lines();
    assert_eq!(with_timeout(lines.next_line()).await.unwrap().unwrap(), "one");
    assert_eq!(node.provider.open_streams(), 1);
    drop(follower);
    node.until_open_streams(0).await;
}

#[tokio::test]
async fn what_has_no_log_is_refused_in_the_kubelets_words() {
    let node = TestNode::start().await;
    for (arguments, words) in [
        ("logs p -c late", r#"container "late" in pod "p" is waiting to start: trying and failing to pull image"#),
        ("logs p --previous", r#"previous terminated container "main" in pod "p" not found"#),
    ] {
        let error = node.kubectl(arguments).await.unwrap_err();
        assert!(error.contains(&format!("(BadRequest): {words}")), "{error}");
    }
    assert_eq!(node.get("/containerLogs/{ns}/p/x").await, (404, r#"container "x" not found in pod "p""#.to_owned()));
    assert_eq!(node.get("/containerLogs/{ns}/q/main").await, (404, r#"pod "q" does not exist"#.to_owned()));
}

#[tokio::test]
async fn a_name_means_the_api_servers_pod_and_never_one_of_another_node() {
    let node = TestNode::start().await;
    node.add_pod("predecessor", |_| {});
    node.add_pod("elsewhere", |pod| {
        pod.metadata.name = Some("q".to_owned());
        pod.spec.as_mut().unwrap().node_name = Some("other".to_owned());
    });
    for _ in 0..2 {
        assert_eq!(node.get("/containerLogs/{ns}/p/main").await, (200, format!("one\n{}\n", node.uid)));
        node.provider.pods.lock().reverse();
    }
    assert_eq!(node.get("/containerLogs/{ns}/q/main").await.0, 404);
    assert!(!node.get("/pods").await.1.contains("elsewhere"));
}
