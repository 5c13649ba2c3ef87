//! Properties of the planner, over random worlds.

use std::collections::BTreeSet;

use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use serde_json::json;

use super::*;
use crate::class::tests::{blueprint, pod, types};

const CLASSES: [&str; 2] = ["a", "b"];
const STAGES: [Stage; 8] = {
    use Stage::*;
    [Asking, Starting, Booting, Preparing, Ready, Silent, Stopping, Stopped]
};

#[derive(Default)]
struct World {
    demands: Vec<Demand>,
    pools: Vec<Pool>,
    spares: Vec<Spare>,
    launches: Vec<Launch>,
    /// The class of each.
    held: Vec<String>,
    ending: Vec<String>,
    cap: i64,
    class_cap: i64,
    calls: u32,
    shortages: Shortages,
    zones: BTreeMap<SubnetId, String>,
    serial: u32,
}

impl World {
    fn random(seed: u64, now: Instant) -> Self {
        let rng = &mut StdRng::seed_from_u64(seed);
        let mut world = Self { cap: rng.random_range(0..30), class_cap: rng.random_range(0..15), ..Self::default() };
        world.calls = *[0, 1, 2, 100].choose(rng).unwrap();
        for class in CLASSES {
            let (running, stopped) = (rng.random_range(0..4), rng.random_range(0..3));
            let pool = json!({"running": running, "stopped": stopped, "images": ["app"], "maxAge": "1h"});
            let blueprint = blueprint(class, json!({"warmPool": pool})).unwrap();
            world.pools.extend(blueprint.pool.clone());
            world.held.extend(vec![class.to_owned(); rng.random_range(0..4)]);
            world.ending.extend(vec![class.to_owned(); rng.random_range(0..2)]);
            for cpu in ["1", "3", "8"] {
                let need = Arc::new(blueprint.resolve(&pod("p", json!({}), json!({"cpu": cpu})), &types()).unwrap());
                let offer = |rng: &mut StdRng| Offer {
                    instance_type: need.types.choose(rng).unwrap().name.clone(),
                    market: CapacityType::OnDemand,
                    subnet: need.subnets.choose(rng).unwrap().clone(),
                };
                for _ in 0..rng.random_range(0..4) {
                    let mut spare = world.spare(&need.template, offer(rng), now);
                    (spare.stage, spare.for_pods) = (*STAGES.choose(rng).unwrap(), rng.random());
                    spare.age = Duration::from_mins(rng.random_range(0..70));
                    spare.images.extend(rng.random_bool(0.7).then(|| "app".into()));
                    spare.shape.extend(rng.random_bool(0.1).then_some("-outdated"));
                    world.spares.push(spare);
                }
                if rng.random_bool(0.2) {
                    let offer = offer(rng);
                    world.shortages.add_sold_out(&offer, offer.subnet.as_str(), "");
                }
                if rng.random_bool(0.4) {
                    world.demands.push(Demand { need, pods: rng.random_range(1..6) });
                }
            }
        }
        world
    }

    fn spare(&mut self, template: &Template, offer: Offer, now: Instant) -> Spare {
        self.serial += 1;
        Spare {
            id: format!("i-{}", self.serial).parse().unwrap(),
            class: template.marks.class.clone(),
            shape: template.shape().into(),
            offer,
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
    fn room(&self, only_a: bool) -> Room {
        let launching = self.launches.iter().flat_map(|it| vec![&it.template.marks.class; it.count as usize]);
        let staying = self.spares.iter().map(|spare| &spare.class).chain(&self.held).chain(launching);
        let counts = |class: &&String| !only_a || *class == "a";
        let soon = if only_a { self.class_cap } else { self.cap } - staying.filter(counts).count() as i64;
        Room { now: soon - self.ending.iter().filter(counts).count() as i64, soon }
    }

    fn plan(&self, now: Instant) -> Plan {
        plan(Snapshot {
            now,
            demands: self.demands.clone(),
            pools: self.pools.iter().collect(),
            spares: self.spares.iter().collect(),
            launches: self.launches.iter().collect(),
            room: self.room(false),
            class_room: [("a", self.room(true))].into(),
            calls: self.calls,
            batch_size: 500,
            shortages: &self.shortages,
            zones: &self.zones,
            load: BTreeMap::new(),
            hosts: Vec::new(),
            hosts_are_fresh: true,
            allocations: Vec::new(),
        })
    }

    fn take(&mut self, id: &InstanceId) -> Spare {
        self.spares.remove(self.spares.iter().position(|spare| spare.id == *id).unwrap())
    }

    fn change(&mut self, id: &InstanceId, from: Stage, change: impl FnOnce(&mut Spare)) {
        change(self.spares.iter_mut().find(|spare| spare.id == *id && spare.stage == from).unwrap());
    }

    fn apply(&mut self, steps: Vec<Step>) {
        for step in steps {
            match step {
                Step::Assign(demand, id) => {
                    let spare = self.take(&id);
                    assert!(self.demands[demand].need.accepts(&spare.shape, &spare.offer));
                    assert!(matches!(spare.stage, Stage::Ready | Stage::Preparing));
                    self.demands[demand].pods = self.demands[demand].pods.checked_sub(1).unwrap();
                    self.held.push(spare.class);
                }
                Step::Start(id) => {
                    self.change(&id, Stage::Stopped, |it| (it.stage, it.for_pods) = (Stage::Starting, true))
                }
                Step::Prepare(id, images) => {
                    self.change(&id, Stage::Ready, |it| (it.stage, it.images) = (Stage::Preparing, images));
                }
                Step::Stop(id) => self.change(&id, Stage::Ready, |it| it.stage = Stage::Stopping),
                Step::Terminate(id, _) => {
                    let spare = self.take(&id);
                    assert_ne!(spare.stage, Stage::Asking, "it may be a pod's");
                    self.ending.push(spare.class);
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
        for spare in &mut self.spares {
            let is_off = matches!(spare.stage, Stage::Stopping | Stage::Stopped);
            spare.stage = if is_off { Stage::Stopped } else { Stage::Ready };
        }
        for launch in std::mem::take(&mut self.launches) {
            for _ in 0..launch.count {
                let spare = self.spare(&launch.template, launch.offer.clone(), now);
                self.spares.push(Spare { for_pods: launch.for_pods, ..spare });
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
        let (before, steps) = ([world.room(false), world.room(true)], world.plan(now).steps);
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
        for (before, after) in before.into_iter().zip([world.room(false), world.room(true)]) {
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
        world.shortages = Shortages::default();
        for _ in 0..40 {
            world.apply(world.plan(now).steps);
            world.settle(now);
        }
        assert!(world.plan(now).steps.is_empty(), "seed {seed}");
        for class in CLASSES {
            let is_full = world.room(false).now <= 0 || (class == "a" && world.room(true).now <= 0);
            let count = |stage| world.spares.iter().filter(|it| it.class == class && it.stage == stage).count() as u32;
            let members = (count(Stage::Ready), count(Stage::Stopped));
            let pool = world.pools.iter().find(|pool| pool.need.class() == class);
            if world.demands.iter().any(|demand| demand.need.class() == class) {
                assert!(is_full && members == (0, 0), "seed {seed}: pods of {class} still wait");
            } else if !is_full {
                assert_eq!(members, pool.map_or((0, 0), |pool| (pool.running, pool.stopped)), "seed {seed}");
            }
        }
    });
}
