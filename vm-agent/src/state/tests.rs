use std::fs;

use tempfile::TempDir;

use super::record::{End, History, KillReason, KillStage, Launch, Run};
use super::*;

fn open(root: &TempDir) -> Result<(Store, Recovered), StateError> {
    Store::open(&root.path().join("state"), &root.path().join("run"))
}

fn reboot(root: &TempDir) {
    fs::remove_dir_all(root.path().join("run")).unwrap();
}

fn running(ready: bool) -> Record {
    let history = History { latest: Some(Run { ready, started_at: 7, ..Run::default() }), ..History::default() };
    Record { pod_uid: Some("uid".into()), containers: [("app".into(), history)].into(), ..Record::default() }
}

async fn save(root: &TempDir, records: &[Record]) {
    let (mut store, _) = open(root).unwrap();
    for record in records {
        store.save(record).unwrap();
        store.disk().flush().await.unwrap();
    }
}

fn tear(root: &TempDir, slot: &str) {
    let path = root.path().join("state").join(slot);
    let mut content = fs::read(&path).unwrap();
    content[80] ^= 1;
    fs::write(path, content).unwrap();
}

#[tokio::test]
async fn a_restart_keeps_everything_and_a_reboot_only_what_lasts() {
    let root = TempDir::new().unwrap();
    let spec = PodSpec { generation: 3, hosts_file: "hunter2".into(), ..PodSpec::default() };
    open(&root).unwrap().0.save_spec(&spec).unwrap();
    save(&root, &[running(true)]).await;

    let (_, left) = open(&root).unwrap();
    assert_eq!((left.record, left.spec, left.rebooted), (running(true), Some(spec), false));
    for file in fs::read_dir(root.path().join("state")).unwrap() {
        assert!(!fs::read_to_string(file.unwrap().path()).unwrap().contains("hunter2"));
    }

    reboot(&root);
    let (_, left) = open(&root).unwrap();
    assert_eq!((left.record, left.spec, left.rebooted), (running(false), None, true));
}

#[tokio::test]
async fn readiness_costs_no_write_to_disk() {
    let root = TempDir::new().unwrap();
    save(&root, &[running(false)]).await;
    let (mut store, _) = open(&root).unwrap();
    store.save(&Record { sequence: 9, ..running(true) }).unwrap();
    assert!(!store.disk().is_behind());
    store.save(&Record { finished: true, ..running(true) }).unwrap();
    assert!(store.disk().is_behind());
}

#[tokio::test]
async fn a_torn_write_leaves_the_one_before() {
    let root = TempDir::new().unwrap();
    let stopping = |time| Record { stop_by: Some(time), ..running(false) };
    save(&root, &[stopping(3), stopping(2)]).await;
    // A new agent goes on with the older slot.
    save(&root, &[stopping(1)]).await;
    reboot(&root);
    tear(&root, "pod.0");
    assert_eq!(open(&root).unwrap().1.record, stopping(2));

    tear(&root, "pod.1");
    assert!(matches!(open(&root), Err(StateError::Damaged(_))));
}

#[test]
fn two_agents_cannot_share_dirs() {
    let root = TempDir::new().unwrap();
    let _first = open(&root).unwrap();
    assert!(matches!(open(&root), Err(StateError::InUse(_))));
}

#[test]
fn a_later_version_is_refused_by_number() {
    let error = parse(br#"{"version":2,"pod":[]}"#, Path::new("/s")).err().unwrap();
    assert_eq!(error.to_string(), "the state in /s has version 2, and this agent reads only version 1");
}

#[test]
fn opens_version_1() {
    let root = TempDir::new().unwrap();
    fs::create_dir(root.path().join("state")).unwrap();
    fs::write(root.path().join("state/pod.0"), include_str!("v1.sample")).unwrap();
    let record = open(&root).unwrap().1.record;

    assert_eq!((record.pod_uid.as_deref(), record.stop_by, record.sequence), (Some("0b1f"), Some(90), 12));
    assert_eq!(record.failure.unwrap().reason, "Evicted");
    assert_eq!((record.events[0].container.as_str(), record.events[0].warning), ("app", true));
    assert_eq!(record.containers["job"].starting.as_ref().unwrap().reference, "job:2");
    let app = &record.containers["app"];
    let (latest, previous) = (app.latest.as_ref().unwrap(), app.previous.as_ref().unwrap());
    let (reference, image, image_id) = ("app:1".into(), "r.test/app:1".into(), "r.test/app@sha256:ab".into());
    assert_eq!(latest.launch, Launch { attempt: 4, reference, image, image_id, back_off: 10, allocation: None });
    assert_eq!((latest.container_id.as_str(), latest.started_at), ("runc://cd", 50));
    assert!(latest.hooked && latest.started && latest.ready && previous.before_reboot);
    let kill = latest.kill.as_ref().unwrap();
    assert_eq!((kill.why, kill.grace_ends, kill.stage), (KillReason::PodStopping, 90, KillStage::Signalled(60)));
    assert_eq!(
        previous.end,
        Some(End { exit_code: 3, reason: "Error".into(), message: "bye".into(), finished_at: 40, ..End::default() })
    );
}
