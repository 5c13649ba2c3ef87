//! Timings summed up, for people and for programs.

use std::collections::BTreeMap;
use std::io::Write;
use std::time::Duration;

use serde::{Serialize, Serializer};

use super::{Dimensions, Metric, MetricSink};

const HEADINGS: &str = "DISTRIBUTION\tTYPE\tARCH\tOS\tOS IMAGE\tLAUNCH TO\tNODES\tMIN\tMEDIAN\tMAX";

/// A sink that sums up each metric for each set of dimensions. It serializes as a list of those rows.
#[derive(Clone, Debug, Default)]
pub struct Report {
    times: BTreeMap<(Dimensions, Metric), Vec<Duration>>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Row<'a> {
    metric: &'static str,
    dimensions: &'a Dimensions,
    nodes: usize,
    min_seconds: f64,
    median_seconds: f64,
    max_seconds: f64,
}

impl MetricSink for Report {
    fn record(&mut self, metric: Metric, dimensions: &Dimensions, time: Duration) {
        let sorted = self.times.entry((dimensions.clone(), metric)).or_default();
        sorted.insert(sorted.partition_point(|other| *other <= time), time);
    }
}

impl Serialize for Report {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.rows())
    }
}

impl Report {
    /// The rows in aligned columns. Those of the reduced set have `*` as their OS and OS image.
    pub fn table(&self) -> String {
        let mut text = format!("{HEADINGS}\n");
        for Row { metric, dimensions: kind, nodes, min_seconds, median_seconds, max_seconds } in self.rows() {
            let (os, image) = (kind.os.as_deref().unwrap_or("*"), kind.os_image.as_deref().unwrap_or("*"));
            let cells =
                [kind.distribution.as_deref().unwrap_or("-"), &kind.instance_type, &kind.architecture, os, image];
            // These values come from the nodes, so they may hold control characters.
            let cells = cells.map(|cell| cell.replace(char::is_control, " ")).join("\t");
            text += &format!("{cells}\t{metric}\t{nodes}\t{min_seconds}s\t{median_seconds}s\t{max_seconds}s\n");
        }
        let mut columns = tabwriter::TabWriter::new(Vec::new());
        let aligned = columns.write_all(text.as_bytes()).ok().and_then(|()| columns.into_inner().ok());
        aligned.and_then(|bytes| String::from_utf8(bytes).ok()).unwrap_or(text)
    }

    fn rows(&self) -> impl Iterator<Item = Row<'_>> {
        self.times.iter().map(|((dimensions, metric), sorted)| {
            let (nodes, seconds) = (sorted.len(), |index: usize| sorted[index].as_secs_f64());
            Row {
                metric: metric.name(),
                dimensions,
                nodes,
                min_seconds: seconds(0),
                median_seconds: seconds((nodes - 1) / 2).midpoint(seconds(nodes / 2)),
                max_seconds: seconds(nodes - 1),
            }
        })
    }
}
