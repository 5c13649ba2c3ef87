//! Names, Services, and what is closed to a pod.

use serde_json::{Value, json};

use super::support::*;
use crate::harness::TestNamespace;
use crate::harness::pods::{IDLE, container, pod, spec, with};

/// The sandbox's own addresses: its CoreDNS, the Service before it, and its simulated metadata service.
const CORE_DNS: &str = "10.0.255.1";
const CLUSTER_DNS: &str = "10.96.0.10";
const METADATA: &str = "10.0.255.2";

#[tokio::test]
async fn the_hosts_file_names_the_pod_and_its_aliases_unless_a_mount_covers_it() {
    let space = TestNamespace::new().await;
    space.apply(config_map("own", json!({"hosts": "127.0.0.1 own\n"}))).await;
    let cover = with(mount("own", "/etc/hosts"), json!({"subPath": "hosts"}));
    let containers =
        [container("main", "cat /etc/hosts"), shell("covered", "cat /etc/hosts", json!({"volumeMounts": [cover]}))];
    let fields = json!({
        "hostname": "box",
        "subdomain": "shelf",
        "hostAliases": [{"ip": "127.0.0.9", "hostnames": ["one", "two"]}],
        "volumes": [{"name": "own", "configMap": {"name": "own"}}],
    });
    let hosts = space.output("named", spec_of(containers, fields)).await;

    let ip = space.pod_now("named").await["status"]["podIP"].clone();
    assert!(hosts.starts_with("# Kubernetes-managed hosts file.\n"), "{hosts}");
    assert_holds(&hosts, &format!("\n{}\tbox.shelf.{}.svc.cluster.local\tbox\n", text(&ip), space.name));
    assert_holds(&hosts, "\n127.0.0.9\tone\ttwo\n");
    assert_eq!(space.log_of("named", "covered").await, "127.0.0.1 own\n");
}

#[tokio::test]
async fn each_dns_policy_gives_its_resolver() {
    let space = TestNamespace::new().await;
    let search = format!("search {}.svc.cluster.local svc.cluster.local cluster.local", space.name);
    let cluster = format!("nameserver {CLUSTER_DNS}\noptions ndots:5\n{search}\n");
    let instances = format!("nameserver {CORE_DNS}\n");
    let config =
        json!({"nameservers": [CORE_DNS], "searches": ["own.test"], "options": [{"name": "ndots", "value": "2"}]});
    let cases = [
        ("cluster", json!({}), cluster.clone()),
        ("default", json!({"dnsPolicy": "Default"}), instances.clone()),
        ("host", json!({"hostNetwork": true}), instances),
        ("host-cluster", json!({"hostNetwork": true, "dnsPolicy": "ClusterFirstWithHostNet"}), cluster),
        (
            "none",
            json!({"dnsPolicy": "None", "dnsConfig": config}),
            format!("nameserver {CORE_DNS}\noptions ndots:2\nsearch own.test\n"),
        ),
        (
            "merged",
            json!({"dnsConfig": config}),
            format!("nameserver {CORE_DNS}\nnameserver {CLUSTER_DNS}\noptions ndots:2\n{search} own.test\n"),
        ),
    ];
    let check = async |(name, fields, expected): (&str, Value, String)| {
        assert_eq!(space.output(name, with(spec("sort /etc/resolv.conf"), fields)).await, expected, "{name}");
    };
    futures::future::join_all(cases.map(check)).await;
}

#[tokio::test]
async fn a_short_name_leads_to_a_services_endpoints_as_they_change() {
    let space = TestNamespace::new().await;
    let select = |app| service("web", json!({"selector": {"app": app}, "ports": [{"port": 80, "targetPort": 8080}]}));
    space.apply(select("blue")).await;
    for name in ["blue", "green"] {
        space.apply(with(pod(name, spec(&web_server(8080))), json!({"metadata": {"labels": {"app": name}}}))).await;
    }
    space.ready("blue").await;
    // From an endpoint, so that a pod's way to itself is tried too.
    let answers = async |with: &str| {
        space.comes_true("blue", "main", &format!("timeout 5 wget -qO- http://web 2>&1 | grep -q {with}")).await
    };
    answers("blue").await;

    space.apply(select("green")).await;
    answers("green").await;

    space.delete("green").await;
    answers("refused").await;
}

#[tokio::test]
async fn a_udp_service_follows_its_endpoints() {
    let space = TestNamespace::new().await;
    let service = space.apply(service("names", json!({"ports": [{"port": 53, "protocol": "UDP"}]}))).await;
    let client = space.start("client", spec(IDLE)).await;
    let lead_to = async |address: &str| {
        let slice = json!({
            "apiVersion": "discovery.k8s.io/v1",
            "kind": "EndpointSlice",
            "metadata": {"name": "names", "labels": {"kubernetes.io/service-name": "names"}},
            "addressType": "IPv4",
            "endpoints": [{"addresses": [address]}],
            "ports": [{"name": "", "port": 53, "protocol": "UDP"}],
        });
        space.apply(slice).await
    };
    let ask = format!(
        "timeout 2 nslookup -type=a kube-dns.kube-system.svc.cluster.local {}",
        text(&service["spec"]["clusterIP"])
    );
    let answered = format!("{ask} | grep -q 'Address: {CLUSTER_DNS}$'");

    lead_to(CORE_DNS).await;
    space.comes_true("client", "main", &answered).await;
    lead_to(text(&client["status"]["podIP"])).await;
    space.comes_true("client", "main", &format!("! {answered}")).await;
    lead_to(CORE_DNS).await;
    space.comes_true("client", "main", &answered).await;
}

#[tokio::test]
async fn the_api_server_answers_at_its_cluster_address() {
    let space = TestNamespace::new().await;
    space.start("client", spec(IDLE)).await;
    let ask = r"printf 'GET / HTTP/1.0\r\n\r\n' | timeout 5 nc kubernetes.default $KUBERNETES_SERVICE_PORT";
    space.comes_true("client", "main", &format!("{ask} | grep -q 'HTTP request to an HTTPS server'")).await;
}

#[tokio::test]
async fn the_metadata_service_is_open_only_to_a_pod_with_an_instance_profile() {
    let space = TestNamespace::new().await;
    let ask = || spec(&format!("wget -qO- http://{METADATA}/latest/meta-data/instance-id 2>&1; true"));
    let profile = json!({"metadata": {"annotations": {"compute.amazonaws.com/instance-profile": "reader"}}});
    space.apply(with(pod("granted", ask()), profile)).await;

    assert_holds(&space.output("plain", ask()).await, "Connection refused");

    space.ended("granted", "Succeeded").await;
    // The service itself answers, and wants a token.
    assert_holds(&space.logs("granted").await, "401 Unauthorized");
}

#[tokio::test]
async fn a_host_port_leads_to_its_container_port() {
    let space = TestNamespace::new().await;
    let fields = json!({"ports": [{"containerPort": 8080, "hostPort": 18080}], "readinessProbe": {"tcpSocket": {"port": 8080}, "periodSeconds": 1}});
    let pod = space.start("mapped", spec_of([shell("main", &web_server(8080), fields)], json!({}))).await;
    let address = format!("{}:18080", text(&pod["status"]["podIP"])).parse().unwrap();
    assert_eq!(get_page(space.sandbox.connect(address).await.unwrap()).await, "mapped");
}
