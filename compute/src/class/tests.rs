use std::sync::Arc;

use k8s_openapi::api::core::v1::Pod;
use provider_core::pod::Cause;
use provider_core::{Architecture, VirtualNode};
use serde_json::{Value, json};

use super::sizing::Requests;
use super::*;
use crate::ec2::InstanceType;
use crate::settings::FleetSettings;

pub fn types() -> Vec<InstanceType> {
    let gpu =
        |name, vcpus, gpus| InstanceType { gpus, gpu_maker: "nvidia".into(), ..InstanceType::new(name, vcpus, 16384) };
    vec![
        InstanceType::new("t3.micro", 2, 1024),
        InstanceType::new("m5.large", 2, 8192),
        InstanceType::new("m6i.large", 2, 8192),
        InstanceType::new("m5.xlarge", 4, 16384),
        InstanceType::new("m5.24xlarge", 96, 393_216),
        InstanceType { architecture: Architecture::Arm64, ..InstanceType::new("m7g.large", 2, 8192) },
        gpu("g5.xlarge", 4, 1),
        gpu("g5.12xlarge", 48, 4),
    ]
}

pub fn settings() -> FleetSettings {
    let mut node = VirtualNode::new("node");
    node.subnets = ["subnet-a", "subnet-b"].map(|id| id.parse().unwrap()).into();
    FleetSettings::new("test", vec![node])
}

fn zones() -> std::collections::BTreeMap<provider_core::SubnetId, String> {
    ["a", "b"].map(|zone| (format!("subnet-{zone}").parse().unwrap(), zone.into())).into()
}

pub fn spec(mut fields: Value) -> InstanceClassSpec {
    for (key, default) in [("images", json!({"amd64": "ami-1"})), ("instanceTypes", json!(["*"]))] {
        fields.as_object_mut().unwrap().entry(key).or_insert(default);
    }
    serde_json::from_value(fields).unwrap()
}

pub fn resolved(name: &str, fields: Value) -> Result<ResolvedClass, Cause> {
    let settings = settings();
    let environment = Environment {
        settings: &settings,
        ca_pem: "CA",
        types: &types(),
        zones: &zones(),
        images: &KnownImages::new(),
    };
    ResolvedClass::new(name, &Arc::new(spec(fields)), &settings.nodes[0], environment)
        .map_err(|error| error.cause(name))
}

pub fn pod(name: &str, annotations: Value, requests: Value) -> Pod {
    let pod = json!({
        "metadata": {"name": name, "namespace": "team-a", "uid": name, "annotations": annotations},
        "spec": {"nodeName": "node", "containers": [{"name": "main", "resources": {"requests": requests}}]},
    });
    serde_json::from_value(pod).unwrap()
}

fn annotated(class: Value, key: &str, value: &str) -> Result<Requirements, Cause> {
    let annotations = json!({format!("compute.amazonaws.com/{key}"): value});
    resolved("web", class).unwrap().resolve(&pod("p", annotations, json!({})), &types())
}

#[test]
fn a_pod_gets_the_smallest_type_that_fits_and_then_its_near_neighbours() {
    let class = resolved("web", json!({"instanceTypes": ["m6i.*", "m*", "g5.*", "t3.*"]})).unwrap();
    for (requests, expected) in [
        (json!({}), "t3.micro m6i.large m5.large m5.xlarge"),
        (json!({"memory": "760Mi"}), "t3.micro m6i.large m5.large m5.xlarge"),
        (json!({"memory": "761Mi"}), "m6i.large m5.large m5.xlarge"),
        (json!({"cpu": "1950m", "memory": "1Gi"}), "m6i.large m5.large m5.xlarge"),
        (json!({"cpu": "2"}), "m5.xlarge"),
        (json!({"cpu": "4"}), "m5.24xlarge"),
        (json!({"nvidia.com/gpu": "1"}), "g5.xlarge"),
        (json!({"nvidia.com/gpu": "2"}), "g5.12xlarge"),
        (json!({"amd.com/gpu": "1"}), "NoInstanceTypeFits"),
        (json!({"cpu": "1e30"}), "NoInstanceTypeFits"),
    ] {
        let requirements = class.resolve(&pod("p", json!({}), requests.clone()), &types());
        let names = requirements
            .map(|requirements| requirements.types.into_iter().map(|it| it.name).collect::<Vec<_>>().join(" "));
        assert_eq!(names.unwrap_or_else(|cause| cause.reason), expected, "{requests}");
    }
}

#[test]
fn requests_are_counted_as_the_scheduler_counts_them() {
    let plain = |cpu: u32| json!({"name": "c", "resources": {"requests": {"cpu": cpu.to_string()}}});
    let sidecar = json!({"name": "s", "restartPolicy": "Always", "resources": {"limits": {"cpu": "1"}}});
    for (spec, cores) in [
        (json!({"containers": [plain(1), plain(2)]}), 3),
        (json!({"containers": [plain(1)], "initContainers": [plain(4), plain(2)]}), 4),
        (json!({"containers": [plain(1)], "initContainers": [sidecar, plain(4)]}), 5),
        (json!({"containers": [plain(1)], "initContainers": [plain(4), sidecar]}), 4),
        (json!({"containers": [plain(4)], "initContainers": [plain(1), sidecar], "overhead": {"cpu": "2"}}), 7),
        (json!({"containers": [plain(1)], "resources": {"requests": {"cpu": "6"}}}), 6),
    ] {
        let requests = Requests::of(&serde_json::from_value(spec.clone()).unwrap()).unwrap();
        assert_eq!(requests.cpu_millis, cores * 1000, "{spec}");
    }
}

#[test]
fn an_override_needs_a_rule_for_its_namespace_and_value() {
    for (key, field, value) in [
        ("instance-type", "instanceTypes", "m5.xlarge"),
        ("image-id", "images", "ami-2"),
        ("subnet-id", "subnets", "subnet-a"),
        ("security-groups", "securityGroups", "sg-2"),
        ("instance-profile", "instanceProfiles", "admin"),
        ("key-pair", "keyPairs", "mine"),
    ] {
        let with_rule = |namespace, pattern| {
            let class =
                json!({"instanceTypes": ["t3.*"], "overrides": [{"namespaces": [namespace], field: [pattern]}]});
            annotated(class, key, value)
        };
        assert!(with_rule("team-*", value).is_ok(), "{key}");
        for refusal in [with_rule("team-b", "*").unwrap_err(), with_rule("*", "other").unwrap_err()] {
            assert_eq!(refusal.reason, "OverrideNotAllowed");
            assert!(refusal.message.contains(&format!("spec.overrides[].{field} of InstanceClass web")));
        }
    }
    let elsewhere = annotated(json!({"namespaces": ["team-b"]}), "instance-type", "t3.micro");
    assert_eq!(elsewhere.unwrap_err().reason, "ClassNotAllowed");
}

#[test]
fn annotations_work_as_people_type_them() {
    let class = json!({"overrides": [{"namespaces": ["*"], "securityGroups": ["*"], "instanceProfiles": ["app"]}]});
    let launch_spec = |key, value| annotated(class.clone(), key, value).unwrap().launch_spec;
    assert_eq!(launch_spec("security-groups", " sg-2, sg-1 ,\n"), launch_spec("security-groups", "sg-1,sg-2"));
    assert_ne!(launch_spec("security-groups", "sg-1"), launch_spec("security-groups", "sg-1,sg-2"));
    let by_arn = launch_spec("instance-profile", "arn:aws:iam::123456789012:instance-profile/teams/app");
    assert_eq!(by_arn, launch_spec("instance-profile", "app"));
    assert!(by_arn.owner.pod_has_profile);
    assert_eq!(launch_spec("key-pair", " "), launch_spec("tags", r#"{"team": "a"}"#));
}

#[test]
fn the_agents_own_profile_is_not_the_pods_for_the_asking() {
    let class = json!({"instanceProfile": "boot", "agentOnlyProfile": true});
    let launch_spec = annotated(class.clone(), "instance-profile", "").unwrap().launch_spec;
    assert_eq!((launch_spec.profile.as_deref(), launch_spec.owner.pod_has_profile), (Some("boot"), false));
    assert_eq!(annotated(class, "instance-profile", "boot").unwrap_err().reason, "OverrideNotAllowed");
}

#[test]
fn a_bad_annotation_is_named() {
    let many: std::collections::BTreeMap<_, _> = (0..38).map(|n| (n.to_string(), "")).collect();
    for (key, value, complaint) in [
        ("instance-type", "m5.huge", "no instance type \"m5.huge\""),
        ("instance-type", "m7g.large", "does not suit node"),
        ("instance-typ", "m5.large", "no such annotation"),
        ("image-id", "ubuntu", "not an image id"),
        ("security-groups", "sg-1,web", "\"web\" is not a security group id"),
        ("tags", "team=a", "expected a JSON object"),
        ("tags", r#"{"Solopod.io/cluster": "x"}"#, "reserved prefix"),
        ("tags", r#"{"cost": "theirs"}"#, "spec.tags sets"),
        ("tags", &json!(many).to_string(), "room for 37 tags"),
    ] {
        let cause = annotated(json!({"tags": {"cost": "ours"}}), key, value).unwrap_err();
        assert_eq!(cause.reason, "InvalidAnnotation");
        assert!(cause.message.contains(key) && cause.message.contains(complaint), "{}", cause.message);
    }
}

#[test]
fn a_class_that_cannot_work_says_why() {
    for (class, complaint) in [
        (json!({"images": {"arm64": "ami-1"}}), "images has no amd64"),
        (json!({"instanceTypes": ["m7g.*"]}), "matches no type for linux/amd64"),
        (json!({"market": "Spot", "warmPool": {"stopped": 1}}), "needs market OnDemand"),
        (json!({"warmPool": {"running": 1, "instanceType": "m9.large"}}), "warmPool.instanceType"),
        (json!({"tags": {"aws:x": ""}}), "reserved prefix"),
        (json!({"userData": "#".repeat(15_000)}), "too long"),
        (json!({"userData": "#cloud-config\n"}), "must be a script"),
    ] {
        let message = resolved("web", class).unwrap_err().message;
        assert!(message.contains(complaint), "{message}");
    }
}

#[test]
fn only_what_changes_an_instance_changes_its_shape() {
    let spec_hash = |class| annotated(class, "tags", "").unwrap().launch_spec.spec_hash().to_owned();
    let plain = spec_hash(json!({}));
    assert_eq!(plain, spec_hash(json!({"maxInstances": 3, "bootTimeout": "1m", "warmPool": {"running": 2}})));
    for class in [json!({"userData": "true"}), json!({"rootVolume": {"sizeGiB": 50}}), json!({"runtime": "Process"})] {
        assert_ne!(plain, spec_hash(class));
    }
}

#[test]
fn a_fraction_of_a_gpu_is_used_only_if_the_class_names_its_family() {
    let mut types = types();
    types.push(InstanceType {
        gpus: 1,
        has_fractional_gpu: true,
        gpu_maker: "nvidia".into(),
        ..InstanceType::new("g6f.large", 2, 8192)
    });
    let (settings, pod) = (settings(), pod("p", json!({}), json!({"nvidia.com/gpu": "1"})));
    for (pattern, expected) in [("*", "g5.xlarge"), ("g6*", "g5.xlarge"), ("g6f.*", "g6f.large")] {
        let (spec, environment) = (
            spec(json!({"instanceTypes": [pattern, "g5.*"]})),
            Environment {
                settings: &settings,
                ca_pem: "CA",
                types: &types,
                zones: &zones(),
                images: &KnownImages::new(),
            },
        );
        let class = ResolvedClass::new("gpu", &Arc::new(spec), &settings.nodes[0], environment).unwrap();
        assert_eq!(class.resolve(&pod, &types).unwrap().types[0].name, expected, "{pattern}");
    }
}

fn with_spec(class: Value, fields: Value) -> Result<Requirements, Cause> {
    let mut pod = json!(pod("p", json!({}), json!({})));
    pod["spec"].as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    resolved("web", class).unwrap().resolve(&serde_json::from_value(pod).unwrap(), &types())
}

fn limited(resource: &str, amount: &str) -> Value {
    json!({"name": "c", "resources": {"requests": {resource: "1Mi"}, "limits": {resource: amount}}})
}

#[test]
fn memory_is_sized_for_the_limits_and_the_volumes_that_they_do_not_cover() {
    let volumes = json!([{"name": "shm", "emptyDir": {"medium": "Memory", "sizeLimit": "6Gi"}}]);
    for (fields, expected, falls_short) in [
        (json!({"containers": [limited("memory", "2Gi")]}), "m5.large", false),
        (json!({"containers": [limited("memory", "2Gi")], "volumes": volumes}), "m5.large", false),
        (json!({"containers": [limited("memory", "2Gi"), {"name": "d"}], "volumes": volumes}), "m5.xlarge", false),
        (json!({"containers": [limited("memory", "1Ti")]}), "m5.xlarge", true),
    ] {
        let needs = with_spec(json!({"instanceTypes": ["t3.*", "m5.large", "m5.xlarge", "g5.*"]}), fields).unwrap();
        assert_eq!((&*needs.types[0].name, needs.shortfall.is_some()), (expected, falls_short));
    }
}

#[test]
fn the_disk_grows_only_for_a_pod_that_the_classes_own_cannot_hold() {
    let size = |class: Value, amount| {
        let needs = with_spec(class, json!({"containers": [limited("ephemeral-storage", amount)]}))?;
        Ok::<_, Cause>(needs.launch_spec.root_volume(20).and_then(|volume| volume.size_gib))
    };
    let large = || json!({"rootVolume": {"sizeGiB": 100}});
    assert_eq!([size(json!({}), "2Gi"), size(json!({}), "50Gi")], [Ok(None), Ok(Some(70))]);
    assert_eq!([size(large(), "90Gi"), size(large(), "200Gi")], [Ok(Some(100)), Ok(Some(220))]);
    assert_eq!(size(json!({}), "1Pi").unwrap_err().reason, "InvalidResources");
}

#[test]
fn the_nodes_zone_is_required_only_by_a_pod_that_names_the_zone() {
    let subnets = |node, selector| {
        let needs =
            with_spec(json!({}), json!({"nodeName": node, "nodeSelector": selector})).map_err(|it| it.reason)?;
        Ok::<_, String>(json!([needs.subnets, needs.preferred_subnets]))
    };
    let zonal = || json!({"topology.kubernetes.io/zone": "any"});
    assert_eq!(subnets("node.b.3", json!({})), Ok(json!([["subnet-a", "subnet-b"], ["subnet-b"]])));
    assert_eq!(
        [subnets("node", zonal()), subnets("node.b.3", zonal())],
        ["a", "b"].map(|it| Ok(json!([[format!("subnet-{it}")], []])))
    );
    assert_eq!(subnets("node.c.0", zonal()), Err("NoSubnetInZone".into()));
}

#[test]
fn a_selector_chooses_among_what_the_class_allows_and_may_always_choose_spot() {
    let chosen = |class: Value, key: &str, value: &str| match with_spec(class, json!({"nodeSelector": {key: value}})) {
        Ok(needs) => format!("{} {:?}", needs.types[0].name, needs.markets),
        Err(cause) => cause.reason,
    };
    let (by_type, by_market) = ("node.kubernetes.io/instance-type", "karpenter.sh/capacity-type");
    let overriding =
        json!({"instanceTypes": ["t3.*"], "overrides": [{"namespaces": ["*"], "instanceTypes": ["m5.*"]}]});
    assert_eq!(chosen(json!({}), by_type, "m5.xlarge"), "m5.xlarge [OnDemand]");
    assert_eq!(chosen(overriding.clone(), by_type, "m5.xlarge"), "m5.xlarge [OnDemand]");
    assert_eq!(chosen(overriding, by_type, "m6i.large"), "NoInstanceTypeFits");
    assert_eq!(chosen(json!({}), by_market, "spot"), "t3.micro [Spot]");
    assert_eq!(chosen(json!({"market": "SpotThenOnDemand"}), by_market, "on-demand"), "t3.micro [OnDemand]");
    assert_eq!(chosen(json!({"market": "Spot"}), by_market, "on-demand"), "CapacityTypeNotAllowed");
}
