//! The rule by which the API server itself refuses pods that the webhook has not seen.

use serde_json::{Value, json};

use super::{MIRROR_ANNOTATION, REVIEWED_ANNOTATION};
use crate::POD_ENI_RESOURCE;

/// A ValidatingAdmissionPolicy and its binding, both called `name`. They apply in each namespace that has a
/// SecurityGroupPolicy, apart from `home`, where the webhooks themselves run.
pub fn admission_policy(name: &str, home: &str) -> [Value; 2] {
    // The same cases as in `decide`.
    let admitted = [
        format!("object.spec.containers[0].?resources.?requests[?'{POD_ENI_RESOURCE}'].hasValue()"),
        format!("['{REVIEWED_ANNOTATION}', '{MIRROR_ANNOTATION}'].exists(key, object.metadata.?annotations[?key].hasValue())"),
        "object.spec.?hostNetwork.orValue(false)".to_owned(),
        "object.spec.?os.?name.orValue('') == 'windows'".to_owned(),
        "['kubernetes.io/os', 'beta.kubernetes.io/os'].exists(key, object.spec.?nodeSelector[?key].orValue('') == 'windows')".to_owned(),
        "object.spec.?nodeSelector[?'type'].orValue('') == 'virtual-kubelet'".to_owned(),
        "object.spec.?schedulerName.orValue('') == 'fargate-scheduler' && object.spec.?nodeName.orValue('') == ''".to_owned(),
    ];
    let message =
        "this namespace has a SecurityGroupPolicy, and Solopod's webhook did not answer; try again when it is up";
    let object = |kind, spec| json!({ "apiVersion": "admissionregistration.k8s.io/v1", "kind": kind, "metadata": { "name": name }, "spec": spec });
    let policy = json!({
        // A cluster without the definition has no policies.
        "failurePolicy": "Ignore",
        "paramKind": { "apiVersion": "vpcresources.k8s.aws/v1beta1", "kind": "SecurityGroupPolicy" },
        "matchConstraints": {
            "resourceRules": [{ "apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["pods"] }],
        },
        "matchConditions": [{ "name": "not-the-controller", "expression": format!("request.namespace != {}", json!(home)) }],
        "validations": [{ "expression": admitted.join(" || "), "message": message, "reason": "Forbidden" }],
    });
    let binding = json!({
        "policyName": name,
        "paramRef": { "selector": {}, "parameterNotFoundAction": "Allow" },
        "validationActions": ["Deny"],
    });
    [object("ValidatingAdmissionPolicy", policy), object("ValidatingAdmissionPolicyBinding", binding)]
}
