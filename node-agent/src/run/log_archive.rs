//! The archive of finished pods' logs. It belongs to the process, which goes on uploading after it has stopped leading.

use std::convert::Infallible;
use std::fs::DirBuilder;
use std::os::unix::fs::DirBuilderExt;
use std::time::Duration;

use anyhow::{Context, Result};
use aws_config::SdkConfig;
use compute::archive::LogArchive;
use tokio::sync::SetOnce;
use tokio::time::timeout;

use crate::settings::Settings;

/// Within a pod's usual grace period of 30 s.
const LAST_UPLOAD_LIMIT: Duration = Duration::from_secs(15);

/// An installation without virtual nodes never opens it.
#[derive(Default)]
pub struct SharedArchive(SetOnce<LogArchive>);

impl SharedArchive {
    pub fn open(&self, settings: &Settings, aws: &SdkConfig) -> Result<LogArchive> {
        if let Some(archive) = self.0.get() {
            return Ok(archive.clone());
        }
        let archive = LogArchive::open(&settings.log_archive, aws.region().map(AsRef::as_ref)).context("logArchive")?;
        let spool = std::env::temp_dir().join(format!("solopod-logs-{}.{}", settings.namespace, settings.release));
        let archive = match DirBuilder::new().recursive(true).mode(0o700).create(&spool) {
            Ok(()) => archive.with_spool(&spool)?,
            Err(error) => {
                tracing::warn!(%error, "cannot make {}, so an outage of the log archive will lose logs", spool.display());
                archive
            }
        };
        let _ = self.0.set(archive.clone());
        Ok(archive)
    }

    pub async fn keep_uploading(&self) -> Infallible {
        self.0.wait().await.keep_uploading().await
    }

    pub async fn upload_before_stopping(&self) {
        let Some(archive) = self.0.get() else { return };
        if !matches!(timeout(LAST_UPLOAD_LIMIT, archive.upload_spooled()).await, Ok(Ok(()))) {
            tracing::warn!("the log archive is down, so some logs stay on this replica's disk");
        }
    }
}
