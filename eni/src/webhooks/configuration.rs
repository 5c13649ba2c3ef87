//! The objects that have the API server call the webhooks.

use k8s_openapi::ByteString;
use k8s_openapi::api::admissionregistration::v1::{
    MatchCondition, MutatingWebhook, MutatingWebhookConfiguration, RuleWithOperations, ServiceReference,
    ValidatingWebhook, ValidatingWebhookConfiguration, WebhookClientConfig,
};
use kube::api::ObjectMeta;
use serde_json::json;

use super::{CONFIRM_PATH, MIRROR_ANNOTATION, MUTATE_PATH, REVIEWED_ANNOTATION, VALIDATE_PATH};
use crate::POD_ENI_ANNOTATION;

/// Longer than a webhook waits for policies.
const TIMEOUT_SECONDS: i32 = 5;

/// Where the API server finds the webhooks.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Endpoint {
    /// Port 443 of a Service.
    Service {
        /// The Service's namespace.
        namespace: String,
        /// The Service's name.
        name: String,
    },
    /// An `https` URL, to which each webhook's path is added.
    Url(String),
}

/// The two configurations, both called `name`. The webhooks run in the namespace `home`.
///
/// `authority` is the PEM certificate that signed the webhooks' own, unless something else fills it in. `writers` are
/// the users who may write the interface annotation even when the webhooks are down; the controller must be one.
pub fn configurations(
    name: &str,
    home: &str,
    endpoint: &Endpoint,
    authority: Option<&[u8]>,
    writers: &[String],
) -> (MutatingWebhookConfiguration, ValidatingWebhookConfiguration) {
    let metadata = ObjectMeta { name: Some(name.to_owned()), ..Default::default() };
    let annotations = "metadata.?annotations";
    let not_mirror = format!("request.kind.kind != 'Pod' || !object.?{annotations}[?'{MIRROR_ANNOTATION}'].hasValue()");
    let not_mirror = condition("not-a-mirror-pod", not_mirror);
    let [new, old] = ["object", "oldObject"].map(|it| format!("{it}.?{annotations}[?'{POD_ENI_ANNOTATION}']"));
    let mutating = MutatingWebhook {
        name: "pod-eni-request.solopod.io".to_owned(),
        client_config: client_config(endpoint, authority, MUTATE_PATH),
        rules: Some(vec![rule("CREATE", &["pods"])]),
        match_conditions: Some(vec![not_mirror.clone()]),
        failure_policy: Some("Ignore".to_owned()),
        // A later webhook may add the labels that a policy selects.
        reinvocation_policy: Some("IfNeeded".to_owned()),
        admission_review_versions: strings(&["v1"]),
        side_effects: "None".to_owned(),
        timeout_seconds: Some(TIMEOUT_SECONDS),
        ..Default::default()
    };
    let validating = ValidatingWebhook {
        name: "pod-eni-annotation.solopod.io".to_owned(),
        client_config: client_config(endpoint, authority, VALIDATE_PATH),
        // A status update and a binding can both write a pod's annotations.
        rules: Some(vec![
            rule("CREATE", &["pods", "pods/binding", "bindings"]),
            rule("UPDATE", &["pods", "pods/status"]),
        ]),
        match_conditions: Some(vec![
            condition("touches-the-annotation", format!("oldObject == null ? {new}.hasValue() : {new} != {old}")),
            condition("not-a-known-writer", format!("!(request.userInfo.username in {})", json!(writers))),
            not_mirror,
        ]),
        failure_policy: Some("Fail".to_owned()),
        admission_review_versions: strings(&["v1"]),
        side_effects: "None".to_owned(),
        timeout_seconds: Some(TIMEOUT_SECONDS),
        ..Default::default()
    };
    let confirming = ValidatingWebhook {
        name: "pod-eni-review.solopod.io".to_owned(),
        client_config: client_config(endpoint, authority, CONFIRM_PATH),
        rules: Some(vec![rule("CREATE", &["pods"])]),
        match_conditions: Some(vec![
            condition("has-the-mark", format!("object.?{annotations}[?'{REVIEWED_ANNOTATION}'].hasValue()")),
            condition("not-the-controller", format!("request.namespace != {}", json!(home))),
        ]),
        ..validating.clone()
    };
    (
        MutatingWebhookConfiguration { metadata: metadata.clone(), webhooks: Some(vec![mutating]) },
        ValidatingWebhookConfiguration { metadata, webhooks: Some(vec![validating, confirming]) },
    )
}

fn client_config(endpoint: &Endpoint, authority: Option<&[u8]>, path: &str) -> WebhookClientConfig {
    let mut config =
        WebhookClientConfig { ca_bundle: authority.map(|pem| ByteString(pem.to_vec())), ..Default::default() };
    match endpoint.clone() {
        Endpoint::Service { namespace, name } => {
            config.service = Some(ServiceReference { namespace, name, path: Some(path.to_owned()), port: Some(443) });
        }
        Endpoint::Url(base) => config.url = Some(format!("{}{path}", base.trim_end_matches('/'))),
    }
    config
}

fn rule(operation: &str, resources: &[&str]) -> RuleWithOperations {
    RuleWithOperations {
        api_groups: Some(strings(&[""])),
        api_versions: Some(strings(&["v1"])),
        operations: Some(strings(&[operation])),
        resources: Some(strings(resources)),
        scope: Some("Namespaced".to_owned()),
    }
}

fn condition(name: &str, expression: String) -> MatchCondition {
    MatchCondition { name: name.to_owned(), expression }
}

fn strings(texts: &[&str]) -> Vec<String> {
    texts.iter().map(ToString::to_string).collect()
}
