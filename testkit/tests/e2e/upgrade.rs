//! The last release beside today's build. `make test-upgrade` builds it, and names its directory in `SOLOPOD_RELEASED`.

use std::path::{Path, PathBuf};
use std::process::Command;

use eni::POD_ENI_ANNOTATION;
use serde_json::{Value, json};
use testkit::ec2::account::{GROUP_DATABASE, GROUP_WEB};
use testkit::ec2::{Instance, InstanceState};
use testkit::sandbox::{AgentSignal, BUSYBOX, Fault, Output};
use testkit::tools::{self, Process};

use crate::faults::{assert_undisturbed, steady};
use crate::harness::pods::{self, IDLE, instance, spec};
use crate::harness::{Cluster, SANDBOX, node_agent};

const PROGRAMS: [&str; 2] = ["node-agent", "vm-agent"];

fn released(path: &str) -> PathBuf {
    Path::new(&std::env::var_os("SOLOPOD_RELEASED").expect("run this through `make test-upgrade`")).join(path)
}

/// By a rename, which leaves running processes the program that they have.
fn install(program: &Path, dir: &Path) {
    std::fs::copy(program, dir.join("new")).unwrap();
    std::fs::rename(dir.join("new"), dir.join(program.file_name().unwrap())).unwrap();
}

fn policy(group: &str) -> Value {
    let spec = json!({"podSelector": {"matchLabels": {"app": "web"}}, "securityGroups": {"groupIds": [group]}});
    json!({"apiVersion": "vpcresources.k8s.aws/v1beta1", "kind": "SecurityGroupPolicy", "metadata": {"name": "web"}, "spec": spec})
}

async fn succeeds(command: Command) -> String {
    let output = Output::from(tokio::process::Command::from(command).output().await.unwrap());
    assert_eq!(output.code, 0, "{output:#?}");
    output.stdout
}

#[tokio::test]
#[ignore = "needs a build of the last release; run by `make test-upgrade`"]
async fn pods_pools_branches_and_logs_of_the_last_release_are_taken_over() {
    let programs = tempfile::tempdir().unwrap();
    install(Path::new(SANDBOX), programs.path());
    PROGRAMS.iter().for_each(|name| install(&released("target/debug").join(name), programs.path()));
    let settings = programs.path().join("settings.yaml");
    std::fs::write(&settings, "namespaceWebhook: null").unwrap();
    let flags = ["--workers", "1", "--config", settings.to_str().unwrap()];
    let cluster = Cluster::start_from(programs.path().join("sandbox"), &flags).await;
    let space = cluster.space().await;
    let pools = json!({"spec": {"warmPool": {"running": 1, "stopped": 1}}}).to_string();
    space.apply(policy(GROUP_WEB)).await;
    let finishing = spec("echo before; until test -e /tmp/go; do sleep 0.1; done; echo after");
    // The sandbox has two CAs, as EKS has, so only today's kubelet API can be asked for a log.
    space.apply(pods::pod("done", spec("echo kept"))).await;
    let (guarded, running, finishing, done) = tokio::join!(
        space.start("guarded", steady()),
        space.start("running", steady()),
        space.start("finishing", finishing),
        space.ended("done", "Succeeded")
    );
    space.terminated(&instance(&done)).await;
    let ordinary = json!({"containers": [pods::container("main", IDLE)]});
    space.apply(pods::with(pods::pod("web", ordinary), json!({"metadata": {"labels": {"app": "web"}}}))).await;
    let annotation = |pod: &Value| pod["metadata"]["annotations"][POD_ENI_ANNOTATION].clone();
    let branch = annotation(&space.pod_where("web", "get a branch", |pod| !annotation(pod).is_null()).await);
    space.kubectl(&["patch", "instanceclass/default", "--type=merge", "-p", &pools]).await;
    let full_pools = async |without: &[Instance]| {
        let mut spares = cluster.launched().await;
        spares.retain(|it| it.state.is_live() && !it.tags.contains_key("solopod.io/pod-uid"));
        let is_new = |spare: &Instance| without.iter().all(|old| old.id != spare.id);
        (spares.len() == 2 && spares.iter().all(is_new) && spares.iter().any(|it| it.state == InstanceState::Stopped))
            .then_some(spares)
    };
    let old_pools = space.eventually("the pools", async || full_pools(&[]).await).await;

    PROGRAMS.iter().for_each(|name| install(&tools::find_own(name).unwrap(), programs.path()));
    let manifests = node_agent(&cluster, &["manifests"]).await.stdout;
    let mut apply = cluster.command("kubectl");
    std::fs::write(programs.path().join("manifests.yaml"), manifests).unwrap();
    apply.args(["apply", "--server-side", "--force-conflicts", "-f"]).arg(programs.path().join("manifests.yaml"));
    succeeds(apply).await;
    cluster.inject(Fault::SignalAgent { signal: AgentSignal::Term, replica: 0 }).await.unwrap();

    // A new pod needs today's agent, so the old members make way.
    space.eventually("the pools to be replaced", async || full_pools(&old_pools).await).await;
    assert_eq!(space.output("new", spec("echo new")).await, "new\n");
    assert_undisturbed(&space, &running).await;
    assert_eq!(space.logs("done").await, "kept\n");
    space.try_kubectl(&["exec", "finishing", "--", "touch", "/tmp/go"], b"").await;
    space.terminated(&instance(&finishing)).await;
    assert_eq!(space.logs("finishing").await, "before\nafter\n");

    // The old agent would ignore a NetworkPolicy.
    let deny = json!({"podSelector": {"matchLabels": {"app": "guarded"}}});
    let kind = json!({"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", "metadata": {"name": "deny"}});
    space.apply(pods::with(kind, json!({"spec": deny}))).await;
    space.kubectl(&["label", "pod", "guarded", "app=guarded"]).await;
    space.terminated(&instance(&guarded)).await;
    space.warning("guarded", "a NetworkPolicy selects it").await;

    space.apply(policy(GROUP_DATABASE)).await;
    let id = serde_json::from_str::<Value>(branch.as_str().unwrap()).unwrap()[0]["eniId"].take();
    let groups = async || Some(cluster.snapshot().await.unwrap().interfaces.remove(id.as_str()?)?.groups);
    space.eventually("the branch's new group", async || groups().await.filter(|now| *now == [GROUP_DATABASE])).await;
    assert_eq!(annotation(&space.pod_where("web", "exist", |_| true).await), branch);
    tokio::join!(space.delete("web"), space.delete("running"));
    space.terminated(&instance(&running)).await;
    space.eventually("the branch to go", async || groups().await.is_none().then_some(())).await;
    cluster.finish().await;
}

#[tokio::test]
#[ignore = "needs a build of the last release; run by `make test-upgrade`"]
async fn the_last_releases_settings_values_and_manifests_are_accepted() {
    let cluster = Cluster::start(&[]).await;
    let space = cluster.space().await;
    for file in released("docs/examples").read_dir().unwrap().map(Result::unwrap) {
        let (program, arguments) = match file.file_name().to_str().unwrap() {
            "config.yaml" => ("node-agent".into(), vec!["check-config"]),
            "values.yaml" => {
                let chart = concat!(env!("CARGO_MANIFEST_DIR"), "/../node-agent/chart");
                (tools::find("helm").unwrap(), vec!["template", "solopod", chart, "--values"])
            }
            _ => ("kubectl".into(), vec!["apply", "--validate=strict", "--namespace", &space.name, "-f"]),
        };
        let mut command = cluster.command(program);
        command.args(arguments).arg(file.path());
        assert_ne!(succeeds(command).await, "");
    }
    space.kubectl(&["wait", "--for=condition=Complete", "job/hello", "--timeout=170s"]).await;
    cluster.finish().await;
}

#[tokio::test]
#[ignore = "needs a build of the last release; run by `make test-upgrade`"]
async fn the_last_releases_example_programs_run_on_todays_libraries() {
    let cluster = Cluster::start(&["--workers", "1"]).await;
    let space = cluster.space().await;
    let example = |name: &str| cluster.command(released("outside/target/debug/examples").join(name));
    let start = |name: &str| Process::spawn(example(name), cluster.logs().join(name)).unwrap();
    succeeds(example("mock_ec2")).await;

    space.kubectl(&["cordon", "worker-0"]).await;
    space.kubectl(&["create", "clusterrolebinding", "alice", "--clusterrole=cluster-admin", "--user=alice"]).await;
    let mut executor = example("batch_executor");
    executor.args(["alice", BUSYBOX, "true", "false"]);
    assert_eq!(succeeds(executor).await, "Succeeded\ttrue\nFailed\tfalse\n");

    let _running = [start("own_lifecycle"), start("own_resource_provider")];
    space.start("pretended", json!({"nodeName": "pretend", "containers": [pods::container("main", IDLE)]})).await;
    let seated = pods::with(pods::container("main", IDLE), json!({"resources": {"limits": {"example.com/seat": 1}}}));
    space.apply(pods::pod("seated", json!({"nodeName": "worker-0", "containers": [seated]}))).await;
    space.pod_where("seated", "get a seat", |pod| pod["metadata"]["annotations"]["example.com/seat"] == "[1]").await;
    tokio::join!(space.delete("pretended"), space.delete("seated"));
    cluster.finish().await;
}
