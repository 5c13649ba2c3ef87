//! A pod's requests and limits as a whole.

use k8s_openapi::api::core::v1::{Container, PodSpec, ResourceRequirements};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;

use crate::{ParsedQuantity, QuantityError};

/// Finds a resource's request or its limit.
pub type Pick = for<'a> fn(Option<&'a ResourceRequirements>, &str) -> Option<&'a Quantity>;

/// Counts one resource as the scheduler does.
pub fn effective(spec: &PodSpec, resource: &str, pick: Pick) -> Result<ParsedQuantity, QuantityError> {
    let amount = |quantity: Option<&Quantity>| quantity.map_or(Ok(ParsedQuantity::default()), ParsedQuantity::try_from);
    let of = |container: &Container| amount(pick(container.resources.as_ref(), resource));
    let (mut steady, mut peak) = (ParsedQuantity::default(), ParsedQuantity::default());
    for container in spec.init_containers.iter().flatten() {
        let with_sidecars = steady + of(container)?;
        peak = peak.max(with_sidecars);
        if container.restart_policy.as_deref() == Some("Always") {
            steady = with_sidecars;
        }
    }
    for container in &spec.containers {
        steady = steady + of(container)?;
    }
    let whole_pod = pick(spec.resources.as_ref(), resource).map_or(Ok(peak.max(steady)), ParsedQuantity::try_from)?;
    Ok(whole_pod + amount(spec.overhead.as_ref().and_then(|overhead| overhead.get(resource)))?)
}

/// The request, or else the limit.
pub fn requested<'a>(resources: Option<&'a ResourceRequirements>, resource: &str) -> Option<&'a Quantity> {
    resources?.requests.as_ref().and_then(|amounts| amounts.get(resource)).or_else(|| limit(resources, resource))
}

/// The limit alone.
pub fn limit<'a>(resources: Option<&'a ResourceRequirements>, resource: &str) -> Option<&'a Quantity> {
    resources?.limits.as_ref()?.get(resource)
}
