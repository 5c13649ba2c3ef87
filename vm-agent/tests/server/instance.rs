//! An agent process, with directories and a metadata service of its own.

use std::fs;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::Stdio;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use axum::http::{HeaderMap, StatusCode};
use axum::routing::{get, put};
use futures::TryStreamExt;
use rustix::process::{Pid, Signal, kill_process, kill_process_group};
use tempfile::TempDir;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::net::TcpListener;
use tokio::process::{Child, Command};
use tonic::transport::Channel;
use vm_agent_proto::v1::agent_client::AgentClient;
use vm_agent_proto::v1::container_state::State;
use vm_agent_proto::v1::{self, Container, Empty, PodSpec, PodStatus, RestartPolicy};

use crate::authority::{Authority, trusting_channel};

pub const ID: &str = "i-0123456789abcdef0";
pub const UID: &str = "pod-uid";
/// Runs until it is told to stop.
pub const IDLE: &str = "trap 'exit 0' TERM; echo up; sleep 300 & wait";
pub const TIMEOUT: Duration = Duration::from_secs(120);

pub struct Instance {
    pub authority: Authority,
    pub address: SocketAddr,
    pub spot_notice: Arc<OnceLock<String>>,
    metadata: SocketAddr,
    /// A command that executes its arguments.
    wrapper: &'static [&'static str],
    agent: Option<Child>,
    root: TempDir,
}

impl Instance {
    pub async fn boot() -> Self {
        Self::boot_under(&["env"]).await
    }

    /// Its state directory is a file system of 1 MiB, which lasts as long as the agent.
    pub async fn boot_with_small_disk() -> Self {
        const MOUNT: &str = r#"mkdir state && mount -t tmpfs -o size=1m disk state && exec "$0" "$@""#;
        Self::boot_under(&["unshare", "--map-root-user", "--mount", "sh", "-c", MOUNT]).await
    }

    async fn boot_under(wrapper: &'static [&'static str]) -> Self {
        let (authority, root, spot_notice) = (Authority::new(), TempDir::new().unwrap(), Arc::default());
        fs::write(root.path().join("ca.pem"), authority.pem()).unwrap();
        fs::create_dir(root.path().join("work")).unwrap();
        let metadata = serve(metadata_service(Arc::clone(&spot_notice))).await;
        let mut instance = Self { authority, address: metadata, spot_notice, metadata, wrapper, agent: None, root };
        instance.start_agent().await;
        instance
    }

    pub async fn running(policy: RestartPolicy, containers: impl Into<Vec<Container>>) -> Self {
        let instance = Self::boot().await;
        instance.claim(UID).await.unwrap();
        instance.apply(pod(policy, containers)).await.unwrap();
        instance
    }

    pub async fn start_agent(&mut self) {
        let mut agent = Command::new(self.wrapper[0])
            .args(&self.wrapper[1..])
            .arg(env!("CARGO_BIN_EXE_vm-agent"))
            .args("serve --runtime process --no-host-setup --address 127.0.0.1 --port 0 --ca-file ca.pem".split(' '))
            .args(["--state-dir", "state", "--run-dir", "run", "--log-level", "info"])
            .arg(format!("--metadata-endpoint=http://{}", self.metadata))
            .current_dir(self.root.path())
            .stderr(Stdio::piped())
            .kill_on_drop(true)
            .spawn()
            .unwrap();
        let mut lines = BufReader::new(agent.stderr.take().unwrap()).lines();
        self.address = loop {
            let line = lines.next_line().await.unwrap().expect("the agent ended");
            println!("{line}");
            if let Some(address) = line.split(' ').find_map(|field| field.strip_prefix("address=")) {
                break address.parse().unwrap();
            }
        };
        tokio::spawn(async move {
            while let Ok(Some(line)) = lines.next_line().await {
                println!("{line}");
            }
        });
        self.agent = Some(agent);
    }

    pub async fn kill_agent(&mut self) {
        self.agent.take().unwrap().kill().await.unwrap();
    }

    pub async fn reboot(&mut self) {
        self.kill_agent().await;
        self.kill_runs();
        fs::remove_dir_all(self.root.path().join("run")).unwrap();
        self.start_agent().await;
    }

    /// Kills each container made by [`shell`], and its monitor first.
    fn kill_runs(&self) {
        for line in fs::read_to_string(self.file("pids")).unwrap_or_default().lines() {
            let pids: Vec<_> = line.split(' ').map(|pid| Pid::from_raw(pid.parse().unwrap()).unwrap()).collect();
            // The id may have passed to a stranger.
            let dir = fs::read_link(format!("/proc/{}/cwd", pids[1].as_raw_nonzero()));
            if dir.is_ok_and(|dir| dir.starts_with(self.root.path())) {
                let _ = (kill_process(pids[0], Signal::KILL), kill_process_group(pids[1], Signal::KILL));
            }
        }
    }

    /// A file in the containers' working directory.
    pub fn file(&self, name: &str) -> PathBuf {
        self.root.path().join("work").join(name)
    }

    pub fn channel(&self) -> Channel {
        trusting_channel(self.address, Some(self.authority.controller()))
    }

    pub fn client(&self) -> AgentClient<Channel> {
        AgentClient::new(self.channel())
    }

    pub async fn claim(&self, uid: &str) -> Result<(), tonic::Code> {
        let mut client = self.client();
        client.claim(v1::ClaimRequest { pod_uid: uid.into() }).await.map_err(|status| status.code())?;
        self.sync_network().await;
        Ok(())
    }

    /// As a controller does on each connection. A first container waits for it.
    pub async fn sync_network(&self) {
        let table = v1::ServiceChanges { replace: true, ..Default::default() };
        self.client().sync_services(futures::stream::iter([table])).await.unwrap();
    }

    pub async fn apply(&self, mut spec: PodSpec) -> Result<(), tonic::Code> {
        for container in &mut spec.containers {
            container.working_dir = self.file("").to_str().unwrap().into();
        }
        self.client().apply(spec).await.map(drop).map_err(|status| status.code())
    }

    pub async fn stop(&self, grace_millis: u64) {
        self.client().stop(v1::StopRequest { pod_uid: UID.into(), grace_millis }).await.unwrap();
    }

    pub async fn status_where(&self, wanted: impl Fn(&PodStatus) -> bool) -> PodStatus {
        let mut statuses = self.client().watch_status(Empty {}).await.unwrap().into_inner();
        let mut last = PodStatus::default();
        loop {
            let next = tokio::time::timeout(TIMEOUT, statuses.message()).await;
            let status = next.unwrap_or_else(|_| panic!("stuck at {last:#?}")).unwrap().unwrap();
            assert!(status.sequence > last.sequence);
            if wanted(&status) {
                return status;
            }
            last = status;
        }
    }

    pub async fn ready(&self) -> PodStatus {
        self.status_where(|status| !status.containers.is_empty() && status.containers.iter().all(|it| it.ready)).await
    }

    pub async fn finished(&self) -> PodStatus {
        self.status_where(|status| status.finished).await
    }

    /// Waits for the first line of the latest run of `app`.
    pub async fn first_line(&self) -> String {
        let request = v1::LogRequest { container: "app".into(), follow: true, ..Default::default() };
        let batch = self.client().read_log(request).await.unwrap().into_inner().message().await.unwrap().unwrap();
        String::from_utf8(batch.records[0].data.to_vec()).unwrap()
    }

    pub async fn log(&self, previous: bool) -> Result<String, tonic::Code> {
        let request = v1::LogRequest { container: "app".into(), previous, ..Default::default() };
        let batches = self.client().read_log(request).await.map_err(|status| status.code())?.into_inner();
        let batches: Vec<_> = batches.try_collect().await.unwrap();
        let bytes = batches.into_iter().flat_map(|batch| batch.records).flat_map(|record| record.data);
        Ok(String::from_utf8(bytes.collect()).unwrap())
    }
}

impl Drop for Instance {
    fn drop(&mut self) {
        self.agent = None;
        self.kill_runs();
    }
}

pub async fn serve(routes: axum::Router) -> SocketAddr {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    tokio::spawn(axum::serve(listener, routes).into_future());
    address
}

/// Answers only requests that carry its token.
fn metadata_service(notice: Arc<OnceLock<String>>) -> axum::Router {
    fn answer(headers: &HeaderMap, body: Option<String>) -> Result<String, StatusCode> {
        headers.get("x-aws-ec2-metadata-token").filter(|token| *token == "token").ok_or(StatusCode::UNAUTHORIZED)?;
        body.ok_or(StatusCode::NOT_FOUND)
    }
    axum::Router::new()
        .route("/latest/api/token", put(async || "token"))
        .route("/latest/meta-data/instance-id", get(async |headers: HeaderMap| answer(&headers, Some(ID.into()))))
        .route(
            "/latest/meta-data/spot/instance-action",
            get(move |headers: HeaderMap| async move { answer(&headers, notice.get().cloned()) }),
        )
}

pub fn command(script: &str) -> Vec<String> {
    ["/bin/sh", "-c", script].map(String::from).into()
}

/// A container named `app`.
pub fn shell(script: &str) -> Container {
    Container { name: "app".into(), command: command(&format!("echo $PPID $$ >>pids; {script}")), ..Default::default() }
}

pub fn pod(policy: RestartPolicy, containers: impl Into<Vec<Container>>) -> PodSpec {
    PodSpec {
        generation: 1,
        uid: UID.into(),
        ip: "127.0.0.1".into(),
        restart_policy: policy.into(),
        termination_grace_seconds: 300,
        containers: containers.into(),
        ..Default::default()
    }
}

/// How the pod's last container ended.
pub fn end(status: &PodStatus) -> v1::Terminated {
    match status.containers.last().unwrap().state.clone().unwrap().state.unwrap() {
        State::Terminated(end) => end,
        other => panic!("it has not ended: {other:?}"),
    }
}
