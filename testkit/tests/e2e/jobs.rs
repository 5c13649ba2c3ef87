//! Caches, and a look after a failure. Groups are tested on the simulator, and by the manual's example.

use std::time::Duration;

use serde_json::{Value, json};
use testkit::sandbox::Fault;

use crate::harness::pods::{IDLE, instance, pod, spec, with};
use crate::harness::{Cluster, TestNamespace, iam, node_agent};
use crate::volumes::{claim, mounting};

fn once(script: &str) -> Value {
    with(spec(script), json!({"restartPolicy": "Never"}))
}

fn cached(name: &str, class: &Value, keys: [&str; 2], script: &str) -> Value {
    let mut spec = with(once(&format!("cd /cache; {script}")), json!({"volumes": [{"name": "cache", "emptyDir": {}}]}));
    spec["containers"][0]["volumeMounts"] = json!([{"name": "cache", "mountPath": "/cache"}]);
    let annotations = json!({
        "solopod.io/cache-volume": "cache", "solopod.io/cache-key": keys[0], "solopod.io/cache-fallback-keys": keys[1],
    });
    with(with(pod(name, spec), class.clone()), json!({"metadata": {"annotations": annotations}}))
}

/// Returns its log, once its instance and volume are gone and its snapshot is complete.
async fn run(space: &TestNamespace, pod: Value, phase: &str) -> String {
    let name = space.apply(pod).await["metadata"]["name"].as_str().unwrap().to_owned();
    let id = instance(&space.ended(&name, phase).await);
    space.terminated(&id).await;
    settled(space, &id).await;
    space.logs(&name).await
}

async fn settled(space: &TestNamespace, instance: &str) {
    let is_settled = async || {
        let account = space.sandbox.snapshot().await.unwrap();
        let has_volume = account.volumes.values().any(|it| it.tags.values().any(|value| value == instance));
        (!has_volume && account.ebs_snapshots.values().all(|it| it.is_completed)).then_some(())
    };
    space.eventually("the end of its volume", is_settled).await;
}

#[tokio::test]
async fn a_cache_goes_from_a_pod_that_succeeded_to_its_own_service_account_alone() {
    let (space, other) = (TestNamespace::new().await, TestNamespace::new().await);
    let class = space.own_class(json!({"cache": {"sizeGiB": 1}})).await;
    let build = |name, keys, script| cached(name, &class, keys, script);
    assert_eq!(run(&space, build("first", ["main", ""], "ls -A; echo main >built"), "Succeeded").await, "");

    space
        .apply(build("cancelled", ["main", ""], "trap 'exit 0' TERM; echo half >built; touch /up; sleep 999 & wait"))
        .await;
    let id = instance(&space.ready("cancelled").await);
    space.exec("cancelled", "until [ -e /up ]; do sleep 0.1; done").await;
    space.delete("cancelled").await;
    settled(&space, &id).await;

    space.apply(json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "fork"}})).await;
    let of_fork = with(build("fork", ["main", ""], "ls -A"), json!({"spec": {"serviceAccountName": "fork"}}));
    let logs = tokio::join!(
        run(&space, build("broken", ["main", ""], "cat built; echo broken >built; exit 1"), "Failed"),
        run(&space, build("branch", ["branch", "none, main"], "cat built; echo branch >built"), "Succeeded"),
        run(&space, of_fork, "Succeeded"),
        run(&other, build("stranger", ["main", ""], "ls -A"), "Succeeded"),
    );
    assert_eq!(<[String; 4]>::from(logs), ["main\n", "main\n", "", ""]);
    let logs = tokio::join!(
        run(&space, build("main-again", ["main", ""], "cat built"), "Succeeded"),
        run(&space, build("branch-again", ["branch", "main"], "cat built"), "Succeeded"),
    );
    assert_eq!(<[String; 2]>::from(logs), ["main\n", "branch\n"]);
}

#[tokio::test]
async fn a_cache_that_is_full_or_refused_is_empty_and_cleanup_and_cost_know_the_rest() {
    let cluster = Cluster::start(&[]).await;
    let space = cluster.space().await;
    let class = space.own_class(json!({"cache": {"sizeGiB": 1}})).await;
    let build = |name, script| cached(name, &class, ["main", ""], script);
    run(&space, build("fills", "fallocate -l 930M big"), "Succeeded").await;
    assert_eq!(run(&space, build("next", "ls -A; echo next >built"), "Succeeded").await, "");
    space.warning("next", "over 90% full").await;

    let (action, code) = ("CreateVolume".into(), "VolumeLimitExceeded".into());
    let refusal = Fault::FailCall { action, code, times: 1, after_effect: false };
    cluster.inject(refusal).await.unwrap();
    assert_eq!(run(&space, build("refused", "ls -A; echo refused >built"), "Succeeded").await, "");
    space.warning("refused", "The cache is empty: the account's quota").await;

    space.apply(build("restarted", "cat built; echo restarted >built; until [ -e go ]; do sleep 0.1; done")).await;
    let id = instance(&space.ready("restarted").await);
    cluster.restart_agent(None, Duration::ZERO).await.unwrap();
    let goes_on =
        async || space.try_kubectl(&["exec", "restarted", "--", "ls"], b"").await.stdout.contains("bin").then_some(());
    space.eventually("an exec", goes_on).await;
    space.try_kubectl(&["exec", "restarted", "--", "touch", "/cache/go"], b"").await;
    space.terminated(&id).await;
    settled(&space, &id).await;
    assert_eq!(space.logs("restarted").await, "next\n");
    assert_eq!(run(&space, build("last", "cat built"), "Succeeded").await, "restarted\n");

    let is_pruned = async || (cluster.snapshot().await.unwrap().ebs_snapshots.len() == 2).then_some(());
    space.eventually("two snapshots", is_pruned).await;
    let has_row = async || node_agent(&cluster, &["cost"]).await.stdout.contains("caches").then_some(());
    space.eventually("the caches' cost", has_row).await;
    iam::assert_allows_all_calls(&cluster, &["--classes", iam::EVERY_FEATURE]).await;
    let listed = node_agent(&cluster, &["cleanup"]).await.stdout;
    assert_eq!(listed.matches(&format!("a cache of namespace {}", space.name)).count(), 2, "{listed}");
    cluster.finish_whatever_iam_says().await;
}

#[tokio::test]
async fn a_mistake_in_a_jobs_annotations_gives_a_reason_and_no_instance() {
    let space = TestNamespace::new().await;
    let class = space.own_class(json!({"cache": {"sizeGiB": 1}})).await;
    let other_volume = json!({"metadata": {"annotations": {"solopod.io/cache-volume": "other"}}});
    space.apply(with(cached("no-volume", &class, ["k", ""], IDLE), other_volume)).await;
    space.apply(cached("no-cache", &json!({}), ["k", ""], IDLE)).await;
    for (name, reason) in [("no-volume", "InvalidAnnotation"), ("no-cache", "CacheNotAllowed")] {
        let waiting = space.pod_where(name, reason, |pod| pod["status"]["reason"] == reason).await;
        assert_eq!(waiting["status"]["podIP"], Value::Null);
    }
}

async fn debug(space: &TestNamespace, pod: &str, script: &str) -> (String, u8) {
    let output =
        node_agent(&space.sandbox, &["debug", &format!("{}/{pod}", space.name), "--", "sh", "-c", script]).await;
    (output.stdout + &output.stderr, output.code)
}

#[tokio::test]
async fn a_failed_pods_files_stay_through_a_restart_until_another_pod_needs_the_room() {
    let cluster = Cluster::start(&[]).await;
    let space = cluster.space().await;
    let class = space.own_class(json!({"keepFailedFor": "1h", "maxInstances": 2, "cache": {"sizeGiB": 1}})).await;
    space.apply(claim("data", json!({}))).await;
    let failing = "echo cached >built; echo root >/core; rm /bin/wc; echo kept >/data/file; exit 3";
    let mut failed = cached("failed", &class, ["k", ""], failing);
    failed["spec"]["volumes"].as_array_mut().unwrap().push(mounting("")["volumes"][0].clone());
    failed["spec"]["containers"][0]["volumeMounts"]
        .as_array_mut()
        .unwrap()
        .push(json!({"name": "data", "mountPath": "/data"}));
    space.apply(failed).await;
    let id = instance(&space.ended("failed", "Failed").await);
    let look = "cat /cache/built /core; ls /bin/wc /data/file 2>/dev/null; echo new >/core; exit 7";
    assert_eq!(debug(&space, "failed", look).await, ("cached\nroot\n".into(), 7));

    space.apply(with(pod("successor", mounting(IDLE)), class.clone())).await;
    space.ready("successor").await;
    assert_eq!(space.exec("successor", "cat /data/file").await, "kept\n");
    assert!(debug(&space, "successor", "true").await.0.contains("has not failed"));

    cluster.restart_agent(None, Duration::ZERO).await.unwrap();
    let is_same = async || (debug(&space, "failed", look).await == ("cached\nroot\n".into(), 7)).then_some(());
    space.eventually("the files after a restart", is_same).await;

    space.apply(with(pod("waiting", spec(IDLE)), class)).await;
    space.ready("waiting").await;
    space.terminated(&id).await;
    let is_gone =
        async || debug(&space, "failed", "true").await.0.contains("cannot reach the pod's files").then_some(());
    space.eventually("a refusal", is_gone).await;
    cluster.finish().await;
}

#[tokio::test]
async fn a_kept_instance_ends_on_time_or_with_its_pod_and_a_copy_keeps_its_class() {
    let space = TestNamespace::new().await;
    let class = space.own_class(json!({"keepFailedFor": "1h"})).await;
    let is_kept = |pod: &Value| pod["metadata"]["annotations"]["solopod.io/kept-until"].is_string();
    let mut ids = Vec::new();
    for name in ["deleted", "expires"] {
        space.apply(with(pod(name, once("exit 1")), class.clone())).await;
        ids.push(instance(&space.pod_where(name, "be kept", is_kept).await));
    }
    space.kubectl(&["debug", "expires", "--copy-to=copy", "--container=main", "--", "sleep", "999"]).await;
    let copy = space.sandbox.snapshot().await;
    let copy_id = instance(&space.ready("copy").await);
    assert_eq!(copy.unwrap().instances[&ids[0]].state, testkit::ec2::InstanceState::Running);
    assert_eq!(space.sandbox.snapshot().await.unwrap().instances[&copy_id].tags["solopod.io/class"], space.name);

    space.delete("deleted").await;
    space.terminated(&ids[0]).await;
    space
        .kubectl(&[
            "patch",
            "instanceclass",
            &space.name,
            "--type=merge",
            "-p",
            r#"{"spec": {"keepFailedFor": "10s"}}"#,
        ])
        .await;
    space.terminated(&ids[1]).await;
}
