//! Where the names and tags of security groups come from.

use std::collections::BTreeMap;

use async_trait::async_trait;

use crate::{BoxError, SecurityGroupId};

/// Lists the security groups that policies can choose by name or tag.
#[cfg_attr(any(test, feature = "mock"), mockall::automock)]
#[async_trait]
pub trait GroupLookup: Send + Sync {
    /// Every group of the pods' VPC.
    ///
    /// # Errors
    ///
    /// If the listing fails or breaks off.
    async fn list_groups(&self) -> Result<Vec<SecurityGroup>, BoxError>;
}

/// What policies read of a security group.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct SecurityGroup {
    /// Its id.
    pub id: SecurityGroupId,
    /// Its group name, which need not be its tag `Name`.
    pub name: String,
    /// Its tags.
    pub tags: BTreeMap<String, String>,
}

impl SecurityGroup {
    /// A group with this id, name and tags.
    pub fn new(id: SecurityGroupId, name: impl Into<String>, tags: BTreeMap<String, String>) -> Self {
        Self { id, name: name.into(), tags }
    }
}
