//! One run: a storm of churn and faults, a calm, and then the deletion of every pod.

use std::sync::Arc;
use std::time::Duration;

use compute::tags;
use testkit::ec2::{InstanceSeed, InterfaceSeed, account};
use tokio::time::{Instant, sleep, timeout};

use crate::agents::Power;
use crate::chaos::{Chaos, LONGEST_SPELL, Mishap};
use crate::controller::{CLUSTER, Controllers, NODE};
use crate::journal::{Invariant, Report};
use crate::runner::Plan;
use crate::sabotage::Sabotage;
use crate::workload::Workload;
use crate::world::World;
use crate::{cloud, judge, volumes};

/// What a hundred seeds must come across, besides each mishap.
pub const EXPECTED: &[&str] = &[
    "a death before a call",
    "a death with a call on its way",
    "a death after a call's effect",
    "a recycled address",
    "a pod that moved",
    "the removal of an extra Node",
    "the end of a silent instance",
    "a pod that turned Running",
    "a pod that turned Succeeded",
    "a pod that turned Failed",
    "a pod that got a branch",
    "DeleteNetworkInterface",
    "a first mount",
    "a later mount",
    "DetachVolume",
    "StartInstances",
    "ReleaseHosts",
    "DeleteSnapshot",
    "DeleteVolume",
    "a restored cache",
    "a kept instance",
    "a member that started",
];

/// A pod is watched for longer than garbage collection takes to come round, so that a late mistake is seen too.
const LEAST_CALM: Duration = Duration::from_secs(135);
const LONGEST_CALM: Duration = Duration::from_mins(25);
const COST_TOLERANCE: f64 = 0.02;
const LOOK_EVERY: Duration = Duration::from_secs(20);

pub async fn play(plan: Plan) -> Report {
    let world = World::new(&plan);
    tokio::spawn(world.ec2.host(Arc::new(Power(world.clone()))));
    cloud::read_prices(&world).await;
    add_foreign_resources(&world);
    volumes::create_claims(&world);
    tokio::spawn(volumes::judge_deletions(world.clone()));
    let workload = Workload::new(world.clone());
    let chaos = Chaos { world: world.clone(), controllers: Controllers::new(world.clone()), workload };
    let workload = &chaos.workload;
    chaos.controllers.start();

    storm(&chaos, &plan.mishaps.unwrap_or_else(|| draw_mishaps(&world))).await;
    sleep(LONGEST_SPELL).await;
    chaos.cease();
    world.journal.note("run", "the faults have stopped");
    settle(&world, workload, LEAST_CALM).await;

    if !world.journal.has_violations() {
        world.journal.note("run", "every pod is deleted");
        workload.delete_all_pods();
        settle(&world, workload, LOOK_EVERY).await;
    }
    if !world.journal.has_violations() {
        judge_cost(&world, &chaos.controllers).await;
    }
    world.journal.report()
}

async fn judge_cost(world: &World, controllers: &Controllers) {
    sleep(LOOK_EVERY).await;
    let records = controllers.archive.records(jiff::Timestamp::UNIX_EPOCH).await.unwrap();
    let (reported, billed) =
        (records.iter().map(|it| it.cost(world.clock.now()).as_f64()).sum::<f64>(), world.ec2.billed());
    world.journal.note("run", format_args!("the records say ${reported:.6}, and the account's meter ${billed:.6}"));
    if (reported - billed).abs() > billed * COST_TOLERANCE {
        records.iter().for_each(|record| world.journal.note("record", serde_json::json!(record)));
        world.ec2.bill().iter().for_each(|(id, cost)| world.journal.note("bill", format_args!("{id} {cost:.6}")));
        world.journal.violate(Invariant::TrueCost, format_args!("${reported:.6} is reported of ${billed:.6}"));
    }
}

/// Each seed has a few kinds, which then meet each other far more often than in an even mix of all.
fn draw_mishaps(world: &World) -> Vec<Mishap> {
    let dice = &world.dice;
    let mut mishaps: Vec<_> = (0..dice.number(2..10)).filter_map(|_| dice.pick(Mishap::ALL).copied()).collect();
    mishaps.extend((0..dice.number(0..3)).map(|_| Mishap::ControllerCrash));
    mishaps
}

async fn storm(chaos: &Chaos, mishaps: &[Mishap]) {
    let World { dice, activity, .. } = &*chaos.world;
    for _ in 0..dice.number(15..35) {
        match dice.pick(mishaps).filter(|_| dice.chance(0.5)) {
            Some(&mishap) => chaos.strike(mishap),
            None => chaos.workload.act(),
        }
        // Half of the steps are timed by the controllers' calls, so that they fall into the middle of something.
        if dice.chance(0.5) {
            for _ in 0..dice.number(1..12) {
                let _ = timeout(Duration::from_secs(2), activity.notified()).await;
            }
        } else {
            sleep(dice.millis(0..dice.one_of([50, 2000, 12_000]))).await;
        }
    }
}

async fn settle(world: &World, workload: &Workload, least: Duration) {
    let deadline = Instant::now() + LONGEST_CALM;
    sleep(least).await;
    while !world.journal.has_violations() {
        let unrest = judge::unrest(world, workload);
        if unrest.is_empty() || Instant::now() >= deadline {
            return unrest.into_iter().for_each(|(invariant, how)| world.journal.violate(invariant, how));
        }
        sleep(LOOK_EVERY).await;
    }
}

/// What another cluster, and another installation in this one, have in the account. All of it looks like a leak.
fn add_foreign_resources(world: &World) {
    let (ec2, dice) = (&world.ec2, &world.dice);
    let (cluster, node) = match world.suffers(Sabotage::AnotherClusterHasOurName) {
        true => (CLUSTER, NODE),
        false => dice.one_of([("another", NODE), (CLUSTER, "another")]),
    };
    let tags = [(tags::VERSION, "1"), (tags::CLUSTER, cluster), (tags::NODE, node), (tags::CLASS, "hosted")];
    let instance = tags.iter().fold(InstanceSeed::new("t3.small"), |seed, &(key, value)| seed.tag(key, value));
    ec2.mark_foreign(&ec2.add_instance(instance).unwrap().id);
    let interface = InterfaceSeed::new(account::SUBNETS[0]);
    let interface = tags.iter().fold(interface, |seed, &(key, value)| seed.tag(key, value));
    ec2.mark_foreign(&ec2.add_interface(interface).unwrap().id);
    ec2.mark_foreign(&ec2.add_host("m5.large", account::ZONES[0], &tags).unwrap().id);
}
