//! Time limits on a pod's instance.

use provider_core::HumanDuration;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// How long to wait for an instance that holds a pod.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
#[non_exhaustive]
pub struct PodSettings {
    /// How long an agent may be unreachable before its pod is shown as not Ready.
    pub unready_after: HumanDuration,
    /// How long an agent may be unreachable before its instance is terminated. None is while many are unreachable.
    pub give_up_after: HumanDuration,
    /// How long a finished pod's instance is kept for its logs to be archived.
    pub archive_time_limit: HumanDuration,
    /// How long a pod that has started no container may keep failing to, before it gives its instance back for a while.
    pub start_timeout: HumanDuration,
}

impl Default for PodSettings {
    fn default() -> Self {
        Self {
            unready_after: HumanDuration::from_secs(15),
            give_up_after: HumanDuration::from_secs(600),
            archive_time_limit: HumanDuration::from_secs(60),
            start_timeout: HumanDuration::from_secs(300),
        }
    }
}
