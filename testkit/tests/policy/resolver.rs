use k8s_openapi::api::core::v1::ServiceAccount;
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::api::{DeleteParams, Patch, PatchParams};
use kube::{Api, CustomResourceExt};
use provider_core::GroupSource;
use provider_core::policy::{NAMES_ANNOTATION, SecurityGroupPolicy, TAGS_ANNOTATION};
use serde_json::json;
use testkit::control_plane::ControlPlane;
use testkit::ec2::account::{GROUP_DATABASE, GROUP_WEB};

use crate::rig::{Rig, eventually, web};

#[tokio::test]
async fn policies_come_and_go_with_their_definition() {
    let plane = ControlPlane::builder().start().await.unwrap();
    let rig = Rig::on(&plane).await;
    let definitions = Api::<CustomResourceDefinition>::all(rig.client.clone());
    let name = SecurityGroupPolicy::crd_name();
    rig.gives(&[]).await;
    for _ in 0..2 {
        rig.install_definition().await;
        rig.give(GROUP_WEB).await;
        rig.gives(&[GROUP_WEB]).await;
        definitions.delete(name, &DeleteParams::default()).await.unwrap();
        rig.gives(&[]).await;
        eventually("its end", async || definitions.get_opt(name).await.unwrap().is_none().then_some(())).await;
    }
}

#[tokio::test]
async fn edits_of_policies_and_service_accounts_are_signalled() {
    let rig = Rig::shared().await;
    rig.give(GROUP_WEB).await;
    rig.gives(&[GROUP_WEB]).await;
    let spec = json!({ "serviceAccountSelector": web(), "securityGroups": { "groupIds": [GROUP_DATABASE] } });
    rig.apply_policy("web", json!({}), spec).await;
    rig.gives(&[]).await;
    let label = Patch::Merge(json!({ "metadata": { "labels": { "app": "web" } } }));
    rig.api::<ServiceAccount>().patch("default", &PatchParams::default(), &label).await.unwrap();
    rig.gives(&[GROUP_DATABASE]).await;
    rig.api::<SecurityGroupPolicy>().delete("web", &DeleteParams::default()).await.unwrap();
    rig.gives(&[]).await;
}

#[tokio::test]
async fn groups_are_chosen_by_name_and_tag_with_no_call_per_pod() {
    let rig = Rig::shared().await;
    let annotations = json!({ NAMES_ANNOTATION: "web", TAGS_ANNOTATION: r#"{"tier": "database"}"# });
    rig.apply_policy("web", annotations, json!({ "podSelector": web() })).await;
    rig.gives(&[GROUP_WEB, GROUP_DATABASE]).await;
    let calls = rig.ec2.calls().len();
    for _ in 0..100 {
        rig.gives(&[GROUP_WEB, GROUP_DATABASE]).await;
    }
    assert!(rig.ec2.calls().len() <= calls + 1, "one refresh may fall due, and no more");
}

#[tokio::test]
async fn a_malformed_policy_gets_an_event_and_holds_its_pods_until_fixed() {
    let rig = Rig::shared().await;
    rig.give("web").await;
    let event = rig.warning("web").await;
    assert_eq!(event.involved_object.kind.as_deref(), Some("SecurityGroupPolicy"));
    assert_eq!(event.reason.as_deref(), Some("InvalidSecurityGroupPolicy"));
    assert!(event.message.unwrap().contains(r#""web" is not a security group id"#));
    eventually("the refusal", async || rig.policies.groups_for(&rig.pod("p", json!({}))).await.err()).await;
    let other = rig.pod("other", json!({ "metadata": { "labels": null } }));
    assert_eq!(rig.policies.groups_for(&other).await.unwrap(), []);
    rig.give(GROUP_WEB).await;
    rig.gives(&[GROUP_WEB]).await;
}

#[tokio::test]
async fn a_new_pod_never_outruns_a_policy_that_is_older() {
    let rig = Rig::shared().await;
    rig.policies.synced().await;
    let pod = rig.pod("p", json!({ "status": { "phase": "Pending" } }));
    for group in [testkit::ec2::account::GROUP_WEB, testkit::ec2::account::GROUP_DATABASE].repeat(25) {
        rig.give(group).await;
        assert_eq!(json!(rig.policies.groups_for(&pod).await.unwrap()), json!([group]));
    }
}
