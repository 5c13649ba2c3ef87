//! Feeds the model, stores its record, carries out its effects and publishes its status, in that order.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{mpsc, oneshot, watch};
use tokio::task::{AbortHandle, JoinSet};
use vm_agent_proto::v1::PodStatus;

use super::handle::{Request, RequestError, Runs, Supervisor, View};
use super::host::Host;
use super::model::{Effect, Images, Outcome, PodModel, StartFailure, container, run_id};
use super::{actions, recovery};
use crate::error_chain::error_chain;
use crate::runtime::{self, Resource, Run, RunId};
use crate::state::record::{Allocation, Cause, End, Record};
use crate::state::{Recovered, StateError, Store};
use crate::time::{self, Nanos};

const QUEUE: usize = 16;
const FLUSH_RETRY: Duration = Duration::from_secs(1);

pub(crate) struct Executor {
    model: PodModel,
    host: Arc<Host>,
    store: Store,
    saved: Record,
    /// Why the record cannot be written to the run directory.
    save_problem: Option<Cause>,
    /// Why it cannot be written to disk.
    flush_problem: Option<Cause>,
    flushing: bool,
    /// The latest run of each container.
    runs: BTreeMap<String, Arc<dyn Run>>,
    image_searches: BTreeMap<String, AbortHandle>,
    tasks: JoinSet<Done>,
    requests: mpsc::Receiver<(Request, oneshot::Sender<Result<(), RequestError>>)>,
    /// Outcomes that tasks report before they end.
    progress: (mpsc::Sender<Outcome>, mpsc::Receiver<Outcome>),
    view: watch::Sender<Arc<View>>,
    wake_at: Option<Nanos>,
}

enum Done {
    Nothing,
    With(Outcome),
    /// With a warning for each thing that the run goes without.
    Started(RunId, Arc<dyn Run>, Vec<String>),
    /// With what the instance had run out of, if the run failed.
    Ended(RunId, End, Option<Resource>),
    Flushed(Result<(), StateError>),
}

impl Executor {
    /// Takes over what an earlier agent left.
    pub async fn open(
        host: Arc<Host>,
        store: Store,
        recovered: Recovered,
    ) -> Result<(Self, Supervisor), runtime::Error> {
        let saved = recovered.record.clone();
        let mut model = PodModel::new(recovered.record, recovered.spec);
        let live = recovery::adopt_runs(&mut model, &host, recovered.rebooted).await?;
        let (sender, requests) = mpsc::channel(QUEUE);
        let (view, watched) = watch::channel(Arc::default());
        let supervisor = Supervisor { requests: sender, view: watched, disk: store.disk() };
        let mut executor = Self {
            model,
            host,
            store,
            saved,
            save_problem: None,
            flush_problem: None,
            flushing: false,
            runs: BTreeMap::new(),
            image_searches: BTreeMap::new(),
            tasks: JoinSet::new(),
            requests,
            progress: mpsc::channel(QUEUE),
            view,
            wake_at: None,
        };
        for (id, run) in live {
            executor.watch_run(id, run);
        }
        executor.step();
        Ok((executor, supervisor))
    }

    /// Never returns. Dropping it leaves the containers running.
    pub async fn run(mut self) {
        loop {
            let pause = self.wake_at.map(time::until);
            let mut answer = None;
            tokio::select! {
                biased;
                Some(outcome) = self.progress.1.recv() => self.observe(outcome),
                Some(done) = self.tasks.join_next() => match done.map_err(|error| error.try_into_panic()) {
                    Ok(done) => self.finish(done),
                    // The pod would wait for that task for ever. A fresh agent recovers.
                    Err(Ok(panic)) => std::panic::resume_unwind(panic),
                    Err(Err(_aborted)) => {}
                },
                Some((request, reply)) = self.requests.recv() => answer = Some((reply, self.serve(request))),
                () = tokio::time::sleep(pause.unwrap_or_default()), if pause.is_some() => {}
            }
            self.step();
            if let Some((reply, result)) = answer {
                // A caller that has left will ask again.
                let _ = reply.send(result);
            }
        }
    }

    fn serve(&mut self, request: Request) -> Result<(), RequestError> {
        match request {
            Request::Claim { uid } => self.model.claim(&uid)?,
            Request::Apply(spec) => {
                if self.model.check(&spec)? {
                    self.store.save_spec(&spec)?;
                    self.model.apply(*spec);
                }
            }
            Request::Stop { uid, grace_ends } => self.model.stop(&uid, grace_ends)?,
            Request::Notices(notices) => self.observe(Outcome::Notices(notices)),
            Request::ShutDown => self.observe(Outcome::ShuttingDown),
            Request::NetworkSynced(state) => self.observe(Outcome::NetworkSynced(state)),
        }
        Ok(())
    }

    fn observe(&mut self, outcome: Outcome) {
        self.model.observe(outcome, time::now());
    }

    fn finish(&mut self, done: Done) {
        match done {
            Done::Nothing => {}
            Done::With(outcome) => self.observe(outcome),
            Done::Started(id, run, warnings) => {
                for warning in warnings {
                    self.observe(Outcome::Unapplied { container: id.container.clone(), warning });
                }
                self.observe(self.host.started(&id, &*run));
                self.watch_run(id, run);
            }
            Done::Ended(run, end, exhausted) => {
                self.observe(Outcome::Ended { run, end });
                exhausted.into_iter().for_each(|resource| self.observe(Outcome::Exhausted(resource)));
            }
            Done::Flushed(result) => {
                self.flushing = false;
                note_storing(&mut self.flush_problem, result);
            }
        }
    }

    fn step(&mut self) {
        let plan = self.model.advance(time::now());
        self.wake_at = plan.wake_at;

        let shown = self.view.borrow().clone();
        let mut status = PodStatus { sequence: shown.status.sequence, ..self.model.status() };
        status.problem =
            status.problem.or_else(|| self.save_problem.clone().or(self.flush_problem.clone()).map(Into::into));
        let changed = status != shown.status || status.sequence == 0;
        if changed {
            status.sequence = self.model.next_sequence();
        }
        for event in status.events.iter().filter(|event| event.sequence > self.saved.sequence) {
            // A probe's output may hold secrets, so it stays out of the agent's log.
            let message = if event.reason == "Unhealthy" { "" } else { &event.message };
            tracing::info!(container = event.container, reason = event.reason, "{message}");
        }
        self.save();
        for effect in plan.effects {
            self.carry_out(effect);
        }
        let (is_active, at_risk) = (self.model.is_active(), self.model.at_risk().cloned());
        if changed || (is_active, &at_risk) != (shown.is_active, &shown.at_risk) {
            self.view.send_replace(Arc::new(View {
                status,
                containers: self.container_runs(),
                is_active,
                at_risk,
                spec: self.model.spec().clone(),
            }));
        }
    }

    fn save(&mut self) {
        if *self.model.record() != self.saved || self.save_problem.is_some() {
            self.saved = self.model.record().clone();
            note_storing(&mut self.save_problem, self.store.save(&self.saved));
        }
        let disk = self.store.disk();
        if disk.is_behind() && !std::mem::replace(&mut self.flushing, true) {
            let pause = self.flush_problem.as_ref().map(|_| FLUSH_RETRY);
            self.tasks.spawn(async move {
                if let Some(pause) = pause {
                    tokio::time::sleep(pause).await;
                }
                Done::Flushed(disk.flush().await)
            });
        }
    }

    fn container_runs(&self) -> BTreeMap<String, Runs> {
        let histories = self.model.record().containers.iter();
        let runs = histories.filter_map(|(name, history)| {
            let runs = Runs {
                latest: run_id(name, history.latest.as_ref()?),
                live: history.live().and(self.runs.get(name)).cloned(),
                last: self.model.last_run(name).map(|run| run_id(name, run)),
            };
            Some((name.clone(), runs))
        });
        runs.collect()
    }

    fn carry_out(&mut self, effect: Effect) {
        let (host, spec) = (self.host.clone(), self.model.spec().clone());
        match effect {
            Effect::SyncSandbox => {
                let generation = spec.generation;
                self.report(
                    async move { Outcome::SandboxSynced { generation, result: host.sync_sandbox(spec).await } },
                );
            }
            Effect::InspectResources => {
                let histories = self.model.record().containers.iter();
                let live = histories.filter_map(|(name, history)| Some(run_id(name, history.live()?))).collect();
                let progress = self.progress.0.clone();
                self.report(async move {
                    drop(progress.send(host.clone().grow_volumes(spec.clone()).await).await);
                    host.inspect_resources(spec, live).await
                });
            }
            Effect::FindImage { user, request } => {
                let (name, progress) = (user.clone(), self.progress.0.clone());
                let search = self.report(async move {
                    let pulling = Outcome::Pulling { user: user.clone(), reference: request.reference.clone() };
                    let result = host.find_image(&request, async move { drop(progress.send(pulling).await) }).await;
                    Outcome::ImageFound { user, request, result }
                });
                if let Some(outdated) = self.image_searches.insert(name, search) {
                    outdated.abort();
                }
            }
            Effect::ReadEnvFiles { container } => drop(self.report(host.read_env_files(spec, container))),
            Effect::Start { run, images, once } => self.start(run, images, once),
            Effect::Resize(id) => {
                let Some(container) = container(&spec, &id.container).cloned() else { return };
                self.while_running(id, |id, _| async move {
                    let allocation = Allocation::of(&container);
                    let result = host.runtime.resize(&id, spec, container).await.map_err(|error| error_chain(&error));
                    Outcome::Resized { run: id, allocation, result }
                });
            }
            Effect::Hook { run: id, hook, action } => self.while_running(id, |id, run| async move {
                Outcome::Hooked { run: id, hook, result: actions::hook(&action, &*run, &host.target(&spec)).await }
            }),
            Effect::Probe { run: id, kind, action, limit } => self.while_running(id, |id, run| async move {
                Outcome::Probed {
                    run: id,
                    kind,
                    result: actions::probe(&action, &*run, &host.target(&spec), limit).await,
                }
            }),
            Effect::Signal(id, signal) => {
                if let Some(run) = self.runs.get(&id.container).cloned() {
                    self.attempt("signal a container", async move { run.signal(signal).await });
                }
            }
            Effect::Remove(id) => self.attempt("remove an old run", async move { host.runtime.remove(&id).await }),
            Effect::Release => {
                self.image_searches.values().for_each(AbortHandle::abort);
                self.attempt("release the pod", async move { host.runtime.release_pod().await });
            }
        }
    }

    fn start(&mut self, id: RunId, images: Images, once: bool) {
        let (host, spec, disk) = (self.host.clone(), self.model.spec().clone(), self.store.disk());
        let Some(container) = container(&spec, &id.container).cloned() else { return };
        let target = self.model.record().containers.get(&container.target).and_then(|history| history.latest.as_ref());
        let target = target.map(|run| run_id(&container.target, run));
        // Without its marker in the run directory, a run would be unknown to the next agent.
        let needs_disk = once || self.save_problem.is_some();
        self.tasks.spawn(async move {
            let started = async {
                if needs_disk && let Err(error) = disk.flush().await {
                    let message = format!("cannot record the start: {}", error_chain(&error));
                    return Err(StartFailure::Wait(Cause::new("CreateContainerError", message).caused_by(&error)));
                }
                host.clone().start(id.clone(), spec.clone(), container.clone(), images, target).await
            };
            match started.await {
                Ok(run) => Done::Started(id, run, host.unapplied(spec, container).await),
                Err(failure) => Done::With(Outcome::NotStarted { container: id.container, failure }),
            }
        });
    }

    fn watch_run(&mut self, id: RunId, run: Arc<dyn Run>) {
        let (host, spec) = (self.host.clone(), self.model.spec().clone());
        self.runs.insert(id.container.clone(), run.clone());
        self.tasks.spawn(async move {
            let end = host.await_end(&id, &*run, &spec).await;
            let exhausted = if end.exit_code == 0 { None } else { host.exhausted(Some(&id)).await };
            Done::Ended(id, end, exhausted)
        });
    }

    fn report(&mut self, task: impl Future<Output = Outcome> + Send + 'static) -> AbortHandle {
        self.tasks.spawn(async move { Done::With(task.await) })
    }

    /// The task is dropped if the run ends first.
    fn while_running<T>(&mut self, id: RunId, task: impl FnOnce(RunId, Arc<dyn Run>) -> T)
    where
        T: Future<Output = Outcome> + Send + 'static,
    {
        let Some(run) = self.runs.get(&id.container).cloned() else { return };
        let task = task(id, run.clone());
        self.tasks.spawn(async move {
            tokio::select! {
                biased;
                _ = run.wait() => Done::Nothing,
                outcome = task => Done::With(outcome),
            }
        });
    }

    fn attempt(&mut self, what: &'static str, task: impl Future<Output = Result<(), runtime::Error>> + Send + 'static) {
        self.tasks.spawn(async move {
            if let Err(error) = task.await {
                tracing::warn!(error = error_chain(&error), "cannot {what}");
            }
            Done::Nothing
        });
    }
}

fn note_storing(known: &mut Option<Cause>, result: Result<(), StateError>) {
    let problem = result.err().map(|error| Cause::new("StateNotSaved", error_chain(&error)));
    if let Some(problem) = problem.as_ref().filter(|_| problem != *known) {
        tracing::error!(error = problem.message, "cannot store the pod's state");
    }
    *known = problem;
}
