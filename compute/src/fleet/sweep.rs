//! Adopts the instances that EC2 lists as ours, and ends those that no pod owns.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use provider_core::cloud::Backoff;
use provider_core::pod::Cause;
use provider_core::{InstanceId, PodUid, error_chain};
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::cloud::VISIBLE_WITHIN;
use super::machines::{Hold, Machine, Role};
use super::ownership::Ownership;
use super::plan::{Offer, Spare, Stage};
use super::shortages::explain;
use super::state::State;
use super::tags::Marks;
use super::{PodRecord, Shared, patience};
use crate::ec2::{Instance, InstanceState};

/// An earlier process may have launched what is not listed yet, so the first sweeps follow each other quickly.
const FIRST_PAUSE: Duration = Duration::from_secs(5);
/// What was launched for a pod that no listing showed is kept this long, for that pod to ask.
const KEEP_ADOPTED: Duration = Duration::from_secs(10);
/// Time to pick up a claim, or to save a finished pod's logs, after a restart.
const GRACE: Duration = Duration::from_mins(1);
/// Time for a caller that has an instance to release it by itself.
const ATTENDED_GRACE: Duration = Duration::from_mins(5);
/// The same for a finished pod, whose logs may wait their turn behind thousands of others.
const ARCHIVING_GRACE: Duration = Duration::from_mins(30);
const LISTING_TIME_LIMIT: Duration = Duration::from_mins(5);

#[derive(Default)]
struct Pods {
    by_uid: BTreeMap<PodUid, PodRecord>,
    /// The pods whose status names an instance.
    by_instance: BTreeMap<InstanceId, Vec<PodRecord>>,
}

impl Pods {
    fn add(&mut self, pod: PodRecord) {
        if let Some(id) = &pod.instance {
            self.by_instance.entry(id.clone()).or_default().push(pod.clone());
        }
        self.by_uid.insert(pod.uid.clone(), pod);
    }

    /// The pod whose status names an instance. Of several, it is a live one, and the `likely` one if that is live.
    fn naming(&self, id: &InstanceId, likely: Option<&PodUid>) -> Option<&PodRecord> {
        self.by_instance.get(id)?.iter().max_by_key(|pod| (!pod.is_finished, Some(&pod.uid) == likely))
    }

    /// How long an instance may go on without an owner; `None` if it has one.
    fn grace(&self, id: &InstanceId, hold: &Hold) -> Option<Duration> {
        let named_by = self.naming(id, hold.pod.as_ref());
        let pod = hold.pod.as_ref().and_then(|uid| self.by_uid.get(uid));
        let is_live = |pod: Option<&PodRecord>| pod.is_some_and(|pod| !pod.is_finished);
        match hold.is_attended {
            _ if is_live(named_by) => None,
            true if is_live(pod) => None,
            true if pod.is_some() => Some(ARCHIVING_GRACE),
            true => Some(ATTENDED_GRACE),
            false if named_by.is_some() || is_live(pod) || hold.pod.is_none() => Some(GRACE),
            false => Some(Duration::ZERO),
        }
    }
}

impl Shared {
    pub async fn keep_sweeping(&self) {
        let mut pauses = Backoff::new(FIRST_PAUSE, self.settings.sweep_interval.0);
        let (mut retries, mut by_token_at) = (patience(), Instant::now());
        loop {
            // That listing finds only instances that we do not know and whose tags were edited, so it can be rare.
            let began = Instant::now();
            let next = match self.sweep(began >= by_token_at).await {
                Ok(due) => {
                    if began >= by_token_at {
                        by_token_at = began + VISIBLE_WITHIN;
                    }
                    retries = patience();
                    let regular = Instant::now() + pauses.step();
                    due.map_or(regular, |due| due.min(regular))
                }
                Err(cause) => {
                    tracing::warn!("cannot sweep: {}", cause.message);
                    if self.state.lock().adopted_at.is_none() {
                        self.update(|state| state.adoption_trouble = Some(cause));
                        self.revision.send_replace(());
                    }
                    Instant::now() + retries.step()
                }
            };
            sleep(Duration::from_secs(1)).await;
            let _ = timeout_at(next, self.sweep_wanted.notified()).await;
        }
    }

    /// Lists EC2 first and pods second: a pod is older than its claim, so one that is not listed then is gone.
    /// Returns when the next grace runs out.
    async fn sweep(&self, by_token: bool) -> Result<Option<Instant>, Cause> {
        let began = Instant::now();
        let listed = self.cloud.cluster_instances(&self.settings, by_token).await.map_err(|error| explain(&error))?;
        let (mut found, mut held) = self.take_listing(listed, began).await;

        let mut nodes: BTreeSet<_> = self.settings.nodes.iter().map(|node| node.name.clone()).collect();
        nodes.extend(held.values().chain(found.values().map(|(marks, _)| &marks.node)).cloned());
        let (mut pods, mut trouble) = (Pods::default(), None);
        for node in nodes {
            let listed = timeout(LISTING_TIME_LIMIT, self.cluster.list_pods(&node)).await;
            match listed.unwrap_or_else(|late| Err(late.into())) {
                Ok(listed) => listed.into_iter().for_each(|pod| pods.add(pod)),
                Err(error) => {
                    // Only this node's instances have to wait for the next sweep.
                    held.retain(|_, own| *own != node);
                    found.retain(|_, (marks, _)| marks.node != node);
                    let message = format!("cannot list the pods of {node}: {}", error_chain(&*error));
                    trouble = Some(Cause::new("PodsUnavailable", message));
                }
            }
        }
        let is_first = self.state.lock().adopted_at.is_none();
        if let Some(cause) = trouble.take_if(|_| is_first) {
            return Err(cause);
        }

        let due = self.update(|state| {
            if trouble.is_none() {
                state.restart.observe(pods.by_uid.values(), &self.settings);
            }
            let mut held: Vec<_> = held.into_keys().collect();
            for (id, (marks, instance)) in found {
                if !state.machines.is_known(&id) {
                    self.adopt(state, marks, instance, &pods);
                    held.push(id);
                }
            }
            state.doubts.retain(|_, doubt| doubt.count > 0 && began < doubt.since + VISIBLE_WITHIN);
            (state.adopted_at, state.adoption_trouble) = (state.adopted_at.or(Some(began)), None);
            held.iter().filter_map(|id| self.judge(state, id, &pods)).min()
        });
        if is_first {
            self.revision.send_replace(());
        }
        self.swept.notify_one();
        trouble.map_or(Ok(due), Err)
    }

    /// Brings the instances that we know up to date. Returns those of ours that we do not know, and the node of each
    /// that a pod holds.
    async fn take_listing(
        &self,
        mut listed: BTreeMap<InstanceId, Instance>,
        began: Instant,
    ) -> (BTreeMap<InstanceId, (Marks, Instance)>, BTreeMap<InstanceId, String>) {
        let (mut held, mut unlisted) = (BTreeMap::new(), Vec::new());
        self.update(|state| {
            for id in state.machines.iter().map(|machine| machine.facts.id.clone()).collect::<Vec<_>>() {
                let Some(seen) = listed.remove(&id) else {
                    unlisted.push(id);
                    continue;
                };
                state.observe(&id, Some(&seen));
                self.observe_drift(state, &seen, began);
            }
            let holds = state.machines.iter().filter(|machine| machine.hold().is_some());
            held.extend(holds.map(|machine| (machine.facts.id.clone(), machine.marks.node.clone())));
            // A launch that is being repeated will report its own instances.
            listed.retain(|id, seen| {
                !seen.state.is_final()
                    && !state.machines.is_known(id)
                    && !state.launches.contains_key(&seen.client_token)
            });
        });
        for seen in
            futures::future::join_all(unlisted.iter().map(|id| self.refresh(id))).await.iter().flatten().flatten()
        {
            self.update(|state| self.observe_drift(state, seen, began));
        }

        let (mut found, mut of_other_cluster) = (BTreeMap::new(), Vec::new());
        for (id, seen) in listed {
            match Ownership::of(&seen.tags, &seen.client_token, &self.settings) {
                Ownership::Ours(marks) => drop(found.insert(id, (marks, seen))),
                Ownership::OtherCluster => of_other_cluster.push(id),
                Ownership::NotOurs => {}
            }
        }
        if let Some(id) = of_other_cluster.first() {
            let (count, name) = (of_other_cluster.len(), &self.settings.cluster);
            tracing::warn!(
                "another cluster called {name} launched {count} instances, such as {id}; they are left alone"
            );
        }
        (found, held)
    }

    fn adopt(&self, state: &mut State, marks: Marks, instance: Instance, pods: &Pods) {
        if let Some(doubt) = state.doubts.get_mut(&instance.client_token) {
            doubt.count = doubt.count.saturating_sub(1);
        }
        let recorded = pods.naming(&instance.id, marks.pod.as_ref()).map(|pod| pod.uid.clone());
        if recorded.is_none() && state.is_settled {
            state.restart.found(&marks.class);
        }
        let owner = recorded.or(marks.pod.clone());
        let role = match (owner, instance.subnet.clone()) {
            (None, Some(subnet)) => Role::Spare(Spare {
                id: instance.id.clone(),
                class: marks.class.clone(),
                shape: marks.shape.clone(),
                offer: Offer { instance_type: instance.instance_type.clone(), market: instance.market, subnet },
                stage: match instance.state {
                    InstanceState::Stopping => Stage::Stopping,
                    InstanceState::Stopped => Stage::Stopped,
                    _ => Stage::Asking,
                },
                for_pods: false,
                is_adopted: true,
                images: Vec::new(),
                age: instance.launched_at.map(|time| self.clock.since(time)).unwrap_or_default(),
                seen_at: Instant::now(),
                kept_until: Instant::now() + KEEP_ADOPTED,
            }),
            (owner, _) => Role::Held(Hold::claimed(owner)),
        };
        state.machines.add(Machine::new(instance, marks, role));
    }

    /// Ends a pod's instance if it has had no owner for long enough; else returns when that will be.
    fn judge(&self, state: &mut State, id: &InstanceId, pods: &Pods) -> Option<Instant> {
        let now = Instant::now();
        let due = state.machines.edit_hold(id, |hold| {
            // A pod's status counts for more than a tag or an agent's word.
            if let Some(pod) = pods.naming(id, hold.pod.as_ref()).filter(|_| !hold.is_attended) {
                (hold.is_recorded, hold.pod) = (true, Some(pod.uid.clone()));
            }
            let grace = pods.grace(id, hold);
            hold.ownerless_since = grace.map(|_| hold.ownerless_since.unwrap_or(now));
            Some(hold.ownerless_since? + grace?)
        })??;
        if due > now {
            return Some(due);
        }
        self.metrics.swept.inc();
        state.machines.end(id, "no pod owns it");
        None
    }
}
