//! The election's settings.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::HumanDuration;

/// The Lease, and the timing of the election.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
#[non_exhaustive]
pub struct LeaderSettings {
    /// The Lease's name. Replicas that share it elect one leader. The default is the release's name.
    pub lease_name: Option<String>,
    /// How long a standby waits after the last renewal that it saw before it takes over.
    pub lease_duration: HumanDuration,
    /// How long the leader goes on without a renewal. It must be shorter than `leaseDuration`.
    pub renew_deadline: HumanDuration,
    /// How often the leader renews. It must be at most half of `renewDeadline`.
    pub renew_period: HumanDuration,
}

impl Default for LeaderSettings {
    fn default() -> Self {
        Self {
            lease_name: None,
            lease_duration: HumanDuration::from_secs(15),
            renew_deadline: HumanDuration::from_secs(12),
            renew_period: HumanDuration::from_secs(2),
        }
    }
}

/// Settings under which an election would not be safe.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct SettingsError(pub(super) &'static str);

impl LeaderSettings {
    /// `lease_name`, or else the name of the default release.
    pub fn lease(&self) -> &str {
        self.lease_name.as_deref().unwrap_or("solopod")
    }

    /// Checks the fields against each other.
    ///
    /// # Errors
    /// If the name is empty, or the timings would let two replicas lead at once.
    pub fn validate(&self) -> Result<(), SettingsError> {
        if self.lease().is_empty() {
            Err(SettingsError("leaseName must not be empty"))
        } else if self.renew_deadline >= self.lease_duration {
            Err(SettingsError("renewDeadline must be shorter than leaseDuration, or two replicas could lead at once"))
        } else if self.renew_period.0.is_zero() || self.renew_period.0 > self.renew_deadline.0 / 2 {
            Err(SettingsError("renewPeriod must be above 0s and at most half of renewDeadline"))
        } else {
            Ok(())
        }
    }
}
