//! Reading the records of cost from an installation's archive.

use anyhow::{Context, Result, ensure};
use clap::Args;
use compute::archive::LogArchive;
use compute::cost::Record;
use jiff::Timestamp;
use provider_core::HumanDuration;

use crate::connect;
use crate::settings::Settings;

#[derive(Args)]
pub struct SinceArgs {
    /// Leaves out what ended longer ago than this, such as 24h. The default is the setting logArchive.keepRecordsFor.
    #[arg(long, value_name = "TIME")]
    since: Option<HumanDuration>,
}

impl SinceArgs {
    /// Also returns the earliest end that counts.
    pub async fn read(&self, settings: &Settings, now: Timestamp) -> Result<(Vec<Record>, Timestamp)> {
        let (archive, folder) = (&settings.log_archive, settings.log_archive.folder.display());
        let since = now.saturating_sub(self.since.unwrap_or(archive.keep_records_for).0)?;
        ensure!(
            archive.s3.is_some() || archive.folder.is_dir(),
            "the records are in the controller's directory {folder}; run this there, with `kubectl exec`"
        );
        let archive = match archive.s3 {
            Some(_) => connect::archive(archive, &connect::aws(settings.region.as_deref()).await?).await?,
            None => LogArchive::open(archive, None).context("logArchive")?,
        };
        let records = archive.records(since).await?;
        Ok((records, since))
    }
}
