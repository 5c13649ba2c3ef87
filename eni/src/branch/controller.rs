//! The whole job, put together.

use std::sync::Arc;

use kube::Client;
use prometheus_client::registry::Registry;
use provider_core::events::Recorder;
use provider_core::node::{NodeManager, NodeManagerHandle, RequestingPods, ResourceProvider};
use provider_core::{Clock, GroupSource};

use super::directory::Directory;
use super::provider::BranchProvider;
use super::{BranchSettings, Owner};
use crate::ec2::InterfaceApi;

/// Gives managed nodes a trunk, and their pods branches. Run one in a cluster at a time.
pub struct BranchController {
    manager: NodeManager,
    provider: Arc<BranchProvider>,
}

/// Looks into a [`BranchController`] from outside.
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
        let directory = Arc::new(Directory::new(ec2.clone()));
        let manager = NodeManager::new(client.clone(), directory.clone(), recorder.clone(), settings.manager());
        let (ledgers, deletions, leaks, deletion_depth, missing_branches) = Default::default();
        let operations = manager.handle().operations();
        let provider = Arc::new(BranchProvider {
            client,
            ec2,
            directory,
            groups,
            recorder,
            clock,
            owner,
            settings,
            ledgers,
            deletions,
            operations,
            leaks,
            deletion_depth,
            missing_branches,
        });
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
        let (nodes, provider) = (self.manager.handle(), &self.provider);
        let mut policy_changes = provider.groups.changes();
        let background = async {
            let pods: RequestingPods = nodes.pods().await;
            let follow_policies = async {
                while policy_changes.changed().await.is_ok() {
                    pods.retry_all();
                }
            };
            tokio::join!(provider.run_deletions(&pods), provider.run_sweeps(&pods), follow_policies);
        };
        tokio::join!(Box::pin(self.manager.run()), Box::pin(provider.directory.run()), Box::pin(background));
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
        let help = "Trunk and branch interfaces that a reconciliation or a sweep found leaked";
        registry.register("leaked_interfaces", help, self.provider.leaks.clone());
        let help = "Branch interfaces that are cooling down or being deleted";
        registry.register("branch_delete_queue_depth", help, self.provider.deletion_depth.clone());
        let help = "Pods whose branch interface someone else has deleted";
        registry.register("pods_missing_branch_interface", help, self.provider.missing_branches.clone());
    }
}
