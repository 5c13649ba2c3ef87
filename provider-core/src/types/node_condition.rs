//! Reading a Node's conditions.

use k8s_openapi::api::core::v1::{Node, NodeCondition};

/// The node's `Ready` condition, if that is true.
pub fn ready_condition(node: &Node) -> Option<&NodeCondition> {
    let conditions = node.status.as_ref()?.conditions.as_ref()?;
    conditions.iter().find(|condition| condition.type_ == "Ready" && condition.status == "True")
}
