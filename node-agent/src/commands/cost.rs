//! `node-agent cost`: the records' sums.

use std::collections::BTreeMap;
use std::str::FromStr;

use anyhow::{Result, bail};
use clap::Args;
use compute::class::annotations::{CLASS, HOURLY_PRICE};
use compute::cost::{Dollars, Record, RecordedPod};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use provider_core::Clock;
use provider_core::pod::{is_terminal, recorded_placement};
use serde_json::{Value, json};

use super::output::{RowsArgs, RowsFormat, csv, print, print_json, table};
use super::records::SinceArgs;
use super::target::{self, TargetArgs};

const BASIS: &str = "US dollars at AWS list prices, without discounts, taxes, data transfer or persistent volumes";

#[derive(Args)]
#[command(after_help = "\
Examples:
  node-agent cost
  node-agent cost --by label:team --since 24h -o csv > teams.csv
  kubectl -n solopod exec deploy/solopod -- node-agent cost --by class")]
pub struct CostArgs {
    #[command(flatten)]
    target: TargetArgs,
    /// What the pods are summed by: namespace, class or label:KEY.
    #[arg(long, default_value = "namespace", value_name = "WHAT")]
    by: Grouping,
    #[command(flatten)]
    since: SinceArgs,
    #[command(flatten)]
    output: RowsArgs,
}

#[derive(Clone)]
enum Grouping {
    Namespace,
    Class,
    Label(String),
}

impl FromStr for Grouping {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        match text.split_once([':', '=']) {
            None if text == "namespace" => Ok(Self::Namespace),
            None if text == "class" => Ok(Self::Class),
            Some(("label", key)) if !key.is_empty() => Ok(Self::Label(key.into())),
            _ => bail!("expected namespace, class or label:KEY"),
        }
    }
}

impl Grouping {
    /// The singular and the plural.
    fn words(&self) -> (&'static str, &'static str) {
        match self {
            Self::Namespace => ("namespace", "namespaces"),
            Self::Class => ("class", "classes"),
            Self::Label(_) => ("label", "labels"),
        }
    }

    fn of<'a>(&self, record: &'a Record, pod: &'a RecordedPod) -> &'a str {
        match self {
            Self::Namespace => &pod.namespace,
            Self::Class => &record.class,
            Self::Label(key) => pod.labels.get(key).map_or("", String::as_str),
        }
    }
}

#[derive(Clone, Copy, Default)]
struct Sum {
    hourly: Dollars,
    cost: Dollars,
    count: usize,
    /// Those whose price is unknown.
    unpriced: usize,
}

impl Sum {
    fn add(&mut self, record: &Record, hourly: Dollars, cost: Dollars) {
        (self.hourly, self.cost, self.count) = (self.hourly + hourly, self.cost + cost, self.count + 1);
        self.unpriced += usize::from(record.hourly.is_none());
    }

    fn json(&self, name: Option<(&str, &str)>) -> Value {
        let Self { hourly, cost, count, unpriced } = self;
        let mut row = json!({"hourly": hourly.as_f64(), "cost": cost.as_f64(), "count": count, "unpriced": unpriced});
        name.into_iter().for_each(|(key, name)| row[key] = name.into());
        row
    }
}

/// Pools and hosts are by class, and the snapshots of caches by namespace.
#[derive(Default)]
struct Report<'a> {
    pods: BTreeMap<&'a str, Sum>,
    pools: BTreeMap<&'a str, Sum>,
    hosts: BTreeMap<&'a str, Sum>,
    caches: BTreeMap<&'a str, Sum>,
    total: Sum,
}

impl<'a> Report<'a> {
    fn new(records: &'a [Record], by: &Grouping, now: Timestamp) -> Self {
        let mut report = Self::default();
        for record in records.iter().filter(|record| !record.instance_type.is_empty() || record.cache_of.is_some()) {
            let (hourly, cost, pod_cost) = (record.present_price(), record.cost(now), record.pod_cost(now));
            report.total.add(record, hourly, cost);
            if let Some(namespace) = &record.cache_of {
                report.caches.entry(namespace).or_default().add(record, hourly, cost);
                continue;
            }
            let others = if record.is_host() { &mut report.hosts } else { &mut report.pools };
            let Some(pod) = &record.pod else {
                others.entry(&record.class).or_default().add(record, hourly, cost);
                continue;
            };
            report.pods.entry(by.of(record, pod)).or_default().add(record, hourly, pod_cost);
            if record.claimed_at.is_some() {
                others.entry(&record.class).or_default().add(record, Dollars::default(), cost - pod_cost);
            }
        }
        report
    }

    fn rows(&self, kind: &'static str) -> impl Iterator<Item = [String; 6]> {
        let groups = [(kind, &self.pods), ("pool", &self.pools), ("idle hosts", &self.hosts), ("caches", &self.caches)];
        let rows = groups.into_iter().flat_map(|(kind, sums)| sums.iter().map(move |(name, sum)| (kind, *name, sum)));
        rows.chain([("total", "", &self.total)]).map(|(kind, name, Sum { hourly, cost, count, unpriced })| {
            [kind.into(), name.into(), hourly.to_string(), cost.to_string(), count.to_string(), unpriced.to_string()]
        })
    }
}

pub async fn run(args: CostArgs) -> Result<()> {
    let (settings, client) = (args.target.settings().await?, args.target.client().await?);
    let mut pods = Vec::new();
    for node in target::fleet(&client, &settings).await?.nodes {
        pods.extend(target::pods_on(&client, &node.name).await?);
    }
    let now = Clock::default().now();
    let (mut records, since) = args.since.read(&settings, now).await?;
    add_newest(&mut records, &pods, &settings.default_class, now);
    let (report, (one, many)) = (Report::new(&records, &args.by, now), args.by.words());
    match args.output.output {
        RowsFormat::Csv => print(&csv(["kind", "name", "hourly", "cost", "count", "unpriced"], report.rows(one))?),
        RowsFormat::Table => {
            let table = table(["KIND", "NAME", "HOURLY", "COST", "COUNT", "UNPRICED"], report.rows(one))?;
            print(&format!("{table}\nIn {BASIS}.\nIt counts all that has run since {since:.0}.\n"))
        }
        RowsFormat::Json => {
            let list = |key, sums: &BTreeMap<&str, Sum>| {
                Value::from_iter(sums.iter().map(|(it, sum)| sum.json(Some((key, it)))))
            };
            print_json(&json!({
                "basis": BASIS,
                "since": since,
                many: list(one, &report.pods),
                "pools": list("class", &report.pools),
                "idleHosts": list("class", &report.hosts),
                "caches": list("namespace", &report.caches),
                "total": report.total.json(None),
            }))
        }
    }
}

/// The archive is a second or so behind the pods. Whoever may edit a pod can edit its annotation, so a record counts first.
fn add_newest(records: &mut Vec<Record>, pods: &[Pod], default_class: &str, now: Timestamp) {
    let mut by_id: BTreeMap<_, _> = records.drain(..).map(|record| (record.id.clone(), record)).collect();
    for pod in pods.iter().filter(|pod| !is_terminal(pod)) {
        let Some(id) = recorded_placement(pod) else { continue };
        let record = by_id.entry(id.to_owned()).or_insert_with(|| {
            let mut record = Record::new(id, now);
            record.class = pod.annotations().get(CLASS).map_or(default_class, String::as_str).to_owned();
            record.instance_type = "unknown".into();
            record
        });
        if record.pod.is_none() || record.hourly.is_none() {
            let shown = pod.annotations().get(HOURLY_PRICE).and_then(|price| price.parse().ok());
            if record.pod.is_none() && record.hourly.is_some() {
                (record.accrued, record.accrued_at) = (record.cost(now), now);
                record.pool_cost = record.accrued;
            }
            (record.pod, record.hourly) = (Some(RecordedPod::of(pod)), shown.or(record.hourly));
        }
    }
    records.extend(by_id.into_values());
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_dollar_is_in_one_row() {
        let record = |fields: Value| {
            let mut record = json!({"class": "ci", "instanceType": "m5.large", "hourly": "1"});
            record.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
            serde_json::from_value::<Record>(record).unwrap()
        };
        let (pod, epoch) = (json!({"namespace": "a", "labels": {"team": "web"}}), Timestamp::UNIX_EPOCH);
        let records = [
            record(json!({"pod": pod, "claimedAt": epoch, "poolCost": "0.25"})),
            record(json!({"pod": {"namespace": "a"}, "endedAt": epoch, "accrued": "3"})),
            record(json!({"pod": pod, "hourly": null})),
            record(json!({"id": "i-1"})),
            record(json!({"id": "h-1"})),
            record(json!({"id": "snap-1", "instanceType": "", "cacheOf": "a"})),
        ];
        let report = Report::new(&records, &"label:team".parse().unwrap(), Timestamp::from_second(7200).unwrap());
        let expected = [
            "label  0.00 3.00 1 0",
            "label web 1.00 1.75 2 1",
            "pool ci 1.00 2.25 2 0",
            "idle hosts ci 1.00 2.00 1 0",
            "caches a 1.00 2.00 1 0",
            "total  4.00 11.00 6 1",
        ];
        assert_eq!(Vec::from_iter(report.rows("label").map(|row| row.join(" "))), expected);
    }
}
