//! Builds and runs the parts of the branch interface job.

use std::sync::Arc;

use kube::Client;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;
use provider_core::events::Recorder;
use provider_core::node::{NodeManager, NodeManagerHandle, RequestingPods, ResourceProvider};
use provider_core::{Clock, GroupSource, WorkQueue};

use super::allocator::Allocator;
use super::delete_queue::DeleteQueue;
use super::describe::DescribeBatcher;
use super::installation::Installation;
use super::limits::BranchLimits;
use super::orphans::OrphanCollector;
use super::provider::BranchProvider;
use super::reconcile::Reconciler;
use super::settings::BranchSettings;
use super::tags::Owner;
use super::trunk::TrunkAttacher;
use super::trunk_cache::TrunkCache;
use crate::ec2::InterfaceApi;
use crate::vpc_cni::VpcCniSelector;

/// Gives managed nodes a trunk, and their pods branches. Run one in a cluster at a time.
///
/// A node is managed while it has the label `vpc.amazonaws.com/has-trunk-attached`, or its `CNINode` has the feature
/// `SecurityGroupsForPods`.
pub struct BranchController {
    manager: NodeManager,
    provider: Arc<BranchProvider>,
    orphans: OrphanCollector,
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
        let (describe, trunks) = (Arc::new(DescribeBatcher::new(ec2.clone())), Arc::<TrunkCache>::default());
        let manager = NodeManager::new(client.clone(), describe.clone(), recorder.clone(), settings.manager());
        let manager = manager.node_selector(VpcCniSelector::new(client.clone()));
        let (operations, leaks) = (manager.handle().operations(), Counter::default());
        let deletions = Arc::new(DeleteQueue {
            ec2: ec2.clone(),
            trunks: trunks.clone(),
            operations: operations.clone(),
            poll_interval: settings.reconcile_interval.0,
            queue: WorkQueue::default(),
            depth: Gauge::default(),
        });
        let orphans = OrphanCollector {
            installation: Installation::new(ec2.clone(), owner.clone()),
            trunks: trunks.clone(),
            operations: operations.clone(),
            leaks: leaks.clone(),
            cool_down: settings.cool_down.0,
            interval: settings.sweep_interval.0,
        };
        let common = (ec2, recorder, owner);
        let (ec2, recorder, owner) = common.clone();
        let attacher = TrunkAttacher { ec2, describe: describe.clone(), recorder, owner, clock };
        let (ec2, recorder, owner) = common.clone();
        let reconciler = Reconciler {
            ec2,
            describe: describe.clone(),
            recorder,
            owner,
            trunks: trunks.clone(),
            deletions: deletions.clone(),
            leaks,
        };
        let (ec2, recorder, owner) = common;
        let allocator = Allocator {
            client,
            ec2,
            groups,
            recorder,
            owner,
            operations,
            trunks: trunks.clone(),
            deletions: deletions.clone(),
        };
        let limits = BranchLimits::new(&settings.branch_limits);
        let provider =
            Arc::new(BranchProvider { settings, limits, describe, trunks, attacher, allocator, reconciler, deletions });
        Self { manager: manager.provider(provider.clone()), provider, orphans }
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
        let (nodes, provider) = (self.manager.handle(), &self.provider);
        let mut policy_changes = provider.allocator.groups.changes();
        let background = async {
            let pods: RequestingPods = nodes.pods().await;
            let follow_policies = async {
                while policy_changes.changed().await.is_ok() {
                    pods.retry_all();
                }
            };
            tokio::join!(provider.deletions.run(&pods), self.orphans.run(&pods), follow_policies);
        };
        tokio::join!(Box::pin(self.manager.run()), Box::pin(provider.describe.run()), Box::pin(background));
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
        registry.register("leaked_interfaces", help, self.provider.reconciler.leaks.clone());
        let help = "Branch interfaces that are cooling down or being deleted";
        registry.register("branch_delete_queue_depth", help, self.provider.deletions.depth.clone());
        let help = "Pods whose branch interface someone else has deleted";
        registry.register("pods_missing_branch_interface", help, self.provider.trunks.missing_branches.clone());
    }
}
