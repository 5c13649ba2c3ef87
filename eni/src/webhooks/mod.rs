//! Admission webhooks for pods on ordinary nodes. Pods on virtual nodes need none.
//!
//! The mutating webhook adds the request for a branch interface to each pod that a policy selects. It is skipped when it
//! is down, so that it holds up no namespace that has no policy. In the others it marks the pods that need no branch, and
//! an [`admission_policy`] refuses a pod that has neither the request nor the mark.
//!
//! Two validating webhooks refuse a forged interface annotation and a forged mark. They are asked only about pods that
//! have one, so they can fail closed. [`MissingBranchAudit`] reports the pods that a policy came to select later.

mod admission_policy;
mod configuration;
mod decide;
mod missing_branch;
mod server;
#[cfg(test)]
mod tests;

pub use admission_policy::admission_policy;
pub use configuration::{Endpoint, configurations};
pub use missing_branch::MissingBranchAudit;
pub use server::Webhooks;

/// On a pod that the webhook found to need no branch interface, in a namespace that has a policy.
pub const REVIEWED_ANNOTATION: &str = "solopod.io/security-groups-reviewed";

const MUTATE_PATH: &str = "/mutate-v1-pod";
const VALIDATE_PATH: &str = "/validate-v1-pod";
const CONFIRM_PATH: &str = "/confirm-v1-pod";
const MIRROR_ANNOTATION: &str = "kubernetes.io/config.mirror";
