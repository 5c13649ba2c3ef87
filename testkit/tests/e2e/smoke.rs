//! A pod runs on an instance of its own, from `kubectl apply` to the instance's end.

use std::collections::BTreeSet;
use std::time::Duration;

use k8s_openapi::api::core::v1::Node;
use kube::Api;
use kube::api::DeleteParams;
use serde_json::{Value, json};
use testkit::sandbox::Fault;
use tokio::io::{AsyncBufReadExt, BufReader};

use crate::harness::pods::{IDLE, condition, container, first, instance, pod, spec, with};
use crate::harness::{Cluster, TestNamespace};

#[tokio::test]
async fn a_finished_pod_loses_its_instance_and_keeps_its_log() {
    let space = TestNamespace::new().await;
    space.apply(pod("once", spec("echo one; echo two; exit 3"))).await;
    let pod = space.ended("once", "Failed").await;
    let end = &first(&pod)["state"]["terminated"];
    assert_eq!((&end["exitCode"], &end["reason"]), (&json!(3), &json!("Error")));

    space.terminated(&instance(&pod)).await;
    assert_eq!(space.logs("once").await, "one\ntwo\n");
    assert_eq!(space.kubectl(&["logs", "once", "--tail=1"]).await, "two\n");
}

#[tokio::test]
async fn a_running_pod_has_a_full_status_and_the_address_of_its_instance() {
    let space = TestNamespace::new().await;
    let pod = space.start("idle", spec(IDLE)).await;

    let address = space.sandbox.snapshot().await.unwrap().instances[&instance(&pod)].private_ip.to_string();
    let status = &pod["status"];
    assert_eq!(status["phase"], "Running");
    assert_eq!([&status["podIP"], &status["podIPs"][0]["ip"]], [&address; 2]);
    for text in [&status["hostIP"], &status["startTime"], &first(&pod)["imageID"], &first(&pod)["containerID"]] {
        assert!(text.as_str().is_some_and(|text| !text.is_empty()), "{status:#}");
    }
    for kind in ["PodScheduled", "PodReadyToStartContainers", "Initialized", "ContainersReady"] {
        assert_eq!(condition(&pod, kind)["status"], "True", "{kind}");
    }
}

#[tokio::test]
async fn a_container_has_its_own_processes_host_name_and_files() {
    let space = TestNamespace::new().await;
    let script = "echo $$$$; hostname; ls -d /usr /etc/solopod 2>/dev/null | wc -l";
    assert_eq!(space.output("apart", spec(script)).await, "1\napart\n0\n");
}

#[tokio::test]
async fn args_without_a_command_replace_the_images_cmd() {
    let space = TestNamespace::new().await;
    let main = with(container("main", ""), json!({"command": null, "args": ["printf", "[%s]", "x y", "z"]}));
    assert_eq!(space.output("args", with(spec(""), json!({"containers": [main]}))).await, "[x y][z]");
}

#[tokio::test]
async fn deletion_stops_a_pod_gracefully_and_ends_its_instance() {
    let space = TestNamespace::new().await;
    let script = "trap 'echo stopping; exit 0' TERM; echo started; sleep 3600 & wait";
    // Longer than the harness waits, so the pod must go as soon as its container has.
    let pod = space.start("polite", with(spec(script), json!({"terminationGracePeriodSeconds": 3000}))).await;
    let mut follower = space.command(&["logs", "--follow", "polite"]).spawn().unwrap();
    let mut lines = BufReader::new(follower.stdout.take().unwrap()).lines();
    assert_eq!(lines.next_line().await.unwrap().unwrap(), "started");

    space.delete("polite").await;

    assert_eq!(lines.next_line().await.unwrap().unwrap(), "stopping");
    assert_eq!(lines.next_line().await.unwrap(), None);
    space.terminated(&instance(&pod)).await;
}

#[tokio::test]
async fn each_replica_of_a_deployment_has_an_instance_until_it_is_scaled_away() {
    let space = TestNamespace::new().await;
    let manifest = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/examples/deployment.yaml");
    space.kubectl(&["apply", "-f", manifest]).await;
    space.until("apps/v1", "Deployment", "web", "get three ready pods", |it| it["status"]["readyReplicas"] == 3).await;
    let instances: BTreeSet<_> = space.list("v1", "Pod").await.iter().map(instance).collect();
    assert_eq!(instances.len(), 3);

    space.kubectl(&["scale", "deployment/web", "--replicas=0"]).await;

    for instance in &instances {
        space.terminated(instance).await;
    }
    space.eventually("the pods to go", async || space.list("v1", "Pod").await.is_empty().then_some(())).await;
}

#[tokio::test]
async fn a_parallel_job_completes() {
    let space = TestNamespace::new().await;
    let work = json!({"completions": 3, "parallelism": 2, "template": {"spec": spec("true")}});
    space.apply(json!({"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "work"}, "spec": work})).await;
    let job =
        space.until("batch/v1", "Job", "work", "complete", |job| condition(job, "Complete")["status"] == "True").await;
    assert_eq!((&job["status"]["succeeded"], &job["status"]["failed"]), (&json!(3), &Value::Null));
}

#[tokio::test]
async fn a_missing_image_keeps_the_pod_pending_with_a_reason() {
    let space = TestNamespace::new().await;
    let main = with(container("main", "true"), json!({"image": "sandbox.test/nowhere:1"}));
    space.apply(pod("lost", with(spec(""), json!({"containers": [main]})))).await;
    let failed = |pod: &Value| {
        matches!(first(pod)["state"]["waiting"]["reason"].as_str(), Some("ErrImagePull" | "ImagePullBackOff"))
    };
    let pod = space.pod_where("lost", "report a failed pull", failed).await;
    assert_eq!(pod["status"]["phase"], "Pending");
    space.warning("lost", "sandbox.test/nowhere:1").await;
}

#[tokio::test]
async fn pods_that_cannot_run_say_why_and_cost_no_instance() {
    let cluster = Cluster::start(&[]).await;
    let space = cluster.space().await;
    let annotated =
        |name, key: &str, value| with(pod(name, spec("true")), json!({"metadata": {"annotations": {key: value}}}));
    let mut claim = with(spec("true"), json!({"nodeName": "solopod"}));
    claim["volumes"] = json!([{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}]);
    claim["containers"][0]["volumeMounts"] = json!([{"name": "data", "mountPath": "/data"}]);
    for (object, cause) in [
        (annotated("type", "compute.amazonaws.com/instance-type", "z9.colossal"), "z9.colossal"),
        (annotated("tags", "compute.amazonaws.com/tags", "{not json"), "compute.amazonaws.com/tags"),
        (pod("claim", claim), "does not exist"),
    ] {
        let name = space.apply(object).await["metadata"]["name"].as_str().unwrap().to_owned();
        space.warning(&name, cause).await;
        space.pod_where(&name, "name the cause", |pod| pod["status"].to_string().contains(cause)).await;
    }

    let labels = json!({"app": "daemon"});
    let template =
        json!({"metadata": {"labels": labels}, "spec": with(spec(IDLE), json!({"restartPolicy": "Always"}))});
    let daemons = json!({"selector": {"matchLabels": labels}, "template": template});
    space
        .apply(json!({"apiVersion": "apps/v1", "kind": "DaemonSet", "metadata": {"name": "d"}, "spec": daemons}))
        .await;
    let explained =
        |pod: &Value| pod["metadata"]["labels"]["app"] == "daemon" && pod["status"].to_string().contains("DaemonSet");
    let daemon = space.eventually("a reason", async || space.list("v1", "Pod").await.into_iter().find(explained)).await;
    assert_eq!(daemon["status"]["podIP"], Value::Null);
    space.kubectl(&["set", "env", "daemonset/d", "EDITED=1"]).await;
    space.kubectl(&["rollout", "status", "daemonset/d"]).await;

    assert_eq!(cluster.launched().await, []);
    cluster.finish().await;
}

#[tokio::test]
async fn a_restart_of_node_agent_changes_no_instance_and_restarts_no_container() {
    let cluster = Cluster::start(&[]).await;
    let space = cluster.space().await;
    let always = || with(spec(&format!("echo once; {IDLE}")), json!({"restartPolicy": "Always"}));
    let (a, b, _) =
        tokio::join!(space.start("a", always()), space.start("b", always()), space.output("done", spec("echo kept")));
    space.terminated(&instance(&space.ended("done", "Succeeded").await)).await;

    cluster.restart_agent(None, Duration::from_secs(2)).await.unwrap();

    // Once a new pod has run, the new process has synced and has had its chance to do harm.
    assert_eq!(space.output("later", spec("echo new")).await, "new\n");
    for (name, before) in [("a", a), ("b", b)] {
        assert_eq!(space.logs(name).await, "once\n");
        assert_eq!(space.exec(name, "echo alive").await, "alive\n");
        let after = space.ready(name).await;
        assert_eq!((instance(&after), first(&after)), (instance(&before), first(&before)));
    }
    assert_eq!(space.logs("done").await, "kept\n");
    assert_eq!(cluster.launched().await.len(), 4);
    cluster.finish().await;
}

#[tokio::test]
async fn a_lost_launch_reply_leaks_nothing() {
    let cluster = Cluster::start(&[]).await;
    let space = cluster.space().await;
    // More than the SDK retries by itself.
    cluster.inject(Fault::LoseReply { action: "RunInstances".into(), times: 4 }).await.unwrap();

    let pod = space.start("patient", spec(IDLE)).await;

    assert!(cluster.call_counts().await.unwrap()["RunInstances"] > 1);
    assert_eq!(cluster.audit(crate::harness::TIMEOUT).await.unwrap(), []);
    let live: Vec<_> = cluster.launched().await.into_iter().filter(|it| it.state.is_live()).map(|it| it.id).collect();
    assert_eq!(live, [instance(&pod)]);
    cluster.finish().await;
}

#[tokio::test]
async fn a_deleted_node_registers_again() {
    let cluster = Cluster::start(&[]).await;
    let space = cluster.space().await;
    let nodes = Api::<Node>::all(space.client.clone());
    let old = nodes.get("solopod").await.unwrap().metadata.uid;

    nodes.delete("solopod", &DeleteParams::default()).await.unwrap();

    space
        .eventually("a new node", async || nodes.get("solopod").await.ok().filter(|node| node.metadata.uid != old))
        .await;
    assert_eq!(space.output("after", spec("echo back")).await, "back\n");
    cluster.finish().await;
}
