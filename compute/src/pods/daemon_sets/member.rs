//! One DaemonSet's pod on one instance.

use std::sync::Arc;

use aws_lc_rs::digest::{SHA256, digest};
use k8s_openapi::api::core::v1::{Pod, PodStatus};
use provider_core::Instance;
use provider_core::kubelet::FollowedInputs;
use provider_core::pod::{DesiredPod, PodReport, node_name};
use vm_agent_proto::v1;

use crate::DaemonSets;
use crate::class::{DaemonSetName, Template};
use crate::pods::daemon_set_health::Health;
use crate::pods::entry::PodEntry;
use crate::pods::{spec, status};

pub(super) struct Member {
    name: String,
    revision: String,
    pod: Arc<Pod>,
    pub inputs: FollowedInputs,
    pub report: PodReport,
    pub health: Health,
    pub has_ended: bool,
}

impl Member {
    pub async fn new(
        entry: &PodEntry,
        instance: &Instance,
        source: &DaemonSets,
        name: &DaemonSetName,
        template: &Template,
    ) -> Self {
        let pod = Arc::new(placed(template, name, instance, node_name(&entry.pod())));
        Self {
            inputs: source.inputs.follow(pod.clone()).await,
            health: Health::new(name.to_string(), &entry.context.daemon_sets),
            name: name.to_string(),
            revision: template.revision.clone(),
            report: PodReport::default(),
            has_ended: false,
            pod,
        }
    }

    pub fn observe(&mut self, all: &v1::DaemonSetStatuses) {
        let Some(own) = all.pods.iter().find(|it| it.daemon_set == self.name) else { return self.health.not_started() };
        self.has_ended = own.has_ended;
        if let Some(reported) = &own.status {
            self.report.containers = status::containers(&self.pod, reported);
            self.inputs.answer(&status::env_requests(&self.pod, reported));
            self.health.observe(&self.report.containers, reported, own.evictions);
        }
    }

    pub fn wanted(&mut self, instance: &Instance) -> Option<v1::DaemonSetPod> {
        let desired =
            DesiredPod::new(provider_core::PodUid::of(&self.pod).ok()?, self.pod.clone(), self.inputs.current());
        let spec = spec::build(&desired, self.pod.spec.as_ref()?, instance, &[]);
        Some(v1::DaemonSetPod { daemon_set: self.name.clone(), revision: self.revision.clone(), spec: Some(spec) })
    }
}

/// The template's pod, with a name and a UID that a restarted controller gives it again.
fn placed(template: &Template, name: &DaemonSetName, instance: &Instance, node: &str) -> Pod {
    let id = hex::encode(digest(&SHA256, format!("{}/{name}/{}", instance.id, template.revision).as_bytes()));
    let mut pod = template.pod.clone();
    pod.metadata.name = Some(format!("{:.57}-{}", name.name, &id[32..37]));
    pod.metadata.uid = Some([&id[..8], &id[8..12], &id[12..16], &id[16..20], &id[20..32]].join("-"));
    pod.spec.iter_mut().for_each(|spec| spec.node_name = Some(node.into()));
    pod.status = Some(PodStatus { pod_ip: Some(instance.ip.to_string()), ..PodStatus::default() });
    pod
}
