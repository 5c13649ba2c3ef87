//! The examples that use the cluster context and the mocks.

#[allow(dead_code)]
#[path = "../../../provider-core/examples/batch_executor.rs"]
mod batch_executor;
#[path = "../../../compute/examples/mock_ec2.rs"]
mod mock_ec2;

use futures::StreamExt;
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use kube::api::{ListParams, Patch, PatchParams};
use provider_core::cluster::{ClusterError, MockClusterContext, Owner};
use provider_core::pod::is_terminal;
use serde_json::json;

use crate::support::{TIMEOUT, TestNamespace, until};

#[test]
fn the_mock_ec2_example_passes() {
    mock_ec2::main().unwrap();
}

#[tokio::test]
async fn the_batch_executor_runs_every_command_and_leaves_no_pod() {
    let namespace = TestNamespace::new().await;
    namespace.grant_admin("User", "alice").await;
    let (pods, context) = (namespace.api::<Pod>(), batch_executor::context(namespace.client.clone(), &namespace.name));
    let (owner, commands) = (Owner::new("alice"), ["true", "false", "true", "true", "false"].map(String::from));
    let kubelet = until("the executor ends", async || {
        let mut unfinished = pods.list(&ListParams::default()).await.unwrap().items;
        unfinished.retain(|pod| !is_terminal(pod));
        assert!(unfinished.len() <= 2);
        for pod in unfinished {
            let succeeds = json!(pod)["spec"]["containers"][0]["command"][2] == "true";
            let patch = Patch::Merge(json!({"status": {"phase": if succeeds { "Succeeded" } else { "Failed" }}}));
            pods.patch_status(&pod.name_any(), &PatchParams::default(), &patch).await.unwrap();
        }
        false
    });
    let outcomes = tokio::select! {
        outcomes = batch_executor::execute(&context, &owner, "busybox", &commands) => outcomes.unwrap(),
        () = kubelet => unreachable!(),
    };
    assert_eq!(outcomes, ["Succeeded", "Failed", "Succeeded", "Succeeded", "Failed"]);
    assert!(pods.list(&ListParams::default()).await.unwrap().items.is_empty());
}

#[tokio::test]
async fn the_batch_executor_can_be_tested_against_the_mock_context() {
    let mut cluster = MockClusterContext::new();
    cluster.expect_watch_pods().return_once(|| Ok(futures::stream::pending().boxed()));
    cluster.expect_start().return_once(|| Err(ClusterError::NotSynced(vec!["pods: forbidden".into()])));
    cluster.expect_submit_pod().never();
    let (owner, commands) = (Owner::new("alice"), ["true".to_owned()]);
    let outcome = tokio::time::timeout(TIMEOUT, batch_executor::execute(&cluster, &owner, "busybox", &commands)).await;
    assert_eq!(outcome.unwrap().unwrap_err().to_string(), "caches did not sync in time: pods: forbidden");
}
