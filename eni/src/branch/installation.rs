//! An installation's interfaces, seen from outside its controller.

use std::sync::Arc;

use provider_core::cloud::CloudError;
use provider_core::{Clock, SubnetId};

use super::retry::{creation_token, delete_branch, ignore_not_found, is_busy, is_eni_not_found, retry_while};
use super::tags::Owner;
use super::trunk;
use crate::CLUSTER_TAG;
use crate::ec2::{Interface, InterfaceApi, InterfaceSpec, action};

/// Lists and removes the trunks and branches of one installation.
pub struct Installation {
    ec2: Arc<dyn InterfaceApi>,
    owner: Owner,
}

/// Why trunks cannot be made, and what to do about it.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}{hint}", hint = trunk::hint(.0))]
pub struct TrunkingError(CloudError);

impl Installation {
    /// The interfaces of `owner`.
    pub fn new(ec2: Arc<dyn InterfaceApi>, owner: Owner) -> Self {
        Self { ec2, owner }
    }

    /// All of them, in an order in which they can be removed: branches before trunks.
    ///
    /// # Errors
    ///
    /// If the listing fails.
    pub async fn interfaces(&self) -> Result<Vec<Interface>, CloudError> {
        let mut all = self.ec2.interfaces_tagged(CLUSTER_TAG, std::slice::from_ref(&self.owner.cluster)).await?;
        all.retain(|interface| self.owner.owns(interface));
        all.sort_by_key(|interface| interface.is_trunk);
        Ok(all)
    }

    /// Disassociates or detaches an interface and deletes it, even if a pod uses it.
    ///
    /// # Errors
    ///
    /// If an EC2 call fails, or the interface is another installation's.
    pub async fn remove(&self, interface: &Interface) -> Result<(), CloudError> {
        let id = &interface.id;
        if !self.owner.owns(interface) {
            let message = format!("{id} does not belong to this installation");
            return Err(CloudError::new(action::DELETE, "OperationNotPermitted", message));
        }
        match &interface.attachment {
            Some((_, attachment)) => {
                ignore_not_found(self.ec2.detach(&attachment.id).await)?;
                ignore_not_found(retry_while(is_busy, || self.ec2.delete(id)).await)
            }
            None if interface.is_trunk => ignore_not_found(self.ec2.delete(id).await),
            None => delete_branch(&*self.ec2, id, None).await,
        }
    }

    /// Creates a trunk in `subnet` and deletes it again. A dry run would check the permission, but not the account.
    ///
    /// # Errors
    ///
    /// If EC2 refuses either call.
    pub async fn check_trunking(&self, subnet: &SubnetId, clock: Clock) -> Result<(), TrunkingError> {
        let tags = self.owner.trunk_tags(None);
        let spec = InterfaceSpec { is_trunk: true, subnet: subnet.clone(), groups: Vec::new(), has_ipv6: false, tags };
        let trunk =
            self.ec2.create(&spec, &creation_token(&spec, &clock.now().to_string())).await.map_err(TrunkingError)?;
        retry_while(is_eni_not_found, || self.ec2.delete(&trunk.id)).await.map_err(TrunkingError)
    }
}
