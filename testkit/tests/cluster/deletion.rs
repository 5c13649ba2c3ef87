//! Queued and conditional deletion.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use provider_core::Clock;
use provider_core::cluster::{ClusterContext, ClusterError, DELETION_MARK, DeleteCondition};
use serde_json::json;

use crate::support::{TestNamespace, pod, started, until, with_request_hook};

async fn grace(namespace: &TestNamespace, name: &str) -> Option<i64> {
    namespace.pod(name).await.unwrap().metadata.deletion_grace_period_seconds
}

#[tokio::test]
async fn a_queued_pod_is_marked_and_gets_its_own_grace_period() {
    let namespace = TestNamespace::new().await;
    let context = started(namespace.context()).await;
    context.queue_deletion(&namespace.create(pod("p", json!({}))).await).unwrap();
    until("it is deleted", async || grace(&namespace, "p").await.is_some()).await;
    assert_eq!(grace(&namespace, "p").await, Some(600));
    namespace.pod("p").await.unwrap().annotations()[DELETION_MARK].parse::<jiff::Timestamp>().unwrap();
    assert!(matches!(context.queue_deletion(&pod("p", json!({}))), Err(ClusterError::Invalid(_))));
}

#[tokio::test]
async fn a_pod_that_stays_is_force_deleted() {
    let (namespace, mut stubborn) = (TestNamespace::new().await, pod("p", json!({})));
    stubborn.spec.as_mut().unwrap().termination_grace_period_seconds = Some(1);
    let context = started(namespace.context().kill_timeout(Duration::ZERO)).await;
    context.queue_deletion(&namespace.create(stubborn).await).unwrap();
    until("it has gone", async || namespace.pod("p").await.is_none()).await;
}

#[tokio::test]
async fn a_later_pod_of_the_same_name_is_never_hit() {
    let namespace = TestNamespace::new().await;
    let unmarked = namespace.create(pod("p", json!({}))).await;
    namespace.force_delete("p").await;
    let mut marked = namespace.create(pod("p", json!({}))).await;
    marked.annotations_mut().insert(DELETION_MARK.into(), String::new());
    namespace.force_delete("p").await;
    let later = namespace.create(pod("p", json!({}))).await;

    // With room for one, the queue takes the next pod only when it has finished with the last.
    let context = started(namespace.context().deletion_capacity(1).deletion_repeat_after(Duration::ZERO)).await;
    for earlier in [&unmarked, &marked, &unmarked] {
        until("the queue has room", async || context.queue_deletion(earlier).is_ok()).await;
        context.delete_pod_if(earlier, DeleteCondition::new(|_| true)).await.unwrap();
    }
    assert_eq!(namespace.pod("p").await, Some(later));
}

#[tokio::test]
async fn the_condition_sees_the_pod_as_it_is_now() {
    let namespace = TestNamespace::new().await;
    let (context, stale) = (namespace.context().build(), namespace.create(pod("p", json!({"keep": "no"}))).await);
    let is_unwanted = |pod: &Pod| pod.labels()["keep"] == "no" && pod.annotations().contains_key(DELETION_MARK);
    namespace.patch_pod("p", json!({"metadata": {"labels": {"keep": "yes"}}})).await;
    let outcome = context.delete_pod_if(&stale, DeleteCondition::new(is_unwanted)).await;
    assert!(matches!(outcome, Err(ClusterError::ConditionNotMet(_))), "{outcome:?}");
    assert_eq!(grace(&namespace, "p").await, None);

    namespace.patch_pod("p", json!({"metadata": {"labels": {"keep": "no"}}})).await;
    context.delete_pod_if(&stale, DeleteCondition::new(is_unwanted).at_tested_version()).await.unwrap();
    assert_eq!(grace(&namespace, "p").await, Some(600));
    context.delete_pod_if(&stale, DeleteCondition::new(is_unwanted)).await.unwrap();
    assert_eq!(grace(&namespace, "p").await, Some(600));

    let next_day = Clock::starting_at(jiff::Timestamp::now() + Duration::from_hours(24));
    namespace.context().clock(next_day).build().delete_pod_if(&stale, DeleteCondition::new(is_unwanted)).await.unwrap();
    assert_eq!(namespace.pod("p").await, None);
    context.delete_pod_if(&stale, DeleteCondition::new(|_| false)).await.unwrap();
}

#[tokio::test]
async fn a_change_after_the_test_is_a_conflict_if_the_version_is_pinned() {
    let namespace = TestNamespace::new().await;
    let (other_writer, changes) = (namespace.clone(), Arc::new(AtomicUsize::new(0)));
    let client = with_request_hook(&namespace.client, move |request| {
        let (other_writer, change) = (other_writer.clone(), changes.fetch_add(1, Ordering::Relaxed).to_string());
        async move {
            if request.starts_with("DELETE") {
                other_writer.patch_pod("p", json!({"metadata": {"labels": {"change": change}}})).await;
            }
        }
    });
    let (context, target) = (namespace.context_through(client).build(), namespace.create(pod("p", json!({}))).await);
    let outcome = context.delete_pod_if(&target, DeleteCondition::new(|_| true).at_tested_version()).await;
    assert!(matches!(outcome, Err(ClusterError::Conflict(_))), "{outcome:?}");
    assert_eq!(grace(&namespace, "p").await, None);
    context.delete_pod_if(&target, DeleteCondition::new(|_| true)).await.unwrap();
    assert_eq!(grace(&namespace, "p").await, Some(600));
}
