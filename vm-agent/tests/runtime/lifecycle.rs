//! Starting, ending and finding runs, which is the same for every runtime.

use std::fs;

use rustix::mount::MountFlags;
use vm_agent::runtime::{Error, Signal};

use crate::fixture::{Fixture, IDLE, collect, eventually, exec_of, id, processes};
use crate::isolation::{Mode, isolated};

async fn ends_are_recorded(fixture: Fixture) {
    let (exit, log) = fixture.finish(fixture.request("a", "echo out; printf part >&2; exit 3")).await;
    assert_eq!((exit.code, exit.oom_killed, exit.lost, &*log), (3, false, false, "out\npart"));

    assert_eq!(fixture.output(fixture.request("signals", "trap 'echo caught' INT; kill -INT $$")).await, "caught\n");

    for (name, signal, code) in [("stop", Signal::Stop, 0), ("kill", Signal::Kill, 137)] {
        let run = fixture.start_ready(fixture.request(name, IDLE)).await;
        assert!(run.usage().await.unwrap().memory_working_set_bytes > 0);
        run.signal(signal).await.unwrap();
        assert_eq!(run.wait().await.code, code);
        assert!(run.wait().await.finished_at > run.started_at());
        assert_eq!(processes("sleep 1000"), [0; 0]);
        run.signal(signal).await.unwrap();
        assert!(matches!(run.session(exec_of("true")).await, Err(Error::NotRunning)));
    }

    let mut request = fixture.request("gpu", "true");
    request.container.resources = Some(vm_agent_proto::v1::Resources { gpus: 1, ..Default::default() });
    assert!(
        matches!(fixture.try_start(request).await, Err(Error::Create(message)) if message.contains("asks for a GPU"))
    );

    let mut request = fixture.request("bad", "");
    request.container.command = vec!["no-such-program".into()];
    assert!(
        matches!(fixture.try_start(request).await, Err(Error::Start(message)) if message.contains("no-such-program"))
    );
    assert!(fixture.runtime().adopt(&id("bad")).await.unwrap().is_none());
    assert_eq!(fixture.output(fixture.request("bad", "echo mended")).await, "mended\n");

    fixture.start_ready(fixture.request("removed", IDLE)).await;
    fixture.runtime().remove(&id("removed")).await.unwrap();
    fixture.runtime().remove(&id("removed")).await.unwrap();
    assert!(!fixture.runtime().log_dir(&id("removed")).exists());
    fixture.release().await;
    assert_eq!(fixture.log("a").await, "out\npart");
}

async fn runs_are_found_again(fixture: Fixture) {
    let first =
        fixture.start_ready(fixture.request("a", "trap 'echo bye; exit 7' TERM; echo hi; sleep 1000 & wait")).await;
    let identity = (first.container_id().to_owned(), first.started_at());
    drop(first);
    let monitor = rustix::process::Pid::from_raw(processes("__monitor a.0")[0]).unwrap();
    rustix::process::kill_process(monitor, rustix::process::Signal::STOP).unwrap();
    assert!(fixture.runtime().adopt(&id("a")).await.unwrap().is_some(), "a frozen monitor holds nothing up");
    rustix::process::kill_process(monitor, rustix::process::Signal::CONT).unwrap();
    for run in
        [fixture.runtime().adopt(&id("a")).await.unwrap().unwrap(), fixture.start(fixture.request("a", "twice")).await]
    {
        assert_eq!((run.container_id().to_owned(), run.started_at()), identity);
    }
    fixture.runtime().adopt(&id("a")).await.unwrap().unwrap().signal(Signal::Stop).await.unwrap();
    eventually(|| processes("__monitor").is_empty()).await;
    // What a reboot leaves.
    fs::remove_dir_all(fixture.settings.run_dir.join("runs")).unwrap();
    assert_eq!(fixture.runtime().adopt(&id("a")).await.unwrap().unwrap().wait().await.code, 7);
    assert_eq!(fixture.log("a").await, "hi\nbye\n");

    let run = fixture.start_ready(fixture.request("b", IDLE)).await;
    let monitor = rustix::process::Pid::from_raw(processes("__monitor b.0")[0]).unwrap();
    rustix::process::kill_process(monitor, rustix::process::Signal::KILL).unwrap();
    let exit = run.wait().await;
    assert_eq!((exit.code, exit.lost), (255, true));
    assert_eq!(fixture.runtime().adopt(&id("b")).await.unwrap().unwrap().wait().await, exit);
    fixture.release().await;
}

#[test]
fn containers_end() {
    isolated(Mode::Container, ends_are_recorded);
}

#[test]
fn rootless_containers_end() {
    isolated(Mode::Rootless, ends_are_recorded);
}

#[test]
fn processes_end() {
    isolated(Mode::Process, ends_are_recorded);
}

#[test]
fn containers_are_found_again() {
    isolated(Mode::Container, runs_are_found_again);
}

#[test]
fn rootless_containers_are_found_again() {
    isolated(Mode::Rootless, runs_are_found_again);
}

#[test]
fn processes_are_found_again() {
    isolated(Mode::Process, runs_are_found_again);
}

#[test]
fn a_full_disk_costs_only_log_lines() {
    isolated(Mode::Container, async |fixture| {
        fs::create_dir(&fixture.settings.state_dir).unwrap();
        rustix::mount::mount("small", &fixture.settings.state_dir, "tmpfs", MountFlags::empty(), c"size=256k").unwrap();
        let run = fixture.start_ready(fixture.request("a", "trap 'exit 5' TERM; echo ready; sleep 1000 & wait")).await;
        let mut session = run.session(exec_of("cat /dev/zero >/fill; seq 200000 >/proc/1/fd/1")).await.unwrap();
        let (_, complaint, code) = collect(&mut session).await.unwrap();
        assert!(complaint.contains("No space left") && code == 0, "{complaint}");
        run.signal(Signal::Stop).await.unwrap();
        eventually(|| processes("__monitor").is_empty()).await;
        assert_eq!(fixture.runtime().adopt(&id("a")).await.unwrap().unwrap().wait().await.code, 5);
        assert!(fixture.log("a").await.starts_with("ready\n"));
    });
}
