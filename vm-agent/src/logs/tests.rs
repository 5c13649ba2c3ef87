use std::fs;
use std::path::Path;

use futures::{StreamExt, TryStreamExt};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use prost::Message;
use vm_agent_proto::v1::{LogBatch, LogRecord, LogRequest};

use super::*;

async fn batches(dir: &Path, request: LogRequest) -> Vec<LogBatch> {
    read(dir.into(), &request, async {}).try_collect().await.unwrap()
}

async fn records(dir: &Path, request: LogRequest) -> Vec<LogRecord> {
    batches(dir, request).await.into_iter().flat_map(|batch| batch.records).collect()
}

async fn text(dir: &Path, request: LogRequest) -> Vec<u8> {
    records(dir, request).await.into_iter().flat_map(|record| record.data).collect()
}

fn block_on<T>(future: impl Future<Output = T>) -> T {
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(future)
}

fn writes() -> impl Strategy<Value = Vec<(bool, Vec<u8>)>> {
    let byte = prop_oneof![1 => Just(b'\n'), 4 => any::<u8>()];
    prop::collection::vec((any::<bool>(), prop::collection::vec(byte, 0..30)), 0..25)
}

/// Each write's time is its index.
fn write_log(writes: &[(bool, Vec<u8>)], limits: Limits) -> tempfile::TempDir {
    let dir = tempfile::tempdir().unwrap();
    let mut writer = Writer::create(dir.path(), limits).unwrap();
    for (time, (stderr, data)) in writes.iter().enumerate() {
        writer.write(*stderr, time as i64, data).unwrap();
    }
    dir
}

fn joined(writes: &[(bool, Vec<u8>)]) -> Vec<u8> {
    writes.iter().flat_map(|(_, data)| data.clone()).collect()
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 64, rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..ProptestConfig::default()
    })]

    #[test]
    fn each_byte_keeps_its_stream_and_time(writes in writes(), file_bytes in 1..300u64, since in 0..10i64) {
        let dir = write_log(&writes, Limits { file_bytes, files: 100 });
        let records = block_on(records(dir.path(), LogRequest { since, ..LogRequest::default() }));
        let read: Vec<_> =
            records.iter().flat_map(|r| r.data.iter().map(|&byte| (r.time, r.stderr, byte))).collect();
        let written =
            (0..).zip(&writes).flat_map(|(time, (stderr, data))| data.iter().map(move |&byte| (time, *stderr, byte)));
        prop_assert_eq!(read, written.filter(|byte| byte.0 >= since).collect::<Vec<_>>());
        prop_assert!(records.iter().all(|record| !record.data[..record.data.len() - 1].contains(&b'\n')));
    }

    #[test]
    fn a_tail_is_the_last_lines(writes in writes(), file_bytes in 1..300u64, lines in 0..30usize) {
        let dir = write_log(&writes, Limits { file_bytes, files: 100 });
        let all = joined(&writes);
        let all: Vec<_> = all.split_inclusive(|&byte| byte == b'\n').collect();
        let request = LogRequest { tail_lines: Some(lines as u64), ..LogRequest::default() };
        prop_assert_eq!(block_on(text(dir.path(), request)), all[all.len().saturating_sub(lines)..].concat());
    }

    #[test]
    fn rotation_keeps_the_end(writes in writes(), file_bytes in 1..100u64, files in 1..4u32) {
        let dir = write_log(&writes, Limits { file_bytes, files });
        let kept = block_on(text(dir.path(), LogRequest::default()));
        prop_assert!(fs::read_dir(dir.path()).unwrap().count() <= files as usize);
        prop_assert!(joined(&writes).ends_with(&kept));
        prop_assert!(kept.len() >= writes.last().map_or(0, |(_, data)| data.len()));
    }

    #[test]
    fn a_torn_file_reads_as_its_beginning(writes in writes(), cut in any::<prop::sample::Index>()) {
        let dir = write_log(&writes, Limits::default());
        let path = dir.path().join("output.log");
        let content = fs::read(&path).unwrap();
        fs::write(&path, &content[..cut.index(content.len() + 1)]).unwrap();
        prop_assert!(joined(&writes).starts_with(&block_on(text(dir.path(), LogRequest::default()))));
    }
}

#[tokio::test]
async fn reads_version_1_and_refuses_another() {
    let dir = tempfile::tempdir().unwrap();
    fs::write(dir.path().join("3.log"), b"SOLOLOG\x01\0\0\0\0\0\0\x01\0\x02\0\0\0\x04a\n\xffb").unwrap();
    let record = |data: &'static [u8]| LogRecord { time: 256, stderr: true, data: data.into() };
    assert_eq!(records(dir.path(), LogRequest::default()).await, [record(b"a\n"), record(b"\xffb")]);

    fs::write(dir.path().join("3.log"), b"SOLOLOG\x02").unwrap();
    let error = read(dir.path().into(), &LogRequest::default(), async {}).next().await.unwrap().unwrap_err();
    assert_eq!(error.to_string(), "3.log is not a log of version 1");
}

#[tokio::test]
async fn batches_stay_small_for_empty_lines_and_endless_ones() {
    for data in [vec![b'\n'; 100_000], vec![b'x'; 2 << 20]] {
        let dir = tempfile::tempdir().unwrap();
        Writer::create(dir.path(), Limits::default()).unwrap().write(true, i64::MAX, &data).unwrap();
        assert!(batches(dir.path(), LogRequest::default()).await.iter().all(|batch| batch.encoded_len() < 256 << 10));
        assert!(text(dir.path(), LogRequest::default()).await == data);
    }
}

#[tokio::test]
async fn a_follower_crosses_rotations_and_ends_with_the_run() {
    let dir = tempfile::tempdir().unwrap();
    let mut writer = Writer::create(dir.path(), Limits { file_bytes: 40, files: 2 }).unwrap();
    let (end, ended) = tokio::sync::oneshot::channel::<()>();
    let request = LogRequest { follow: true, ..LogRequest::default() };
    let mut follower = read(dir.path().into(), &request, async move { ended.await.unwrap() });
    for number in 0..20 {
        let line = format!("line {number}\n");
        let (batch, ()) = tokio::join!(follower.next(), async { writer.write(false, 1, line.as_bytes()).unwrap() });
        assert_eq!(batch.unwrap().unwrap().records[0].data, line);
    }
    writer.write(false, 1, b"last").unwrap();
    end.send(()).unwrap();
    assert_eq!(follower.next().await.unwrap().unwrap().records[0].data, "last");
    assert!(follower.next().await.is_none());
}

#[tokio::test]
async fn last_lines_are_bounded_both_ways() {
    let dir = write_log(&[(false, b"one\ntwo\nthree\n".to_vec())], Limits::default());
    assert_eq!(last_lines(dir.path().into(), 2, 100).await, "two\nthree\n");
    assert_eq!(last_lines(dir.path().into(), 2, 3).await, "ee\n");
    assert_eq!(last_lines(dir.path().join("missing"), 2, 3).await, "");
}

#[tokio::test]
async fn lines_of_one_write_share_a_record_on_request() {
    let dir = write_log(&[(false, b"a\nb\nc\n".to_vec()), (true, b"d\n".to_vec())], Limits::default());
    let request = LogRequest { join_lines: true, tail_lines: Some(3), ..LogRequest::default() };
    let read: Vec<_> = records(dir.path(), request).await.into_iter().map(|record| record.data).collect();
    assert_eq!(read, ["b\nc\n", "d\n"]);
}

#[tokio::test]
async fn a_log_is_where_and_how_a_kubelet_writes_it() {
    let [dir, root] = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let pod =
        vm_agent_proto::v1::PodSpec { namespace: "n".into(), name: "p".into(), uid: "u".into(), ..Default::default() };
    place_as_kubelet(dir.path(), root.path(), &pod, ("c", 2), "ab").unwrap();
    let mut writer = Writer::create(dir.path(), Limits { file_bytes: 1, files: 5 }).unwrap();
    writer.write(false, 0, b"old\n").unwrap();
    writer.write(true, 1_500_000_000, b"a\r\n\nb").unwrap();

    let linked = fs::read_to_string(root.path().join("containers/p_n_c-ab.log")).unwrap();
    assert_eq!(
        linked,
        ["F a\r\n", "F \n", "P b\n"].map(|end| format!("1970-01-01T00:00:01.500000000Z stderr {end}")).concat()
    );
    let names = || {
        let entries = fs::read_dir(root.path().join("pods/n_p_u/c")).unwrap();
        let shapes = entries.map(|it| it.unwrap().file_name().to_str().unwrap().replace(char::is_numeric, "9"));
        std::collections::BTreeSet::from_iter(shapes)
    };
    assert_eq!(Vec::from_iter(names()), ["9.log", "9.log.99999999-999999"]);
    assert_eq!(text(dir.path(), LogRequest::default()).await, b"old\na\r\n\nb");
    assert_eq!(bytes_elsewhere(dir.path()), 44 + linked.len() as u64);

    remove_elsewhere(dir.path()).unwrap();
    assert_eq!((names().len(), fs::read_dir(root.path().join("containers")).unwrap().count()), (0, 0));
}

#[tokio::test]
async fn what_a_power_cut_has_zeroed_is_passed_over() {
    let dir = tempfile::tempdir().unwrap();
    let after = b"\n1970-01-01T00:00:00Z stdout F whole\n";
    fs::write(dir.path().join("output.log"), [&vec![0; 200_000][..], after].concat()).unwrap();
    assert_eq!(text(dir.path(), LogRequest::default()).await, b"whole\n");
}
