//! Stands in for the controller of the EBS CSI driver: it provisions, grows and deletes volumes, and attaches none.
//!
//! It follows the rules of Kubernetes' external provisioner and resizer, and refuses what they refuse.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use futures::{StreamExt, stream};
use k8s_openapi::api::core::v1::{Node, PersistentVolume, PersistentVolumeClaim};
use k8s_openapi::api::storage::v1::{CSINode, StorageClass};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use kube::api::{Patch, PatchParams};
use kube::runtime::{WatchStreamExt, reflector, watcher};
use kube::{Api, Client, Resource, ResourceExt};
use provider_core::events::Recorder;
use provider_core::pod::{Cause, EventKind};
use provider_core::{Clock, ParsedQuantity, VolumeId, error_chain};
use serde_json::{Value, json};

use crate::ec2::{Simulator, VolumeSeed};
use crate::sandbox::layout::SandboxDir;

const DRIVER: &str = "ebs.csi.aws.com";
const ZONE: &str = "topology.kubernetes.io/zone";
const ZONE_KEYS: [&str; 2] = [ZONE, "topology.ebs.csi.aws.com/zone"];
const PROVISIONED_BY: &str = "pv.kubernetes.io/provisioned-by";
const RETRY: Duration = Duration::from_secs(1);

/// The driver, and the default StorageClass.
pub fn manifests() -> [Value; 2] {
    let spec = json!({"attachRequired": true, "podInfoOnMount": false, "fsGroupPolicy": "File"});
    let annotations = json!({"storageclass.kubernetes.io/is-default-class": "true"});
    [
        json!({"apiVersion": "storage.k8s.io/v1", "kind": "CSIDriver", "metadata": {"name": DRIVER}, "spec": spec}),
        json!({
            "apiVersion": "storage.k8s.io/v1", "kind": "StorageClass", "metadata": {"name": "gp3", "annotations": annotations},
            "provisioner": DRIVER, "volumeBindingMode": "WaitForFirstConsumer", "allowVolumeExpansion": true,
        }),
    ]
}

struct Provisioner {
    client: Client,
    ec2: Simulator,
    dir: SandboxDir,
}

pub async fn run(client: Client, ec2: Simulator, dir: SandboxDir) -> Result<()> {
    let ((claims, claim_writer), (volumes, volume_writer)) = (reflector::store(), reflector::store());
    let of_claims = watcher(Api::<PersistentVolumeClaim>::all(client.clone()), Default::default());
    let of_volumes = watcher(Api::<PersistentVolume>::all(client.clone()), Default::default());
    let of_claims = of_claims.default_backoff().reflect(claim_writer).map(drop);
    let of_volumes = of_volumes.default_backoff().reflect(volume_writer).map(drop);
    let mut changes = stream::select(of_claims, of_volumes).ready_chunks(1000).boxed();
    let recorder = Recorder::new(client.clone(), DRIVER, Clock::default());
    let provisioner = Provisioner { client, ec2, dir };
    loop {
        let _ = tokio::time::timeout(RETRY, changes.next()).await;
        for claim in claims.state() {
            if let Err(error) = provisioner.provision(&claim).await {
                recorder.record(
                    claim.object_ref(&()),
                    EventKind::Warning,
                    Cause::new("ProvisioningFailed", error_chain(&*error)),
                );
            }
        }
        for volume in volumes.state() {
            let claim = volume.spec.as_ref().and_then(|spec| spec.claim_ref.as_ref());
            let claim = claims.find(|it| claim.is_some_and(|owner| owner.uid == it.metadata.uid));
            // What fails, such as deleting a volume that is attached, is tried again.
            let _ = provisioner.maintain(&volume, claim.as_deref()).await;
        }
    }
}

impl Provisioner {
    async fn provision(&self, claim: &PersistentVolumeClaim) -> Result<()> {
        let spec = claim.spec.clone().unwrap_or_default();
        let is_ours =
            claim.annotations().get("volume.kubernetes.io/storage-provisioner").is_some_and(|it| it == DRIVER);
        if !is_ours || spec.volume_name.is_some() || claim.metadata.deletion_timestamp.is_some() {
            return Ok(());
        }
        let (volumes, name) =
            (Api::<PersistentVolume>::all(self.client.clone()), format!("pvc-{}", claim.uid().unwrap_or_default()));
        let class =
            Api::<StorageClass>::all(self.client.clone()).get(&spec.storage_class_name.unwrap_or_default()).await?;
        let selected = claim.annotations().get("volume.kubernetes.io/selected-node");
        let is_early = selected.is_none() && class.volume_binding_mode.as_deref() == Some("WaitForFirstConsumer");
        if is_early || volumes.get_opt(&name).await?.is_some() {
            return Ok(());
        }
        let modes = spec.access_modes.unwrap_or_default();
        ensure!(
            modes.iter().all(|mode| mode.starts_with("ReadWriteOnce")),
            "Volume capabilities {modes:?} not supported"
        );
        ensure!(spec.data_source_ref.is_none(), "the sandbox has no snapshots or clones");
        let zone = self.zone(selected, &class).await?;

        let parameters = class.parameters.clone().unwrap_or_default();
        let size = gibibytes(&spec.resources.unwrap_or_default().requests);
        let seed = VolumeSeed::new(&zone, size).encrypted(parameters.get("encrypted").is_some_and(|it| it == "true"));
        let seed =
            seed.tag("ebs.csi.aws.com/cluster", "true").tag("kubernetes.io/created-for/pvc/name", claim.name_any());
        let id = self.ec2.add_volume(seed)?.id;
        let is_block = spec.volume_mode.as_deref() == Some("Block");
        let fs_type = parameters.get("csi.storage.k8s.io/fstype").map_or("ext4", String::as_str);
        let terms = json!([{"matchExpressions": [{"key": ZONE, "operator": "In", "values": [zone]}]}]);
        let volume = json!({
            "metadata": {"name": name, "annotations": {PROVISIONED_BY: DRIVER}},
            "spec": {
                "accessModes": modes, "capacity": {"storage": format!("{size}Gi")}, "claimRef": claim.object_ref(&()),
                "csi": {"driver": DRIVER, "volumeHandle": id, "fsType": (!is_block).then_some(fs_type)},
                "mountOptions": class.mount_options, "nodeAffinity": {"required": {"nodeSelectorTerms": terms}},
                "persistentVolumeReclaimPolicy": class.reclaim_policy, "storageClassName": class.name_any(),
                "volumeMode": spec.volume_mode,
            },
        });
        let created = volumes.create(&Default::default(), &serde_json::from_value(volume)?).await;
        Ok(created.map(drop).inspect_err(|_| drop(self.ec2.delete_volume(&id)))?)
    }

    /// That of the selected Node, or else of the first that has the driver and that the class allows.
    async fn zone(&self, selected: Option<&String>, class: &StorageClass) -> Result<String> {
        let csi_nodes = Api::<CSINode>::all(self.client.clone());
        let candidates = match selected {
            Some(name) => vec![csi_nodes.get(name).await.context("failed to get selected CSINode")?],
            None => csi_nodes.list(&Default::default()).await?.items,
        };
        let allowed =
            class.allowed_topologies.iter().flatten().flat_map(|it| it.match_label_expressions.iter().flatten());
        let allowed: Vec<_> = allowed.filter(|it| ZONE_KEYS.contains(&&*it.key)).flat_map(|it| &it.values).collect();
        for csi_node in candidates {
            let name = csi_node.name_any();
            let driver = csi_node.spec.drivers.into_iter().find(|driver| driver.name == DRIVER);
            let Some(keys) = driver.and_then(|driver| driver.topology_keys) else { continue };
            let node = Api::<Node>::all(self.client.clone()).get(&name).await?;
            let has_labels = keys.iter().all(|key| node.labels().contains_key(key));
            ensure!(
                has_labels,
                "topology labels from selected node {name} do not match topology keys from CSINode {keys:?}"
            );
            let zone = keys.iter().find(|key| ZONE_KEYS.contains(&key.as_str())).map(|key| &node.labels()[key]);
            if let Some(zone) = zone.filter(|zone| allowed.is_empty() || allowed.contains(zone)) {
                return Ok(zone.clone());
            }
        }
        bail!("no topology key found for any node that will do")
    }

    async fn maintain(&self, volume: &PersistentVolume, claim: Option<&PersistentVolumeClaim>) -> Result<()> {
        let (volumes, name) = (Api::<PersistentVolume>::all(self.client.clone()), volume.name_any());
        let Some((spec, csi)) = volume.spec.as_ref().and_then(|spec| Some((spec, spec.csi.as_ref()?))) else {
            return Ok(());
        };
        let is_released = volume.status.as_ref().is_some_and(|status| status.phase.as_deref() == Some("Released"));
        let is_ours = volume.annotations().get(PROVISIONED_BY).is_some_and(|it| it == DRIVER);
        if is_ours && is_released && spec.persistent_volume_reclaim_policy.as_deref() == Some("Delete") {
            let id: VolumeId = csi.volume_handle.parse()?;
            self.ec2.delete_volume(id.as_str())?;
            // One that was never attached has no file.
            let _ = tokio::fs::remove_file(self.dir.volume(id.as_str())).await;
            return Ok(volumes.delete(&name, &Default::default()).await.map(drop)?);
        }
        let Some(claim) = claim.filter(|_| csi.driver == DRIVER) else { return Ok(()) };
        let size = gibibytes(&claim.spec.clone().unwrap_or_default().resources.unwrap_or_default().requests);
        if size > gibibytes(&spec.capacity) {
            self.ec2.grow_volume(&csi.volume_handle, size)?;
            let (params, pending) =
                (PatchParams::default(), json!({"type": "FileSystemResizePending", "status": "True"}));
            let status =
                json!({"conditions": [pending], "allocatedResourceStatuses": {"storage": "NodeResizePending"}});
            let claims =
                Api::<PersistentVolumeClaim>::namespaced(self.client.clone(), &claim.namespace().unwrap_or_default());
            claims.patch_status(&claim.name_any(), &params, &Patch::Merge(json!({"status": status}))).await?;
            volumes
                .patch(&name, &params, &Patch::Merge(json!({"spec": {"capacity": {"storage": format!("{size}Gi")}}})))
                .await?;
        }
        Ok(())
    }
}

fn gibibytes(amounts: &Option<BTreeMap<String, Quantity>>) -> u32 {
    let storage = amounts.as_ref().and_then(|all| ParsedQuantity::try_from(all.get("storage")?).ok());
    storage.unwrap_or_default().units().div_ceil(1 << 30).try_into().unwrap_or(u32::MAX)
}
