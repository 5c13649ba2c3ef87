//! A pod's persistent volumes, from before it has an instance until that is terminated.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::time::Duration;

use provider_core::cloud::Backoff;
use provider_core::pod::{Cause, PodEvent, recorded_placement};
use provider_core::{InstanceId, error_chain};
use tokio::time::{Instant, timeout};
use vm_agent_proto::v1::{self, volume::Source};

use super::entry::{DesiredState, PodEntry};
use super::placement;
use super::restarting::patiently;
use super::volume_state::VolumeState;
use crate::agent::Agent;
use crate::class::annotations::{VOLUME_COUNT, VOLUME_ZONE};
use crate::volumes::{KnownUsers, PodVolume};

const POLL: Backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(5));
const RESIZE_POLL: Backoff = Backoff::new(Duration::from_secs(1), Duration::from_mins(1));
/// The EBS CSI driver takes an attachment for stuck after this long.
const ATTACH_LIMIT: Duration = Duration::from_secs(90);
/// What a kubelet gives a pod that was deleted by force.
const LAST_GRACE: Duration = Duration::from_secs(2);
/// For writing out the page cache and detaching. After that, terminating the instance frees the volumes.
const RELEASE_LIMIT: Duration = Duration::from_mins(4);

pub(super) struct PodVolumes<'a> {
    entry: &'a PodEntry,
    state: &'a VolumeState,
}

impl<'a> PodVolumes<'a> {
    pub fn of(entry: &'a PodEntry) -> Option<Self> {
        Some(Self { entry, state: entry.volumes.as_deref()? })
    }

    /// Waits until the pod can have them all, so that it costs no instance before. Returns the annotations that say
    /// what its instance must suit.
    pub async fn acquire(&self) -> BTreeMap<String, String> {
        let (Self { entry, state }, mut backoff, mut users, mut told) = (self, POLL, KnownUsers::new(), None);
        loop {
            let hold_dropped = state.volumes.hold_dropped();
            let available =
                async { state.volumes.check_available(&entry.pod(), &self.hold(false).await?, &mut users).await };
            let cause = match available.await {
                Ok(needs) => {
                    entry.edit_report(|report| report.waiting = None);
                    let needs = needs.into_iter().flat_map(|(zone, count)| [zone, count.to_string()]);
                    return [VOLUME_ZONE, VOLUME_COUNT].map(String::from).into_iter().zip(needs).collect();
                }
                Err(cause) => cause,
            };
            if told.replace(cause.clone()).as_ref() != Some(&cause) {
                entry.event(PodEvent::warning(cause.clone()));
                entry.edit_report(|report| placement::wait(report, cause));
            }
            // Another pod may be able to use some of them meanwhile.
            let is_held_by_another = state.hold.lock().take().is_none() && state.known().is_some();
            tokio::select! {
                biased;
                () = hold_dropped, if is_held_by_another => backoff = POLL,
                () = backoff.wait() => {}
            }
        }
    }

    /// A pod that waits for something other than its turn keeps nobody from them. Returns false if it needs them again,
    /// and another has them.
    pub fn hold_while_queued(&self, is_queued: bool) -> bool {
        let (mut hold, known) = (self.state.hold.lock(), self.state.known().unwrap_or_default());
        let take = || self.state.volumes.hold(&self.entry.pod(), &self.entry.uid, &known, false).ok();
        *hold = hold.take().filter(|_| is_queued).or_else(|| is_queued.then(take).flatten());
        hold.is_some() || !is_queued
    }

    async fn hold(&self, is_placed: bool) -> Result<Vec<PodVolume>, Cause> {
        let mut known = self.resolve(is_placed).await?;
        self.publish_waiting(&mut known, None);
        let mut hold = self.state.hold.lock();
        if hold.is_none() {
            *hold = Some(self.state.volumes.hold(&self.entry.pod(), &self.entry.uid, &known, is_placed)?);
        }
        Ok(known)
    }

    /// A bound claim keeps its volume, and Kubernetes keeps both for the pod, so they are read once.
    async fn resolve(&self, is_placed: bool) -> Result<Vec<PodVolume>, Cause> {
        match self.state.known() {
            Some(known) => Ok(known),
            None => self.state.volumes.resolve(&self.entry.pod(), is_placed).await,
        }
    }

    fn publish_waiting(&self, known: &mut [PodVolume], why: Option<Cause>) {
        let Cause { reason, message } = why.unwrap_or_else(|| Cause::new("ContainerCreating", ""));
        for volume in &mut *known {
            if let Source::Ebs(ebs) = &mut volume.source {
                ebs.waiting = Some(v1::Cause { reason: reason.clone(), message: message.clone() });
            }
        }
        self.publish(known);
    }

    /// They are part of the spec, so a change has that sent again.
    fn publish(&self, known: &[PodVolume]) {
        let has_changed = self.state.known.lock().replace(known.to_vec()).as_deref() != Some(known);
        self.entry.desired.send_if_modified(|_| has_changed);
    }

    /// Attaches them to the pod's instance, and then finishes their resizes.
    pub async fn follow(&self, instance: &InstanceId) -> Infallible {
        // Until then, another controller's choice of instance may win.
        self.entry.until(|desired| recorded_placement(&desired.spec.pod) == Some(instance.as_str())).await;
        let (mut backoff, mut told) = (POLL, None);
        let mut known = loop {
            match self.hold(true).await {
                Ok(known) => break known,
                Err(cause) if told.replace(cause.clone()).is_none() => self.entry.event(PodEvent::warning(cause)),
                Err(_) => {}
            }
            backoff.wait().await;
        };
        tokio::select! {
            biased;
            () = self.entry.until(DesiredState::is_ending) => std::future::pending().await,
            () = self.attach(&mut known, instance) => self.finish_resizes(&known).await,
        }
    }

    async fn attach(&self, known: &mut [PodVolume], instance: &InstanceId) {
        let (mut backoff, mut users, began) = (POLL, KnownUsers::new(), Instant::now());
        let stuck = || Cause::new("FailedAttachVolume", format!("EC2 has not attached the volumes to {instance} yet"));
        loop {
            match self.state.volumes.attach(&self.entry.pod(), known, instance, &mut users).await {
                Ok(true) => return self.publish(known),
                Ok(false) => self.publish_waiting(known, (began.elapsed() > ATTACH_LIMIT).then(stuck)),
                Err(cause) => self.publish_waiting(known, Some(cause)),
            }
            backoff.wait().await;
        }
    }

    async fn finish_resizes(&self, known: &[PodVolume]) -> Infallible {
        let (mut sizes, mut backoff) = (self.state.sizes.subscribe(), RESIZE_POLL);
        loop {
            let (current, mut is_under_way) = (sizes.borrow_and_update().clone(), false);
            for volume in known {
                if let Some((claim, bytes)) = volume.claim.as_ref().zip(current.get(&volume.name)) {
                    is_under_way |=
                        self.state.volumes.finish_resize(&self.entry.pod(), claim, *bytes).await.unwrap_or(true);
                }
            }
            tokio::select! {
                biased;
                _ = sizes.changed() => backoff = RESIZE_POLL,
                () = backoff.wait(), if is_under_way => {}
            }
        }
    }

    /// Has them unmounted, and detaches them only if that has worked. The caller terminates the instance either way.
    pub async fn release(&self, instance: &InstanceId) {
        let Some(agent) = self.state.agent.lock().clone() else { return };
        let released = timeout(RELEASE_LIMIT, self.unmount_and_detach(&*agent, instance)).await;
        if let Err(error) = released.unwrap_or_else(|late| Err(late.to_string())) {
            tracing::warn!(pod = %self.entry.uid, %instance, error, "the volumes stay attached until the instance has ended");
        }
        self.state.forget_instance();
    }

    async fn unmount_and_detach(&self, agent: &dyn Agent, instance: &InstanceId) -> Result<(), String> {
        patiently(|| agent.release_volumes(&self.entry.uid, LAST_GRACE)).await.map_err(|error| error_chain(&error))?;
        let (known, mut backoff) = (self.resolve(true).await.map_err(|cause| cause.message)?, POLL);
        while !self.state.volumes.detach(&known, instance).await.map_err(|error| error.to_string())? {
            backoff.wait().await;
        }
        Ok(())
    }
}
