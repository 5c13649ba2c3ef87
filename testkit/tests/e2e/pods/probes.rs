//! Startup, readiness and liveness probes.
//!
//! A probe that must pass or fail on demand looks for `/etc/passwd`, which each new run has again.

use serde_json::{Value, json};

use super::support::*;
use crate::harness::TestNamespace;
use crate::harness::pods::{IDLE, condition, is_ready, pod, with};

const HEALTHY: &str = "test -e /etc/passwd";
const SICKEN: &str = "rm /etc/passwd";

/// A probe that is tried each second, judges at once, and is not failed by a slow machine.
fn probe(action: Value) -> Value {
    with(json!({"periodSeconds": 1, "failureThreshold": 1, "timeoutSeconds": AGES}), action)
}

fn patient(action: Value) -> Value {
    with(probe(action), json!({"failureThreshold": AGES}))
}

fn too_slow() -> Value {
    with(probe(run("sleep 60")), json!({"timeoutSeconds": 1}))
}

/// A failing action that leaves a line for [`tried`].
fn counted(otherwise: &str) -> Value {
    run(&format!("{otherwise} || {{ echo >> /tmp/tries; false; }}"))
}

async fn tried(space: &TestNamespace, pod: &str, container: &str, times: u32) {
    space.comes_true(pod, container, &format!("[ `cat /tmp/tries | wc -l` -ge {times} ]")).await;
}

fn always() -> Value {
    json!({"restartPolicy": "Always"})
}

#[tokio::test]
async fn readiness_waits_out_its_initial_delay_and_then_follows_the_probe() {
    let space = TestNamespace::new().await;
    let delayed = with(probe(run(HEALTHY)), json!({"initialDelaySeconds": 3}));
    let pod = space.start("slow", spec_of([shell("main", IDLE, json!({"readinessProbe": delayed}))], always())).await;
    let started = time(&status(&pod, "main")["state"]["running"]["startedAt"]);
    assert!(time(&condition(&pod, "Ready")["lastTransitionTime"]).duration_since(started).as_secs() >= 3, "{pod:#}");

    space.exec("slow", SICKEN).await;
    space.pod_where("slow", "become unready", |pod| !is_ready(pod)).await;
    space.exec("slow", "touch /etc/passwd").await;
    assert_eq!(restarts(&space.ready("slow").await, "main"), 0);
}

#[tokio::test]
async fn a_readiness_probe_that_fails_or_hangs_restarts_nothing() {
    let space = TestNamespace::new().await;
    let containers = [
        shell("fails", IDLE, json!({"readinessProbe": probe(counted("false"))})),
        shell("hangs", IDLE, json!({"readinessProbe": too_slow()})),
    ];
    space.apply(pod("unready", spec_of(containers, always()))).await;
    space.warning("unready", "timed out after 1s").await;
    space.pod_where("unready", "run", |pod| is_running(pod, "fails") && is_running(pod, "hangs")).await;
    tried(&space, "unready", "fails", 10).await;

    let pod = space.pod_now("unready").await;
    assert_eq!(
        ["fails", "hangs"].map(|name| (restarts(&pod, name), status(&pod, name)["ready"] == true)),
        [(0, false); 2]
    );
    assert!(!is_ready(&pod));
}

#[tokio::test]
async fn failed_liveness_restarts_that_container_and_no_other() {
    let space = TestNamespace::new().await;
    let by_file = || json!({"livenessProbe": probe(run(HEALTHY))});
    let server = |name, port: u16, action| {
        let listens = patient(json!({"tcpSocket": {"port": port}}));
        let ports = json!([{"name": name, "containerPort": port}]);
        shell(name, &web_server(port), json!({"ports": ports, "startupProbe": listens, "livenessProbe": probe(action)}))
    };
    let containers = [
        shell("file-kept", IDLE, by_file()),
        shell("file-lost", IDLE, by_file()),
        server("http", 8080, json!({"httpGet": {"port": "http"}})),
        server("tcp", 8081, json!({"tcpSocket": {"port": 8081}})),
        server("not-found", 8082, json!({"httpGet": {"port": 8082, "path": "/missing"}})),
        shell("hangs", IDLE, json!({"livenessProbe": too_slow()})),
    ];
    let sidecar = shell("sidecar", IDLE, with(by_file(), always()));
    space.apply(pod("mixed", spec_of(containers, with(always(), json!({"initContainers": [sidecar]}))))).await;
    space.pod_where("mixed", "run", |pod| is_running(pod, "file-lost")).await;

    for name in ["file-lost", "sidecar"] {
        // The restart may cut the command short.
        space.try_kubectl(&["exec", "mixed", "-c", name, "--", "sh", "-c", SICKEN], b"").await;
    }

    let restarted = |pod: &Value| {
        ["file-lost", "sidecar", "hangs"].iter().all(|name| restarts(pod, name) > 0) && restarts(pod, "not-found") > 1
    };
    let pod = space.pod_where("mixed", "restart the sick", restarted).await;
    assert_eq!(["file-lost", "sidecar", "file-kept", "http", "tcp"].map(|name| restarts(&pod, name)), [1, 1, 0, 0, 0]);
    space.warning("mixed", "Liveness probe failed: HTTP probe failed with statuscode: 404").await;
}

#[tokio::test]
async fn a_probes_own_grace_period_replaces_the_pods() {
    let space = TestNamespace::new().await;
    let liveness = with(probe(run("false")), json!({"terminationGracePeriodSeconds": 1}));
    let deaf = shell("main", "sleep 3600; true", json!({"livenessProbe": liveness}));
    space.apply(pod("deaf", spec_of([deaf], json!({"terminationGracePeriodSeconds": AGES})))).await;
    assert_eq!(end(&space.ended("deaf", "Failed").await, "main")["exitCode"], 137);
}

#[tokio::test]
async fn a_startup_probe_holds_the_other_probes_until_it_passes_or_runs_out() {
    let space = TestNamespace::new().await;
    let (gate, fails) = (patient(counted("test -e /tmp/go")), probe(run("false")));
    let rarely = with(probe(run("true")), json!({"periodSeconds": AGES}));
    let containers = [
        shell("doomed", IDLE, json!({"startupProbe": gate, "livenessProbe": fails})),
        shell("sound", IDLE, json!({"startupProbe": gate, "readinessProbe": rarely})),
        shell("runs-out", IDLE, json!({"startupProbe": with(fails.clone(), json!({"failureThreshold": 2}))})),
    ];
    space.apply(pod("gated", spec_of(containers, always()))).await;
    let pod = space.pod_where("gated", "give up on a start", |pod| restarts(pod, "runs-out") > 0).await;
    for name in ["doomed", "sound"] {
        let status = status(&pod, name);
        assert_eq!(json!([status["started"], status["ready"], status["restartCount"]]), json!([false, false, 0]));
    }

    for name in ["doomed", "sound"] {
        space.try_kubectl(&["exec", "gated", "-c", name, "--", "touch", "/tmp/go"], b"").await;
    }

    let moved_on = |pod: &Value| restarts(pod, "doomed") == 1 && status(pod, "sound")["ready"] == true;
    space.pod_where("gated", "begin the other probes", moved_on).await;
}

#[tokio::test]
async fn during_a_stop_readiness_goes_on_and_liveness_does_not() {
    let space = TestNamespace::new().await;
    let liveness = probe(run(&format!("{HEALTHY} || touch /tmp/liveness-ran")));
    let script = "trap 'touch /tmp/stopping' TERM; touch /tmp/up; while true; do sleep 3600 & wait; done";
    let main = shell("main", script, json!({"readinessProbe": probe(counted(HEALTHY)), "livenessProbe": liveness}));
    space.start("leaving", spec_of([main], json!({"terminationGracePeriodSeconds": AGES}))).await;
    space.comes_true("leaving", "main", "test -e /tmp/up").await;

    space.kubectl(&["delete", "pod", "leaving", "--wait=false"]).await;
    space.comes_true("leaving", "main", "test -e /tmp/stopping").await;
    space.exec("leaving", SICKEN).await;

    space.pod_where("leaving", "become unready", |pod| !is_ready(pod) && is_running(pod, "main")).await;
    tried(&space, "leaving", "main", 3).await;
    assert_eq!(space.exec("leaving", "ls /tmp | xargs").await, "stopping tries up\n");
    space.kubectl(&["delete", "pod", "leaving", "--grace-period=1"]).await;
}
