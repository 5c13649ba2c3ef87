//! Submitting pods as their owners.

use std::sync::Arc;

use kube::ResourceExt;
use provider_core::cluster::{ClusterContext, ClusterError, Owner};
use serde_json::json;
use tokio::sync::Semaphore;

use crate::support::{TestNamespace, managed, names, pod, started, until, with_request_hook};

#[tokio::test]
async fn rbac_checks_the_owner_and_not_the_controller() {
    let namespace = TestNamespace::new().await;
    namespace.grant_admin("User", "alice").await;
    namespace.grant_admin("Group", "batch").await;
    let context = started(namespace.context().managed_pods(managed())).await;
    let submit = async |name, owner| context.submit_pod(pod(name, json!({"managed": "yes"})), &owner).await;

    submit("by-user", Owner::new("alice")).await.unwrap();
    submit("by-group", Owner::new("bob").group("other").group("batch")).await.unwrap();
    let refused = submit("refused", Owner::new("bob").group("other")).await.unwrap_err();
    assert_eq!(refused.status_code(), Some(403));
    assert!(provider_core::error_chain(&refused).contains(r#"User "bob" cannot create"#), "{refused:?}");
    for owner in [Owner::new(""), Owner::new(" "), Owner::new("a\nb"), Owner::new("alice").group("")] {
        assert!(matches!(submit("refused", owner).await, Err(ClusterError::Invalid(_))));
    }
    assert_eq!(names(context.managed_pods().unwrap()), ["by-group", "by-user"]);
    assert_eq!(namespace.pod("refused").await, None);
}

#[tokio::test]
async fn a_submitted_pod_shows_until_the_watch_takes_over() {
    let (namespace, watching) = (TestNamespace::new().await, Arc::new(Semaphore::new(0)));
    namespace.grant_admin("User", "alice").await;
    let gate = watching.clone();
    let client = with_request_hook(&namespace.client, move |request| {
        let gate = gate.clone();
        async move {
            if request.contains("watch=true") {
                let _ = gate.acquire().await;
            }
        }
    });
    let context = started(namespace.context_through(client).all_pods().managed_pods(managed())).await;
    let (mut job, owner) = (pod("", json!({"managed": "yes"})), Owner::new("alice"));
    job.metadata.generate_name = Some("job-".into());
    let created = context.submit_pod(job, &owner).await.unwrap();
    let name = created.name_any();
    assert!(name.starts_with("job-"), "{name}");
    let again = context.submit_pod(pod(&name, json!({})), &owner).await.unwrap_err();
    assert_eq!(again.status_code(), Some(409));
    context.submit_pod(pod("unmanaged", json!({})), &owner).await.unwrap();

    assert_eq!(context.managed_pods().unwrap(), [Arc::new(created)]);
    assert_eq!(names(context.all_pods().unwrap()), [&name, "unmanaged"]);
    assert!(context.active_managed_pods().unwrap().is_empty());

    watching.close();
    until("it is active", async || names(context.active_managed_pods().unwrap()) == [name.as_str()]).await;
    let mut changes = context.watch_pods().unwrap();
    namespace.force_delete(&name).await;
    while !context.active_managed_pods().unwrap().is_empty() {
        futures::StreamExt::next(&mut changes).await;
    }
    assert!(context.managed_pods().unwrap().is_empty());
}

#[tokio::test]
async fn annotations_are_added_to_that_pod_alone() {
    let namespace = TestNamespace::new().await;
    let (context, first) = (namespace.context().build(), namespace.create(pod("p", json!({}))).await);
    let note = |key: &str| [(key.to_owned(), "x".to_owned())].into();
    context.annotate_pod(&first, note("a")).await.unwrap();
    context.annotate_pod(&first, note("b")).await.unwrap();
    assert_eq!(namespace.pod("p").await.unwrap().annotations().keys().collect::<Vec<_>>(), ["a", "b"]);
    assert_eq!(context.annotate_pod(&first, note("not a key")).await.unwrap_err().status_code(), Some(422));

    namespace.force_delete("p").await;
    assert!(matches!(context.annotate_pod(&first, note("c")).await, Err(ClusterError::Gone(_))));
    namespace.create(pod("p", json!({}))).await;
    assert!(matches!(context.annotate_pod(&first, note("c")).await, Err(ClusterError::Gone(_))));
    for name in ["", "..", "p/status", "p?dryRun=All"] {
        assert!(matches!(context.annotate_pod(&pod(name, json!({})), note("c")).await, Err(ClusterError::Invalid(_))));
    }
}
