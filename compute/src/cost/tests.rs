use std::time::Duration;

use jiff::Timestamp;

use super::usage::Rates;
use super::*;

/// Never edit this: users have such lines in their archives.
const VERSION_1: &str = r#"{"version":1,"id":"i-0a1","class":"batch","instanceType":"m6i.large","market":"Spot","zone":"us-east-1b","disk":{"sizeGiB":8,"type":"gp3"},"startedAt":"2026-12-31T10:00:00Z","claimedAt":"2026-12-31T11:00:00Z","endedAt":"2026-12-31T11:30:00Z","hourly":"0.04","accrued":"0.06","accruedAt":"2026-12-31T11:30:00Z","poolCost":"0.04","runningSince":null,"pod":{"uid":"u","namespace":"ci","name":"build-7","owner":"Job/build","labels":{"team":"web"}},"ending":{"reason":"OOMKilled","message":"container main","peakMemoryBytes":1073741824}}"#;
/// Nor this.
const OPEN_VERSION_1: &str = r#"{"version":1,"id":"i-0a2","class":"batch","instanceType":"m6i.large","market":"OnDemand","zone":"us-east-1b","disk":null,"startedAt":"1970-01-01T00:00:00Z","claimedAt":null,"endedAt":null,"hourly":"3.00","accrued":"2.00","accruedAt":"1970-01-01T01:00:00Z","poolCost":"0.00","runningSince":"1970-01-01T01:00:00Z","pod":null,"ending":null,"usage":{"runs":[{"startedAt":"1970-01-01T00:00:00Z","stoppedAt":"1970-01-01T00:30:00Z","isEstimate":false},{"startedAt":"1970-01-01T01:00:00Z","stoppedAt":null,"isEstimate":true}],"isHosted":false,"rates":{"instance":"2.00","volumes":"1.00"},"atOldRates":"0.00","atNewRates":"0.00"}}"#;

fn at(minutes: i64) -> Timestamp {
    Timestamp::from_second(minutes * 60).unwrap()
}

fn dollars(text: &str) -> Dollars {
    text.parse().unwrap()
}

fn running(id: &str, hourly: &str) -> Record {
    let mut record = Record { pod: Some(RecordedPod::default()), ..unpriced(id) };
    record.set_rates(rates(hourly, "0"), at(0));
    record
}

fn awaiting_archive() -> Ledger {
    let mut ledger = Ledger::default();
    ledger.await_archive();
    ledger
}

fn unpriced(id: &str) -> Record {
    let mut record = Record { usage: Some(Usage::default()), ..Record::new(id, at(0)) };
    record.edit_usage(|usage| usage.observe(at(0), None));
    record
}

fn rates(instance: &str, volumes: &str) -> Option<Rates> {
    Some(Rates { instance: dollars(instance), volumes: dollars(volumes) })
}

#[test]
fn a_record_of_version_1_opens_whole() {
    let record: Record = serde_json::from_str(VERSION_1).unwrap();
    assert_eq!(serde_json::to_string(&record).unwrap(), VERSION_1);
    assert_eq!((record.pod_cost(at(0)), record.pod_time(at(0))), (dollars("0.02"), Duration::from_mins(30)));
}

#[test]
fn amounts_are_exact_and_only_plain_ones_are_read() {
    assert_eq!((dollars("0.1") + dollars("0.2")).to_string(), "0.30");
    assert_eq!([dollars("0.0960000000").to_string(), dollars(" 3 ").to_string()], ["0.096", "3.00"]);
    for bad in ["", "-1", "$1", "1,5", "NaN", "inf", "1e9"] {
        assert!(bad.parse::<Dollars>().is_err(), "{bad}");
    }
}

#[test]
fn each_price_counts_for_its_time_and_a_run_for_at_least_a_minute() {
    let mut record = unpriced("i-1");
    for (minutes, price) in [(30, Some("1")), (60, Some("3")), (70, None)] {
        record.set_rates(price.and_then(|price| rates(price, "0")), at(minutes));
    }
    record.end(at(120));
    assert_eq!((record.cost(at(999)), record.present_price()), (dollars("4"), dollars("0")));
    let mut brief = running("i-2", "60");
    brief.end(at(0) + Duration::from_secs(5));
    assert_eq!(brief.cost(at(9)), dollars("1"));
}

#[test]
fn a_new_process_goes_on_from_the_archive_and_logs_each_pod_once() {
    let mut ledger = awaiting_archive();
    ledger.open("i-1", || running("i-1", "1"));
    ledger.set_ending("i-2", Ending { reason: "InstanceLost".into(), ..Ending::default() }, at(60));
    let mut earlier = running("i-1", "10");
    earlier.set_rates(rates("1", "0"), at(30));
    ledger.load(latest([earlier, running("i-2", "2"), running("i-3", "2")]), at(60));
    assert_eq!(Vec::from_iter(ledger.unconfirmed()), ["i-2", "i-3"]);
    assert_eq!(ledger.get("i-1").unwrap().cost(at(90)), dollars("6"));

    ["i-2", "i-3"].iter().for_each(|id| ledger.end(id, at(45), at(61)));
    let logged = |ledger: &mut Ledger| {
        Vec::from_iter(
            ledger.take_unlogged().into_iter().map(|it| format!("{} {}", it.cost(at(99)), it.ending.unwrap().reason)),
        )
    };
    assert_eq!(logged(&mut ledger), ["1.50 InstanceLost"]);
    ledger.expire(at(62));
    assert_eq!(logged(&mut ledger), ["1.50 Unknown"]);
    assert_eq!((ledger.take_unwritten().len(), ledger.has_unwritten()), (3, false));
}

#[test]
fn an_instance_that_ends_before_prices_are_known_gets_its_cost_later() {
    let mut ledger = awaiting_archive();
    ledger.open("i-1", || unpriced("i-1"));
    ledger.end("i-1", at(30), at(30));
    ledger.confirm("i-1");
    assert_eq!(ledger.unpriced().count(), 1);
    ledger.edit("i-1", |record| record.set_rates(rates("2", "0"), at(40)));
    assert!(ledger.get("i-1").is_none());
    assert_eq!(latest(ledger.take_unwritten())["i-1"].cost(at(99)), dollars("1"));
}

#[test]
fn a_late_write_of_a_deposed_leader_does_not_reopen_a_record() {
    let ended = |minutes| {
        let mut record = running("i-1", "1");
        record.end(at(minutes));
        record
    };
    assert_eq!(latest([running("i-1", "1"), ended(60), running("i-1", "1"), ended(90)])["i-1"], ended(60));
}

#[cfg(feature = "ec2")]
#[test]
fn a_product_with_no_price_in_dollars_is_left_out() {
    let product = |price| {
        let terms = serde_json::json!({"OnDemand": {"a": {"priceDimensions": {"b": {"pricePerUnit": price}}}}});
        serde_json::json!({"product": {"attributes": {"instanceType": "m5.large"}}, "terms": terms}).to_string()
    };
    let price = |price| aws::price_of(&product(price), "instanceType");
    assert_eq!(price(serde_json::json!({"USD": "0.0960000000"})), Some(("m5.large".into(), dollars("0.096"))));
    assert_eq!(
        [price(serde_json::json!({"USD": "0.0000000000"})), price(serde_json::json!({"CNY": "0.7"}))],
        [None, None]
    );
}

#[test]
fn a_start_that_the_last_leader_never_wrote_is_added_to_the_past() {
    let mut stopped = running("i-1", "2");
    stopped.edit_usage(|usage| usage.observe(at(0), Some(at(30))));
    let mut restarted = Record { usage: Some(Usage::default()), ..Record::new("i-1", at(120)) };
    restarted.edit_usage(|usage| usage.observe(at(120), None));
    let mut ledger = awaiting_archive();
    ledger.open("i-1", || restarted);
    ledger.load([("i-1".to_owned(), stopped)].into(), at(150));
    assert_eq!(ledger.get("i-1").unwrap().cost(at(180)), dollars("3"));
}

#[test]
fn the_times_of_ec2_replace_our_own_and_stale_ones_change_nothing() {
    let mut record = running("i-1", "60");
    let mut cost_after = |change: &dyn Fn(&mut Usage)| {
        record.edit_usage(change);
        record.cost(at(100)).to_string()
    };
    assert_eq!(cost_after(&|usage| usage.observe(at(0), Some(at(10)))), "10.00");
    assert_eq!(cost_after(&|usage| usage.observe(at(0), None)), "10.00");
    assert_eq!(cost_after(&|usage| usage.start(at(50))), "60.00");
    assert_eq!(cost_after(&|usage| usage.observe(at(0), Some(at(51)))), "60.00");
    assert_eq!(cost_after(&|usage| usage.observe(at(48), None)), "62.00");
    assert_eq!(cost_after(&|usage| usage.observe(at(48), Some(at(60)))), "22.00");
    // Started and stopped at once, with nobody looking.
    assert_eq!(cost_after(&|usage| usage.observe(at(70), Some(at(70)))), "23.00");
}

#[test]
fn the_least_minute_of_a_run_does_not_bill_the_disk_twice() {
    let mut record = unpriced("i-1");
    record.set_rates(rates("60", "6"), at(0));
    record.edit_usage(|usage| usage.observe(at(0), Some(at(0) + Duration::from_secs(5))));
    assert_eq!((record.cost(at(10)), record.hourly), (dollars("2"), Some(dollars("6"))));
}

#[test]
fn an_end_that_ec2_dates_earlier_is_written_again_and_logged_once() {
    let mut ledger = awaiting_archive();
    ledger.open("i-1", || Record { ending: Some(Ending::default()), ..running("i-1", "60") });
    ledger.end("i-1", at(10), at(10));
    assert_eq!(Vec::from_iter(ledger.unconfirmed()), ["i-1"]);
    ledger.end("i-1", at(8), at(11));
    ledger.confirm("i-1");
    assert_eq!(latest(ledger.take_unwritten())["i-1"].cost(at(99)), dollars("8"));
    assert_eq!((ledger.take_unlogged().len(), ledger.ids().len(), ledger.unconfirmed().count()), (1, 0, 0));
}

#[test]
fn an_open_record_of_version_1_can_be_metered_on() {
    let mut record: Record = serde_json::from_str(OPEN_VERSION_1).unwrap();
    assert_eq!(serde_json::to_string(&record).unwrap(), OPEN_VERSION_1);
    record.end(at(90));
    assert_eq!(record.cost(at(99)), dollars("3.50"));
}

#[test]
fn a_launch_time_that_differs_by_a_second_is_no_new_run() {
    let mut record = running("i-1", "60");
    record.edit_usage(|usage| usage.observe(at(0) + Duration::from_secs(1), Some(at(10))));
    assert_eq!(record.cost(at(99)), dollars("10"));
}

fn ended(mut record: Record, reason: &str) -> Record {
    record.ending = Some(Ending { reason: reason.into(), ..Ending::default() });
    record.end(at(10));
    record
}

#[test]
fn no_later_version_takes_away_a_price_or_a_reason() {
    let whole = ended(running("i-1", "1"), "Completed");
    for poorer in [ended(running("i-1", "1"), "Unknown"), ended(unpriced("i-1"), "Completed")] {
        assert_eq!(latest([whole.clone(), poorer])["i-1"], whole);
    }
}

#[test]
fn a_stale_listing_neither_replaces_a_complete_record_nor_logs_it_again() {
    let (mut ledger, stored) = (awaiting_archive(), ended(running("i-1", "1"), "Completed"));
    ledger.open("i-1", || unpriced("i-1"));
    ledger.load(latest([stored.clone()]), at(11));
    ledger.open("i-1", || unpriced("i-1"));
    assert_eq!(ledger.get("i-1"), Some(&stored));
    assert_eq!((ledger.take_unwritten(), ledger.take_unlogged()), (Vec::new(), Vec::new()));
}

#[test]
fn a_pod_that_ends_before_the_archive_is_read_is_logged_once() {
    let mut ledger = awaiting_archive();
    ledger.open("i-1", || Record { ending: Some(Ending::default()), ..running("i-1", "1") });
    ledger.end("i-1", at(10), at(10));
    ledger.load(latest([running("i-1", "1")]), at(11));
    assert_eq!((ledger.take_unwritten().len(), ledger.take_unlogged().len()), (1, 1));
}
