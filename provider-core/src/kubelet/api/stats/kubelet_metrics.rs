//! A reading as the text of a kubelet's `/metrics`.

use std::collections::BTreeMap;

use super::collector::Reading;
use super::exposition::Text;
use crate::stats::FsStats;

type Field = fn(&FsStats) -> Option<u64>;

pub(in crate::kubelet::api) fn render(Reading { summary, pods, .. }: &Reading) -> String {
    let mut text = Text::default();
    let node = format!(r#"{{node="{}"}}"#, summary.node.node_name);
    text.family("kubelet_node_name", "gauge", "Always 1", [(&*node, 1, None)]);
    text.family("kubelet_running_pods", "gauge", "Pods with a running container", [("", summary.pods.len(), None)]);
    let running = [(r#"{container_state="running"}"#, pods.iter().map(|(_, usage)| usage.len()).sum::<usize>(), None)];
    text.family("kubelet_running_containers", "gauge", "Containers", running);
    // Several pods may share a claim.
    let mut claims = BTreeMap::new();
    for volume in summary.pods.iter().flat_map(|pod| &pod.volumes) {
        let labels = |it: &crate::stats::PvcReference| {
            format!(r#"{{namespace="{}",persistentvolumeclaim="{}"}}"#, it.namespace, it.name)
        };
        claims.extend(volume.pvc_ref.as_ref().map(|claim| (labels(claim), &volume.fs)));
    }
    let fields: [(&str, Field); 6] = [
        ("capacity_bytes", |fs| fs.capacity_bytes),
        ("used_bytes", |fs| fs.used_bytes),
        ("available_bytes", |fs| fs.available_bytes),
        ("inodes", |fs| fs.inodes),
        ("inodes_used", |fs| fs.inodes_used),
        ("inodes_free", |fs| fs.inodes_free),
    ];
    for (name, field) in fields {
        let samples = claims.iter().filter_map(|(labels, fs)| Some((&**labels, field(fs)?, None)));
        text.family(&format!("kubelet_volume_stats_{name}"), "gauge", "Of a claim's file system", samples);
    }
    text.0
}
