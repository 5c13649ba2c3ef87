//! The calls of the protocol.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use futures::future::{join_all, try_join_all};
use futures::{StreamExt, TryStreamExt};
use parking_lot::Mutex;
use tokio_stream::wrappers::WatchStream;
use tokio_util::sync::CancellationToken;
use tonic::{Code, Request, Response, Status, Streaming};
use vm_agent_proto::v1::{self, Empty};

use super::debugging::Debugging;
use super::streams::{self, Replies};
use crate::blocking::blocking;
use crate::daemon_sets::DaemonSets;
use crate::error_chain::error_chain;
use crate::supervisor::{self, Host, NetworkState, Refusal, RequestError, Supervisor};
use crate::tls::{Identity, IdentityError};
use crate::{disk_use, logs, time};

const MAX_PULLED_IMAGES: usize = 256;
/// An NFS server that hangs must not cost the other figures.
const VOLUME_USAGE_LIMIT: Duration = Duration::from_secs(1);

type Reply<T> = Result<Response<T>, Status>;

pub(crate) struct Service {
    instance_id: String,
    identity: Arc<Identity>,
    supervisor: Supervisor,
    host: Arc<Host>,
    daemon_sets: Arc<DaemonSets>,
    debugging: Debugging,
    pulled: Mutex<BTreeSet<String>>,
    /// Ends the `SyncServices` call in force.
    services_call: Mutex<CancellationToken>,
}

impl Service {
    pub fn new(
        instance_id: String,
        identity: Arc<Identity>,
        supervisor: Supervisor,
        host: Arc<Host>,
        daemon_sets: Arc<DaemonSets>,
    ) -> Self {
        Self {
            debugging: Debugging::new(host.clone(), supervisor.clone()),
            instance_id,
            identity,
            supervisor,
            host,
            daemon_sets,
            pulled: Mutex::default(),
            services_call: Mutex::default(),
        }
    }

    async fn ask(&self, request: supervisor::Request) -> Reply<Empty> {
        answer(self.supervisor.request(request).await)
    }

    async fn pull(&self, image: &v1::Image) -> Result<(), Status> {
        if let Some(images) = &self.host.images {
            let failed = |why| Status::unknown(format!("cannot pull {}: {why}", image.reference));
            images.ensure(image).await.map_err(|error| failed(error.cause().message))?;
        }
        let mut pulled = self.pulled.lock();
        if pulled.len() < MAX_PULLED_IMAGES {
            pulled.insert(image.reference.clone());
        }
        Ok(())
    }
}

fn answer(outcome: Result<(), RequestError>) -> Reply<Empty> {
    outcome.map(|()| Response::new(Empty {})).map_err(|error| {
        let code = match &error {
            RequestError::Refused(Refusal::Taken | Refusal::Unclaimed | Refusal::Interrupted) => {
                Code::FailedPrecondition
            }
            RequestError::Refused(Refusal::Older { .. } | Refusal::Differs(_)) => Code::Aborted,
            RequestError::Refused(Refusal::Invalid(_)) => Code::InvalidArgument,
            RequestError::State(_) => Code::Internal,
            RequestError::ShuttingDown => Code::Unavailable,
        };
        Status::new(code, error_chain(&error))
    })
}

#[async_trait::async_trait]
impl v1::agent_server::Agent for Service {
    type WatchStatusStream = Replies<v1::PodStatus>;
    type WatchDaemonSetsStream = Replies<v1::DaemonSetStatuses>;
    type ReadLogStream = Replies<v1::LogBatch>;
    type SessionStream = Replies<v1::SessionOutput>;
    type ForwardStream = Replies<v1::Chunk>;

    async fn describe(&self, _: Request<Empty>) -> Reply<v1::Description> {
        Ok(Response::new(v1::Description {
            instance_id: self.instance_id.clone(),
            agent_version: env!("CARGO_PKG_VERSION").into(),
            pod_uid: self.supervisor.view().status.pod_uid.clone(),
            pulled_images: self.pulled.lock().iter().cloned().collect(),
            certificate_expires_at: self.identity.expires_at(),
            at_risk: self.supervisor.view().at_risk.clone().map(Into::into),
            protocol_revision: vm_agent_proto::PROTOCOL_REVISION,
        }))
    }

    async fn get_signing_request(&self, _: Request<Empty>) -> Reply<v1::SigningRequest> {
        let der = self.identity.signing_request().map_err(|error| Status::internal(error_chain(&error)))?;
        Ok(Response::new(v1::SigningRequest { der: der.into() }))
    }

    async fn install_certificate(&self, request: Request<v1::Certificate>) -> Reply<Empty> {
        let identity = self.identity.clone();
        match tokio::task::spawn_blocking(move || identity.install(&request.get_ref().der)).await {
            Ok(Ok(())) => Ok(Response::new(Empty {})),
            Ok(Err(error @ IdentityError::Certificate(_))) => Err(Status::invalid_argument(error_chain(&error))),
            Ok(Err(error)) => Err(Status::internal(error_chain(&error))),
            Err(error) => Err(Status::internal(error.to_string())),
        }
    }

    async fn pull_images(&self, request: Request<v1::PullRequest>) -> Reply<Empty> {
        let images = &request.get_ref().images;
        if images.len() > MAX_PULLED_IMAGES {
            return Err(Status::invalid_argument(format!("at most {MAX_PULLED_IMAGES} images can be pulled ahead")));
        }
        try_join_all(images.iter().map(|image| self.pull(image))).await?;
        Ok(Response::new(Empty {}))
    }

    async fn prefetch_images(&self, request: Request<v1::PullRequest>) -> Reply<Empty> {
        let is_unclaimed = self.supervisor.view().status.pod_uid.is_empty();
        if let Some(store) = self.host.images.as_ref().filter(|_| is_unclaimed) {
            store.prefetch(request.into_inner().images.into_iter().take(MAX_PULLED_IMAGES).collect());
        }
        Ok(Response::new(Empty {}))
    }

    async fn claim(&self, request: Request<v1::ClaimRequest>) -> Reply<Empty> {
        self.ask(supervisor::Request::Claim { uid: request.into_inner().pod_uid }).await
    }

    async fn apply(&self, request: Request<v1::PodSpec>) -> Reply<Empty> {
        let spec = request.into_inner();
        if let Some(store) = self.host.images.as_ref().filter(|_| self.supervisor.view().spec.generation == 0) {
            let of_volumes = spec.volumes.iter().filter_map(|volume| match &volume.source {
                Some(v1::volume::Source::Image(image)) => Some(image),
                _ => None,
            });
            store.keep_prefetched(spec.containers.iter().flat_map(|container| &container.image).chain(of_volumes));
        }
        self.ask(supervisor::Request::Apply(Box::new(spec))).await
    }

    async fn stop(&self, request: Request<v1::StopRequest>) -> Reply<Empty> {
        let request = request.into_inner();
        let grace_ends = time::now() + time::millis(request.grace_millis);
        self.ask(supervisor::Request::Stop { uid: request.pod_uid, grace_ends }).await
    }

    async fn watch_status(&self, _: Request<Empty>) -> Reply<Self::WatchStatusStream> {
        // The view holds more than the status.
        let mut sent = None;
        let views = WatchStream::new(self.supervisor.watch())
            .filter(move |view| std::future::ready(sent.replace(view.status.sequence) != sent));
        Ok(Response::new(views.map(|view| Ok(view.status.clone())).boxed()))
    }

    async fn sync_services(&self, request: Request<Streaming<v1::ServiceChanges>>) -> Reply<Empty> {
        // A late change from a replaced controller must not land on its successor's table.
        let replaced = CancellationToken::new();
        std::mem::replace(&mut *self.services_call.lock(), replaced.clone()).cancel();
        let mut messages = request.into_inner();
        let (mut reported, mut is_isolated) = (None, false);
        while let Some(message) = replaced.run_until_cancelled(messages.message()).await {
            let Some(changes) = message? else { return Ok(Response::new(Empty {})) };
            is_isolated = changes.policy.as_ref().map_or(is_isolated, |it| it.ingress.is_some() || it.egress.is_some());
            let applied = self.host.apply_network(&changes).await;
            let state = match &applied {
                Err(error) => Some(NetworkState::Failed(error.cause().into())),
                Ok(_) if changes.awaits_policy => None,
                Ok(false) if is_isolated => Some(NetworkState::Unenforceable),
                Ok(_) => Some(NetworkState::Loaded),
            };
            if let Some(state) = state.filter(|state| reported.replace(state.clone()).as_ref() != Some(state)) {
                self.ask(supervisor::Request::NetworkSynced(state)).await?;
            }
            applied.map_err(|error| {
                tracing::warn!(error = error_chain(&error), "cannot apply the network rules");
                let code = if error.is_bad_input() { Code::InvalidArgument } else { Code::Internal };
                Status::new(code, error_chain(&error))
            })?;
        }
        Err(Status::aborted("a newer call keeps the Service rules"))
    }

    async fn read_log(&self, request: Request<v1::LogRequest>) -> Reply<Self::ReadLogStream> {
        let request = request.into_inner();
        let (supervisor, host) = match &*request.daemon_set {
            "" => (self.supervisor.clone(), self.host.clone()),
            name => (self.daemon_sets.pod_of(name))
                .ok_or_else(|| Status::not_found(format!("the DaemonSet {name:?} has no pod on this instance")))?,
        };
        let view = supervisor.view();
        let first = view.spec.containers.iter().find(|it| it.kind() == v1::ContainerKind::App);
        let name = first.filter(|_| request.container.is_empty()).map_or(&request.container, |it| &it.name);
        let runs = view.containers.get(name);
        let (id, live) = if request.previous {
            let missing = || Status::not_found(format!("previous terminated container {name:?} not found"));
            (runs.and_then(|runs| runs.last.as_ref()).ok_or_else(missing)?, None)
        } else {
            let runs = runs.ok_or_else(|| Status::not_found(format!("container {name:?} has not started")))?;
            (&runs.latest, runs.live.clone())
        };
        let ended = async move {
            if let Some(run) = live {
                run.wait().await;
            }
        };
        let batches = logs::read(host.runtime.log_dir(id), &request, ended);
        Ok(Response::new(batches.map_err(|error| Status::internal(format!("cannot read the log: {error}"))).boxed()))
    }

    async fn session(&self, request: Request<Streaming<v1::SessionInput>>) -> Reply<Self::SessionStream> {
        streams::session(&self.supervisor, &self.debugging, request.into_inner()).await.map(Response::new)
    }

    async fn forward(&self, request: Request<Streaming<v1::ForwardInput>>) -> Reply<Self::ForwardStream> {
        let dialer = self.host.firewall.dialer(self.supervisor.view().spec.host_network);
        streams::forward(&dialer, request.into_inner()).await.map(Response::new)
    }

    async fn read_usage(&self, _: Request<Empty>) -> Reply<v1::Usage> {
        let view = self.supervisor.view();
        // A container that ends meanwhile has no figures.
        let readings = view.containers.iter().map(|(name, runs)| async move {
            let run = runs.live.as_ref()?;
            let usage = run.usage().await.ok()?;
            Some(v1::ContainerUsage {
                name: name.clone(),
                started_at: run.started_at(),
                cpu_nanos: usage.cpu_nanos,
                memory_working_set_bytes: usage.memory_working_set_bytes,
                cgroup: usage.cgroup,
            })
        });
        let containers = join_all(readings.collect::<Vec<_>>()).await.into_iter().flatten().collect();
        let cpu_nanos = self.host.runtime.pod_cpu_nanos().await;
        let (host, time) = (self.host.clone(), time::now());
        let [received, sent] = host.firewall.counters(view.spec.host_network).map_or([None; 2], |both| both.map(Some));
        let disk = disk_use::of_file_system("", &host.state_dir);
        let volumes = tokio::time::timeout(VOLUME_USAGE_LIMIT, blocking(move || host.volumes.usage(&view.spec))).await;
        Ok(Response::new(v1::Usage {
            time,
            containers,
            cpu_nanos,
            volumes: volumes.unwrap_or_default(),
            disk,
            received,
            sent,
        }))
    }

    async fn apply_daemon_sets(&self, request: Request<v1::DaemonSetPods>) -> Reply<Empty> {
        answer(self.daemon_sets.apply(request.into_inner()).map_err(Into::into))
    }

    async fn watch_daemon_sets(&self, _: Request<Empty>) -> Reply<Self::WatchDaemonSetsStream> {
        Ok(Response::new(WatchStream::new(self.daemon_sets.watch()).map(Ok).boxed()))
    }

    async fn release_cache(&self, _: Request<Empty>) -> Reply<v1::ReleasedCache> {
        if !self.supervisor.view().status.finished {
            return Err(Status::aborted("the pod has not ended"));
        }
        let host = self.host.clone();
        match blocking(move || host.volumes.release_cache()).await {
            Ok(was_used) => Ok(Response::new(v1::ReleasedCache { was_used })),
            Err(error) => Err(Status::internal(format!("cannot unmount: {error}"))),
        }
    }

    async fn release_volumes(&self, request: Request<v1::StopRequest>) -> Reply<Empty> {
        self.stop(request).await?;
        let has_ended = self.supervisor.watch().wait_for(|view| view.status.finished).await.is_ok();
        if !has_ended {
            return Err(Status::unavailable("the agent is shutting down"));
        }
        let host = self.host.clone();
        let released = blocking(move || host.volumes.release()).await;
        released.map(|()| Response::new(Empty {})).map_err(|error| Status::internal(format!("cannot unmount: {error}")))
    }
}
