//! Security group policies: which pods get which groups.
//!
//! A pod gets the groups of all the policies that select it. If one of those cannot be applied, the answer is an error
//! and never the other policies' groups. [`Policies`] answers from memory, and for a pod that is about to start it first
//! checks with one request that it knows all of the namespace's policies.
//!
//! It lists and watches `securitygrouppolicies`, `serviceaccounts` and the policies' own `customresourcedefinitions`
//! entry. A cluster without that definition has no policies until it is installed.
//!
//! ```no_run
//! # async fn example(client: kube::Client, pod: k8s_openapi::api::core::v1::Pod) {
//! use provider_core::GroupSource;
//! use provider_core::policy::{Policies, PolicySettings};
//!
//! let policies = Policies::new(PolicySettings::default());
//! tokio::select! {
//!     never = policies.run(client, None) => match never {},
//!     groups = policies.groups_for(&pod) => println!("{groups:?}"),
//! }
//! # }
//! ```

mod cache;
mod catch_up;
mod lookup;
mod policies;
mod resource;
mod rule;
mod settings;
mod store;
#[cfg(test)]
mod tests;
mod watches;

#[cfg(any(test, feature = "mock"))]
pub use lookup::MockGroupLookup;
pub use lookup::{GroupLookup, SecurityGroup};
pub use policies::Policies;
pub use resource::{GroupIds, NAMES_ANNOTATION, SecurityGroupPolicy, SecurityGroupPolicySpec, TAGS_ANNOTATION};
pub use settings::{AllowedGroups, PolicySettings};
