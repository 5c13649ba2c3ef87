//! The custom resource and `KubeCluster`, against a real API server.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Result, ensure};
use compute::class::InstanceClass;
use compute::ec2::SdkEc2;
use compute::fleet::{Cluster, Fleet, FleetParts, KubeCluster};
use k8s_openapi::api::core::v1::{Pod, ServiceAccount};
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::api::PostParams;
use kube::runtime::wait::{await_condition, conditions};
use kube::{Api, CustomResourceExt};
use serde_json::{from_value, json};
use testkit::control_plane::ControlPlane;
use testkit::ec2::account::IMAGE_X86_64;
use tokio::time::timeout;

use crate::rig::{MINUTE, World, settings};

async fn with_crd() -> Result<ControlPlane> {
    let plane = ControlPlane::builder().start().await?;
    let crds = Api::<CustomResourceDefinition>::all(plane.client().await?);
    crds.create(&PostParams::default(), &InstanceClass::crd()).await?;
    timeout(2 * MINUTE, await_condition(crds, InstanceClass::crd_name(), conditions::is_crd_established())).await??;
    Ok(plane)
}

async fn kubectl(plane: &ControlPlane, arguments: &[&str]) -> Result<String> {
    let cache = tempfile::tempdir()?;
    let mut command = tokio::process::Command::new(testkit::tools::find("kubectl")?);
    command.arg("--kubeconfig").arg(plane.kubeconfig()).arg("--cache-dir").arg(cache.path());
    let output = command.args(arguments).output().await?;
    ensure!(output.status.success(), "kubectl {arguments:?}: {}", String::from_utf8_lossy(&output.stderr));
    Ok(String::from_utf8(output.stdout)?)
}

#[tokio::test]
async fn classes_are_validated_and_kubectl_shows_what_two_releases_keep_warm() -> Result<()> {
    let plane = with_crd().await?;
    let classes = Api::<InstanceClass>::all(plane.client().await?);
    let class = |images, market, pool| {
        let spec = json!({"images": images, "instanceTypes": ["m5.*"], "market": market, "warmPool": pool});
        InstanceClass::new("default", from_value(spec).unwrap())
    };
    let images = json!({"amd64": IMAGE_X86_64});
    for (bad, complaint) in [
        (class(images.clone(), "Spot", json!({"running": 10_001})), "warmPool.running"),
        (class(images.clone(), "Spot", json!({"stopped": 1})), "warmPool.stopped needs market OnDemand"),
    ] {
        let error = classes.create(&PostParams::default(), &bad).await.unwrap_err().to_string();
        assert!(error.contains(complaint), "{error}");
    }

    let world = Arc::new(World::default());
    let cluster = Arc::new(KubeCluster::new(plane.client().await?));
    let [a, b] = ["a", "b"].map(|node| {
        let mut settings = settings();
        settings.nodes[0].name = node.into();
        let parts = FleetParts::new(Arc::new(SdkEc2::new(&world.ec2.client())), world.clone(), cluster.clone(), "CA");
        Fleet::new(settings, parts).unwrap()
    });
    classes.create(&PostParams::default(), &class(images, "OnDemand", json!({"running": 2}))).await?;
    let is_warm =
        |class: Option<&InstanceClass>| class.and_then(|it| it.status.as_ref()).is_some_and(|it| it.warm == 4);
    tokio::select! {
        _ = futures::future::join(a.run(), b.run()) => unreachable!(),
        warm = timeout(2 * MINUTE, await_condition(classes, "default", is_warm)) => warm??,
    };
    let table = kubectl(&plane, &["get", "instanceclasses"]).await?;
    let words = table.split_whitespace().collect::<Vec<_>>().join(" ");
    assert!(
        words.starts_with("NAME WARM STOPPED IN-USE PENDING READY REASON AGE default 4 0 0 0 True Ready"),
        "{table}"
    );
    Ok(())
}

#[tokio::test]
async fn the_example_classes_apply_and_pods_are_listed_past_one_page() -> Result<()> {
    let plane = with_crd().await?;
    let examples = Path::new(env!("CARGO_MANIFEST_DIR")).join("../docs/examples");
    for example in ["warm-pool", "spot-batch", "gpu-job", "mac-builder"] {
        kubectl(&plane, &["apply", "-f", &examples.join(example).with_extension("yaml").to_string_lossy()]).await?;
    }
    let client = plane.client().await?;
    assert_eq!(Api::<InstanceClass>::all(client.clone()).list(&Default::default()).await?.items.len(), 4);

    let namespace = plane.create_namespace().await?;
    let account = from_value(json!({"metadata": {"name": "app"}}))?;
    Api::<ServiceAccount>::namespaced(client.clone(), &namespace).create(&PostParams::default(), &account).await?;
    let pods = Api::<Pod>::namespaced(client.clone(), &namespace);
    for n in 0..502 {
        let containers = json!([{"name": "main", "image": "app"}]);
        let spec = json!({"nodeName": if n == 0 { "other" } else { "node" }, "serviceAccountName": "app", "containers": containers});
        pods.create(&PostParams::default(), &from_value(json!({"metadata": {"name": format!("p{n}")}, "spec": spec}))?)
            .await?;
    }
    assert_eq!(KubeCluster::new(client).list_pods("node").await.unwrap().len(), 501);
    Ok(())
}
