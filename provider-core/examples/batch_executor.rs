//! A small batch executor: it runs each command as a pod of its owner, a few at a time, and removes the finished pods.
//!
//! The kubeconfig's user must be allowed to impersonate the owner, and the owner to create pods.
//!
//! ```sh
//! cargo run --example batch_executor -- alice busybox 'echo one' 'exit 1'
//! ```

use std::collections::{BTreeMap, BTreeSet};

use futures::StreamExt;
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use kube::core::Selector;
use provider_core::BoxError;
use provider_core::cluster::{ClusterContext, ClusterIdentity, KubeContext, Owner};
use provider_core::pod::is_terminal;
use serde_json::json;

const EXECUTOR_LABEL: &str = "example.com/executor";
const AT_ONCE: usize = 2;

/// A context that caches this executor's pods and nothing else.
pub fn context(client: kube::Client, namespace: &str) -> KubeContext {
    let identity = ClusterIdentity::new("example", "default");
    let labels = Selector::from_iter([(EXECUTOR_LABEL.to_owned(), identity.id.clone())]);
    KubeContext::builder(client, identity).namespace(namespace).managed_pods(labels).build()
}

/// Runs the commands, and returns how each one's pod ended, in their order.
pub(crate) async fn execute(
    cluster: &dyn ClusterContext,
    owner: &Owner,
    image: &str,
    commands: &[String],
) -> Result<Vec<String>, BoxError> {
    let mut changes = cluster.watch_pods()?;
    cluster.start().await?;
    let mut outcomes = vec![String::new(); commands.len()];
    let (mut waiting, mut running, mut leaving) = (commands.iter().enumerate(), BTreeMap::new(), BTreeSet::new());
    loop {
        // Pods that were just submitted are among these, so one that is missing has really gone.
        let pods: BTreeMap<_, _> = cluster.managed_pods()?.into_iter().map(|pod| (pod.name_any(), pod)).collect();
        leaving.retain(|name| pods.contains_key(name));
        for (name, index) in running.extract_if(.., |name, _| pods.get(name).is_none_or(|pod| is_terminal(pod))) {
            let pod = pods.get(&name);
            outcomes[index] = pod.and_then(|pod| pod.status.clone()?.phase).unwrap_or("Deleted".into());
            if let Some(pod) = pod {
                cluster.queue_deletion(pod)?;
                leaving.insert(name);
            }
        }
        for (index, command) in waiting.by_ref().take(AT_ONCE - running.len()) {
            let pod = cluster.submit_pod(job(cluster.identity(), image, command)?, owner).await?;
            running.insert(pod.name_any(), index);
        }
        if running.is_empty() && leaving.is_empty() {
            cluster.stop().await;
            return Ok(outcomes);
        }
        // A change is only a reason to look again.
        changes.next().await.ok_or("the context was stopped")?;
    }
}

fn job(cluster: &ClusterIdentity, image: &str, command: &str) -> serde_json::Result<Pod> {
    serde_json::from_value(json!({
        "metadata": {"generateName": "job-", "labels": {EXECUTOR_LABEL: cluster.id}},
        "spec": {
            "restartPolicy": "Never",
            "tolerations": [{"key": "virtual-kubelet.io/provider", "operator": "Exists"}],
            "containers": [{"name": "job", "image": image, "command": ["sh", "-c", command]}],
        },
    }))
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [user, image, commands @ ..] = &arguments[..] else { return Err("usage: OWNER IMAGE COMMAND...".into()) };
    let client = kube::Client::try_default().await?;
    let cluster = context(client.clone(), client.default_namespace());
    for (command, outcome) in commands.iter().zip(execute(&cluster, &Owner::new(user), image, commands).await?) {
        println!("{outcome}\t{command}");
    }
    Ok(())
}
