//! Gives a pod's instance the security groups that it is granted, and no others.

use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::core::v1::Pod;
use provider_core::pod::Cause;
use provider_core::{InstanceId, SecurityGroupId, error_chain, without_revoked};

use super::context::Context;
use crate::ec2::{action, explain};
use crate::fleet::model::Model;

/// Looks at every pod's instance again when a policy changes.
pub async fn watch_policies(context: Arc<Context>) {
    let Some(mut changes) = context.groups.as_ref().map(|source| source.changes()) else { return };
    while changes.changed().await.is_ok() {
        context.controller.update(Model::policies_changed);
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
}

pub async fn of_policies(context: &Context, pod: &Pod) -> Result<Vec<SecurityGroupId>, Cause> {
    let Some(source) = &context.groups else { return Ok(Vec::new()) };
    source.groups_for(pod).await.map_err(|error| {
        Cause::new("SecurityGroupsUnknown", format!("cannot tell the pod's security groups: {}", error_chain(&*error)))
    })
}

/// Gives an instance the groups of the pod's policies, or else those of its launch. It makes no call if it has them.
pub async fn apply(context: &Context, id: &InstanceId, pod: &Pod) -> Result<(), Cause> {
    let policy = of_policies(context, pod).await?;
    let wanted =
        if policy.is_empty() { of_launch(context, id).await? } else { with_agent_group(context, &policy).await? };
    set(context, id, wanted).await
}

/// Takes off the groups that neither the policies nor the instance's launch grant, and adds none of the policies'.
pub async fn revoke(context: &Context, id: &InstanceId, granted: Vec<SecurityGroupId>) -> Result<(), Cause> {
    let own = of_launch(context, id).await?;
    let Some(current) = context.instance(id, |it| it.observed.groups.clone()) else { return Ok(()) };
    let for_agent = with_agent_group(context, &[]).await?;
    let fallback = if for_agent.is_empty() { &own } else { &for_agent };
    match without_revoked(&current, &[granted, own.clone()].concat(), fallback) {
        Some(kept) => set(context, id, with_agent_group(context, &kept).await?).await,
        None => Ok(()),
    }
}

/// The groups that an instance has when no policy selects its pod.
async fn of_launch(context: &Context, id: &InstanceId) -> Result<Vec<SecurityGroupId>, Cause> {
    let own = context.instance(id, |instance| instance.owner.groups.clone()).unwrap_or_default();
    let named = context.ec2.launch_groups(&context.settings, &own).await.map_err(|error| explain(&error))?;
    let known = context.instance(id, |instance| {
        (if named.is_empty() { instance.launch_groups.clone() } else { Some(named) }, instance.observed.subnet.clone())
    });
    match known {
        // A launch that names no group gets the VPC's default.
        Some((None, Some(subnet))) => Ok(vec![context.ec2.default_group(&subnet).await.map_err(|it| explain(&it))?]),
        known => Ok(known.and_then(|(groups, _)| groups).unwrap_or_default()),
    }
}

async fn with_agent_group(context: &Context, groups: &[SecurityGroupId]) -> Result<Vec<SecurityGroupId>, Cause> {
    context.ec2.with_agent_group(&context.settings, groups).await.map_err(|error| explain(&error))
}

async fn set(context: &Context, id: &InstanceId, wanted: Vec<SecurityGroupId>) -> Result<(), Cause> {
    let Context { controller, ec2, .. } = context;
    let Some(was_unconfirmed) = controller.update(|model| model.begin_group_change(id, &wanted)) else { return Ok(()) };
    let mut interface = context.instance(id, |it| it.observed.interface.clone()).flatten();
    if interface.is_none() {
        interface = context.refresh(id).await.map_err(|error| explain(&error))?.and_then(|seen| seen.interface);
    }
    let interface = interface.ok_or_else(|| not_yet_listed(id))?;
    let result = ec2.gate.call(action::MODIFY_INTERFACE, || ec2.api.set_groups(&interface, &wanted)).await;
    controller.update(|model| model.end_group_change(id, result.as_ref().map(|()| &*wanted), was_unconfirmed));
    result.map_err(|error| {
        let message = format!("cannot give instance {id} the groups {wanted:?}: {}", explain(&error).message);
        Cause::new("SecurityGroupsFailed", message)
    })
}

pub fn not_yet_listed(id: &InstanceId) -> Cause {
    Cause::new("CloudUnavailable", format!("EC2 does not describe instance {id} in full yet"))
}
