//! What the parts of the branch interface job work with.

use std::sync::Arc;

use kube::Client;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::gauge::Gauge;
use provider_core::events::Recorder;
use provider_core::node::{ManagedNode, OperationMetrics};
use provider_core::{Clock, EniId, GroupSource, InstanceId, WorkQueue};

use super::describe::DescribeBatcher;
use super::settings::BranchSettings;
use super::tags::Owner;
use super::trunk_cache::TrunkCache;
use crate::ec2::InterfaceApi;

pub(super) struct Context {
    pub(super) client: Client,
    pub(super) ec2: Arc<dyn InterfaceApi>,
    pub(super) describe: Arc<DescribeBatcher>,
    pub(super) groups: Arc<dyn GroupSource>,
    pub(super) recorder: Recorder,
    pub(super) clock: Clock,
    pub(super) owner: Owner,
    pub(super) settings: BranchSettings,
    pub(super) trunks: TrunkCache,
    pub(super) deletions: WorkQueue<(InstanceId, EniId)>,
    pub(super) deletion_depth: Gauge,
    pub(super) operations: OperationMetrics,
    pub(super) leaks: Counter,
}

impl Context {
    pub(super) fn queue_deletion(&self, node: &ManagedNode, ids: &[EniId]) {
        ids.iter().for_each(|id| self.deletions.add((node.instance.id.clone(), id.clone())));
    }
}
