use std::process::Stdio;

use futures::{StreamExt, stream};
use kube::api::{ApiResource, DynamicObject, GroupVersionKind, ListParams, Patch, PatchParams};
use kube::runtime::{WatchStreamExt, watcher};
use kube::{Api, Client};
use serde_json::{Value, json};
use testkit::ec2::account;
use testkit::sandbox::{Output, Sandbox};
use testkit::{control_plane, tools};
use tokio::io::AsyncWriteExt;

use super::{TIMEOUT, pods};

/// A namespace of a test's own. When a wait or a command fails, it shows the pods, their events and the agents' logs.
pub struct TestNamespace {
    pub name: String,
    pub sandbox: Sandbox,
    pub client: Client,
}

impl TestNamespace {
    /// In the shared sandbox.
    pub async fn new() -> Self {
        Self::within(super::shared().await).await
    }

    pub async fn within(sandbox: Sandbox) -> Self {
        let client = sandbox.client().await.unwrap();
        let name = control_plane::create_namespace(&client, "test").await.unwrap();
        let space = Self { name, sandbox, client };
        // A pod's token volume needs it.
        space.until("v1", "ConfigMap", "kube-root-ca.crt", "exist", |_| true).await;
        space
    }

    /// The objects of one kind in this namespace.
    pub fn api(&self, api_version: &str, kind: &str) -> Api<DynamicObject> {
        let (group, version) = api_version.split_once('/').unwrap_or(("", api_version));
        let resource = ApiResource::from_gvk(&GroupVersionKind::gvk(group, version, kind));
        Api::namespaced_with(self.client.clone(), &self.name, &resource)
    }

    /// Creates or updates a namespaced object.
    pub async fn apply(&self, object: Value) -> Value {
        let api = self.api(object["apiVersion"].as_str().unwrap(), object["kind"].as_str().unwrap());
        let params = PatchParams::apply("test").force().validation_strict();
        json!(api.patch(object["metadata"]["name"].as_str().unwrap(), &params, &Patch::Apply(&object)).await.unwrap())
    }

    pub async fn list(&self, api_version: &str, kind: &str) -> Vec<Value> {
        self.api(api_version, kind).list(&ListParams::default()).await.unwrap().iter().map(|it| json!(it)).collect()
    }

    /// Watches an object until `test` holds. `what` completes "it did not …".
    pub async fn until(
        &self,
        api_version: &str,
        kind: &str,
        name: &str,
        what: &str,
        test: impl Fn(&Value) -> bool,
    ) -> Value {
        let only = watcher::Config::default().fields(&format!("metadata.name={name}"));
        let versions = watcher(self.api(api_version, kind), only).default_backoff().applied_objects();
        let passing = versions.flat_map(|seen| stream::iter(seen.ok().map(|it| json!(it)).filter(&test)));
        match tokio::time::timeout(TIMEOUT, std::pin::pin!(passing).next()).await {
            Ok(Some(object)) => object,
            _ => self.fail(&format!("{kind} {name} did not {what}")).await,
        }
    }

    /// Tries `look` until it finds something, for what cannot be watched.
    pub async fn eventually<T>(&self, what: &str, look: impl AsyncFnMut() -> Option<T>) -> T {
        match testkit::poll(TIMEOUT, look).await {
            Some(found) => found,
            None => self.fail(&format!("gave up waiting for {what}")).await,
        }
    }

    pub async fn pod_where(&self, name: &str, what: &str, test: impl Fn(&Value) -> bool) -> Value {
        self.until("v1", "Pod", name, what, test).await
    }

    pub async fn ready(&self, name: &str) -> Value {
        self.pod_where(name, "become ready", pods::is_ready).await
    }

    /// Waits for the pod to finish, which it must do in `phase`.
    pub async fn ended(&self, name: &str, phase: &str) -> Value {
        let finished = |pod: &Value| pod["status"]["phase"] == "Succeeded" || pod["status"]["phase"] == "Failed";
        let pod = self.pod_where(name, "finish", finished).await;
        if pod["status"]["phase"] != phase {
            self.fail(&format!("pod {name} did not end as {phase}")).await
        }
        pod
    }

    /// Creates a pod and waits until it is ready.
    pub async fn start(&self, name: &str, spec: Value) -> Value {
        self.apply(pods::pod(name, spec)).await;
        self.ready(name).await
    }

    /// Runs a pod to success and returns its log.
    pub async fn output(&self, name: &str, spec: Value) -> String {
        self.apply(pods::pod(name, spec)).await;
        self.ended(name, "Succeeded").await;
        self.logs(name).await
    }

    /// Deletes a pod and waits until it is gone.
    pub async fn delete(&self, name: &str) {
        self.kubectl(&["delete", "pod", name]).await;
    }

    pub async fn logs(&self, pod: &str) -> String {
        self.kubectl(&["logs", pod]).await
    }

    /// Runs a script in the pod's first container and returns what it printed.
    pub async fn exec(&self, pod: &str, script: &str) -> String {
        self.kubectl(&["exec", pod, "--", "sh", "-c", script]).await
    }

    /// Runs a script as root on an instance or beside a replica, and returns what it printed.
    pub async fn on_machine(&self, machine: &str, script: &str) -> String {
        let output = self.sandbox.exec(machine, &["sh", "-ec", script]).await.unwrap();
        assert_eq!(output.code, 0, "{output:?}");
        output.stdout
    }

    /// Creates an InstanceClass with these fields, named as this namespace is. Returns the patch that gives it to a pod.
    pub async fn own_class(&self, fields: Value) -> Value {
        let images = json!({"amd64": account::IMAGE_X86_64, "arm64": account::IMAGE_ARM64});
        let class = json!({
            "apiVersion": "solopod.io/v1alpha1", "kind": "InstanceClass", "metadata": {"name": self.name},
            "spec": pods::with(json!({"images": images, "instanceTypes": ["t3.*", "t4g.*"]}), fields),
        });
        assert_eq!(self.try_kubectl(&["create", "-f", "-"], class.to_string().as_bytes()).await.stderr, "");
        json!({"metadata": {"annotations": {"solopod.io/class": self.name}}})
    }

    /// Waits for a Warning event about `object` whose message holds `text`.
    pub async fn warning(&self, object: &str, text: &str) -> Value {
        let fits = |event: &Value| {
            let message = event["message"].as_str().unwrap_or_default();
            event["type"] == "Warning" && event["involvedObject"]["name"] == object && message.contains(text)
        };
        let what = format!("a warning about {object} with {text:?}");
        self.eventually(&what, async || self.list("v1", "Event").await.into_iter().find(fits)).await
    }

    /// Waits until EC2 has an instance shutting down or terminated.
    pub async fn terminated(&self, instance: &str) {
        let ended =
            async || (!self.sandbox.snapshot().await.unwrap().instances[instance].state.is_live()).then_some(());
        self.eventually(&format!("the end of {instance}"), ended).await;
    }

    /// Runs kubectl in this namespace, which must succeed, and returns what it printed.
    pub async fn kubectl(&self, arguments: &[&str]) -> String {
        let output = self.try_kubectl(arguments, b"").await;
        if output.code != 0 {
            self.fail(&format!("kubectl {arguments:?} failed: {output:#?}")).await
        }
        output.stdout
    }

    pub async fn try_kubectl(&self, arguments: &[&str], input: &[u8]) -> Output {
        let mut child = self.command(arguments).stdin(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let mut stdin = child.stdin.take().unwrap();
        let run = async { tokio::join!(async move { stdin.write_all(input).await }, child.wait_with_output()).1 };
        match tokio::time::timeout(TIMEOUT, run).await {
            Ok(output) => output.unwrap().into(),
            Err(_) => self.fail(&format!("kubectl {arguments:?} did not end")).await,
        }
    }

    /// kubectl in this namespace, with its output piped, to be killed on drop.
    pub fn command(&self, arguments: &[&str]) -> tokio::process::Command {
        let mut command = tokio::process::Command::from(self.sandbox.command("kubectl"));
        command.args(["--namespace", &self.name]).args(arguments).stdout(Stdio::piped()).kill_on_drop(true);
        command
    }

    pub async fn fail(&self, problem: &str) -> ! {
        let logs = self.sandbox.logs();
        let mut report = String::new();
        for pod in self.list("v1", "Pod").await {
            report += &format!("\n--- pod {}\n{:#}", pod["metadata"]["name"], pod["status"]);
            let instance = pods::condition(&pod, "solopod.io/Placed")["message"].as_str().unwrap_or("none");
            for log in logs.join(instance).read_dir().into_iter().flatten().flatten() {
                report += &format!("\n--- {instance} {}\n{}", log.file_name().display(), tools::log_tail(&log.path()));
            }
        }
        report += "\n--- events";
        for event in self.list("v1", "Event").await {
            report += &format!("\n{} {} {}", event["involvedObject"]["name"], event["reason"], event["message"]);
        }
        report += &format!("\n--- node-agent\n{}", tools::log_tail(&logs.join("node-agent-0.log")));
        panic!("{report}\n=== in namespace {}: {problem}", self.name)
    }
}

impl Drop for TestNamespace {
    /// Frees the namespace's instances for the tests that follow.
    fn drop(&mut self) {
        let mut delete = self.sandbox.command("kubectl");
        let _ = delete.args(["delete", "namespace", &self.name, "--wait=false"]).output();
    }
}
