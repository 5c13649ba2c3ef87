//! Why a provider call failed.

use crate::{BoxError, PodUid};

/// Why a [`PodLifecycle`](super::PodLifecycle) call failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum LifecycleError {
    /// There is no such pod.
    #[error("pod {0} is not known here")]
    NotFound(PodUid),
    /// The request makes no sense now, as for the log of a container that has not started. Users see the text.
    #[error("{0}")]
    Invalid(String),
    /// This provider lacks the feature.
    #[error("this node does not support {0}")]
    Unsupported(&'static str),
    /// Anything else.
    #[error(transparent)]
    Other(BoxError),
}

impl LifecycleError {
    /// Wraps any error as [`Other`](Self::Other).
    pub fn other(error: impl Into<BoxError>) -> Self {
        Self::Other(error.into())
    }
}
