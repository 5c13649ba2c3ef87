//! Value types that all modules share. The crate root exports them.

pub(crate) mod check_result;
pub(crate) mod clock;
pub(crate) mod gauge_guard;
pub(crate) mod human_duration;
pub(crate) mod ids;
pub(crate) mod node_condition;
pub(crate) mod node_name;
pub(crate) mod provider_id;
pub(crate) mod quantity;
pub(crate) mod virtual_node;
