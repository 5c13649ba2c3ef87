//! A `ResourceProvider` of one's own: each managed node has four licence seats, and a pod that requests
//! `example.com/seat` is told its numbers in an annotation.
//!
//! Label a node `example.com/licensed=true`, and run this against the cluster of your kubeconfig.

use std::collections::BTreeMap;
use std::sync::Arc;

use async_trait::async_trait;
use k8s_openapi::api::core::v1::Pod;
use kube::api::Patch;
use kube::core::Selector;
use kube::{Api, Client, ResourceExt};
use parking_lot::Mutex;
use provider_core::events::Recorder;
use provider_core::node::{
    InstanceDetails, ManagedNode, NodeManager, NodeManagerSettings, ResourceError, ResourceProvider, Support,
};
use provider_core::{BoxError, Clock, PodUid};
use serde_json::json;

const SEAT: &str = "example.com/seat";
const SEATS_PER_NODE: u32 = 4;

struct Seats {
    client: Client,
    /// Who has each seat, by node.
    holders: Mutex<BTreeMap<String, BTreeMap<u32, PodUid>>>,
}

#[async_trait]
impl ResourceProvider for Seats {
    fn resource(&self) -> &'static str {
        SEAT
    }

    fn supports(&self, _: &InstanceDetails) -> Support {
        Support::Yes
    }

    /// The annotations are the only record, so a restart rebuilds the table from them.
    async fn initialise(&self, node: &ManagedNode) -> Result<(), ResourceError> {
        let mut holders = BTreeMap::new();
        for pod in node.pods() {
            let uid = PodUid::of(&pod).map_err(ResourceError::other)?;
            let seats: Option<Vec<u32>> = pod.annotations().get(SEAT).and_then(|text| serde_json::from_str(text).ok());
            holders.extend(seats.into_iter().flatten().map(|seat| (seat, uid.clone())));
        }
        self.holders.lock().insert(node.name.clone(), holders);
        Ok(())
    }

    async fn deinitialise(&self, node: &ManagedNode) -> Result<(), ResourceError> {
        self.holders.lock().remove(&node.name);
        Ok(())
    }

    fn capacity(&self, _: &ManagedNode) -> u32 {
        SEATS_PER_NODE
    }

    async fn allocate(&self, node: &ManagedNode, pod: &Pod, count: u32) -> Result<(), ResourceError> {
        if pod.annotations().contains_key(SEAT) {
            return Ok(());
        }
        let uid = PodUid::of(pod).map_err(ResourceError::other)?;
        let seats = take_seats(self.holders.lock().entry(node.name.clone()).or_default(), &uid, count)?;
        let patch = json!({ "metadata": { "uid": uid, "annotations": { SEAT: json!(seats).to_string() } } });
        let pods = Api::<Pod>::namespaced(self.client.clone(), &pod.namespace().unwrap_or_default());
        pods.patch(&pod.name_any(), &Default::default(), &Patch::Merge(patch)).await.map_err(ResourceError::other)?;
        Ok(())
    }

    async fn release(&self, node: &ManagedNode, pod: &PodUid) -> Result<(), ResourceError> {
        self.holders.lock().entry(node.name.clone()).or_default().retain(|_, holder| holder != pod);
        node.retry_pods();
        Ok(())
    }
}

/// A repeat gives the same seats.
fn take_seats(holders: &mut BTreeMap<u32, PodUid>, pod: &PodUid, count: u32) -> Result<Vec<u32>, ResourceError> {
    let own = holders.iter().filter(|(_, holder)| *holder == pod).map(|(seat, _)| *seat);
    let free = (1..=SEATS_PER_NODE).filter(|seat| !holders.contains_key(seat));
    let seats: Vec<_> = own.chain(free).take(count as usize).collect();
    if seats.len() < count as usize {
        return Err(ResourceError::Full);
    }
    holders.extend(seats.iter().map(|seat| (*seat, pod.clone())));
    Ok(seats)
}

/// Hands out seats for ever. A provider that needs facts from EC2 can join `eni::branch::BranchController` instead.
pub async fn serve(client: Client) {
    let recorder = Recorder::new(client.clone(), "seats", Clock::default());
    let seats = Arc::new(Seats { client: client.clone(), holders: Mutex::default() });
    let manager = NodeManager::without_ec2(client, recorder.clone(), NodeManagerSettings::default())
        .node_selector(Selector::from_iter([("example.com/licensed", "true")]))
        .provider(seats);
    tokio::join!(manager.run(), recorder.run());
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
    serve(Client::try_default().await?).await;
    Ok(())
}
