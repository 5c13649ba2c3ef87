//! The settings of the branch interface job.

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, SocketAddr};

use provider_core::HumanDuration;
use provider_core::node::NodeManagerSettings;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::VlanId;

/// Branch interfaces for pods on ordinary nodes.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
#[non_exhaustive]
pub struct BranchSettings {
    /// Whether the job runs. It needs an account that is enabled for trunking, and no other such controller.
    pub enabled: bool,
    /// How many pods are worked on at a time.
    pub workers: u16,
    /// How long a branch outlives its pod, so that Services stop sending to its address. At least 30s.
    pub cool_down: HumanDuration,
    /// How long a deleted node is kept in mind, so that its pods go first.
    pub deleted_node_delay: HumanDuration,
    /// The shortest time between two searches for leaks on a node. The longest is fifteen times this.
    pub reconcile_interval: HumanDuration,
    /// How often all interfaces of this installation are listed, to find leaks on no known node.
    pub sweep_interval: HumanDuration,
    /// Branches per trunk by instance type, laid over the built-in table. 0 means no trunk; the most is 120.
    pub branch_limits: BTreeMap<String, u16>,
    /// Where the leader serves `/resources/all`, `/resources/summary` and `/node/<name>`, to anyone. `null` for nowhere.
    pub introspection_address: Option<SocketAddr>,
}

impl Default for BranchSettings {
    fn default() -> Self {
        let manager = NodeManagerSettings::default();
        Self {
            enabled: false,
            workers: manager.workers.try_into().unwrap_or(u16::MAX),
            cool_down: HumanDuration::from_secs(60),
            deleted_node_delay: HumanDuration(manager.deleted_node_delay),
            reconcile_interval: HumanDuration(manager.reconcile_interval),
            sweep_interval: HumanDuration::from_secs(30 * 60),
            branch_limits: BTreeMap::new(),
            introspection_address: Some((Ipv4Addr::LOCALHOST, 22775).into()),
        }
    }
}

/// A setting that is out of range.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{key}: expected {expected}")]
pub struct BranchSettingsError {
    key: String,
    expected: String,
}

impl BranchSettings {
    /// Checks that the settings are fit for a real cluster.
    ///
    /// # Errors
    ///
    /// Names the first setting that is out of range.
    pub fn validate(&self) -> Result<(), BranchSettingsError> {
        let refuse = |key: &str, expected: String| Err(BranchSettingsError { key: key.to_owned(), expected });
        if self.workers == 0 {
            return refuse("workers", "at least 1".to_owned());
        }
        for (key, interval, least) in [
            ("coolDown", self.cool_down, 30),
            ("reconcileInterval", self.reconcile_interval, 1),
            ("sweepInterval", self.sweep_interval, 1),
        ] {
            if interval < HumanDuration::from_secs(least) {
                return refuse(key, format!("at least {least}s"));
            }
        }
        match self.branch_limits.iter().find(|(_, limit)| **limit > VlanId::COUNT) {
            Some((name, _)) => refuse(&format!("branchLimits.{name}"), format!("at most {}", VlanId::COUNT)),
            None => Ok(()),
        }
    }

    pub(super) fn manager(&self) -> NodeManagerSettings {
        let mut settings = NodeManagerSettings::default();
        settings.workers = self.workers.into();
        settings.deleted_node_delay = self.deleted_node_delay.0;
        settings.reconcile_interval = self.reconcile_interval.0;
        settings
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_setting_out_of_range_is_named() {
        assert_eq!(BranchSettings::default().validate(), Ok(()));
        for (json, message) in [
            (r#"{"workers": 0}"#, "workers: expected at least 1"),
            (r#"{"coolDown": "29s"}"#, "coolDown: expected at least 30s"),
            (r#"{"branchLimits": {"m9.large": 121}}"#, "branchLimits.m9.large: expected at most 120"),
        ] {
            let settings: BranchSettings = serde_json::from_str(json).unwrap();
            assert_eq!(settings.validate().unwrap_err().to_string(), message);
        }
    }
}
