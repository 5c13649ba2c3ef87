//! The Job controller gets from a pod's status what it needs.

use std::collections::BTreeSet;

use k8s_openapi::api::core::v1::Pod;
use kube::Api;
use kube::api::EvictParams;
use serde_json::{Value, json};

use super::support::*;
use crate::harness::TestNamespace;
use crate::harness::pods::{condition, is_ready, spec, with};

fn job(pod: Value, fields: Value) -> Value {
    let spec = with(json!({"template": {"spec": pod}}), fields);
    json!({"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "work"}, "spec": spec})
}

async fn outcome(space: &TestNamespace, kind: &str) -> Value {
    space
        .until("batch/v1", "Job", "work", &format!("become {kind}"), |job| condition(job, kind)["status"] == "True")
        .await
}

#[tokio::test]
async fn a_job_that_fails_once_is_restarted_in_place() {
    let space = TestNamespace::new().await;
    let script = "test -e /kept/tried || { touch /kept/tried; exit 1; }";
    let main = shell("main", script, json!({"volumeMounts": [mount("kept", "/kept")]}));
    space
        .apply(job(spec_of([main], json!({"restartPolicy": "OnFailure", "volumes": [empty_dir("kept")]})), json!({})))
        .await;
    outcome(&space, "Complete").await;
    assert_eq!(space.list("v1", "Pod").await.iter().map(|pod| restarts(pod, "main")).collect::<Vec<_>>(), [1]);
}

#[tokio::test]
async fn an_exit_code_can_fail_a_job_early() {
    let space = TestNamespace::new().await;
    let rule = json!({"action": "FailJob", "onExitCodes": {"operator": "In", "values": [42]}});
    space.apply(job(spec("exit 42"), json!({"backoffLimit": 6, "podFailurePolicy": {"rules": [rule]}}))).await;
    let job = outcome(&space, "Failed").await;
    assert_eq!(
        (&condition(&job, "Failed")["reason"], &job["status"]["failed"]),
        (&json!("PodFailurePolicy"), &json!(1))
    );
}

#[tokio::test]
async fn an_evicted_pod_is_replaced_and_not_counted() {
    let space = TestNamespace::new().await;
    let script = "trap 'exit 1' TERM; until test -e /tmp/done; do sleep 0.2; done";
    let rule = json!({"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]});
    space.apply(job(spec(script), json!({"backoffLimit": 0, "podFailurePolicy": {"rules": [rule]}}))).await;
    let ready_besides = async |other: &str| {
        let names = async || {
            let pods = space.list("v1", "Pod").await.into_iter().filter(is_ready);
            pods.map(|pod| text(&pod["metadata"]["name"]).to_owned()).find(|name| name != other)
        };
        space.eventually("a ready pod", names).await
    };
    let evicted = ready_besides("").await;

    Api::<Pod>::namespaced(space.client.clone(), &space.name).evict(&evicted, &EvictParams::default()).await.unwrap();

    space.try_kubectl(&["exec", &ready_besides(&evicted).await, "--", "touch", "/tmp/done"], b"").await;
    assert_eq!(outcome(&space, "Complete").await["status"]["failed"], Value::Null);
}

#[tokio::test]
async fn each_pod_of_an_indexed_job_knows_its_index() {
    let space = TestNamespace::new().await;
    let indexed = json!({"completionMode": "Indexed", "completions": 2, "parallelism": 2});
    space.apply(job(spec("echo $JOB_COMPLETION_INDEX `hostname`"), indexed)).await;
    outcome(&space, "Complete").await;
    let logs = space.kubectl(&["logs", "--selector=job-name=work"]).await;
    assert_eq!(logs.lines().collect::<BTreeSet<_>>(), ["0 work-0", "1 work-1"].into());
}
