use serde_json::json;

use super::convert::convert;

const SAMPLE: &str = include_str!("sample.json");

#[test]
fn each_key_is_carried_over_or_listed() {
    let imported = convert(SAMPLE).unwrap();
    let node = |os, arch, port, subnets: &[&str]| json!({"name": format!("solopod-{os}-{arch}"), "os": os, "architecture": arch, "port": port, "subnets": subnets});
    let nodes = [
        node("linux", "amd64", 10250, &["subnet-0a", "subnet-0b"]),
        node("linux", "arm64", 10251, &["subnet-0a"]),
        node("darwin", "arm64", 10252, &["subnet-0c"]),
    ];
    let settings = json!({"cluster": "builds", "region": "eu-west-1", "nodes": nodes, "agent": {"port": 8300},
        "pods": {"unreadyAfter": "1m20s"}});
    assert_eq!(imported.settings, settings);
    let first = json!({"images": {"amd64": "ami-0a"}, "instanceTypes": ["g4dn.xlarge"], "securityGroups": ["sg-0a", "sg-0b"],
        "instanceProfile": "builder", "keyPair": "ops", "bootTimeout": "10m", "warmPool": {"running": 3},
        "overrides": [{"namespaces": ["*"], "subnets": ["subnet-0a", "subnet-0b"], "images": ["ami-0d"], "securityGroups": ["sg-0a", "sg-0b"]}]});
    assert_eq!(imported.classes[0]["spec"], first);
    assert_eq!(imported.classes[1]["spec"]["dedicatedHosts"]["maxAllocated"], 0);
    assert_eq!(imported.classes[2]["spec"]["warmPool"]["running"], 10);
    let listed: Vec<_> = imported.left_out.iter().map(|line| line.split_once(':').unwrap().0).collect();
    let expected = "ManagementSubnet AWSClientDialerTimeoutSeconds AWSClientTimeoutSeconds BootstrapAgent.InitData \
        BootstrapAgent.S3Bucket BootstrapAgent.S3Key StatusIntervalSeconds VKVMAgentConnectionConfig.Backoff.Jitter \
        VKVMAgentConnectionConfig.Keepalive.TimeSeconds VMConfig.InitData";
    assert_eq!(listed.join(" "), expected);
    assert!(imported.left_out.iter().all(|line| !line.contains("no such key") && !line.contains("c2VjcmV0")));
}

#[test]
fn spellings_of_one_file_agree() {
    let clean = convert(SAMPLE).unwrap();
    let quoted = SAMPLE.replace(": 3,", r#": " 3","#).replace("Region", "REGION");
    let map = json!({"apiVersion": "v1", "kind": "ConfigMap", "data": {"config.json": SAMPLE}});
    let (in_yaml, in_list) =
        (format!("# Ours\n---\n{}", serde_saphyr::to_string(&map).unwrap()), json!({"items": [map]}));
    for text in
        [in_yaml, in_list.to_string(), SAMPLE.to_lowercase(), SAMPLE.replace("  ", "\t").replace('\n', "\r\n"), quoted]
    {
        let imported = convert(&text).unwrap();
        assert_eq!((&imported.settings, &imported.classes), (&clean.settings, &clean.classes), "{text}");
    }
}

#[test]
fn a_file_without_pools_gives_one_class_in_the_management_subnet() {
    let machines = json!({"DefaultAMI": "ami-1", "InitialSecurityGroups": ["sg-1"]});
    let imported =
        convert(&json!({"ManagementSubnet": "subnet-1", "VMConfig": machines, "Colour": 1}).to_string()).unwrap();
    assert_eq!(imported.classes[0]["spec"]["securityGroups"], json!(["sg-1"]));
    assert_eq!(imported.settings["nodes"][0]["subnets"], json!(["subnet-1"]));
    assert_eq!(imported.settings["region"], "us-west-2");
    assert_eq!(imported.classes[0]["spec"]["images"], json!({"amd64": "ami-1"}));
    assert!(imported.left_out[0].starts_with("Colour: there is no such key"));
}

#[test]
fn what_cannot_be_used_is_named() {
    for (from, to, told) in [
        ("\"Region\"", "\"region\": \"a\", \"Region\"", "are the same key"),
        ("\"sg-0b\"", "\"web\"", "WarmPoolConfig[0].SecurityGroups[1]: cannot use \"web\""),
        (": 3,", ": -3,", "WarmPoolConfig[0].DesiredCount: cannot use -3"),
        ("[\"subnet-0c\"]", "\"subnet-0c\"", "WarmPoolConfig[1].Subnets: expected a list"),
        ("\"builds\"", "[\"builds\"]", "ClusterName[0]: expected a single value"),
        ("\"builds\"", "\"my builds\"", "cluster: expected"),
    ] {
        let message = format!("{:#}", convert(&SAMPLE.replace(from, to)).err().unwrap());
        assert!(message.contains(told), "{message}");
    }
}
