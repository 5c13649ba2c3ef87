//! The security context, and the namespaces that a pod's containers share.

use serde_json::{Value, json};

use super::support::*;
use crate::harness::TestNamespace;
use crate::harness::pods::{IDLE, container, instance, pod, spec, with};

/// Runs each script in a container with that security context, and compares what it prints.
async fn check(pod_context: Value, cases: &[(&str, Value, &str)]) {
    let space = TestNamespace::new().await;
    let containers = cases.iter().enumerate().map(|(index, (script, context, _))| {
        shell(
            &format!("case-{index}"),
            &format!("({script}) 2>&1 | xargs -0 printf %s"),
            json!({"securityContext": context}),
        )
    });
    space.output("checked", spec_of(containers, json!({"securityContext": pod_context}))).await;
    for (index, (script, context, expected)) in cases.iter().enumerate() {
        let output = space.log_of("checked", &format!("case-{index}")).await;
        assert_eq!(output.trim_end(), *expected, "{script} with {context}");
    }
}

#[tokio::test]
async fn a_containers_user_and_group_replace_the_pods() {
    let ids = "echo `id -u` `id -G`";
    let cases = [
        (ids, json!({}), "1001 2002 3003 4004"),
        (ids, json!({"runAsUser": 5005, "runAsGroup": 6006}), "5005 6006 3003 4004"),
    ];
    check(json!({"runAsUser": 1001, "runAsGroup": 2002, "fsGroup": 3003, "supplementalGroups": [4004]}), &cases).await;
}

#[tokio::test]
async fn each_protection_holds_when_asked_for_and_only_then() {
    let (write, link) = ("touch /file && echo done", "ip link add name spare type bridge && echo done");
    let field = |name| format!("awk '/^{name}:/ {{ print $2 }}' /proc/self/status");
    let (no_new_privileges, seccomp, capabilities) = (field("NoNewPrivs"), field("Seccomp"), field("CapEff"));
    let cases = [
        (write, json!({"readOnlyRootFilesystem": true}), "touch: /file: Read-only file system"),
        (write, json!({"readOnlyRootFilesystem": false}), "done"),
        (link, json!({"privileged": false}), "ip: RTNETLINK answers: Operation not permitted"),
        (link, json!({"privileged": true}), "done"),
        (&no_new_privileges, json!({"runAsUser": 1000, "allowPrivilegeEscalation": false}), "1"),
        (&no_new_privileges, json!({"runAsUser": 1000, "allowPrivilegeEscalation": true}), "0"),
        (&seccomp, json!({"seccompProfile": {"type": "RuntimeDefault"}}), "2"),
        (&capabilities, json!({}), "00000000a80425fb"),
        (&capabilities, json!({"capabilities": {"drop": ["ALL"], "add": ["NET_BIND_SERVICE"]}}), "0000000000000400"),
    ];
    check(json!({}), &cases).await;
}

#[tokio::test]
async fn a_sysctl_reads_back() {
    let sysctls = json!({"sysctls": [{"name": "kernel.shm_rmid_forced", "value": "1"}]});
    check(sysctls, &[("sysctl -n kernel.shm_rmid_forced", json!({}), "1")]).await;
}

#[tokio::test]
async fn run_as_non_root_keeps_root_from_starting() {
    let space = TestNamespace::new().await;
    let user = |id: u32| json!({"securityContext": {"runAsUser": id}});
    let containers = [shell("zero", "true", user(0)), container("image", "true"), shell("other", "true", user(1000))];
    space.apply(pod("careful", spec_of(containers, json!({"securityContext": {"runAsNonRoot": true}})))).await;
    for (name, cause) in [("zero", "runAsUser breaks non-root policy"), ("image", "image will run as root")] {
        assert_holds(&space.held_up("careful", name, "CreateContainerConfigError").await, cause);
        assert_eq!(space.warning("careful", cause).await["reason"], "Failed");
    }
    space.pod_where("careful", "run the other", |pod| end(pod, "other")["exitCode"] == 0).await;
}

#[tokio::test]
async fn containers_share_network_ipc_and_shared_memory_and_processes_only_if_asked() {
    let space = TestNamespace::new().await;
    let check = async |name: &str, share: bool| {
        let containers = [container("a", IDLE), container("b", IDLE)];
        space.start(name, spec_of(containers, json!({"shareProcessNamespace": share}))).await;
        let namespaces = "for kind in net ipc uts pid mnt; do readlink /proc/self/ns/$kind; done";
        let (a, b) = tokio::join!(space.exec_in(name, "a", namespaces), space.exec_in(name, "b", namespaces));
        assert_eq!(a.lines().zip(b.lines()).map(|(a, b)| a == b).collect::<Vec<_>>(), [true, true, true, share, false]);
        space.exec_in(name, "a", "echo shared > /dev/shm/note").await;
        assert_eq!(space.exec_in(name, "b", "cat /dev/shm/note").await, "shared\n");
        space
            .comes_true(name, "a", &format!("[ `ps -o args | grep -c '^sleep 3600'` = {} ]", 1 + u8::from(share)))
            .await;
    };
    tokio::join!(check("apart", false), check("together", true));
}

#[tokio::test]
async fn host_pid_and_host_ipc_are_the_instances() {
    let space = TestNamespace::new().await;
    let pod = space.start("host", with(spec(IDLE), json!({"hostPID": true, "hostIPC": true}))).await;
    let script = "readlink /proc/self/ns/pid; readlink /proc/self/ns/ipc";
    let outside = space.sandbox.exec(&instance(&pod), &["sh", "-c", script]).await.unwrap();
    assert_eq!(space.exec("host", script).await, outside.stdout);
}
