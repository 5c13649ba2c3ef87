//! Runs one case on both nodes of a sandbox.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use futures::StreamExt;
use futures::stream::BoxStream;
use k8s_openapi::api::core::v1::Pod;
use kube::Api;
use kube::api::{DynamicObject, ListParams, LogParams};
use kube::runtime::{WatchStreamExt, watcher};
use serde_json::{Value, json};
use testkit::sandbox::KUBELET_NODE;
use tokio::time::timeout;

use super::case::{self, has_ended, is_settled, statuses, text};
use super::differences::is_on_purpose;
use super::observation::Observation;
use crate::harness::TestNamespace;

/// For a pod to settle, and to go. One that does not is compared as it is.
const PATIENCE: Duration = Duration::from_secs(90);
/// For which a status that differs may still catch up.
const LAG: Duration = Duration::from_secs(10);

/// Each is `NAME: SOLOPOD'S | KUBELET'S`.
pub type Differences = Vec<String>;

/// The differences that are not on purpose, or why the API server refuses the case.
pub async fn compare(space: &TestNamespace, case: &Value) -> kube::Result<Differences> {
    let (mut ours, mut theirs) =
        tokio::try_join!(Run::start(space, case, "solopod"), Run::start(space, case, KUBELET_NODE))?;
    let mut found = Vec::new();
    let agree = async || {
        let (ours, theirs) = tokio::join!(ours.observe(), theirs.observe());
        found = differences(&ours, &theirs);
        found.is_empty().then_some(())
    };
    testkit::poll(LAG, agree).await;
    let (ours, theirs) = tokio::join!(ours.delete(), theirs.delete());
    Ok(if found.is_empty() { differences(&ours, &theirs) } else { found })
}

fn differences(ours: &Observation, theirs: &Observation) -> Differences {
    let names: BTreeSet<_> = ours.values.keys().chain(theirs.values.keys()).collect();
    let pairs = names
        .into_iter()
        .map(|name| (name, [ours, theirs].map(|it| it.values.get(name).map_or("nothing", String::as_str))));
    let has_instance = ours.values.keys().any(|name| name.ends_with("status.podIP"));
    let lines = pairs
        .filter(|(_, [ours, theirs])| ours != theirs)
        .map(|(name, [ours, theirs])| format!("{name}: {ours} | {theirs}"));
    let is_explained =
        |line: &String| is_on_purpose(line) || !has_instance && is_on_purpose(&format!("with no instance, {line}"));
    lines.filter(|line| !is_explained(line)).collect()
}

/// One pod.
struct Run<'a> {
    space: &'a TestNamespace,
    name: String,
    pod: Value,
    events: BoxStream<'static, watcher::Result<watcher::Event<DynamicObject>>>,
    is_gone: bool,
}

impl<'a> Run<'a> {
    /// Returns when the pod has settled, and its containers have printed all that they will.
    async fn start(space: &'a TestNamespace, case: &Value, node: &str) -> kube::Result<Self> {
        static COUNT: AtomicU32 = AtomicU32::new(0);
        loop {
            let (api, name) = (space.api("v1", "Pod"), format!("pod-{:05}", COUNT.fetch_add(1, Ordering::Relaxed)));
            let pod = serde_json::from_value(case::pod(case, &name, node)).unwrap();
            let pod = json!(api.create(&Default::default(), &pod).await?);
            let only = watcher::Config::default().fields(&format!("metadata.name={name}"));
            let mut run =
                Self { space, name, pod, events: watcher(api, only).default_backoff().boxed(), is_gone: false };
            run.follow(is_settled).await;
            if !is_settled(&run.pod) {
                run.print_warnings().await;
            }
            if node != KUBELET_NODE || run.is_a_fair_reference() {
                testkit::poll(PATIENCE, async || run.has_printed_all().await.then_some(())).await;
                return Ok(run);
            }
            run.delete().await;
        }
    }

    async fn follow(&mut self, is_done: impl Fn(&Value) -> bool) {
        let following = async {
            while !self.is_gone && !is_done(&self.pod) {
                match self.events.next().await.unwrap() {
                    Ok(watcher::Event::Apply(pod) | watcher::Event::InitApply(pod)) => self.pod = json!(pod),
                    Ok(watcher::Event::Delete(pod)) => (self.pod, self.is_gone) = (json!(pod), true),
                    _ => {}
                }
            }
        };
        let _ = timeout(PATIENCE, following).await;
    }

    /// Not if the kubelet's node was full, or if it wrote an outdated status last, as it rarely does.
    fn is_a_fair_reference(&self) -> bool {
        let is_outdated = has_ended(&self.pod) && statuses(&self.pod).any(|it| it["state"]["running"].is_object());
        !is_outdated && !text(&self.pod["status"]["reason"]).starts_with("OutOf")
    }

    async fn print_warnings(&self) {
        let only = ListParams::default().fields(&format!("involvedObject.name={},type=Warning", self.name));
        for event in self.space.api("v1", "Event").list(&only).await.unwrap() {
            println!("{} on {} has not settled: {}", self.name, self.pod["spec"]["nodeName"], event.data["message"]);
        }
    }

    async fn has_printed_all(&self) -> bool {
        for status in statuses(&self.pod).filter(|status| status["state"]["running"].is_object()) {
            if !self.log(status).await.contains("## serve") {
                return false;
            }
        }
        true
    }

    async fn log(&self, status: &Value) -> String {
        let pods = Api::<Pod>::namespaced(self.space.client.clone(), &self.space.name);
        let which = LogParams { container: Some(text(&status["name"]).into()), ..LogParams::default() };
        pods.logs(&self.name, &which).await.unwrap_or_else(|error| error.to_string())
    }

    async fn observe(&mut self) -> Observation {
        self.pod = json!(self.space.api("v1", "Pod").get(&self.name).await.unwrap());
        let mut seen = Observation::of(&self.pod);
        seen.add_status(if has_ended(&self.pod) { "final status" } else { "status" }, &self.pod["status"]);
        for status in statuses(&self.pod).filter(|status| status["containerID"].is_string()) {
            seen.add_log(text(&status["name"]), &self.log(status).await);
        }
        seen
    }

    /// Returns the last status, unless the pod had ended by itself.
    async fn delete(mut self) -> Observation {
        let had_ended = has_ended(&self.pod);
        self.space.api("v1", "Pod").delete(&self.name, &Default::default()).await.unwrap();
        self.follow(|_| had_ended).await;
        let mut seen = Observation::of(&self.pod);
        if !had_ended {
            seen.add_status("after deletion, status", &self.pod["status"]);
        }
        seen
    }
}
