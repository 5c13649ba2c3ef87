//! The trait that chooses security groups for pods.

use async_trait::async_trait;
use k8s_openapi::api::core::v1::Pod;
use tokio::sync::watch;

use crate::{BoxError, SecurityGroupId};

/// Resolves a pod to the security groups that policies give it.
#[cfg_attr(any(test, feature = "mock"), mockall::automock)]
#[async_trait]
pub trait GroupSource: Send + Sync {
    /// The pod's groups, sorted; none if no policy matches.
    ///
    /// For a pod in the phase Pending, the answer should cover every policy that was written before the call.
    ///
    /// # Errors
    /// If the groups cannot be determined now. The pod must then wait, not run without them.
    async fn groups_for(&self, pod: &Pod) -> Result<Vec<SecurityGroupId>, BoxError>;

    /// After an error from [`groups_for`](Self::groups_for): the groups that a running pod may keep. `None` if that
    /// cannot be told, which leaves the pod with those that it has.
    fn still_granted(&self, _pod: &Pod) -> Option<Vec<SecurityGroupId>> {
        None
    }

    /// Changes whenever an answer may have.
    fn changes(&self) -> watch::Receiver<()>;
}

/// What an interface should have while its pod's groups cannot all go on: those of `current` that are granted, or
/// `fallback` if there are none, as EC2 demands at least one. `None` if nothing needs to change.
pub fn without_revoked(
    current: &[SecurityGroupId],
    granted: &[SecurityGroupId],
    fallback: &[SecurityGroupId],
) -> Option<Vec<SecurityGroupId>> {
    let kept: Vec<_> = current.iter().filter(|group| granted.contains(group)).cloned().collect();
    let wanted = if kept.is_empty() { fallback.to_vec() } else { kept };
    (!wanted.is_empty() && wanted != current).then_some(wanted)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_no_longer_granted_comes_off_and_nothing_goes_on() {
        let groups = |ids: &str| ids.chars().map(|id| format!("sg-{id}").parse().unwrap()).collect::<Vec<_>>();
        for (current, granted, wanted) in [
            ("12", "13", Some("1")),
            ("12", "123", None),
            ("12", "3", Some("9")),
            ("9", "3", None),
            ("", "1", Some("9")),
        ] {
            assert_eq!(without_revoked(&groups(current), &groups(granted), &groups("9")), wanted.map(groups));
        }
    }
}
