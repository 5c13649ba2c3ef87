//! The `sandbox` program keeps its own promises.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;

use serde_json::json;
use testkit::ec2::account;
use testkit::sandbox::{Fault, Output};
use testkit::tools;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::Command;

use crate::harness::pods::{IDLE, first, instance, pod, spec, with};
use crate::harness::{Cluster, SANDBOX, TestNamespace, turn};

async fn finish(command: &mut Command) -> Output {
    let _turn = turn().await;
    command.kill_on_drop(true).output().await.unwrap().into()
}

fn assert_demo_ran(output: &Output) {
    assert_eq!(output.code, 0, "{}\n{}", output.stdout, output.stderr);
    let placed = |phase| output.stdout.lines().filter(|line| line.contains(phase) && line.contains(" i-")).count();
    assert_eq!((placed("Succeeded"), placed("Running")), (1, 3), "{}", output.stdout);
    assert!(output.stdout.contains("\nHello from hello-"), "{}", output.stdout);
    assert!(output.stdout.ends_with("Instances left: 0.\n"), "{}", output.stdout);
}

#[tokio::test]
async fn the_demo_runs_outside_the_checkout_and_leaves_no_file() {
    let dir = tempfile::tempdir().unwrap();
    let output = finish(Command::new(SANDBOX).arg("demo").current_dir(&dir).env("TMPDIR", dir.path())).await;
    assert_demo_ran(&output);
    assert_eq!(dir.path().read_dir().unwrap().count(), 0);
}

#[tokio::test]
async fn the_demo_runs_without_root() {
    const NOBODY: u32 = 65534;
    let home = tempfile::Builder::new().permissions(fs::Permissions::from_mode(0o777)).tempdir().unwrap();
    std::os::unix::fs::chown(&home, Some(NOBODY), Some(NOBODY)).unwrap();
    let bin = home.path().join("bin");
    fs::create_dir(&bin).unwrap();
    // That user may not be able to reach the programs where they are.
    let own = ["sandbox", "node-agent", "vm-agent"].map(|name| (name, tools::find_own(name).unwrap()));
    let others =
        ["etcd", "kube-apiserver", "kube-scheduler", "kube-controller-manager", "kubectl", "coredns", "busybox"];
    for (name, program) in own.into_iter().chain(others.map(|name| (name, tools::find(name).unwrap()))) {
        let program = program.canonicalize().unwrap();
        fs::hard_link(&program, bin.join(name)).or_else(|_| fs::copy(&program, bin.join(name)).map(drop)).unwrap();
    }
    let mut demo = Command::new(bin.join("sandbox"));
    demo.arg("demo").uid(NOBODY).gid(NOBODY).current_dir(&home).env_clear().env("HOME", home.path());
    demo.env("TMPDIR", home.path()).env("PATH", format!("{}:/usr/local/bin:/usr/bin:/bin", bin.display()));

    let output = finish(&mut demo).await;

    assert_demo_ran(&output);
    assert!(output.stderr.contains("without root"), "{}", output.stderr);
}

#[tokio::test]
async fn run_ends_with_its_commands_code() {
    let script = "kubectl get node solopod && sandbox audit && exit 7";
    let output = finish(Command::new(SANDBOX).args(["run", "--", "sh", "-c", script])).await;
    assert_eq!(output.code, 7, "{output:?}");
}

#[tokio::test]
async fn the_log_settings_reach_node_agent() {
    let mut run = Command::new(SANDBOX);
    run.args(["run", "--", "sh", "-c", r#"cat "$SOLOPOD_SANDBOX/logs/node-agent-0.log""#]);
    let output = finish(run.env("SOLOPOD_LOG_LEVEL", "info").env("SOLOPOD_LOG_FORMAT", "json")).await;
    assert!(output.stdout.contains(r#""message":"leading""#), "{output:#?}");
}

#[tokio::test]
async fn run_deletes_the_pods_that_its_command_leaves() {
    let work = json!({"template": {"spec": spec(IDLE)}});
    let job = json!({"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "endless"}, "spec": work});
    let stranded = pod("stranded", with(spec(IDLE), json!({"nodeName": "absent"})));
    let script = r#"echo "$0 $1" | kubectl apply -f - &&
        kubectl wait --for=jsonpath={.status.ready}=1 job/endless --timeout=180s && sandbox fault ec2-outage on"#;
    let output =
        finish(Command::new(SANDBOX).args(["run", "sh", "-c", script, &job.to_string(), &stranded.to_string()])).await;
    assert_eq!(output.code, 0, "{output:?}");
}

#[tokio::test]
async fn run_fails_if_a_foreign_resource_was_touched() {
    let script = r#"
        set -e
        foreign=$("$0" ec2 describe-instances --query 'Reservations[0].Instances[0].InstanceId' --output text)
        "$0" ec2 create-tags --resources "$foreign" --tags Key=mine,Value=now
        stray=$("$0" ec2 create-network-interface --subnet-id "$1" --query NetworkInterface.NetworkInterfaceId --output text)
        if sandbox audit --wait 0; then exit 9; fi
        "$0" ec2 delete-network-interface --network-interface-id "$stray"
    "#;
    let mut run = Command::new(SANDBOX);
    let output =
        finish(run.args(["run", "sh", "-c", script]).arg(tools::find("aws").unwrap()).arg(account::SUBNETS[0])).await;
    assert_eq!(output.code, 1, "{output:?}");
    assert!(output.stdout.contains("interface eni-"), "{output:?}");
    assert!(output.stderr.contains("CreateTags") && !output.stderr.contains("interface eni-"), "{output:?}");
}

#[tokio::test]
async fn a_bad_settings_file_is_named_with_its_key() {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, "defaultClas: other\n").unwrap();
    let output = finish(Command::new(SANDBOX).args(["run", "--config"]).arg(file.path()).arg("true")).await;
    assert_eq!(output.code, 1);
    for part in [file.path().to_str().unwrap(), "defaultClas:", "defaultClass"] {
        assert!(output.stderr.contains(part), "no {part} in {}", output.stderr);
    }
}

#[tokio::test]
async fn no_process_survives_a_sigkill_and_the_next_start_removes_the_rest() {
    let temporary = tempfile::tempdir().unwrap();
    let script = r#"echo "$0" | kubectl apply -f - >&2 && kubectl wait --for=condition=Ready pod/idle --timeout=180s >&2 &&
        echo "$SOLOPOD_SANDBOX" && exec sleep 3600"#;
    let turn = turn().await;
    let mut run = Command::new(SANDBOX);
    run.args(["run", "sh", "-c", script, &pod("idle", spec(IDLE)).to_string()]).env("TMPDIR", temporary.path());
    let mut sandbox = run.stdout(Stdio::piped()).kill_on_drop(true).spawn().unwrap();
    let dir = PathBuf::from(BufReader::new(sandbox.stdout.take().unwrap()).lines().next_line().await.unwrap().unwrap());
    let processes = descendants(sandbox.id().unwrap());
    assert!(processes.len() > 8 && !cgroups_of(&dir).is_empty(), "{processes:?}");

    sandbox.kill().await.unwrap();

    let all_gone =
        async || (!processes.iter().any(|process| status(*process).is_some_and(|it| it.0 != 'Z'))).then_some(());
    testkit::poll(crate::harness::TIMEOUT, all_gone).await.expect("a process survived");
    drop(turn);
    assert_eq!(finish(Command::new(SANDBOX).args(["run", "true"]).env("TMPDIR", temporary.path())).await.code, 0);
    assert_eq!((dir.exists(), cgroups_of(&dir)), (false, vec![]));
}

#[tokio::test]
async fn an_instance_has_a_disk_of_its_own_that_lasts_over_a_reboot() {
    let space = TestNamespace::new().await;
    let id = instance(&space.start("host", with(spec(IDLE), json!({"restartPolicy": "Always"}))).await);
    let on_instance = async |script| space.sandbox.exec(&id, &["sh", "-c", script]).await.unwrap();
    let written = on_instance("echo kept >/solopod-test && echo lost >/run/note && ! test -w /usr/bin").await;
    assert_eq!(written.code, 0, "{written:?}");
    assert!(!Path::new("/solopod-test").exists());

    space.sandbox.inject(Fault::RebootInstance { instance: id.clone() }).await.unwrap();

    space.pod_where("host", "run again", |pod| first(pod)["restartCount"] == 1).await;
    assert_eq!(on_instance("cat /solopod-test /run/note").await.stdout, "kept\n");
}

#[tokio::test]
async fn no_op_agents_hold_pods_from_a_warm_pool_and_cold() {
    let cluster = Cluster::start(&["--no-op-agents", "--realistic", "--warm", "1"]).await;
    let space = cluster.space().await;
    let warm = cluster.launched().await.remove(0).id;
    assert_eq!(instance(&space.start("warm", spec("exit 1")).await), warm);
    let (a, b) = tokio::join!(space.start("a", spec("exit 1")), space.start("b", spec("exit 1")));
    assert_ne!(instance(&a), instance(&b));
    assert_eq!(space.logs("a").await, "");
    cluster.finish().await;
}

/// A process's state and parent.
fn status(process: u32) -> Option<(char, u32)> {
    let stat = fs::read_to_string(format!("/proc/{process}/stat")).ok()?;
    let mut fields = stat.rsplit_once(") ")?.1.split(' ');
    Some((fields.next()?.parse().ok()?, fields.next()?.parse().ok()?))
}

fn descendants(ancestor: u32) -> Vec<u32> {
    let all = fs::read_dir("/proc").unwrap().flatten().filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    let ancestors = |process| std::iter::successors(Some(process), |child| Some(status(*child)?.1)).skip(1);
    all.filter(|process| ancestors(*process).any(|other| other == ancestor)).collect()
}

fn cgroups_of(dir: &Path) -> Vec<PathBuf> {
    let root = PathBuf::from("/sys/fs/cgroup");
    let hierarchies = root.read_dir().unwrap().flatten().map(|entry| entry.path()).chain([root.clone()]);
    hierarchies.map(|hierarchy| hierarchy.join(dir.file_name().unwrap())).filter(|cgroup| cgroup.exists()).collect()
}
