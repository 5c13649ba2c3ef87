//! Restarts, init containers, sidecars, and changes to a running pod.

use futures::{StreamExt, TryStreamExt};
use kube::api::{WatchEvent, WatchParams};
use serde_json::{Value, json};
use testkit::sandbox::BUSYBOX;

use super::support::*;
use crate::harness::TestNamespace;
use crate::harness::pods::{IDLE, condition, container, is_ready, pod, spec, with};

#[tokio::test]
async fn the_restart_policy_decides_which_exits_are_followed_by_another_run() {
    let space = TestNamespace::new().await;
    let script =
        format!("echo >> /kept/runs; n=`wc -l < /kept/runs`; echo run $n; [ $n -gt 2 ] || exit `expr 2 - $n`; {IDLE}");
    for policy in ["Always", "OnFailure", "Never"] {
        let main = shell("main", &script, json!({"volumeMounts": [mount("kept", "/kept")]}));
        let fields = json!({"restartPolicy": policy, "volumes": [empty_dir("kept")]});
        space.apply(pod(&policy.to_lowercase(), spec_of([main], fields))).await;
    }

    let never = space.ended("never", "Failed").await;
    assert_eq!((restarts(&never, "main"), &end(&never, "main")["reason"]), (0, &json!("Error")));
    let on_failure = space.ended("onfailure", "Succeeded").await;
    assert_eq!((restarts(&on_failure, "main"), is_ready(&on_failure)), (1, false));
    let always = space.pod_where("always", "settle", |pod| restarts(pod, "main") == 2 && is_ready(pod)).await;
    assert_eq!(always["status"]["phase"], "Running");
    assert_eq!(status(&always, "main")["lastState"]["terminated"]["reason"], "Completed");
    assert_eq!(space.kubectl(&["logs", "always", "--previous"]).await, "run 2\n");
}

#[tokio::test]
async fn a_crash_loop_backs_off_with_its_last_state_and_can_be_deleted() {
    let space = TestNamespace::new().await;
    space.apply(pod("crash", with(spec("exit 7"), json!({"restartPolicy": "Always"})))).await;
    let backs_off = |pod: &Value| waiting(pod, "main")["reason"] == "CrashLoopBackOff";
    let pod = space.pod_where("crash", "back off", backs_off).await;
    let last = &status(&pod, "main")["lastState"]["terminated"];
    assert_eq!((&last["exitCode"], &last["reason"]), (&json!(7), &json!("Error")));
    space.warning("crash", "Back-off restarting failed container").await;
    space.delete("crash").await;
}

#[tokio::test]
async fn an_ended_container_has_a_message_from_its_file_or_its_log() {
    let space = TestNamespace::new().await;
    let from_log = || json!({"terminationMessagePolicy": "FallbackToLogsOnError"});
    let own_path = json!({"terminationMessagePath": "/var/last-words", "securityContext": {"runAsUser": 10000}});
    let containers = [
        shell("own-path", "printf written > /var/last-words", own_path),
        shell("failed", "printf printed; exit 1", from_log()),
        shell("passed", "printf printed", from_log()),
        shell("both", "printf printed; printf written > /dev/termination-log", from_log()),
        container("plain", "printf printed; exit 1"),
        shell("absent", "", json!({"command": ["/no/such/program"]})),
    ];
    space.apply(pod("ends", spec_of(containers, json!({})))).await;
    let pod = space.ended("ends", "Failed").await;

    let messages = ["own-path", "failed", "passed", "both", "plain"].map(|name| end(&pod, name)["message"].as_str());
    assert_eq!(messages, [Some("written"), Some("printed"), None, Some("written"), None]);
    let absent = end(&pod, "absent");
    assert_eq!((&absent["reason"], &absent["exitCode"]), (&json!("StartError"), &json!(128)));
    assert_holds(text(&absent["message"]), "/no/such/program");
}

#[tokio::test]
async fn init_containers_run_one_by_one_before_the_others() {
    let space = TestNamespace::new().await;
    let step = |name, script| shell(name, script, json!({"volumeMounts": [mount("work", "/work")]}));
    let inits = [step("one", "sleep 0.5; echo one >> /work/order"), step("two", "echo two >> /work/order")];
    let fields = json!({"initContainers": inits, "volumes": [empty_dir("work")]});
    assert_eq!(space.output("steps", spec_of([step("main", "cat /work/order")], fields)).await, "one\ntwo\n");

    let pod = space.pod_now("steps").await;
    assert_eq!(condition(&pod, "Initialized")["status"], "True");
    for name in ["one", "two"] {
        assert_eq!((&end(&pod, name)["exitCode"], &status(&pod, name)["ready"]), (&json!(0), &json!(true)));
    }
}

#[tokio::test]
async fn a_failing_init_container_holds_back_all_that_follow() {
    let space = TestNamespace::new().await;
    let with_inits = |one, two, policy| {
        let inits = [container("one", one), container("two", two)];
        with(spec("true"), json!({"initContainers": inits, "restartPolicy": policy}))
    };
    space.apply(pod("retried", with_inits("false", "true", "Always"))).await;
    space.apply(pod("final", with_inits("true", "false", "Never"))).await;

    let pod = space.ended("final", "Failed").await;
    let initialized = condition(&pod, "Initialized");
    assert_eq!(
        ["status", "reason", "message"].map(|field| text(&initialized[field])),
        ["False", "ContainersNotInitialized", "containers with incomplete status: [two]"]
    );
    assert_eq!(waiting(&pod, "main")["reason"], "PodInitializing");

    let pod = space.pod_where("retried", "try a third time", |pod| restarts(pod, "one") >= 2).await;
    assert_eq!(pod["status"]["phase"], "Pending");
    assert_eq!(status(&pod, "one")["lastState"]["terminated"]["exitCode"], 1);
    assert_eq!(["two", "main"].map(|name| &waiting(&pod, name)["reason"]), ["PodInitializing"; 2]);
}

/// Two sidecars around an init container. Each notes its start and stop, and prints all notes as it stops.
/// Those that must come first dawdle, so that a wrong order shows.
fn noting_pod(main_does: &str) -> Value {
    let member = |name: &str, start_delay: f32, stop_delay: f32, then: &str| {
        let script = format!(
            "trap 'sleep {stop_delay}; echo -{name} >> /notes/all; xargs < /notes/all; exit 0' TERM; \
             sleep {start_delay}; echo +{name} >> /notes/all; echo up; touch /tmp/up; {then}"
        );
        shell(name, &script, json!({"volumeMounts": [mount("notes", "/notes")]}))
    };
    let up =
        with(run("test -e /tmp/up"), json!({"periodSeconds": 1, "failureThreshold": AGES, "timeoutSeconds": AGES}));
    let sidecar = |member| with(member, json!({"restartPolicy": "Always", "startupProbe": up}));
    let stay = "sleep 3600 & wait";
    let inits = [
        sidecar(member("first", 0.6, 0., stay)),
        member("init", 0.3, 0., "true"),
        sidecar(member("second", 0.2, 0.3, stay)),
    ];
    let fields =
        json!({"initContainers": inits, "volumes": [empty_dir("notes")], "terminationGracePeriodSeconds": AGES});
    spec_of([member("main", 0., 0.6, main_does)], fields)
}

#[tokio::test]
async fn sidecars_start_in_order_and_stop_last_in_reverse() {
    let space = TestNamespace::new().await;
    space.apply(pod("finishes", noting_pod("true"))).await;
    space.start("deleted", noting_pod("sleep 3600 & wait")).await;
    space.comes_true("deleted", "main", "test -e /tmp/up").await;
    let mut log = space.follow("deleted", "first");
    assert_eq!(log.line().await, "up");

    space.delete("deleted").await;

    assert_eq!(log.line().await, "+first +init +second +main -main -second -first");
    space.ended("finishes", "Succeeded").await;
    assert_eq!(space.log_of("finishes", "first").await, "up\n+first +init +second +main -second -first\n");
}

#[tokio::test]
async fn a_watcher_sees_a_deletion_begin_before_the_pod_goes() {
    let space = TestNamespace::new().await;
    let pod = space.start("watched", with(spec(IDLE), json!({"terminationGracePeriodSeconds": AGES}))).await;
    let api = space.api("v1", "Pod");
    let changes = api.watch(&WatchParams::default(), text(&pod["metadata"]["resourceVersion"])).await.unwrap();
    let mut changes = changes.boxed();

    space.delete("watched").await;

    let mut announced = false;
    let last = loop {
        match in_time(changes.try_next()).await.unwrap().unwrap() {
            WatchEvent::Modified(pod) => announced |= pod.metadata.deletion_timestamp.is_some(),
            WatchEvent::Deleted(pod) => break json!(pod),
            _ => {}
        }
    };
    assert!(announced);
    assert!(end(&last, "main").is_object(), "{last:#}");
}

#[tokio::test]
async fn a_deadline_set_on_a_running_pod_fails_it() {
    let space = TestNamespace::new().await;
    space.start("late", with(spec(IDLE), json!({"restartPolicy": "Always"}))).await;
    space.patch_pod("late", json!({"spec": {"activeDeadlineSeconds": 1}})).await;
    assert_eq!(space.ended("late", "Failed").await["status"]["reason"], "DeadlineExceeded");
}

#[tokio::test]
async fn a_pod_is_ready_only_while_all_its_gates_are_open() {
    let space = TestNamespace::new().await;
    let gates = json!([{"conditionType": "example.com/a"}, {"conditionType": "example.com/b"}]);
    space.apply(pod("gated", with(spec(IDLE), json!({"readinessGates": gates})))).await;
    let set = async |gate: &str, value: &str| {
        let patch = json!({"status": {"conditions": [{"type": gate, "status": value}]}}).to_string();
        space.kubectl(&["patch", "pod", "gated", "--subresource=status", "-p", &patch]).await;
    };
    let closed_by_only = async |closed: &str, open: &str| {
        let blames = |pod: &Value| {
            let ready = condition(pod, "Ready");
            let message = ready["message"].as_str().unwrap_or_default();
            ready["reason"] == "ReadinessGatesNotReady" && message.contains(closed) && !message.contains(open)
        };
        assert!(!is_ready(&space.pod_where("gated", &format!("wait for {closed}"), blames).await));
    };

    set("example.com/a", "True").await;
    closed_by_only("example.com/b", "example.com/a").await;
    set("example.com/b", "True").await;
    space.ready("gated").await;
    set("example.com/a", "False").await;
    closed_by_only("example.com/a", "example.com/b").await;
}

#[tokio::test]
async fn a_new_image_restarts_its_container_alone_and_the_generation_is_observed() {
    let space = TestNamespace::new().await;
    let containers = [container("main", IDLE), container("other", IDLE)];
    let before = space.start("changing", spec_of(containers, json!({"restartPolicy": "Always"}))).await;
    assert_eq!([&before["metadata"]["generation"], &before["status"]["observedGeneration"]], [1, 1]);

    let image = "sandbox.test/busybox:2";
    space.patch_pod("changing", json!({"spec": {"containers": [{"name": "main", "image": image}]}})).await;

    let after = space.pod_where("changing", "restart", |pod| restarts(pod, "main") == 1 && is_ready(pod)).await;
    assert_eq!([&after["metadata"]["generation"], &after["status"]["observedGeneration"]], [2, 2]);
    assert_eq!(status(&after, "main")["image"], image);
    assert_eq!(status(&after, "other"), status(&before, "other"));
    assert_eq!(space.exec("changing", "cat /etc/version").await, "2\n");
}

#[tokio::test]
async fn kubectl_debug_adds_a_container_that_sees_its_targets_processes() {
    let space = TestNamespace::new().await;
    space.start("sick", spec(&format!("touch /tmp/symptom; {IDLE}"))).await;
    space.comes_true("sick", "main", "test -e /tmp/symptom").await;

    let debug = ["debug", "sick", "--profile=general", "--image", BUSYBOX, "--target=main", "-c", "doctor", "--"];
    space.kubectl(&[&debug[..], &["ls", "/proc/1/root/tmp"]].concat()).await;

    let pod = space.pod_where("sick", "run the debugger", |pod| end(pod, "doctor").is_object()).await;
    assert!(is_ready(&pod));
    assert_eq!(space.log_of("sick", "doctor").await, "symptom\n");
}
