//! A pod's phase.

use k8s_openapi::api::core::v1::PodStatus;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::kubelet) enum Phase {
    Pending,
    Running,
    Succeeded,
    Failed,
}

impl Phase {
    pub(in crate::kubelet) const ALL: [Self; 4] = [Self::Pending, Self::Running, Self::Succeeded, Self::Failed];

    pub(in crate::kubelet) fn of(status: Option<&PodStatus>) -> Self {
        let name = status.and_then(|status| status.phase.as_deref());
        Self::ALL.into_iter().find(|phase| name == Some(phase.as_str())).unwrap_or(Self::Pending)
    }

    pub(in crate::kubelet) fn as_str(self) -> &'static str {
        match self {
            Self::Pending => "Pending",
            Self::Running => "Running",
            Self::Succeeded => "Succeeded",
            Self::Failed => "Failed",
        }
    }
}
