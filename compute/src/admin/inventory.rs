//! All that an installation owns in EC2, for removing it.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use provider_core::InstanceId;
use provider_core::cloud::{Backoff, CloudError, ErrorClass, Gate};
use tokio::time::Instant;

use crate::cache::is_of_installation;
use crate::client_token::ClientToken;
use crate::ec2::{Ec2, Ec2Client, Host, Instance, Snapshot, Volume};
use crate::ownership::{Ownership, cluster_filters};
use crate::settings::FleetSettings;
use crate::tags;

/// A cache's volume can be deleted only when its instance has ended.
const DETACH_LIMIT: Duration = Duration::from_mins(5);
const DETACH_POLL: Backoff = Backoff::new(Duration::from_millis(500), Duration::from_secs(10));

/// Lists and removes what an installation owns, without a running [`Fleet`](crate::fleet::Fleet).
pub struct Inventory {
    ec2: Ec2Client,
    settings: FleetSettings,
}

/// What an installation owns. Root volumes and interfaces end with their instances, and the volumes of claims stay.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct OwnedResources {
    /// The instances that are not yet bound to end.
    pub instances: Vec<Instance>,
    /// The dedicated hosts that it allocated.
    pub hosts: Vec<Host>,
    /// The volumes of its pods' caches.
    pub cache_volumes: Vec<Volume>,
    /// The snapshots of those.
    pub cache_snapshots: Vec<Snapshot>,
    /// Whether a client token or a cache's tag shows that the cluster with the settings' UID made it.
    pub is_cluster_proven: bool,
    /// The instances and hosts that have its tags, but were made by another cluster of the same name.
    pub of_other_cluster: Vec<String>,
}

impl OwnedResources {
    /// Whether their client tokens show that several clusters made them, as when one was rebuilt under its old name.
    pub fn is_of_several_clusters(&self) -> bool {
        let tokens =
            self.instances.iter().map(|it| &it.client_token).chain(self.hosts.iter().map(|it| &it.client_token));
        let clusters = tokens.filter_map(|token| Some(ClientToken::parse(token)?.cluster()?.to_owned()));
        clusters.collect::<BTreeSet<_>>().len() > 1
    }
}

impl Inventory {
    /// For the installation with these settings.
    pub fn new(ec2: Arc<dyn Ec2>, settings: FleetSettings) -> Self {
        Self { ec2: Ec2Client::new(ec2, Gate::default()), settings }
    }

    /// All that it owns. It finds no hosts or caches if it may not list them.
    pub async fn list(&self) -> Result<OwnedResources, CloudError> {
        let mut hosts = self.ec2.hosts().await.or_else(none_if_denied)?;
        let cluster = &self.settings.cluster;
        let mut cache_volumes = self.ec2.tagged_volumes(tags::CLUSTER, cluster).await.or_else(none_if_denied)?;
        let cache_snapshots = self.ec2.snapshots(tags::CLUSTER, std::slice::from_ref(cluster)).await;
        let mut cache_snapshots = cache_snapshots.or_else(none_if_denied)?;
        cache_volumes.retain(|it| is_of_installation(&it.tags, &self.settings));
        cache_snapshots.retain(|it| is_of_installation(&it.tags, &self.settings));
        let mut instances: Vec<_> =
            self.ec2.instances(&cluster_filters(&self.settings, true)).await?.into_values().collect();
        let has_caches = !cache_volumes.is_empty() || !cache_snapshots.is_empty();
        let is_cluster_proven = has_caches && self.settings.cluster_uid.is_some();
        let mut owned = OwnedResources { cache_volumes, cache_snapshots, is_cluster_proven, ..Default::default() };
        let mut is_ours = |id: &str, tags: &_, token: &str| match Ownership::of(tags, token, &self.settings) {
            Ownership::Ours(_) => {
                owned.is_cluster_proven |=
                    ClientToken::parse(token).and_then(|it| it.is_of_cluster(&self.settings)).is_some();
                true
            }
            Ownership::OtherCluster => {
                owned.of_other_cluster.push(id.to_owned());
                false
            }
            Ownership::NotOurs => false,
        };
        hosts.retain(|it| is_ours(it.id.as_str(), &it.tags, &it.client_token));
        instances.retain(|it| !it.state.is_final() && is_ours(it.id.as_str(), &it.tags, &it.client_token));
        Ok(OwnedResources { instances, hosts, ..owned })
    }

    /// Those of these instances that are not yet bound to end, whoever owns them.
    pub async fn describe(&self, ids: &[InstanceId]) -> Result<Vec<Instance>, CloudError> {
        Ok(self.ec2.instances_by_id(ids).await?.into_values().filter(|it| !it.state.is_final()).collect())
    }

    /// Terminates the instances, releases the hosts and deletes the caches. Returns the ids of those that EC2 does not let go, with the
    /// reason: IAM refuses, or a host is occupied, is being scrubbed, or is a Mac in its first 24 hours.
    pub async fn remove(&self, owned: &OwnedResources) -> Vec<(String, CloudError)> {
        let terminate =
            async |id: &InstanceId| Some((id.to_string(), self.ec2.terminate.request(id.clone()).await.err()?));
        let mut kept: Vec<_> = tokio::select! {
            biased;
            refusals = join_all(owned.instances.iter().map(|it| terminate(&it.id))) => refusals.into_iter().flatten().collect(),
            () = self.ec2.run() => Vec::new(),
        };
        for Host { id, .. } in &owned.hosts {
            kept.extend(self.ec2.release_host(id).await.err().map(|error| (id.to_string(), error)));
        }
        for Snapshot { id, .. } in &owned.cache_snapshots {
            kept.extend(self.ec2.delete_snapshot(id).await.err().map(|error| (id.to_string(), error)));
        }
        let (began, are_ending) = (Instant::now(), kept.iter().all(|(id, _)| id.parse::<InstanceId>().is_err()));
        for Volume { id, .. } in &owned.cache_volumes {
            let mut backoff = DETACH_POLL;
            while let Err(error) = self.ec2.delete_volume(id).await {
                if error.code != "VolumeInUse" || !are_ending || began.elapsed() > DETACH_LIMIT {
                    kept.push((id.to_string(), error));
                    break;
                }
                backoff.wait().await;
            }
        }
        kept
    }
}

fn none_if_denied<T>(error: CloudError) -> Result<Vec<T>, CloudError> {
    if error.class == ErrorClass::Denied { Ok(Vec::new()) } else { Err(error) }
}
