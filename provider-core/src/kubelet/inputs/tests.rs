use serde_json::{Value, json};

use super::service_env::ServiceLink;
use super::sources::Kind;
use super::*;
use crate::VirtualNode;
use crate::kubelet::KubeletSettings;
use crate::pod::{ContainerKind, Dns};

/// A pod with the container `a`, and what is known of its sources.
struct Case {
    pod: Value,
    sources: Sources,
    settings: KubeletSettings,
}

impl Case {
    fn new(mut container: Value, spec: Value) -> Self {
        container["name"] = "a".into();
        let mut pod = json!({
            "metadata": { "name": "p", "namespace": "ns", "uid": "u", "labels": { "app": "web", "b": "say \"hi\"\n" } },
            "spec": { "containers": [container] },
            "status": { "podIP": "10.0.0.7" },
        });
        json_patch::merge(&mut pod["spec"], &spec);
        let sources = Sources { service_env: FetchState::Ready(Default::default()), ..Sources::default() };
        Self {
            pod,
            sources,
            settings: KubeletSettings { cluster_dns: vec![[10, 96, 0, 10].into()], ..Default::default() },
        }
    }

    fn with_volume(mut volume: Value) -> Self {
        volume["name"] = "v".into();
        Self::new(json!({ "volumeMounts": [{ "name": "v", "mountPath": "/v" }] }), json!({ "volumes": [volume] }))
    }

    fn having(self, kind: Kind, name: &str, entries: &[(&str, &str)]) -> Self {
        let entries = entries.iter().map(|(key, value)| (key.to_string(), value.to_string().into())).collect();
        self.knowing(kind, name, FetchState::Ready(Some(Arc::new(ObjectData { entries, ..ObjectData::default() }))))
    }

    fn knowing(mut self, kind: Kind, name: &str, load: FetchState<Option<Arc<ObjectData>>>) -> Self {
        self.sources.objects.insert(kind.named(name), load);
        self
    }

    fn resolve(&self) -> (PodInputs, Vec<String>) {
        let pod: Pod = serde_json::from_value(self.pod.clone()).unwrap();
        let mirrors = [("mirrored.test".to_owned(), "cache.test:5000".to_owned())].into();
        let environment = Environment::new(&VirtualNode::new("n"), &self.settings, mirrors);
        let (inputs, warnings) = resolve::resolve(&pod, pod.spec.as_ref().unwrap(), &self.sources, &environment);
        (inputs, warnings.into_iter().map(|event| format!("{}: {}", event.cause.reason, event.cause.message)).collect())
    }

    fn variables(&self) -> Vec<String> {
        let container = self.resolve().0.containers.remove(0);
        assert_eq!((container.blocked, container.spec.env_from), (None, None));
        container.spec.env.unwrap().into_iter().map(|variable| variable.name + "=" + &variable.value.unwrap()).collect()
    }

    fn blocked(&self) -> Option<String> {
        self.resolve().0.containers.remove(0).blocked.map(|cause| format!("{}: {}", cause.reason, cause.message))
    }

    fn files(&self) -> Vec<String> {
        let files = self.resolve().0.volumes.remove("v").unwrap().unwrap();
        files
            .iter()
            .map(|file| format!("{} {:o} {}", file.path, file.mode, String::from_utf8_lossy(&file.content)))
            .collect()
    }
}

fn from(name: &str, source: Value) -> Value {
    json!({ "name": name, "valueFrom": source })
}

fn field(name: &str, path: &str) -> Value {
    from(name, json!({ "fieldRef": { "fieldPath": path } }))
}

#[test]
fn later_variables_win_and_only_literal_values_expand() {
    let env = json!([
        { "name": "B", "value": "$(X_A);$(LINK);$(LATER)" },
        from("LATER", json!({ "secretKeyRef": { "name": "s", "key": "k" } })),
        from("X_A", json!({ "secretKeyRef": { "name": "s", "key": "absent", "optional": true } })),
        { "name": "X_B" },
    ]);
    let env_from = json!([{ "prefix": "X_", "configMapRef": { "name": "m" } }]);
    let container = json!({ "env": env, "envFrom": env_from, "args": ["$(LATER)", "$$(B)"] });
    let mut case = Case::new(container, json!({})).having(Kind::ConfigMap, "m", &[("A", "map"), ("B", "map")]).having(
        Kind::Secret,
        "s",
        &[("k", "$(B)")],
    );
    let links =
        crate::pod::ServiceLinks([Arc::new([("LINK".into(), "l".into()), ("X_A".into(), "l".into())].into())].into());
    case.sources.service_env = FetchState::Ready(super::sources::ServiceVariables { links, ..Default::default() });
    assert_eq!(case.resolve().0.service_links.get("LINK"), Some("l"));
    assert_eq!(case.variables(), ["B=map;l;$(LATER)", "LATER=$(B)", "X_A=map", "X_B="]);
    let spec = json!(case.resolve().0.containers[0].spec);
    assert_eq!(spec["args"], json!(["$(B)", "$(B)"]));
}

#[test]
fn no_secret_gets_into_a_probes_command() {
    let env = json!([
        { "name": "PLAIN", "value": "1" },
        from("KEY", json!({ "secretKeyRef": { "name": "s", "key": "k" } })),
        { "name": "URL", "value": "db:$(KEY)" },
    ]);
    let probe = json!({ "exec": { "command": ["$(PLAIN)", "$(KEY)", "$(URL)", "$(k)"] } });
    let container = json!({ "env": env, "envFrom": [{ "secretRef": { "name": "s" } }], "livenessProbe": probe });
    let case = Case::new(container, json!({})).having(Kind::Secret, "s", &[("k", "hidden")]);
    assert_eq!(case.variables(), ["KEY=hidden", "PLAIN=1", "URL=db:hidden", "k=hidden"]);
    let spec = json!(case.resolve().0.containers[0].spec);
    assert_eq!(spec["livenessProbe"]["exec"]["command"], json!(["1", "", "db:$(KEY)", "$(k)"]));
}

#[test]
fn a_pod_reads_its_own_fields_and_resources() {
    let resource = |name, resource, divisor| {
        from(name, json!({ "resourceFieldRef": { "resource": resource, "divisor": divisor } }))
    };
    let env = json!([
        field("A", "status.podIP"),
        field("B", "metadata.labels['app']"),
        field("C", "metadata.annotations['absent']"),
        resource("D", "requests.cpu", "0"),
        resource("E", "requests.cpu", "1m"),
        resource("F", "requests.memory", "1"),
        resource("G", "limits.memory", "1Mi"),
        resource("H", "limits.cpu", "1"),
    ]);
    let container = json!({ "env": env, "resources": { "requests": { "cpu": "250m" } } });
    let mut case = Case::new(container, json!({ "resources": { "limits": { "memory": "100M" } } }));
    assert_eq!(case.variables(), ["A=10.0.0.7", "B=web", "C=", "D=1", "E=250", "F=0", "G=96", "H=64"]);
    case.pod["status"] = Value::Null;
    assert_eq!(case.blocked().unwrap(), "ContainerCreating: ");
}

#[test]
fn the_nodes_name_has_two_paths() {
    let env = json!([field("A", "spec.nodeName"), field("B", "spec.host")]);
    assert_eq!(Case::new(json!({ "env": env }), json!({ "nodeName": "n" })).variables(), ["A=n", "B=n"]);
}

#[test]
fn a_source_that_is_loading_is_neither_missing_nor_empty() {
    let env = || Case::new(json!({ "envFrom": [{ "secretRef": { "name": "s", "optional": true } }] }), json!({}));
    let volume = || Case::with_volume(json!({ "secret": { "secretName": "s", "optional": true } }));
    let pull = || Case::new(json!({}), json!({ "imagePullSecrets": [{ "name": "s" }] }));
    for case in [env(), volume(), pull()] {
        assert_eq!((case.blocked().unwrap(), case.resolve().1), ("ContainerCreating: ".into(), vec![]));
        assert_eq!(case.knowing(Kind::Secret, "s", FetchState::Ready(None)).blocked(), None);
    }
    for case in [env(), volume()] {
        let blocked = case.knowing(Kind::Secret, "s", FetchState::Failed("forbidden".into())).blocked().unwrap();
        assert!(blocked.ends_with(r#"failed to fetch secret "s": forbidden"#), "{blocked}");
    }
    assert!(volume().resolve().0.volumes["v"].is_err());
}

#[test]
fn what_is_missing_is_named_as_a_kubelet_names_it() {
    let env =
        || Case::new(json!({ "env": [from("A", json!({ "secretKeyRef": { "name": "s", "key": "k" } }))] }), json!({}));
    let volume = || Case::with_volume(json!({ "configMap": { "name": "m", "items": [{ "key": "k", "path": "p" }] } }));
    let mount = r#"FailedMount: MountVolume.SetUp failed for volume "v" : "#;
    let cases = [
        (
            env().knowing(Kind::Secret, "s", FetchState::Ready(None)),
            r#"Failed: Error: secret "s" not found"#.to_owned(),
        ),
        (env().having(Kind::Secret, "s", &[]), "Failed: Error: couldn't find key k in Secret ns/s".to_owned()),
        (volume().knowing(Kind::ConfigMap, "m", FetchState::Ready(None)), format!(r#"{mount}configmap "m" not found"#)),
        (volume().having(Kind::ConfigMap, "m", &[]), format!("{mount}configmap references non-existent config key: k")),
        (
            Case::with_volume(json!({ "projected": { "sources": [{ "clusterTrustBundle": { "path": "p" } }] } })),
            format!(
                "{mount}of the projected sources, this node supports only configMap, secret, downwardAPI and serviceAccountToken"
            ),
        ),
    ];
    for (case, warning) in cases {
        let reason = if warning.starts_with(mount) { "ContainerCreating" } else { "CreateContainerConfigError" };
        assert!(case.blocked().unwrap().starts_with(reason), "{warning}");
        assert_eq!(case.resolve().1, [warning]);
    }
}

#[test]
fn a_lost_volume_source_does_not_hold_up_a_restart() {
    let mut case = Case::with_volume(json!({ "configMap": { "name": "m" } })).knowing(
        Kind::ConfigMap,
        "m",
        FetchState::Ready(None),
    );
    case.pod["status"]["containerStatuses"] = json!([{ "name": "a", "state": { "running": {} } }]);
    assert_eq!(case.blocked(), None);
    assert!(case.resolve().0.volumes["v"].is_err());
}

#[test]
fn a_sub_path_cannot_leave_its_volume() {
    for (value, outcome) in
        [("x", Ok("x/d")), ("..", Err("'..'")), ("/etc", Err("absolute")), ("", Err("missing value for A"))]
    {
        let mounts = json!([{ "name": "v", "mountPath": "/v", "subPathExpr": "$(A)/d" }]);
        let case = Case::new(json!({ "env": [{ "name": "A", "value": value }], "volumeMounts": mounts }), json!({}));
        match outcome {
            Ok(path) => {
                let mounts = json!(case.resolve().0.containers[0].spec.volume_mounts);
                assert_eq!(mounts, json!([{ "name": "v", "mountPath": "/v", "subPath": path }]));
            }
            Err(words) => assert!(case.blocked().unwrap().contains(words), "{value}"),
        }
    }
}

#[test]
fn variables_that_double_again_and_again_are_refused() {
    let mut env = vec![json!({ "name": "A", "value": "$(A)$(A)" }); 100];
    env[0]["value"] = "x".into();
    assert!(Case::new(json!({ "env": env }), json!({})).blocked().unwrap().ends_with("more than 8 MiB"));
}

#[test]
fn a_projected_volume_joins_its_sources() {
    let sources = json!([
        { "configMap": { "name": "m" } },
        { "secret": { "name": "s", "optional": true, "items": [{ "key": "k", "path": "./d/k", "mode": 0o400 }, { "key": "no", "path": "no" }] } },
        { "downwardAPI": { "items": [{ "path": "labels", "fieldRef": { "fieldPath": "metadata.labels" } }] } },
        { "serviceAccountToken": { "path": "token", "audience": "vault" } },
    ]);
    let mut case = Case::with_volume(json!({ "projected": { "sources": sources, "defaultMode": 0o444 } }))
        .having(Kind::ConfigMap, "m", &[("a", "1")])
        .having(Kind::Secret, "s", &[("k", "2"), ("other", "3")]);
    case.sources
        .tokens
        .insert(TokenKey { audience: Some("vault".into()), seconds: None }, FetchState::Ready("jwt".into()));
    let labels = "labels 444 app=\"web\"\nb=\"say \\\"hi\\\"\\n\"";
    assert_eq!(case.files(), ["a 444 1", "d/k 400 2", labels, "token 444 jwt"]);
    case.pod["spec"]["securityContext"] = json!({ "runAsUser": 1000 });
    assert_eq!(case.files()[3], "token 600 jwt");
    let owners: Vec<_> = case.resolve().0.volumes["v"].iter().flatten().map(|file| file.owner).collect();
    assert_eq!(owners, [None, None, None, Some(1000)]);
}

#[test]
fn every_kind_of_container_is_resolved_and_only_mounted_volumes_are_fetched() {
    let spec = json!({
        "initContainers": [{ "name": "i", "envFrom": [{ "secretRef": { "name": "init" } }] }, { "name": "s", "restartPolicy": "Always" }],
        "ephemeralContainers": [{ "name": "e", "targetContainerName": "a", "envFrom": [{ "secretRef": { "name": "debug" } }] }],
        "volumes": [{ "name": "idle", "secret": { "secretName": "idle" } }],
    });
    let case = Case::new(json!({}), spec);
    let references = References::of(&serde_json::from_value(case.pod["spec"].clone()).unwrap());
    assert_eq!(references.objects.iter().map(|key| &key.name).collect::<Vec<_>>(), ["debug", "init"]);
    let kinds: Vec<_> = case.resolve().0.containers.into_iter().map(|one| (one.kind, one.blocked.is_some())).collect();
    let ephemeral = ContainerKind::Ephemeral { target: Some("a".into()) };
    assert_eq!(
        kinds,
        [(ContainerKind::Init, true), (ContainerKind::Sidecar, false), (ContainerKind::App, false), (ephemeral, true)]
    );
}

#[test]
fn names_and_aliases_reach_the_hosts_file() {
    let aliases = json!([{ "ip": "192.0.2.7", "hostnames": ["x", "y"] }]);
    let mut case = Case::new(json!({}), json!({ "hostname": "h", "subdomain": "d", "hostAliases": aliases }));
    let tail = "10.0.0.7\th.d.ns.svc.cluster.local\th\n\n# Entries added by HostAliases.\n192.0.2.7\tx\ty\n";
    assert!(case.resolve().0.hosts_file.ends_with(tail));
    assert_eq!(case.resolve().0.hostname, "h");
    case.pod["spec"]["setHostnameAsFQDN"] = true.into();
    assert_eq!(case.resolve().0.hostname, "h.d.ns.svc.cluster.local");
    case.pod["spec"]["hostname"] = "h".repeat(60).into();
    assert!(case.blocked().unwrap().contains("is too long"));

    let inputs =
        Case::new(json!({}), json!({ "hostname": "h", "subdomain": "d", "hostnameOverride": "o.p" })).resolve().0;
    assert_eq!((&*inputs.hostname, inputs.hosts_file.lines().last()), ("o.p", Some("10.0.0.7\to.p")));

    let mut case = Case::new(json!({}), json!({}));
    case.pod["metadata"]["name"] = format!("{}-tail", "n".repeat(62)).into();
    assert_eq!(case.resolve().0.hostname, "n".repeat(62));
}

#[test]
fn each_dns_policy_has_its_resolver() {
    let words = |text: &str| text.split_whitespace().map(String::from).collect::<Vec<_>>();
    let machine = Dns { inherit_servers: true, inherit_searches: true, ..Dns::default() };
    let cluster = Dns {
        inherit_searches: true,
        servers: words("10.96.0.10"),
        searches: words("ns.svc.cluster.local svc.cluster.local cluster.local"),
        options: words("ndots:5"),
        ..Dns::default()
    };
    let config = json!({ "nameservers": ["192.0.2.1"], "searches": ["x"], "options": [{ "name": "ndots", "value": "2" }, { "name": "edns0" }] });
    let own = Dns {
        servers: words("192.0.2.1"),
        extra_searches: words("x"),
        options: words("ndots:2 edns0"),
        ..Dns::default()
    };
    let cases = [
        (json!({}), &cluster),
        (json!({ "hostNetwork": true }), &machine),
        (json!({ "hostNetwork": true, "dnsPolicy": "ClusterFirstWithHostNet" }), &cluster),
        (json!({ "dnsPolicy": "Default" }), &machine),
        (json!({ "dnsPolicy": "None", "dnsConfig": config }), &own),
    ];
    for (spec, expected) in cases {
        assert_eq!(&Case::new(json!({}), spec.clone()).resolve().0.dns, expected, "{spec}");
    }
    let (inputs, warnings) = Case { settings: KubeletSettings::default(), ..Case::new(json!({}), json!({})) }.resolve();
    assert_eq!(inputs.dns, machine);
    assert!(warnings[0].starts_with("MissingClusterDNS"));
}

#[test]
fn a_login_goes_only_to_its_own_registry() {
    let keys = ["https://index.docker.io/v1/", "reg.test", "reg.test/team", "*.test", "http://reg.test:5000/v2/"];
    let auths: serde_json::Map<_, _> = keys.iter().map(|key| (key.to_string(), json!({ "username": key }))).collect();
    let cases: [(&str, &[&str]); 8] = [
        ("Myhost/app", &[]),
        ("busybox:1", &[keys[0]]),
        ("docker.io/me/app", &[keys[0]]),
        ("reg.test/team/app", &[keys[2], keys[1], keys[3]]),
        ("reg.test:5000/app", &[keys[4]]),
        ("old.example/app", &["user"]),
        ("a.reg.test/app", &[]),
        ("reg.test.example/app", &[]),
    ];
    for (image, expected) in cases {
        let secrets = ["new", "old", "junk"].map(|name| json!({ "name": name }));
        let (inputs, warnings) = Case::new(json!({ "image": image }), json!({ "imagePullSecrets": secrets }))
            .having(Kind::Secret, "new", &[(".dockerconfigjson", &json!({ "auths": auths }).to_string())])
            .having(Kind::Secret, "old", &[(".dockercfg", r#"{"old.example":{"auth":"dXNlcjpwOnc="}}"#)])
            .having(Kind::Secret, "junk", &[(".dockerconfigjson", "hunter2")])
            .resolve();
        let logins = &inputs.containers[0].credentials;
        assert_eq!(logins.iter().map(|login| &login.username).collect::<Vec<_>>(), expected, "{image}");
        assert!(logins.iter().all(|login| login.username != "user" || login.password == "p:w"));
        assert!(warnings[0].contains("pull secrets (junk)"));
    }
}

#[test]
fn a_login_says_whether_it_is_for_the_registry_or_its_mirror() {
    let auths = ["mirrored.test", "cache.test:5000", "cache.test"].map(|host| (host, json!({ "username": host })));
    let config = json!({ "auths": BTreeMap::from(auths) }).to_string();
    let case = Case::new(json!({ "image": "mirrored.test/app" }), json!({ "imagePullSecrets": [{ "name": "s" }] }));
    let (inputs, _) = case.having(Kind::Secret, "s", &[(".dockerconfigjson", &config)]).resolve();
    let logins = inputs.containers[0].credentials.iter().map(|login| (&*login.username, login.mirror.as_deref()));
    assert_eq!(logins.collect::<Vec<_>>(), [("mirrored.test", None), ("cache.test:5000", Some("cache.test:5000"))]);
}

#[test]
fn a_login_may_have_broken_lines_or_capitalised_fields() {
    for entry in [json!({ "auth": "dXNlcj\npwOnc=\n" }), json!({ "Username": "user", "Password": "p:w" })] {
        let config = json!({ "auths": { "reg.test": entry } }).to_string();
        let case = Case::new(json!({ "image": "reg.test/app" }), json!({ "imagePullSecrets": [{ "name": "s" }] }));
        let (inputs, _) = case.having(Kind::Secret, "s", &[(".dockerconfigjson", &config)]).resolve();
        let login = &inputs.containers[0].credentials[0];
        assert_eq!((login.username.as_str(), login.password.as_str()), ("user", "p:w"));
    }
}

#[test]
fn a_service_with_an_address_becomes_variables() {
    let link = |ip: &str| {
        let spec = json!({ "clusterIP": ip, "ports": [{ "name": "dns-udp", "port": 53, "protocol": "UDP" }] });
        ServiceLink::of(serde_json::from_value(json!({ "spec": spec })).unwrap())
    };
    let expected = json!({
        "MY_DB_SERVICE_HOST": "10.96.0.9", "MY_DB_SERVICE_PORT": "53", "MY_DB_SERVICE_PORT_DNS_UDP": "53",
        "MY_DB_PORT": "udp://10.96.0.9:53", "MY_DB_PORT_53_UDP": "udp://10.96.0.9:53",
        "MY_DB_PORT_53_UDP_PROTO": "udp", "MY_DB_PORT_53_UDP_PORT": "53", "MY_DB_PORT_53_UDP_ADDR": "10.96.0.9",
    });
    assert_eq!(json!(link("10.96.0.9").unwrap().variables("my-db")), expected);
    assert_eq!(link("fd00::9").unwrap().variables("s")["S_PORT"], "udp://[fd00::9]:53");
    assert!(link("None").is_none());
}

#[test]
fn a_value_from_a_file_is_waited_for_and_then_expands_like_any_other() {
    let from_file = |name: &str, optional| json!({ "name": name, "valueFrom": { "fileKeyRef": { "volumeName": "v", "path": "env", "key": "K", "optional": optional } } });
    let env = [from_file("A", false), from_file("B", true), json!({ "name": "C", "value": "$(A)$(B)" })];
    let mut case = Case::new(json!({ "env": env }), json!({}));
    assert!(case.blocked().unwrap().contains("has not read the files"));
    let mut answer = |file_values| {
        case.sources.env_requests.insert("a".into(), EnvRequest { id: 7, file_values });
        case.blocked().unwrap_or_else(|| case.variables().join(" "))
    };
    assert_eq!(answer(vec![Ok(Some("$(C)".into())), Ok(None)]), "A=$(C) C=$(C)$(B)");
    assert!(answer(vec![Ok(None), Ok(None)]).ends_with(r#"key "K" not found in file "env" of volume "v""#));
    assert!(answer(vec![Ok(Some("1".into())), Err("line 2".into())]).ends_with("line 2"));
    assert_eq!(case.resolve().0.containers[0].env_request, Some(7));
}

#[test]
fn the_probes_of_a_running_container_stay_expanded_when_its_secret_goes() {
    let probe = json!({ "exec": { "command": ["$(A)"] } });
    let container = json!({ "env": [{ "name": "A", "value": "1" }], "envFrom": [{ "secretRef": { "name": "s" } }], "livenessProbe": probe });
    let case = Case::new(container, json!({})).knowing(Kind::Secret, "s", FetchState::Ready(None));
    let container = case.resolve().0.containers.remove(0);
    assert!(container.blocked.is_some() && container.has_mutable_env);
    assert_eq!(container.spec.liveness_probe.unwrap().exec.unwrap().command.unwrap(), ["1"]);
}

#[test]
fn a_login_for_a_cache_may_name_its_project() {
    let config =
        json!({ "auths": { "cache.test/hub": { "username": "robot" }, "cache.test/other": { "username": "other" } } });
    let mut keyring = super::pull_secrets::Keyring::default();
    keyring.add(&ObjectData {
        entries: [(".dockerconfigjson".into(), config.to_string().into())].into(),
        ..ObjectData::default()
    });
    let logins = keyring.matching("busybox", &[("docker.io".into(), "cache.test/hub".into())].into());
    assert_eq!(
        Vec::from_iter(logins.iter().map(|it| (&*it.username, it.mirror.as_deref()))),
        [("robot", Some("cache.test"))]
    );
}
