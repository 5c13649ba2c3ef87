//! The context's timers, on virtual time against a scripted API server.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use kube::client::Body;
use parking_lot::Mutex;
use provider_core::Clock;
use provider_core::cluster::{ClusterContext, ClusterError, ClusterIdentity, KubeContext, KubeContextBuilder, Owner};
use serde_json::{Value, json};
use tokio::time::sleep;

use crate::support::{managed, names, object, pod, started};

/// The second, the method and any grace period of each write.
type Writes = Arc<Mutex<Vec<String>>>;

/// A server whose watches are silent and whose pods never go by themselves. Each write takes a second, and the first
/// `failures` of them fail.
fn scripted(failures: usize) -> (KubeContextBuilder, Writes) {
    let (clock, writes) = (Clock::starting_at(Timestamp::UNIX_EPOCH), Writes::default());
    let log = writes.clone();
    let service = tower::service_fn(move |request: http::Request<Body>| {
        let log = log.clone();
        async move {
            let reply = |code, body: Value| {
                let body = Body::from(body.to_string().into_bytes());
                Ok::<_, Infallible>(http::Response::builder().status(code).body(body).unwrap())
            };
            let (head, body) = request.into_parts();
            if head.uri.to_string().contains("watch=true") {
                std::future::pending::<()>().await;
            } else if head.method == "GET" {
                return reply(200, json!({"metadata": {"resourceVersion": "1"}, "items": []}));
            }
            let mut body: Value = serde_json::from_slice(&body.collect_bytes().await.unwrap()).unwrap();
            let grace = body.get("gracePeriodSeconds").map(|seconds| format!(" grace {seconds}")).unwrap_or_default();
            let deletion_time = clock.now() + Duration::from_secs(30);
            log.lock().push(format!("{} {}{grace}", clock.now().as_second(), head.method));
            let fails = log.lock().len() <= failures;
            sleep(Duration::from_secs(1)).await;
            if fails {
                return reply(500, json!({"kind": "Status", "code": 500}));
            }
            if head.method == "DELETE" {
                body = json!({"metadata": {"deletionTimestamp": deletion_time, "deletionGracePeriodSeconds": 30}});
            }
            body["metadata"]["uid"] = json!("created");
            reply(200, body)
        }
    });
    let builder = KubeContext::builder(kube::Client::new(service, "default"), ClusterIdentity::new("east", "cpu"));
    (builder.clock(clock), writes)
}

fn existing(uid: &str) -> Pod {
    object(json!({"metadata": {"name": uid, "uid": uid}}))
}

fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

#[tokio::test(start_paused = true)]
async fn a_submitted_pod_shows_from_before_the_answer_for_one_minute() {
    let context = started(scripted(0).0.managed_pods(managed())).await;
    let (job, owner) = (pod("p", json!({"managed": "yes"})), Owner::new("alice"));
    let shown = || names(context.managed_pods().unwrap());
    let (created, early) = tokio::join!(biased; context.submit_pod(job.clone(), &owner), async { shown() });
    assert_eq!((created.is_ok(), early), (true, vec!["p".to_owned()]));
    sleep(seconds(58)).await;
    assert_eq!(shown(), ["p"]);
    sleep(seconds(1)).await;
    assert!(shown().is_empty());

    tokio::time::timeout(Duration::from_millis(1), context.submit_pod(job, &owner)).await.unwrap_err();
    assert!(shown().is_empty());
}

#[tokio::test(start_paused = true)]
async fn force_waits_for_the_deletion_time_the_grace_period_and_the_kill_timeout() {
    let (builder, writes) = scripted(0);
    let context = started(builder.kill_timeout(seconds(100))).await;
    context.queue_deletion(&existing("a")).unwrap();
    sleep(seconds(10_000)).await;
    assert_eq!(*writes.lock(), ["0 PATCH", "1 DELETE", "161 DELETE grace 0"]);
}

#[tokio::test(start_paused = true)]
async fn a_deletion_is_not_repeated_within_the_set_time() {
    let (builder, writes) = scripted(0);
    let context = started(builder.kill_timeout(Duration::ZERO).deletion_repeat_after(seconds(43))).await;
    for _ in 0..12 {
        context.queue_deletion(&existing("a")).unwrap();
        sleep(seconds(10)).await;
    }
    assert_eq!(*writes.lock(), ["0 PATCH", "1 DELETE", "61 DELETE grace 0", "110 PATCH", "111 DELETE"]);
}

#[tokio::test(start_paused = true)]
async fn failures_are_retried_ever_more_slowly() {
    let (builder, writes) = scripted(3);
    let context = started(builder).await;
    context.queue_deletion(&existing("a")).unwrap();
    sleep(seconds(60)).await;
    let writes = writes.lock();
    let parsed: Vec<(u8, _)> =
        writes.iter().filter_map(|it| it.split_once(' ')).map(|(at, verb)| (at.parse().unwrap(), verb)).collect();
    let is_slowing =
        matches!(parsed[..], [(0, "PATCH"), (1..=2, "PATCH"), (4..=5, "PATCH"), (8..=10, "PATCH"), (9..=11, "DELETE")]);
    assert!(is_slowing, "{writes:?}");
}

#[tokio::test(start_paused = true)]
async fn the_queue_is_bounded_in_concurrency_and_size() {
    let (builder, writes) = scripted(0);
    let context = started(builder.deletion_concurrency(2).deletion_capacity(4)).await;
    for uid in ["a", "b", "c", "d", "a"] {
        context.queue_deletion(&existing(uid)).unwrap();
    }
    assert!(matches!(context.queue_deletion(&existing("e")), Err(ClusterError::QueueFull(4))));
    sleep(seconds(60)).await;
    let times: Vec<_> = writes.lock().iter().map(|write| write[..1].to_owned()).collect();
    assert_eq!(times, ["0", "0", "1", "1", "2", "2", "3", "3"]);
}

#[tokio::test(start_paused = true)]
async fn nothing_is_sent_after_a_stop_or_a_drop() {
    for is_stopped in [true, false] {
        let (builder, writes) = scripted(usize::MAX);
        let context = started(builder).await;
        context.queue_deletion(&existing("a")).unwrap();
        sleep(seconds(1)).await;
        if is_stopped {
            context.stop().await;
            assert!(matches!(context.queue_deletion(&existing("b")), Err(ClusterError::NotRunning)));
        } else {
            drop(context);
        }
        sleep(seconds(1000)).await;
        assert_eq!(*writes.lock(), ["0 PATCH"]);
    }
}
