//! The `aws-auth` ConfigMap, by which EKS maps IAM roles to Kubernetes users.

use k8s_openapi::api::core::v1::ConfigMap;
use kube::api::PostParams;
use kube::api::entry::CommitError;
use kube::{Api, Client};
use serde_json::{Map, Value, json};

use crate::BoxError;

const ROLES: &str = "mapRoles";
const GROUPS: [&str; 2] = ["system:bootstrappers", "system:nodes"];
/// Each conflict means that another writer succeeded, so this many concurrent writers all succeed.
const TRIES: usize = 20;

/// What a node's name is taken from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum NodeNaming {
    /// The instance's private DNS name.
    Ec2PrivateDnsName,
    /// The name of the role session, which for an instance profile is the instance's id.
    SessionName,
}

/// Why a role could not be mapped. The ConfigMap is as it was.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum AwsAuthError {
    /// This is not the ARN of a role.
    #[error("{0:?} is not a role's ARN, which looks like arn:aws:iam::111122223333:role/nodes")]
    NotARole(String),
    /// The mappings that are there cannot be read, and so could not be kept.
    #[error("mapRoles in kube-system/aws-auth is not a YAML list of mappings")]
    Unreadable(#[source] BoxError),
    /// A request failed.
    #[error("cannot update kube-system/aws-auth")]
    Request(#[source] BoxError),
}

/// Lets nodes with this IAM role join the cluster. It creates `kube-system/aws-auth` if need be, and keeps every other
/// mapping and any further groups of this one. A path in the ARN is left out, as EKS matches roles without it.
///
/// # Errors
/// If the ARN is not a role's, the existing `mapRoles` cannot be parsed, or a request fails.
pub async fn map_node_role(client: Client, role_arn: &str, naming: NodeNaming) -> Result<(), AwsAuthError> {
    let role = without_path(role_arn).ok_or_else(|| AwsAuthError::NotARole(role_arn.to_owned()))?;
    let api = Api::<ConfigMap>::namespaced(client, "kube-system");
    let mut tries = 0;
    loop {
        let entry = api.entry("aws-auth").await.map_err(|error| AwsAuthError::Request(error.into()))?;
        let mut entry = entry.or_insert(ConfigMap::default);
        let old = entry.get().data.as_ref().and_then(|data| data.get(ROLES)).map_or("", String::as_str);
        let Some(new) = with_role(old, &role, naming).map_err(AwsAuthError::Unreadable)? else { return Ok(()) };
        entry.get_mut().data.get_or_insert_default().insert(ROLES.into(), new);
        tries += 1;
        match entry.commit(&PostParams::default()).await {
            Err(CommitError::Save(kube::Error::Api(status))) if status.code == 409 && tries < TRIES => {}
            result => return result.map_err(|error| AwsAuthError::Request(error.into())),
        }
    }
}

fn without_path(arn: &str) -> Option<String> {
    let ["arn", partition, "iam", "", account, resource] = arn.split(':').collect::<Vec<_>>()[..] else { return None };
    let name = resource.strip_prefix("role/")?.rsplit('/').next()?;
    let is_plain = |text: &str| {
        !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"+=,.@_-".contains(&byte))
    };
    [partition, account, name].into_iter().all(is_plain).then(|| format!("arn:{partition}:iam::{account}:role/{name}"))
}

fn parse(text: &str) -> Result<Vec<Map<String, Value>>, BoxError> {
    let is_blank = text.lines().map(str::trim).all(|line| line.is_empty() || line.starts_with('#'));
    // The authenticator takes a bare pair of quotes for an empty list.
    if is_blank || matches!(text.trim(), "\"\"" | "``") {
        return Ok(Vec::new());
    }
    Ok(serde_saphyr::from_str::<Option<_>>(text)?.unwrap_or_default())
}

/// The authenticator ignores the case of keys and of ARNs, and the last mapping of a role hides the others.
fn maps_role(mapping: &Map<String, Value>, role: &str) -> bool {
    mapping.iter().any(|(key, value)| {
        key.eq_ignore_ascii_case("rolearn") && value.as_str().is_some_and(|arn| arn.eq_ignore_ascii_case(role))
    })
}

/// The text of `mapRoles` with the role in it; `None` if it needs no change.
fn with_role(text: &str, role: &str, naming: NodeNaming) -> Result<Option<String>, BoxError> {
    let username = match naming {
        NodeNaming::Ec2PrivateDnsName => "system:node:{{EC2PrivateDNSName}}",
        NodeNaming::SessionName => "system:node:{{SessionName}}",
    };
    let is_ours = |mapping: &Map<String, Value>| maps_role(mapping, role);
    let before = parse(text)?;
    let mut mappings = before.clone();
    if !mappings.iter().any(is_ours) {
        mappings.push(Map::from_iter([("rolearn".into(), json!(role))]));
    }
    for mapping in mappings.iter_mut().filter(|mapping| is_ours(mapping)) {
        *mapping = std::mem::take(mapping).into_iter().map(|(key, value)| (key.to_ascii_lowercase(), value)).collect();
        let mut groups = mapping.get("groups").and_then(Value::as_array).cloned().unwrap_or_default();
        let missing: Vec<_> = GROUPS.map(Value::from).into_iter().filter(|group| !groups.contains(group)).collect();
        groups.extend(missing);
        mapping.extend([("username".into(), json!(username)), ("groups".into(), json!(groups))]);
    }
    if mappings == before {
        return Ok(None);
    }
    // Where adding lines is enough, people's comments and layout stay.
    let first_item = text.lines().find(|line| line.trim_start().starts_with("- ")).unwrap_or_default();
    let indent = &first_item[..first_item.len() - first_item.trim_start().len()];
    let added = serde_saphyr::to_string(&mappings[before.len()..].to_vec())?;
    let lines = text.lines().map(str::to_owned).chain(added.lines().map(|line| format!("{indent}{line}")));
    let longer: String = lines.map(|line| line + "\n").collect();
    let is_enough = parse(&longer).is_ok_and(|parsed| parsed == mappings);
    Ok(Some(if is_enough { longer } else { serde_saphyr::to_string(&mappings)? }))
}

#[cfg(test)]
mod tests {
    use super::*;

    const ROLE: &str = "arn:aws:iam::1:role/nodes";

    fn mapped(text: &str) -> Vec<Map<String, Value>> {
        parse(&with_role(text, ROLE, NodeNaming::SessionName).unwrap().unwrap()).unwrap()
    }

    #[test]
    fn a_mapping_in_another_case_is_amended_and_not_hidden() {
        let mappings = mapped("- roleARN: arn:aws:iam::1:role/Nodes\n  Groups: [extra]\n");
        let expected = json!([{
            "rolearn": "arn:aws:iam::1:role/Nodes",
            "username": "system:node:{{SessionName}}",
            "groups": ["extra", "system:bootstrappers", "system:nodes"],
        }]);
        assert_eq!(json!(mappings), expected);
    }

    #[test]
    fn a_bare_pair_of_quotes_is_an_empty_list() {
        for text in ["\"\"", "``\n"] {
            assert_eq!(mapped(text), mapped(""), "{text}");
        }
    }
}
