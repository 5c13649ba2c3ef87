//! The `aws-auth` ConfigMap. A cluster has one, so this is one test.

use k8s_openapi::api::core::v1::ConfigMap;
use kube::Api;
use kube::api::{Patch, PatchParams};
use provider_core::cluster::{AwsAuthError, NodeNaming, map_node_role};
use serde_json::{Value, json};

use crate::support::TestNamespace;

const OTHERS: &str = "  # The administrators.
  - rolearn: arn:aws:iam::1:role/admins
    username: admin:{{SessionName}}
    groups: [system:masters]
";

#[tokio::test]
async fn a_node_role_is_mapped_and_everything_else_is_kept() {
    let client = TestNamespace::new().await.client;
    let api = Api::<ConfigMap>::namespaced(client.clone(), "kube-system");
    let map = |role: &str, naming| {
        let (client, arn) = (client.clone(), format!("arn:aws:iam::1:{role}"));
        async move { map_node_role(client, &arn, naming).await }
    };
    let data = async || api.get("aws-auth").await.unwrap().data.unwrap();
    let roles = async || serde_saphyr::from_str::<Vec<Value>>(&data().await["mapRoles"]).unwrap();
    let put = async |data| api.patch("aws-auth", &PatchParams::default(), &Patch::Merge(json!({"data": data}))).await;
    let nodes = |name: &str| {
        let (username, groups) = (format!("system:node:{name}"), ["system:bootstrappers", "system:nodes"]);
        json!({"rolearn": "arn:aws:iam::1:role/nodes", "username": username, "groups": groups})
    };

    let racers = ["role/a", "role/b", "role/c", "role/team/nodes"].map(|role| map(role, NodeNaming::Ec2PrivateDnsName));
    futures::future::try_join_all(racers).await.unwrap();
    assert_eq!(roles().await.len(), 4);
    assert!(roles().await.contains(&nodes("{{EC2PrivateDNSName}}")));

    put(json!({"mapRoles": OTHERS, "mapUsers": "theirs"})).await.unwrap();
    let admins = roles().await.remove(0);
    map("role/nodes", NodeNaming::Ec2PrivateDnsName).await.unwrap();
    assert!(data().await["mapRoles"].starts_with(OTHERS));
    assert_eq!(roles().await, [admins.clone(), nodes("{{EC2PrivateDNSName}}")]);
    for _ in 0..2 {
        map("role/nodes", NodeNaming::SessionName).await.unwrap();
        assert_eq!(roles().await, [admins.clone(), nodes("{{SessionName}}")]);
    }
    assert_eq!(data().await["mapUsers"], "theirs");

    put(json!({"mapRoles": "not: a list"})).await.unwrap();
    assert!(matches!(map("role/nodes", NodeNaming::SessionName).await, Err(AwsAuthError::Unreadable(_))));
    assert_eq!(data().await["mapRoles"], "not: a list");
    for bad in ["instance-profile/nodes", "role/", "role/a\n- b"] {
        assert!(matches!(map(bad, NodeNaming::SessionName).await, Err(AwsAuthError::NotARole(_))), "{bad}");
    }
}
