//! Keeps an agent supplied with the images in ECR that it may still have to pull.

use std::collections::BTreeMap;
use std::time::Duration;

use provider_core::pod::PodReport;
use vm_agent_proto::v1::{self, PullPolicy};

use crate::agent::EcrImages;

/// Well within the life of a layer's URL. A restart under the pull policy Always sees a tag this much late at most.
const REFRESH: Duration = Duration::from_mins(5);
/// After a failed pull, which newer URLs or a newly pushed image may fix.
pub(super) const RETRY: Duration = Duration::from_secs(20);

pub(super) fn has_failed_pull(report: &PodReport) -> bool {
    let reasons = report.containers.iter().filter_map(|it| it.state.as_ref()?.waiting.as_ref()?.reason.as_deref());
    reasons.into_iter().any(|reason| matches!(reason, "ErrImagePull" | "ImagePullBackOff"))
}

/// When to look at a spec's images again; never if none is in ECR.
pub(super) fn next_refresh(spec: &v1::PodSpec) -> Option<Duration> {
    let mut images = spec.containers.iter().filter_map(|container| container.image.as_ref());
    images.any(|image| EcrImages::holds(&image.reference)).then_some(REFRESH)
}

/// Adds each image in ECR that the agent may pull, and returns whether there is one.
pub(super) async fn resolve(ecr: &EcrImages, spec: &mut v1::PodSpec, report: &PodReport) -> bool {
    let mut resolved = BTreeMap::new();
    for v1::Container { name, image, .. } in &mut spec.containers {
        let Some(image) = image.as_mut().filter(|image| may_be_pulled(name, image, report)) else { continue };
        if !resolved.contains_key(&image.reference) {
            resolved.insert(image.reference.clone(), ecr.resolve(&image.reference).await);
        }
        image.resolved = resolved.get(&image.reference).cloned().flatten();
    }
    resolved.values().any(Option::is_some)
}

fn may_be_pulled(container: &str, image: &v1::Image, report: &PodReport) -> bool {
    let status = report.containers.iter().find(|status| status.name == container && status.image == image.reference);
    let has_run = status.and_then(|status| status.state.as_ref()).is_some_and(|state| state.waiting.is_none());
    match image.pull_policy() {
        PullPolicy::Always => true,
        PullPolicy::IfNotPresent => !has_run,
        PullPolicy::Never => false,
    }
}
