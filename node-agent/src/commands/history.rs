//! `node-agent history`: the records of pods that have ended.

use anyhow::Result;
use clap::Args;
use compute::cost::{Dollars, Record};
use compute::ec2::CapacityType;
use jiff::Timestamp;
use provider_core::Clock;
use serde::Serialize;

use super::output::{RowsArgs, RowsFormat, csv, or_dash, print, print_json, table};
use super::records::SinceArgs;
use super::target::TargetArgs;

#[derive(Args)]
#[command(after_help = "\
Examples:
  node-agent history --since 1h
  node-agent history ci/build- -o json | jq '.pods[] | select(.reason != \"Completed\")'")]
pub struct HistoryArgs {
    #[command(flatten)]
    target: TargetArgs,
    /// Lists only the pods whose NAMESPACE/NAME holds this text.
    #[arg(default_value = "", hide_default_value = true)]
    text: String,
    #[command(flatten)]
    since: SinceArgs,
    #[command(flatten)]
    output: RowsArgs,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Row {
    ended_at: Timestamp,
    namespace: String,
    name: String,
    uid: String,
    owner: Option<String>,
    class: String,
    instance: Option<String>,
    instance_type: Option<String>,
    market: Option<CapacityType>,
    zone: Option<String>,
    seconds: u64,
    peak_memory_bytes: Option<u64>,
    #[serde(serialize_with = "as_number")]
    cost: Option<Dollars>,
    reason: String,
    message: String,
}

fn as_number<S: serde::Serializer>(amount: &Option<Dollars>, serializer: S) -> Result<S::Ok, S::Error> {
    amount.map(Dollars::as_f64).serialize(serializer)
}

impl Row {
    fn of(record: Record) -> Option<Self> {
        let (ended_at, had_instance) = (record.ended_at?, !record.instance_type.is_empty());
        let (seconds, cost) = (record.pod_time(ended_at).as_secs(), record.pod_cost(ended_at));
        let (pod, ending) = (record.pod?, record.ending.unwrap_or_default());
        Some(Self {
            ended_at,
            namespace: pod.namespace,
            name: pod.name,
            uid: pod.uid,
            owner: pod.owner,
            class: record.class,
            instance: had_instance.then_some(record.id),
            instance_type: had_instance.then_some(record.instance_type),
            market: had_instance.then_some(record.market),
            zone: had_instance.then_some(record.zone),
            seconds,
            peak_memory_bytes: ending.peak_memory_bytes,
            cost: (record.hourly.is_some() || !had_instance).then_some(cost),
            reason: ending.reason,
            message: ending.message,
        })
    }

    fn cells(&self, missing: fn(Option<String>) -> String) -> [String; 13] {
        let known = |text: &String| Some(text.clone());
        [
            Some(format!("{:.0}", self.ended_at)),
            known(&self.namespace),
            known(&self.name),
            self.owner.clone(),
            self.instance.clone(),
            self.instance_type.clone(),
            self.market.map(|market| market.to_string()),
            self.zone.clone(),
            Some(self.seconds.to_string()),
            self.peak_memory_bytes.map(|bytes| bytes.div_ceil(1 << 20).to_string()),
            self.cost.map(|cost| cost.to_string()),
            known(&self.reason),
            known(&self.message),
        ]
        .map(missing)
    }
}

pub async fn run(args: HistoryArgs) -> Result<()> {
    let (records, _) = args.since.read(&args.target.settings().await?, Clock::default().now()).await?;
    let mut rows: Vec<_> = records.into_iter().filter_map(Row::of).collect();
    rows.retain(|row| format!("{}/{}", row.namespace, row.name).contains(&args.text));
    rows.sort_by_key(|row| row.ended_at);
    let head = [
        "ended",
        "namespace",
        "name",
        "owner",
        "instance",
        "type",
        "market",
        "zone",
        "seconds",
        "peak-mib",
        "cost",
        "reason",
        "message",
    ];
    match args.output.output {
        RowsFormat::Json => print_json(&serde_json::json!({"pods": rows})),
        RowsFormat::Csv => print(&csv(head, rows.iter().map(|row| row.cells(Option::unwrap_or_default)))?),
        RowsFormat::Table => {
            let head = head.map(str::to_uppercase);
            print(&table(head.each_ref().map(String::as_str), rows.iter().map(|row| row.cells(or_dash)))?)
        }
    }
}
