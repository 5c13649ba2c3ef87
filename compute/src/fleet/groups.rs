//! Gives a pod's instance the security groups that it is granted, and no others.

use std::time::Duration;

use k8s_openapi::api::core::v1::Pod;
use provider_core::pod::Cause;
use provider_core::{InstanceId, SecurityGroupId, error_chain, without_revoked};
use tokio::time::Instant;

use super::Shared;
use super::shortages::explain;
use super::state::State;
use super::tending::not_yet_listed;
use crate::ec2::action;

impl Shared {
    pub async fn policy_groups(&self, pod: &Pod) -> Result<Vec<SecurityGroupId>, Cause> {
        let Some(source) = &self.groups else { return Ok(Vec::new()) };
        source.groups_for(pod).await.map_err(|error| {
            let message = format!("cannot tell the pod's security groups: {}", error_chain(&*error));
            Cause::new("SecurityGroupsUnknown", message)
        })
    }

    /// Gives an instance the groups of the pod's policies, or else those of its launch. It makes no call if it has them.
    pub async fn apply_groups(&self, id: &InstanceId, pod: &Pod) -> Result<(), Cause> {
        let policy = self.policy_groups(pod).await?;
        let wanted =
            if policy.is_empty() { self.own_groups(id).await? } else { self.settings.with_agent_group(&policy) };
        self.set_groups(id, wanted).await
    }

    /// The groups that a running pod's policies grant, even if they cannot all be applied; `None` if that is not known.
    pub async fn granted_groups(&self, pod: &Pod) -> Option<Vec<SecurityGroupId>> {
        self.policy_groups(pod).await.ok().or_else(|| self.groups.as_ref()?.still_granted(pod))
    }

    /// Takes off the groups that neither the policies nor the instance's launch grant, and adds none of the policies'.
    pub async fn revoke_groups(&self, id: &InstanceId, granted: Vec<SecurityGroupId>) -> Result<(), Cause> {
        let own = self.own_groups(id).await?;
        let Some(current) = self.state.lock().machines.get(id).map(|it| it.facts.groups.clone()) else { return Ok(()) };
        let for_agent = self.settings.with_agent_group(&[]);
        let fallback = if for_agent.is_empty() { &own } else { &for_agent };
        match without_revoked(&current, &[granted, own.clone()].concat(), fallback) {
            Some(kept) => self.set_groups(id, self.settings.with_agent_group(&kept)).await,
            None => Ok(()),
        }
    }

    /// The groups that an instance has when no policy selects its pod.
    async fn own_groups(&self, id: &InstanceId) -> Result<Vec<SecurityGroupId>, Cause> {
        let known = self.state.lock().machines.get(id).map(|machine| {
            let named = self.settings.with_agent_group(&machine.marks.groups);
            let groups = if named.is_empty() { machine.launch_groups.clone() } else { Some(named) };
            (groups, machine.facts.subnet.clone())
        });
        match known {
            // A launch that names no group gets the VPC's default.
            Some((None, Some(subnet))) => Ok(vec![self.cloud.default_group(&subnet).await.map_err(|it| explain(&it))?]),
            known => Ok(known.and_then(|(groups, _)| groups).unwrap_or_default()),
        }
    }

    async fn set_groups(&self, id: &InstanceId, wanted: Vec<SecurityGroupId>) -> Result<(), Cause> {
        let change = self.state.lock().machines.edit(id, |machine| {
            let differs = !wanted.is_empty() && (machine.are_groups_in_doubt || wanted != machine.facts.groups);
            differs
                .then(|| (std::mem::replace(&mut machine.are_groups_in_doubt, true), machine.facts.interface.clone()))
        });
        let Some((was_in_doubt, mut interface)) = change.flatten() else { return Ok(()) };
        if interface.is_none() {
            interface = self.refresh(id).await.map_err(|error| explain(&error))?.and_then(|seen| seen.interface);
        }
        let interface = interface.ok_or_else(|| not_yet_listed(id))?;
        let call = self.cloud.gate.call(action::MODIFY_INTERFACE, || self.cloud.ec2.set_groups(&interface, &wanted));
        let result = call.await;
        self.state.lock().machines.edit(id, |machine| match &result {
            Ok(()) => {
                (machine.facts.groups, machine.are_groups_in_doubt) = (wanted.clone(), false);
                machine.changed_at = Some(Instant::now());
            }
            Err(error) => machine.are_groups_in_doubt = was_in_doubt || error.class.is_transient(),
        });
        result.map_err(|error| {
            let message = format!("cannot give instance {id} the groups {wanted:?}: {}", explain(&error).message);
            Cause::new("SecurityGroupsFailed", message)
        })
    }

    /// Looks at every pod's instance again when a policy changes.
    pub async fn follow_groups(&self) {
        let Some(mut changes) = self.groups.as_ref().map(|source| source.changes()) else { return };
        while changes.changed().await.is_ok() {
            self.update(State::tend_all);
            self.revision.send_replace(());
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    }
}
