//! Install, upgrade, rollback and uninstall.

use serde_json::{Value, json};
use testkit::control_plane::ControlPlane;
use testkit::ec2::account;

use crate::helm::{NAME, NAMESPACE, Release, values};

const POLICIES: &str = "securitygrouppolicies.vpcresources.k8s.aws";
const OUTDATED: &str = "InstanceClass definition differs";

fn with_class(warm: u32) -> Value {
    let class =
        json!({"images": {"amd64": account::IMAGE_X86_64}, "instanceTypes": ["t3.*"], "warmPool": {"running": warm}});
    values(
        json!({"instanceClasses": {"default": class}, "config": {"securityGroups": {"branches": {"enabled": true}}}}),
    )
}

/// A definition that differs from the chart's, as the one on EKS does.
fn definition_from_eks() -> Value {
    let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
    json!({
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": POLICIES},
        "spec": {
            "group": "vpcresources.k8s.aws",
            "scope": "Namespaced",
            "names": {"kind": "SecurityGroupPolicy", "plural": "securitygrouppolicies"},
            "versions": [{"name": "v1beta1", "served": true, "storage": true, "schema": schema}],
        },
    })
}

/// What must outlast an upgrade: the webhooks' certificate, the trust in it, and the shared definitions.
async fn lasting(release: &Release) -> Vec<Value> {
    let certificate = release.get(&format!("secret/{NAME}-webhooks")).await["data"].take();
    let hooks = release.get(&format!("validatingwebhookconfiguration/{NAMESPACE}-{NAME}")).await;
    assert_eq!(hooks["webhooks"][0]["clientConfig"]["caBundle"], certificate["ca.crt"]);
    [vec![certificate], shared_definitions(release).await].concat()
}

async fn shared_definitions(release: &Release) -> Vec<Value> {
    let mut found = Vec::new();
    for name in [POLICIES, "cninodes.vpcresources.k8s.aws", "eniconfigs.crd.k8s.amazonaws.com"] {
        let mut definition = release.get(&format!("crd/{name}")).await;
        assert!(definition["metadata"]["deletionTimestamp"].is_null());
        found.push(json!([definition["metadata"]["uid"].take(), definition["spec"].take()]));
    }
    found
}

#[tokio::test]
async fn a_release_keeps_its_certificate_and_never_touches_shared_definitions() {
    let plane = ControlPlane::builder().start().await.unwrap();
    let release = Release::in_cluster(plane.kubeconfig());
    release.apply(&definition_from_eks()).await;
    let from_eks = release.get(&format!("crd/{POLICIES}")).await["spec"].take();
    let warm = async || release.get("instanceclass/default").await["spec"]["warmPool"]["running"].take();

    let notes = release.install(&with_class(1)).await;
    assert!(notes.contains("clusterDns"), "{notes}");
    assert!(!notes.contains(OUTDATED), "{notes}");
    assert_eq!(warm().await, 1);
    let installed = lasting(&release).await;
    assert_eq!(installed[1][1], from_eks);
    assert_eq!(release.get(&format!("deployment/{NAME}")).await["spec"]["replicas"], 2);
    assert_eq!(release.get(&format!("poddisruptionbudget/{NAME}")).await["spec"]["maxUnavailable"], 1);

    let older =
        r#"[{"op": "remove", "path": "/spec/versions/0/schema/openAPIV3Schema/properties/spec/properties/keyPair"}]"#;
    release.kubectl(&["patch", "crd/instanceclasses.solopod.io", "--type=json", "--patch", older]).await;
    let mut next = with_class(2);
    next["logArchive"] = json!({"storageClass": "efs"});
    let notes = release.upgrade(&next).await;
    assert!(notes.contains(OUTDATED), "{notes}");
    assert_eq!((warm().await, lasting(&release).await), (json!(2), installed.clone()));

    release.run("helm", &["rollback", NAME]).await.unwrap();
    assert_eq!((warm().await, lasting(&release).await), (json!(1), installed.clone()));

    release.run("helm", &["uninstall", NAME]).await.unwrap();
    assert_eq!(shared_definitions(&release).await, installed[1..]);
    let kinds =
        "deployments,services,secrets,configmaps,roles,clusterroles,instanceclasses,mutatingwebhookconfigurations";
    let left = ["get", kinds, "--all-namespaces", "--selector=app.kubernetes.io/name=solopod", "--output=name"];
    assert_eq!(release.kubectl(&left).await, "");
}
