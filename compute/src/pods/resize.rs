//! Which of a pod's requests and limits are in force on its instance. Pure.

use std::sync::Arc;

use k8s_openapi::api::core::v1::{Container, ContainerStatus, Pod, PodSpec};
use provider_core::Allocatable;
use provider_core::pod::{Resize, recorded_containers};
use vm_agent_proto::v1;

use super::spec::resources::{of_container, requirements};
use crate::class::Requests;
use crate::untrusted::clip;

pub(super) struct Allocation {
    /// The pod's latest version that the instance had room for.
    pod: Arc<Pod>,
    /// What the instance is known to have room for.
    room: Allocatable,
    /// Why the pod's present version is not that one.
    pending: Option<Resize>,
}

impl Allocation {
    /// For the version of the pod that the instance was obtained for.
    pub fn admitted(pod: Arc<Pod>) -> Self {
        Self { room: needs(&pod), pod, pending: None }
    }

    /// From the pod's status, as after a restart.
    pub fn recorded(pod: &Pod) -> Self {
        let mut allocated = pod.clone();
        let containers =
            allocated.spec.iter_mut().flat_map(|it| it.init_containers.iter_mut().flatten().chain(&mut it.containers));
        for Container { name, resources, .. } in containers {
            let recorded = recorded_containers(pod).find(|status| status.name == *name);
            *resources = recorded.and_then(|status| status.resources.clone()).or(resources.take());
        }
        Self::admitted(Arc::new(allocated))
    }

    pub fn pod(&self) -> &Arc<Pod> {
        &self.pod
    }

    pub fn spec(&self) -> Option<&PodSpec> {
        self.pod.spec.as_ref()
    }

    /// Takes this version of the pod unless it needs more than the instance is known to have. Tells whether it did.
    pub fn update(&mut self, pod: &Arc<Pod>) -> bool {
        let (needs, room) = (needs(pod), self.room);
        let lacking =
            [("cpu", "m", needs.cpu_millis, room.cpu_millis), ("memory", "Mi", needs.memory_mib, room.memory_mib)];
        self.pending = lacking.into_iter().find(|(.., needs, room)| needs > room).map(|(name, unit, needs, room)| {
            let amounts = format!("{name}, requested: {needs}{unit}, capacity: {room}{unit}");
            Resize::Infeasible(format!("The pod's instance doesn't have enough capacity: {amounts}"))
        });
        if self.pending.is_none() {
            self.pod = pod.clone();
        }
        self.pending.is_none()
    }

    /// An autoscaler evicts a pod whose resize is infeasible, so that is not said without knowing.
    pub fn defer(&mut self, why: &str) {
        self.pending = Some(Resize::Deferred(format!("Cannot tell whether the pod's instance has room: {why}")));
    }

    pub fn learn_room(&mut self, room: Allocatable) {
        self.room.cpu_millis = self.room.cpu_millis.max(room.cpu_millis);
        self.room.memory_mib = self.room.memory_mib.max(room.memory_mib);
    }

    /// Adds each container's resources to its status, and says how far the resize has come. An agent that cannot resize
    /// reports no resources, and the API server then refuses to resize its containers.
    pub fn describe(
        &self,
        pod: &Pod,
        reported: &[v1::ContainerStatus],
        statuses: &mut [ContainerStatus],
    ) -> Option<Resize> {
        let (spec, mut progress) = (self.spec()?, None);
        for status in statuses {
            let Some(reported) = reported.iter().find(|it| it.name == status.name && it.resources.is_some()) else {
                continue;
            };
            let wanted = requirements(spec, &status.name);
            status.allocated_resources = wanted.and_then(|wanted| wanted.requests.clone());
            status.resources = wanted.cloned();
            if wanted.is_some() && reported.resources != Some(of_container(spec, &status.name)) {
                status.resources =
                    recorded_containers(pod).find(|it| it.name == status.name).and_then(|it| it.resources.clone());
                match reported.resize_error.as_str() {
                    "" => progress = progress.or(Some(Resize::InProgress)),
                    why => progress = Some(Resize::Failing(format!("container {}: {}", status.name, clip(why)))),
                }
            }
        }
        self.pending.clone().or(progress)
    }
}

fn needs(pod: &Pod) -> Allocatable {
    let requests = pod.spec.as_ref().and_then(|spec| Requests::of(spec).ok()).unwrap_or_default();
    Allocatable { cpu_millis: requests.cpu_millis, memory_mib: requests.memory_mib, disk_gib: None }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::pods::fixtures::pod;

    fn asking(wanted: &str, recorded: &str) -> Arc<Pod> {
        let resources = |cpu| json!({ "requests": { "cpu": cpu } });
        let status = json!({ "name": "c", "image": "", "imageID": "", "ready": true, "restartCount": 0, "resources": resources(recorded) });
        Arc::new(pod(json!({
            "spec": { "containers": [{ "name": "c", "resources": resources(wanted) }] },
            "status": { "containerStatuses": [status] },
        })))
    }

    /// The request that is allocated, the one in force, and the progress.
    fn shown(allocation: &Allocation, pod: &Pod, cpu_request_millis: u64) -> (String, String, Option<Resize>) {
        let resources = Some(v1::Resources { cpu_request_millis, ..Default::default() });
        let reported = v1::ContainerStatus { name: "c".into(), resources, ..Default::default() };
        let mut statuses = [ContainerStatus { name: "c".into(), ..Default::default() }];
        let resize = allocation.describe(pod, &[reported], &mut statuses);
        let [ContainerStatus { allocated_resources, resources, .. }] = statuses;
        (allocated_resources.unwrap()["cpu"].0.clone(), resources.unwrap().requests.unwrap()["cpu"].0.clone(), resize)
    }

    #[test]
    fn a_resize_that_has_room_is_in_progress_until_the_agent_has_applied_it() {
        let (mut allocation, grown) = (Allocation::admitted(asking("1", "1")), asking("2", "1"));
        assert!(!allocation.update(&grown));
        allocation.learn_room(Allocatable { cpu_millis: 2000, ..Allocatable::default() });
        assert!(allocation.update(&grown));
        assert_eq!(shown(&allocation, &grown, 1000), ("2".into(), "1".into(), Some(Resize::InProgress)));
        assert_eq!(shown(&allocation, &grown, 2000), ("2".into(), "2".into(), None));
    }

    #[test]
    fn a_resize_without_room_changes_nothing_even_after_a_restart() {
        let grown = asking("64", "1");
        let mut allocation = Allocation::recorded(&grown);
        assert!(!allocation.update(&grown));
        let message = "The pod's instance doesn't have enough capacity: cpu, requested: 64000m, capacity: 1000m";
        assert_eq!(
            shown(&allocation, &grown, 1000),
            ("1".into(), "1".into(), Some(Resize::Infeasible(message.into())))
        );
    }
}
