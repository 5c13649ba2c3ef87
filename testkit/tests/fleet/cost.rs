//! Prices, budgets, reservations and the records of cost.

use std::collections::{BTreeMap, BTreeSet};

use compute::archive::LogArchive;
use compute::cost::Record;
use jiff::Timestamp;
use serde_json::{Value, json};
use testkit::ec2::account::ZONES;
use testkit::ec2::{CapacityReservation, Fault, Instance};
use tokio::time::sleep;

use crate::rig::{HOUR, MINUTE, Rig, SECOND, plain, pod, until};

async fn priced(class: Value, denied: &[&str]) -> Rig {
    let rig = Rig::new(json!({}));
    rig.world.archive.set(LogArchive::in_memory()).unwrap();
    rig.ec2.configure(|settings| settings.denied_actions.extend(denied.iter().map(ToString::to_string)));
    let rig = rig.restart().await;
    sleep(SECOND).await;
    rig.set_class("default", class);
    rig
}

async fn records(rig: &Rig) -> Vec<Record> {
    rig.world.archive.get().unwrap().records(Timestamp::UNIX_EPOCH).await.unwrap()
}

async fn run_all(rig: &Rig, prefix: &str, count: usize) -> Vec<Instance> {
    let pods = (0..count).map(|index| rig.submit(plain(&format!("{prefix}{index}"))).instance());
    futures::future::join_all(pods).await
}

#[tokio::test(start_paused = true)]
async fn the_cheapest_type_is_launched_and_without_prices_the_smallest() {
    for (denied, expected) in [(&[][..], "t3.large"), (&["GetProducts"], "m7i.large")] {
        let rig = priced(json!({"instanceTypes": ["m7i.*", "m5.*", "t3.*"]}), denied).await;
        let instance = rig.submit(pod("p", json!({}), json!({"memory": "6Gi"}))).instance().await;
        assert_eq!(instance.instance_type, expected);
    }
}

#[tokio::test(start_paused = true)]
async fn spot_is_spread_and_keeps_away_from_what_was_just_interrupted() {
    let rig = priced(json!({"instanceTypes": ["m5.*", "m6i.*"], "market": "Spot"}), &[]).await;
    let place = |it: &Instance| (it.instance_type.clone(), it.zone.clone());
    let (first, mut counts) = (run_all(&rig, "a", 12).await, BTreeMap::new());
    first.iter().for_each(|it| *counts.entry(place(it)).or_insert(0) += 1);
    assert_eq!(Vec::from_iter(counts.values().copied()), [2; 6], "{counts:?}");

    rig.ec2.interrupt_spot(&first[0].id).unwrap();
    until("the interruption is counted", || rig.metrics().contains(r#"spot_interruptions_total{class="default"} 1"#))
        .await;
    let later = BTreeSet::from_iter(run_all(&rig, "b", 10).await.iter().map(place));
    assert!(later.len() == 5 && !later.contains(&place(&first[0])), "{later:?}");
}

#[tokio::test(start_paused = true)]
async fn a_budget_holds_through_a_burst_and_a_restart_and_for_each_namespace() {
    let class = json!({"budgets": [{"namespaces": ["*"], "maxHourly": "0.30"}], "warmPool": {"running": 1}});
    let rig = priced(class, &[]).await;
    let burst = Vec::from_iter((0..20).map(|index| rig.submit(plain(&format!("p{index}")))));
    assert!(burst[19].waits_for("BudgetExceeded").await.contains("$0.30"));
    sleep(10 * MINUTE).await;
    assert_eq!((burst.iter().filter(|it| it.is_done()).count(), rig.live().len()), (3, 4));

    drop(burst);
    let rig = rig.restart().await;
    let (waiting, mut elsewhere) = (rig.submit(plain("p3")), plain("q"));
    elsewhere.metadata.namespace = Some("other".into());
    rig.submit(elsewhere).instance().await;
    waiting.waits_for("BudgetExceeded").await;
    rig.delete("p0").await;
    waiting.instance().await;
}

#[tokio::test(start_paused = true)]
async fn without_prices_a_budget_allows_nothing() {
    let rig = priced(json!({"budgets": [{"namespaces": ["team"], "maxHourly": "9"}]}), &["GetProducts"]).await;
    let waiting = rig.submit(plain("p"));
    assert!(waiting.waits_for("PriceUnknown").await.contains("GetProducts"));
    assert_eq!(rig.launches(), 0);
    rig.ec2.configure(|settings| settings.denied_actions.clear());
    waiting.instance().await;
}

#[tokio::test(start_paused = true)]
async fn a_reservation_is_filled_first_although_its_type_costs_more() {
    let rig = priced(json!({}), &[]).await;
    let reservation = CapacityReservation { instance_type: "m5.xlarge".into(), zone: ZONES[2].into(), count: 2 };
    rig.ec2.configure(|settings| drop(settings.capacity_reservations.insert("cr-1".into(), reservation)));
    rig.set_class("default", json!({"capacityReservations": ["cr-gone", "cr-1"], "market": "SpotThenOnDemand"}));
    sleep(SECOND).await;
    let mut found = Vec::from_iter(
        run_all(&rig, "p", 3).await.into_iter().map(|it| (it.instance_type, it.capacity_reservation_id)),
    );
    found.sort();
    let reserved = ("m5.xlarge".to_owned(), Some("cr-1".to_owned()));
    assert_eq!(found, [("m5.large".to_owned(), None), reserved.clone(), reserved]);
}

#[tokio::test(start_paused = true)]
async fn pools_and_pods_pay_their_own_time_across_a_restart() {
    let rig = priced(json!({"warmPool": {"running": 1, "stopped": 1}, "rootVolume": {"sizeGiB": 73}}), &[]).await;
    sleep(2 * HOUR).await;
    let instance = rig.run("p").await;
    sleep(HOUR).await;
    let rig = rig.restart().await;
    sleep(2 * HOUR).await;
    rig.delete("p").await;
    sleep(5 * MINUTE).await;

    let (all, now) = (records(&rig).await, rig.ec2.now());
    let of_pod = all.iter().find(|record| record.id == instance.id).unwrap();
    // An m5.large and 73 GiB of gp3 are $0.096 and $0.008 an hour.
    let is_near = |found: f64, expected: f64| (found / expected - 1.0).abs() < 0.002;
    assert!(
        is_near(of_pod.pod_cost(now).as_f64(), 3.0 * 0.104) && is_near(of_pod.pool_cost.as_f64(), 2.0 * 0.104),
        "{of_pod:?}"
    );
    assert!(is_near(all.iter().map(|record| record.cost(now).as_f64()).sum(), rig.ec2.billed()), "{all:#?}");
}

async fn assert_matches_the_bill(rig: &Rig) {
    sleep(2 * MINUTE).await;
    let all = records(rig).await;
    let (reported, billed) = (all.iter().map(|it| it.cost(rig.ec2.now()).as_f64()).sum::<f64>(), rig.ec2.billed());
    assert!((reported / billed - 1.0).abs() < 0.01, "${reported} of ${billed}: {all:#?}");
}

#[tokio::test(start_paused = true)]
async fn an_instance_that_no_leader_wrote_of_is_found_after_its_end() {
    let rig = Rig::new(json!({"market": "Spot"}));
    rig.run("p").await;
    sleep(5 * MINUTE).await;
    rig.delete("p").await;
    rig.world.archive.set(LogArchive::in_memory()).unwrap();
    assert_matches_the_bill(&rig.restart().await).await;
}

#[tokio::test(start_paused = true)]
async fn a_slow_reply_to_a_termination_costs_nothing() {
    let rig = priced(json!({}), &[]).await;
    rig.run("p").await;
    sleep(2 * MINUTE).await;
    rig.ec2.inject(Fault::slow_reply(10 * SECOND).on("TerminateInstances"));
    rig.delete("p").await;
    assert_matches_the_bill(&rig).await;
}
