//! Carries out the action of a probe or a hook. Failures are worded as a kubelet words them.

use std::time::Duration;

use http::header::{ACCEPT, AUTHORIZATION, CONNECTION, LOCATION, USER_AGENT};
use http::{HeaderMap, HeaderName, HeaderValue, Request, StatusCode};
use hyper_util::rt::TokioIo;
use tonic::Code;
use tonic::transport::Endpoint;
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::health_client::HealthClient;
use url::Url;
use vm_agent_proto::v1::action::Kind;
use vm_agent_proto::v1::session_output::Output;
use vm_agent_proto::v1::{Action, GrpcAction, HttpAction, SessionStart};

use super::model::ProbeResult;
use crate::error_chain::error_chain;
use crate::http_client::{self, HttpError, authority};
use crate::network::Dialer;
use crate::runtime::{self, Run};

/// Of a command's output or a reply's body.
const MAX_OUTPUT_BYTES: usize = 10 << 10;
const MAX_REDIRECTS: usize = 10;
const PROBE_AGENT: &str = "kube-probe/1.34";
const HOOK_AGENT: &str = "kube-lifecycle/1.34";

/// The pod, as its probes and hooks reach it.
#[derive(Default)]
pub(super) struct Target {
    pub ip: String,
    pub dialer: Dialer,
}

pub(super) async fn probe(action: &Action, run: &dyn Run, pod: &Target, limit: Duration) -> ProbeResult {
    let check = async {
        match &action.kind {
            Some(Kind::Exec(exec)) => match execute(run, &exec.command).await {
                Ok((0, _)) => ProbeResult::Passed,
                Ok((_, output)) => ProbeResult::Failed(output),
                Err(error) => ProbeResult::Errored(error_chain(&error)),
            },
            Some(Kind::Http(http)) => match get(http, pod, PROBE_AGENT).await {
                Ok(status) if (200..400).contains(&status.as_u16()) => ProbeResult::Passed,
                Ok(status) => ProbeResult::Failed(format!("HTTP probe failed with statuscode: {}", status.as_u16())),
                Err(failure) => ProbeResult::Failed(error_chain(&failure)),
            },
            Some(Kind::Tcp(tcp)) => match http_client::connect(&pod.dialer, &address(&tcp.host, tcp.port, pod)).await {
                Ok(_) => ProbeResult::Passed,
                Err(error) => ProbeResult::Failed(error.to_string()),
            },
            Some(Kind::Grpc(grpc)) => {
                check_health(grpc, pod).await.map_or_else(ProbeResult::Failed, |()| ProbeResult::Passed)
            }
            Some(Kind::Invalid(why)) => ProbeResult::Errored(why.clone()),
            Some(Kind::SleepSeconds(_)) | None => ProbeResult::Errored("missing probe handler".into()),
        }
    };
    tokio::time::timeout(limit, check).await.unwrap_or_else(|_| ProbeResult::Failed(too_slow(action, pod, limit)))
}

pub(super) async fn hook(action: &Action, run: &dyn Run, pod: &Target) -> Result<(), String> {
    match &action.kind {
        Some(Kind::Exec(exec)) => match execute(run, &exec.command).await.map_err(|error| error_chain(&error))? {
            (0, _) => Ok(()),
            (code, output) => Err(format!("command '{}' exited with {code}: {output}", exec.command.join(" "))),
        },
        Some(Kind::Http(http)) => call_hook(http, pod).await.map_err(|failure| error_chain(&failure)),
        Some(Kind::SleepSeconds(seconds)) => {
            tokio::time::sleep(Duration::from_secs(*seconds)).await;
            Ok(())
        }
        Some(Kind::Invalid(why)) => Err(why.clone()),
        Some(Kind::Tcp(_) | Kind::Grpc(_)) | None => Err("invalid handler".into()),
    }
}

fn too_slow(action: &Action, pod: &Target, limit: Duration) -> String {
    match &action.kind {
        Some(Kind::Exec(exec)) => format!("command timed out: {:?} timed out after {limit:?}", exec.command.join(" ")),
        Some(Kind::Http(http)) => format!(
            "Get \"{}\": context deadline exceeded (Client.Timeout exceeded while awaiting headers)",
            url(http, pod).map(String::from).unwrap_or_default()
        ),
        Some(Kind::Tcp(tcp)) => format!("dial tcp {}: i/o timeout", address(&tcp.host, tcp.port, pod)),
        _ => format!("timeout: health rpc did not complete within {limit:?}"),
    }
}

fn address(host: &str, port: u32, pod: &Target) -> String {
    authority([host, &pod.ip].into_iter().find(|host| !host.is_empty()).unwrap_or("127.0.0.1"), port)
}

/// Returns the exit code and the start of the output.
async fn execute(run: &dyn Run, command: &[String]) -> Result<(i32, String), runtime::Error> {
    // With no command, a session would attach.
    if command.is_empty() {
        return Err(runtime::Error::Session("the command is empty".into()));
    }
    let mut start = SessionStart { command: command.to_vec(), stdout: true, stderr: true, ..SessionStart::default() };
    start.end_with_caller = true;
    let mut session = match run.session(start).await {
        // The executor drops this task when it learns that the run has ended.
        Err(runtime::Error::NotRunning) => std::future::pending().await,
        session => session?,
    };
    let mut output = Vec::new();
    while let Some(message) = session.output.recv().await {
        match message? {
            Output::Stdout(data) | Output::Stderr(data) => {
                output.extend_from_slice(&data[..data.len().min(MAX_OUTPUT_BYTES - output.len())]);
            }
            Output::ExitCode(code) => return Ok((code, String::from_utf8_lossy(&output).into_owned())),
        }
    }
    Err(runtime::Error::Session("the command ended with no exit code".into()))
}

fn url(action: &HttpAction, pod: &Target) -> Result<Url, url::ParseError> {
    let scheme = if action.https { "https" } else { "http" };
    let address = address(&action.host, action.port, pod);
    let slash = if action.path.starts_with('/') { "" } else { "/" };
    Url::parse(&format!("{scheme}://{address}{slash}{}", action.path))
}

fn headers(action: &HttpAction, user_agent: &'static str) -> Result<HeaderMap, http::Error> {
    let mut headers = HeaderMap::new();
    for header in &action.headers {
        headers.try_append(HeaderName::try_from(&header.name)?, HeaderValue::try_from(&header.value)?)?;
    }
    for (name, default) in [(USER_AGENT, user_agent), (ACCEPT, "*/*"), (CONNECTION, "close")] {
        // An empty value asks for no such header.
        if headers.entry(&name).or_insert(HeaderValue::from_static(default)).is_empty() {
            headers.remove(name);
        }
    }
    Ok(headers)
}

#[derive(Debug, thiserror::Error)]
enum GetError {
    #[error("invalid URL")]
    Url(#[from] url::ParseError),
    #[error("Get \"{0}\"")]
    Exchange(Url, #[source] HttpError),
    #[error("Get \"{0}\": stopped after {MAX_REDIRECTS} redirects")]
    Redirects(Url),
}

/// As on a kubelet, any reply will do, even with a broken body, and a server that turns out not to speak TLS is asked
/// again without it.
async fn call_hook(action: &HttpAction, pod: &Target) -> Result<(), GetError> {
    let mut outcome = get(action, pod, HOOK_AGENT).await;
    if let Err(GetError::Exchange(_, HttpError::NoTls)) = outcome {
        let mut plain = HttpAction { https: false, ..action.clone() };
        plain.headers.retain(|header| !header.name.eq_ignore_ascii_case(AUTHORIZATION.as_str()));
        outcome = get(&plain, pod, HOOK_AGENT).await;
    }
    match outcome {
        Ok(_) | Err(GetError::Exchange(_, HttpError::Body(_))) => Ok(()),
        Err(error) => Err(error),
    }
}

/// Follows redirects on the same host only.
async fn get(action: &HttpAction, pod: &Target, user_agent: &'static str) -> Result<StatusCode, GetError> {
    let mut url = url(action, pod)?;
    for _ in 0..MAX_REDIRECTS {
        let exchange = async {
            let headers = headers(action, user_agent).map_err(HttpError::Request)?;
            let request = headers.iter().fold(Request::builder(), |request, (name, value)| request.header(name, value));
            let stream = http_client::connect(&pod.dialer, &http_client::address(&url)).await?;
            http_client::send(stream, &url, request, MAX_OUTPUT_BYTES).await
        };
        let reply = exchange.await.map_err(|error| GetError::Exchange(url.clone(), error))?;
        let redirects = matches!(reply.status().as_u16(), 301..=303 | 307 | 308);
        let location = reply.headers().get(LOCATION).and_then(|location| url.join(location.to_str().ok()?).ok());
        match location.filter(|next| redirects && next.host() == url.host()) {
            Some(next) => url = next,
            None => return Ok(reply.status()),
        }
    }
    Err(GetError::Redirects(url))
}

async fn check_health(action: &GrpcAction, pod: &Target) -> Result<(), String> {
    let address = address("", action.port, pod);
    let (dialer, target) = (pod.dialer.clone(), address.clone());
    let connector = tower::service_fn(move |_| {
        let (dialer, target) = (dialer.clone(), target.clone());
        async move { dialer.connect(target).await.map(TokioIo::new) }
    });
    let connect = async {
        let endpoint = Endpoint::from_shared(format!("http://{address}"))?.user_agent(PROBE_AGENT)?;
        endpoint.connect_with_connector(connector).await
    };
    let channel = connect
        .await
        .map_err(|error| format!("error: failed to connect service at {address:?}: {}", error_chain(&error)))?;
    let reply = HealthClient::new(channel).check(HealthCheckRequest { service: action.service.clone() }).await;
    match reply.map(|reply| reply.get_ref().status()) {
        Ok(ServingStatus::Serving) => Ok(()),
        Ok(other) => Err(format!("service unhealthy (responded with {:?})", other.as_str_name())),
        Err(status) if status.code() == Code::Unimplemented => Err(format!(
            "error: this server does not implement the grpc health protocol (grpc.health.v1.Health): {}",
            status.message()
        )),
        Err(status) => Err(format!(
            "error: health rpc probe failed: rpc error: code = {:?} desc = {}",
            status.code(),
            status.message()
        )),
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    use tokio::net::TcpListener;

    use super::*;

    async fn answering(reply: &'static str) -> HttpAction {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let port = listener.local_addr().unwrap().port().into();
        tokio::spawn(async move {
            let (mut stream, _) = listener.accept().await.unwrap();
            stream.write_all(reply.as_bytes()).await.unwrap();
            stream.shutdown().await.unwrap();
            let _ = stream.read_to_end(&mut Vec::new()).await;
        });
        HttpAction { port, ..HttpAction::default() }
    }

    #[tokio::test]
    async fn a_body_that_is_cut_short_fails_a_probe_but_not_a_hook() {
        let short = "HTTP/1.1 200 OK\r\nContent-Length: 3\r\n\r\nok";
        assert!(get(&answering(short).await, &Target::default(), PROBE_AGENT).await.is_err());
        call_hook(&answering(short).await, &Target::default()).await.unwrap();
        assert!(call_hook(&answering("HTTP/1.1 200 OK\r\n").await, &Target::default()).await.is_err());
    }
}
