//! `node-agent` with nothing but what the chart gives it.

use std::path::Path;
use std::process::Command;
use std::time::Duration;

use serde_json::{Value, json};
use testkit::control_plane::ControlPlane;
use testkit::ec2::{Simulator, account};
use testkit::sandbox::{BUSYBOX, EC2, OwnedSandbox, Sandbox};
use testkit::tools::Process;
use tokio::net::TcpListener;
use tokio::task::spawn_blocking;

use crate::controller::{self, Place};
use crate::helm::{NAME, NAMESPACE, NODE, Release, TIMEOUT, list, text, values};

fn pod(name: &str, command: &str) -> Value {
    json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name},
        "spec": {
            "nodeSelector": {"type": "virtual-kubelet"},
            "tolerations": [{"key": "virtual-kubelet.io/provider", "operator": "Exists"}],
            "restartPolicy": "Never",
            "containers": [{"name": "main", "image": BUSYBOX, "command": ["sh", "-c", command]}],
        },
    })
}

/// Runs kubectl until its output, or its complaint, holds `wanted`.
async fn until_said(release: &Release, arguments: &[&str], wanted: &str) {
    let mut said = String::new();
    let look = async || {
        said = release.run("kubectl", arguments).await.unwrap_or_else(|complaint| complaint);
        said.contains(wanted).then_some(())
    };
    let found = testkit::poll(Duration::from_secs(180), look).await;
    assert!(found.is_some(), "expected {wanted:?}, and last saw {said:?}");
}

#[tokio::test]
async fn one_install_leads_to_a_running_pod_and_never_onto_its_own_node() {
    // The sandbox's own controller is left with no job.
    let files = Release::offline();
    let idle = files.write("idle.yaml", "nodes: []\nsecurityGroups: {policies: {enabled: false}}");
    let start = move || OwnedSandbox::start(Path::new(env!("CARGO_BIN_EXE_sandbox")), &["--config", &idle]);
    let owned = spawn_blocking(start).await.unwrap().unwrap();
    let sandbox = Sandbox::clone(&owned);
    let world: Value = serde_json::from_slice(&std::fs::read(sandbox.settings(0)).unwrap()).unwrap();
    let (release, address) = (Release::in_cluster(sandbox.kubeconfig()), text(&world["address"]));

    let restricted = json!({"pod-security.kubernetes.io/enforce": "restricted"});
    let metadata = json!({"name": NAMESPACE, "labels": restricted});
    release.apply(&json!({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata})).await;
    let architecture = if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" };
    let images = json!({"amd64": account::IMAGE_X86_64, "arm64": account::IMAGE_ARM64});
    let on_label = |key| json!({"matchExpressions": [{"key": key, "operator": "Exists"}]});
    let terms = json!({"nodeSelectorTerms": [on_label("type"), on_label("kubernetes.io/os")]});
    let notes = release
        .install(&values(json!({
            "config": {
                "nodes": [{"name": NODE, "subnets": account::SUBNETS, "architecture": architecture}],
                "agent": world["agent"],
                "defaultClass": "declared",
                "metricsAddress": "0.0.0.0:9091",
                "namespaceWebhook": {"address": "0.0.0.0:9445", "url": format!("https://{address}:9445")},
                "securityGroups": {"webhooks": {"url": format!("https://{address}:9443")}},
            },
            "instanceClasses": {"declared": {"images": images, "instanceTypes": ["t3.*", "t4g.*"]}},
            // These would put the controller on the virtual node if the chart let them.
            "tolerations": [{"operator": "Exists"}],
            "affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": terms}},
        })))
        .await;
    assert!(!notes.contains("clusterDns"), "{notes}");

    let slice = ["get", "endpointslice/kubernetes", "--namespace=default"];
    let server = "--output=jsonpath=https://{.endpoints[0].addresses[0]}:{.ports[0].port}";
    let api_server = release.kubectl(&[&slice[..], &[server]].concat()).await;
    let place = Place { address: address.to_owned(), api_server, ec2: format!("http://{EC2}") };
    let log = release.dir().join("node-agent.log");
    let mut command = ["sh", "-c", r#"exec "$@" >"$0" 2>&1"#, log.to_str().unwrap()].map(String::from).to_vec();
    command.extend(controller::command(&release, &place).await);

    let checks = async {
        controller::node_ready(&release).await;
        run_a_pod(&release).await;
        webhooks_are_trusted(&release).await;
        controller_stays_unscheduled(&release).await;
        spawn_blocking(move || owned.finish()).await.unwrap().unwrap();
    };
    // The sandbox's end is the controller's too, so only an end before that is a fault.
    let controller = async {
        if let Ok(end) = sandbox.exec("node-agent-0", &command).await {
            assert_eq!(end.code, 137, "{}", testkit::tools::log_tail(&log));
        }
        std::future::pending().await
    };
    tokio::select! { () = checks => {}, () = controller => {} }
    let log = std::fs::read_to_string(log).unwrap();
    assert!(log.contains("leading") && !log.contains("is forbidden"), "{log}");
}

async fn run_a_pod(release: &Release) {
    let mut pod = pod("resolver", "nslookup kubernetes.default.svc.cluster.local");
    pod["metadata"]["namespace"] = json!("default");
    let file = release.write("pod.json", &pod.to_string());
    let within = async |arguments: &[&str]| release.kubectl(&[arguments, &["--namespace=default"]].concat()).await;
    within(&["create", "--filename", &file]).await;
    within(&["wait", "--for=jsonpath={.status.phase}=Succeeded", "pod/resolver", TIMEOUT]).await;
    let log = within(&["logs", "resolver"]).await;
    assert!(log.contains("10.96.0.1\n"), "{log}");
}

async fn webhooks_are_trusted(release: &Release) {
    let forge = ["annotate", "--namespace=default", "pod/resolver", "vpc.amazonaws.com/pod-eni=[]"];
    until_said(release, &forge, "denied the request").await;
}

/// The scheduler looks at nodes only for a pod whose claims are bound.
async fn bind_the_log_claim(release: &Release) {
    let (modes, size) = (["ReadWriteMany"], json!({"storage": "1Gi"}));
    let spec = json!({"accessModes": modes, "capacity": size, "hostPath": {"path": "/logs"}});
    release
        .apply(&json!({"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": "logs"}, "spec": spec}))
        .await;
    let metadata = json!({"name": "logs", "annotations": {"pv.kubernetes.io/bind-completed": "yes"}});
    let spec = json!({"accessModes": modes, "resources": {"requests": size}, "volumeName": "logs"});
    release
        .apply(&json!({"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": metadata, "spec": spec}))
        .await;
}

async fn controller_stays_unscheduled(release: &Release) {
    bind_the_log_claim(release).await;
    let selector = format!("--selector=app.kubernetes.io/instance={NAME}");
    // New pods, so that the scheduler judges them with the virtual node in view.
    release.kubectl(&["delete", "pods", &selector]).await;
    let verdicts = ["get", "pods", &selector, "--output=jsonpath={.items[*].status.conditions[0].reason}"];
    until_said(release, &verdicts, "Unschedulable Unschedulable").await;
    for pod in list(&release.get("pods").await["items"]) {
        let message = text(&pod["status"]["conditions"][0]["message"]);
        assert!(message.contains("3 node(s) didn't match Pod's node affinity"), "{message}");
    }
}

#[tokio::test]
async fn an_api_server_that_verifies_kubelets_accepts_the_requested_certificate() {
    let plane = ControlPlane::builder().controller_manager().verify_kubelets().start().await.unwrap();
    let release = Release::in_cluster(plane.kubeconfig());
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let ec2 = format!("http://{}", listener.local_addr().unwrap());
    let simulator = Simulator::default();
    tokio::spawn(simulator.serve(listener));
    // An address of its own, so that the chart's ports are free whatever else runs.
    let address = format!("127.{}.{}.2", rand::random_range(1..255), rand::random_range(1..255));
    let with = |certificate: Value| {
        let api = json!({"certificate": certificate});
        values(json!({"config": {"metricsAddress": format!("{address}:9090"), "kubeletApi": api}}))
    };
    let place = Place { address: address.clone(), api_server: format!("https://{}", plane.address()), ec2 };
    let start = async || {
        let words = controller::command(&release, &place).await;
        let mut command = Command::new(&words[0]);
        command.args(&words[1..]);
        Process::spawn(command, release.dir().join("node-agent.log")).unwrap()
    };

    release.install(&with(json!({"source": "selfSigned"}))).await;
    let first = start().await;
    controller::node_ready(&release).await;
    let mut waiting = pod("waiting", "true");
    waiting["spec"]["nodeName"] = json!(NODE);
    release.apply(&waiting).await;
    until_said(&release, &["logs", "waiting"], "unknown authority").await;
    first.signal(rustix::process::Signal::TERM);
    first.ended().await;

    release.upgrade(&with(json!({"source": "request", "approve": true}))).await;
    let _second = start().await;
    // The pod has no class and so no log; that answer can only come from the kubelet API.
    until_said(&release, &["logs", "waiting"], "waiting to start").await;
}
