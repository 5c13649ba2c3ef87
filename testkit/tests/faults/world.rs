//! Everything outside the controllers.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use compute::fleet::FleetSettings;
use parking_lot::Mutex;
use provider_core::Clock;
use rand::rngs::StdRng;
use rand::seq::IteratorRandom;
use rand::{RngExt, SeedableRng};
use testkit::ec2::{Settings, Simulator};
use tokio::sync::Notify;
use tokio::time::sleep;

use crate::agents::Machines;
use crate::api::ApiServer;
use crate::journal::Journal;
use crate::judge::History;
use crate::runner::Plan;
use crate::sabotage::Sabotage;
use crate::volumes::Contents;

pub struct World {
    pub journal: Journal,
    pub dice: Dice,
    pub clock: Clock,
    pub ec2: Simulator,
    pub api: ApiServer,
    pub machines: Machines,
    pub contents: Mutex<Contents>,
    pub weather: Mutex<Weather>,
    /// What the next controller starts with.
    pub settings: Mutex<FleetSettings>,
    pub history: Mutex<History>,
    /// A controller's call is about to have its effect, or has just had it.
    pub activity: Notify,
    /// Whether pods get security groups of their own, and there is a worker node for branch interfaces.
    pub has_policies: bool,
    sabotage: Option<Sabotage>,
}

/// The faults that last for a while. Each field counts the spells that are under way.
#[derive(Clone, Copy, Default)]
pub struct Weather {
    pub api_outage: u32,
    pub api_loses_replies: u32,
    pub watches_lag: u32,
    pub short_pages: u32,
    pub agents_lose_replies: u32,
    pub slow_network: u32,
}

impl World {
    pub fn new(plan: &Plan) -> Arc<Self> {
        let (dice, now) = (Dice(Mutex::new(StdRng::seed_from_u64(plan.seed))), "2030-01-01T00:00:00Z".parse().unwrap());
        let mut settings = Settings::realistic();
        (settings.seed, settings.start_time) = (plan.seed, Some(now));
        settings.recycle_addresses = dice.chance(0.8);
        let delays = &mut settings.delays;
        [delays.boot, delays.stop, delays.terminate] = [6000, 3000, 4000].map(|most| dice.millis(0..most));
        Arc::new(Self {
            journal: Journal::open(),
            has_policies: plan.has_policies.unwrap_or_else(|| dice.chance(0.35)),
            dice,
            clock: Clock::starting_at(now),
            ec2: Simulator::new(settings),
            api: ApiServer::default(),
            machines: Machines::default(),
            contents: Mutex::default(),
            weather: Mutex::default(),
            settings: crate::controller::first_settings().into(),
            history: Mutex::default(),
            activity: Notify::new(),
            sabotage: plan.sabotage,
        })
    }

    pub fn weather(&self) -> Weather {
        *self.weather.lock()
    }

    pub fn suffers(&self, sabotage: Sabotage) -> bool {
        let is_part = matches!(sabotage, Sabotage::AgentsSkipUnmounting | Sabotage::TerminationsDoNothing);
        self.sabotage == Some(sabotage) || is_part && self.sabotage == Some(Sabotage::VolumesMoveWhileMounted)
    }

    pub fn after(self: &Arc<Self>, delay: Duration, act: impl FnOnce(&Arc<Self>) + Send + 'static) {
        let world = self.clone();
        tokio::spawn(async move {
            sleep(delay).await;
            act(&world);
        });
    }
}

/// The run's one source of chance.
pub struct Dice(Mutex<StdRng>);

impl Dice {
    pub fn chance(&self, probability: f64) -> bool {
        self.0.lock().random_bool(probability)
    }

    pub fn number(&self, range: Range<u64>) -> u64 {
        self.0.lock().random_range(range)
    }

    pub fn millis(&self, range: Range<u64>) -> Duration {
        Duration::from_millis(self.number(range))
    }

    pub fn pick<T>(&self, choices: impl IntoIterator<Item = T>) -> Option<T> {
        let choices: Vec<_> = choices.into_iter().collect();
        choices.into_iter().choose(&mut self.0.lock())
    }

    pub fn one_of<T, const N: usize>(&self, choices: [T; N]) -> T {
        self.pick(choices).unwrap()
    }
}
