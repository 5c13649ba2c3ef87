use std::convert::Infallible;
use std::time::Duration;

use http::{Method, Request, Response};
use kube::client::Body;
use serde_json::{Value, json};

use super::*;

/// Sends what is queued to a server that answers with `codes` and then with 200, and returns its requests.
async fn requests_of(codes: &[u16], record: impl FnOnce(&Recorder)) -> Vec<(Method, Value)> {
    let requests = Arc::new(Mutex::new(Vec::new()));
    let (seen, codes) = (requests.clone(), codes.to_vec());
    let service = tower::service_fn(move |request: Request<Body>| {
        let (seen, codes) = (seen.clone(), codes.clone());
        async move {
            let method = request.method().clone();
            let body = serde_json::from_slice(&request.into_body().collect_bytes().await.unwrap()).unwrap();
            let code = codes.get(seen.lock().len()).copied().unwrap_or(200);
            seen.lock().push((method, body));
            let reply = Body::from(json!({ "code": code }).to_string().into_bytes());
            Ok::<_, Infallible>(Response::builder().status(code).body(reply).unwrap())
        }
    });
    let recorder = Recorder::new(Client::new(service, "default"), "test", Clock::default());
    record(&recorder);
    tokio::time::timeout(Duration::from_secs(600), recorder.run()).await.unwrap_err();
    std::mem::take(&mut *requests.lock())
}

fn warn(recorder: &Recorder, object: &str, reason: &str) {
    let object = ObjectReference { name: Some(object.into()), ..ObjectReference::default() };
    recorder.record(object, EventKind::Warning, Cause::new(reason, "é".repeat(2000)));
}

#[tokio::test(start_paused = true)]
async fn a_repeat_raises_the_count_and_outlives_the_expiry_of_its_event() {
    let requests = requests_of(&[500, 200, 200, 404], |recorder| (0..3).for_each(|_| warn(recorder, "a", "R"))).await;
    let summary: Vec<_> = requests.iter().map(|(method, body)| format!("{method} {}", body["count"])).collect();
    assert_eq!(summary, ["POST 1", "POST 1", "PATCH 2", "PATCH 3", "POST 3"]);
    assert_eq!(requests[0].1["message"].as_str().unwrap().len(), MAX_MESSAGE_BYTES);
}

#[tokio::test(start_paused = true)]
async fn a_flood_silences_neither_other_reasons_nor_other_objects() {
    let requests = requests_of(&[], |recorder| {
        (0..500).for_each(|_| warn(recorder, "a", "Unhealthy"));
        (0..500).for_each(|index| warn(recorder, "a", &format!("Reason{index}")));
        warn(recorder, "b", "Unhealthy");
    })
    .await;
    let (of_b, of_a): (Vec<_>, Vec<_>) = requests.iter().partition(|(_, body)| body["involvedObject"]["name"] == "b");
    assert_eq!((of_a.len(), of_b.len()), (100, 1));
    assert_eq!(of_a[25].1["reason"], "Reason0");
}

#[tokio::test(start_paused = true)]
async fn an_event_that_must_be_retried_does_not_hold_up_all_others() {
    let requests =
        requests_of(&[500], |recorder| (0..20).for_each(|name| warn(recorder, &name.to_string(), "R"))).await;
    assert_eq!(requests.len(), 21);
    assert_ne!(requests[0].1["involvedObject"], requests[1].1["involvedObject"]);
}

#[tokio::test(start_paused = true)]
async fn a_backlog_of_normal_events_leaves_room_for_warnings() {
    let requests = requests_of(&[], |recorder| {
        for uid in 0..2 * MAX_QUEUED_PER_SHARD {
            let object = ObjectReference { name: Some("a".into()), uid: Some(uid.to_string()), ..Default::default() };
            recorder.record(object, EventKind::Normal, Cause::new("Started", ""));
        }
        warn(recorder, "a", "Failed");
    })
    .await;
    assert_eq!(requests.len(), MAX_QUEUED_PER_SHARD - KEPT_FOR_WARNINGS + 1);
    assert_eq!(requests.last().unwrap().1["reason"], "Failed");
}

#[tokio::test(start_paused = true)]
async fn events_wait_only_while_priority_requests_are_at_their_limit() {
    for (permits, sent) in [(0, 0), (1, 1)] {
        let requests = requests_of(&[], |recorder| {
            recorder.yield_to(ConcurrencyLimit::new(permits));
            warn(recorder, "a", "R");
        })
        .await;
        assert_eq!(requests.len(), sent);
    }
}
