//! The labels and custom resources by which the VPC CNI asks for a trunk on a node, and says where its interfaces go.

mod resources;
mod selector;

pub use resources::{CniFeature, CniNode, CniNodeSpec, EniConfig, EniConfigSpec};
pub(crate) use selector::VpcCniSelector;
