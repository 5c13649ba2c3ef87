//! Each kind of probe, against servers of the test's own.

use std::net::SocketAddr;

use axum::http::{HeaderMap, StatusCode};
use axum::response::Redirect;
use axum::routing::get;
use tokio::net::{TcpListener, TcpSocket};
use tonic::transport::server::TcpIncoming;
use tonic::transport::{Server, ServerTlsConfig};
use tonic_health::ServingStatus;
use vm_agent_proto::v1::action::Kind;
use vm_agent_proto::v1::{self, Container, PodStatus, RestartPolicy};

use crate::authority::Authority;
use crate::instance::{IDLE, Instance, command, serve, shell};

/// Gives each probe a container. One with no text must pass; the others must fail with an event that begins so.
async fn check(cases: Vec<(Kind, Option<String>)>) {
    let containers = cases.iter().enumerate().map(|(number, (kind, _))| {
        let action = Some(v1::Action { kind: Some(kind.clone()) });
        let probe = v1::Probe { action, period_seconds: 1, timeout_seconds: 1, ..Default::default() };
        Container { name: format!("c{number}"), readiness_probe: Some(probe), ..shell(IDLE) }
    });
    let instance = Instance::running(RestartPolicy::Always, containers.collect::<Vec<_>>()).await;
    for (number, (_, failure)) in cases.iter().enumerate() {
        let fails_with = |status: &PodStatus, text: &str| {
            let mut events = status.events.iter().filter(|event| event.container == format!("c{number}"));
            events.any(|event| event.message.starts_with(&format!("Readiness probe failed: {text}")))
        };
        let settled = |status: &PodStatus| match failure {
            Some(text) => fails_with(status, text) && !status.containers[number].ready,
            None => status.containers[number].ready,
        };
        tokio::time::timeout(crate::instance::TIMEOUT, instance.status_where(settled))
            .await
            .expect("a probe's verdict");
    }
}

fn http(address: SocketAddr, path: &str) -> v1::HttpAction {
    v1::HttpAction { port: address.port().into(), path: path.into(), ..Default::default() }
}

#[tokio::test]
async fn exec() {
    let exec = |script| Kind::Exec(v1::ExecAction { command: command(script) });
    check(vec![
        (exec("true"), None),
        (exec("echo not yet >&2; false"), Some("not yet\n".into())),
        (exec("sleep 3"), Some("command timed out: \"/bin/sh -c sleep 3\" timed out after 1s".into())),
    ])
    .await;
}

#[tokio::test]
async fn tcp() {
    let open = serve(axum::Router::new()).await;
    // Bound, so that nobody else gets the port, but not listening.
    let socket = TcpSocket::new_v4().unwrap();
    socket.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let closed = socket.local_addr().unwrap();
    let tcp = |address: SocketAddr| Kind::Tcp(v1::TcpAction { port: address.port().into(), ..Default::default() });
    let refused = format!("dial tcp {closed}: connect: connection refused");
    check(vec![
        (tcp(open), None),
        (Kind::Http(http(closed, "")), Some(format!("Get \"http://{closed}/\": {refused}"))),
        (tcp(closed), Some(refused)),
    ])
    .await;
}

#[tokio::test]
async fn http_with_headers_and_redirects() {
    let picky = async |uri: axum::http::Uri, headers: HeaderMap| {
        let as_asked = uri.query() == Some("a=b") && headers["host"] == "app.test" && !headers.contains_key("accept");
        if as_asked && headers["user-agent"] == "kube-probe/1.34" { StatusCode::OK } else { StatusCode::BAD_REQUEST }
    };
    let routes = axum::Router::new()
        .route("/picky", get(picky))
        .route("/moved", get(async || Redirect::temporary("/absent")))
        .route("/away", get(async || Redirect::temporary("http://localhost:1/")))
        .route("/loop", get(async || Redirect::temporary("/loop")))
        .route("/slow", get(std::future::pending::<()>));
    let server = serve(routes).await;
    let headers = [("Host", "app.test"), ("Accept", "")];
    let headers = headers.map(|(name, value)| v1::Variable { name: name.into(), value: value.into() }).into();
    check(vec![
        (Kind::Http(v1::HttpAction { headers, ..http(server, "picky?a=b") }), None),
        (Kind::Http(http(server, "/away")), None),
        (Kind::Http(http(server, "/moved")), Some("HTTP probe failed with statuscode: 404".into())),
        (Kind::Http(http(server, "/loop")), Some(format!("Get \"http://{server}/loop\": stopped after 10 redirects"))),
        (Kind::Http(http(server, "/slow")), Some(format!("Get \"http://{server}/slow\": context deadline exceeded"))),
    ])
    .await;
}

#[tokio::test]
async fn http_2_with_an_unknown_certificate() {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let action = v1::HttpAction { https: true, ..http(listener.local_addr().unwrap(), "/") };
    let tls = ServerTlsConfig::new().identity(Authority::new().identity("app.test", &[]));
    let routes = axum::Router::new().route("/", get(async || "fine"));
    let mut server = Server::builder().tls_config(tls).unwrap();
    tokio::spawn(server.add_routes(routes.into()).serve_with_incoming(TcpIncoming::from(listener)));
    check(vec![(Kind::Http(action), None)]).await;
}

#[tokio::test]
async fn an_https_hook_reaches_a_server_without_tls_but_a_probe_does_not() {
    let (sender, mut calls) = tokio::sync::mpsc::unbounded_channel();
    let record = async move |headers: HeaderMap| sender.send(headers.contains_key("authorization")).unwrap();
    let server = serve(axum::Router::new().route("/", get(record))).await;
    let headers = vec![v1::Variable { name: "Authorization".into(), value: "secret".into() }];
    let kind = Kind::Http(v1::HttpAction { https: true, headers, ..http(server, "/") });
    let failure = format!("Get \"https://{server}/\": http: server gave HTTP response to HTTPS client");
    check(vec![(kind.clone(), Some(failure))]).await;

    let hooked = Container { post_start: Some(v1::Action { kind: Some(kind) }), ..shell(IDLE) };
    let instance = Instance::running(RestartPolicy::Never, vec![hooked]).await;
    instance.status_where(|status| status.containers[0].ready).await;
    assert_eq!(calls.try_recv(), Ok(false), "one call, without the login");
}

#[tokio::test]
async fn grpc() {
    let (reporter, health) = tonic_health::server::health_reporter();
    reporter.set_service_status("ill", ServingStatus::NotServing).await;
    let port = serve(tonic::service::Routes::new(health).into_axum_router()).await.port().into();
    let grpc = |service: &str| Kind::Grpc(v1::GrpcAction { port, service: service.into() });
    check(vec![
        (grpc(""), None),
        (grpc("ill"), Some("service unhealthy (responded with \"NOT_SERVING\")".into())),
        (grpc("unknown"), Some("error: health rpc probe failed: rpc error: code = NotFound".into())),
    ])
    .await;
}
