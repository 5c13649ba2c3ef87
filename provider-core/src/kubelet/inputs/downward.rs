//! What a pod can learn about itself.

use std::collections::BTreeMap;
use std::fmt::Write;

use k8s_openapi::api::core::v1::{Container, ResourceFieldSelector, ResourceRequirements};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use kube::ResourceExt;

use super::scope::Scope;
use super::sources::ResolveError;
use crate::ParsedQuantity;
use crate::kubelet::status::RESIZE_PENDING;
use crate::pod::{ALLOCATABLE_ANNOTATION, recorded_containers};

/// The value of a `fieldRef`.
pub(super) fn field(scope: &Scope, path: &str) -> Result<String, ResolveError> {
    let (pod, spec) = (scope.pod, scope.spec);
    let subscript = |map: &str| path.strip_prefix(map)?.strip_prefix("['")?.strip_suffix("']");
    let value = match path {
        "metadata.name" => pod.metadata.name.clone(),
        "metadata.namespace" => pod.namespace(),
        "metadata.uid" => pod.uid(),
        "metadata.labels" => Some(lines(pod.labels())),
        "metadata.annotations" => Some(lines(pod.annotations())),
        // The API server still accepts the field's old name.
        "spec.nodeName" | "spec.host" => spec.node_name.clone(),
        "spec.serviceAccountName" => spec.service_account_name.clone(),
        "status.podIP" | "status.podIPs" | "status.hostIP" | "status.hostIPs" => {
            Some(scope.ip().ok_or(ResolveError::Loading)?.to_owned())
        }
        _ => match (subscript("metadata.labels"), subscript("metadata.annotations")) {
            (Some(key), _) => pod.labels().get(key).cloned(),
            (_, Some(key)) => pod.annotations().get(key).cloned(),
            _ => return Err(ResolveError::Failed(format!("unsupported fieldPath: {path}"))),
        },
    };
    let value = value.unwrap_or_default();
    scope.budget.spend(value.len())?;
    Ok(value)
}

/// The value of a `resourceFieldRef`. An unset limit reads as the pod's, or else as all that its machine has.
pub(super) fn resource(
    scope: &Scope,
    selector: &ResourceFieldSelector,
    own: Option<&Container>,
) -> Result<String, ResolveError> {
    let container = match selector.container_name.as_deref().filter(|name| !name.is_empty()) {
        Some(name) => {
            let mut all = scope.spec.containers.iter().chain(scope.spec.init_containers.iter().flatten());
            all.find(|container| container.name == name)
        }
        None => own,
    };
    let container = container.ok_or_else(|| {
        ResolveError::Failed(format!("container {} not found", selector.container_name.as_deref().unwrap_or_default()))
    })?;
    let own = applied_resources(scope, container);
    let limit =
        |resources: &Option<ResourceRequirements>, name| resources.as_ref()?.limits.as_ref()?.get(name).cloned();
    let candidates = match selector.resource.split_once('.') {
        Some(("requests", name)) => {
            vec![own.as_ref().and_then(|resources| resources.requests.as_ref()?.get(name).cloned())]
        }
        Some(("limits", name)) => {
            vec![limit(own, name), limit(&scope.spec.resources, name), allocatable(scope, name)]
        }
        _ => return Err(ResolveError::Failed(format!("unsupported container resource : {}", selector.resource))),
    };
    let positive =
        |quantity| ParsedQuantity::try_from(quantity).ok().filter(|amount| *amount > ParsedQuantity::default());
    let amount = candidates.iter().flatten().find_map(positive).unwrap_or_default();
    let divisor = selector.divisor.as_ref().and_then(positive).unwrap_or(ParsedQuantity::from_units(1));
    let measure = if selector.resource.ends_with(".cpu") { ParsedQuantity::millis } else { ParsedQuantity::units };
    Ok(measure(amount).div_ceil(measure(divisor)).to_string())
}

/// From a provider that does not record it, that of an idle Node.
fn allocatable(scope: &Scope, resource: &str) -> Option<Quantity> {
    let recorded = scope.pod.annotations().get(ALLOCATABLE_ANNOTATION);
    let mut amounts = recorded.into_iter().flat_map(|text| text.split(',')).filter_map(|item| item.split_once('='));
    let own = amounts.find(|(name, _)| *name == resource).map(|(_, amount)| Quantity(amount.into()));
    own.or_else(|| scope.environment.allocatable.get(resource).cloned())
}

/// A resize that was turned down changes the spec, and not what the container has.
fn applied_resources<'a>(scope: &Scope<'a>, container: &'a Container) -> &'a Option<ResourceRequirements> {
    let mut conditions = scope.pod.status.iter().flat_map(|status| status.conditions.iter().flatten());
    let is_pending = conditions.any(|condition| condition.type_ == RESIZE_PENDING);
    let recorded = recorded_containers(scope.pod).find(|status| status.name == container.name);
    recorded.filter(|status| is_pending && status.resources.is_some()).map_or(&container.resources, |it| &it.resources)
}

fn lines(map: &BTreeMap<String, String>) -> String {
    map.iter().map(|(key, value)| format!("{key}={}", quoted(value))).collect::<Vec<_>>().join("\n")
}

/// Quotes as Go does, which is what readers of these files expect.
fn quoted(text: &str) -> String {
    const ESCAPES: [(char, char); 4] = [('\x07', 'a'), ('\x08', 'b'), ('\x0b', 'v'), ('\x0c', 'f')];
    let mut quoted = String::from('"');
    for c in text.chars() {
        let _ = match ESCAPES.iter().find(|(plain, _)| *plain == c) {
            Some((_, letter)) => write!(quoted, "\\{letter}"),
            None if matches!(c, '"' | '\\' | '\n' | '\r' | '\t') => write!(quoted, "{}", c.escape_default()),
            None if c.is_ascii_control() => write!(quoted, "\\x{:02x}", u32::from(c)),
            None if c.is_control() || (c.is_whitespace() && c != ' ') => write!(quoted, "\\u{:04x}", u32::from(c)),
            None => quoted.write_char(c),
        };
    }
    quoted + "\""
}
