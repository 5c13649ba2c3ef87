//! The `spec.providerID` of a node on EC2.

use std::fmt;
use std::str::FromStr;

use k8s_openapi::api::core::v1::Node;

use crate::{IdError, InstanceId};

/// `aws:///<zone>/<instance-id>`.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ProviderId {
    /// The availability zone.
    pub zone: String,
    /// The instance.
    pub instance: InstanceId,
}

/// Why a provider id is not `aws:///<zone>/<instance-id>`.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum ProviderIdError {
    /// It is empty or absent.
    #[error("the providerID is not set")]
    Missing,
    /// It does not begin with `aws://`.
    #[error("the providerID does not begin with aws://")]
    Scheme,
    /// Something stands between `aws://` and the third slash.
    #[error("the providerID does not have three slashes after aws:")]
    Host,
    /// Its path has this many parts instead of two.
    #[error("the providerID has {0} parts after aws:///, and needs two: the zone and the instance id")]
    Parts(usize),
    /// The zone is empty or has other characters than letters, digits and hyphens.
    #[error("the providerID does not name a zone, such as us-east-1a")]
    Zone,
    /// The last part is no instance id.
    #[error("the providerID does not end in an instance id")]
    Instance(#[source] IdError),
}

impl ProviderId {
    /// The provider id of `node`.
    ///
    /// # Errors
    ///
    /// If it is absent or malformed.
    pub fn of(node: &Node) -> Result<Self, ProviderIdError> {
        node.spec.as_ref().and_then(|spec| spec.provider_id.as_deref()).unwrap_or_default().parse()
    }
}

impl FromStr for ProviderId {
    type Err = ProviderIdError;

    fn from_str(text: &str) -> Result<Self, ProviderIdError> {
        if text.is_empty() {
            return Err(ProviderIdError::Missing);
        }
        let rest = text.strip_prefix("aws://").ok_or(ProviderIdError::Scheme)?;
        let parts: Vec<_> = rest.strip_prefix('/').ok_or(ProviderIdError::Host)?.split('/').collect();
        let [zone, instance] = parts[..] else { return Err(ProviderIdError::Parts(parts.len())) };
        if zone.is_empty() || !zone.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'-') {
            return Err(ProviderIdError::Zone);
        }
        Ok(Self { zone: zone.to_owned(), instance: instance.parse().map_err(ProviderIdError::Instance)? })
    }
}

impl fmt::Display for ProviderId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "aws:///{}/{}", self.zone, self.instance)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_well_formed_id_is_read_and_written() {
        let id: ProviderId = "aws:///us-east-1a/i-0abc".parse().unwrap();
        assert_eq!((id.zone.as_str(), id.instance.as_str()), ("us-east-1a", "i-0abc"));
        assert_eq!(id.to_string(), "aws:///us-east-1a/i-0abc");
    }

    #[test]
    fn each_way_to_be_malformed_has_its_error() {
        let not_an_instance = |text: &str| ProviderIdError::Instance(text.parse::<InstanceId>().unwrap_err());
        for (text, error) in [
            ("", ProviderIdError::Missing),
            ("i-0abc", ProviderIdError::Scheme),
            ("gce:///zone/i-0abc", ProviderIdError::Scheme),
            ("aws://us-east-1a/i-0abc", ProviderIdError::Host),
            ("aws:///i-0abc", ProviderIdError::Parts(1)),
            ("aws:///us-east-1a/0123/fargate-10.0.0.1", ProviderIdError::Parts(3)),
            ("aws:////i-0abc", ProviderIdError::Zone),
            ("aws:///us east/i-0abc", ProviderIdError::Zone),
            ("aws:///us-east-1a/", not_an_instance("")),
            ("aws:///us-east-1a/vol-0abc", not_an_instance("vol-0abc")),
        ] {
            assert_eq!(text.parse::<ProviderId>(), Err(error), "{text}");
        }
    }
}
