//! `node-agent iam-policy`: the least IAM policy for some settings and classes.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use clap::Args;
use compute::admin::Permissions;
use compute::class::InstanceClassSpec;
use compute::fleet::KubeCluster;
use provider_core::cloud::iam::{Arns, Statement};
use serde::Serialize;
use serde_json::Value;

use super::output::print_json;
use super::target::TargetArgs;
use crate::settings::{Settings, parse};

/// IAM's limit on a managed policy, without white space.
const MAX_CHARACTERS: usize = 6144;

#[derive(Args)]
#[command(after_help = "\
Examples:
  node-agent iam-policy --config config.yaml --classes classes.yaml > policy.json    Before installing
  node-agent iam-policy --role web-pods > policy.json                                For the installed release")]
pub struct IamPolicyArgs {
    #[command(flatten)]
    target: TargetArgs,
    /// Manifests that hold the InstanceClasses; may be repeated. Without it they are read from the cluster.
    #[arg(long, value_name = "FILE")]
    classes: Vec<PathBuf>,
    /// A role that instances may have, by name or ARN; may be repeated. The default is the roles that are named like
    /// the classes' instance profiles.
    #[arg(long = "role", value_name = "ROLE")]
    roles: Vec<String>,
    /// A customer managed KMS key that no class names but that is needed, by id or ARN: the account's default key for
    /// EBS, or the key of an encrypted image or of the log bucket. May be repeated.
    #[arg(long = "kms-key", value_name = "KEY")]
    kms_keys: Vec<String>,
}

#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
struct Policy {
    version: &'static str,
    statement: Vec<Statement>,
}

pub async fn run(args: IamPolicyArgs) -> Result<()> {
    let settings = args.target.settings().await?;
    let classes = if settings.nodes.is_empty() { Vec::new() } else { args.classes().await? };
    let (statement, mut notes) = statements(&settings, &classes, &args.roles, &args.kms_keys)?;
    let policy = Policy { version: "2012-10-17", statement };
    if serde_json::to_string(&policy)?.len() > MAX_CHARACTERS {
        notes.push(format!("this is over the {MAX_CHARACTERS} characters of a managed policy; split its statements"));
    }
    notes.iter().for_each(|note| eprintln!("note: {note}"));
    print_json(&policy)
}

impl IamPolicyArgs {
    async fn classes(&self) -> Result<Vec<InstanceClassSpec>> {
        let mut all = Vec::new();
        for path in &self.classes {
            all.extend(read_classes(path).with_context(|| path.display().to_string())?);
        }
        if self.classes.is_empty() {
            let listed = async { anyhow::Ok(KubeCluster::new(self.target.client().await?).list_classes().await?) };
            for (name, class) in listed.await.context("cannot list InstanceClasses; name a file with --classes")? {
                all.push(class.map_err(|why| anyhow!("InstanceClass {name}: {why}"))?.spec);
            }
        }
        ensure!(!all.is_empty(), "found no InstanceClass; name a file of them with --classes");
        Ok(all)
    }
}

/// Other kinds of object are passed over, so the output of `helm template` will do, as will that of `kubectl get`.
fn read_classes(path: &Path) -> Result<Vec<InstanceClassSpec>> {
    let documents = parse::documents(&parse::read(path)?)?;
    let objects =
        documents.iter().flat_map(|it| it["items"].as_array().map_or(std::slice::from_ref(it), Vec::as_slice));
    let spec = |class: &Value| {
        serde_path_to_error::deserialize(&class["spec"])
            .with_context(|| format!("the spec of InstanceClass {}", class["metadata"]["name"]))
    };
    objects.filter(|object| object["kind"] == "InstanceClass").map(spec).collect()
}

/// The statements, and what their reader should know.
pub fn statements(
    settings: &Settings,
    classes: &[InstanceClassSpec],
    roles: &[String],
    kms_keys: &[String],
) -> Result<(Vec<Statement>, Vec<String>)> {
    let (arns, fleet, groups) = (Arns::new(settings.region.as_deref()), settings.fleet(), &settings.security_groups);
    let (mut all, mut notes) = (Vec::new(), Vec::new());
    if settings.region.is_none() {
        notes.push("the policy holds in every region; set `region` to limit it to one".to_owned());
    }
    if !settings.nodes.is_empty() {
        let policy_groups = match &groups.policies.allowed_groups {
            _ if !groups.policies.enabled => Vec::new(),
            Some(rules) => rules.iter().flat_map(|rule| rule.groups.clone()).collect(),
            None => vec!["*".to_owned()],
        };
        let permissions =
            Permissions::new(&fleet, classes, &arns).policy_groups(policy_groups).volume_keys(kms_keys.to_vec());
        let mut roles: Vec<&str> = roles.iter().map(String::as_str).collect();
        if roles.is_empty() {
            roles.extend(permissions.profiles());
            notes.extend(roles.iter().map(|&role| match role {
                "*" => {
                    "a class allows every instance profile, so EVERY role may be passed; limit that with --role".into()
                }
                _ => format!("the profile {role} is taken to hold a role of the same name; if not, use --role"),
            }));
        }
        all.extend(permissions.statements(&roles));
        if settings.ecr_login {
            all.extend(Permissions::ecr_images(&settings.agent, &arns));
        }
        all.extend(Permissions::log_archive(&settings.log_archive, &arns, kms_keys)?);
    }
    all.extend(groups.policies.enabled.then(eni::permissions::group_lookup));
    if groups.branches.enabled || !settings.node_identity.is_empty() {
        all.extend(eni::permissions::interfaces(&settings.cluster, &arns));
    }
    if groups.branches.enabled {
        all.extend(eni::permissions::branches(&settings.cluster, &arns));
    }
    ensure!(!all.is_empty(), "these settings switch on nothing that calls AWS");
    Ok((all, notes))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn policy(more: &str, roles: &[String]) -> (String, Vec<String>) {
        policy_with_keys(more, roles, &[])
    }

    fn policy_with_keys(more: &str, roles: &[String], keys: &[String]) -> (String, Vec<String>) {
        let text = format!("cluster: prod\nregion: eu-west-1\nnodes: [{{name: a, subnets: [subnet-1]}}]\n{more}");
        let class = json!({"images": {"amd64": "ami-1"}, "instanceTypes": ["*"], "instanceProfile": "web"});
        let classes = [serde_json::from_value(class).unwrap()];
        let (all, notes) = statements(&Settings::parse(&text).unwrap(), &classes, roles, keys).unwrap();
        (json!(all).to_string(), notes)
    }

    #[test]
    fn each_setting_brings_its_own_permissions() {
        let least = policy("ecrLogin: false", &[]).0;
        for (setting, text) in [
            ("ecrLogin: true", "ecr:BatchGetImage"),
            ("logArchive: {s3: 's3://logs/pods/'}", "\"arn:aws:s3:::logs/pods/*\""),
            ("nodeIdentity: {a: {subnet: subnet-1}}", "ec2:CreateNetworkInterface"),
            ("securityGroups: {branches: {enabled: true}}", "ec2:AssociateTrunkInterface"),
        ] {
            assert!(policy(setting, &[]).0.contains(text) && !least.contains(text), "{setting}");
        }
    }

    #[test]
    fn named_roles_replace_the_guess() {
        let (guessed, notes) = policy("", &[]);
        assert!(guessed.contains(r#"["arn:aws:iam::*:role/web"]"#) && notes[0].contains("--role"));
        let (named, notes) = policy("", &["arn:aws:iam::1:role/other".to_owned()]);
        assert!(named.contains(r#"["arn:aws:iam::1:role/other"]"#) && notes.is_empty());
    }

    #[test]
    fn a_key_that_no_class_names_can_be_allowed() {
        assert!(!policy("", &[]).0.contains("kms:"));
        let (with_key, _) = policy_with_keys("", &[], &["1234".to_owned()]);
        assert!(with_key.contains("kms:CreateGrant") && with_key.contains(r#"["arn:*:kms:*:*:key/1234"]"#));
    }
}
