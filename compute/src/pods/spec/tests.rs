use serde_json::{Value, json};
use vm_agent_proto::v1::action::Kind;

use super::*;
use crate::pods::fixtures::{desired, instance, pod};
use crate::refusal::refusal;

fn built(spec: Value) -> v1::PodSpec {
    let pod = pod(json!({ "spec": spec }));
    build(&desired(pod.clone()), &pod.spec.unwrap(), &instance("i-1"), &[])
}

/// A pod that mounts the volume `d`.
fn mounting(volume: Value) -> Value {
    json!({ "volumes": [volume], "containers": [{ "name": "c", "volumeMounts": [{ "name": "d", "mountPath": "/d" }] }] })
}

fn refused(spec: Value) -> Option<String> {
    refusal(&pod(json!({ "spec": spec })), false).map(|cause| cause.message)
}

#[test]
fn a_containers_security_settings_win_over_the_pods() {
    let spec = built(json!({
        "securityContext": { "runAsUser": 1, "runAsGroup": 2, "fsGroup": 3, "supplementalGroups": [4], "seccompProfile": { "type": "RuntimeDefault" } },
        "containers": [{ "name": "c", "securityContext": { "runAsUser": 0, "allowPrivilegeEscalation": false } }],
    }));
    let security = spec.containers[0].security.as_ref().unwrap();
    assert_eq!((security.run_as_user, security.run_as_group), (Some(0), Some(2)));
    assert_eq!(security.supplemental_groups, [3, 4]);
    assert!(security.no_new_privileges && security.seccomp() == v1::Seccomp::RuntimeDefault);
    assert!(!spec.allow_metadata);
}

#[test]
fn probes_get_their_defaults_and_named_ports() {
    let spec = built(json!({ "containers": [{
        "name": "c",
        "ports": [{ "name": "web", "containerPort": 8080, "hostPort": 80 }],
        "livenessProbe": { "httpGet": { "port": "web" } },
        "readinessProbe": { "tcpSocket": { "port": "db" } },
    }] }));
    let kind = |probe: &Option<v1::Probe>| probe.clone().unwrap().action.unwrap().kind.unwrap();
    let container = &spec.containers[0];
    assert!(matches!(kind(&container.liveness_probe), Kind::Http(http) if http.port == 8080));
    assert_eq!(kind(&container.readiness_probe), Kind::Invalid(r#"container c has no port named "db""#.into()));
    let probe = container.liveness_probe.as_ref().unwrap();
    assert_eq!((probe.period_seconds, probe.timeout_seconds, probe.failure_threshold), (10, 1, 3));
    assert_eq!(spec.port_mappings, [v1::PortMapping { protocol: 0, host_port: 80, container_port: 8080 }]);
}

#[test]
fn a_moved_pod_keeps_its_counts_and_does_not_debug_again() {
    let status = |name: &str, state: Value| json!({ "name": name, "image": "", "imageID": "", "ready": false, "restartCount": 4, "state": state });
    let moved = pod(json!({ "status": {
        "containerStatuses": [status("c", json!({ "waiting": {} }))],
        "ephemeralContainerStatuses": [status("debug", json!({ "terminated": { "exitCode": 137 } }))],
    } }));
    let mut spec = build(&desired(moved.clone()), moved.spec.as_ref().unwrap(), &instance("i-2"), &[]);
    spec.containers.push(v1::Container {
        name: "debug".into(),
        kind: v1::ContainerKind::Ephemeral.into(),
        ..Default::default()
    });

    continue_from(&mut spec, &moved, |_| true);
    assert_eq!(spec.containers.len(), 2);
    continue_from(&mut spec, &moved, |_| false);
    assert_eq!(
        spec.containers.iter().map(|c| (c.name.as_str(), c.first_restart_count)).collect::<Vec<_>>(),
        [("c", 4)]
    );
}

#[test]
fn each_refusal_names_its_field() {
    let volume = mounting;
    let container = |fields: Value| json!({ "containers": [fields] });
    for (spec, expected) in [
        (
            volume(json!({ "name": "d", "persistentVolumeClaim": { "claimName": "x" } })),
            r#"volume "d": a persistent volume is not"#,
        ),
        (volume(json!({ "name": "d", "awsElasticBlockStore": { "volumeID": "x" } })), "awsElasticBlockStore is not"),
        (volume(json!({ "name": "d", "emptyDir": { "medium": "HugePages" } })), "emptyDir medium HugePages"),
        (
            volume(json!({ "name": "d", "projected": { "sources": [{ "clusterTrustBundle": {} }] } })),
            "clusterTrustBundle",
        ),
        (
            container(json!({ "name": "c", "restartPolicyRules": [{ "action": "RestartAllContainers" }] })),
            "action RestartAllContainers",
        ),
        (
            json!({
                "volumes": [{ "name": "d", "emptyDir": { "medium": "HugePages" } }],
                "containers": [{ "name": "c", "env": [{ "name": "A", "valueFrom": { "fileKeyRef": { "volumeName": "d", "path": "p", "key": "A" } } }] }],
            }),
            "emptyDir medium HugePages",
        ),
        (json!({ "runtimeClassName": "gvisor" }), "spec.runtimeClassName"),
        (json!({ "hostUsers": false }), "spec.hostUsers"),
        (json!({ "securityContext": { "seLinuxOptions": { "level": "s0" } } }), "seLinuxOptions"),
        (
            container(json!({ "name": "c", "securityContext": { "appArmorProfile": { "type": "RuntimeDefault" } } })),
            "appArmorProfile",
        ),
        (container(json!({ "name": "c", "resources": { "limits": { "hugepages-2Mi": "2Mi" } } })), "hugepages"),
    ] {
        let message = refused(spec).unwrap_or_default();
        assert!(message.contains(expected), "{message:?} lacks {expected:?}");
    }
}

#[test]
fn what_charts_commonly_write_is_admitted() {
    let spec = json!({
        "hostNetwork": true,
        "volumes": [{ "name": "a", "emptyDir": { "medium": "" } }, { "name": "b", "projected": {} }],
        "containers": [{ "name": "c", "securityContext": { "seLinuxOptions": {}, "appArmorProfile": { "type": "Unconfined" } } }],
    });
    assert_eq!(refused(spec), None);
}

#[test]
fn a_field_from_after_kubernetes_1_34_is_refused_and_not_dropped() {
    let volume = mounting(json!({ "name": "d", "secret": { "secretName": "s", "defaultUser": 7 } }));
    assert!(refused(volume).unwrap().contains("secret.defaultUser"));
    let probed = |protocol| json!({ "containers": [{ "name": "c", "livenessProbe": { "httpGet": { "port": 80, "protocol": protocol } } }] });
    assert!(refused(probed("HTTP2")).unwrap().contains("httpGet.protocol"));
    assert_eq!(refused(probed("HTTP1")), None);
}

#[test]
fn a_volume_that_nothing_mounts_is_neither_refused_nor_set_up() {
    let spec =
        json!({ "volumes": [{ "name": "a", "nfs": { "server": "x", "path": "/" } }, { "name": "b", "secret": {} }] });
    assert_eq!((refused(spec.clone()), built(spec).volumes), (None, Vec::new()));
}

#[test]
fn limits_follow_from_the_pods_and_from_the_sum_of_the_containers() {
    let limited = |name: &str, memory: &str| json!({ "name": name, "resources": { "limits": { "memory": memory } } });
    let limits = |spec: Value| {
        let spec = built(spec);
        let all = spec.containers.iter().map(|container| container.resources).chain([spec.resources]);
        all.map(|resources| resources.unwrap().memory_limit_bytes).collect::<Vec<_>>()
    };
    let mixed = json!([limited("a", "1"), { "name": "b" }]);
    assert_eq!(limits(json!({ "containers": mixed })), [1, 0, 0]);
    assert_eq!(limits(json!({ "containers": mixed, "resources": { "limits": { "memory": "8" } } })), [1, 8, 8]);
    assert_eq!(limits(json!({ "containers": [limited("a", "1"), limited("b", "2")] })), [1, 2, 3]);
    assert_eq!(limits(json!({ "containers": [limited("a", "1")], "initContainers": [limited("i", "5")] })), [1, 5]);
    let sidecar = json!({ "name": "s", "restartPolicy": "Always", "resources": { "limits": { "memory": "2" } } });
    for (inits, of_pod) in [(json!([sidecar, { "name": "i" }]), 3), (json!([{ "name": "i" }, sidecar]), 0)] {
        assert_eq!(limits(json!({ "containers": [limited("a", "1")], "initContainers": inits })), [1, of_pod]);
    }
}

#[test]
fn the_volume_of_a_refused_ephemeral_container_is_not_set_up() {
    let volume = json!({ "name": "d", "projected": { "sources": [{ "clusterTrustBundle": {} }] } });
    let pod = pod(json!({ "spec": mounting(volume) }));
    let mut desired = desired(pod.clone());
    std::sync::Arc::make_mut(&mut desired.inputs).containers[0].kind = ContainerKind::Ephemeral { target: None };

    let spec = build(&desired, &pod.spec.unwrap(), &instance("i-1"), &[]);

    assert_eq!(spec.containers[0].blocked.as_ref().unwrap().reason, "Unsupported");
    assert_eq!(spec.volumes, []);
}
