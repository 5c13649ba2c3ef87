//! Builds and runs the parts of the branch interface job.

use std::sync::Arc;

use kube::Client;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;
use provider_core::events::Recorder;
use provider_core::node::{NodeManager, NodeManagerHandle, RequestingPods, ResourceProvider};
use provider_core::{Clock, GroupSource, WorkQueue};

use super::context::Context;
use super::describe::DescribeBatcher;
use super::limits::BranchLimits;
use super::provider::BranchProvider;
use super::settings::BranchSettings;
use super::tags::Owner;
use super::trunk_cache::TrunkCache;
use super::{delete_queue, orphans};
use crate::ec2::InterfaceApi;
use crate::vpc_cni::VpcCniSelector;

/// Gives managed nodes a trunk, and their pods branches. Run one in a cluster at a time.
///
/// A node is managed while it has the label `vpc.amazonaws.com/has-trunk-attached`, or its `CNINode` has the feature
/// `SecurityGroupsForPods`.
pub struct BranchController {
    manager: NodeManager,
    provider: Arc<BranchProvider>,
}

/// Reads a [`BranchController`]'s state while it runs.
#[derive(Clone)]
pub struct BranchHandle {
    nodes: NodeManagerHandle,
    provider: Arc<BranchProvider>,
}

impl BranchController {
    /// The caller runs `recorder`, and whatever `groups` needs.
    pub fn new(
        client: Client,
        ec2: Arc<dyn InterfaceApi>,
        groups: Arc<dyn GroupSource>,
        recorder: Recorder,
        clock: Clock,
        owner: Owner,
        settings: BranchSettings,
    ) -> Self {
        let describe = Arc::new(DescribeBatcher::new(ec2.clone()));
        let manager = NodeManager::new(client.clone(), describe.clone(), recorder.clone(), settings.manager());
        let manager = manager.node_selector(VpcCniSelector::new(client.clone()));
        let limits = BranchLimits::new(&settings.branch_limits);
        let context = Context {
            client,
            ec2,
            describe,
            groups,
            recorder,
            clock,
            owner,
            settings,
            trunks: TrunkCache::default(),
            deletions: WorkQueue::default(),
            deletion_depth: Gauge::default(),
            operations: manager.handle().operations(),
            leaks: Counter::default(),
        };
        let provider = Arc::new(BranchProvider { context, limits });
        Self { manager: manager.provider(provider.clone()), provider }
    }

    /// Adds a provider of another resource, which shares the watches and the look-ups of instances.
    #[must_use]
    pub fn provider(self, provider: Arc<dyn ResourceProvider>) -> Self {
        Self { manager: self.manager.provider(provider), ..self }
    }

    /// For health, metrics and introspection.
    pub fn handle(&self) -> BranchHandle {
        BranchHandle { nodes: self.manager.handle(), provider: self.provider.clone() }
    }

    /// Works until it is dropped.
    pub async fn run(self) {
        let (nodes, context) = (self.manager.handle(), &self.provider.context);
        let mut policy_changes = context.groups.changes();
        let background = async {
            let pods: RequestingPods = nodes.pods().await;
            let follow_policies = async {
                while policy_changes.changed().await.is_ok() {
                    pods.retry_all();
                }
            };
            tokio::join!(delete_queue::run(context, &pods), orphans::run(context, &pods), follow_policies);
        };
        tokio::join!(Box::pin(self.manager.run()), Box::pin(context.describe.run()), Box::pin(background));
    }
}

impl BranchHandle {
    /// Readiness, health and introspection.
    pub fn nodes(&self) -> &NodeManagerHandle {
        &self.nodes
    }

    /// Adds the job's metrics to `registry`.
    pub fn register_metrics(&self, registry: &mut Registry) {
        self.nodes.register_metrics(registry);
        let help = "Trunk and branch interfaces that a reconciliation or garbage collection found leaked";
        registry.register("leaked_interfaces", help, self.provider.context.leaks.clone());
        let help = "Branch interfaces that are cooling down or being deleted";
        registry.register("branch_delete_queue_depth", help, self.provider.context.deletion_depth.clone());
        let help = "Pods whose branch interface someone else has deleted";
        registry.register("pods_missing_branch_interface", help, self.provider.context.trunks.missing_branches.clone());
    }
}
