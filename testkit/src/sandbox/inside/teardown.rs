//! Emptying the cluster before the last audit.

use std::time::Duration;

use anyhow::Result;
use futures::{StreamExt, stream};
use k8s_openapi::api::core::v1::Pod;
use kube::api::{DeleteParams, ListParams, Patch, PatchParams};
use kube::{Api, ResourceExt};
use provider_core::node_group;
use rustix::process::Signal;
use serde_json::json;
use tokio::time::{Instant, sleep};

use super::World;

const CONCURRENT_DELETIONS: usize = 16;

impl World {
    /// Ends all faults and deletes all pods. Returns the names of those that are still there after `patience`.
    pub(super) async fn teardown(&self, patience: Duration) -> Result<Vec<String>> {
        self.plane.freeze_controllers();
        self.ec2.clear_faults();
        self.ec2.configure(|settings| settings.outage = false);
        self.network.set_partitioned(false)?;
        for replica in &self.replicas {
            replica.signal(Signal::CONT).await;
        }
        let deadline = Instant::now() + patience;
        loop {
            let pods = Api::<Pod>::all(self.client.clone()).list(&ListParams::default()).await?.items;
            if pods.is_empty() || Instant::now() >= deadline {
                let name = |pod: &Pod| format!("{}/{}", pod.namespace().unwrap_or_default(), pod.name_any());
                return Ok(pods.iter().map(name).collect());
            }
            // What fails is tried again in the next round, and reported if it stays.
            let delete = |pod| async { drop(self.delete(pod).await) };
            stream::iter(pods).for_each_concurrent(CONCURRENT_DELETIONS, delete).await;
            sleep(Duration::from_millis(250)).await;
        }
    }

    async fn delete(&self, pod: Pod) -> kube::Result<()> {
        let api = Api::<Pod>::namespaced(self.client.clone(), &pod.namespace().unwrap_or_default());
        // The controllers that would remove them are frozen.
        if !pod.finalizers().is_empty() {
            let none = Patch::Merge(json!({"metadata": {"finalizers": null}}));
            api.patch(&pod.name_any(), &PatchParams::default(), &none).await?;
        }
        // On other nodes there may be no kubelet to finish a graceful deletion.
        let node = pod.spec.as_ref().and_then(|spec| spec.node_name.as_deref());
        let grace = u32::from(node.is_some_and(|node| self.settings.node_names().contains(&node_group(node))));
        if pod.metadata.deletion_grace_period_seconds.is_none_or(|set| set > grace.into()) {
            api.delete(&pod.name_any(), &DeleteParams::default().grace_period(grace)).await?;
        }
        Ok(())
    }
}
