//! Starting, ending and finding runs, which is the same for every runtime.

use std::fs;

use rustix::mount::MountFlags;
use vm_agent::runtime::{Error, Signal};

use crate::bench::{Bench, IDLE, collect, eventually, exec_of, id, processes};
use crate::isolation::{Mode, isolated};

async fn ends_are_recorded(bench: Bench) {
    let (exit, log) = bench.finish(bench.request("a", "echo out; printf part >&2; exit 3")).await;
    assert_eq!((exit.code, exit.oom_killed, exit.lost, &*log), (3, false, false, "out\npart"));

    assert_eq!(bench.output(bench.request("signals", "trap 'echo caught' INT; kill -INT $$")).await, "caught\n");

    for (name, signal, code) in [("stop", Signal::Stop, 0), ("kill", Signal::Kill, 137)] {
        let run = bench.start_ready(bench.request(name, IDLE)).await;
        assert!(run.usage().await.unwrap().memory_working_set_bytes > 0);
        run.signal(signal).await.unwrap();
        assert_eq!(run.wait().await.code, code);
        assert!(run.wait().await.finished_at > run.started_at());
        assert_eq!(processes("sleep 1000"), [0; 0]);
        run.signal(signal).await.unwrap();
        assert!(matches!(run.session(exec_of("true")).await, Err(Error::NotRunning)));
    }

    let mut request = bench.request("gpu", "true");
    request.container.resources = Some(vm_agent_proto::v1::Resources { gpus: 1, ..Default::default() });
    assert!(
        matches!(bench.try_start(request).await, Err(Error::Create(message)) if message.contains("asks for a GPU"))
    );

    let mut request = bench.request("bad", "");
    request.container.command = vec!["no-such-program".into()];
    assert!(
        matches!(bench.try_start(request).await, Err(Error::Start(message)) if message.contains("no-such-program"))
    );
    assert!(bench.runtime().adopt(&id("bad")).await.unwrap().is_none());
    assert_eq!(bench.output(bench.request("bad", "echo mended")).await, "mended\n");

    bench.start_ready(bench.request("removed", IDLE)).await;
    bench.runtime().remove(&id("removed")).await.unwrap();
    bench.runtime().remove(&id("removed")).await.unwrap();
    assert!(!bench.runtime().log_dir(&id("removed")).exists());
    bench.release().await;
    assert_eq!(bench.log("a").await, "out\npart");
}

async fn runs_are_found_again(bench: Bench) {
    let first = bench.start_ready(bench.request("a", "trap 'echo bye; exit 7' TERM; echo hi; sleep 1000 & wait")).await;
    let identity = (first.container_id().to_owned(), first.started_at());
    drop(first);
    let monitor = rustix::process::Pid::from_raw(processes("__monitor a.0")[0]).unwrap();
    rustix::process::kill_process(monitor, rustix::process::Signal::STOP).unwrap();
    assert!(bench.runtime().adopt(&id("a")).await.unwrap().is_some(), "a frozen monitor holds nothing up");
    rustix::process::kill_process(monitor, rustix::process::Signal::CONT).unwrap();
    for run in [bench.runtime().adopt(&id("a")).await.unwrap().unwrap(), bench.start(bench.request("a", "twice")).await]
    {
        assert_eq!((run.container_id().to_owned(), run.started_at()), identity);
    }
    bench.runtime().adopt(&id("a")).await.unwrap().unwrap().signal(Signal::Stop).await.unwrap();
    eventually(|| processes("__monitor").is_empty()).await;
    // What a reboot leaves.
    fs::remove_dir_all(bench.settings.run_dir.join("runs")).unwrap();
    assert_eq!(bench.runtime().adopt(&id("a")).await.unwrap().unwrap().wait().await.code, 7);
    assert_eq!(bench.log("a").await, "hi\nbye\n");

    let run = bench.start_ready(bench.request("b", IDLE)).await;
    let monitor = rustix::process::Pid::from_raw(processes("__monitor b.0")[0]).unwrap();
    rustix::process::kill_process(monitor, rustix::process::Signal::KILL).unwrap();
    let exit = run.wait().await;
    assert_eq!((exit.code, exit.lost), (255, true));
    assert_eq!(bench.runtime().adopt(&id("b")).await.unwrap().unwrap().wait().await, exit);
    bench.release().await;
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
    isolated(Mode::Container, async |bench| {
        fs::create_dir(&bench.settings.state_dir).unwrap();
        rustix::mount::mount("small", &bench.settings.state_dir, "tmpfs", MountFlags::empty(), c"size=256k").unwrap();
        let run = bench.start_ready(bench.request("a", "trap 'exit 5' TERM; echo ready; sleep 1000 & wait")).await;
        let mut session = run.session(exec_of("cat /dev/zero >/fill; seq 200000 >/proc/1/fd/1")).await.unwrap();
        let (_, complaint, code) = collect(&mut session).await.unwrap();
        assert!(complaint.contains("No space left") && code == 0, "{complaint}");
        run.signal(Signal::Stop).await.unwrap();
        eventually(|| processes("__monitor").is_empty()).await;
        assert_eq!(bench.runtime().adopt(&id("a")).await.unwrap().unwrap().wait().await.code, 5);
        assert!(bench.log("a").await.starts_with("ready\n"));
    });
}
