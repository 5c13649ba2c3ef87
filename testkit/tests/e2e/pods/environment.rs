//! A container's variables and arguments.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::support::*;
use crate::harness::TestNamespace;
use crate::harness::pods::pod;

/// Runs `env` in a container with these fields.
async fn variables(space: &TestNamespace, name: &str, fields: Value) -> BTreeMap<String, String> {
    let mut main = shell("main", "", fields);
    main["command"] = json!(["env"]);
    let output = space.output(name, spec_of([main], json!({}))).await;
    output.lines().filter_map(|line| line.split_once('=')).map(|(name, value)| (name.into(), value.into())).collect()
}

fn from(name: &str, source: &str, selector: Value) -> Value {
    json!({"name": name, "valueFrom": {source: selector}})
}

#[tokio::test]
async fn references_are_expanded_in_later_values_the_command_and_its_arguments() {
    let space = TestNamespace::new().await;
    let env = [("A", "one"), ("B", "two"), ("BOTH", "$(A);;$(B) $(LATER)"), ("LATER", "three")];
    let main = json!({
        "env": env.map(|(name, value)| json!({"name": name, "value": value})),
        "command": ["printf", "[%s]", "$(A)"],
        "args": ["$(BOTH)", "$(LATER)", "$$(A)", "$(UNSET)"],
    });
    let output = space.output("expand", spec_of([shell("main", "", main)], json!({}))).await;
    assert_eq!(output, "[one][one;;two $(LATER)][three][$(A)][$(UNSET)]");
}

#[tokio::test]
async fn config_maps_and_secrets_give_single_keys_or_all_with_any_prefix() {
    let space = TestNamespace::new().await;
    space.apply(config_map("plain", json!({"colour": "red", "shape.kind": "round"}))).await;
    space.apply(secret("hidden", json!({"word": "a b=c"}))).await;
    let env = [
        from("COLOUR", "configMapKeyRef", json!({"name": "plain", "key": "colour"})),
        from("WORD", "secretKeyRef", json!({"name": "hidden", "key": "word"})),
        from("OPTIONAL", "secretKeyRef", json!({"name": "absent", "key": "word", "optional": true})),
    ];
    let all = json!([
        {"configMapRef": {"name": "plain"}},
        {"configMapRef": {"name": "plain"}, "prefix": "1-"},
        {"secretRef": {"name": "hidden"}, "prefix": "@!."},
    ]);
    let found = variables(&space, "keys", json!({"env": env, "envFrom": all})).await;
    let names = ["COLOUR", "WORD", "colour", "shape.kind", "1-colour", "@!.word"];
    assert_eq!(names.map(|name| &found[name]), ["red", "a b=c", "red", "round", "red", "a b=c"]);
    assert!(!found.contains_key("OPTIONAL"));
}

#[tokio::test]
async fn a_container_waits_for_a_missing_key_and_starts_when_it_comes() {
    let space = TestNamespace::new().await;
    let env = [from("WORD", "secretKeyRef", json!({"name": "late", "key": "word"}))];
    space.apply(pod("patient", spec_of([shell("main", "echo $WORD", json!({"env": env}))], json!({})))).await;
    assert_eq!(space.held_up("patient", "main", "CreateContainerConfigError").await, r#"secret "late" not found"#);

    space.apply(secret("late", json!({"word": "finally"}))).await;

    space.ended("patient", "Succeeded").await;
    assert_eq!(space.logs("patient").await, "finally\n");
}

#[tokio::test]
async fn field_and_resource_references_have_real_values_at_the_first_start() {
    let space = TestNamespace::new().await;
    let fields = [
        ("metadata.name", "/metadata/name"),
        ("metadata.namespace", "/metadata/namespace"),
        ("metadata.uid", "/metadata/uid"),
        ("spec.nodeName", "/spec/nodeName"),
        ("status.podIP", "/status/podIP"),
        ("status.hostIP", "/status/hostIP"),
        ("status.hostIPs", "/status/hostIPs/0/ip"),
    ];
    let amounts = [("requests.cpu", "1m"), ("requests.memory", "1Mi"), ("limits.memory", "1"), ("limits.cpu", "1")];
    let env: Vec<_> = (fields.map(|(path, _)| from(path, "fieldRef", json!({"fieldPath": path}))).into_iter())
        .chain(amounts.map(|(name, unit)| from(name, "resourceFieldRef", json!({"resource": name, "divisor": unit}))))
        .collect();
    let resources = json!({"requests": {"cpu": "250m", "memory": "32Mi"}, "limits": {"memory": "64Mi"}});

    let found = variables(&space, "mirror", json!({"env": env, "resources": resources})).await;

    let pod = space.pod_now("mirror").await;
    for (path, pointer) in fields {
        assert_eq!(Some(&json!(found[path])), pod.pointer(pointer), "{path}");
    }
    // The CPU limit is not set, and reads as that of a t3.nano.
    assert_eq!(amounts.map(|(name, _)| &found[name]), ["250", "32", "67108864", "2"]);
}

#[tokio::test]
async fn a_service_that_exists_is_named_in_variables() {
    let space = TestNamespace::new().await;
    let service = space.apply(service("my-db", json!({"ports": [{"port": 5432}]}))).await;
    let ip = text(&service["spec"]["clusterIP"]);

    // As on a kubelet, a pod that follows a Service closely may be seen first.
    let mut tries = 0;
    let linked = async || {
        tries += 1;
        Some(variables(&space, &format!("linked-{tries}"), json!({})).await).filter(|it| it.contains_key("MY_DB_PORT"))
    };
    let found = space.eventually("the Service's variables", linked).await;

    let url = format!("tcp://{ip}:5432");
    let names = ["SERVICE_HOST", "SERVICE_PORT", "PORT", "PORT_5432_TCP"];
    assert_eq!(names.map(|name| &found[&format!("MY_DB_{name}")]), [ip, "5432", &url, &url]);
    assert_eq!(
        ["PORT", "PROTO", "ADDR"].map(|name| &found[&format!("MY_DB_PORT_5432_TCP_{name}")]),
        ["5432", "tcp", ip]
    );
    assert_eq!(found["KUBERNETES_SERVICE_PORT"], "443");
}

#[tokio::test]
async fn a_container_sees_what_was_written_to_a_secret_while_its_init_container_ran() {
    let space = TestNamespace::new().await;
    space.apply(secret("login", json!({"token": "old"}))).await;
    let env = json!({"env": [from("TOKEN", "secretKeyRef", json!({"name": "login", "key": "token"}))]});
    let init = shell("init", "until [ -e /tmp/done ]; do sleep 0.01; done", json!({}));
    space.apply(pod("late", spec_of([shell("main", "echo $TOKEN", env)], json!({"initContainers": [init]})))).await;
    space.pod_where("late", "run its init container", |pod| is_running(pod, "init")).await;

    space.apply(secret("login", json!({"token": "new"}))).await;
    // The container may end before the command does.
    space.try_kubectl(&["exec", "late", "-c", "init", "--", "touch", "/tmp/done"], b"").await;

    space.ended("late", "Succeeded").await;
    assert_eq!(space.log_of("late", "main").await, "new\n");
}
