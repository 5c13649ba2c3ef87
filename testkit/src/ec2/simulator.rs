//! The handle through which tests reach the simulator.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use aws_config::SdkConfig;
use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::net::TcpListener;
use tokio::sync::watch;

use super::cloud::Cloud;
use super::wire::ApiError;
use super::{Access, SecurityGroup};
use super::{
    Call, CapacityPool, EventCode, Fault, Host, Hypervisor, Image, Instance, InstanceSeed, Interface, InterfaceSeed,
    Settings, Snapshot, Subnet, Volume, VolumeSeed, front,
};

/// A simulated AWS account. Clones share it.
#[derive(Clone)]
pub struct Simulator {
    cloud: Arc<Mutex<Cloud>>,
    changes: watch::Sender<()>,
    pub(super) hypervisor: Arc<Mutex<Option<Arc<dyn Hypervisor>>>>,
}

/// The simulator refused a change, as EC2 would have.
#[derive(Debug, thiserror::Error)]
#[error(transparent)]
pub struct SimulatorError(#[from] ApiError);

impl Default for Simulator {
    fn default() -> Self {
        Self::new(Settings::default())
    }
}

impl std::fmt::Debug for Simulator {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_struct("Simulator").finish_non_exhaustive()
    }
}

/// Reaching it.
impl Simulator {
    /// An account with what [`account`](super::account) lists. It needs no background task.
    pub fn new(settings: Settings) -> Self {
        Self {
            cloud: Arc::new(Mutex::new(Cloud::new(settings))),
            changes: watch::Sender::new(()),
            hypervisor: Arc::default(),
        }
    }

    /// Settings for EC2, STS and ECR clients that reach the simulator without a socket, so on paused time too.
    pub fn sdk_config(&self) -> SdkConfig {
        front::in_process_config(self.clone())
    }

    /// An EC2 client made from [`sdk_config`](Self::sdk_config).
    pub fn client(&self) -> aws_sdk_ec2::Client {
        aws_sdk_ec2::Client::new(&self.sdk_config())
    }

    /// Serves EC2, STS's `GetCallerIdentity` and ECR's `GetAuthorizationToken` over HTTP until dropped.
    /// [`sdk_config_for`](super::sdk_config_for) gives settings for its clients.
    pub fn serve(&self, listener: TcpListener) -> impl Future<Output = io::Result<()>> + Send + use<> {
        front::serve_api(self.clone(), listener)
    }

    /// Serves the instance metadata service until dropped. It knows each instance by its source address.
    pub fn serve_metadata(&self, listener: TcpListener) -> impl Future<Output = io::Result<()>> + Send + use<> {
        front::serve_metadata(self.clone(), listener)
    }

    /// Has `hypervisor` run each instance that boots from this call on, until the future is dropped.
    /// The future never ends. Use one hypervisor at a time.
    pub fn host(&self, hypervisor: Arc<dyn Hypervisor>) -> impl Future<Output = ()> + Send + use<> {
        front::host(self.clone(), hypervisor)
    }
}

/// Changing how it behaves.
impl Simulator {
    /// Changes the settings. Changes already under way keep their delays.
    pub fn configure(&self, change: impl FnOnce(&mut Settings)) {
        self.write(|cloud| change(&mut cloud.settings));
    }

    /// Gives ECR the images of `registry`, which must be served at `address`.
    pub fn serve_ecr_from(&self, registry: crate::registry::Registry, address: std::net::SocketAddr) {
        self.write(|cloud| cloud.ecr = Some((registry, address)));
    }

    /// The dollars that the launched instances, their disks and the allocated hosts have cost so far.
    pub fn billed(&self) -> f64 {
        self.bill().values().sum()
    }

    /// The same for each resource, by its id.
    pub fn bill(&self) -> std::collections::BTreeMap<String, f64> {
        self.read(|cloud| cloud.bill())
    }

    /// Adds a fault. Where several would hit one call, the oldest does.
    pub fn inject(&self, fault: Fault) {
        self.write(|cloud| cloud.faults.add(fault));
    }

    /// Removes all faults.
    pub fn clear_faults(&self) {
        self.write(|cloud| cloud.faults.clear());
    }

    /// Limits how many instances (or dedicated hosts) can be up in `pool` at once. `Some(0)` sells it out, and `None`
    /// lifts the limit. Instances that are already up stay.
    pub fn set_capacity(&self, pool: CapacityPool, limit: Option<u32>) {
        self.write(|cloud| match limit {
            Some(limit) => cloud.capacity.insert(pool, limit),
            None => cloud.capacity.remove(&pool),
        });
    }

    /// Limits how many addresses of a subnet can be in use at once. `Some(0)` makes it full.
    ///
    /// # Errors
    /// If there is no such subnet.
    pub fn set_address_limit(&self, subnet_id: &str, limit: Option<u32>) -> Result<(), SimulatorError> {
        Ok(self.write(|cloud| cloud.set_address_limit(subnet_id, limit))?)
    }
}

/// Acting from outside the API. None of this is throttled, limited by quota, hidden or logged.
impl Simulator {
    /// Terminates an instance with the reason `Server.InternalError`.
    ///
    /// # Errors
    /// If there is no such instance.
    pub fn kill(&self, instance_id: &str) -> Result<(), SimulatorError> {
        Ok(self.write(|cloud| cloud.kill(instance_id))?)
    }

    /// Reboots a running instance. As on EC2, its state does not change.
    ///
    /// # Errors
    /// If there is no such running instance.
    pub fn reboot(&self, instance_id: &str) -> Result<(), SimulatorError> {
        Ok(self.write(|cloud| cloud.reboot(instance_id))?)
    }

    /// Acts as if a running instance's operating system shut down: it stops or terminates, as its launch asked.
    ///
    /// # Errors
    /// If there is no such running instance.
    pub fn shut_down(&self, instance_id: &str) -> Result<(), SimulatorError> {
        Ok(self.write(|cloud| cloud.shut_down(instance_id))?)
    }

    /// Posts an interruption notice in a Spot instance's metadata, and terminates it two minutes later.
    ///
    /// # Errors
    /// If there is no such Spot instance.
    pub fn interrupt_spot(&self, instance_id: &str) -> Result<(), SimulatorError> {
        Ok(self.write(|cloud| cloud.interrupt_spot(instance_id))?)
    }

    /// Posts a rebalance recommendation in a Spot instance's metadata.
    ///
    /// # Errors
    /// If there is no such Spot instance.
    pub fn recommend_rebalance(&self, instance_id: &str) -> Result<(), SimulatorError> {
        Ok(self.write(|cloud| cloud.recommend_rebalance(instance_id))?)
    }

    /// Posts a scheduled event in an instance's metadata, in place of any other, and carries it out `after` this long.
    ///
    /// # Errors
    /// If there is no such instance.
    pub fn schedule_event(&self, instance_id: &str, code: EventCode, after: Duration) -> Result<(), SimulatorError> {
        Ok(self.write(|cloud| cloud.schedule_event(instance_id, code, after))?)
    }

    /// Adds a running instance, such as a worker node, that no hypervisor hears of.
    ///
    /// # Errors
    /// If EC2 would refuse it, as for an unknown type or a full subnet.
    pub fn add_instance(&self, seed: InstanceSeed) -> Result<Instance, SimulatorError> {
        Ok(self.write(|cloud| cloud.seed_instance(seed))?)
    }

    /// Adds a network interface.
    ///
    /// # Errors
    /// If EC2 would refuse it, as for an unknown or full subnet.
    pub fn add_interface(&self, seed: InterfaceSeed) -> Result<Interface, SimulatorError> {
        Ok(self.write(|cloud| cloud.seed_interface(seed))?)
    }

    /// Adds a dedicated host, allocated just now and with auto-placement off.
    ///
    /// # Errors
    /// If EC2 would refuse it, as for an unknown type.
    pub fn add_host(&self, instance_type: &str, zone: &str, tags: &[(&str, &str)]) -> Result<Host, SimulatorError> {
        let tags = tags.iter().map(|&(key, value)| (key.to_owned(), value.to_owned())).collect();
        Ok(self.write(|cloud| cloud.seed_host(instance_type, zone, tags))?)
    }

    /// Adds an available volume.
    ///
    /// # Errors
    /// If EC2 would refuse it, as for an unknown zone.
    pub fn add_volume(&self, seed: VolumeSeed) -> Result<Volume, SimulatorError> {
        Ok(self.write(|cloud| cloud.add_volume(seed))?)
    }

    /// Makes a volume larger.
    ///
    /// # Errors
    /// If there is no such volume, or it is larger already.
    pub fn grow_volume(&self, id: &str, size_gib: u32) -> Result<(), SimulatorError> {
        Ok(self.write(|cloud| cloud.grow_volume(id, size_gib))?)
    }

    /// Deletes a volume, if it exists.
    ///
    /// # Errors
    /// If it is attached.
    pub fn delete_volume(&self, id: &str) -> Result<(), SimulatorError> {
        Ok(self.write(|cloud| if cloud.all.volumes.contains_key(id) { cloud.delete_volume(id) } else { Ok(()) })?)
    }

    /// Has an attached volume deleted with its instance, as `ModifyInstanceAttribute` can.
    ///
    /// # Errors
    /// If there is no such volume.
    pub fn delete_on_termination(&self, id: &str) -> Result<(), SimulatorError> {
        Ok(self.write(|cloud| cloud.get_mut::<Volume>(id).map(|volume| volume.spec.delete_on_termination = true))?)
    }

    /// Adds a subnet.
    ///
    /// # Errors
    /// If its id or range is taken.
    pub fn add_subnet(&self, subnet: Subnet) -> Result<(), SimulatorError> {
        Ok(self.write(|cloud| cloud.add_subnet(subnet))?)
    }

    /// Adds or replaces a security group.
    pub fn add_group(&self, group: SecurityGroup) {
        self.write(|cloud| cloud.all.groups.insert(group.id.clone(), group));
    }

    /// Adds or replaces an image.
    pub fn add_image(&self, image: Image) {
        self.write(|cloud| cloud.all.images.insert(image.id.clone(), image));
    }

    /// Marks a resource as someone else's; an instance takes its interfaces and volumes along.
    /// See [`foreign_writes`](Self::foreign_writes).
    pub fn mark_foreign(&self, id: &str) {
        self.write(|cloud| cloud.mark_foreign(id));
    }
}

/// Looking at it.
impl Simulator {
    /// The simulator's wall time.
    pub fn now(&self) -> Timestamp {
        self.read(|cloud| cloud.wall_time())
    }

    /// A copy of all resources.
    pub fn snapshot(&self) -> Snapshot {
        self.read(|cloud| cloud.all.clone())
    }

    /// A copy of one instance.
    pub fn instance(&self, id: &str) -> Option<Instance> {
        self.read(|cloud| cloud.all.instances.get(id).cloned())
    }

    /// Waits until `condition` holds. It must not call the simulator.
    pub async fn wait_until(&self, mut condition: impl FnMut(&Snapshot) -> bool) {
        self.wait_for(|cloud| condition(&cloud.all).then_some(())).await;
    }

    /// The latest 10,000 calls, oldest first.
    pub fn calls(&self) -> Vec<Call> {
        self.read(|cloud| cloud.log.recent.iter().cloned().collect())
    }

    /// What IAM would have had to allow for the calls that succeeded, each once, and up to 10,000.
    pub fn accesses(&self) -> Vec<Access> {
        self.read(|cloud| cloud.log.accesses.iter().cloned().collect())
    }

    /// How often each action was called, failed calls included.
    pub fn call_counts(&self) -> BTreeMap<String, u64> {
        self.read(|cloud| cloud.log.counts.clone())
    }

    /// How often one action was called, failed calls included.
    pub fn call_count(&self, action: &str) -> u64 {
        self.read(|cloud| cloud.log.counts.get(action).copied().unwrap_or(0))
    }

    /// The first 10,000 calls that tried to change a resource marked foreign, whether or not they succeeded.
    pub fn foreign_writes(&self) -> Vec<Call> {
        self.read(|cloud| cloud.log.foreign_writes.clone())
    }
}

impl Simulator {
    /// Looks at the account as it is now. Whatever has come due happens first; waiters have their own timer for that.
    pub(super) fn read<T>(&self, look: impl FnOnce(&mut Cloud) -> T) -> T {
        let mut cloud = self.cloud.lock();
        cloud.catch_up();
        look(&mut cloud)
    }

    pub(super) fn write<T>(&self, change: impl FnOnce(&mut Cloud) -> T) -> T {
        let result = self.read(change);
        self.changes.send_replace(());
        result
    }

    /// Tries `look` after each change and each timer, until it finds something.
    pub(super) async fn wait_for<T>(&self, mut look: impl FnMut(&mut Cloud) -> Option<T>) -> T {
        let mut changes = self.changes.subscribe();
        loop {
            match self.read(|cloud| look(cloud).ok_or_else(|| cloud.next_timer())) {
                Ok(found) => return found,
                Err(Some(timer)) => drop(tokio::time::timeout_at(timer, changes.changed()).await),
                Err(None) => drop(changes.changed().await),
            }
        }
    }
}
