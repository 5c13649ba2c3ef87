//! The libraries, where they need a real node or real machines.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use provider_core::cluster::{ClusterContext, ClusterIdentity, KubeContext};
use serde_json::{Value, json};
use testkit::ec2::account::{GROUP_AGENT, IMAGE_ARM64, IMAGE_X86_64, SUBNETS};
use testkit::sandbox::EC2;

use crate::harness::pods::{IDLE, spec, with};
use crate::harness::{Cluster, SANDBOX, TestNamespace};

#[tokio::test]
async fn a_nodes_stats_come_typed_through_the_api_server() {
    let space = TestNamespace::new().await;
    let pod = space.start("measured", spec(IDLE)).await;
    let context = KubeContext::builder(space.client.clone(), ClusterIdentity::new("east", "cpu")).build();

    let reading = async || {
        let summary = context.node_stats("solopod").await.unwrap();
        assert_eq!(summary.node.node_name, "solopod");
        let stats = summary.pods.into_iter().find(|stats| pod["metadata"]["uid"] == stats.pod_ref.uid.as_str())?;
        stats.containers.first()?.memory.as_ref()?.working_set_bytes
    };
    assert!(space.eventually("the pod's memory use", reading).await > 0);
    assert_eq!(context.node_stats("absent").await.unwrap_err().status_code(), Some(404));
}

/// The program that the example asks for, with the simulated EC2 as its hypervisor.
fn machines_program() -> String {
    let (image, kind) =
        if cfg!(target_arch = "aarch64") { (IMAGE_ARM64, "t4g.small") } else { (IMAGE_X86_64, "t3.small") };
    let subnet = SUBNETS[0];
    format!(
        r#"#!/bin/sh
set -eu
ec2() {{ curl -fsS --noproxy '*' http://{EC2}/ -d Version=2016-11-15 "$@"; }}
field() {{ printf %s "$found" | grep -o "<$1>[^<]*" | head -1 | cut -d '>' -f 2; }}
found=$(ec2 -d "Action=DescribeInstances&Filter.1.Name=client-token&Filter.1.Value.1=$2" \
  -d 'Filter.2.Name=instance-state-name&Filter.2.Value.1=pending&Filter.2.Value.2=running')
case $1 in
launch) ec2 -d "Action=RunInstances&ClientToken=$2&MinCount=1&MaxCount=1&ImageId={image}&InstanceType={kind}" \
  -d 'SubnetId={subnet}&SecurityGroupId.1={GROUP_AGENT}' --data-urlencode "UserData=$(base64 -w 0)" ;;
find) echo "$(field instanceId) $(field privateIpAddress)" ;;
terminate) ec2 -d "Action=TerminateInstances&InstanceId.1=$(field instanceId)" ;;
esac
"#
    )
}

#[tokio::test]
async fn the_example_of_an_outside_compute_manager_runs_a_pod_and_ends_its_machine() {
    let cluster = Cluster::start(&[]).await;
    let space = cluster.space().await;
    let (program, kubeconfig) = (cluster.logs().join("machines"), cluster.logs().join("example.kubeconfig"));
    std::fs::write(&program, machines_program()).unwrap();
    std::fs::set_permissions(&program, PermissionsExt::from_mode(0o755)).unwrap();
    let address = "--output=jsonpath=https://{.endpoints[0].addresses[0]}:{.ports[0].port}";
    let server = space.kubectl(&["get", "endpointslice/kubernetes", "--namespace=default", address]).await;
    let mut config = kube::config::Kubeconfig::read_from(cluster.kubeconfig()).unwrap();
    config.clusters[0].cluster.as_mut().unwrap().server = Some(server);
    std::fs::write(&kubeconfig, json!(config).to_string()).unwrap();
    let settings: Value = serde_json::from_slice(&std::fs::read(cluster.settings(0)).unwrap()).unwrap();
    let example = Path::new(SANDBOX).with_file_name("examples/own_compute_manager");
    let [kubeconfig, example, program] = [kubeconfig, example, program].map(|path| path.display().to_string());
    let command = [
        "env".into(),
        "-i".into(),
        "PATH=/usr/bin:/bin".into(),
        format!("KUBECONFIG={kubeconfig}"),
        example,
        program,
        settings["agent"].to_string(),
    ];

    let run_a_pod = async {
        let pod = space.start("own", with(spec(IDLE), json!({"nodeName": "own-machines"}))).await;
        let id = crate::harness::pods::instance(&pod);
        assert!(cluster.snapshot().await.unwrap().instances[&id].tags.is_empty());
        space.delete("own").await;
        space.terminated(&id).await;
    };
    tokio::select! {
        () = run_a_pod => {}
        ended = cluster.exec("node-agent-0", &command) => panic!("the example ended: {ended:?}"),
    }
}
