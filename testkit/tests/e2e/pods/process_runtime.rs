//! A class can have commands run directly on the instance.

use serde_json::{Value, json};

use super::support::*;
use crate::harness::TestNamespace;
use crate::harness::pods::{IDLE, is_ready, pod, with};

/// Makes a class like the sandbox's own, for this namespace alone, and returns what a pod needs to ask for it.
async fn process_class(space: &TestNamespace) -> Value {
    let default: Value =
        serde_json::from_str(&space.kubectl(&["get", "instanceclass/default", "-o=json"]).await).unwrap();
    let spec = with(default["spec"].clone(), json!({"runtime": "Process", "namespaces": [space.name]}));
    let class = json!({"apiVersion": default["apiVersion"], "kind": "InstanceClass", "metadata": {"name": space.name}, "spec": spec});
    let created = space.try_kubectl(&["create", "-f", "-"], class.to_string().as_bytes()).await;
    assert_eq!(created.code, 0, "{created:?}");
    json!({"metadata": {"annotations": {"solopod.io/class": space.name}}})
}

#[tokio::test]
async fn a_plain_process_has_a_pods_lifecycle_inputs_and_streams() {
    let space = TestNamespace::new().await;
    let class = process_class(&space).await;
    space.apply(secret("word", json!({"word": "hush"}))).await;
    let mounts = [mount("word", "/secret"), mount("work", "/work")];
    let fields = json!({
        "image": "sandbox.test/never-pulled:1",
        "env": [{"name": "WHO", "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}}],
        "volumeMounts": mounts,
        "securityContext": {"runAsUser": 65534},
    });
    let init = shell("init", "echo prepared > /work/index.html", fields.clone());
    let script = "trap 'echo stopping; exit 0' TERM; echo $WHO `id -u` `cat /secret/word` `cat /work/index.html`; \
                  touch /work/up; sleep 3600 & wait";
    let up = with(run("test -e /work/up"), json!({"periodSeconds": 1}));
    let main = shell("main", script, with(fields, json!({"readinessProbe": up})));
    let volumes = json!([{"name": "word", "secret": {"secretName": "word"}}, empty_dir("work")]);
    let fields = json!({"initContainers": [init], "volumes": volumes, "terminationGracePeriodSeconds": AGES});
    space.apply(with(pod("bare", spec_of([main], fields)), class)).await;

    let pod = space.ready("bare").await;
    assert!(text(&status(&pod, "main")["containerID"]).starts_with("process://"), "{pod:#}");
    let mut log = space.follow("bare", "main");
    assert_eq!(log.line().await, "bare 65534 hush prepared");

    let busybox = std::fs::read(testkit::tools::find("busybox").unwrap()).unwrap();
    let install = ["exec", "-i", "bare", "--", "sh", "-c", "cat > /work/busybox; chmod +x /work/busybox; exit 5"];
    assert_eq!(space.try_kubectl(&install, &busybox).await.code, 5);
    let _server = Talk::start(space.command(&["exec", "bare", "--", "/work/busybox", "httpd", "-fp8080", "-h/work"]));
    space.comes_true("bare", "main", "/work/busybox wget -qO- http://127.0.0.1:8080").await;
    let mut forward = Talk::start(space.command(&["port-forward", "--address=127.0.0.1", "bare", ":8080"]));
    assert_eq!(forward.forwarded_page().await, "prepared");

    space.delete("bare").await;
    assert_eq!(log.line().await, "stopping");
    space.kubectl(&["delete", "instanceclass", &space.name, "--wait=false"]).await;
}

#[tokio::test]
async fn what_a_plain_process_cannot_have_is_refused_or_warned_of() {
    let space = TestNamespace::new().await;
    let class = process_class(&space).await;
    let read_only = with(mount("work", "/work"), json!({"readOnly": true}));
    let main = shell("main", IDLE, json!({"resources": {"limits": {"memory": "64Mi"}}, "volumeMounts": [read_only]}));
    let locked = shell("locked", IDLE, json!({"securityContext": {"readOnlyRootFilesystem": true}}));
    let fields = json!({"volumes": [empty_dir("work")], "hostAliases": [{"ip": "127.0.0.9", "hostnames": ["alias"]}]});
    space.apply(with(pod("asks", spec_of([main, locked], fields)), class)).await;

    assert_holds(&space.held_up("asks", "locked", "CreateContainerConfigError").await, "readOnlyRootFilesystem");
    let warning = space.warning("asks", "the process runtime does not apply").await;
    assert_eq!(warning["reason"], "NotApplied");
    for setting in ["DNS", "hostAliases", "limits", "readOnly"] {
        assert_holds(text(&warning["message"]), setting);
    }
    assert!(!is_ready(&space.pod_where("asks", "run", |pod| is_running(pod, "main")).await));
    space.kubectl(&["delete", "instanceclass", &space.name, "--wait=false"]).await;
}
