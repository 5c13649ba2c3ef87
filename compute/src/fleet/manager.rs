//! The fleet as a [`ComputeManager`].

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use k8s_openapi::api::core::v1::Pod;
use provider_core::pod::Cause;
use provider_core::{ComputeError, ComputeManager, Instance, InstanceId, PodUid, Presence, Progress, error_chain};

use super::classes::node_of;
use super::client_token::ClientToken;
use super::cloud::VISIBLE_WITHIN;
use super::machines::{Hold, Machine, Role};
use super::obtain::Obtaining;
use super::ownership::{Ownership, trusted_marks};
use super::state::{State, with_reason};
use super::tags::Marks;
use super::{Fleet, Shared, tending};
use crate::ec2::{self, InstanceState};

const ADOPTION_TIME_LIMIT: Duration = Duration::from_secs(30);

#[async_trait]
impl ComputeManager for Fleet {
    async fn obtain(&self, pod: Arc<Pod>, progress: Progress) -> Result<Instance, ComputeError> {
        let uid = uid_of(&pod)?;
        self.while_running(async { Ok(Obtaining::new(&self.shared, &pod, uid, progress).run().await) }).await
    }

    async fn find(&self, pod: Arc<Pod>, id: &InstanceId, fresh: bool) -> Result<Presence, ComputeError> {
        self.while_running(self.shared.find(&pod, id, fresh)).await
    }

    async fn release(&self, pod: &PodUid, id: &InstanceId) -> Result<(), ComputeError> {
        self.while_running(self.shared.release(pod, id)).await
    }
}

impl Fleet {
    async fn while_running<T>(&self, work: impl Future<Output = Result<T, ComputeError>>) -> Result<T, ComputeError> {
        self.shared.stopped.run_until_cancelled(work).await.unwrap_or(Err(ComputeError::Stopped))
    }
}

fn uid_of(pod: &Pod) -> Result<PodUid, ComputeError> {
    PodUid::of(pod).map_err(|error| ComputeError::Cloud(error.into()))
}

fn is_anothers(id: &InstanceId) -> Presence {
    Presence::Ended(format!("instance {id} has accepted another pod"))
}

fn was_stopped(instance: &ec2::Instance) -> Presence {
    Presence::Ended(with_reason(&format!("instance {} was stopped", instance.id), instance))
}

impl Shared {
    async fn await_state(&self, holds: fn(&State) -> bool) -> Result<(), ComputeError> {
        let mut revisions = self.revision.subscribe();
        let held = async {
            while !holds(&self.state.lock()) {
                let _ = revisions.changed().await;
            }
        };
        if tokio::time::timeout(ADOPTION_TIME_LIMIT, held).await.is_ok() {
            return Ok(());
        }
        let trouble = self.state.lock().adoption_trouble.clone();
        Err(ComputeError::Cloud(trouble.map_or("EC2 has not been listed yet".into(), |cause| cause.message).into()))
    }

    /// Asks EC2 about an instance that a pod's status names, and adopts it if it is ours. Returns nothing
    /// if the state now has the answer.
    async fn look_up(&self, pod: &PodUid, id: &InstanceId) -> Result<Option<Presence>, ComputeError> {
        let seen = self.refresh(id).await.map_err(|error| ComputeError::Cloud(error.into()))?;
        let seen = {
            let mut state = self.state.lock();
            if let Some(seen) = seen.as_ref().filter(|seen| seen.state.is_final() && !state.machines.is_known(id)) {
                state.bury(id, &with_reason("was terminated", seen));
            }
            // An instance is buried as soon as it is bound to end, but its pod may run a little longer.
            let may_run = seen.as_ref().is_some_and(|seen| seen.state != InstanceState::Terminated);
            if may_run && state.machines.tombstone(id).is_some() {
                return Ok(Some(Presence::Uncertain));
            }
            if state.machines.is_known(id) {
                return Ok(None);
            }
            let Some(seen) = seen else {
                // We know what we launched ourselves, so this one is older than the first listing.
                let is_gone = state.adopted_at.is_some_and(|time| time.elapsed() >= VISIBLE_WITHIN);
                let gone = Presence::Ended(format!("instance {id} is not known to EC2"));
                return Ok(Some(if is_gone { gone } else { Presence::Uncertain }));
            };
            seen
        };
        let marks = match (Ownership::of(&seen.tags, &seen.client_token, &self.settings).marks(), seen.state) {
            (Some(marks), _) => marks,
            (None, InstanceState::Stopped) => return Ok(Some(was_stopped(&seen))),
            (None, _) => {
                let marks = trusted_marks(&seen.tags, &seen.client_token, &self.settings);
                let port = marks.agent_port.unwrap_or(self.settings.agent.port);
                if !self.has_accepted(pod, id, seen.ip.map(|ip| SocketAddr::new(ip, port))).await? {
                    return Ok(Some(is_anothers(id)));
                }
                tracing::warn!(instance = %id, "its tags do not say that it is ours, but its agent has our pod");
                marks
            }
        };
        let hold = Hold::claimed(Some(pod.clone()));
        self.update(|state| state.machines.add(Machine::new(seen, marks, Role::Held(hold))));
        Ok(None)
    }

    /// Whether an instance's agent has accepted this pod, or else another. An agent answers only the holder of its CA.
    async fn has_accepted(
        &self,
        pod: &PodUid,
        id: &InstanceId,
        agent: Option<SocketAddr>,
    ) -> Result<bool, ComputeError> {
        let why = match self.enrol(id, agent).await {
            Ok(description) if !description.pod_uid.is_empty() => return Ok(description.pod_uid == pod.as_str()),
            Ok(_) => "its agent has no pod".to_owned(),
            Err(error) => error_chain(&error),
        };
        let message = format!(
            "instance {id} runs, but neither its tags nor its agent show that it is this pod's ({why}); \
             restore its solopod.io/ tags, or terminate it"
        );
        Err(ComputeError::Unverified(Cause::new("InstanceUnverified", message)))
    }

    /// If two pods name an instance, its agent says whose it is. Returns whether the pod may go on with it.
    async fn settle_contest(&self, pod: &PodUid, id: &InstanceId) -> Result<bool, ComputeError> {
        let is_contested = |machine: &&Machine| {
            let is_claimed = |hold: &Hold| (hold.is_recorded || hold.is_attended) && hold.pod.as_ref() != Some(pod);
            machine.is_up() && machine.hold().is_some_and(is_claimed)
        };
        let agent = self.state.lock().machines.get(id).filter(is_contested).map(|it| it.agent_address(&self.settings));
        let Some(agent) = agent else { return Ok(true) };
        let has_accepted = self.has_accepted(pod, id, agent).await?;
        if has_accepted {
            self.update(|state| state.machines.edit_hold(id, |hold| hold.pod = Some(pod.clone())));
        }
        Ok(has_accepted)
    }

    /// If an edit of its tags has hidden what an instance was launched with, goes by what its pod would get now.
    async fn recover_marks(&self, pod: &Pod, id: &InstanceId) -> Result<(), ComputeError> {
        if self.state.lock().machines.get(id).is_none_or(|machine| !machine.marks.shape.is_empty()) {
            return Ok(());
        }
        self.await_state(|state| state.is_settled).await?;
        let Ok(need) = self.resolve(pod) else { return Ok(()) };
        self.state.lock().machines.edit(id, |machine| {
            let (mut marks, facts) = (need.template.marks.clone(), &machine.facts);
            // The class may have come to grant a profile since, and this instance's may be for its agent alone.
            let is_exact = ClientToken::parse(&facts.client_token).is_some_and(|token| token.confirms(&marks));
            marks.pod_has_profile &= is_exact || Marks::read(&facts.tags).pod_has_profile;
            machine.marks = Marks { agent_port: machine.marks.agent_port, pod: machine.marks.pod.take(), ..marks };
        });
        Ok(())
    }

    /// An instance of the first release has no client token to bear out its tags, so its agent and its class must.
    async fn confirm_marks(&self, pod: &Pod, id: &InstanceId) -> Result<(), ComputeError> {
        let is_unconfirmed = |machine: &&Machine| {
            ClientToken::parse(&machine.facts.client_token).is_none()
                && machine.hold().is_some_and(|it| !it.is_attended)
        };
        let known =
            self.state.lock().machines.get(id).filter(is_unconfirmed).map(|it| (it.marks.clone(), it.facts.clone()));
        let Some((mut marks, facts)) = known else { return Ok(()) };
        let answers = async |port| self.enrol(id, facts.ip.map(|ip| SocketAddr::new(ip, port))).await.is_ok();
        let port = self.settings.agent.port;
        if marks.agent_port.is_some_and(|tagged| tagged != port) && answers(port).await {
            marks.agent_port = Some(port);
        }
        if !marks.groups.iter().all(|group| facts.groups.contains(group)) {
            self.await_state(|state| state.is_settled).await?;
            marks.groups = self.resolve(pod).map(|need| need.template.marks.groups.clone()).unwrap_or_default();
        }
        self.state
            .lock()
            .machines
            .edit(id, |it| (it.marks.agent_port, it.marks.groups) = (marks.agent_port, marks.groups));
        Ok(())
    }

    async fn find(&self, pod: &Pod, id: &InstanceId, fresh: bool) -> Result<Presence, ComputeError> {
        let uid = uid_of(pod)?;
        self.await_state(|state| state.adopted_at.is_some()).await?;
        let is_running = |machine: &Machine| machine.is_up() && machine.facts.ip.is_some() && !machine.is_ending();
        let is_listed = self.state.lock().machines.get(id).is_some_and(is_running);
        if (fresh || !is_listed)
            && let Some(presence) = self.look_up(&uid, id).await?
        {
            return Ok(presence);
        }
        if !self.settle_contest(&uid, id).await? {
            return Ok(is_anothers(id));
        }
        self.confirm_marks(pod, id).await?;
        self.recover_marks(pod, id).await?;
        // A tombstone means the end only after a look-up, as the instance may still be shutting down.
        let attend = |state: &mut State| match state.machines.tombstone(id) {
            Some(why) => (fresh || !is_listed).then(|| Presence::Ended(why.into())),
            None => state.attend(pod, &uid, id),
        };
        Ok(self.update(attend).unwrap_or(Presence::Uncertain))
    }

    async fn release(&self, pod: &PodUid, id: &InstanceId) -> Result<(), ComputeError> {
        self.await_state(|state| state.adopted_at.is_some()).await?;
        let is_known = || self.state.lock().machines.is_known(id);
        // After an error here, the sweep ends the instance once it is listed.
        if !is_known() && self.look_up(pod, id).await? == Some(Presence::Uncertain) && !is_known() {
            return Err(ComputeError::Cloud(format!("EC2 does not list instance {id} yet").into()));
        }
        let failures = self.update(|state| {
            if state.machines.get(id)?.hold().is_some_and(|hold| hold.pod.as_ref() == Some(pod)) {
                state.machines.end(id, "its pod has released it");
            }
            if let Role::Ending(failures) = &state.machines.get(id)?.role { Some(failures.subscribe()) } else { None }
        });
        let Some(mut failures) = failures else { return Ok(()) };
        let failure = failures.changed().await.ok().and_then(|()| failures.borrow().clone());
        failure.map_or(Ok(()), |error| Err(ComputeError::Cloud(error.into())))
    }
}

impl State {
    /// Keeps an instance for the pod whose status names it, and says what is known of it.
    fn attend(&mut self, pod: &Pod, uid: &PodUid, id: &InstanceId) -> Option<Presence> {
        let machine = self.machines.get(id).filter(|machine| !machine.is_ending())?;
        let presence = match machine.facts.state {
            InstanceState::Stopped => was_stopped(&machine.facts),
            _ => machine.for_pod().filter(|_| machine.is_up()).map_or(Presence::Uncertain, Presence::Running),
        };
        if machine.spare().is_some() {
            self.machines.set_role(id, Role::Held(Hold::claimed(None)));
        }
        self.machines.edit(id, |machine| machine.marks.node = node_of(pod).to_owned());
        let details = Some(tending::details(pod));
        let is_news = self.machines.edit_hold(id, |hold| {
            (hold.pod, hold.is_recorded, hold.is_attended) = (Some(uid.clone()), true, true);
            std::mem::replace(&mut hold.details, details.clone()) != details
        });
        if is_news == Some(true) {
            self.machines.tend(id);
        }
        Some(presence)
    }
}
