//! The commands by which people look after an installation.

use std::net::SocketAddr;

use serde_json::{Value, json};
use testkit::ec2::account;
use testkit::sandbox::{AgentSignal, Fault, Output, Sandbox};
use testkit::tools;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::mpsc;

use crate::harness::{Cluster, TestNamespace, iam, node_agent, pods};

fn parsed(output: &Output) -> Value {
    serde_json::from_str(&output.stdout).unwrap_or_else(|_| panic!("{output:#?}"))
}

#[track_caller]
fn find<'a>(list: &'a Value, key: &str, value: &str) -> &'a Value {
    list.as_array().unwrap().iter().find(|it| it[key] == value).unwrap_or_else(|| panic!("no {value} in {list:#}"))
}

#[track_caller]
fn assert_says(text: &str, parts: &[&str]) {
    assert!(parts.iter().all(|part| text.contains(part)), "one of {parts:?} is missing from:\n{text}");
}

/// The sandbox's settings with a JSON merge patch laid over them.
fn settings_with(sandbox: &Sandbox, patch: Value) -> tempfile::NamedTempFile {
    let settings = serde_json::from_slice(&std::fs::read(sandbox.settings(0)).unwrap()).unwrap();
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, pods::with(settings, patch).to_string()).unwrap();
    file
}

async fn apply(space: &TestNamespace, manifests: &str) {
    let output = space.try_kubectl(&["apply", "-f", "-"], manifests.as_bytes()).await;
    assert_eq!(output.code, 0, "{output:#?}");
}

#[test]
fn the_version_and_the_completions_need_no_cluster() {
    let printed = |arguments: &[&str]| {
        let mut command = std::process::Command::new(tools::find_own("node-agent").unwrap());
        Output::from(command.args(arguments).output().unwrap()).stdout
    };
    assert_eq!(printed(&["--version"]), concat!("node-agent ", env!("CARGO_PKG_VERSION"), "\n"));
    for shell in ["bash", "zsh", "fish"] {
        assert_says(&printed(&["completions", shell]), &["check-config", "cluster-is-gone"]);
    }
}

#[tokio::test]
async fn the_commands_reach_the_cluster_through_a_proxy_unless_it_is_exempt() {
    let space = TestNamespace::new().await;
    let proxy = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let (url, (tunnel, mut tunnels)) = (format!("http://{}", proxy.local_addr().unwrap()), mpsc::unbounded_channel());
    tokio::spawn(async move {
        while let Ok((client, _)) = proxy.accept().await {
            let mut lines = BufReader::new(client).lines();
            let request = lines.next_line().await.unwrap().unwrap();
            while !lines.next_line().await.unwrap().unwrap().is_empty() {}
            let target: SocketAddr = request.split(' ').nth(1).unwrap().parse().unwrap();
            assert!(target.ip().is_loopback(), "{request}");
            let (mut client, mut server) = (lines.into_inner(), TcpStream::connect(target).await.unwrap());
            tunnel.send(()).unwrap();
            client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await.unwrap();
            tokio::spawn(async move { tokio::io::copy_bidirectional(&mut client, &mut server).await });
        }
    });
    for (exempt, is_used) in [("127.0.0.1", false), ("other.test", true)] {
        let mut status = tokio::process::Command::from(space.sandbox.command("env"));
        status.args([&format!("HTTPS_PROXY={url}"), &format!("NO_PROXY={exempt}"), "node-agent", "status"]);
        let output = Output::from(status.env("SOLOPOD_CONFIG", space.sandbox.settings(0)).output().await.unwrap());
        assert_says(&output.stdout, &["solopod"]);
        assert_eq!(tunnels.try_recv().is_ok(), is_used, "{output:#?}");
    }
}

#[tokio::test]
async fn an_installation_is_shown_checked_and_removed() {
    let cluster = Cluster::start(&["--warm", "1", "--workers", "1"]).await;
    let space = cluster.space().await;
    let instance = pods::instance(&space.start("web", pods::spec(pods::IDLE)).await);
    status_shows_pods_and_why_they_wait(&space, &instance).await;
    doctor_passes_and_changes_nothing(&cluster).await;
    iam::assert_allows_all_calls(&cluster, &[]).await;
    doctor_names_each_fault(&space).await;
    imported_classes_are_accepted(&space).await;
    cleanup_needs_no_leader_and_a_yes(&cluster, &instance).await;
    cluster.finish().await;
}

async fn status_shows_pods_and_why_they_wait(space: &TestNamespace, instance: &str) {
    let unknown_class = json!({"metadata": {"annotations": {"solopod.io/class": "missing"}}});
    space.apply(pods::with(pods::pod("lost", pods::spec(pods::IDLE)), unknown_class)).await;
    space.apply(pods::pod("unplaced", pods::with(pods::spec(pods::IDLE), json!({"nodeSelector": {"a": "b"}})))).await;
    space.pod_where("lost", "wait for its class", |pod| pod["status"].to_string().contains("ClassNotFound")).await;
    space.pod_where("unplaced", "be refused", |pod| pods::condition(pod, "PodScheduled")["status"] == "False").await;

    let settled = async || {
        let status = parsed(&node_agent(&space.sandbox, &["status", "-o", "json"]).await);
        let class = find(&status["classes"], "name", "default");
        (class["warm"] == 1 && class["inUse"] == 1 && status["spareInstances"][0]["state"] == "Running")
            .then_some(status)
    };
    let status = space.eventually("the pool to fill again", settled).await;
    assert_eq!(status["leader"], "node-agent-0");
    assert_eq!((&status["nodes"][0]["ready"], &status["nodes"][0]["pods"]), (&json!(true), &json!(2)));
    assert_ne!(status["spareInstances"][0]["instance"], instance);
    let launched = &space.sandbox.snapshot().await.unwrap().instances[instance];
    let web = find(&status["pods"], "name", "web");
    let shown = json!([web["instance"], web["instanceType"], web["market"], web["reason"]]);
    assert_eq!(shown, json!([instance, launched.instance_type, "OnDemand", null]));
    assert_eq!(find(&status["pods"], "name", "unplaced")["reason"], "Unschedulable");

    // With no --config, the settings come from the chart's ConfigMap.
    let metadata = json!({"name": "settings", "labels": {"app.kubernetes.io/name": "solopod"}});
    let data = json!({"config.yaml": std::fs::read_to_string(space.sandbox.settings(0)).unwrap()});
    space.apply(json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": data})).await;
    let table =
        tokio::process::Command::from(space.sandbox.command("node-agent")).arg("status").output().await.unwrap();
    let table = Output::from(table);
    assert_says(&table.stdout, &[instance, "on-demand", "ClassNotFound: there is no InstanceClass \"missing\""]);
    println!("{}", table.stdout);
    space.kubectl(&["delete", "pod", "lost", "unplaced"]).await;
}

async fn doctor_passes_and_changes_nothing(cluster: &Cluster) {
    let contents = async || {
        let all = cluster.snapshot().await.unwrap();
        let live = all.instances.into_values().filter(|it| it.state.is_live());
        (live.map(|it| it.id).collect::<Vec<_>>(), all.interfaces.into_keys().collect::<Vec<_>>())
    };
    let before = contents().await;
    let output = node_agent(cluster, &["doctor", "-o", "json"]).await;
    assert_eq!(output.code, 0, "{output:#?}");
    let findings = parsed(&output);
    let subjects =
        ["cluster", "leader", "AWS identity", "ec2:TerminateInstances", "class default on solopod", "trunking"];
    for subject in subjects.into_iter().chain([account::SUBNETS[2], account::GROUP_AGENT]) {
        assert_eq!(find(&findings, "subject", subject)["verdict"], "passed", "{subject}");
    }
    assert_says(&output.stdout, &["system:serviceaccount:solopod:solopod has all"]);
    assert_eq!(contents().await, before);
}

async fn doctor_names_each_fault(space: &TestNamespace) {
    let class = |name: &str, image: &str| {
        let spec =
            json!({"images": {"amd64": image, "arm64": image}, "instanceTypes": ["t3.*"], "securityGroups": ["sg-0f"]});
        json!({"apiVersion": "solopod.io/v1alpha1", "kind": "InstanceClass", "metadata": {"name": name}, "spec": spec})
    };
    apply(space, &format!("{}\n{}", class("arm", account::IMAGE_ARM64), class("gone", "ami-0f"))).await;
    let request = json!({"source": "request", "approve": true});
    let nodes = json!([{"name": "solopod", "subnets": [account::SUBNETS[0], "subnet-0f"]}]);
    let file = settings_with(&space.sandbox, json!({"nodes": nodes, "kubeletApi": {"certificate": request}}));
    let code = "UnauthorizedOperation".into();
    let refusal = Fault::FailCall { action: "TerminateInstances".into(), code, times: 1, after_effect: false };
    space.sandbox.inject(refusal).await.unwrap();

    let output = node_agent(&space.sandbox, &["doctor", "--config", file.path().to_str().unwrap()]).await;
    println!("{}", output.stdout);
    assert_eq!(output.code, 1, "{output:#?}");
    let lines: Vec<_> = output.stdout.lines().collect();
    for (problem, remedy) in [
        ("approve signers kubernetes.io/kubelet-serving", "node-agent manifests"),
        ("TerminateInstances failed with UnauthorizedOperation", "allow ec2:TerminateInstances"),
        ("subnet-0f", "nodes[].subnets"),
        ("sg-0f", "securityGroups"),
        ("it is for arm64", "image for x86_64"),
        ("not visible to this account", "copy or share it"),
    ] {
        let fits =
            |pair: &[&str]| pair[0].starts_with("FAILED") && pair[0].contains(problem) && pair[1].contains(remedy);
        assert!(lines.windows(2).any(fits), "{problem:?} and {remedy:?} are not in:\n{}", output.stdout);
    }
    space.kubectl(&["delete", "instanceclass", "arm", "gone"]).await;
}

async fn imported_classes_are_accepted(space: &TestNamespace) {
    let sample = concat!(env!("CARGO_MANIFEST_DIR"), "/../node-agent/src/commands/import/sample.json");
    let classes = node_agent(&space.sandbox, &["import-config", sample, "--only", "classes"]).await;
    assert_says(&classes.stderr, &["not carried over: BootstrapAgent.S3Bucket"]);
    let tried = space.try_kubectl(&["apply", "--dry-run=server", "-f", "-"], classes.stdout.as_bytes()).await;
    assert_eq!((tried.code, tried.stdout.lines().count()), (0, 3), "{tried:#?}");
}

async fn cleanup_needs_no_leader_and_a_yes(cluster: &Cluster, instance: &str) {
    let ours = async || {
        let all = cluster.snapshot().await.unwrap();
        let instances = all.instances.values().filter(|it| it.state.is_live()).map(|it| &it.tags);
        let trunks =
            all.interfaces.values().map(|it| &it.tags).filter(|tags| tags.contains_key("solopod.io/interface"));
        instances.chain(trunks).filter(|tags| tags.get("solopod.io/cluster").is_some_and(|it| it == "sandbox")).count()
    };
    let led = node_agent(cluster, &["cleanup", "--yes"]).await;
    assert_says(&led.stdout, &[instance, "/web", "trunk in subnet-"]);
    assert_says(&led.stderr, &["node-agent-0 is the active leader"]);
    let elsewhere = testkit::control_plane::ControlPlane::shared().await.unwrap().kubeconfig();
    let astray = node_agent(cluster, &["cleanup", "--yes", "--kubeconfig", elsewhere.to_str().unwrap()]).await;
    assert_says(&astray.stderr, &["nothing was removed", "was made by another cluster"]);

    cluster.inject(Fault::SignalAgent { signal: AgentSignal::Stop, replica: 0 }).await.unwrap();
    let unconfirmed = node_agent(cluster, &["cleanup", "--cluster-is-gone"]).await;
    assert_says(&unconfirmed.stderr, &["nothing was removed"]);
    let another = node_agent(cluster, &["cleanup", "--yes", "--release", "another"]).await;
    assert_says(&another.stderr, &["--release disagrees with", "where it is solopod"]);
    assert_eq!((led.code, unconfirmed.code, ours().await), (1, 1, 3));

    let removed = node_agent(cluster, &["cleanup", "--yes"]).await;
    assert_says(&removed.stdout, &["Removed 3 of 3."]);
    assert_eq!((removed.code, ours().await), (0, 0));
    cluster.restart_agent(None, std::time::Duration::ZERO).await.unwrap();
}
