//! One bootstrapped agent.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures::stream::BoxStream;
use futures::{FutureExt, StreamExt};
use jiff::Timestamp;
use provider_core::cloud::Backoff;
use provider_core::{BoxError, Clock, InstanceId, PodUid, error_chain};
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;
use vm_agent_proto::v1;

use super::channel::{self, Client, classify, quick, replies};
use super::client::GrpcClient;
use super::transport::{OwnBody, Traffic};
use crate::agent::bootstrap::renewal_time;
use crate::agent::{Agent, AgentError, Replies};

const RENEWAL_RETRY: Backoff = Backoff::new(Duration::from_secs(5), Duration::from_mins(1));

pub(super) struct GrpcAgent {
    peer: Arc<Peer>,
    control: Client,
    _renewal: AbortOnDropHandle<()>,
}

struct Peer {
    grpc: Arc<GrpcClient>,
    id: InstanceId,
    address: SocketAddr,
    certified_until: watch::Sender<Option<Timestamp>>,
}

impl GrpcAgent {
    pub fn new(grpc: Arc<GrpcClient>, id: InstanceId, address: SocketAddr) -> Self {
        let peer = Arc::new(Peer { grpc, id, address, certified_until: watch::Sender::new(None) });
        let renewal = AbortOnDropHandle::new(tokio::spawn(peer.clone().keep_certified()));
        Self { control: peer.client(Traffic::Control), peer, _renewal: renewal }
    }

    /// The client for calls that change the agent.
    fn fenced(&self) -> Result<Client, AgentError> {
        self.peer.grpc.check_fence().map(|()| self.control.clone())
    }

    async fn pull_request(&self, references: Vec<String>) -> v1::PullRequest {
        let mut images = Vec::new();
        for reference in references {
            let mut image = v1::Image { reference, ..v1::Image::default() };
            if let Some(ecr) = &self.peer.grpc.settings.ecr {
                image.resolved = ecr.resolve(&image.reference).await;
            }
            images.push(image);
        }
        v1::PullRequest { images }
    }

    /// A connection for one stream, so that a slow reader holds up nothing else.
    fn bulk(&self) -> Client {
        self.peer.client(Traffic::Bulk)
    }
}

impl Peer {
    fn client(self: &Arc<Self>, traffic: Traffic) -> Client {
        let peer = self.clone();
        channel::lazy(traffic, move || {
            let peer = peer.clone();
            async move {
                let dialled = peer.grpc.dialler.dial(&peer.id, peer.address).await.map_err(channel::cause)?;
                let refusal = |why: &str| BoxError::from(format!("the agent at {} {why} {}", peer.address, peer.id));
                let end = dialled.certified_until.ok_or_else(|| refusal("has no certificate for"))?;
                peer.certified_until.send_replace(Some(end));
                if end < Timestamp::now() {
                    return Err(refusal("awaits a new certificate for"));
                }
                Ok(dialled.stream)
            }
            .boxed()
        })
    }

    async fn keep_certified(self: Arc<Self>) {
        let (mut seen, mut backoff) = (self.certified_until.subscribe(), RENEWAL_RETRY);
        loop {
            let lifetime = self.grpc.settings.certificate_lifetime;
            let due = seen.borrow_and_update().map_or(Timestamp::MAX, |end| renewal_time(end, lifetime));
            if tokio::time::timeout(Clock::default().until(due), seen.changed()).await.is_ok() {
                continue;
            }
            // Boxed, or thousands of these idle tasks would each be the size of an bootstrap.
            match self.grpc.bootstrap(&self.id, self.address).boxed().await {
                Ok((_, end)) => {
                    self.certified_until.send_replace(Some(end));
                    backoff = RENEWAL_RETRY;
                }
                Err(error) => {
                    tracing::warn!(instance = %self.id, error = error_chain(&error), "cannot renew the agent's certificate")
                }
            }
            backoff.wait().await;
        }
    }
}

#[async_trait]
impl Agent for GrpcAgent {
    async fn pull_images(&self, references: Vec<String>) -> Result<(), AgentError> {
        let request = self.pull_request(references).await;
        self.fenced()?.pull_images(request).await.map(drop).map_err(classify)
    }

    async fn prefetch_images(&self, references: Vec<String>) -> Result<(), AgentError> {
        let request = self.pull_request(references).await;
        quick(self.fenced()?.prefetch_images(request)).await.map(drop)
    }

    async fn claim(&self, pod: &PodUid) -> Result<(), AgentError> {
        let mut client = self.fenced()?;
        let taken = client.claim(v1::ClaimRequest { pod_uid: pod.to_string() }).map(|reply| match reply {
            Err(status) if status.code() == tonic::Code::FailedPrecondition => Ok(tonic::Response::new(true)),
            other => other.map(|response| response.map(|_| false)),
        });
        if quick(taken).await? { Err(AgentError::Taken) } else { Ok(()) }
    }

    async fn apply(&self, spec: v1::PodSpec) -> Result<(), AgentError> {
        quick(self.fenced()?.apply(spec)).await.map(drop)
    }

    async fn stop(&self, pod: &PodUid, grace: Duration) -> Result<(), AgentError> {
        quick(self.fenced()?.stop(stop_request(pod, grace))).await.map(drop)
    }

    async fn watch_status(&self) -> Result<Replies<v1::PodStatus>, AgentError> {
        quick(self.control.clone().watch_status(v1::Empty {})).await.map(replies)
    }

    async fn sync_services(&self, changes: BoxStream<'static, v1::ServiceChanges>) -> Result<(), AgentError> {
        let mut request = tonic::Request::new(futures::stream::empty());
        request.extensions_mut().insert(OwnBody::of(changes));
        self.fenced()?.sync_services(request).await.map(drop).map_err(classify)
    }

    async fn read_log(&self, request: v1::LogRequest) -> Result<Replies<v1::LogBatch>, AgentError> {
        quick(self.bulk().read_log(request)).await.map(replies)
    }

    async fn session(
        &self,
        input: BoxStream<'static, v1::SessionInput>,
    ) -> Result<Replies<v1::SessionOutput>, AgentError> {
        quick(self.bulk().session(Input(input))).await.map(replies)
    }

    async fn forward(&self, input: BoxStream<'static, v1::ForwardInput>) -> Result<Replies<v1::Chunk>, AgentError> {
        quick(self.bulk().forward(Input(input))).await.map(replies)
    }

    async fn read_usage(&self) -> Result<v1::Usage, AgentError> {
        quick(self.control.clone().read_usage(v1::Empty {})).await
    }

    async fn release_volumes(&self, pod: &PodUid, grace: Duration) -> Result<(), AgentError> {
        self.fenced()?.release_volumes(stop_request(pod, grace)).await.map(drop).map_err(classify)
    }

    async fn release_cache(&self) -> Result<bool, AgentError> {
        Ok(self.fenced()?.release_cache(v1::Empty {}).await.map_err(classify)?.get_ref().was_used)
    }

    async fn apply_daemon_sets(&self, pods: v1::DaemonSetPods) -> Result<(), AgentError> {
        quick(self.fenced()?.apply_daemon_sets(pods)).await.map(drop)
    }

    async fn watch_daemon_sets(&self) -> Result<Replies<v1::DaemonSetStatuses>, AgentError> {
        quick(self.control.clone().watch_daemon_sets(v1::Empty {})).await.map(replies)
    }
}

fn stop_request(pod: &PodUid, grace: Duration) -> v1::StopRequest {
    v1::StopRequest { pod_uid: pod.to_string(), grace_millis: grace.as_millis().try_into().unwrap_or(u64::MAX) }
}

/// Hides a stream's lifetime, without which the compiler cannot prove a call with it to be `Send`.
struct Input<T>(BoxStream<'static, T>);

impl<T> futures::Stream for Input<T> {
    type Item = T;

    fn poll_next(mut self: std::pin::Pin<&mut Self>, cx: &mut std::task::Context<'_>) -> std::task::Poll<Option<T>> {
        self.0.poll_next_unpin(cx)
    }
}
