//! What goes wrong.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use testkit::ec2::{CapacityPool, Fault, InstanceState, Market, Settings, account};
use tokio::time::Instant;

use crate::agents::{self, Break, Machine};
use crate::controller::Controllers;
use crate::workload::Workload;
use crate::world::{Weather, World};
use crate::{edits, scheduler, workers};

/// No fault lasts longer, apart from those that are for good.
pub const LONGEST_SPELL: Duration = Duration::from_secs(40);
const FOR_GOOD: Duration = Duration::from_hours(1000);

macro_rules! mishaps {
    ($($name:ident),* $(,)?) => {
        #[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
        pub enum Mishap { $($name),* }

        impl Mishap {
            pub const ALL: &[Self] = &[$(Self::$name),*];
        }
    };
}

mishaps! {
    ControllerCrash, ControllersOverlap, SlowNetwork,
    ApiOutage, ApiLosesReplies, WatchesExpire, WatchesLag, ApiShortPages,
    Ec2Outage, Ec2LosesReplies, Ec2Throttles, Ec2HidesNewResources, Ec2EmptyPages, DoomedLaunch,
    SoldOut, SubnetFull, QuotaReached,
    InstanceKilled, InstanceShutsDown, InstanceReboots, InstanceHangs, SpotInterruption,
    AgentRestart, AgentsLoseReplies, Partition, WorkerReplaced, PodBurst, PodFailedFromOutside,
    SettingsEdited, TagEdited, GroupsEdited, CallsDenied, NodeDeleted,
}

pub struct Chaos {
    pub world: Arc<World>,
    pub controllers: Arc<Controllers>,
    pub workload: Workload,
}

impl Chaos {
    pub fn strike(&self, mishap: Mishap) {
        let World { dice, ec2, journal, api, .. } = &*self.world;
        let length = dice.millis(1..dice.one_of([3000, 15_000, LONGEST_SPELL.as_millis() as u64]));
        journal.note("fault", format_args!("{mishap:?} ({length:?})"));
        journal.count(format_args!("{mishap:?}"));
        match mishap {
            Mishap::ControllerCrash => match dice.pick(self.controllers.living()) {
                Some(wire) if dice.chance(0.2) => wire.kill("between calls"),
                Some(wire) => wire.light_fuse(dice.number(0..30)),
                None => {}
            },
            Mishap::ControllersOverlap => {
                if let [old] = &self.controllers.living()[..] {
                    let (old, length) = (old.clone(), dice.millis(100..8000));
                    self.world.history.lock().overlaps.push(Instant::now()..Instant::now() + length);
                    self.controllers.start();
                    self.world.after(length, move |_| old.kill("after an overlap"));
                }
            }
            Mishap::SlowNetwork => self.spell(length, |weather| &mut weather.slow_network),

            Mishap::ApiOutage => {
                self.spell(length, |weather| &mut weather.api_outage);
                api.break_watches();
                if dice.chance(0.5) {
                    self.world.after(length, |world| world.api.expire_watches());
                }
            }
            Mishap::ApiLosesReplies => self.spell(length, |weather| &mut weather.api_loses_replies),
            Mishap::WatchesExpire => api.expire_watches(),
            Mishap::WatchesLag => self.spell(length, |weather| &mut weather.watches_lag),
            Mishap::ApiShortPages => self.spell(LONGEST_SPELL, |weather| &mut weather.short_pages),

            Mishap::Ec2Outage => {
                self.ec2_spell(length.min(LONGEST_SPELL / 3), |settings, is_on| settings.outage = is_on)
            }
            Mishap::Ec2LosesReplies => {
                let kinds =
                    [Fault::lost_reply(), Fault::error("InternalError").after_effect(), Fault::slow_reply(length)];
                self.inject(dice.one_of(kinds));
            }
            Mishap::Ec2Throttles => self.inject(Fault::error("RequestLimitExceeded")),
            Mishap::Ec2HidesNewResources => self.ec2_spell(LONGEST_SPELL, move |settings, is_on| {
                settings.delays.visibility = length * is_on.into();
            }),
            Mishap::Ec2EmptyPages => self.ec2_spell(length, |settings, is_on| {
                (settings.empty_pages, settings.page_limit) = (is_on, is_on.then_some(3));
            }),
            Mishap::DoomedLaunch => ec2.inject(Fault::doomed_launch().times(1)),
            Mishap::SoldOut => {
                let all = CapacityPool::all;
                let zone = all().zone(account::ZONES[0]);
                let pool = dice.one_of([all(), zone, all().market(Market::Spot), all().instance_type("t3.small")]);
                ec2.set_capacity(pool.clone(), Some(dice.number(0..3) as u32));
                self.world.after(length, |world| world.ec2.set_capacity(pool, None));
            }
            Mishap::SubnetFull => {
                let subnet = account::SUBNETS[dice.number(0..2) as usize];
                ec2.set_address_limit(subnet, Some(0)).unwrap();
                self.world.after(length, move |world| world.ec2.set_address_limit(subnet, None).unwrap());
            }
            Mishap::QuotaReached => self.ec2_spell(length, |settings, is_on| {
                (settings.quotas.instances, settings.quotas.interfaces) = (is_on.then_some(4), is_on.then_some(8));
            }),

            Mishap::InstanceKilled => self.hit(|machine| machine.is_doomed = ec2.kill(&machine.id).is_ok()),
            Mishap::InstanceShutsDown => self.hit(|machine| machine.is_doomed = ec2.shut_down(&machine.id).is_ok()),
            Mishap::InstanceReboots => self.hit(|machine| ec2.reboot(&machine.id).unwrap()),
            Mishap::InstanceHangs => self.hit(|machine| {
                // Only a pod's instance: the pool of a cluster with no other agent is spared for half an hour.
                if machine.pod_uid.is_some() {
                    cut_off(machine, FOR_GOOD);
                }
            }),
            Mishap::SpotInterruption => self.hit(|machine| {
                if ec2.interrupt_spot(&machine.id).is_ok() {
                    machine.interrupt(&self.world);
                }
            }),
            Mishap::AgentRestart => self.hit(|machine| {
                machine.agent_back_at = machine.agent_back_at.max(Instant::now() + length / 4);
                machine.downtime += length / 4;
                machine.break_streams(Break::Reset);
            }),
            Mishap::AgentsLoseReplies => self.spell(length, |weather| &mut weather.agents_lose_replies),
            Mishap::WorkerReplaced => workers::replace(&self.world),
            Mishap::PodBurst => self.workload.burst(),
            Mishap::PodFailedFromOutside => self.workload.fail_pod(),
            Mishap::SettingsEdited => {
                edits::edit_settings(&self.world);
                self.controllers.living().iter().for_each(|wire| wire.kill("for new settings"));
            }
            Mishap::NodeDeleted => scheduler::delete_node(&self.world),
            Mishap::TagEdited => edits::edit_tag(&self.world),
            Mishap::GroupsEdited => edits::edit_groups(&self.world),
            Mishap::CallsDenied => edits::deny(&self.world, length),
            Mishap::Partition => {
                let share = dice.one_of([0.4, 1.0]);
                for id in self.world.machines.find(|_| dice.chance(share)) {
                    agents::change(&self.world, &id, |machine| cut_off(machine, length));
                }
            }
        }
    }

    /// Takes back the faults that wait for a call. The others end by themselves.
    pub fn cease(&self) {
        self.world.ec2.clear_faults();
        self.controllers.living().iter().for_each(|wire| wire.put_out_fuse());
    }

    fn spell(&self, length: Duration, count: fn(&mut Weather) -> &mut u32) {
        *count(&mut self.world.weather.lock()) += 1;
        self.world.after(length, move |world| *count(&mut world.weather.lock()) -= 1);
    }

    fn ec2_spell(&self, length: Duration, switch: impl Fn(&mut Settings, bool) + Send + 'static) {
        self.world.ec2.configure(|settings| switch(settings, true));
        self.world.after(length, move |world| world.ec2.configure(|settings| switch(settings, false)));
    }

    fn inject(&self, fault: Fault) {
        let dice = &self.world.dice;
        let fault = match dice.one_of(["", "", "RunInstances", "RunInstances", "TerminateInstances", "AllocateHosts"]) {
            "" => fault.probability(0.5),
            action => fault.on(action),
        };
        self.world.ec2.inject(fault.times(dice.number(1..7)));
    }

    /// Does something to a running instance, if there is one.
    fn hit(&self, act: impl FnOnce(&mut Machine)) {
        let world = &self.world;
        let runs = |machine: &Machine| world.ec2.instance(&machine.id).unwrap().state == InstanceState::Running;
        if let Some(id) = world.dice.pick(world.machines.find(runs)) {
            world.journal.note("fault", format_args!("hits {id}"));
            agents::change(world, &id, act);
        }
    }
}

fn cut_off(machine: &mut Machine, length: Duration) {
    machine.network_back_at = machine.network_back_at.max(Instant::now() + length);
    machine.downtime += length;
    machine.break_streams(Break::Silence);
}
