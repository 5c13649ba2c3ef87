//! What values turn into, without a cluster.

use std::process::Command;

use compute::class::InstanceClass;
use serde_json::json;
use testkit::tools;

use crate::helm::{CHART, NAME, Objects, Release, list, output, values};

#[tokio::test]
async fn the_example_values_pass_helm_and_node_agent() {
    let (release, example) = (Release::offline(), format!("{CHART}/../../docs/examples/values.yaml"));
    release.run("helm", &["lint", "--strict", CHART, "--values", &example]).await.unwrap();
    let rendered =
        Objects::parse(&release.run("helm", &["template", NAME, CHART, "--values", &example]).await.unwrap());
    let mut check = Command::new(tools::find_own("node-agent").unwrap());
    check.args(["check-config", &release.write("config.yaml", rendered.settings_text())]);
    output(check).await.unwrap();
    let class: InstanceClass = serde_json::from_value(rendered.find("InstanceClass").unwrap().clone()).unwrap();
    assert_eq!(class.metadata.name.unwrap(), "default");
}

#[tokio::test]
async fn mistakes_are_refused_by_name() {
    let release = Release::offline();
    for (mistake, named) in [
        (json!({"config": {"cluster": null}}), "cluster"),
        (json!({"image": null}), "repository"),
        (json!({"config": {"agent": {"securityGroups": []}}}), "securityGroups"),
        (json!({"config": {"maxInstances": "many"}}), "maxInstances"),
        (json!({"replicaCount": 3}), "replicaCount"),
        (json!({"serviceAccount": {"roleArn": "solopod"}}), "roleArn"),
        (json!({"config": {"namespace": "other"}}), "config.namespace"),
        (json!({"config": {"address": "10.0.0.1"}}), "config.address"),
        (json!({"config": {"nodes": [{"name": "a", "labels": {"type": "big"}}]}}), "nodes[0].labels.type"),
        (json!({"hostNetwork": true}), "nodes[0].port"),
        (json!({"config": {"logArchive": {"s3": "s3://logs"}}, "logArchive": {"storageClass": "efs"}}), "only one of"),
        (json!({"logArchive": null}), "set config.logArchive.s3"),
    ] {
        let error = release.helm("template", &values(mistake), &[]).await.unwrap_err();
        assert!(error.contains(named), "{error}");
    }
}

#[tokio::test]
async fn eks_gets_its_signer_unless_another_source_is_set() {
    let (release, eks) = (Release::offline(), ["--api-versions=metrics.eks.amazonaws.com/v1"]);
    let role = "arn:aws:iam::123456789012:role/solopod";
    let rendered = release.render(&values(json!({"serviceAccount": {"roleArn": role}})), &eks).await;
    let request = json!({"source": "request", "signerName": "beta.eks.amazonaws.com/app-serving", "approve": true});
    assert_eq!(rendered.settings()["kubeletApi"]["certificate"], request);
    assert_eq!(rendered.find("ServiceAccount").unwrap()["metadata"]["annotations"]["eks.amazonaws.com/role-arn"], role);

    let own = json!({"certificate": {"source": "selfSigned"}});
    let rendered = release.render(&values(json!({"config": {"kubeletApi": own}})), &eks).await;
    assert_eq!(rendered.settings()["kubeletApi"], own);
    assert!(release.render(&values(json!({})), &[]).await.settings()["kubeletApi"].is_null());
}

#[tokio::test]
async fn settings_pass_unchanged_and_a_change_replaces_the_pods() {
    let release = Release::offline();
    let config =
        json!({"cluster": "0123", "maxInstances": 10_000_000, "ecrLogin": false, "kubelet": {"clusterDns": []}});
    let changed = release.render(&values(json!({"config": config})), &[]).await;
    for (key, value) in config.as_object().unwrap() {
        assert_eq!(&changed.settings()[key], value);
    }
    let [first, second] =
        [release.render(&values(json!({})), &[]).await, release.render(&values(json!({})), &[]).await];
    assert_eq!(first.pod(), second.pod());
    assert_ne!(first.pod(), changed.pod());
}

#[tokio::test]
async fn the_log_archive_is_where_the_values_say() {
    let release = Release::offline();
    let claim = |name: &str| json!({"name": "logs", "persistentVolumeClaim": {"claimName": name}});
    for (more, volume, access) in [
        (json!({"logArchive": {"existingClaim": "mine"}}), Some(claim("mine")), None),
        (
            json!({"logArchive": {"existingClaim": null, "storageClass": "efs"}}),
            Some(claim(&format!("{NAME}-logs"))),
            Some("ReadWriteMany"),
        ),
        (json!({"config": {"logArchive": {"s3": "s3://logs"}}, "logArchive": null}), None, None),
    ] {
        let rendered = release.render(&values(more), &[]).await;
        let volumes = list(&rendered.pod()["spec"]["volumes"]);
        assert_eq!(volumes.iter().find(|volume| volume["name"] == "logs"), volume.as_ref());
        let made = rendered.find("PersistentVolumeClaim");
        assert_eq!(made.and_then(|claim| claim["spec"]["accessModes"][0].as_str()), access);
    }
}

#[tokio::test]
async fn without_a_cluster_no_shared_definition_is_rendered_and_cert_manager_makes_the_result_stable() {
    let release = Release::offline();
    let more =
        json!({"config": {"securityGroups": {"branches": {"enabled": true}}}, "webhooks": {"certManager": true}});
    let rendered = release.render(&values(more.clone()), &["--include-crds"]).await;
    let definitions = rendered.0.iter().filter(|object| object["kind"] == "CustomResourceDefinition");
    assert_eq!(definitions.map(|it| &it["spec"]["group"]).collect::<Vec<_>>(), ["solopod.io"]);
    assert_eq!(rendered.find("Certificate").unwrap()["spec"]["dnsNames"], json!(["pods-webhooks.platform.svc"]));
    assert_eq!(rendered.0, release.render(&values(more), &["--include-crds"]).await.0);
}

#[tokio::test]
async fn a_replica_with_webhooks_answers_until_its_service_has_dropped_it() {
    let release = Release::offline();
    let rendered = release.render(&values(json!({})), &[]).await;
    assert_eq!(rendered.pod()["spec"]["containers"][0]["lifecycle"]["preStop"]["sleep"]["seconds"], 5);
}

#[tokio::test]
async fn monitoring_is_optional_and_carries_the_files_unchanged() {
    let release = Release::offline();
    let plain = release.render(&values(json!({})), &[]).await;
    assert!(plain.find("ServiceMonitor").is_none() && plain.find("PrometheusRule").is_none());

    let on = json!({"enabled": true});
    let rendered =
        release.render(&values(json!({"serviceMonitor": on, "prometheusRule": on, "dashboard": on})), &[]).await;
    let file = |name| std::fs::read_to_string(format!("{CHART}/files/{name}")).unwrap();
    let rules: serde_json::Value = serde_saphyr::from_str(&file("alerts.yaml")).unwrap();
    assert_eq!(rendered.find("PrometheusRule").unwrap()["spec"], rules);
    assert!(rendered.0.iter().any(|object| object["data"]["solopod.json"] == file("dashboard.json")));
    let (monitor, service) = (&rendered.find("ServiceMonitor").unwrap()["spec"], rendered.find("Service").unwrap());
    for (key, value) in monitor["selector"]["matchLabels"].as_object().unwrap() {
        assert_eq!(&service["metadata"]["labels"][key], value);
    }
    assert_eq!(monitor["endpoints"][0]["port"], service["spec"]["ports"][0]["name"]);
}

#[tokio::test]
async fn the_complete_example_of_settings_is_accepted() {
    let example = std::fs::read_to_string(format!("{CHART}/../../docs/examples/config.yaml")).unwrap();
    let mut config: serde_json::Value = serde_saphyr::from_str(&example).unwrap();
    json_patch::merge(&mut config, &json!({"release": null, "namespace": null, "address": null}));
    let rendered = Release::offline().render(&values(json!({"config": config, "logArchive": null})), &[]).await;
    assert_eq!(rendered.settings()["nodes"], config["nodes"]);
}
