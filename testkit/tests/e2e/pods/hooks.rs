//! postStart and preStop hooks, and grace periods.

use std::time::Duration;

use serde_json::{Value, json};
use tokio::time::Instant;

use super::support::*;
use crate::harness::TestNamespace;
use crate::harness::pods::{IDLE, container, pod};

#[tokio::test]
async fn exec_hooks_run_after_the_start_and_before_the_stop() {
    let space = TestNamespace::new().await;
    let hooks = json!({"postStart": run("echo started > /tmp/notes"), "preStop": run("sleep 0.5; echo stopping >> /tmp/notes")});
    let script = "trap 'xargs < /tmp/notes; exit 0' TERM; echo up; sleep 3600 & wait";
    let main = shell("main", script, json!({"lifecycle": hooks}));
    space.start("hooked", spec_of([main], json!({"terminationGracePeriodSeconds": AGES}))).await;
    assert_eq!(space.exec("hooked", "cat /tmp/notes").await, "started\n");
    let mut log = space.follow("hooked", "main");
    assert_eq!(log.line().await, "up");

    space.delete("hooked").await;

    assert_eq!(log.line().await, "started stopping");
}

#[tokio::test]
async fn http_hooks_reach_their_server() {
    let space = TestNamespace::new().await;
    let listens = json!({"tcpSocket": {"port": 8080}, "periodSeconds": 1, "failureThreshold": AGES});
    let server = shell("server", &web_server(8080), json!({"restartPolicy": "Always", "startupProbe": listens}));
    let get = |path| json!({"httpGet": {"port": 8080, "path": path}});
    let main = shell("main", IDLE, json!({"lifecycle": {"postStart": get("/hello"), "preStop": get("/goodbye")}}));
    space
        .start("caller", spec_of([main], json!({"initContainers": [server], "terminationGracePeriodSeconds": AGES})))
        .await;
    let mut log = space.follow("caller", "server");
    while !log.line().await.ends_with("url:/hello") {}

    space.delete("caller").await;

    assert_holds(&log.finish().await.1, "url:/goodbye");
}

#[tokio::test]
async fn a_failed_post_start_hook_kills_its_container() {
    let space = TestNamespace::new().await;
    let main = shell("main", "sleep 3600; true", json!({"lifecycle": {"postStart": run("exit 4")}}));
    space.apply(pod("unlucky", spec_of([main], json!({})))).await;
    assert_eq!(end(&space.ended("unlucky", "Failed").await, "main")["exitCode"], 137);
    space.warning("unlucky", "PostStartHook failed").await;
}

#[tokio::test]
async fn a_sleep_hook_delays_a_stop_within_the_grace_period_and_only_for_a_running_container() {
    let space = TestNamespace::new().await;
    let sleeper = |script, seconds: u64| {
        let main = shell("main", script, json!({"lifecycle": {"preStop": {"sleep": {"seconds": seconds}}}}));
        spec_of([main, container("other", IDLE)], json!({"terminationGracePeriodSeconds": AGES}))
    };
    let waits = async {
        space.start("waits", sleeper(IDLE, 3)).await;
        let began = Instant::now();
        space.delete("waits").await;
        assert!(began.elapsed() >= Duration::from_secs(3));
    };
    let is_cut = async {
        space.start("cut", sleeper(IDLE, AGES)).await;
        space.kubectl(&["delete", "pod", "cut", "--grace-period=2"]).await;
    };
    let is_skipped = async {
        space.apply(pod("skipped", sleeper("true", AGES))).await;
        space.pod_where("skipped", "exit", |pod| end(pod, "main").is_object() && is_running(pod, "other")).await;
        space.delete("skipped").await;
    };
    tokio::join!(waits, is_cut, is_skipped);
    assert_eq!(space.list("v1", "Pod").await, [] as [Value; 0]);
}
