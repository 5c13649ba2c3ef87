//! Asking every pod for its usage, within limits of time and concurrency.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures::{StreamExt, stream};
use jiff::Timestamp;
use kube::ResourceExt;
use tokio::sync::Mutex;
use tokio::time::{Instant, sleep, timeout};

use crate::kubelet::api::error::HttpError;
use crate::kubelet::api::pods::{KnownPod, NodePods};
use crate::pod::{ContainerUsage, is_terminal};
use crate::stats::{ContainerStats, CpuStats, MemoryStats, NodeStats, PodReference, PodStats, Summary};
use crate::{Clock, PodLifecycle, PodUid};

const CONCURRENCY: usize = 256;
const POD_LIMIT: Duration = Duration::from_secs(3);
/// metrics-server gives a node 10 s.
const TOTAL_LIMIT: Duration = Duration::from_secs(8);

pub(in crate::kubelet::api) struct Reading {
    pub summary: Summary,
    /// Each pod that is not finished, with the readings of its containers.
    pub pods: Vec<(KnownPod, Vec<ContainerUsage>)>,
    /// Some pod did not answer.
    pub incomplete: bool,
    finished: Instant,
}

pub(in crate::kubelet::api) struct Collector {
    clock: Clock,
    state: Mutex<(History, Option<Arc<Reading>>)>,
}

impl Collector {
    pub fn new(clock: Clock) -> Self {
        let history = History { since: clock.now(), pods: BTreeMap::new(), node_cpu_nanos: 0 };
        Self { clock, state: Mutex::new((history, None)) }
    }

    /// Callers that overlap share one collection.
    pub async fn read(&self, pods: &NodePods) -> Result<Arc<Reading>, HttpError> {
        let asked = Instant::now();
        let (history, latest) = &mut *self.state.lock().await;
        if let Some(reading) = latest.as_ref().filter(|reading| reading.finished > asked) {
            return Ok(reading.clone());
        }
        let mut running = pods.list().await?;
        running.retain(|known| !is_terminal(&known.pod));
        let answers = collect_usage(&pods.lifecycle, running.iter().map(|known| known.uid.clone()).collect()).await;
        let incomplete = answers.len() < running.len();
        let readings: Vec<_> = running.iter().map(|known| declared(known, answers.get(&known.uid).cloned())).collect();
        let summary = history.summarize(&pods.node, &running, answers, self.clock.now());
        let pods = running.into_iter().zip(readings).collect();
        Ok(latest.insert(Arc::new(Reading { summary, pods, incomplete, finished: Instant::now() })).clone())
    }
}

/// A series that appears twice would spoil the scrape for every pod.
fn declared(known: &KnownPod, usage: Option<Vec<ContainerUsage>>) -> Vec<ContainerUsage> {
    let mut usage = usage.unwrap_or_default();
    usage.retain(|container| known.has_container(&container.name));
    usage.sort_by(|a, b| a.name.cmp(&b.name));
    usage.dedup_by(|a, b| a.name == b.name);
    usage
}

type UsageByPod = BTreeMap<PodUid, Vec<ContainerUsage>>;

async fn collect_usage(lifecycle: &Arc<dyn PodLifecycle>, pods: Vec<PodUid>) -> UsageByPod {
    let requests = stream::iter(pods).map(|uid| async move {
        let usage = timeout(POD_LIMIT, lifecycle.usage(&uid)).await.ok()?.ok()?;
        Some((uid, usage))
    });
    requests.buffer_unordered(CONCURRENCY).take_until(sleep(TOTAL_LIMIT)).filter_map(std::future::ready).collect().await
}

/// The previous readings. They give the rates, and keep the CPU counters of pods and the node from falling.
struct History {
    since: Timestamp,
    pods: BTreeMap<PodUid, PodHistory>,
    node_cpu_nanos: u64,
}

#[derive(Default)]
struct PodHistory {
    containers: Vec<ContainerUsage>,
    cpu_nanos: u64,
    /// The total that the provider last gave, which starts over with the pod's machine.
    reported_cpu_nanos: u64,
}

impl History {
    fn summarize(&mut self, node: &str, pods: &[KnownPod], mut answers: UsageByPod, now: Timestamp) -> Summary {
        let mut before = std::mem::take(&mut self.pods);
        let mut pod_stats = Vec::new();
        let mut node_use = Usage::default();
        for known in pods {
            let mut history = before.remove(&known.uid).unwrap_or_default();
            let Some(usage) = answers.remove(&known.uid) else {
                self.pods.insert(known.uid.clone(), history);
                continue;
            };
            let usage = declared(known, Some(usage));
            if let Some((stats, pod_use)) = self.pod_stats(known, &usage, &mut history) {
                pod_stats.push(stats);
                node_use.add(pod_use);
            }
            // A container that is left out of one answer must not be counted from its start again.
            history.containers.retain(|old| usage.iter().all(|new| new.name != old.name));
            history.containers.extend(usage);
            self.pods.insert(known.uid.clone(), history);
        }
        let (cpu, memory) = Usage { cpu_nanos: self.node_cpu_nanos, ..node_use }.at(now);
        let node =
            NodeStats { node_name: node.to_owned(), start_time: Some(self.since), cpu, memory, ..Default::default() };
        Summary { node, pods: pod_stats }
    }

    fn pod_stats(
        &mut self,
        known: &KnownPod,
        usage: &[ContainerUsage],
        history: &mut PodHistory,
    ) -> Option<(PodStats, Usage)> {
        let read_at = usage.iter().map(|container| container.read_at).max()?;
        let (mut pod_use, mut pod_spent) = (Usage::default(), 0u64);
        let mut containers = Vec::new();
        for reading in usage {
            let same_run =
                history.containers.iter().find(|old| old.name == reading.name && old.started_at == reading.started_at);
            let (from, nanos_then) = same_run.map_or((reading.started_at, 0), |old| (old.read_at, old.cpu_nanos));
            let spent = reading.cpu_nanos.saturating_sub(nanos_then);
            let seconds = reading.read_at.duration_since(from).as_secs_f64();
            let nano_cores = if seconds > 0.0 { (spent as f64 / seconds) as u64 } else { 0 };
            let used = Usage { cpu_nanos: reading.cpu_nanos, nano_cores, bytes: reading.memory_working_set_bytes };
            let (cpu, memory) = used.at(reading.read_at);
            containers.push(ContainerStats {
                name: reading.name.clone(),
                start_time: Some(reading.started_at),
                cpu,
                memory,
                ..Default::default()
            });
            pod_use.add(used);
            pod_spent = pod_spent.saturating_add(spent);
        }
        if let Some(total) = usage.iter().filter_map(|container| container.pod_cpu_nanos).max() {
            pod_spent = total.checked_sub(std::mem::replace(&mut history.reported_cpu_nanos, total)).unwrap_or(total);
        }
        history.cpu_nanos = history.cpu_nanos.saturating_add(pod_spent);
        pod_use.cpu_nanos = history.cpu_nanos;
        // Readers of a counter handle a reset, but not a value that is stuck at its maximum.
        self.node_cpu_nanos = self.node_cpu_nanos.wrapping_add(pod_spent);
        let KnownPod { uid, pod } = known;
        let pod_ref = PodReference { name: pod.name_any(), namespace: pod.namespace()?, uid: uid.to_string() };
        let start_time = pod.status.as_ref().and_then(|status| Some(status.start_time.as_ref()?.0));
        let (cpu, memory) = pod_use.at(read_at);
        let volumes: BTreeMap<_, _> = usage.iter().flat_map(|it| &it.volumes).map(|it| (&it.name, it)).collect();
        let volumes = volumes.into_values().cloned().collect();
        Some((PodStats { pod_ref, containers, volumes, start_time, cpu, memory, ..Default::default() }, pod_use))
    }
}

#[derive(Clone, Copy, Default)]
struct Usage {
    cpu_nanos: u64,
    nano_cores: u64,
    bytes: u64,
}

impl Usage {
    fn add(&mut self, other: Self) {
        self.cpu_nanos = self.cpu_nanos.saturating_add(other.cpu_nanos);
        self.nano_cores = self.nano_cores.saturating_add(other.nano_cores);
        self.bytes = self.bytes.saturating_add(other.bytes);
    }

    fn at(self, time: Timestamp) -> (Option<CpuStats>, Option<MemoryStats>) {
        let time = Some(time);
        let cpu = CpuStats {
            time,
            usage_nano_cores: Some(self.nano_cores),
            usage_core_nano_seconds: Some(self.cpu_nanos),
            psi: None,
        };
        (Some(cpu), Some(MemoryStats { time, working_set_bytes: Some(self.bytes), ..Default::default() }))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn known(name: &str) -> KnownPod {
        let pod = json!({"metadata": {"name": name, "namespace": "n"}, "spec": {"containers": [{"name": "c"}]}});
        KnownPod { uid: name.parse().unwrap(), pod: Arc::new(serde_json::from_value(pod).unwrap()) }
    }

    fn usage(name: &str, second: i64, cpu_seconds: u64) -> ContainerUsage {
        let (read_at, cpu_nanos) = (Timestamp::from_second(second).unwrap(), cpu_seconds * 1_000_000_000);
        ContainerUsage { name: name.into(), read_at, cpu_nanos, memory_working_set_bytes: 7, ..Default::default() }
    }

    #[test]
    fn the_node_total_counts_each_second_once_as_pods_fall_silent_and_leave() {
        let mut history = History { since: Timestamp::UNIX_EPOCH, pods: BTreeMap::new(), node_cpu_nanos: 0 };
        let mut round = |pods: &[&str], answers: &[(&str, i64, u64)]| {
            let pods: Vec<_> = pods.iter().map(|name| known(name)).collect();
            let answers = answers.iter().map(|&(pod, at, cpu)| (pod.parse().unwrap(), vec![usage("c", at, cpu)]));
            let cpu = history.summarize("node", &pods, answers.collect(), Timestamp::UNIX_EPOCH).node.cpu.unwrap();
            (cpu.usage_core_nano_seconds.unwrap() / 1_000_000_000, cpu.usage_nano_cores.unwrap() / 1_000_000)
        };
        assert_eq!(round(&["a", "b"], &[("a", 10, 5), ("b", 10, 10)]), (15, 1500));
        assert_eq!(round(&["a", "b"], &[("a", 20, 6)]), (16, 100));
        assert_eq!(round(&["b"], &[("b", 30, 14)]), (20, 200));
        assert_eq!(history.pods.len(), 1);
    }

    #[test]
    fn a_pod_cannot_report_containers_that_it_lacks_or_one_twice() {
        let mut history = History { since: Timestamp::UNIX_EPOCH, pods: BTreeMap::new(), node_cpu_nanos: 0 };
        let answer = vec![usage("c", 1, 1), usage("x\"} 1\n", 1, 1), usage("c", 1, 1)];
        let summary = history.summarize("node", &[known("a")], [("a".parse().unwrap(), answer)].into(), Timestamp::MAX);
        assert_eq!(summary.pods[0].containers.len(), 1);
        assert_eq!(summary.node.memory.unwrap().working_set_bytes, Some(7));
    }

    #[test]
    fn a_pods_total_never_falls_when_its_container_restarts_or_it_moves() {
        let totals = |readings: &[(i64, u64, Option<u64>)]| {
            let mut history = History { since: Timestamp::UNIX_EPOCH, pods: BTreeMap::new(), node_cpu_nanos: 0 };
            let round = |&(started, cpu, of_pod): &(i64, u64, Option<u64>)| {
                let started_at = Timestamp::from_second(started).unwrap();
                let pod_cpu_nanos = of_pod.map(|seconds| seconds * 1_000_000_000);
                let answer = vec![ContainerUsage { started_at, pod_cpu_nanos, ..usage("c", 99, cpu) }];
                let summary = history.summarize("n", &[known("a")], [(known("a").uid, answer)].into(), Timestamp::MAX);
                summary.pods[0].cpu.as_ref().unwrap().usage_core_nano_seconds.unwrap() / 1_000_000_000
            };
            readings.iter().map(round).collect::<Vec<_>>()
        };
        assert_eq!(totals(&[(0, 5, None), (0, 7, None), (9, 1, None)]), [5, 7, 8]);
        assert_eq!(totals(&[(0, 5, Some(20)), (9, 1, Some(23)), (50, 2, Some(2))]), [20, 23, 25]);
    }
}
