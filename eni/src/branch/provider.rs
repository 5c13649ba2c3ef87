//! The `ResourceProvider` of `vpc.amazonaws.com/pod-eni`.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use k8s_openapi::api::core::v1::{ObjectReference, Pod};
use kube::Client;
use parking_lot::Mutex;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::gauge::Gauge;
use provider_core::events::{Cause, EventKind, Recorder};
use provider_core::node::{
    Detail, InstanceDetails, ManagedNode, OperationMetrics, Platform, Reconciled, ResourceError, ResourceProvider,
    Support,
};
use provider_core::{Clock, EniId, GroupSource, InstanceId, PodUid, WorkQueue};
use serde_json::Value;
use tokio::time::Instant;

use super::directory::Directory;
use super::ledger::Ledger;
use super::limits::branch_limit;
use super::{BranchSettings, Owner, annotation};
use crate::ec2::{Interface, InterfaceApi};
use crate::{POD_ENI_RESOURCE, VlanId};

/// The ledgers are locked for microseconds at a time.
const LOCK_LIMIT: Duration = Duration::from_secs(5);

pub(super) struct BranchProvider {
    pub(super) client: Client,
    pub(super) ec2: Arc<dyn InterfaceApi>,
    pub(super) directory: Arc<Directory>,
    pub(super) groups: Arc<dyn GroupSource>,
    pub(super) recorder: Recorder,
    pub(super) clock: Clock,
    pub(super) owner: Owner,
    pub(super) settings: BranchSettings,
    pub(super) ledgers: Mutex<BTreeMap<InstanceId, Ledger>>,
    pub(super) deletions: WorkQueue<(InstanceId, EniId)>,
    pub(super) operations: OperationMetrics,
    pub(super) leaks: Counter,
    pub(super) deletion_depth: Gauge,
    pub(super) missing_branches: Gauge,
}

impl BranchProvider {
    pub(super) fn ledger<T>(
        &self,
        node: &ManagedNode,
        work: impl FnOnce(&mut Ledger) -> T,
    ) -> Result<T, ResourceError> {
        let mut ledgers = self.ledgers.lock();
        ledgers.get_mut(&node.instance.id).map(work).ok_or_else(|| ResourceError::other("the node has no trunk"))
    }

    pub(super) fn record(&self, object: &ObjectReference, kind: EventKind, reason: &str, message: String) {
        self.recorder.record(object.clone(), kind, Cause::new(reason, message));
    }

    pub(super) fn end_of_cool_down(&self) -> Instant {
        Instant::now() + self.settings.cool_down.0
    }

    fn limit(&self, instance: &InstanceDetails) -> Option<u16> {
        branch_limit(&instance.instance_type, &self.settings.branch_limits).map(|limit| limit.min(VlanId::COUNT))
    }

    /// Compares a listing that began at `asked` with the node's pods, and tells how many branches had leaked.
    async fn take_stock(
        &self,
        node: &ManagedNode,
        mut listing: Vec<Interface>,
        asked: Instant,
    ) -> Result<usize, ResourceError> {
        let earlier_pods = node.pods();
        let unlisted =
            annotation::by_interface(&earlier_pods).into_keys().filter(|id| listing.iter().all(|it| it.id != *id));
        listing.extend(self.directory.find_interfaces(unlisted.collect()).await?);
        let (leaked, has_more_room, drift) = self.ledger(node, |ledger| {
            // The pods are read under the lock, so no branch here is newer than they are.
            let (pods, free_before) = (node.pods(), ledger.free_slots());
            ledger.observe_listing(&listing, &pods);
            let drift = ledger.observe_drift(&listing, &earlier_pods, asked, &self.owner);
            (ledger.observe_pods(&pods, self.end_of_cool_down()), ledger.free_slots() > free_before, drift)
        })?;
        if has_more_room {
            node.retry_pods();
        }
        self.leaks.inc_by(leaked.len() as u64);
        self.queue_deletions(node, &leaked);
        self.count_missing_branches();
        self.undo_drift(node, drift).await;
        Ok(leaked.len())
    }

    fn count_missing_branches(&self) {
        let ledgers = self.ledgers.lock();
        let counts = ledgers.values().filter(|ledger| !ledger.is_retired).map(|ledger| ledger.missing_branch.len());
        self.missing_branches.set(counts.sum::<usize>() as i64);
    }

    async fn has_trunk(&self, node: &ManagedNode, listing: &[Interface]) -> Result<bool, ResourceError> {
        let trunk = self.ledger(node, |ledger| ledger.trunk.clone())?;
        if listing.iter().any(|interface| interface.id == trunk && interface.attachment.is_some()) {
            return Ok(true);
        }
        let instance = self.directory.find_instance(&node.instance.id).await?;
        Ok(instance.and_then(|instance| instance.trunk).is_some_and(|(id, _)| id == trunk))
    }
}

#[async_trait]
impl ResourceProvider for BranchProvider {
    fn resource(&self) -> &'static str {
        POD_ENI_RESOURCE
    }

    fn supports(&self, instance: &InstanceDetails) -> Support {
        match self.limit(instance) {
            _ if instance.platform != Platform::Linux || !instance.is_nitro => Support::No,
            None => Support::UnknownType,
            Some(0) => Support::No,
            Some(_) => Support::Yes,
        }
    }

    async fn initialise(&self, node: &ManagedNode) -> Result<(), ResourceError> {
        let (id, asked) = (&node.instance.id, Instant::now());
        let listing = self.directory.interfaces(id).await?;
        let trunk = self.ensure_trunk(node, &listing).await?;
        {
            let mut ledgers = self.ledgers.lock();
            let limit = self.limit(&node.instance).unwrap_or(0);
            let ledger = ledgers.entry(id.clone()).or_insert_with(|| Ledger::new(node.clone(), trunk.clone(), limit));
            if ledger.node.name != node.name && !ledger.is_retired {
                return Err(ResourceError::other(format!("the node {} has the instance {id} too", ledger.node.name)));
            }
            (ledger.node, ledger.trunk, ledger.is_retired) = (node.clone(), trunk, false);
        }
        self.take_stock(node, listing, asked).await.map(drop)
    }

    async fn update(&self, node: &ManagedNode) -> Result<(), ResourceError> {
        self.ledger(node, |ledger| ledger.node = node.clone())
    }

    /// The trunk stays, and goes with its instance. Each branch stays for as long as its pod does.
    async fn deinitialise(&self, node: &ManagedNode) -> Result<(), ResourceError> {
        let branches = self.ledger(node, |ledger| {
            ledger.is_retired = true;
            ledger.branches.keys().cloned().collect::<Vec<_>>()
        });
        self.queue_deletions(node, &branches.unwrap_or_default());
        self.drop_if_spent(&node.instance.id);
        self.count_missing_branches();
        Ok(())
    }

    fn capacity(&self, node: &ManagedNode) -> u32 {
        self.limit(&node.instance).unwrap_or(0).into()
    }

    async fn allocate(&self, node: &ManagedNode, pod: &Pod, count: u32) -> Result<(), ResourceError> {
        self.serve_pod(node, pod, count as usize).await
    }

    async fn release(&self, node: &ManagedNode, pod: &PodUid) -> Result<(), ResourceError> {
        let doomed = self.ledger(node, |ledger| ledger.release(pod, self.end_of_cool_down()))?;
        if doomed.is_empty() {
            // Its annotation alone may have held a slot.
            node.retry_pods();
        }
        self.queue_deletions(node, &doomed);
        if self.missing_branches.get() > 0 {
            self.count_missing_branches();
        }
        Ok(())
    }

    async fn reconcile(&self, node: &ManagedNode) -> Result<Reconciled, ResourceError> {
        let asked = Instant::now();
        let listing = self.directory.routine_interfaces(&node.instance.id).await?;
        let has_trunk = self.has_trunk(node, &listing).await?;
        Ok(match self.take_stock(node, listing, asked).await? {
            _ if !has_trunk => Reconciled::Lost,
            0 => Reconciled::Clean,
            _ => Reconciled::Leaked,
        })
    }

    fn introspect(&self, node: &ManagedNode, detail: Detail) -> Value {
        self.ledger(node, |ledger| ledger.introspect(detail)).unwrap_or_default()
    }

    fn health(&self) -> Result<(), ResourceError> {
        if self.deletions.longest_running() > self.settings.manager().stuck_after {
            return Err(ResourceError::other("the deletion of a branch is stuck"));
        }
        self.ledgers.try_lock_for(LOCK_LIMIT).map(drop).ok_or_else(|| ResourceError::other("the trunks' lock is stuck"))
    }
}
