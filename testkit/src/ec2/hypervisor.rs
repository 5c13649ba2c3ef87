//! The hook through which a host makes simulated instances real.

use std::net::Ipv4Addr;

use async_trait::async_trait;
use bytes::Bytes;

use super::Volume;

/// What a [`Hypervisor`] needs to boot an instance.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Machine {
    /// The instance's id.
    pub instance_id: String,
    /// Its private address, which it keeps until it is terminated.
    pub private_ip: Ipv4Addr,
    /// The image it was launched from.
    pub image_id: String,
    /// Its instance type.
    pub instance_type: String,
    /// The memory of that type.
    pub memory_mib: u32,
    /// Its user data, decoded.
    pub user_data: Bytes,
    /// False after a stop or a reboot, when EC2 would not run the user data again.
    pub first_boot: bool,
}

/// Runs something for each launched instance. See [`Simulator::host`](super::Simulator::host).
///
/// Calls for one instance come one at a time and in order; calls for different instances overlap.
#[async_trait]
pub trait Hypervisor: Send + Sync + 'static {
    /// The instance has turned `running`. An error terminates it with `Server.InternalError`.
    async fn boot(&self, machine: &Machine) -> anyhow::Result<()>;

    /// Asks the operating system to shut down, and returns when it has or its time is up. As on EC2, a stop, a reboot
    /// and a termination begin with this, but a hardware failure does not. By default it does nothing.
    async fn shut_down(&self, _instance_id: &str) {}

    /// What the instance has written to its console, for `GetConsoleOutput`. By default nothing.
    async fn console_output(&self, _instance_id: &str) -> Vec<u8> {
        Vec::new()
    }

    /// Ends all that runs on the instance and keeps its disk. It stays `stopping` until this returns.
    async fn power_off(&self, instance_id: &str);

    /// Ends all that runs on the instance, if anything does, and discards its disk. It stays `shutting-down`, and
    /// keeps its address, until this returns. Not called for an instance that never got to [`boot`](Self::boot).
    async fn terminate(&self, instance_id: &str);

    /// Shows a running instance a volume that did not come with its launch. It is called again after each boot, and
    /// when the volume has grown. By default it does nothing.
    async fn attach_volume(&self, _instance_id: &str, _volume: &Volume) {}

    /// Takes a volume away, unless the instance still has it mounted. It stays `detaching` until this returns true.
    async fn detach_volume(&self, _instance_id: &str, _volume_id: &str) -> bool {
        true
    }

    /// Restarts a running instance. An error terminates it.
    async fn reboot(&self, machine: &Machine) -> anyhow::Result<()> {
        self.power_off(&machine.instance_id).await;
        self.boot(machine).await
    }
}

impl Machine {
    /// The port that its user data would start Solopod's agent with.
    pub fn agent_port(&self) -> Option<u16> {
        let (_, rest) = str::from_utf8(&self.user_data).ok()?.split_once("--port")?;
        rest.split(|character: char| !character.is_ascii_digit()).find(|word| !word.is_empty())?.parse().ok()
    }
}
