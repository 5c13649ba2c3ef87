//! DaemonSets that run beside each pod of a class.

use std::time::Duration;

use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, BufReader};

use crate::harness::pods::{IDLE, condition, container, first, instance, pod, spec, with};
use crate::harness::{Cluster, TIMEOUT, TestNamespace, debian, node_agent};

async fn apply_daemon_set(space: &TestNamespace, name: &str, spec: Value) {
    let template = json!({"metadata": {"labels": {"app": name}}, "spec": spec});
    let spec = json!({"selector": {"matchLabels": {"app": name}}, "template": template});
    space.apply(json!({"apiVersion": "apps/v1", "kind": "DaemonSet", "metadata": {"name": name}, "spec": spec})).await;
}

async fn class_with(space: &TestNamespace, names: &[&str]) -> Value {
    let names = Vec::from_iter(names.iter().map(|name| json!({"namespace": space.name, "name": name})));
    space.own_class(json!({"daemonSets": names})).await
}

async fn log_with(space: &TestNamespace, pod: &str, daemon_set: &str, text: &str) -> String {
    let [pod, daemon_set] = [pod, daemon_set].map(|name| format!("{}/{name}", space.name));
    let read = async || Some(node_agent(&space.sandbox, &["logs", &pod, "--daemon-set", &daemon_set]).await.stdout);
    space.eventually(&format!("{text:?} from {daemon_set}"), async || read().await.filter(|it| it.contains(text))).await
}

#[tokio::test]
async fn rsyslog_ships_every_line_of_a_job_that_exits_at_once() {
    const LINES: usize = 100_000;
    let cluster = debian::cluster(&[]).await;
    let (space, sink) = (cluster.space().await, cluster.offer(5514).await.unwrap());
    let settings = format!(
        r#"global(workDirectory="/tmp")
        module(load="imfile")
        template(name="bare" type="string" string="%msg%\n")
        input(type="imfile" file="/var/log/containers/job_{}_main-*.log" tag="pod" ruleset="out")
        ruleset(name="out") {{ action(type="omfwd" target="{}" port="5514" protocol="tcp" template="bare") }}"#,
        space.name,
        testkit::sandbox::EC2.ip(),
    );
    let data = json!({"rsyslog.conf": settings});
    space.apply(json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "shipper"}, "data": data})).await;
    let mounts = json!([{"name": "logs", "mountPath": "/var/log", "readOnly": true}, {"name": "settings", "mountPath": "/conf"}]);
    let shipper =
        debian::container("shipper", "exec rsyslogd -n -iNONE -f /conf/rsyslog.conf", json!({"volumeMounts": mounts}));
    let volumes = json!([{"name": "logs", "hostPath": {"path": "/var/log"}}, {"name": "settings", "configMap": {"name": "shipper"}}]);
    apply_daemon_set(
        &space,
        "shipper",
        json!({"containers": [shipper], "volumes": volumes, "terminationGracePeriodSeconds": 20}),
    )
    .await;
    space.apply(with(pod("job", spec(&format!("seq {LINES}"))), class_with(&space, &["shipper"]).await)).await;

    let ended = space.ended("job", "Succeeded").await;
    let receive = async {
        let (mut lines, mut numbers) = (BufReader::new(sink.accept().await.unwrap().0).lines(), Vec::new());
        while let Ok(Some(line)) = lines.next_line().await {
            numbers.push(line.split_once(" stdout F ").unwrap().1.parse::<usize>().unwrap());
        }
        numbers
    };
    let Ok(numbers) = tokio::time::timeout(TIMEOUT, receive).await else { space.fail("nothing was shipped").await };
    assert!(numbers.iter().copied().eq(1..=LINES), "{} lines came", numbers.len());
    space.terminated(&instance(&ended)).await;
    assert!(space.logs("job").await == String::from_iter((1..=LINES).map(|number| format!("{number}\n"))));
    cluster.finish().await;
}

#[tokio::test]
async fn a_daemon_set_has_its_own_inputs_and_keeps_its_revision_through_edits_and_restarts() {
    let cluster = Cluster::start(&[]).await;
    let space = cluster.space().await;
    let secret =
        |text| json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "key"}, "stringData": {"key": text}});
    space.apply(secret("first")).await;
    space.apply(json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "watcher"}})).await;
    let template = |version: &str| {
        let script = format!(
            "echo {version} $NODE $HOST $(cat /sys/fs/cgroup/memory.max /sys/fs/cgroup/memory/memory.limit_in_bytes 2>/dev/null)
            cut -d. -f2 /var/run/secrets/kubernetes.io/serviceaccount/token | base64 -d 2>/dev/null; echo
            trap 'exit 0' TERM; while sleep 0.2; do cat /key/key; echo; done"
        );
        let field = |name, path| json!({"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}});
        let more = json!({
            "env": [field("NODE", "spec.nodeName"), field("HOST", "status.hostIP")],
            "volumeMounts": [{"name": "key", "mountPath": "/key"}], "resources": {"limits": {"memory": "64Mi"}},
        });
        let volumes = json!([{"name": "key", "secret": {"secretName": "key"}}]);
        json!({"containers": [with(container("watch", &script), more)], "volumes": volumes, "serviceAccountName": "watcher"})
    };
    apply_daemon_set(&space, "watcher", template("one")).await;
    let class = class_with(&space, &["watcher"]).await;
    space.apply(with(pod("old", spec(IDLE)), class.clone())).await;

    let old = space.ready("old").await;
    let log = log_with(&space, "old", "watcher", "first").await;
    let [node, host] = [&old["spec"]["nodeName"], &old["status"]["hostIP"]].map(|it| it.as_str().unwrap());
    assert_eq!(log.lines().next().unwrap(), format!("one {node} {host} {}", 64 << 20));
    assert!(log.contains(&format!("system:serviceaccount:{}:watcher", space.name)), "{log}");
    assert_eq!(old["status"]["containerStatuses"].as_array().unwrap().len(), 1);
    assert_eq!(space.exec("old", "find / -xdev -name key; grep -l watch /proc/[0-9]*/mountinfo; true").await, "");

    apply_daemon_set(&space, "watcher", template("two")).await;
    cluster.restart_agent(None, Duration::ZERO).await.unwrap();
    space.apply(with(pod("new", spec(IDLE)), class)).await;
    log_with(&space, "new", "watcher", "two ").await;
    space.on_machine(&instance(&old), "pkill -9 -f 'vm-agent serv[e]'").await;
    space.apply(secret("second")).await;
    assert!(log_with(&space, "old", "watcher", "second").await.starts_with(&log), "it was restarted");
    cluster.finish().await;
}

#[tokio::test]
async fn a_crashing_daemon_set_shows_and_a_missing_one_holds_up_only_new_pods() {
    let space = TestNamespace::new().await;
    let class = class_with(&space, &["crasher"]).await;
    let waits_for = async |name, why: &'static str| {
        space.apply(with(pod(name, spec(IDLE)), class.clone())).await;
        let says = |pod: &Value| pod["status"]["message"].as_str().is_some_and(|it| it.contains(why));
        assert_eq!(space.pod_where(name, why, says).await["status"]["reason"], "DaemonSetUnusable");
    };
    waits_for("app", "crasher: it does not exist").await;
    space.kubectl(&["wait", "--for=condition=Ready=False", "instanceclass", &space.name]).await;
    let crasher = json!({"containers": [container("crash", "echo oops; exit 1")]});
    apply_daemon_set(&space, "crasher", with(crasher.clone(), json!({"serviceAccountName": "nobody"}))).await;
    waits_for("app", "\"nobody\" not found").await;
    apply_daemon_set(&space, "crasher", with(crasher, json!({"serviceAccountName": "default"}))).await;

    let has_restarted =
        |pod: &Value| pod["metadata"]["annotations"]["solopod.io/daemon-sets"].to_string().contains("restarts");
    space.pod_where("app", "tell of the restarts", has_restarted).await;
    log_with(&space, "app", "crasher", "oops").await;
    let status = node_agent(&space.sandbox, &["status"]).await.stdout;
    assert!(status.contains(&format!("DaemonSet {}/crasher (", space.name)), "{status}");
    let metrics = space.on_machine("node-agent-0", "curl -fsS http://127.0.0.1:9090/metrics").await;
    let series = format!("solopod_daemon_set_restarts_total{{daemon_set=\"{}/crasher\"}} ", space.name);
    assert!(metrics.lines().filter_map(|line| line.strip_prefix(&series)).any(|count| count != "0"), "{metrics}");

    space.kubectl(&["delete", "daemonset", "crasher"]).await;
    space.kubectl(&["wait", "--for=condition=Ready=False", "instanceclass", &space.name]).await;
    waits_for("late", "it does not exist").await;
    let app = space.ready("app").await;
    assert_eq!((&first(&app)["restartCount"], &condition(&app, "Ready")["status"]), (&json!(0), &json!("True")));
    space.delete("app").await;
    space.terminated(&instance(&app)).await;
}

#[tokio::test]
async fn prometheus_scrapes_a_virtual_node_and_knows_a_pods_cpu_use() {
    let space = TestNamespace::new().await;
    let busy = with(container("main", "while :; do :; done"), json!({"resources": {"limits": {"cpu": "100m"}}}));
    let node = space.start("busy", with(spec(""), json!({"containers": [busy]}))).await["spec"]["nodeName"].take();
    let mut proxy = space.command(&["proxy", "--port=0"]).spawn().unwrap();
    let announcement = BufReader::new(proxy.stdout.take().unwrap()).lines().next_line().await.unwrap().unwrap();
    let job = |path: &str| {
        let (url, target) =
            (format!("/api/v1/nodes/{}/proxy{path}", node.as_str().unwrap()), announcement.rsplit(' ').next());
        json!({"job_name": path, "metrics_path": url, "static_configs": [{"targets": [target]}]})
    };
    let dir = tempfile::tempdir().unwrap();
    let settings =
        json!({"global": {"scrape_interval": "2s"}, "scrape_configs": [job("/metrics"), job("/metrics/cadvisor")]});
    std::fs::write(dir.path().join("prometheus.yml"), settings.to_string()).unwrap();
    let address = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let mut server = tokio::process::Command::new(testkit::tools::find("prometheus").unwrap());
    server.args(["--config.file=prometheus.yml", "--storage.tsdb.path=data", "--log.level=error"]);
    let _server =
        server.arg(format!("--web.listen-address={address}")).current_dir(&dir).kill_on_drop(true).spawn().unwrap();

    let of_pod = format!(r#"{{namespace="{}",pod="busy",image!=""}}"#, space.name);
    for query in [
        format!("0.02 < sum by (pod) (irate(container_cpu_usage_seconds_total{of_pod}[1m])) < 0.2"),
        format!("container_cpu_cfs_throttled_periods_total{of_pod} > 0"),
        format!("container_memory_rss{of_pod} > 0 and container_memory_working_set_bytes{of_pod} > 0"),
        format!("container_network_transmit_bytes_total{of_pod}"),
        format!("container_fs_limit_bytes{of_pod} > container_fs_usage_bytes{of_pod}"),
        "kubelet_running_pods > 0".to_owned(),
    ] {
        let is_answered = async || {
            let mut promtool = tokio::process::Command::new(testkit::tools::find("promtool").unwrap());
            let output =
                promtool.args(["query", "instant", &format!("http://{address}"), &query]).output().await.unwrap();
            String::from_utf8_lossy(&output.stdout).contains("=>").then_some(())
        };
        space.eventually(&format!("an answer to {query}"), is_answered).await;
    }
}
