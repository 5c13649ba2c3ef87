//! How work on a node fails.

use crate::cloud::CloudError;
use crate::{BoxError, error_chain};

/// Why a provider could not do as it was asked. The call is repeated.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ResourceError {
    /// The node has none of the resource left. The pod waits for `ManagedNode::retry_pods`, or for its next change.
    #[error("the node has no free capacity")]
    Full,
    /// A call to the cloud failed.
    #[error(transparent)]
    Cloud(#[from] CloudError),
    /// Anything else.
    #[error(transparent)]
    Other(BoxError),
}

impl ResourceError {
    /// Wraps an error or a message.
    pub fn other(error: impl Into<BoxError>) -> Self {
        Self::Other(error.into())
    }
}

/// Every error of one operation on a node's providers, each with the name of its resource.
#[derive(Debug, Default, thiserror::Error)]
#[error("{}", .0.iter().map(|(name, error)| format!("{name}: {}", error_chain(error))).collect::<Vec<_>>().join("; "))]
pub struct ProviderErrors(pub Vec<(&'static str, ResourceError)>);

/// The step at which work on a node failed. It is retried, and the node gets a `NodeResourcesFailed` event.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum NodeError {
    /// The instance source failed.
    #[error("cannot look up the node's instance or subnet")]
    LookUp(#[source] ResourceError),
    /// A provider failed, and those before it were rolled back. Its error is first; any others are from the rollback.
    #[error("cannot initialise the node")]
    Initialise(#[source] ProviderErrors),
    /// Providers did not take the node's new subnet or groups.
    #[error("cannot update the node")]
    Update(#[source] ProviderErrors),
    /// Providers did not release the node.
    #[error("cannot de-initialise the node")]
    Deinitialise(#[source] ProviderErrors),
    /// The API server did not take the node's status.
    #[error("cannot advertise the node's capacity")]
    Advertise(#[source] BoxError),
    /// The node selector could not create its objects for the node.
    #[error(transparent)]
    SetUp(BoxError),
}
