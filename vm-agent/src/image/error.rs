//! Why an image is not available, in words for the pod's status.

use std::io;
use std::time::Duration;

use image_reference::{Digest, ParseError};
use reqwest::StatusCode;
use vm_agent_proto::v1::Cause;

use crate::error_chain::error_chain;

/// An image is not available.
#[derive(Debug, thiserror::Error)]
#[error(transparent)]
pub struct ImageError(#[from] Failure);

impl ImageError {
    /// The kubelet's reason for this failure, and a message that names every cause.
    pub fn cause(&self) -> Cause {
        let reason = match self.0 {
            Failure::InvalidName { .. } => "InvalidImageName",
            Failure::NeverPull(_) => "ErrImageNeverPull",
            Failure::Pull { .. } => "ErrImagePull",
        };
        Cause { reason: reason.to_owned(), message: error_chain(self) }
    }

    /// The image's compressed size, if the disk had no room for it.
    pub(crate) fn unfitting_bytes(&self) -> Option<u64> {
        let Failure::Pull { source: PullError::NoRoom { compressed_bytes, .. }, .. } = self.0 else { return None };
        Some(compressed_bytes)
    }
}

#[derive(Debug, thiserror::Error)]
pub(super) enum Failure {
    #[error("couldn't parse image name {reference:?}: invalid reference format: {why}")]
    InvalidName { reference: String, why: ParseError },
    #[error("Container image {0:?} is not present with pull policy of Never")]
    NeverPull(String),
    #[error("failed to pull image {reference:?}")]
    Pull { reference: String, source: PullError },
}

#[derive(Debug, thiserror::Error)]
pub(super) enum PullError {
    #[error("the exchange with {host} failed")]
    Connection { host: String, source: reqwest::Error },
    #[error("cannot set up TLS; is a CA bundle installed?")]
    Tls(#[source] Box<dyn std::error::Error + Send + Sync>),
    #[error("{}{host} answered {status}{detail}", status_hint(*.status))]
    Refused { host: String, status: StatusCode, detail: String, retry_after: Option<Duration> },
    #[error("{0}")]
    Protocol(String),
    #[error("the {what} is not valid")]
    Malformed { what: &'static str, source: serde_json::Error },
    #[error("the {what} is larger than the limit of {limit} bytes")]
    TooLarge { what: &'static str, limit: u64 },
    #[error("the content served for {0} does not match that digest")]
    Mismatch(Digest),
    #[error("cannot unpack layer {digest}")]
    Unpack { digest: Digest, source: io::Error },
    #[error("cannot store it")]
    Disk(#[source] io::Error),
    #[error("the disk has no room for its {compressed_bytes} bytes once they are unpacked")]
    NoRoom { compressed_bytes: u64, source: Box<PullError> },
    #[error("{0}; and from the next server")]
    AfterMirror(String, #[source] Box<PullError>),
}

impl PullError {
    /// Whether it would be the same with any server.
    pub(super) fn is_local(&self) -> bool {
        matches!(self, Self::Disk(_) | Self::NoRoom { .. })
            || matches!(self, Self::Unpack { source, .. } if source.kind() == io::ErrorKind::StorageFull)
    }

    /// Adds the image's size to an error that a full disk caused.
    pub(super) fn in_image_of(self, compressed_bytes: u64) -> Self {
        match &self {
            Self::Disk(source) | Self::Unpack { source, .. } if source.kind() == io::ErrorKind::StorageFull => {
                Self::NoRoom { compressed_bytes, source: self.into() }
            }
            _ => self,
        }
    }

    /// Whether the same request may well succeed in a moment.
    pub(super) fn is_transient(&self) -> bool {
        match self {
            Self::Connection { .. } => true,
            Self::Refused { status, .. } => matches!(status.as_u16(), 408 | 429 | 500 | 502..=599),
            _ => false,
        }
    }
}

fn status_hint(status: StatusCode) -> &'static str {
    match status {
        StatusCode::NOT_FOUND => "not found: ",
        StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => {
            "pull access denied, the repository does not exist or needs other credentials: "
        }
        _ => "",
    }
}

/// Enough of untrusted text for a message, on one line.
pub(super) fn excerpt(text: &str) -> String {
    text.chars().take(300).map(|c| if c.is_control() { ' ' } else { c }).collect()
}

/// An error in a layer's archive.
pub(super) fn invalid(why: impl Into<String>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, why.into())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::state::record;

    #[test]
    fn a_full_disk_is_told_by_the_kind_of_error_and_not_by_its_text() {
        let is_disk_full = |source| {
            let error = ImageError::from(Failure::Pull { reference: "app".into(), source });
            record::Cause::from(error.cause()).caused_by(&error).disk_full
        };
        assert!(is_disk_full(PullError::Disk(rustix::io::Errno::NOSPC.into())));
        assert!(!is_disk_full(PullError::Disk(io::Error::other("no space left on device"))));
    }
}
