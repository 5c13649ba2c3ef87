//! The report, for people.

use anyhow::Result;
use jiff::Timestamp;

use super::report::{Report, Why};
use crate::commands::output::{or_dash, table};

pub fn render(report: &Report, now: Timestamp) -> Result<String> {
    let Report { cluster, installation, leader, nodes, classes, spare_instances, pods, problems } = report;
    let age = |time: Option<Timestamp>| or_dash(time.map(|time| age(now.duration_since(time).as_secs())));
    let ready = |ready: Option<bool>| or_dash(ready.map(|ready| if ready { "yes" } else { "no" }));
    let nodes = nodes.iter().map(|it| {
        [
            it.name.clone(),
            ready(it.ready) + if it.draining { ", draining" } else { "" },
            format!("{}/{}", it.os.as_str(), it.architecture.as_str()),
            it.pods.to_string(),
        ]
    });
    let classes = classes.iter().map(|it| {
        let [in_use, pending, warm, stopped] =
            [it.in_use, it.pending, it.warm, it.stopped].map(|count| count.to_string());
        let pool = format!("{} warm, {} stopped", it.warm_per_node, it.stopped_per_node);
        [it.name.clone(), ready(it.ready), in_use, pending, warm, stopped, pool, why(&it.why)]
    });
    let spares = spare_instances.iter().map(|it| {
        let (class, node, state) = (or_dash(it.class.as_ref()), or_dash(it.node.as_ref()), format!("{:?}", it.state));
        [
            it.instance.to_string(),
            class,
            node,
            state,
            it.instance_type.clone(),
            it.market.to_string(),
            age(it.launched_at),
        ]
    });
    let volumes = pods.iter().flat_map(|pod| {
        let row = |id| [format!("{id}"), format!("{}/{}", pod.namespace, pod.name), or_dash(pod.instance.as_ref())];
        pod.volumes.iter().map(row)
    });
    let pods = pods.iter().map(|it| {
        let [node, instance, kind] = [&it.node, &it.instance, &it.instance_type].map(|text| or_dash(text.as_ref()));
        let (name, market) = (format!("{}/{}", it.namespace, it.name), or_dash(it.market));
        let health = or_dash(it.health.map(|health| format!("{health:?}")));
        [
            name,
            node,
            it.class.clone(),
            it.phase.clone(),
            health,
            it.restarts.to_string(),
            instance,
            kind,
            market,
            age(it.created_at),
            why(&it.why),
        ]
    });
    let sections = [
        table(["NODE", "READY", "PLATFORM", "PODS"], nodes)?,
        table(["CLASS", "READY", "IN USE", "PENDING", "WARM", "STOPPED", "POOL PER NODE", "REASON"], classes)?,
        table(["SPARE INSTANCE", "CLASS", "NODE", "STATE", "TYPE", "MARKET", "AGE"], spares)?,
        table(
            ["POD", "NODE", "CLASS", "PHASE", "HEALTH", "RESTARTS", "INSTANCE", "TYPE", "MARKET", "AGE", "REASON"],
            pods,
        )?,
        table(["VOLUME", "POD", "INSTANCE"], volumes)?,
        table(["RESOURCE", "PROBLEM"], problems.iter().map(|it| [it.subject.clone(), it.problem.clone()]))?,
    ];
    let head = format!("{installation} of cluster {cluster}; leader: {}\n", leader.as_deref().unwrap_or("none"));
    let filled = sections.into_iter().filter(|section| section.lines().count() > 1);
    Ok([head].into_iter().chain(filled).collect::<Vec<_>>().join("\n"))
}

fn why(Why { reason, message }: &Why) -> String {
    [reason, message].into_iter().flatten().map(String::as_str).collect::<Vec<_>>().join(": ")
}

fn age(seconds: i64) -> String {
    let units = [(86400, 'd'), (3600, 'h'), (60, 'm')];
    let (length, unit) = units.into_iter().find(|(length, _)| seconds >= 2 * length).unwrap_or((1, 's'));
    format!("{}{unit}", seconds.max(0) / length)
}

#[cfg(test)]
mod tests {
    #[test]
    fn an_age_has_one_unit() {
        assert_eq!([-3, 119, 120, 7199, 7200, 172_800].map(super::age), ["0s", "119s", "2m", "119m", "2h", "2d"]);
    }
}
