//! What a crate that depends on the libraries gets.

use std::sync::Arc;

use provider_core::node::{InstanceSource, MockInstanceSource, MockResourceProvider, ResourceProvider};
use provider_core::pod::MockPodLifecycle;
use provider_core::policy::{GroupLookup, MockGroupLookup};
use provider_core::{ComputeManager, GroupSource, MockComputeManager, MockGroupSource, PodLifecycle};

use crate::support::outcome;

async fn dependencies(package: &str) -> Vec<String> {
    let mut tree = tokio::process::Command::new(env!("CARGO"));
    tree.args("tree --offline --all-features --edges normal,build --prefix none --package".split(' ')).arg(package);
    let (is_ok, lines, errors) = outcome(&mut tree).await;
    assert!(is_ok, "{errors}");
    lines.lines().filter_map(|line| line.split(' ').next()).map(str::to_owned).collect()
}

#[tokio::test]
async fn only_the_crates_that_call_aws_compile_its_sdk() {
    for (package, calls_aws) in [("provider-core", false), ("vm-agent", false), ("compute", true)] {
        let services: Vec<_> =
            dependencies(package).await.into_iter().filter(|name| name.starts_with("aws-sdk-")).collect();
        assert_eq!(!services.is_empty(), calls_aws, "{package}: {services:?}");
    }
}

#[tokio::test]
async fn the_mocks_stand_in_for_their_traits_in_another_crate() {
    let _: Arc<dyn PodLifecycle> = Arc::new(MockPodLifecycle::new());
    let _: Arc<dyn ComputeManager> = Arc::new(MockComputeManager::new());
    let _: Arc<dyn ResourceProvider> = Arc::new(MockResourceProvider::new());
    let _: Arc<dyn InstanceSource> = Arc::new(MockInstanceSource::new());
    let _: Arc<dyn GroupSource> = Arc::new(MockGroupSource::new());
    let _: Arc<dyn GroupLookup> = Arc::new(MockGroupLookup::new());
    let _: Arc<dyn compute::fleet::Cluster> = Arc::new(compute::fleet::MockCluster::new());
    let _: Arc<dyn compute::agent::Agents> = Arc::new(compute::agent::MockAgents::new());
    let _: Arc<dyn compute::timings::MetricSink> = Arc::new(compute::timings::MockMetricSink::new());

    let mut ec2 = eni::ec2::MockInterfaceApi::new();
    ec2.expect_interfaces_tagged().returning(|_, _| Ok(Vec::new()));
    let installation = eni::branch::Installation::new(Arc::new(ec2), eni::branch::Owner::new("east", "solopod"));
    assert!(installation.interfaces().await.unwrap().is_empty());
}

#[test]
fn without_default_features_neither_a_web_server_nor_the_ec2_sdk_is_built() {
    for (package, heavy) in [("provider-core", "axum"), ("compute", "aws-sdk-ec2"), ("testkit", "aws-sdk-ec2")] {
        let builds_it = |flags: &[&str]| {
            let mut cargo = std::process::Command::new(env!("CARGO"));
            let edges = if package == "testkit" { "--edges=normal,dev" } else { "--edges=normal" };
            let tree = cargo.args(["tree", "--frozen", "--prefix=none", edges, "--package", package]).args(flags);
            let tree = tree.output().unwrap();
            assert!(tree.status.success(), "{}", String::from_utf8_lossy(&tree.stderr));
            String::from_utf8_lossy(&tree.stdout).lines().any(|line| line.split(' ').next() == Some(heavy))
        };
        assert_eq!((builds_it(&[]), builds_it(&["--no-default-features"])), (true, false), "{package}");
    }
}
