//! A summary as the text of `/metrics/resource`.
//!
//! It is written by hand because metrics-server needs a timestamp on each sample, which `prometheus-client` cannot give.

use std::collections::BTreeMap;
use std::fmt::{Display, Write};

use jiff::Timestamp;

use crate::stats::{CpuStats, MemoryStats, PodReference, PodStats, Summary};

/// The labels of a node, pod or container, and its stats.
type Subject<'a> = (String, &'a Option<CpuStats>, &'a Option<MemoryStats>);

pub(in crate::kubelet::api) fn render(summary: &Summary, incomplete: bool) -> String {
    // Kubernetes allows no character in these names that would need escaping.
    let pod_labels = |pod: &PodReference| format!(r#"namespace="{}",pod="{}""#, pod.namespace, pod.name);
    let (mut pods, mut containers, mut starts) = (Vec::new(), Vec::new(), Vec::new());
    for pod in newest_of_each_name(&summary.pods) {
        pods.push((format!("{{{}}}", pod_labels(&pod.pod_ref)), &pod.cpu, &pod.memory));
        for container in &pod.containers {
            let labels = format!(r#"{{container="{}",{}}}"#, container.name, pod_labels(&pod.pod_ref));
            starts.extend(container.start_time.map(|start| (labels.clone(), start.as_duration().as_secs_f64())));
            containers.push((labels, &container.cpu, &container.memory));
        }
    }

    let mut text = Text::default();
    text.usage("node", &[(String::new(), &summary.node.cpu, &summary.node.memory)]);
    text.usage("pod", &pods);
    text.usage("container", &containers);
    let starts = starts.iter().map(|(labels, start)| (labels.as_str(), start, None));
    text.family("container_start_time_seconds", "gauge", "When the container started, in Unix time", starts);
    let failed = [("", u8::from(incomplete), None)];
    text.family("resource_scrape_error", "gauge", "1 if some pod gave no reading, else 0", failed);
    text.0
}

/// A force-deleted pod may still be stopping when its successor runs, and no label tells the two apart.
fn newest_of_each_name(pods: &[PodStats]) -> Vec<&PodStats> {
    // A pod's start time has whole seconds only.
    let began = |pod: &PodStats| (pod.start_time, pod.containers.iter().filter_map(|one| one.start_time).max());
    let mut newest = BTreeMap::new();
    for pod in pods {
        let kept = newest.entry((&pod.pod_ref.namespace, &pod.pod_ref.name)).or_insert(pod);
        if began(pod) > began(kept) {
            *kept = pod;
        }
    }
    newest.into_values().collect()
}

#[derive(Default)]
pub(super) struct Text(pub String);

impl Text {
    fn usage(&mut self, level: &str, subjects: &[Subject<'_>]) {
        let cpu = subjects.iter().filter_map(|(labels, cpu, _)| {
            let cpu = cpu.as_ref()?;
            Some((labels.as_str(), cpu.usage_core_nano_seconds? as f64 / 1e9, cpu.time))
        });
        self.family(&format!("{level}_cpu_usage_seconds_total"), "counter", "CPU time used, in core-seconds", cpu);
        let memory = subjects.iter().filter_map(|(labels, _, memory)| {
            let memory = memory.as_ref()?;
            Some((labels.as_str(), memory.working_set_bytes?, memory.time))
        });
        self.family(&format!("{level}_memory_working_set_bytes"), "gauge", "Working set, in bytes", memory);
    }

    pub fn family<'a>(
        &mut self,
        name: &str,
        kind: &str,
        help: &str,
        samples: impl IntoIterator<Item = (&'a str, impl Display, Option<Timestamp>)>,
    ) {
        // Writing to a String cannot fail.
        let _ = writeln!(self.0, "# HELP {name} {help}\n# TYPE {name} {kind}");
        for (labels, value, time) in samples {
            let _ = match time {
                Some(time) => writeln!(self.0, "{name}{labels} {value} {}", time.as_millisecond()),
                None => writeln!(self.0, "{name}{labels} {value}"),
            };
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn of_two_pods_with_one_name_only_the_newer_has_series() {
        let pod = |namespace: &str, second: i64| {
            json!({
                "podRef": { "namespace": namespace, "name": "p" },
                "startTime": Timestamp::from_second(second).unwrap(),
                "memory": { "workingSetBytes": second },
            })
        };
        for (first, second) in [(1, 2), (2, 1)] {
            let summary = json!({ "pods": [pod("a", first), pod("a", second), pod("b", 3)] });
            let text = render(&serde_json::from_value(summary).unwrap(), false);
            let samples: Vec<_> =
                text.lines().filter_map(|line| line.strip_prefix("pod_memory_working_set_bytes")).collect();
            assert_eq!(samples, [r#"{namespace="a",pod="p"} 2"#, r#"{namespace="b",pod="p"} 3"#]);
        }
    }
}
