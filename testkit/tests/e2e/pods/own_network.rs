//! What a pod can do because it has a network namespace of its own.

use serde_json::json;

use super::support::*;
use crate::harness::pods::{IDLE, instance, pod, spec, with};
use crate::harness::{TestNamespace, debian};

#[tokio::test]
async fn the_agents_port_can_be_bound_and_the_pod_is_told_who_answers_outside() {
    let space = TestNamespace::new().await;
    let port = space.agent_port();
    let fields = json!({"ports": [{"containerPort": port}], "readinessProbe": {"httpGet": {"port": port}}});
    space.start("bold", spec_of([shell("main", &web_server(port as u16), fields)], json!({}))).await;
    assert_eq!(space.warning("bold", "leads to the instance's agent").await["reason"], "NotApplied");
    let mut forward = Talk::start(space.command(&["port-forward", "--address=127.0.0.1", "bold", &format!(":{port}")]));
    assert_eq!(forward.forwarded_page().await, "bold");
}

#[tokio::test]
async fn sysctls_and_loopback_are_the_pods_own_unless_it_has_host_network() {
    let space = TestNamespace::new().await;
    let sysctls = json!({"securityContext": {"sysctls": [{"name": "net.ipv4.tcp_keepalive_time", "value": "77"}]}});
    let (own, host) = tokio::join!(
        space.start("own", with(spec(IDLE), sysctls)),
        space.start("host", with(spec(IDLE), json!({"hostNetwork": true})))
    );
    let (read, namespace) = ("cat /proc/sys/net/ipv4/tcp_keepalive_time", "readlink /proc/self/ns/net");
    assert_eq!(space.exec("own", read).await, "77\n");
    assert_ne!(space.on_machine(&instance(&own), read).await, "77\n");
    let to_agent = format!("nc 127.0.0.1 {} 2>&1; true", space.agent_port());
    assert_holds(&space.exec("own", &to_agent).await, "Connection refused");
    assert_eq!(space.exec("host", namespace).await, space.on_machine(&instance(&host), namespace).await);
}

const CAPTURE: &str = "set -e
    iptables -t nat -A PREROUTING -p tcp -j REDIRECT --to-ports 15006
    iptables -t nat -A OUTPUT -o lo -j RETURN
    iptables -t nat -A OUTPUT -m owner --uid-owner 1337 -j RETURN
    iptables -t nat -A OUTPUT -p tcp -j REDIRECT --to-ports 15001";

/// A server with no address is the connection's original destination.
const PROXY: &str = "exec haproxy -f /dev/stdin <<END
global
  maxconn 100
defaults
  mode http
listen inbound
  bind :15006
  http-response set-header via inbound
  server app 127.0.0.1:8080
listen outbound
  bind :15001
  http-response set-header via outbound
  server original 0.0.0.0
END";

/// Its one step runs behind Docker's bridge.
const BUILD: &str = r#"set -e
    dockerd --iptables --ip6tables=false --data-root=/docker >/tmp/dockerd.log 2>&1 &
    until docker info >/dev/null 2>&1; do kill -0 $! || { cat /tmp/dockerd.log; exit 1; }; sleep 0.2; done
    mkdir /build; cd /build; cp /bin/busybox .
    printf 'FROM scratch\nCOPY busybox /\nRUN ["/busybox", "wget", "-O/page", "http://web"]\n' >Dockerfile
    DOCKER_BUILDKIT=0 docker build -t built .
    echo "the image has: $(docker run --rm built /busybox cat /page)""#;

#[tokio::test]
async fn haproxy_captures_a_pods_traffic_and_docker_builds_from_a_service() {
    let cluster = debian::cluster(&[]).await;
    let space = cluster.space().await;
    space.apply(service("web", json!({"selector": {"app": "web"}, "ports": [{"port": 80, "targetPort": 8080}]}))).await;
    space.apply(with(pod("server", spec(&web_server(8080))), json!({"metadata": {"labels": {"app": "web"}}}))).await;
    space.ready("server").await;
    space.comes_true("server", "main", "timeout 5 wget -qO- http://web").await;

    let admin = json!({"securityContext": {"capabilities": {"add": ["NET_ADMIN"]}}});
    let proxy = json!({"securityContext": {"runAsUser": 1337}, "readinessProbe": {"tcpSocket": {"port": 15001}}});
    let app = shell("main", &web_server(8080), json!({"readinessProbe": {"httpGet": {"port": 8080}}}));
    let init = json!({"initContainers": [debian::container("capture", CAPTURE, admin)]});
    let meshed = space.start("meshed", spec_of([app, debian::container("proxy", PROXY, proxy)], init)).await;
    let fetch =
        |host: &str| format!("wget -SqO- http://{host} 2>&1 | grep -v '^ *[A-Z]' | grep 'via\\|^[a-z]' | xargs");
    assert_eq!(space.exec("meshed", &fetch("web")).await, "via: outbound server\n");
    assert_eq!(space.exec("server", &fetch(text(&meshed["status"]["podIP"]))).await, "via: inbound meshed\n");

    let privileged = json!({"securityContext": {"privileged": true}, "volumeMounts": [mount("docker", "/docker")]});
    let builder = spec_of([debian::container("main", BUILD, privileged)], json!({"volumes": [empty_dir("docker")]}));
    assert_holds(&space.output("builder", builder).await, "the image has: server\n");
    cluster.finish().await;
}
