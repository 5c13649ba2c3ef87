//! Keeps the classes' status and the gauges current.

use std::collections::BTreeMap;
use std::time::Duration;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};
use provider_core::error_chain;
use provider_core::pod::Cause;

use super::classes::Class;
use super::plan::Stage;
use super::state::State;
use super::{Shared, patience};
use crate::class::{Blueprint, ClassUsage, InstanceClassStatus};

const PAUSE: Duration = Duration::from_secs(1);
const WRITE_TIME_LIMIT: Duration = Duration::from_secs(30);

impl Class {
    fn problem(&self) -> Option<&Cause> {
        let mut errors = self.blueprints.values().filter_map(|blueprint| blueprint.as_ref().err());
        let serves_a_node = self.blueprints.values().any(Result::is_ok);
        let mistake = errors.clone().find(|cause| cause.reason != Blueprint::NOT_FOR_NODE);
        mistake.or(errors.next().filter(|_| !serves_a_node))
    }
}

impl State {
    pub fn usage(&self) -> BTreeMap<String, ClassUsage> {
        let mut all = BTreeMap::new();
        for (name, class) in &self.catalog.classes {
            let problem = class.problem().or(self.problems.get(name)).or(class.pool_trouble.as_ref());
            let Cause { reason, message } = problem.cloned().unwrap_or_else(|| Cause::new("", ""));
            let in_use = self.machines.by_class().get(name).map_or(0, |counts| counts.held);
            all.insert(name.clone(), ClassUsage { in_use, reason, message, ..ClassUsage::default() });
        }
        for spare in self.machines.spares() {
            if let Some(usage) = all.get_mut(&spare.class) {
                usage.warm += u32::from(spare.stage == Stage::Ready);
                usage.stopped += u32::from(spare.stage == Stage::Stopped);
            }
        }
        for pod in self.pending.values() {
            if let Some(usage) = all.get_mut(&pod.class) {
                usage.pending += 1;
            }
        }
        all
    }
}

/// Every installation works out the same totals from the same parts, so they never undo each other's writes.
fn status_of(class: &Class, release: &str, usage: ClassUsage, now: Time) -> InstanceClassStatus {
    let old = class.status.clone().unwrap_or_default();
    let mut releases = old.releases;
    releases.insert(release.into(), usage);
    let is_served = releases.values().any(|part| part.reason != Blueprint::NOT_FOR_NODE);
    let mut problems = releases.values().filter(|part| !part.reason.is_empty());
    let problem = problems.find(|part| !is_served || part.reason != Blueprint::NOT_FOR_NODE);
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

impl Shared {
    pub async fn keep_reporting(&self) {
        let release = self.settings.status_key();
        let mut backoff = patience();
        loop {
            let mut has_failed = false;
            for (name, old, status) in self.outdated_statuses(release) {
                let mut patch = status.clone();
                patch.releases.retain(|name, _| name == release);
                let result =
                    tokio::time::timeout(WRITE_TIME_LIMIT, self.cluster.write_class_status(&name, &patch)).await;
                if let Err(error) = result.unwrap_or_else(|late| Err(late.into())) {
                    tracing::warn!(class = name, "cannot write the class's status: {}", error_chain(&*error));
                    has_failed = true;
                } else if let Some(class) = self.state.lock().catalog.classes.get_mut(&name)
                    // What the watch has brought meanwhile may hold another release's part, and will not come again.
                    && class.status == old
                {
                    class.status = Some(status);
                }
            }
            if has_failed {
                backoff.wait().await;
            } else {
                backoff = patience();
                tokio::join!(self.passed.notified(), tokio::time::sleep(PAUSE));
            }
        }
    }

    /// Each class whose status should change, with the known status and the right one.
    fn outdated_statuses(&self, release: &str) -> Vec<(String, Option<InstanceClassStatus>, InstanceClassStatus)> {
        let state = self.state.lock();
        let usage = state.usage();
        self.set_gauges(&state, &usage);
        let outdated = usage.into_iter().filter(|_| state.is_settled).filter_map(|(name, usage)| {
            let class = state.catalog.classes.get(&name)?;
            let status = status_of(class, release, usage, Time(self.clock.now()));
            (class.status.as_ref() != Some(&status)).then(|| (name, class.status.clone(), status))
        });
        outdated.collect()
    }

    fn set_gauges(&self, state: &State, usage: &BTreeMap<String, ClassUsage>) {
        let labels = |class: &str, state: &str| [("class", class.to_owned()), ("state", state.to_owned())];
        let (metrics, mut instances, mut pool_targets) = (&self.metrics, BTreeMap::new(), BTreeMap::new());
        for (class, ClassUsage { warm, stopped, .. }) in usage {
            let counts = state.machines.by_class().get(class).copied().unwrap_or_default();
            let starting = counts.all - counts.held - counts.ending - warm - stopped;
            let states = ["starting", "warm", "stopped", "in_use", "ending"];
            for (state, count) in states.into_iter().zip([starting, *warm, *stopped, counts.held, counts.ending]) {
                instances.insert(labels(class, state), count);
            }
        }
        metrics.instances.replace(instances);
        for pool in state.catalog.pools() {
            for (state, count) in [("warm", pool.running), ("stopped", pool.stopped)] {
                *pool_targets.entry(labels(&pool.need.template.marks.class, state)).or_default() += count;
            }
        }
        metrics.pool_targets.replace(pool_targets);
        let depths =
            [state.pending.len(), state.launches.len(), self.cloud.describe.depth(), self.cloud.terminate.depth()];
        for (queue, depth) in ["pods", "launch", "describe", "terminate"].into_iter().zip(depths) {
            metrics.queues.get_or_create(&[("queue", queue)]).set(depth as i64);
        }
    }
}
