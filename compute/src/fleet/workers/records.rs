//! Reads what earlier leaders recorded, and writes each change of the ledger to the archive.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use provider_core::cloud::Backoff;
use provider_core::error_chain;
use tokio::time::{Instant, sleep, timeout};

use super::context::{Context, RETRY};
use crate::archive::{Journal, LogArchive};
use crate::cost::Record;
use crate::fleet::controller::Controller;
use crate::fleet::model::Model;

/// Each write is a file, and in S3 a paid request.
const WRITE_GAP: Duration = Duration::from_secs(1);
const COMPACTION_CHECK: Duration = Duration::from_mins(1);
const INHERITED_CHECK: Duration = Duration::from_secs(20);
const ABANDONED_CHECKS: Backoff = Backoff::new(Duration::from_mins(1), Duration::from_hours(1));
const ABANDONED_CHECK_LIMIT: Duration = Duration::from_secs(30);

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
    tokio::join!(close_inherited(&context, last_write), write(&context, &archive, journal, keep_for));
}

async fn write(context: &Context, archive: &LogArchive, mut journal: Journal, keep_for: Duration) {
    let (controller, mut checks, mut next_check) = (&context.controller, ABANDONED_CHECKS, Instant::now());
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
        if Instant::now() >= next_check {
            // Between two writes, so that none of this process's own records changes in the archive meanwhile.
            let closed = timeout(ABANDONED_CHECK_LIMIT, close_abandoned(context, archive)).await.ok().flatten();
            next_check = Instant::now() + closed.map_or(INHERITED_CHECK, |()| checks.step());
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

/// Ends the records of instances that went while no controller ran.
async fn close_inherited(Context { controller, ec2, .. }: &Context, last_write: Timestamp) {
    await_sync(controller).await;
    while let ids = controller.read(Model::inherited_instances)
        && !ids.is_empty()
    {
        if let Ok(seen) = ec2.instances_by_id(&ids).await {
            controller
                .update(|model| ids.iter().for_each(|id| model.inherited_described(id, seen.get(id), last_write)));
        }
        sleep(INHERITED_CHECK).await;
    }
}

/// A release that was renamed or removed leaves records open that nobody else would end, and so does a leader that wrote
/// after the next had read. One that lives loses nothing by this, as only what EC2 shows to have ended is touched.
async fn close_abandoned(Context { controller, ec2, .. }: &Context, archive: &LogArchive) -> Option<()> {
    let mut others = archive.records(controller.now()).await.ok()?;
    controller.read(|model| others.retain(|record| record.ended_at.is_none() && !model.has_record(&record.id)));
    let ids = Vec::from_iter(others.iter().filter_map(|record| record.id.parse().ok()));
    let seen = ec2.instances_by_id(&ids).await.ok()?;
    let ended = others.into_iter().filter_map(|record| {
        let seen = seen.get(&record.id.parse().ok()?).filter(|seen| seen.state.is_final())?;
        Some((record, seen))
    });
    controller.update(|model| ended.for_each(|(record, seen)| model.end_abandoned(record, seen)));
    Some(())
}
