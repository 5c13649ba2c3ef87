//! What a pod uses, as its agent says.

use k8s_openapi::api::core::v1::Pod;
use provider_core::pod::{CgroupUsage, ContainerUsage, LifecycleError, NetworkCounters, declared_containers};
use provider_core::stats::{FsStats, PvcReference, VolumeStats};
use vm_agent_proto::v1;

use super::entry::{PodEntry, Source};
use crate::untrusted::timestamp;
use crate::volumes::PodVolume;

pub(super) async fn read(entry: &PodEntry) -> Result<Vec<ContainerUsage>, LifecycleError> {
    let Source::Agent(agent) = entry.source.borrow().clone() else { return Ok(Vec::new()) };
    let (reported, pod) = (agent.read_usage().await.map_err(LifecycleError::other)?, entry.pod());
    let reading = |(name, _): (&str, &str)| {
        let container = reported.containers.iter().find(|container| container.name == name)?;
        let mut usage = ContainerUsage::default();
        usage.name = name.to_owned();
        usage.started_at = timestamp(container.started_at);
        usage.read_at = timestamp(reported.time);
        (usage.cpu_nanos, usage.pod_cpu_nanos) = (container.cpu_nanos, reported.cpu_nanos);
        usage.memory_working_set_bytes = container.memory_working_set_bytes;
        usage.cgroup = container.cgroup.map(cgroup);
        Some(usage)
    };
    let mut readings: Vec<_> = declared_containers(&pod).filter_map(reading).collect();
    if let Some(first) = readings.first_mut() {
        let known = entry.volumes.as_ref().and_then(|state| state.known()).unwrap_or_default();
        first.volumes = known.iter().filter_map(|volume| volume_stats(&pod, volume, &reported)).collect();
        first.disk = reported.disk.as_ref().map(|disk| fs_stats(disk, reported.time));
        let counters = |v1::NetworkCounters { bytes, packets, errors, dropped }| NetworkCounters {
            bytes,
            packets,
            errors,
            dropped,
        };
        first.network = reported.received.zip(reported.sent).map(|(received, sent)| [received, sent].map(counters));
    }
    Ok(readings)
}

fn cgroup(from: v1::CgroupUsage) -> CgroupUsage {
    let mut to = CgroupUsage::default();
    [to.memory_bytes, to.memory_rss_bytes, to.memory_cache_bytes] =
        [from.memory_bytes, from.memory_rss_bytes, from.memory_cache_bytes];
    [to.cpu_periods, to.cpu_throttled_periods, to.cpu_throttled_nanos] =
        [from.cpu_periods, from.cpu_throttled_periods, from.cpu_throttled_nanos];
    [to.reads, to.writes, to.read_bytes, to.written_bytes] =
        [from.reads, from.writes, from.read_bytes, from.written_bytes];
    to
}

fn volume_stats(pod: &Pod, volume: &PodVolume, reported: &v1::Usage) -> Option<VolumeStats> {
    let mut stats = VolumeStats::default();
    stats.fs = fs_stats(reported.volumes.iter().find(|usage| usage.name == volume.name)?, reported.time);
    stats.name = volume.name.clone();
    stats.pvc_ref = volume.claim.clone().map(|claim| {
        let mut reference = PvcReference::default();
        (reference.name, reference.namespace) = (claim, pod.metadata.namespace.clone().unwrap_or_default());
        reference
    });
    Some(stats)
}

fn fs_stats(usage: &v1::VolumeUsage, time: i64) -> FsStats {
    let mut fs = FsStats::default();
    fs.time = Some(timestamp(time));
    [fs.capacity_bytes, fs.used_bytes, fs.available_bytes] =
        [usage.capacity_bytes, usage.used_bytes, usage.available_bytes].map(Some);
    [fs.inodes, fs.inodes_free, fs.inodes_used] =
        [usage.inodes, usage.inodes_free, usage.inodes.saturating_sub(usage.inodes_free)].map(Some);
    fs
}
