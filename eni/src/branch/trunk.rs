//! Finding, or creating and attaching, a node's trunk.

use provider_core::cloud::{CloudError, ErrorClass};
use provider_core::events::{Cause, EventKind};
use provider_core::node::{ManagedNode, ResourceError, Subnet};
use provider_core::{EniId, SubnetId};

use super::context::Context;
use super::retry::{creation_token, is_busy, is_eni_not_found, retry_while};
use crate::ec2::{Attachment, Instance, Interface, InterfaceSpec, action};

/// A token stays the same for this many seconds. One that never changed would keep naming a deleted trunk.
const TOKEN_PERIOD: i64 = 600;
/// How many trunks one instance can be given in that time.
const TOKENS_PER_PERIOD: u32 = 4;

/// What to do about an error from making a trunk.
pub(super) fn hint(error: &CloudError) -> &'static str {
    match (error.action, error.code.as_str()) {
        (_, "UnauthorizedOperation") => ". Grant the controller's role the policy that `node-agent iam-policy` prints",
        (action::CREATE, "InvalidParameterValue") => {
            ". The account is probably not enabled for trunking, which only AWS can change"
        }
        _ if error.class == ErrorClass::InstanceFull => ". Leave one of the instance's interface slots free for it",
        _ => "",
    }
}

/// Where the node's new interfaces go.
pub(super) fn subnet_of(node: &ManagedNode) -> Result<&Subnet, ResourceError> {
    node.subnet.as_ref().ok_or_else(|| ResourceError::other("the node's subnet is unknown"))
}

/// `listing` holds the interfaces that are tagged for the node's instance. If it shows the trunk, no call is made.
pub(super) async fn ensure_trunk(
    context: &Context,
    node: &ManagedNode,
    listing: &[Interface],
) -> Result<EniId, ResourceError> {
    let found = listing.iter().filter(|interface| interface.is_trunk).find(|trunk| {
        trunk.attachment.as_ref().is_some_and(|(instance, it)| {
            *instance == node.instance.id && it.is_attached && (it.deletes_on_termination || !context.owner.owns(trunk))
        })
    });
    let result = match found {
        Some(trunk) => Ok(trunk.id.clone()),
        None => Box::pin(TrunkSetUp { context, node, subnet: &subnet_of(node)?.id }.run(listing)).await,
    };
    let (kind, reason, message) = match &result {
        Ok(id) => (EventKind::Normal, "NodeTrunkInitiated", format!("The trunk {id} is attached")),
        Err(error) => {
            (EventKind::Warning, "TrunkENICreationFailed", format!("The node has no trunk: {error}{}", hint(error)))
        }
    };
    context.recorder.record(node.reference.clone(), kind, Cause::new(reason, message));
    Ok(result?)
}

/// The work on a node whose listing shows no usable trunk.
struct TrunkSetUp<'a> {
    context: &'a Context,
    node: &'a ManagedNode,
    subnet: &'a SubnetId,
}

impl TrunkSetUp<'_> {
    async fn run(self, listing: &[Interface]) -> Result<EniId, CloudError> {
        let instance = self.context.describe.require_instance(&self.node.instance.id).await?;
        let mut own = listing.iter().filter(|interface| interface.is_trunk && self.context.owner.owns(interface));
        let mut own_id =
            instance.trunk.as_ref().and_then(|(id, _)| own.clone().map(|it| &it.id).find(|it| *it == id)).cloned();
        if instance.trunk.is_none() {
            let unattached = own.find(|trunk| trunk.attachment.is_none() && trunk.subnet == *self.subnet);
            own_id = Some(self.attach_trunk(&instance, unattached).await?);
        }
        let (id, attachment) = retry_while(is_busy, || self.attached_trunk()).await?;
        if own_id.as_ref() == Some(&id) && !attachment.deletes_on_termination {
            self.context.ec2.delete_on_termination(&id, &attachment.id).await?;
        }
        Ok(id)
    }

    async fn attach_trunk(&self, instance: &Instance, unattached: Option<&Interface>) -> Result<EniId, CloudError> {
        // The VPC CNI takes the lowest free index.
        let index = (1..self.node.instance.max_interfaces).rev().find(|index| !instance.device_indexes.contains(index));
        let index = index
            .ok_or_else(|| CloudError::new(action::ATTACH, "AttachmentLimitExceeded", "no device index is free"))?;
        let trunk = match unattached {
            Some(unattached) => unattached.clone(),
            None => self.create_trunk().await?,
        };
        let ec2 = &self.context.ec2;
        retry_while(is_eni_not_found, || ec2.permit_attaching(&trunk)).await?;
        match retry_while(is_eni_not_found, || ec2.attach(&trunk.id, &instance.id, index)).await {
            // An attachment has no client token, so the repeat of one whose reply was lost is refused.
            Err(error) if error.code != "InvalidNetworkInterface.InUse" => Err(error),
            _ => Ok(trunk.id),
        }
    }

    async fn create_trunk(&self) -> Result<Interface, CloudError> {
        let spec = InterfaceSpec {
            is_trunk: true,
            subnet: self.subnet.clone(),
            groups: self.node.groups.clone(),
            has_ipv6: false,
            tags: self.context.owner.trunk_tags(Some(&self.node.instance.id)),
        };
        let (period, mut generation) = (self.context.clock.now().as_second() / TOKEN_PERIOD, 1);
        loop {
            match self.context.ec2.create(&spec, &creation_token(&spec, &format!("{period} {generation}"))).await {
                Err(error) if is_eni_not_found(&error) && generation < TOKENS_PER_PERIOD => generation += 1,
                result => return result,
            }
        }
    }

    async fn attached_trunk(&self) -> Result<(EniId, Attachment), CloudError> {
        let trunk = self.context.describe.require_instance(&self.node.instance.id).await?.trunk;
        let unfinished = || CloudError::new(action::ATTACH, "IncorrectState", "the attachment has not completed");
        trunk.filter(|(_, attachment)| attachment.is_attached).ok_or_else(unfinished)
    }
}
