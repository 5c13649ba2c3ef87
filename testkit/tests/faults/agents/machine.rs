//! One instance and its agent, as a state machine on tokio's clock. A pod has one container here.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::time::Duration;

use compute::agent::AgentError;
use tokio::sync::watch;
use tokio::time::Instant;
use vm_agent_proto::v1::{self, RestartPolicy, container_state::State};

use crate::sabotage::Sabotage;
use crate::workload::{CONTAINER, Program};
use crate::world::World;
use crate::{judge, volumes};

const FIRST_BACK_OFF: Duration = Duration::from_secs(10);
const LONGEST_BACK_OFF: Duration = Duration::from_secs(300);

#[derive(Clone)]
struct Run {
    restart_count: u32,
    started_at: i64,
    /// When it will end if nothing happens, and with which code.
    due: Option<(Instant, i32)>,
    end: Option<v1::Terminated>,
}

/// How a connection to the agent broke.
#[derive(Clone, Copy, PartialEq)]
pub enum Break {
    Reset,
    Silence,
}

pub struct Machine {
    pub id: String,
    /// Where its agent listens.
    pub address: SocketAddr,
    pub is_on: bool,
    /// The agent's process is not there before this time.
    pub agent_back_at: Instant,
    /// No packet gets through before this time.
    pub network_back_at: Instant,
    /// How long it has been made unreachable in all.
    pub downtime: Duration,
    /// A fault has taken the instance from its pod, or soon will.
    pub is_doomed: bool,
    pub is_certified: bool,
    pub pulled_images: Vec<String>,
    pub pod_uid: Option<String>,
    /// Which controller first claimed it, and when.
    pub claimed: Option<(usize, Instant)>,
    pub is_finished: bool,
    /// The ids of the volumes whose devices it has, and of those that it has mounted.
    pub devices: BTreeSet<String>,
    pub mounted: BTreeSet<String>,
    /// Once its `emptyDir` is set up: the volume that it is on, if any.
    pub cache: Option<Option<String>>,
    /// What the open status streams are sent. A new channel takes its place when they break.
    pub statuses: watch::Sender<Result<v1::PodStatus, Break>>,
    /// When it was last set to be woken.
    pub alarm: Option<Instant>,
    /// It is in memory, so a reboot loses it.
    spec: Option<v1::PodSpec>,
    latest: Option<Run>,
    previous: Option<Run>,
    next_start: Instant,
    is_stopping: bool,
    is_interrupted: bool,
    sequence: u64,
}

impl Machine {
    pub fn new(id: String, address: SocketAddr) -> Self {
        let now = Instant::now();
        Self {
            id,
            address,
            is_on: false,
            agent_back_at: now,
            network_back_at: now,
            downtime: Duration::ZERO,
            is_doomed: false,
            is_certified: false,
            pulled_images: Vec::new(),
            pod_uid: None,
            claimed: None,
            is_finished: false,
            devices: BTreeSet::new(),
            mounted: BTreeSet::new(),
            statuses: watch::Sender::new(Ok(v1::PodStatus::default())),
            alarm: None,
            cache: None,
            spec: None,
            latest: None,
            previous: None,
            next_start: now,
            is_stopping: false,
            is_interrupted: false,
            sequence: 0,
        }
    }

    pub fn is_running_its_pod(&self) -> bool {
        self.latest.as_ref().is_some_and(|run| run.end.is_none())
    }

    /// Whether it runs its pod's container, or could start it with no further word from a controller.
    pub fn is_live(&self) -> bool {
        self.is_running_its_pod() || self.wants_run()
    }

    pub fn exit_code(&self) -> Option<i32> {
        Some(self.latest.as_ref()?.end.as_ref()?.exit_code)
    }

    pub fn claim(&mut self, world: &World, pod_uid: &str, controller: usize) -> Result<(), AgentError> {
        if self.pod_uid.as_deref().is_some_and(|own| own != pod_uid) && !world.suffers(Sabotage::AgentsForgetClaims) {
            return Err(AgentError::Taken);
        }
        self.pod_uid = Some(pod_uid.to_owned());
        self.claimed.get_or_insert((controller, Instant::now()));
        Ok(())
    }

    pub fn apply(&mut self, spec: v1::PodSpec) -> Result<(), AgentError> {
        self.check_owner(&spec.uid)?;
        if self.spec.as_ref().is_some_and(|own| spec.generation <= own.generation && spec != *own) {
            return Err(AgentError::Failed("the generation is not newer".into()));
        }
        self.spec = Some(spec);
        Ok(())
    }

    pub fn check_owner(&self, pod_uid: &str) -> Result<(), AgentError> {
        let is_owner = self.pod_uid.as_deref() == Some(pod_uid);
        if is_owner { Ok(()) } else { Err(AgentError::Failed("this pod has not claimed the instance".into())) }
    }

    pub fn stop(&mut self, world: &World, grace: Duration) {
        self.is_stopping = true;
        if let Some(run) = self.latest.as_mut().filter(|run| run.end.is_none()) {
            let (now, ignores_signal) = (Instant::now(), world.dice.chance(0.3));
            let end =
                if ignores_signal { (now + grace, 137) } else { (now + grace.min(world.dice.millis(0..2000)), 143) };
            run.due = run.due.into_iter().chain([end]).min();
        }
    }

    pub fn release_cache(&mut self) -> Result<bool, AgentError> {
        if !self.is_finished {
            return Err(AgentError::Failed("the pod has not ended".into()));
        }
        Ok(self.cache.iter().flatten().inspect(|id| _ = self.mounted.remove(*id)).count() > 0)
    }

    pub fn interrupt(&mut self, world: &World) {
        (self.is_interrupted, self.is_doomed) = (true, true);
        self.stop(world, Duration::from_secs(self.spec.as_ref().map_or(0, |spec| spec.termination_grace_seconds)));
    }

    pub fn power_off(&mut self, world: &World) {
        self.end_run(world, 137, "ContainerStatusUnknown");
        (self.is_on, self.spec) = (false, None);
        (self.devices, self.mounted) = Default::default();
        if world.suffers(Sabotage::AgentsForgetStartMarkers) && !self.is_finished {
            self.latest = None;
        }
        self.break_streams(Break::Silence);
    }

    pub fn break_streams(&mut self, how: Break) {
        let status = self.statuses.borrow().clone();
        drop(std::mem::replace(&mut self.statuses, watch::Sender::new(status)).send_replace(Err(how)));
    }

    /// Does what has come due, and returns when more will. A container ends by itself, but only an agent starts one.
    pub fn advance(&mut self, world: &World) -> Option<Instant> {
        let now = Instant::now();
        if let Some((_, code)) = self.due().filter(|(time, _)| *time <= now) {
            self.end_run(world, code, if code == 0 { "Completed" } else { "Error" });
        }
        if self.is_on && self.agent_back_at <= now {
            if self.wants_run() && self.mount_volumes(world) && self.next_start <= now {
                self.start_run(world);
            }
            self.is_finished |= !self.is_live() && (self.is_stopping || (self.spec.is_some() && self.latest.is_some()));
            self.publish();
        }
        let times = [self.due().map(|(time, _)| time), Some(self.agent_back_at), Some(self.next_start)];
        times.into_iter().flatten().filter(|time| self.is_on && *time > now).min()
    }

    fn due(&self) -> Option<(Instant, i32)> {
        self.latest.as_ref()?.due
    }

    fn wants_run(&self) -> bool {
        let Some(spec) = self.spec.as_ref().filter(|_| !self.is_stopping && !self.is_finished) else { return false };
        match (&self.latest, self.exit_code(), spec.restart_policy()) {
            (None, ..) => true,
            (_, None, _) | (.., RestartPolicy::Never) | (_, Some(0), RestartPolicy::OnFailure) => false,
            _ => true,
        }
    }

    /// Returns whether all are mounted.
    fn mount_volumes(&mut self, world: &World) -> bool {
        let sources = self.spec.iter().flat_map(|spec| &spec.volumes).filter_map(|volume| volume.source.as_ref());
        let mut are_mounted = true;
        for source in sources {
            if let v1::volume::Source::EmptyDir(empty) = source {
                let attached = empty.cache.as_ref().filter(|it| self.devices.contains(&it.volume_id));
                if let Some(cache) = attached.filter(|_| self.cache.is_none()) {
                    world.journal.count(if cache.is_restored { "a restored cache" } else { "an empty cache" });
                    self.mounted.insert(cache.volume_id.clone());
                }
                if attached.is_some() || empty.cache.is_none() {
                    self.cache.get_or_insert(attached.map(|cache| cache.volume_id.clone()));
                }
                are_mounted &= self.cache.is_some();
            }
            let v1::volume::Source::Ebs(ebs) = source else { continue };
            let is_due = ebs.waiting.is_none() && self.devices.contains(&ebs.id) && !self.mounted.contains(&ebs.id);
            if is_due && volumes::mount(world, &self.id, ebs) {
                self.mounted.insert(ebs.id.clone());
            }
            are_mounted &= self.mounted.contains(&ebs.id);
        }
        are_mounted
    }

    fn start_run(&mut self, world: &World) {
        let Some(spec) = self.spec.as_ref().filter(|spec| spec.containers[0].blocked.is_none()) else { return };
        let container = &spec.containers[0];
        let restart_count = self.latest.as_ref().map_or(container.first_restart_count, |run| run.restart_count + 1);
        let due = Program::of(&container.args).course(restart_count).map(|(time, code)| (Instant::now() + time, code));
        judge::container_started(world, &self.id, spec);
        self.previous = self.latest.replace(Run { restart_count, started_at: nanos(world), due, end: None });
    }

    fn end_run(&mut self, world: &World, exit_code: i32, reason: &str) {
        let Some(run) = self.latest.as_mut().filter(|run| run.end.is_none()) else { return };
        let (started_at, finished_at, reason) = (run.started_at, nanos(world), reason.to_owned());
        run.end = Some(v1::Terminated { exit_code, reason, started_at, finished_at, ..Default::default() });
        run.due = None;
        let back_off = FIRST_BACK_OFF * ((1 << run.restart_count.min(8)) - 1);
        self.next_start = Instant::now() + back_off.min(LONGEST_BACK_OFF);
        judge::container_ended(world, &self.id, self.pod_uid.as_deref().unwrap_or_default(), exit_code);
    }

    fn publish(&mut self) {
        let mut status = v1::PodStatus {
            sequence: self.sequence,
            generation: self.spec.as_ref().map_or(0, |spec| spec.generation),
            pod_uid: self.pod_uid.clone().unwrap_or_default(),
            sandbox_ready: self.spec.is_some() && !self.is_finished,
            containers: self.container_status().into_iter().collect(),
            finished: self.is_finished,
            problem: self.spec.iter().flat_map(|spec| &spec.volumes).find_map(|volume| match &volume.source {
                Some(v1::volume::Source::Ebs(ebs)) if !self.mounted.contains(&ebs.id) && !self.is_finished => {
                    ebs.waiting.clone()
                }
                _ => None,
            }),
            interruption: self.is_interrupted.then(|| cause("SpotInterruption")),
            ..Default::default()
        };
        if self.statuses.borrow().as_ref() != Ok(&status) {
            self.sequence += 1;
            status.sequence = self.sequence;
            drop(self.statuses.send_replace(Ok(status)));
        }
    }

    fn container_status(&self) -> Option<v1::ContainerStatus> {
        let previous_end = self.previous.as_ref().and_then(|run| run.end.clone());
        let (state, last, restart_count) = match &self.latest {
            None => {
                let container = &self.spec.as_ref()?.containers[0];
                let why = container.blocked.clone().unwrap_or_else(|| cause("ContainerCreating"));
                (State::Waiting(why), None, container.first_restart_count)
            }
            Some(Run { end, started_at, restart_count, .. }) => match end.clone() {
                None => (State::Running(v1::Running { started_at: *started_at }), previous_end, *restart_count),
                end if self.wants_run() => (State::Waiting(cause("CrashLoopBackOff")), end, *restart_count),
                Some(end) => (State::Terminated(end), previous_end, *restart_count),
            },
        };
        Some(v1::ContainerStatus {
            name: CONTAINER.into(),
            state: Some(v1::ContainerState { state: Some(state) }),
            last,
            ready: self.is_running_its_pod(),
            started: self.is_running_its_pod(),
            restart_count,
            container_id: self.latest.iter().map(|_| format!("model://{}-{restart_count}", self.id)).collect(),
            ..Default::default()
        })
    }
}

fn cause(reason: &str) -> v1::Cause {
    v1::Cause { reason: reason.into(), message: reason.into() }
}

fn nanos(world: &World) -> i64 {
    world.clock.now().as_nanosecond().try_into().unwrap()
}
