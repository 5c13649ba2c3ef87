//! A first day: an image with no agent, security groups that filter, and `doctor --launch`.

use serde_json::{Value, json};
use tempfile::TempDir;
use testkit::ec2::account::{GROUP_DATABASE, GROUP_DEFAULT, GROUP_WEB, IMAGES_OF_AMAZON};
use testkit::sandbox::BUSYBOX;
use testkit::tools;

use crate::harness::pods::{IDLE, instance, pod, spec, with};
use crate::harness::{Cluster, TestNamespace, iam, node_agent};

/// A sandbox whose controller has the agent to send. The directory must outlive it.
pub async fn pushing(flags: &[&str]) -> (TempDir, Cluster) {
    let (dir, architecture) = (TempDir::new().unwrap(), if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" });
    let mut strip = std::process::Command::new("strip");
    strip
        .arg(tools::find_own("vm-agent").unwrap())
        .arg("-o")
        .arg(dir.path().join(format!("vm-agent-linux-{architecture}")));
    assert!(strip.status().unwrap().success());
    let cluster = Cluster::with_settings(json!({"agent": {"pushFrom": dir.path()}}), flags).await;
    (dir, cluster)
}

pub async fn runs_on_the_default_image(cluster: &Cluster, space: &TestNamespace) {
    space
        .apply(with(
            pod("bare", spec("echo ran")),
            space.own_class(json!({"images": null, "securityGroups": [GROUP_WEB], "overrides": [{"namespaces": ["*"], "securityGroups": ["*"]}]})).await,
        ))
        .await;
    let id = instance(&space.ended("bare", "Succeeded").await);
    assert_eq!(space.logs("bare").await, "ran\n");
    assert!(IMAGES_OF_AMAZON.contains(&&*cluster.snapshot().await.unwrap().instances[&id].image_id));
}

#[tokio::test]
async fn a_class_needs_no_image_and_groups_decide_who_reaches_whom() {
    let (_agents, cluster) = pushing(&["--eks"]).await;
    let space = cluster.space().await;
    runs_on_the_default_image(&cluster, &space).await;

    let serves = format!("httpd -p 80; httpd -p 5432; {IDLE}");
    let member = |name, group| {
        with(
            pod(name, spec(&serves)),
            json!({"metadata": {"annotations": {"solopod.io/class": space.name, "compute.amazonaws.com/security-groups": group}}}),
        )
    };
    space.apply(member("web", GROUP_WEB)).await;
    space.apply(member("database", GROUP_DATABASE)).await;
    space.apply(member("other", GROUP_DEFAULT)).await;
    space.ready("other").await;
    let address = async |name| space.ready(name).await["status"]["podIP"].as_str().unwrap().to_owned();
    let (web, database) = (address("web").await, address("database").await);
    let reaches = async |from, to: String| {
        space.exec(from, &format!("nc -w 2 {to} </dev/null && echo yes; true")).await == "yes\n"
    };
    space
        .eventually("web to reach the database", async || {
            reaches("web", format!("{database} 5432")).await.then_some(())
        })
        .await;
    assert!(reaches("other", format!("{web} 80")).await);
    for (from, to) in
        [("other", format!("{database} 5432")), ("web", format!("{database} 80")), ("other", format!("{web} 9440"))]
    {
        assert!(!reaches(from, to.clone()).await, "{from} reached {to}");
    }

    let selector =
        json!({"podSelector": {"matchLabels": {"tier": "web"}}, "securityGroups": {"groupIds": [GROUP_WEB]}});
    let policy = json!({"apiVersion": "vpcresources.k8s.aws/v1beta1", "kind": "SecurityGroupPolicy", "metadata": {"name": "web"}});
    space.apply(with(policy, json!({"spec": selector}))).await;
    space.kubectl(&["label", "pod", "other", "tier=web"]).await;
    space
        .eventually("the policy to open the way", async || {
            reaches("other", format!("{database} 5432")).await.then_some(())
        })
        .await;
    cluster.finish().await;
}

#[tokio::test]
async fn doctor_runs_one_pod_and_removes_it_whatever_happens() {
    let cluster = Cluster::start(&[]).await;
    for (image, expected) in [
        (BUSYBOX, "scheduling, boot, pull and start, logs, exec, DNS, termination, archived logs, removal"),
        ("sandbox.test/none:1", "scheduling, boot, pull and start FAILED, removal"),
    ] {
        let output = node_agent(&cluster, &["doctor", "--launch", "--image", image, "-o", "json"]).await;
        let checks: Vec<Value> = serde_json::from_str(&output.stdout).unwrap_or_else(|_| panic!("{output:#?}"));
        let steps = checks.iter().filter_map(|check| {
            let failed = if check["verdict"] == "failed" { " FAILED" } else { "" };
            Some(format!("{}{failed}", check["subject"].as_str()?.strip_prefix("launch: ")?))
        });
        assert_eq!(Vec::from_iter(steps).join(", "), expected, "{}", output.stdout);
        assert!(!output.stdout.contains(testkit::ec2::account::SECRET_ACCESS_KEY));
    }
    assert_eq!(cluster.command("kubectl").args(["get", "pods", "-A", "-oname"]).output().unwrap().stdout, b"");

    // The evaluator can say no.
    let other = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(
        &other,
        json!({"cluster": "another", "nodes": [{"name": "a", "subnets": ["subnet-1"]}]}).to_string(),
    )
    .unwrap();
    let policy = node_agent(&cluster, &["iam-policy", "--config", other.path().to_str().unwrap()]).await.stdout;
    let denied = iam::denied(&serde_json::from_str(&policy).unwrap(), &cluster.accesses().await.unwrap()).await;
    assert!(denied.contains("ec2:TerminateInstances") && denied.contains("ec2:RunInstances"), "{denied}");
    cluster.finish().await;
}

#[tokio::test]
async fn a_pod_that_expects_pod_identity_is_told() {
    let space = TestNamespace::new().await;
    let mut expects = spec("true");
    expects["containers"][0]["env"] =
        json!([{"name": "AWS_CONTAINER_CREDENTIALS_FULL_URI", "value": "http://169.254.170.23/v1/credentials"}]);
    space.apply(pod("p", expects)).await;
    assert_eq!(space.warning("p", "no AWS credentials").await["reason"], "PodIdentityUnsupported");
}
