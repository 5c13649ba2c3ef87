//! IAM permissions: writing them down, and checking one with a dry run.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use super::{CloudError, ErrorClass};
use crate::CheckResult;

/// Declares a module `action` with a constant for each action, and `ACTIONS`, which lists them all for a policy.
#[doc(hidden)]
#[macro_export]
macro_rules! actions {
    ($(#[$doc:meta])* $($constant:ident = $name:literal,)*) => {
        pub(crate) mod action {
            $(pub const $constant: &str = $name;)*
        }

        $(#[$doc])*
        pub const ACTIONS: &[&str] = &[$($name),*];
    };
}

/// Makes the ARNs of a region, in any account: a subnet or an image may be shared by another.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Arns {
    partition: &'static str,
    region: String,
}

impl Arns {
    /// For one region, or for all of AWS's commercial ones.
    pub fn new(region: Option<&str>) -> Self {
        let region = region.unwrap_or("*");
        let partitions = [("cn-", "aws-cn"), ("us-gov-", "aws-us-gov"), ("eusc-", "aws-eusc")];
        let partition = partitions.into_iter().find(|(prefix, _)| region.starts_with(prefix));
        Self { partition: partition.map_or("aws", |(_, name)| name), region: region.to_owned() }
    }

    /// The domain below which the region's services are.
    pub fn dns_suffix(&self) -> &'static str {
        match self.partition {
            "aws-cn" => "amazonaws.com.cn",
            "aws-eusc" => "amazonaws.eu",
            _ => "amazonaws.com",
        }
    }

    /// An EC2 resource, such as `subnet` and its id or `*`.
    pub fn ec2(&self, kind: &str, id: &str) -> String {
        let account = if matches!(kind, "image" | "snapshot") { "" } else { "*" };
        format!("arn:{}:ec2:{}:{account}:{kind}/{id}", self.partition, self.region)
    }

    /// Every EC2 resource of these kinds.
    pub fn every(&self, kinds: &[&str]) -> Vec<String> {
        kinds.iter().map(|kind| self.ec2(kind, "*")).collect()
    }

    /// A role, by its name with its path, or by its ARN.
    pub fn role(&self, role: &str) -> String {
        if role.starts_with("arn:") { role.to_owned() } else { format!("arn:{}:iam::*:role/{role}", self.partition) }
    }

    /// Repositories in ECR, which may be in another region of the partition.
    pub fn ecr(&self, region: &str, account: &str, name: &str) -> String {
        format!("arn:{}:ecr:{region}:{account}:repository/{name}", self.partition)
    }

    /// An SSM parameter. AWS's own belong to no account.
    pub fn parameter(&self, name: &str) -> String {
        let account = if name.starts_with("/aws/service/") { "" } else { "*" };
        let name = name.split(':').next().unwrap_or_default().trim_start_matches('/');
        format!("arn:{}:ssm:{}:{account}:parameter/{name}", self.partition, self.region)
    }

    /// A bucket, or objects in one.
    pub fn s3(&self, path: &str) -> String {
        format!("arn:{}:s3:::{path}", self.partition)
    }
}

/// A statement that allows something. It is serialized as IAM reads it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "PascalCase")]
pub struct Statement {
    sid: &'static str,
    effect: &'static str,
    action: BTreeSet<String>,
    resource: BTreeSet<String>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    condition: BTreeMap<&'static str, BTreeMap<String, Vec<String>>>,
}

impl Statement {
    /// Allows `actions` of `service`. No other statement of the policy may have this `name`.
    pub fn allow(
        name: &'static str,
        service: &str,
        actions: &[&str],
        resources: impl IntoIterator<Item = impl Into<String>>,
    ) -> Self {
        let all: BTreeSet<String> = resources.into_iter().map(Into::into).collect();
        let is_covered = |arn: &String| {
            all.iter().any(|other| other != arn && other.strip_suffix('*').is_some_and(|start| arn.starts_with(start)))
        };
        Self {
            sid: name,
            effect: "Allow",
            action: actions.iter().map(|action| format!("{service}:{action}")).collect(),
            resource: all.iter().filter(|arn| !is_covered(arn)).cloned().collect(),
            condition: BTreeMap::new(),
        }
    }

    /// Adds a condition, which holds for any of `values`.
    pub fn when(mut self, operator: &'static str, key: impl Into<String>, values: &[&str]) -> Self {
        let values = values.iter().map(ToString::to_string).collect();
        self.condition.entry(operator).or_default().insert(key.into(), values);
        self
    }

    /// Only if the call gives the new resource this tag.
    pub fn when_tagging(self, key: &str, value: &str) -> Self {
        self.when("StringEquals", format!("aws:RequestTag/{key}"), &[value])
    }

    /// Only on resources that have this tag.
    pub fn when_tagged(self, key: &str, value: &str) -> Self {
        self.when("StringEquals", format!("aws:ResourceTag/{key}"), &[value])
    }
}

/// Judges a dry run of an EC2 action, or a call that only reads. `if_wrong` says how to fix a refusal that is not about
/// permissions or reaching EC2.
pub fn check_dry_run<T>(subject: impl ToString, outcome: &Result<T, CloudError>, if_wrong: &str) -> CheckResult {
    let error = match outcome {
        Err(error) if error.code != "DryRunOperation" => error,
        _ => return CheckResult::passed(subject, "allowed"),
    };
    let remedy = match error.class {
        ErrorClass::Denied if error.code == "UnauthorizedOperation" => {
            format!("allow ec2:{}; `node-agent iam-policy` prints the whole policy", error.action)
        }
        ErrorClass::Denied => "renew the AWS credentials, and check that the region is enabled for the account".into(),
        ErrorClass::Throttled => "try again in a minute".into(),
        ErrorClass::Unavailable => "check the route to EC2's endpoint, or any proxy, and try again".into(),
        _ => if_wrong.into(),
    };
    // What follows is a page long, and only STS can read it.
    let text = error.to_string();
    CheckResult::failed(subject, text.split(" Encoded authorization failure").next().unwrap_or(&text), remedy)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::CheckStatus;

    #[test]
    fn a_wildcard_stands_for_what_it_covers() {
        let arns = Arns::new(Some("cn-north-1"));
        let resources = [arns.ec2("subnet", "subnet-1"), arns.ec2("subnet", "*"), arns.ec2("image", "ami-1")];
        let expected = json!({
            "Sid": "Name", "Effect": "Allow", "Action": ["ec2:Act"],
            "Resource": ["arn:aws-cn:ec2:cn-north-1:*:subnet/*", "arn:aws-cn:ec2:cn-north-1::image/ami-1"],
            "Condition": {"StringEquals": {"aws:ResourceTag/a": ["b"]}},
        });
        assert_eq!(json!(Statement::allow("Name", "ec2", &["Act"], resources).when_tagged("a", "b")), expected);
    }

    #[test]
    fn a_dry_run_is_judged_by_its_code() {
        let checked = |code| check_dry_run::<()>("it", &Err(CloudError::new("Act", code, "")), "mend the class");
        assert_eq!(checked("DryRunOperation").verdict, CheckStatus::Passed);
        assert!(checked("UnauthorizedOperation").remedy.unwrap().starts_with("allow ec2:Act;"));
        assert_eq!(checked("InvalidKeyPair.NotFound").remedy.unwrap(), "mend the class");
    }
}
