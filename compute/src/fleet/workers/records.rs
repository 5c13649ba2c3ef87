//! Reads what earlier leaders recorded, and writes each change of the ledger to the archive.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use provider_core::cloud::Backoff;
use provider_core::error_chain;
use tokio::time::{Instant, sleep, timeout};

use super::context::{Context, RETRY};
use crate::archive::{Journal, LogArchive};
use crate::cost::Record;
use crate::ec2::InstanceFilter;
use crate::fleet::controller::Controller;
use crate::fleet::model::Model;
use crate::ownership::cluster_filters;

/// Each write is a file, and in S3 a paid request.
const WRITE_GAP: Duration = Duration::from_secs(1);
const COMPACTION_CHECK: Duration = Duration::from_mins(1);
const CONFIRMATION_GAP: Duration = Duration::from_secs(20);
/// About so long EC2 shows an instance after its end.
const SHOWN_FOR: Duration = Duration::from_hours(1);
const AUDITS: Backoff = Backoff::new(Duration::from_mins(1), Duration::from_mins(30));
const AUDIT_RETRIES: Backoff = Backoff::new(Duration::from_secs(20), Duration::from_mins(30));
const AUDIT_TIME_LIMIT: Duration = Duration::from_secs(30);

pub async fn run(context: Arc<Context>, archive: LogArchive, keep_for: Duration) {
    let mut backoff = RETRY;
    let journal = loop {
        match archive.journal(context.settings.status_key()).await {
            Ok(journal) => break journal,
            Err(error) => tracing::warn!(error = error_chain(&error), "cannot read the records of cost"),
        }
        backoff.wait().await;
    };
    let stored = match journal.last_write() {
        Some(_) => journal.records().clone(),
        None => under_earlier_name(&context, &archive).await,
    };
    context.controller.update(|model| model.records_read(stored));
    let last_write = journal.last_write().unwrap_or_default();
    tokio::join!(confirm_ends(&context, last_write), write(&context, &archive, journal, keep_for));
}

async fn write(context: &Context, archive: &LogArchive, mut journal: Journal, keep_for: Duration) {
    let (controller, mut next_audit) = (&context.controller, Instant::now());
    let (mut audits, mut audit_retries) = (AUDITS, AUDIT_RETRIES);
    let unwritten_since = journal.last_write().unwrap_or(Timestamp::MAX);
    loop {
        let (records, mut backoff) = (controller.update(Model::take_unwritten_records), RETRY);
        while !records.is_empty()
            && let Err(error) = journal.append(&records, controller.now()).await
        {
            tracing::warn!(error = error_chain(&error), "cannot write the records of cost");
            backoff.wait().await;
        }
        if let Err(error) = journal.compact(keep_for, controller.now()).await {
            tracing::warn!(error = error_chain(&error), "cannot compact the records of cost");
        }
        if Instant::now() >= next_audit && controller.read(Model::is_synced) {
            // Between two writes, so that none of this process's own records changes in the archive meanwhile.
            let pause = match timeout(AUDIT_TIME_LIMIT, audit(context, archive, keep_for, unwritten_since)).await {
                Ok(Some(())) => {
                    audit_retries = AUDIT_RETRIES;
                    audits.step()
                }
                Ok(None) | Err(_) => audit_retries.step(),
            };
            next_audit = Instant::now() + pause;
        }
        if !records.is_empty() {
            sleep(WRITE_GAP).await;
        }
        let _ = timeout(COMPACTION_CHECK, controller.write_records.notified()).await;
    }
}

async fn await_sync(controller: &Controller) {
    let mut changes = controller.watch_all_pods();
    while !controller.read(Model::is_synced) {
        let _ = changes.changed().await;
    }
}

/// A release with no journal may have been renamed, and its instances have a past in another.
async fn under_earlier_name(Context { controller, .. }: &Context, archive: &LogArchive) -> BTreeMap<String, Record> {
    let mut open = archive.records(controller.now()).await.unwrap_or_default();
    open.retain(|record| record.ended_at.is_none());
    if !open.is_empty() {
        await_sync(controller).await;
    }
    controller.read(|model| open.retain(|record| model.has_record(&record.id)));
    open.into_iter().map(|record| (record.id.clone(), record)).collect()
}

/// Asks EC2 when instances ended. It may have been before this process began, or before a call was answered.
async fn confirm_ends(Context { controller, ec2, .. }: &Context, last_write: Timestamp) {
    await_sync(controller).await;
    loop {
        let ids = controller.read(Model::unconfirmed_instances);
        if !ids.is_empty()
            && let Ok(seen) = ec2.instances_by_id(&ids).await
        {
            controller
                .update(|model| ids.iter().for_each(|id| model.unconfirmed_described(id, seen.get(id), last_write)));
        }
        sleep(CONFIRMATION_GAP).await;
    }
}

/// Compares the whole archive with the instances that have ended.
async fn audit(context: &Context, archive: &LogArchive, keep_for: Duration, unwritten_since: Timestamp) -> Option<()> {
    let Context { controller, ec2, settings, .. } = context;
    let before = |time: Timestamp, gap: Duration| time.saturating_sub(gap).unwrap_or(Timestamp::MIN);
    let since = before(controller.now(), keep_for.min(2 * SHOWN_FOR));
    let filters =
        Vec::from_iter(cluster_filters(settings, true).into_iter().map(|it| InstanceFilter::Ended(it.into())));
    let mut ended = Vec::from_iter(ec2.instances(&filters).await.ok()?.into_values());
    // An older one is from before there were records, and may have been stopped for most of its time.
    let oldest = before(unwritten_since, COMPACTION_CHECK).min(before(controller.now(), SHOWN_FOR));
    ended.retain(|it| it.launched_at >= Some(oldest) && it.ended_at.or(it.launched_at) >= Some(since));
    let records = archive.records(since).await.ok()?;
    let archived = BTreeSet::from_iter(records.iter().map(|record| record.id.clone()));
    controller.update(|model| model.record_missed(ended, &archived));
    end_abandoned(context, records).await
}

/// A release that was renamed or removed leaves records that nobody else would end or price, and so does a leader that
/// wrote after the next had read. One that lives loses nothing by this, as only what EC2 shows to have ended is touched.
async fn end_abandoned(Context { controller, ec2, .. }: &Context, mut records: Vec<Record>) -> Option<()> {
    controller.read(|model| model.retain_others(&mut records));
    let (records, ended): (Vec<_>, _) = records.into_iter().partition(|record| record.ended_at.is_none());
    controller.update(|model| model.price_abandoned(ended));
    let ids = Vec::from_iter(records.iter().filter_map(|record| record.id.parse().ok()));
    let seen = ec2.instances_by_id(&ids).await.ok()?;
    let ended = records.into_iter().filter_map(|record| {
        let seen = seen.get(&record.id.parse().ok()?).filter(|seen| seen.state.is_final())?;
        Some((record, seen))
    });
    controller.update(|model| ended.for_each(|(record, seen)| model.end_abandoned(record, seen)));
    Some(())
}
