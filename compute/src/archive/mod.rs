//! Where the logs of finished pods are kept, as `v1/<node>/<pod UID>/<container>/<latest or previous>`.

mod entry;
mod format;
mod records;
mod spool;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey};
use object_store::local::LocalFileSystem;
use object_store::memory::InMemory;
use object_store::path::Path;
use object_store::prefix::PrefixStore;
use object_store::{ObjectStore, ObjectStoreExt};
use provider_core::cloud::iam::Arns;
use provider_core::kubelet::KubeletHandle;
use provider_core::{BoxError, HumanDuration, PodUid, VirtualNode, error_chain};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub(crate) use self::entry::{ArchivedPod, Place, WriteError};
pub(crate) use self::records::Journal;

const FORMAT: &str = "v1";

/// Where the logs and records of finished pods go. Replicas must share it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
#[non_exhaustive]
pub struct ArchiveSettings {
    /// A directory, used unless `s3` is set.
    pub folder: PathBuf,
    /// A bucket and an optional prefix, as `s3://bucket/prefix`.
    pub s3: Option<String>,
    /// How long the record of a pod and its cost is kept after its end.
    pub keep_records_for: HumanDuration,
}

impl Default for ArchiveSettings {
    fn default() -> Self {
        Self {
            folder: "/var/lib/solopod/logs".into(),
            s3: None,
            keep_records_for: HumanDuration::from_secs(90 * 24 * 3600),
        }
    }
}

impl ArchiveSettings {
    /// The bucket and prefix of `s3`, if that is set.
    ///
    /// # Errors
    /// If `s3` is not of the form `s3://bucket/prefix`.
    pub fn bucket(&self) -> Result<Option<(&str, &str)>, ArchiveError> {
        let Some(url) = &self.s3 else { return Ok(None) };
        let parts = url.strip_prefix("s3://").map(|rest| rest.split_once('/').unwrap_or((rest, "")));
        let parts = parts.map(|(bucket, prefix)| (bucket, prefix.trim_matches('/')));
        let parts = parts.filter(|(bucket, prefix)| !bucket.is_empty() && Path::parse(prefix).is_ok());
        parts.map(Some).ok_or_else(|| ArchiveError::NotS3(url.clone()))
    }
}

/// Why the log archive cannot be opened or used.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ArchiveError {
    /// The setting is not an S3 location.
    #[error("{0:?} is not of the form s3://bucket/prefix")]
    NotS3(String),
    /// The directory cannot be made.
    #[error("cannot make the log archive's directory {0}")]
    Directory(PathBuf, #[source] io::Error),
    /// The store refused or failed.
    #[error("the log archive failed")]
    Store(#[source] BoxError),
    /// The log was too long or too slow, and its start was dropped.
    #[error("only the last {0} lines of the log were kept, as {1}")]
    Shortened(u64, &'static str),
    /// A file of records is damaged, or a later release wrote it.
    #[error("cannot read {0} in the archive: {1}")]
    Records(String, String),
    /// The agent did not hand over the whole log.
    #[error("only a part of the log could be read from the instance")]
    Partial(#[source] BoxError),
}

fn store_failed(error: impl Into<BoxError>) -> ArchiveError {
    ArchiveError::Store(error.into())
}

/// The logs of finished pods.
#[derive(Clone, Debug)]
pub struct LogArchive {
    store: Arc<dyn ObjectStore>,
    /// Holds what the store did not take.
    spool: Option<Arc<dyn ObjectStore>>,
}

fn open_dir(dir: &std::path::Path) -> Result<Arc<dyn ObjectStore>, ArchiveError> {
    std::fs::create_dir_all(dir).map_err(|error| ArchiveError::Directory(dir.to_owned(), error))?;
    let store = LocalFileSystem::new_with_prefix(dir).map_err(store_failed)?;
    Ok(Arc::new(store.with_automatic_cleanup(true).with_fsync(true)))
}

/// The library knows only the domain of AWS's commercial regions. The environment's endpoints win.
fn in_region(mut builder: AmazonS3Builder, region: &str) -> AmazonS3Builder {
    let suffix = Arns::new(Some(region)).dns_suffix();
    for (key, service) in [(AmazonS3ConfigKey::Endpoint, "s3"), (AmazonS3ConfigKey::StsEndpoint, "sts")] {
        if builder.get_config_value(&key).is_none() {
            builder = builder.with_config(key, format!("https://{service}.{region}.{suffix}"));
        }
    }
    builder.with_region(region)
}

impl LogArchive {
    /// Opens a directory or a bucket. S3 takes its credentials from the standard AWS environment variables, a web
    /// identity, the container endpoint or the instance's profile.
    ///
    /// # Errors
    /// If `s3` is malformed, or the directory cannot be made.
    pub fn open(settings: &ArchiveSettings, region: Option<&str>) -> Result<Self, ArchiveError> {
        Self::open_as(settings, region, None)
    }

    /// Like [`open`](Self::open), with an access key's id, its secret and a session token.
    ///
    /// # Errors
    /// As there.
    #[doc(hidden)]
    pub fn open_as(
        settings: &ArchiveSettings,
        region: Option<&str>,
        login: Option<(&str, &str, Option<&str>)>,
    ) -> Result<Self, ArchiveError> {
        let Some((bucket, prefix)) = settings.bucket()? else {
            return Ok(Self { store: open_dir(&settings.folder)?, spool: None });
        };
        // `Path::from` would escape characters such as `~`, and so leave the prefix that the IAM policy allows.
        let prefix = Path::parse(prefix).map_err(store_failed)?;
        let mut builder = region.into_iter().fold(AmazonS3Builder::from_env().with_bucket_name(bucket), in_region);
        if let Some((id, secret, token)) = login {
            builder = builder.with_access_key_id(id).with_secret_access_key(secret);
            builder = token.into_iter().fold(builder, AmazonS3Builder::with_token);
        }
        Ok(Self { store: Arc::new(PrefixStore::new(builder.build().map_err(store_failed)?, prefix)), spool: None })
    }

    /// An archive that lasts as long as the process, for tests.
    pub fn in_memory() -> Self {
        Self { store: Arc::new(InMemory::new()), spool: None }
    }

    /// Writes, reads and deletes one object.
    ///
    /// # Errors
    /// If the store fails or refuses.
    pub async fn check(&self) -> Result<(), ArchiveError> {
        let path = Path::from(format!("check-{:016x}", rand::random::<u64>()));
        self.store.put(&path, "check".into()).await.map_err(store_failed)?;
        let read = async { self.store.get(&path).await?.bytes().await }.await;
        read.and(self.store.delete(&path).await).map_err(store_failed)
    }

    /// Removes the logs of pods of `node` that went while no controller ran. `living` is called after the archive is
    /// listed, so that a pod that finishes meanwhile keeps its logs.
    ///
    /// # Errors
    /// If the store fails.
    pub async fn prune(&self, node: &str, living: impl FnOnce() -> BTreeSet<PodUid>) -> Result<(), ArchiveError> {
        let listing = self.store.list_with_delimiter(Some(&Path::from_iter([FORMAT, node]))).await;
        let living = living();
        for path in listing.map_err(store_failed)?.common_prefixes {
            if let Some(uid) = path.filename().and_then(|name| name.parse().ok()).filter(|uid| !living.contains(uid)) {
                self.entry(node, &uid).remove().await?;
            }
        }
        Ok(())
    }

    /// Prunes the logs of `nodes` each hour, once `kubelet` knows their pods. It never returns.
    pub async fn keep_pruning(self, kubelet: KubeletHandle, nodes: Vec<VirtualNode>) {
        kubelet.synced().await;
        loop {
            for node in nodes.iter().filter(|node| kubelet.has_listed(&node.name)) {
                let living = || kubelet.bound_uids(&node.name);
                if let Err(error) = self.prune(&node.name, living).await {
                    tracing::warn!(error = error_chain(&error), "the log archive was not pruned");
                }
            }
            tokio::time::sleep(std::time::Duration::from_hours(1)).await;
        }
    }

    pub(crate) fn entry(&self, node: &str, pod: &PodUid) -> ArchivedPod {
        ArchivedPod { archive: self.clone(), path: Path::from_iter([FORMAT, node, pod.as_str()]) }
    }

    /// Where a log may be, in the order in which it passes through.
    fn stores(&self) -> impl Iterator<Item = &Arc<dyn ObjectStore>> {
        self.spool.iter().chain([&self.store])
    }
}
