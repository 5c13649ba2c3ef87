//! A reading as the text of `/metrics/cadvisor`: the series that the usual Kubernetes dashboards query.

use kube::ResourceExt;

use super::collector::Reading;
use super::exposition::Text;
use crate::kubelet::api::pods::KnownPod;
use crate::pod::{ContainerUsage, NetworkCounters, node_name, recorded_containers};

/// Each series has a name, a help text and a value.
type Family = (&'static str, &'static str, fn(&ContainerUsage) -> Option<f64>);

const OF_CONTAINERS: [Family; 10] = [
    ("cpu_usage_seconds_total", "CPU time used", |it| Some(it.cpu_nanos as f64 / 1e9)),
    ("cpu_cfs_periods_total", "Periods under a CPU limit", |it| Some(it.cgroup?.cpu_periods as f64)),
    ("cpu_cfs_throttled_periods_total", "Throttled periods", |it| Some(it.cgroup?.cpu_throttled_periods as f64)),
    ("cpu_cfs_throttled_seconds_total", "Time throttled", |it| Some(it.cgroup?.cpu_throttled_nanos as f64 / 1e9)),
    ("memory_working_set_bytes", "Working set", |it| Some(it.memory_working_set_bytes as f64)),
    ("memory_usage_bytes", "All memory", |it| Some(it.cgroup?.memory_bytes as f64)),
    ("memory_rss", "Bytes of anonymous memory", |it| Some(it.cgroup?.memory_rss_bytes as f64)),
    ("memory_cache", "Bytes of file cache", |it| Some(it.cgroup?.memory_cache_bytes as f64)),
    ("start_time_seconds", "When it started, in Unix time", |it| Some(it.started_at.as_second() as f64)),
    ("last_seen", "When it was read, in Unix time", |it| Some(it.read_at.as_second() as f64)),
];
const OF_DISKS: [Family; 6] = [
    ("fs_reads_total", "Reads", |it| Some(it.cgroup?.reads as f64)),
    ("fs_writes_total", "Writes", |it| Some(it.cgroup?.writes as f64)),
    ("fs_reads_bytes_total", "Bytes read", |it| Some(it.cgroup?.read_bytes as f64)),
    ("fs_writes_bytes_total", "Bytes written", |it| Some(it.cgroup?.written_bytes as f64)),
    ("fs_usage_bytes", "Bytes in use on the instance's disk", |it| Some(it.disk.as_ref()?.used_bytes? as f64)),
    ("fs_limit_bytes", "The size of the instance's disk", |it| Some(it.disk.as_ref()?.capacity_bytes? as f64)),
];

pub(in crate::kubelet::api) fn render(reading: &Reading) -> String {
    let all = || reading.pods.iter().flat_map(|(known, usage)| usage.iter().map(move |usage| (known, usage)));
    let containers: Vec<_> = all().map(|(known, usage)| (labels(known, &usage.name), usage)).collect();
    let mut text = Text::default();
    for (families, device) in [(&OF_CONTAINERS[..], ""), (&OF_DISKS[..], r#",device="/dev/disk""#)] {
        let containers: Vec<_> = containers.iter().map(|(labels, it)| (format!("{{{labels}{device}}}"), *it)).collect();
        for (name, help, value) in families {
            let samples = containers.iter().filter_map(|(labels, it)| Some((&**labels, value(it)?, Some(it.read_at))));
            let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
            text.family(&format!("container_{name}"), kind, help, samples);
        }
    }
    let of_pod = |(known, usage): &(KnownPod, Vec<ContainerUsage>)| {
        let (both, time) = usage.iter().find_map(|it| Some((it.network?, it.read_at)))?;
        Some((format!(r#"{{{},interface="eth0"}}"#, labels(known, "")), both, time))
    };
    let pods: Vec<_> = reading.pods.iter().filter_map(of_pod).collect();
    let values = |it: NetworkCounters| [it.bytes, it.packets, it.errors, it.dropped];
    for (way, direction) in ["receive", "transmit"].into_iter().enumerate() {
        for (index, what) in ["bytes", "packets", "errors", "packets_dropped"].into_iter().enumerate() {
            let samples = pods.iter().map(|(labels, both, time)| (&**labels, values(both[way])[index], Some(*time)));
            text.family(&format!("container_network_{direction}_{what}_total"), "counter", "Of the whole pod", samples);
        }
    }
    text.0
}

/// Dashboards leave out the series with no `image`, which under cAdvisor are sums. A pod's network is that of its pause container.
fn labels(KnownPod { uid, pod }: &KnownPod, container: &str) -> String {
    let status = recorded_containers(pod).find(|status| status.name == container);
    let image = if container.is_empty() { "pause" } else { status.map_or("unknown", |status| &status.image) };
    // An agent names the image. Kubernetes allows no character in the other names that would need escaping.
    let image = image.replace(|c: char| !c.is_ascii_graphic() || c == '"' || c == '\\', "_");
    let (namespace, name, node) = (pod.namespace().unwrap_or_default(), pod.name_any(), node_name(pod));
    let place = format!(r#"id="/kubepods/pod{uid}/{container}",name="{container}_{uid}",node="{node}""#);
    format!(r#"container="{container}",image="{image}",namespace="{namespace}",pod="{name}",{place}"#)
}
