//! Models of the instances' agents.

mod calls;
mod machine;

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;

use async_trait::async_trait;
use parking_lot::Mutex;
use testkit::ec2::{self, Hypervisor};
use tokio::time::Instant;

pub use self::calls::ModelAgents;
pub use self::machine::{Break, Machine};
use crate::journal::Invariant;
use crate::sabotage::Sabotage;
use crate::world::World;

/// Every instance that has booted, terminated ones included.
#[derive(Default)]
pub struct Machines(Mutex<BTreeMap<String, Arc<Mutex<Machine>>>>);

impl Machines {
    pub fn read<T>(&self, id: &str, look: impl FnOnce(&Machine) -> T) -> Option<T> {
        let machine = self.0.lock().get(id).cloned()?;
        Some(look(&machine.lock()))
    }

    /// The ids of those that are on and pass the test.
    pub fn find(&self, test: impl Fn(&Machine) -> bool) -> Vec<String> {
        self.find_besides("", test)
    }

    /// Like `find`, for a caller that is in the middle of changing the machine `own`.
    pub fn find_besides(&self, own: &str, test: impl Fn(&Machine) -> bool) -> Vec<String> {
        let all = self.0.lock();
        let passes = |machine: &Machine| machine.is_on && test(machine);
        all.iter().filter(|(id, machine)| *id != own && passes(&machine.lock())).map(|(id, _)| id.clone()).collect()
    }

    fn at(&self, ip: IpAddr) -> Option<String> {
        self.find(|machine| machine.address.ip() == ip).pop()
    }
}

/// Changes a machine, and has it do whatever follows, now and later.
pub fn change<T>(world: &Arc<World>, id: &str, act: impl FnOnce(&mut Machine) -> T) -> T {
    let machine = world.machines.0.lock()[id].clone();
    let mut machine = machine.lock();
    let result = act(&mut machine);
    if let Some(time) = machine.advance(world).filter(|time| machine.alarm.replace(*time) != Some(*time)) {
        wake_at(world, id.to_owned(), time);
    }
    result
}

fn wake_at(world: &Arc<World>, id: String, time: Instant) {
    world.after(time - Instant::now(), move |world| change(world, &id, |_| ()));
}

/// Switches machines on and off as the simulated EC2 says.
pub struct Power(pub Arc<World>);

#[async_trait]
impl Hypervisor for Power {
    async fn boot(&self, booted: &ec2::Machine) -> anyhow::Result<()> {
        let (world, id) = (&self.0, &booted.instance_id);
        world.journal.note("machine", format_args!("{id} boots at {}", booted.private_ip));
        let mut all = world.machines.0.lock();
        if !all.contains_key(id) {
            if all.values().any(|earlier| earlier.lock().address.ip() == booted.private_ip) {
                world.journal.count("a recycled address");
            }
            all.insert(
                id.clone(),
                Arc::new(Mutex::new(Machine::new(
                    id.clone(),
                    (booted.private_ip, booted.agent_port().unwrap()).into(),
                ))),
            );
        }
        drop(all);
        let delay = world.dice.millis(0..4000);
        change(world, id, |machine| {
            (machine.is_on, machine.agent_back_at) = (true, Instant::now() + delay);
            machine.downtime += delay;
        });
        Ok(())
    }

    async fn attach_volume(&self, id: &str, volume: &ec2::Volume) {
        change(&self.0, id, |machine| machine.devices.insert(volume.id.clone()));
        if self.0.suffers(Sabotage::VolumesEndWithInstances) {
            self.0.ec2.delete_on_termination(&volume.id).unwrap();
        }
    }

    async fn detach_volume(&self, id: &str, volume: &str) -> bool {
        let world = &self.0;
        change(world, id, |machine| {
            // EC2 may leave it attached, or may not.
            if machine.mounted.contains(volume) {
                world
                    .journal
                    .violate(Invariant::UnmountBeforeDetach, format_args!("{id} loses {volume} while mounted"));
            }
            machine.devices.remove(volume);
        });
        true
    }

    async fn power_off(&self, id: &str) {
        self.0.journal.note("machine", format_args!("{id} is off"));
        change(&self.0, id, |machine| machine.power_off(&self.0));
    }

    async fn terminate(&self, id: &str) {
        // An instance runs on for a while after EC2 has begun to show it as shutting down.
        tokio::time::sleep(self.0.dice.millis(0..5000)).await;
        self.power_off(id).await;
    }
}
