//! Takes in the classes and instance types, and says what the classes and instances are doing.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};
use provider_core::pod::Cause;
use provider_core::{Change, InstanceId, NodeTopology, SubnetId, VirtualNode};

use super::catalog::Class;
use super::effects::Effect;
use super::instances::{ManagedInstance, Role};
use super::planner::Stage;
use super::state::Model;
use crate::class::{
    ClassError, ClassUsage, Classes, DaemonSetName, InstanceClassStatus, KnownDaemonSets, KnownImages, Lookup,
};
use crate::ec2::InstanceType;
use crate::fleet::metrics::Readings;
use crate::fleet::status::{FleetStatus, InstancePhase, InstanceStatus};

impl Model {
    pub fn classes_listed(&mut self, result: Result<Classes, Cause>) {
        let is_first = !self.catalog.has_classes;
        let changed = result.map(|classes| self.catalog.set_classes(classes));
        let changed = changed.map_err(|cause| self.catalog.class_error = Some(cause)).unwrap_or_default();
        // Nothing more is launched from the old class: its pods join the queue again with what they need now.
        for class in &changed {
            self.unavailable.reset_backoff(class);
            self.pending.dequeue_class(class);
        }
        if is_first || !changed.is_empty() {
            self.policies_changed();
        }
    }

    pub fn types_listed(&mut self, result: Result<(Vec<InstanceType>, BTreeMap<SubnetId, String>), Cause>) {
        match result {
            Ok((types, zones)) => self.catalog.set_types(types, zones),
            Err(cause) => self.catalog.type_error = Some(cause),
        }
        self.instances.mark_all_changed();
        self.effects.push(Effect::WakeAllPods);
    }

    pub fn image_parameters(&self) -> BTreeMap<String, bool> {
        self.catalog.image_parameters()
    }

    pub fn images_looked_up(&mut self, images: KnownImages) {
        if self.catalog.set_images(images) {
            self.effects.push(Effect::WakeAllPods);
        }
    }

    pub fn daemon_set_names(&self) -> BTreeSet<DaemonSetName> {
        self.catalog.daemon_set_names()
    }

    pub fn daemon_set_read(&mut self, name: DaemonSetName, lookup: Option<Lookup>) {
        self.catalog.set_daemon_set(name, lookup);
        self.effects.push(Effect::WakeAllPods);
    }

    /// Those of an instance's class; `None` until they are known.
    pub fn daemon_sets_of(&self, id: &InstanceId) -> Option<KnownDaemonSets> {
        let class = &self.instances.get(id).filter(|_| self.catalog.has_classes)?.owner.class;
        let names = self.catalog.classes.get(class).into_iter().flat_map(|it| &it.spec).flat_map(|it| &it.daemon_sets);
        names.map(|name| Some((name.clone(), self.catalog.daemon_sets.get(name)?.clone()))).collect()
    }

    pub fn await_namespaces(&mut self) {
        self.catalog.namespaces = Some(BTreeMap::new());
    }

    pub fn namespace_changed(&mut self, change: Change<(String, Option<String>)>) {
        let all = self.catalog.namespaces.get_or_insert_default();
        match change {
            Change::Listed(listed) => (*all, self.catalog.namespace_error) = (listed.into_iter().collect(), None),
            Change::Applied((name, class)) if all.get(&name) != Some(&class) => drop(all.insert(name, class)),
            Change::Applied(_) => return,
            Change::Deleted((name, _)) => return drop(all.remove(&name)),
            Change::Failed(why) => {
                self.catalog.namespace_error =
                    Some(Cause::new("ClassesUnavailable", format!("cannot watch namespaces: {why}")));
            }
        }
        self.effects.push(Effect::WakeAllPods);
    }

    pub fn topology(&self, node: &VirtualNode) -> Option<NodeTopology> {
        Some(crate::class::topology(node, &self.catalog.zones, self.catalog.types.as_ref()?))
    }

    pub fn status(&self) -> FleetStatus {
        FleetStatus {
            is_ready: self.is_synced,
            classes: self.usage(),
            instances: self.instances.iter().map(instance_status).collect(),
            pending: self.pending.all.values().map(|waiter| waiter.shown.clone()).collect(),
        }
    }

    fn usage(&self) -> BTreeMap<String, ClassUsage> {
        let mut all = BTreeMap::new();
        for (name, class) in &self.catalog.classes {
            let problem = class.error().map(|error| error.cause(name));
            let problem = problem.or_else(|| self.problems.get(name).or(class.pool_error.as_ref()).cloned());
            let Cause { reason, message } = problem.unwrap_or_else(|| Cause::new("", ""));
            let in_use = self.instances.by_class().get(name).map_or(0, |counts| counts.claimed);
            all.insert(name.clone(), ClassUsage { in_use, reason, message, ..ClassUsage::default() });
        }
        for unclaimed in self.instances.unclaimed() {
            if let Some(usage) = all.get_mut(&unclaimed.class) {
                usage.warm += u32::from(unclaimed.stage == Stage::Ready);
                usage.stopped += u32::from(unclaimed.stage == Stage::Stopped);
            }
        }
        for waiter in self.pending.all.values() {
            if let Some(usage) = all.get_mut(&waiter.shown.class) {
                usage.pending += 1;
            }
        }
        all
    }

    /// Each class whose status should change, with the known status and the right one.
    pub fn outdated_statuses(&self) -> Vec<(String, Option<InstanceClassStatus>, InstanceClassStatus)> {
        let outdated = self.usage().into_iter().filter(|_| self.is_synced).filter_map(|(name, usage)| {
            let class = self.catalog.classes.get(&name)?;
            let status = status_of(class, self.settings.status_key(), usage, Time(self.wall_time));
            (class.status.as_ref() != Some(&status)).then(|| (name, class.status.clone(), status))
        });
        outdated.collect()
    }

    pub fn status_written(&mut self, name: &str, old: Option<InstanceClassStatus>, new: InstanceClassStatus) {
        // What the watch has brought meanwhile may hold another release's part, and will not come again.
        if let Some(class) = self.catalog.classes.get_mut(name).filter(|class| class.status == old) {
            class.status = Some(new);
        }
    }

    pub fn readings(&self) -> Readings {
        let labels = |class: &str, state: &str| [("class", class.to_owned()), ("state", state.to_owned())];
        let mut readings =
            Readings { pods: self.pending.all.len(), launches: self.launches.len(), ..Readings::default() };
        for (class, ClassUsage { warm, stopped, .. }) in self.usage() {
            let counts = self.instances.by_class().get(&class).copied().unwrap_or_default();
            let starting = counts.all - counts.claimed - counts.terminating - warm - stopped;
            let states = ["starting", "warm", "stopped", "in_use", "ending"].map(|state| labels(&class, state));
            readings.instances.extend(states.into_iter().zip([
                starting,
                warm,
                stopped,
                counts.claimed,
                counts.terminating,
            ]));
        }
        for ((class, namespace), hourly) in self.hourly_costs() {
            readings
                .hourly
                .insert([("class", class.to_owned()), ("pod_namespace", namespace.to_owned())], hourly.as_f64());
        }
        for pool in self.catalog.pools() {
            for (state, count) in [("warm", pool.spec.running), ("stopped", pool.spec.stopped)] {
                *readings.pool_targets.entry(labels(pool.requirements.class(), state)).or_default() += count;
            }
        }
        readings
    }
}

fn instance_status(instance: &ManagedInstance) -> InstanceStatus {
    let ManagedInstance { observed, owner, .. } = instance;
    let pod = instance.pod().map(|pod| &pod.metadata);
    InstanceStatus {
        id: observed.id.clone(),
        state: match &instance.role {
            Role::Unclaimed(it) if it.stage == Stage::Ready => InstancePhase::Warm,
            Role::Unclaimed(it) if it.stage == Stage::Stopped => InstancePhase::Stopped,
            Role::Unclaimed(_) => InstancePhase::Starting,
            Role::Claimed(_) => InstancePhase::InUse,
            Role::Terminating => InstancePhase::Ending,
        },
        class: owner.class.clone(),
        node: owner.node.clone(),
        instance_type: observed.instance_type.clone(),
        market: observed.market,
        ip: observed.ip,
        launched_at: observed.launched_at,
        pod_uid: instance.claim().and_then(|claim| claim.pod.clone()),
        pod: pod.and_then(|pod| Some(format!("{}/{}", pod.namespace.as_ref()?, pod.name.as_ref()?))),
    }
}

/// Every installation works out the same totals from the same parts, so they never undo each other's writes.
fn status_of(class: &Class, release: &str, usage: ClassUsage, now: Time) -> InstanceClassStatus {
    let old = class.status.clone().unwrap_or_default();
    let mut releases = old.releases;
    releases.insert(release.into(), usage);
    let is_served = releases.values().any(|part| part.reason != ClassError::NOT_FOR_NODE);
    let mut problems = releases.values().filter(|part| !part.reason.is_empty());
    let problem = problems.find(|part| !is_served || part.reason != ClassError::NOT_FOR_NODE);
    let status = if problem.is_none() { "True" } else { "False" };
    let unchanged = old.conditions.into_iter().find(|old| old.type_ == "Ready" && old.status == status);
    let ready = Condition {
        type_: "Ready".into(),
        status: status.into(),
        reason: problem.map_or("Ready".into(), |part| part.reason.clone()),
        message: problem.map(|part| part.message.clone()).unwrap_or_default(),
        observed_generation: class.generation,
        last_transition_time: unchanged.map_or(now, |old| old.last_transition_time),
    };
    let sum = |count: fn(&ClassUsage) -> u32| releases.values().map(count).fold(0, u32::saturating_add);
    InstanceClassStatus {
        warm: sum(|part| part.warm),
        stopped: sum(|part| part.stopped),
        in_use: sum(|part| part.in_use),
        pending: sum(|part| part.pending),
        conditions: vec![ready],
        releases,
    }
}
