//! What a cluster needs before the controller runs, from the same rules that the chart reads.

mod opt_in;
mod policies;

use std::collections::BTreeMap;

use anyhow::Result;
use compute::class::InstanceClass;
use eni::vpc_cni::{CniNode, EniConfig};
use k8s_openapi::api::rbac::v1::PolicyRule;
use kube::CustomResourceExt;
use provider_core::OperatingSystem;
use provider_core::kubelet::api::CertificateSource;
use provider_core::policy::SecurityGroupPolicy;
use serde_json::{Value, json};

use crate::settings::Settings;

const RBAC_GROUP: &str = "rbac.authorization.k8s.io";

/// The rules that `settings` need, by namespace; none stands for the whole cluster.
pub fn rules(settings: &Settings) -> Result<BTreeMap<Option<String>, Vec<PolicyRule>>> {
    let (signer, approves) = match &settings.kubelet_api.certificate {
        CertificateSource::Request { signer_name, approve } if !settings.nodes.is_empty() => {
            (Some(signer_name), *approve)
        }
        _ => (None, false),
    };
    let approving =
        include_str!("../../../chart/rbac/serving-approve.yaml").replace("[SIGNER]", &json!([signer]).to_string());
    let files = [
        (true, include_str!("../../../chart/rbac/base.yaml")),
        (!settings.nodes.is_empty(), include_str!("../../../chart/rbac/virtual-nodes.yaml")),
        (
            settings.nodes.iter().any(|it| it.os == OperatingSystem::Darwin),
            include_str!("../../../chart/rbac/macs.yaml"),
        ),
        (signer.is_some(), include_str!("../../../chart/rbac/serving-request.yaml")),
        (approves, &approving),
        (settings.security_groups.policies.enabled, include_str!("../../../chart/rbac/policies.yaml")),
        (settings.security_groups.branches.enabled, include_str!("../../../chart/rbac/branches.yaml")),
        (settings.security_groups.webhooks.is_some(), include_str!("../../../chart/rbac/webhooks.yaml")),
    ];
    let mut rules = BTreeMap::<_, Vec<_>>::new();
    for (_, file) in files.into_iter().filter(|(needed, _)| *needed) {
        for (scope, more) in serde_saphyr::from_str::<BTreeMap<String, Vec<PolicyRule>>>(file)? {
            let namespace = match scope.as_str() {
                "cluster" => None,
                "own" => Some(settings.namespace.clone()),
                _ => Some(scope),
            };
            rules.entry(namespace).or_default().extend(more);
        }
    }
    Ok(rules)
}

pub fn render(settings: &Settings, account: &str, shared_crds: bool) -> Result<String> {
    let home = &settings.namespace;
    let mut objects = vec![
        serde_json::to_value(InstanceClass::crd())?,
        json!({ "apiVersion": "v1", "kind": "ServiceAccount", "metadata": { "name": account, "namespace": home } }),
    ];
    for (namespace, rules) in rules(settings)? {
        objects.extend(role_and_binding(home, account, namespace, &rules));
    }
    if shared_crds && settings.security_groups.policies.enabled {
        objects.push(json!(SecurityGroupPolicy::crd()));
    }
    if shared_crds && settings.security_groups.branches.enabled {
        objects.extend([json!(CniNode::crd()), json!(EniConfig::crd())]);
    }
    objects.extend(opt_in::objects(settings)?);
    objects.extend(policies::objects(settings, account)?);
    objects.iter().map(|object| Ok(format!("---\n{}", serde_saphyr::to_string(object)?))).collect()
}

fn role_and_binding(home: &str, account: &str, namespace: Option<String>, rules: &[PolicyRule]) -> [Value; 2] {
    let name = format!("{home}:{account}");
    let (kind, metadata) = match namespace {
        Some(namespace) => ("Role", json!({ "name": name, "namespace": namespace })),
        None => ("ClusterRole", json!({ "name": name })),
    };
    let version = format!("{RBAC_GROUP}/v1");
    let role = json!({ "apiVersion": version, "kind": kind, "metadata": metadata, "rules": rules });
    let binding = json!({
        "apiVersion": version,
        "kind": format!("{kind}Binding"),
        "metadata": metadata,
        "roleRef": { "apiGroup": RBAC_GROUP, "kind": kind, "name": name },
        "subjects": [{ "kind": "ServiceAccount", "name": account, "namespace": home }],
    });
    [role, binding]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn definitions_that_eks_owns_are_printed_only_on_request() {
        let settings = Settings::parse("cluster: a\nsecurityGroups: {branches: {enabled: true}}").unwrap();
        let definitions =
            |shared_crds| render(&settings, "a", shared_crds).unwrap().matches("CustomResourceDefinition").count();
        assert_eq!((definitions(false), definitions(true)), (1, 4));
    }

    #[test]
    fn certificate_rights_follow_the_source() {
        let granted = |certificate: &str| {
            let text = format!(
                "cluster: a\nnodes: [{{name: a, subnets: [subnet-1]}}]\nkubeletApi: {{certificate: {certificate}}}"
            );
            let rules = json!(rules(&Settings::parse(&text).unwrap()).unwrap()[&None]).to_string();
            ["\"certificatesigningrequests\"", "/approval", r#"["example.com/ours"]"#].map(|part| rules.contains(part))
        };
        assert_eq!(granted("{source: selfSigned}"), [false; 3]);
        assert_eq!(granted("{source: request, signerName: example.com/ours}"), [true, false, false]);
        assert_eq!(granted("{source: request, signerName: example.com/ours, approve: true}"), [true; 3]);
    }
}
