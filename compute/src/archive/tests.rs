use std::time::Duration;

use futures::{StreamExt, TryStreamExt, future, stream};
use jiff::Timestamp;
use provider_core::pod::{LogOptions, LogRecord};
use tokio::time::Instant;
use vm_agent_proto::v1;

use super::*;
use crate::agent::{AgentError, Replies};

fn uid(text: &str) -> PodUid {
    text.parse().unwrap()
}

fn batch(parts: &[&'static str]) -> Result<v1::LogBatch, AgentError> {
    let record = |(time, part): (i64, &&'static str)| v1::LogRecord { time, stderr: false, data: (*part).into() };
    Ok(v1::LogBatch { records: (1..).zip(parts).map(record).collect() })
}

async fn write(entry: &ArchivedPod, batches: Replies<v1::LogBatch>) -> Result<(), WriteError> {
    write_to(Place::Archive, entry, batches).await
}

async fn write_to(place: Place, entry: &ArchivedPod, batches: Replies<v1::LogBatch>) -> Result<(), WriteError> {
    let request = v1::LogRequest { container: "main".into(), ..v1::LogRequest::default() };
    entry.write(place, &request, batches, Instant::now() + Duration::from_secs(60)).await
}

async fn read(entry: &ArchivedPod, choose: impl FnOnce(&mut LogOptions)) -> Option<String> {
    let mut options = LogOptions::default();
    choose(&mut options);
    let records: Vec<_> = entry.read("main", &options).await.unwrap()?.try_collect().await.unwrap();
    Some(records.iter().map(|record| str::from_utf8(&record.data).unwrap()).collect())
}

#[tokio::test]
async fn version_1_opens() {
    let dir = tempfile::tempdir().unwrap();
    let container = dir.path().join("v1/node/u/main");
    std::fs::create_dir_all(&container).unwrap();
    std::fs::write(container.join("latest"), b"\0\0\0\0\0\0\0\x07\0\0\0\x03hi\n").unwrap();
    let archive =
        LogArchive::open(&ArchiveSettings { folder: dir.path().into(), ..ArchiveSettings::default() }, None).unwrap();

    let log = archive.entry("node", &uid("u")).read("main", &LogOptions::default()).await.unwrap().unwrap();

    let expected = LogRecord { time: Timestamp::from_nanosecond(7).unwrap(), data: "hi\n".into() };
    assert_eq!(log.try_collect::<Vec<_>>().await.unwrap(), [expected]);
}

#[tokio::test]
async fn tail_counts_lines_and_not_their_parts() {
    let entry = LogArchive::in_memory().entry("node", &uid("u"));
    write(&entry, stream::iter([batch(&["a\nb", "b", "\n", "c"])]).boxed()).await.unwrap();

    for (tail, text) in [(0, ""), (1, "c"), (2, "bb\nc"), (9, "a\nbb\nc")] {
        assert_eq!(read(&entry, |options| options.tail_lines = Some(tail)).await.unwrap(), text);
    }
    assert_eq!(read(&entry, |options| options.since = Timestamp::from_nanosecond(4).ok()).await.unwrap(), "c");
    assert_eq!(read(&entry, |options| options.previous = true).await, None);
}

#[tokio::test(start_paused = true)]
async fn a_stalled_log_keeps_its_beginning_but_never_replaces_a_longer_one() {
    let entry = LogArchive::in_memory().entry("node", &uid("u"));
    let stalled = || stream::iter([batch(&["a\n"])]).chain(stream::pending()).boxed();

    assert!(matches!(write(&entry, stalled()).await, Err(WriteError::Limit(1, _))));
    assert_eq!(read(&entry, |_| ()).await.unwrap(), "a\n");

    write(&entry, stream::iter([batch(&["a\n", "b\n"])]).boxed()).await.unwrap();
    write(&entry, stalled()).await.unwrap_err();
    assert_eq!(read(&entry, |_| ()).await.unwrap(), "a\nb\n");
}

#[tokio::test]
async fn pruning_spares_living_pods_and_other_nodes() {
    let archive = LogArchive::in_memory();
    let entries =
        [("ours", "gone"), ("ours", "alive"), ("theirs", "gone")].map(|(node, pod)| archive.entry(node, &uid(pod)));
    for entry in &entries {
        write(entry, stream::iter([batch(&["a\n"])]).boxed()).await.unwrap();
    }

    archive.prune("ours", || [uid("alive")].into()).await.unwrap();

    let kept = future::join_all(entries.iter().map(|entry| read(entry, |_| ()))).await;
    assert_eq!(kept.iter().map(Option::is_some).collect::<Vec<_>>(), [false, true, true]);
}

#[test]
fn a_prefix_is_taken_as_written_or_refused() {
    let settings = |url: &str| ArchiveSettings { s3: Some(url.into()), ..ArchiveSettings::default() };
    assert_eq!(settings("s3://bucket").bucket().unwrap(), Some(("bucket", "")));
    assert_eq!(settings("s3://bucket/a~b/c/").bucket().unwrap(), Some(("bucket", "a~b/c")));
    for url in ["bucket/a", "s3:///a", "s3://bucket/a//b", "s3://bucket/../a"] {
        assert!(matches!(settings(url).bucket(), Err(ArchiveError::NotS3(_))), "{url}");
    }
}

#[tokio::test]
async fn a_spooled_log_is_served_at_once_and_reaches_the_archive_later() {
    let (archive, dir) = (LogArchive::in_memory(), tempfile::tempdir().unwrap());
    let spooling = archive.clone().with_spool(dir.path()).unwrap();
    let [here, elsewhere] = [&spooling, &archive].map(|archive| archive.entry("node", &uid("u")));
    write_to(Place::Spool, &here, stream::iter([batch(&["a\n"])]).boxed()).await.unwrap();
    assert_eq!((read(&here, |_| ()).await.as_deref(), read(&elsewhere, |_| ()).await), (Some("a\n"), None));

    spooling.upload_spooled().await.unwrap();

    assert_eq!(read(&elsewhere, |_| ()).await.unwrap(), "a\n");
    assert_eq!(dir.path().read_dir().unwrap().count(), 0);
}

#[tokio::test]
async fn a_log_of_several_ranges_is_read_whole() {
    let (entry, line) = (LogArchive::in_memory().entry("node", &uid("u")), "x".repeat(9999) + "\n");
    let lines = 2 * entry::RANGE_BYTES as usize / line.len() + 1;
    let record = v1::LogRecord { data: line.clone().into(), ..Default::default() };
    write(&entry, stream::repeat(v1::LogBatch { records: vec![record] }).take(lines).map(Ok).boxed()).await.unwrap();
    assert!(read(&entry, |_| ()).await.unwrap() == line.repeat(lines));
}

#[test]
fn the_endpoints_are_those_of_the_regions_partition() {
    let builder = in_region(AmazonS3Builder::new(), "cn-north-1");
    let endpoints = [AmazonS3ConfigKey::Endpoint, AmazonS3ConfigKey::StsEndpoint]
        .map(|key| builder.get_config_value(&key).unwrap());
    assert_eq!(endpoints, ["https://s3.cn-north-1.amazonaws.com.cn", "https://sts.cn-north-1.amazonaws.com.cn"]);
}
