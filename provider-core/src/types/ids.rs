//! One type for each kind of id, checked once on entry.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use k8s_openapi::api::core::v1::Pod;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};

const MAX_LENGTH: usize = 64;

/// Text that is not an id of the kind that was expected.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{text:?} is not {kind}, which looks like {example}")]
pub struct IdError {
    text: String,
    kind: &'static str,
    example: &'static str,
}

fn is_id(text: &str, prefix: &str) -> bool {
    let is_plain = |rest: &str| !rest.is_empty() && rest.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'-');
    text.len() <= MAX_LENGTH && text.strip_prefix(prefix).is_some_and(is_plain)
}

macro_rules! id {
    ($(#[$doc:meta])* $name:ident, $prefix:literal, $kind:literal, $example:literal) => {
        $(#[$doc])*
        #[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        #[serde(try_from = "String")]
        pub struct $name(Arc<str>);

        impl $name {
            /// The id as text: letters, digits and hyphens only.
            pub fn as_str(&self) -> &str {
                &self.0
            }
        }

        impl FromStr for $name {
            type Err = IdError;

            fn from_str(text: &str) -> Result<Self, IdError> {
                if is_id(text, $prefix) {
                    return Ok(Self(text.into()));
                }
                Err(IdError { text: text.chars().take(MAX_LENGTH + 1).collect(), kind: $kind, example: $example })
            }
        }

        impl TryFrom<String> for $name {
            type Error = IdError;

            fn try_from(text: String) -> Result<Self, IdError> {
                text.parse()
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(&self.0)
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(&self.0)
            }
        }

        impl JsonSchema for $name {
            fn inline_schema() -> bool {
                true
            }

            fn schema_name() -> std::borrow::Cow<'static, str> {
                stringify!($name).into()
            }

            fn json_schema(_: &mut SchemaGenerator) -> Schema {
                let pattern = concat!("^", $prefix, "[A-Za-z0-9-]+$");
                json_schema!({ "type": "string", "pattern": pattern, "maxLength": MAX_LENGTH })
            }
        }
    };
}

id!(
    /// An EC2 instance.
    InstanceId, "i-", "an instance id", "i-0123456789abcdef0"
);
id!(
    /// An EC2 network interface.
    EniId, "eni-", "a network interface id", "eni-0123456789abcdef0"
);
id!(
    /// An EC2 dedicated host.
    HostId, "h-", "a host id", "h-0123456789abcdef0"
);
id!(
    /// An EC2 machine image.
    ImageId, "ami-", "an image id", "ami-0123456789abcdef0"
);
id!(
    /// A VPC security group.
    SecurityGroupId, "sg-", "a security group id", "sg-0123456789abcdef0"
);
id!(
    /// An EC2 Capacity Reservation or Capacity Block.
    CapacityReservationId, "cr-", "a capacity reservation id", "cr-0123456789abcdef0"
);
id!(
    /// An EBS volume.
    VolumeId, "vol-", "a volume id", "vol-0123456789abcdef0"
);
id!(
    /// An EBS snapshot.
    SnapshotId, "snap-", "a snapshot id", "snap-0123456789abcdef0"
);
id!(
    /// A VPC subnet.
    SubnetId, "subnet-", "a subnet id", "subnet-0123456789abcdef0"
);
id!(
    /// A pod's UID. A later pod of the same name has another.
    PodUid, "", "a pod UID", "5f0c1d52-6a0e-4c57-9a52-0d6f3c1b7e21"
);

impl PodUid {
    /// The UID that the API server gave `pod`.
    ///
    /// # Errors
    /// If the pod has no UID, or a malformed one.
    pub fn of(pod: &Pod) -> Result<Self, IdError> {
        pod.metadata.uid.as_deref().unwrap_or_default().parse()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_id_of_another_kind_is_refused_by_name() {
        let error = "sg-0abc".parse::<SubnetId>().unwrap_err();
        assert_eq!(error.to_string(), r#""sg-0abc" is not a subnet id, which looks like subnet-0123456789abcdef0"#);
    }

    #[test]
    fn ids_are_safe_in_paths_and_commands() {
        for text in ["", "..", "a/b", "a b", "a\n", "$(x)", &"a".repeat(65)] {
            assert!(text.parse::<PodUid>().is_err(), "{text:?}");
        }
        assert!("i-".parse::<InstanceId>().is_err());
        assert_eq!("i-0abc".parse::<InstanceId>().unwrap().as_str(), "i-0abc");
    }
}
