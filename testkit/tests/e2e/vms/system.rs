//! The agent under systemd and cloud-init.

use serde_json::json;
use testkit::sandbox::Fault;

use super::space;
use crate::harness::TestNamespace;
use crate::harness::pods::{condition, first, instance, is_ready, pod, spec, with};

const POLITE: &str = "trap 'echo term; exit 0' TERM; echo up; sleep 3600 & wait";

fn with_pre_stop(policy: &str) -> serde_json::Value {
    let mut spec = with(spec(POLITE), json!({"restartPolicy": policy, "terminationGracePeriodSeconds": 60}));
    spec["containers"][0]["lifecycle"] =
        json!({"preStop": {"exec": {"command": ["sh", "-c", "echo hook >/proc/1/fd/1"]}}});
    spec
}

/// These share one machine.
#[tokio::test]
#[ignore = "make test-vm"]
async fn a_pod_lives_through_what_happens_on_a_real_machine() {
    let space = space().await;
    let id = instance(&space.start("p", with_pre_stop("Always")).await);
    it_has_its_own_kernel_and_cgroup_v2(&space, &id).await;
    the_agent_started_before_the_end_of_the_boot_and_with_no_reload(&space, &id).await;
    the_rules_come_back_after_a_restart_of_nftables(&space, &id).await;
    it_serves_on_the_ports_of_sshd_and_the_resolver_and_the_lease_is_renewed(&space, &id).await;
    a_restart_of_the_unit_leaves_the_container_alone(&space, &id).await;
    a_reboot_stops_the_container_gracefully_and_it_runs_again(&space, &id).await;
}

async fn it_has_its_own_kernel_and_cgroup_v2(space: &TestNamespace, id: &str) {
    let host = std::fs::read_to_string("/proc/version").unwrap();
    assert_ne!(space.exec("p", "cat /proc/version").await, host);
    assert_eq!(space.exec("p", "awk '$2 == \"/sys/fs/cgroup\" { print $3 }' /proc/mounts").await, "cgroup2\n");
    let numbers = space.on_machine(id, "cat /sys/fs/cgroup/solopod/pod/pids.max /proc/sys/kernel/threads-max").await;
    let numbers: Vec<u64> = numbers.lines().map(|line| line.parse().unwrap()).collect();
    assert!(numbers[0] + 500 < numbers[1], "{numbers:?}");
}

async fn the_agent_started_before_the_end_of_the_boot_and_with_no_reload(space: &TestNamespace, id: &str) {
    let show = "cloud-init status --wait >/dev/null || true
        for unit in solopod-agent ssh cloud-final; do systemctl show -P InactiveExitTimestampMonotonic $unit; done";
    let starts: Vec<u64> = space.on_machine(id, show).await.lines().map(|line| line.parse().unwrap()).collect();
    assert!(0 < starts[0] && starts[0] < starts[1].min(starts[2]), "{starts:?}");
    assert!(!space.on_machine(id, "journalctl _PID=1").await.contains("Reloading"));
}

async fn the_rules_come_back_after_a_restart_of_nftables(space: &TestNamespace, id: &str) {
    space.on_machine(id, "systemctl restart nftables").await;
    let restored = "until nft list ruleset | grep -q 10.96.0.10; do sleep 0.1; done; journalctl -u solopod-agent";
    assert!(space.on_machine(id, restored).await.contains("restoring the rules"));
    space.exec("p", "nslookup kubernetes.default.svc.cluster.local && ! nc -w 2 10.0.255.2 80 </dev/null").await;
}

async fn it_serves_on_the_ports_of_sshd_and_the_resolver_and_the_lease_is_renewed(space: &TestNamespace, id: &str) {
    let taken = space.on_machine(id, "ss -Hltnp").await;
    assert!(taken.contains("sshd") && taken.contains(":53 "), "{taken}");
    space.exec("p", "echo pod >/tmp/index.html; httpd -p 22 -h /tmp && httpd -p 53 -h /tmp").await;
    let renew = "is_fresh() { ip -4 address show eth0 | grep -Eq 'valid_lft 3(59|60)'; }
        while is_fresh; do sleep 1; done; networkctl renew eth0
        for try in $(seq 100); do is_fresh && exit; sleep 0.5; done; exit 1";
    space.on_machine(id, renew).await;
    let address = space.ready("p").await["status"]["podIP"].take();
    for port in [22, 53] {
        let stream = space.sandbox.connect(format!("{}:{port}", address.as_str().unwrap()).parse().unwrap()).await;
        assert_eq!(crate::pods::get_page(stream.unwrap()).await, "pod");
    }
}

async fn a_restart_of_the_unit_leaves_the_container_alone(space: &TestNamespace, id: &str) {
    space.on_machine(id, "systemctl restart solopod-agent").await;
    let read = async || Some(space.try_kubectl(&["logs", "p"], b"").await).filter(|output| output.code == 0);
    assert_eq!(space.eventually("the agent to answer", read).await.stdout, "up\n");
}

async fn a_reboot_stops_the_container_gracefully_and_it_runs_again(space: &TestNamespace, id: &str) {
    space.sandbox.inject(Fault::RebootInstance { instance: id.into() }).await.unwrap();
    let down = space.pod_where("p", "say why it stops", |pod| pod["status"]["reason"] == "InstanceShutdown").await;
    assert!(!is_ready(&down));
    let pod = space.pod_where("p", "run again", |pod| first(pod)["restartCount"] == 1 && is_ready(pod)).await;
    assert_eq!((instance(&pod), &first(&pod)["lastState"]["terminated"]["exitCode"]), (id.into(), &json!(0)));
    assert_eq!(space.kubectl(&["logs", "p", "--previous"]).await, "up\nhook\nterm\n");
}

#[tokio::test]
#[ignore = "make test-vm"]
async fn a_shutdown_fails_a_pod_that_runs_once_as_disrupted_and_keeps_its_log() {
    let space = space().await;
    let id = instance(&space.start("once", with_pre_stop("Never")).await);

    space.sandbox.inject(Fault::RebootInstance { instance: id.clone() }).await.unwrap();

    let pod = space.ended("once", "Failed").await;
    assert_eq!(
        (&pod["status"]["reason"], &condition(&pod, "DisruptionTarget")["status"]),
        (&json!("Terminated"), &json!("True"))
    );
    space.terminated(&id).await;
    assert_eq!(space.logs("once").await, "up\nhook\nterm\n");
}

#[tokio::test]
#[ignore = "make test-vm"]
async fn an_agent_that_cannot_start_says_why_in_the_pods_event() {
    let space = space().await;
    let broken = json!({"userData": "#!/bin/sh\ntouch /var/lib/solopod\n", "bootTimeout": "150s"});
    space.apply(with(pod("waits", spec("true")), space.own_class(broken).await)).await;
    space.warning("waits", "vm-agent: cannot set up the runtime").await;
}

#[tokio::test]
#[ignore = "run by make test-vm"]
async fn a_machine_with_no_agent_and_no_route_out_is_sent_one() {
    let (_agents, cluster) = crate::installing::pushing(&["--vms"]).await;
    crate::installing::runs_on_the_default_image(&cluster, &cluster.space().await).await;
    cluster.finish().await;
}
