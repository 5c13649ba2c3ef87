//! Why rules cannot be applied.

use std::io;

use vm_agent_proto::v1::Cause;

use crate::error_chain::error_chain;

#[derive(Debug, thiserror::Error)]
pub(crate) enum NetworkError {
    #[error("{0}")]
    BadInput(String),
    #[error("cannot run nft; is nftables installed?")]
    Run(#[source] io::Error),
    #[error("nft refused the rules: {0}")]
    Refused(String),
    #[error("cannot ask the kernel about its network rules")]
    Kernel(#[source] io::Error),
    #[error("cannot set up the pod's network namespace")]
    Namespace(#[source] io::Error),
    #[error("cannot keep the state of the network rules")]
    State(#[source] io::Error),
}

impl NetworkError {
    pub(crate) fn cause(&self) -> Cause {
        Cause { reason: "FailedCreatePodSandBox".to_owned(), message: error_chain(self) }
    }

    pub(crate) fn is_bad_input(&self) -> bool {
        matches!(self, Self::BadInput(_))
    }
}
