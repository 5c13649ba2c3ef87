//! Runs a command among the files of a pod that has failed, in a new container that ends with its session.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use tokio::sync::{OnceCell, mpsc};
use tonic::Status;
use vm_agent_proto::v1::session_output::Output;
use vm_agent_proto::v1::volume::Source;
use vm_agent_proto::v1::{Container, Image, PodSpec, PullPolicy, SessionStart};

use crate::blocking::blocking;
use crate::error_chain::error_chain;
use crate::runtime::{self, RunId, RunImage, Session, StartRequest};
use crate::supervisor::{Host, Supervisor};

/// Above any restart count, so that these runs take no other's name.
const FIRST_ATTEMPT: u32 = 1 << 31;

pub(super) struct Debugging {
    host: Arc<Host>,
    supervisor: Supervisor,
    prepared: OnceCell<()>,
    count: AtomicU32,
}

fn failed(error: impl std::error::Error + 'static) -> Status {
    Status::unknown(error_chain(&error))
}

/// Its claims have been released, for its successor to have them.
fn container_for(spec: &PodSpec, start: &SessionStart) -> Option<Container> {
    let mut container = spec.containers.iter().find(|it| it.name == start.container)?.clone();
    let claims = spec.volumes.iter().filter(|it| matches!(it.source, Some(Source::Ebs(_) | Source::Nfs(_))));
    container.mounts.retain(|mount| claims.clone().all(|volume| volume.name != mount.volume));
    let (command, stdin, tty) = (start.command.clone(), start.stdin, start.tty);
    Some(Container { command, args: Vec::new(), stdin, stdin_once: true, tty, ..container })
}

impl Debugging {
    pub fn new(host: Arc<Host>, supervisor: Supervisor) -> Self {
        Self { host, supervisor, prepared: OnceCell::new(), count: AtomicU32::new(0) }
    }

    pub async fn session(&self, start: SessionStart) -> Result<Session, Status> {
        let (request, runtime) = (self.request(&start).await?, self.host.runtime.clone());
        // The end of the pod has undone this, or is about to. It also ends what an earlier agent began here.
        let prepare = || async { runtime.release_pod().await.and(runtime.prepare_pod(&request.pod).await) };
        self.prepared.get_or_try_init(prepare).await.map_err(failed)?;
        let (opened, session) = tokio::sync::oneshot::channel();
        // A task, so that the container is removed whenever its caller leaves.
        tokio::spawn(async move {
            let (id, attach) = (request.id.clone(), SessionStart { command: Vec::new(), ..start });
            let open = async {
                runtime.remove(&id).await?;
                let run = runtime.start(request).await?;
                Ok::<_, runtime::Error>((run.session(attach).await?, run))
            };
            match open.await {
                Err(error) => drop(opened.send(Err(error))),
                Ok((Session { input, output: mut attached }, run)) => {
                    let (outputs, output) = mpsc::channel(1);
                    let _ = opened.send(Ok(Session { input, output }));
                    let relay = async {
                        while let Some(message) = attached.recv().await {
                            let message = match message {
                                Ok(Output::ExitCode(_)) => Ok(Output::ExitCode(run.wait().await.code)),
                                other => other,
                            };
                            let _ = outputs.send(message).await;
                        }
                    };
                    tokio::select! {
                        () = outputs.closed() => {}
                        () = relay => {}
                    }
                }
            }
            if let Err(error) = runtime.remove(&id).await {
                tracing::warn!(error = error_chain(&error), "cannot remove a container that was for debugging");
            }
        });
        session.await.map_err(failed)?.map_err(failed)
    }

    async fn request(&self, start: &SessionStart) -> Result<StartRequest, Status> {
        let (view, name) = (self.supervisor.view(), &start.container);
        if !view.status.finished || !view.spec.keeps_failed {
            return Err(Status::not_found("the pod's files were not kept, or its instance has rebooted since"));
        }
        let found = view.containers.get(name).zip(container_for(&view.spec, start));
        let (runs, container) = found.ok_or_else(|| Status::not_found(format!("container {name:?} has never run")))?;
        let present = Image { pull_policy: PullPolicy::Never.into(), ..container.image.clone().unwrap_or_default() };
        let image = match &self.host.images {
            Some(images) => images.ensure(&present).await.map_err(failed).map(Some)?,
            None => None,
        };
        let (host, spec, mounter) = (self.host.clone(), view.spec.clone(), container.clone());
        let mounts = blocking(move || host.volumes.mounts(&spec, &mounter, &BTreeMap::new())).await.map_err(failed)?;
        let attempt = FIRST_ATTEMPT | self.count.fetch_add(1, Ordering::Relaxed);
        Ok(StartRequest {
            image: image
                .map(|it| RunImage { layers: it.layers.clone(), config: it.config.clone() })
                .unwrap_or_default(),
            mounts,
            hosts_file: Some(self.host.volumes.hosts_file()),
            resolv_conf: Some(self.host.volumes.resolv_conf()),
            debugs: Some(runs.latest.clone()),
            ..StartRequest::new(RunId { container: name.clone(), attempt }, view.spec.clone(), container)
        })
    }
}
