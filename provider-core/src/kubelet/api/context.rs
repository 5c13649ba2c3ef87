//! What the request handlers share.

use super::pods::NodePods;
use super::stats::collector::Collector;
use super::upgrade::Upgrades;
use crate::Clock;

pub(super) struct ApiContext {
    pub pods: NodePods,
    pub upgrades: Upgrades,
    pub usage: Collector,
    pub clock: Clock,
}
