//! Authentication and authorization.

use serde_json::json;
use testkit::control_plane::{ControlPlane, Identity};
use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;

use crate::node::{TestNode, eventually, https, reply, with_timeout};

/// Claims the highest rights, and is its own authority.
fn self_signed_administrator(plane: &ControlPlane) -> Identity {
    let (key, mut params) = (rcgen::KeyPair::generate().unwrap(), rcgen::CertificateParams::default());
    params.distinguished_name.push(rcgen::DnType::OrganizationName, "system:masters");
    let mut identity = plane.authority().client("admin", None).unwrap();
    (identity.certificate, identity.key) = (params.self_signed(&key).unwrap().pem(), key.serialize_pem());
    identity
}

#[tokio::test]
async fn unauthenticated_clients_get_401_on_every_path() {
    let node = TestNode::start().await;
    for path in ["/healthz", "/pods", "/containerLogs/{ns}/p/main", "/exec/{ns}/p/main", "/stats/summary", "/nothing"] {
        let url = node.url(path);
        let forged = https(Some(self_signed_administrator(node.plane))).get(&url);
        for request in [https(None).get(&url), https(None).get(&url).bearer_auth("nonsense"), forged] {
            assert_eq!(reply(request).await, (401, "Unauthorized".to_owned()), "{path}");
        }
    }
    assert_eq!(node.get("/healthz").await, (200, "ok".to_owned()));
    assert_eq!(node.get("/nothing").await.0, 404);
}

#[tokio::test]
async fn each_path_takes_its_own_right_on_this_node() {
    let (node, other) = (TestNode::start().await, TestNode::start().await);
    let name = &node.name;
    let rights = format!("--verb=get --resource=nodes/metrics,nodes/pods --resource-name={name}");
    node.kubectl(&format!("create clusterrole {name} {rights}")).await.unwrap();
    let subjects = format!("--serviceaccount={name}:default --group={name}");
    node.kubectl(&format!("create clusterrolebinding {name} --clusterrole={name} {subjects}")).await.unwrap();
    let may = format!("auth can-i get nodes/{name} --subresource=pods --as=x --as-group={name}");
    eventually(async || node.kubectl(&may).await.ok()).await;

    let token = node.plane.token(name, "default").await.unwrap();
    let member = https(Some(node.plane.authority().client("kim", Some(name)).unwrap()));
    for (url, code) in [
        (node.url("/metrics/resource"), 200),
        (node.url("/pods"), 200),
        (node.url("/stats/summary"), 403),
        (node.url("/healthz"), 403),
        (node.url("/containerLogs/{ns}/p/main"), 403),
        (other.url("/pods"), 403),
    ] {
        assert_eq!(reply(https(None).get(&url).bearer_auth(&token)).await.0, code, "{url}");
        assert_eq!(reply(member.get(&url)).await.0, code, "{url}");
    }
    let (_, refusal) = reply(member.post(node.url("/exec/{ns}/p/main"))).await;
    assert_eq!(refusal, "Forbidden (user=kim, verb=create, resource=nodes, subresource(s)=[proxy])");
}

#[tokio::test]
async fn an_authority_file_replaces_the_clusters_and_is_read_again() {
    let (plane, file) = (ControlPlane::shared().await.unwrap(), tempfile::NamedTempFile::new().unwrap());
    std::fs::write(&file, self_signed_administrator(plane).certificate).unwrap();
    let node = TestNode::with_settings(json!({"clientCaFile": file.path()})).await;
    assert_eq!(node.get("/healthz").await.0, 401);
    std::fs::write(&file, plane.authority().certificate()).unwrap();
    eventually(async || (node.get("/healthz").await.0 == 200).then_some(())).await;
}

#[tokio::test]
async fn silent_sockets_are_closed_and_lock_nobody_out() {
    let node = TestNode::start().await;
    let mut silent = Vec::new();
    for _ in 0..270 {
        silent.push(TcpStream::connect(node.address).await.unwrap());
    }
    assert_eq!(node.get("/healthz").await.0, 200);
    for mut socket in silent {
        assert_eq!(with_timeout(socket.read(&mut [0])).await.unwrap_or(0), 0);
    }
}
