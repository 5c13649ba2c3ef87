//! Keeps an agent supplied with the images in ECR that it may still have to pull.

use std::collections::BTreeMap;
use std::time::Duration;

use k8s_openapi::api::core::v1::ContainerStatus;
use provider_core::pod::PodReport;
use vm_agent_proto::v1::volume::Source;
use vm_agent_proto::v1::{self, PullPolicy};

use crate::agent::EcrImages;

/// Well within the life of a layer's URL. A restart under the pull policy Always sees a tag this much late at most.
pub(super) const REFRESH: Duration = Duration::from_mins(5);
/// After a failed pull, which newer URLs or a newly pushed image may fix.
pub(super) const RETRY: Duration = Duration::from_secs(20);

pub(super) fn has_failed_pull(report: &PodReport) -> bool {
    let reasons = report.containers.iter().filter_map(|it| it.state.as_ref()?.waiting.as_ref()?.reason.as_deref());
    reasons.into_iter().any(|reason| matches!(reason, "ErrImagePull" | "ImagePullBackOff"))
}

/// Whether one of the spec's images is in ECR, or mirrored there.
pub(super) fn is_needed(ecr: &EcrImages, spec: &mut v1::PodSpec) -> bool {
    images(spec).any(|(_, image)| ecr.holds(&image.reference))
}

/// Each image, with its container unless it is a volume's.
fn images(spec: &mut v1::PodSpec) -> impl Iterator<Item = (Option<&str>, &mut v1::Image)> {
    let of_containers = spec.containers.iter_mut().filter_map(|it| Some((Some(it.name.as_str()), it.image.as_mut()?)));
    of_containers.chain(spec.volumes.iter_mut().filter_map(|volume| match &mut volume.source {
        Some(Source::Image(image)) => Some((None, image)),
        _ => None,
    }))
}

/// Adds each image in ECR that the agent may pull, and returns whether there is one.
pub(super) async fn resolve(ecr: &EcrImages, spec: &mut v1::PodSpec, report: &PodReport) -> bool {
    let mut resolved = BTreeMap::new();
    let wanted: Vec<_> = images(spec).filter(|(container, image)| may_be_pulled(*container, image, report)).collect();
    for (_, image) in wanted {
        if !resolved.contains_key(&image.reference) {
            resolved.insert(image.reference.clone(), ecr.resolve(&image.reference).await);
        }
        image.resolved = resolved.get(&image.reference).cloned().flatten();
    }
    resolved.values().any(Option::is_some)
}

fn may_be_pulled(container: Option<&str>, image: &v1::Image, report: &PodReport) -> bool {
    let has_run = |status: &ContainerStatus| status.state.as_ref().is_some_and(|state| state.waiting.is_none());
    let has_run = match container {
        Some(name) => report.containers.iter().any(|it| it.name == name && it.image == image.reference && has_run(it)),
        None => !report.containers.is_empty() && report.containers.iter().all(has_run),
    };
    match image.pull_policy() {
        PullPolicy::Always => true,
        PullPolicy::IfNotPresent => !has_run,
        PullPolicy::Never => false,
    }
}
