//! What both runtimes share: starting monitors, finding them again, and removing what they leave.

use std::os::fd::OwnedFd;
use std::os::unix::net::UnixListener;
use std::path::PathBuf;
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;
use std::{fs, io};

use async_trait::async_trait;
use tokio::io::{AsyncBufReadExt, BufReader};
use vm_agent_proto::v1::{Container, PodSpec};

use super::api::{Error, Resource, Run, RunId, Runtime, StartRequest};
use super::backend::Backend;
use super::files::{self, RunFiles, StartRecord};
use super::monitor::{self, Report};
use super::os::is_disk_low;
use super::plan::Plan;
use super::run::{self, MonitoredRun};
use super::settings::Settings;
use super::stop_signal;
use crate::blocking::blocking;
use crate::dns_label::is_dns_label;
use crate::files::create_passable_dir;
use crate::keyed_mutex::KeyedMutex;
use crate::logs;
use crate::time::now;

/// How long a killed run's monitor gets to clean up before the agent does so itself.
const CLEAN_UP_TIME: Duration = Duration::from_secs(30);
/// How long a start that an earlier agent began may still take.
const START_TIME: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub(super) struct Runs {
    settings: Arc<Settings>,
    backend: Arc<dyn Backend>,
    /// One for each container's name, and one, under the empty name, for the pod.
    locks: Arc<KeyedMutex<()>>,
}

impl Runs {
    pub fn new(settings: Settings, backend: impl Backend) -> Result<Self, Error> {
        for dir in [&settings.state_dir, &settings.run_dir] {
            let created = create_passable_dir(dir).and_then(|()| create_passable_dir(&dir.join("runs")));
            created.map_err(Error::io(format!("create {}", dir.display())))?;
        }
        Ok(Self { settings: Arc::new(settings), backend: Arc::new(backend), locks: Arc::default() })
    }

    /// Holds a container's lock until `work` is done, even if the caller stops waiting.
    async fn exclusively<T: Send + 'static>(
        &self,
        name: &str,
        work: impl Future<Output = Result<T, Error>> + Send + 'static,
    ) -> Result<T, Error> {
        let guard = self.locks.lock(name.into()).await;
        let task = tokio::spawn(async move {
            let _guard = guard;
            work.await
        });
        task.await.map_err(Error::io("finish a task"))?
    }

    async fn with_backend<T: Send + 'static>(self, work: impl FnOnce(&dyn Backend) -> T + Send + 'static) -> T {
        blocking(move || work(&*self.backend)).await
    }

    fn files(&self, id: &RunId) -> Result<RunFiles, Error> {
        let name = &id.container;
        if !is_dns_label(name) {
            return Err(Error::Config(format!("the container name {name:?} is not a DNS label")));
        }
        Ok(RunFiles::new(&self.settings, id))
    }

    async fn find(&self, id: &RunId, files: &RunFiles) -> Result<Option<Arc<dyn Run>>, Error> {
        let read = || files::read_record(&files.start_record()).map_err(Error::io(format!("read the run {id}")));
        // A monitor answers only once it has started the command, so this waits out a start that is under way.
        if read()?.is_none() && tokio::time::timeout(START_TIME, run::watch(files)).await.is_err() {
            tracing::warn!(run = %id, "its monitor has neither started it nor answered, so the start counts as failed");
        }
        Ok(read()?.map(|record| self.follow(id, files, record)))
    }

    fn follow(&self, id: &RunId, files: &RunFiles, record: StartRecord) -> Arc<dyn Run> {
        Arc::new(MonitoredRun::follow(id.clone(), files.clone(), record, self.backend.clone()))
    }

    async fn start_once(self, request: StartRequest, files: RunFiles) -> Result<Arc<dyn Run>, Error> {
        let id = request.id.clone();
        if files.state.exists() || files.bundle.exists() {
            if let Some(run) = self.find(&id, &files).await? {
                return Ok(run);
            }
            self.clone().delete(id.clone(), files.clone()).await?;
        }
        match self.launch(request, files.clone()).await {
            Ok(record) => Ok(self.follow(&id, &files, record)),
            Err(error) => {
                if let Err(error) = self.delete(id, files).await {
                    tracing::warn!(?error, "cannot remove a run that did not start");
                }
                Err(error)
            }
        }
    }

    async fn launch(&self, request: StartRequest, files: RunFiles) -> Result<StartRecord, Error> {
        let (log_limits, log_dir) = (self.settings.log_limits, self.settings.log_dir.clone());
        let (prepared, is_for_debugging) = (files.clone(), request.debugs.is_some());
        let keeps_layer = request.pod.keeps_failed && !is_for_debugging;
        let before = RunId { attempt: request.id.attempt.wrapping_sub(1), ..request.id.clone() };
        let before = RunFiles::new(&self.settings, &before);
        let prepare = move |backend: &dyn Backend| {
            prepared.create().map_err(Error::io("create the container's directories"))?;
            // Only a container's latest run is worth its room on the disk.
            if fs::remove_file(before.keep_marker()).is_ok() {
                let _ = before.discard_root();
            }
            if keeps_layer {
                fs::write(prepared.keep_marker(), "").map_err(Error::io("mark the container's files"))?;
            }
            let (launcher, container_id) = (backend.prepare_run(&request, &prepared)?, container_id(&request));
            if let Some(root) = log_dir.filter(|_| !is_for_debugging) {
                let run = (&*request.id.container, request.id.attempt);
                logs::place_as_kubelet(&prepared.log(), &root, &request.pod, run, &container_id)
                    .map_err(Error::io("create the container's log"))?;
            }
            let plan = Plan {
                launcher,
                container_id,
                stop_signal: stop_signal::of(&request)?,
                stdin: request.container.stdin,
                stdin_once: request.container.stdin_once,
                tty: request.container.tty,
                log_limits,
                awaits_attachment: is_for_debugging,
                files: prepared,
            };
            files::write_record(&plan.files.plan(), &plan).map_err(Error::io("write the container's plan"))
        };
        self.clone().with_backend(prepare).await?;
        match self.start_monitor(&files).await.map_err(Error::io("start the container's monitor"))? {
            Report::Started(record) => Ok(record),
            Report::StartFailed(message) => Err(Error::Start(message)),
            Report::SetupFailed(message) => Err(Error::Create(message)),
            Report::DiskFull(action) => Err(Error::io(action)(rustix::io::Errno::NOSPC)),
        }
    }

    async fn start_monitor(&self, files: &RunFiles) -> io::Result<Report> {
        // Bound here, so that there is no moment at which a monitor lives and cannot be reached.
        let (socket, _dir) = files.socket()?;
        let mut monitor = tokio::process::Command::new(&self.settings.helper)
            .arg(monitor::ARGUMENT)
            .arg(files.bundle.file_name().unwrap_or_default())
            .current_dir(&files.bundle)
            .stdin(OwnedFd::from(UnixListener::bind(socket)?))
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .spawn()?;
        let mut line = String::new();
        if let Some(stdout) = monitor.stdout.take() {
            BufReader::new(stdout).read_line(&mut line).await?;
        }
        // Collects the monitor as soon as it ends.
        tokio::spawn(async move { monitor.wait().await });
        serde_json::from_str(&line).map_err(|_| io::Error::other("it ended without a report"))
    }

    async fn delete(self, id: RunId, files: RunFiles) -> Result<(), Error> {
        self.with_backend(move |backend| {
            backend.clean_up(&id, &files).and_then(|()| files.delete()).map_err(Error::io(format!("remove {id}")))
        })
        .await
    }

    fn known_runs(&self) -> Vec<RunId> {
        let parse = |name: &str| {
            let (container, attempt) = name.rsplit_once('.')?;
            Some(RunId { container: container.into(), attempt: attempt.parse().ok()? })
        };
        let entries = fs::read_dir(self.settings.run_dir.join("runs")).into_iter().flatten().flatten();
        entries.filter_map(|entry| parse(entry.file_name().to_str()?)).collect()
    }
}

fn container_id(request: &StartRequest) -> String {
    let seed = format!("{}/{}/{}", request.pod.uid, request.id, now());
    hex::encode(aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, seed.as_bytes()))
}

async fn end(files: &RunFiles) {
    if tokio::time::timeout(CLEAN_UP_TIME, run::kill_and_wait(files)).await.is_err() {
        tracing::warn!(run = %files.bundle.display(), "a killed run has not ended");
    }
}

#[async_trait]
impl Runtime for Runs {
    fn name(&self) -> &'static str {
        self.backend.name()
    }

    fn uses_images(&self) -> bool {
        self.backend.uses_images()
    }

    async fn prepare_pod(&self, pod: &PodSpec) -> Result<(), Error> {
        let pod = pod.clone();
        self.exclusively("", self.clone().with_backend(move |backend| backend.prepare_pod(&pod))).await
    }

    async fn start(&self, request: StartRequest) -> Result<Arc<dyn Run>, Error> {
        let files = self.files(&request.id)?;
        self.exclusively(&request.id.container.clone(), self.clone().start_once(request, files)).await
    }

    async fn unapplied(&self, pod: Arc<PodSpec>, container: Container) -> Vec<String> {
        self.clone().with_backend(move |backend| backend.unapplied(&pod, &container)).await
    }

    async fn resize(&self, id: &RunId, pod: Arc<PodSpec>, container: Container) -> Result<(), Error> {
        let id = id.clone();
        self.clone().with_backend(move |backend| backend.resize(&id, &pod, &container)).await
    }

    async fn pod_cpu_nanos(&self) -> Option<u64> {
        self.clone().with_backend(|backend| backend.pod_cpu_nanos()).await
    }

    async fn pod_peak_memory_bytes(&self) -> Option<u64> {
        self.clone().with_backend(|backend| backend.pod_peak_memory_bytes()).await
    }

    async fn exhausted(&self, failed: Option<&RunId>) -> Option<Resource> {
        let (settings, failed) = (self.settings.clone(), failed.map(|id| RunFiles::new(&self.settings, id)));
        let look = move |backend: &dyn Backend| {
            let has_no_disk =
                is_disk_low(&settings.state_dir) || failed.as_ref().is_some_and(|run| run.disk_low().exists());
            backend.exhausted(failed.is_some()).or(has_no_disk.then_some(Resource::EphemeralStorage))
        };
        self.clone().with_backend(look).await
    }

    async fn adopt(&self, id: &RunId) -> Result<Option<Arc<dyn Run>>, Error> {
        let files = self.files(id)?;
        let _guard = self.locks.lock(id.container.clone()).await;
        self.find(id, &files).await
    }

    fn log_dir(&self, id: &RunId) -> PathBuf {
        RunFiles::new(&self.settings, id).log()
    }

    fn disk_dir(&self, id: &RunId) -> PathBuf {
        RunFiles::new(&self.settings, id).state
    }

    async fn remove(&self, id: &RunId) -> Result<(), Error> {
        let (runs, owned_id, files) = (self.clone(), id.clone(), self.files(id)?);
        self.exclusively(&id.container, async move {
            end(&files).await;
            runs.delete(owned_id, files).await
        })
        .await
    }

    async fn release_pod(&self) -> Result<(), Error> {
        for id in self.known_runs() {
            let _guard = self.locks.lock(id.container.clone()).await;
            let files = self.files(&id)?;
            end(&files).await;
            let clean_up =
                move |backend: &dyn Backend| backend.clean_up(&id, &files).map_err(Error::io(format!("clean up {id}")));
            self.clone().with_backend(clean_up).await?;
        }
        self.exclusively("", self.clone().with_backend(|backend| backend.release_pod())).await
    }
}
