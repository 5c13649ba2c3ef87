//! Properties of the planner, over random worlds.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use provider_core::pod::Cause;
use provider_core::{InstanceId, SubnetId};
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use serde_json::json;
use tokio::time::Instant;

use super::*;
use crate::class::tests::{pod, resolved, types};
use crate::class::{LaunchSpec, NamespaceBudget, Pool};
use crate::cost::{Dollars, Prices};
use crate::ec2::CapacityType;
use crate::fleet::model::offerings::{Offering, UNAVAILABLE_FOR, Unavailable, UnavailableOfferings};

const CLASSES: [&str; 2] = ["a", "b"];
const STAGES: [Stage; 8] = {
    use Stage::*;
    [Adopting, Starting, Booting, Preparing, Ready, Unreachable, Stopping, Stopped]
};

#[derive(Default)]
struct World {
    demands: Vec<Demand>,
    pools: Vec<Pool>,
    unclaimed: Vec<Unclaimed>,
    launches: Vec<Launch>,
    /// The class of each.
    held: Vec<String>,
    ending: Vec<String>,
    cap: i64,
    class_cap: i64,
    calls: u32,
    unavailable: UnavailableOfferings,
    zones: BTreeMap<SubnetId, String>,
    serial: u32,
    prices: Prices,
    spot_load: BTreeMap<Offering, u32>,
    /// The class and the price of each instance that was given to a pod.
    paid: Vec<(String, Dollars)>,
}

impl World {
    fn random(seed: u64, now: Instant) -> Self {
        let rng = &mut StdRng::seed_from_u64(seed);
        let mut world = Self { cap: rng.random_range(0..30), class_cap: rng.random_range(0..15), ..Self::default() };
        world.calls = *[0, 1, 2, 100].choose(rng).unwrap();
        for class in CLASSES {
            let (running, stopped) = (rng.random_range(0..4), rng.random_range(0..3));
            let pool = json!({"running": running, "stopped": stopped, "images": ["app"], "maxAge": "1h"});
            let resolved = resolved(class, json!({"warmPool": pool})).unwrap();
            world.pools.extend(resolved.pool.clone());
            world.held.extend(vec![class.to_owned(); rng.random_range(0..4)]);
            world.ending.extend(vec![class.to_owned(); rng.random_range(0..2)]);
            for cpu in ["1", "3", "8"] {
                let requirements =
                    Arc::new(resolved.resolve(&pod("p", json!({}), json!({"cpu": cpu})), &types()).unwrap());
                let offering = |rng: &mut StdRng| Offering {
                    instance_type: requirements.types.choose(rng).unwrap().name.clone(),
                    market: CapacityType::OnDemand,
                    subnet: requirements.subnets.choose(rng).unwrap().clone(),
                };
                for _ in 0..rng.random_range(0..4) {
                    let mut unclaimed = world.unclaimed(&requirements.launch_spec, offering(rng), now);
                    (unclaimed.stage, unclaimed.for_pods) = (*STAGES.choose(rng).unwrap(), rng.random());
                    unclaimed.age = Duration::from_mins(rng.random_range(0..70));
                    unclaimed.images.extend(rng.random_bool(0.7).then(|| "app".into()));
                    unclaimed.spec_hash.extend(rng.random_bool(0.1).then_some("-outdated"));
                    world.unclaimed.push(unclaimed);
                }
                if rng.random_bool(0.2) {
                    let offering = offering(rng);
                    let key = Unavailable::insufficient_capacity(&offering, offering.subnet.as_str());
                    world.unavailable.mark(key, now + UNAVAILABLE_FOR, Cause::new("InsufficientCapacity", ""));
                }
                if rng.random_bool(0.4) {
                    world.demands.push(Demand {
                        requirements,
                        priority: 0,
                        tickets: Default::default(),
                        group: None,
                        pods: rng.random_range(1..6),
                    });
                }
            }
        }
        world
    }

    fn unclaimed(&mut self, launch_spec: &LaunchSpec, offering: Offering, now: Instant) -> Unclaimed {
        self.serial += 1;
        Unclaimed {
            id: format!("i-{}", self.serial).parse().unwrap(),
            class: launch_spec.owner.class.clone(),
            spec_hash: launch_spec.spec_hash().into(),
            image: None,
            offering,
            stage: Stage::Booting,
            for_pods: false,
            is_adopted: false,
            images: Vec::new(),
            age: Duration::ZERO,
            seen_at: now,
            kept_until: now,
        }
    }

    /// Class "a" has a cap of its own.
    fn headroom(&self, only_a: bool) -> Headroom {
        let launching = self.launches.iter().flat_map(|it| vec![&it.launch_spec.owner.class; it.count as usize]);
        let staying = self.unclaimed.iter().map(|unclaimed| &unclaimed.class).chain(&self.held).chain(launching);
        let counts = |class: &&String| !only_a || *class == "a";
        let soon = if only_a { self.class_cap } else { self.cap } - staying.filter(counts).count() as i64;
        Headroom { now: soon - self.ending.iter().filter(counts).count() as i64, soon }
    }

    fn plan(&self, now: Instant) -> Plan {
        plan(Snapshot {
            now,
            demands: self.demands.clone(),
            pools: self.pools.iter().collect(),
            unclaimed: self.unclaimed.iter().collect(),
            kept: Vec::new(),
            launches: self.launches.iter().collect(),
            headroom: self.headroom(false),
            class_headroom: [("a", self.headroom(true))].into(),
            calls: self.calls,
            batch_size: 500,
            unavailable: &self.unavailable,
            zones: &self.zones,
            load: BTreeMap::new(),
            hosts: Vec::new(),
            hosts_are_fresh: true,
            allocations: Vec::new(),
            prices: &self.prices,
            price_error: None,
            image_sizes: &BTreeMap::new(),
            spot_load: self.spot_load.clone(),
            spent: CLASSES.map(|class| ((class.into(), "team-a".into()), Some(self.spent(class)))).into(),
            reservations: BTreeMap::new(),
        })
    }

    fn price(&self, offering: &Offering) -> Option<Dollars> {
        self.prices.instance(&offering.instance_type, offering.market, offering.subnet.as_str())
    }

    fn spent(&self, class: &str) -> Dollars {
        self.paid.iter().filter(|(own, _)| own == class).map(|(_, price)| *price).sum()
    }

    fn draw_prices(&mut self, rng: &mut StdRng) {
        let mut draw = |most: u32| (f64::from(rng.random_range(1..most)) / 100.0).to_string().parse().unwrap();
        for candidate in types() {
            self.prices.list.instances.insert(candidate.name.clone(), draw(40));
            self.prices.spot.insert(candidate.name, ["subnet-a", "subnet-b"].map(|it| (it.into(), draw(12))).into());
        }
    }

    fn take(&mut self, id: &InstanceId) -> Unclaimed {
        self.unclaimed.remove(self.unclaimed.iter().position(|unclaimed| unclaimed.id == *id).unwrap())
    }

    fn change(&mut self, id: &InstanceId, from: Stage, change: impl FnOnce(&mut Unclaimed)) {
        change(self.unclaimed.iter_mut().find(|unclaimed| unclaimed.id == *id && unclaimed.stage == from).unwrap());
    }

    fn apply(&mut self, steps: Vec<Step>) {
        for step in steps {
            match step {
                Step::Assign(demand, id) => {
                    let unclaimed = self.take(&id);
                    assert!(self.demands[demand].requirements.accepts(&unclaimed.spec_hash, &unclaimed.offering));
                    assert!(matches!(unclaimed.stage, Stage::Ready | Stage::Preparing));
                    self.demands[demand].pods = self.demands[demand].pods.checked_sub(1).unwrap();
                    self.paid.push((unclaimed.class.clone(), self.price(&unclaimed.offering).unwrap_or_default()));
                    self.held.push(unclaimed.class);
                }
                Step::Start(id) => {
                    self.change(&id, Stage::Stopped, |it| (it.stage, it.for_pods) = (Stage::Starting, true))
                }
                Step::Prepare(id, images) => {
                    self.change(&id, Stage::Ready, |it| (it.stage, it.images) = (Stage::Preparing, images));
                }
                Step::Stop(id) => self.change(&id, Stage::Ready, |it| it.stage = Stage::Stopping),
                Step::Terminate(id, _) => {
                    let unclaimed = self.take(&id);
                    assert_ne!(unclaimed.stage, Stage::Adopting, "it may be a pod's");
                    self.ending.push(unclaimed.class);
                }
                Step::Launch(launch) => {
                    self.calls = self.calls.checked_sub(1).unwrap();
                    self.launches.push(launch);
                }
                Step::Allocate(_) | Step::Release(_) => panic!("no class uses hosts"),
            }
        }
        self.demands.retain(|demand| demand.pods > 0);
    }

    /// Lets everything that is under way succeed.
    fn settle(&mut self, now: Instant) {
        self.ending.clear();
        self.calls = 100;
        for unclaimed in &mut self.unclaimed {
            let is_off = matches!(unclaimed.stage, Stage::Stopping | Stage::Stopped);
            unclaimed.stage = if is_off { Stage::Stopped } else { Stage::Ready };
        }
        for launch in std::mem::take(&mut self.launches) {
            for _ in 0..launch.count {
                let unclaimed = self.unclaimed(&launch.launch_spec, launch.offering.clone(), now);
                self.unclaimed.push(Unclaimed { for_pods: launch.for_pods, ..unclaimed });
            }
        }
    }
}

fn for_each_world(check: impl Fn(u64, World, Instant)) {
    let now = Instant::now();
    (0..400).for_each(|seed| check(seed, World::random(seed, now), now));
}

#[test]
fn no_plan_goes_over_a_cap_or_uses_an_instance_twice() {
    for_each_world(|seed, mut world, now| {
        let (before, steps) = ([world.headroom(false), world.headroom(true)], world.plan(now).steps);
        let mut used = BTreeSet::new();
        for step in &steps {
            if let Step::Assign(_, id)
            | Step::Start(id)
            | Step::Prepare(id, _)
            | Step::Stop(id)
            | Step::Terminate(id, _) = step
            {
                assert!(used.insert(id.clone()), "seed {seed}: {id} twice");
            }
        }
        world.apply(steps);
        for (before, after) in before.into_iter().zip([world.headroom(false), world.headroom(true)]) {
            assert!(after.now >= before.now.min(0), "seed {seed}: {before:?} became {after:?}");
        }
    });
}

#[test]
fn a_second_plan_is_empty() {
    for_each_world(|seed, mut world, now| {
        world.apply(world.plan(now).steps);
        let again = world.plan(now).steps;
        let brief = |step: &Step| format!("{step:?}").chars().take(100).collect::<String>();
        assert!(again.is_empty(), "seed {seed}: {:?}", again.iter().map(brief).collect::<Vec<_>>());
    });
}

#[test]
fn every_world_comes_to_rest_with_pods_served_before_pools() {
    for_each_world(|seed, mut world, now| {
        world.unavailable = UnavailableOfferings::default();
        for _ in 0..40 {
            world.apply(world.plan(now).steps);
            world.settle(now);
        }
        assert!(world.plan(now).steps.is_empty(), "seed {seed}");
        for class in CLASSES {
            let is_full = world.headroom(false).now <= 0 || (class == "a" && world.headroom(true).now <= 0);
            let count =
                |stage| world.unclaimed.iter().filter(|it| it.class == class && it.stage == stage).count() as u32;
            let members = (count(Stage::Ready), count(Stage::Stopped));
            let pool = world.pools.iter().find(|pool| pool.requirements.class() == class);
            if world.demands.iter().any(|demand| demand.requirements.class() == class) {
                assert!(is_full && members == (0, 0), "seed {seed}: pods of {class} still wait");
            } else if !is_full {
                assert_eq!(members, pool.map_or((0, 0), |pool| (pool.spec.running, pool.spec.stopped)), "seed {seed}");
            }
        }
    });
}

#[test]
fn no_run_of_plans_passes_a_budget_and_none_leaves_room_unused() {
    let mut reached = 0;
    for seed in 0..400 {
        let (now, rng) = (Instant::now(), &mut StdRng::seed_from_u64(seed));
        let (mut world, limit) = (World::random(seed, now), "0.60".parse::<Dollars>().unwrap());
        world.draw_prices(rng);
        for demand in &mut world.demands {
            let budget = NamespaceBudget { namespace: "team-a".into(), max_hourly: limit };
            Arc::make_mut(&mut demand.requirements).budget = Some(budget);
        }
        (world.cap, world.class_cap, world.unavailable) = (1000, 1000, UnavailableOfferings::default());
        for _ in 0..20 {
            world.apply(world.plan(now).steps);
            world.settle(now);
            assert!(CLASSES.iter().all(|class| world.spent(class) <= limit), "seed {seed}: {:?}", world.paid);
        }
        let plan = world.plan(now);
        assert!(plan.steps.is_empty(), "seed {seed}");
        for (Demand { requirements, .. }, wait) in world.demands.iter().zip(plan.waits) {
            let least = requirements.all_types().map(|it| world.prices.list.instances[&it.name]).min().unwrap();
            assert!(world.spent(requirements.class()) + least > limit, "seed {seed}");
            assert_eq!(wait.blocked.unwrap().cause.reason, "BudgetExceeded");
            reached += 1;
        }
    }
    assert!(reached > 100, "{reached}");
}

#[test]
fn no_launch_is_dearer_than_an_offering_that_is_as_safe() {
    for seed in 0..400 {
        let (now, rng) = (Instant::now(), &mut StdRng::seed_from_u64(seed));
        let mut world = World { cap: 1000, class_cap: 1000, calls: 100, ..World::default() };
        world.draw_prices(rng);
        let class = resolved("a", json!({"market": *["OnDemand", "Spot"].choose(rng).unwrap()})).unwrap();
        let requirements = Arc::new(class.resolve(&pod("p", json!({}), json!({"memory": "2Gi"})), &types()).unwrap());
        world.demands.push(Demand {
            tickets: Default::default(),
            requirements: requirements.clone(),
            priority: 0,
            group: None,
            pods: rng.random_range(1..30),
        });
        // Each that can be had, and whether it was just interrupted.
        let mut open = BTreeMap::new();
        for (candidate, subnet) in
            requirements.types.iter().flat_map(|it| requirements.subnets.iter().map(move |net| (it, net)))
        {
            let (instance_type, market) = (candidate.name.clone(), requirements.markets[0]);
            let offering = Offering { instance_type, market, subnet: subnet.clone() };
            let mut mark = |key| world.unavailable.mark(key, now + UNAVAILABLE_FOR, Cause::new("", ""));
            match rng.random_range(0..6) {
                0 => mark(Unavailable::insufficient_capacity(&offering, subnet.as_str())),
                1 if market == CapacityType::Spot => {
                    mark(Unavailable::interrupted(&offering, subnet.as_str()));
                    open.insert(offering, true);
                }
                _ => drop(open.insert(offering, false)),
            }
        }
        for step in world.plan(now).steps {
            let Step::Launch(Launch { offering, count, .. }) = step else { panic!("{step:?}") };
            let risk = |it: &Offering| (open[it], world.spot_load.get(it).copied().unwrap_or(0));
            let price = world.price(&offering).unwrap();
            for other in open.keys() {
                let other_price = world.price(other).unwrap();
                assert!(open[other] >= open[&offering], "seed {seed}: {offering:?} was just interrupted");
                assert!(other_price >= price || risk(other) > risk(&offering), "seed {seed}: {other:?} is cheaper");
                assert!(
                    open[other] || price <= other_price.scaled(100 + ranking::SPOT_SPREAD_PERCENT, 100),
                    "seed {seed}"
                );
            }
            if offering.market == CapacityType::Spot {
                *world.spot_load.entry(offering).or_default() += count;
            }
        }
    }
}
