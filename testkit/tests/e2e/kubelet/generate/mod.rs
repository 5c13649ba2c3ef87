//! From a seed to a case: a pod's spec in which each container has a `plan` for `observe.sh` in place of a command.

mod dice;
mod env;
mod lifecycle;
mod volumes;

use serde_json::{Value, json};

use self::dice::Dice;
use super::fixtures::HOST;
use crate::harness::pods::with;

pub fn case(seed: u64) -> Value {
    let dice = &mut Dice::new(seed);
    let (volumes, policy) = (volumes::declare(dice), dice.pick(["Never", "OnFailure", "Always"]));
    let (mut inits, mut apps) = (Vec::new(), Vec::new());
    let early = dice.pick([0, 0, 0, 1, 1, 2]);
    for index in 0..early + dice.pick([1, 1, 1, 2, 2, 3]) {
        let kind = if index < early { dice.pick(["init", "sidecar"]) } else { "app" };
        let name = format!("{kind}-{index}");
        let container = json!({
            "name": name,
            "image": format!("{HOST}/{}:1", dice.pick(["plain", "plain", "plain", "app", "app", "forms"])),
            "command": dice.maybe(50, ["/observe"]),
            "args": dice.maybe(30, ["$(MODE)", "$$(MODE)", "$(UNKNOWN) $(password)", "", "$(MY_DB_SERVICE_PORT)$$"]),
            "workingDir": dice.rarely(["/tmp", "/made/here"]),
            "env": env::variables(dice, volumes::env_file(&volumes, &inits)),
            "envFrom": env::sources(dice),
            "volumeMounts": volumes::mounts(dice, &volumes),
            "resources": container_resources(dice),
            "securityContext": container_security(dice),
            "stdin": dice.maybe(10, true),
            "tty": dice.maybe(5, true),
        });
        let container = with(container, lifecycle::fields(dice, &name, 8080 + index, policy));
        if kind == "app" { &mut apps } else { &mut inits }.push(container);
    }
    let dns =
        json!({"nameservers": ["192.0.2.1"], "searches": ["corp.test"], "options": [{"name": "ndots", "value": "2"}]});
    let dns = dice.maybe(20, dns);
    let policies = ["Default", "ClusterFirst", if dns.is_null() { "ClusterFirstWithHostNet" } else { "None" }];
    without_nulls(json!({
        "restartPolicy": policy,
        "initContainers": inits,
        "containers": apps,
        "volumes": volumes,
        "resources": pod_resources(dice),
        "securityContext": pod_security(dice),
        "shareProcessNamespace": dice.maybe(10, true),
        "automountServiceAccountToken": dice.maybe(50, false),
        "enableServiceLinks": dice.maybe(50, false),
        "hostname": dice.maybe(15, "named"),
        "subdomain": dice.maybe(15, "group"),
        "setHostnameAsFQDN": dice.maybe(15, true),
        "hostAliases": dice.maybe(15, json!([{"ip": "192.0.2.7", "hostnames": ["one", "two.test"]}])),
        "dnsPolicy": dice.rarely(policies),
        "dnsConfig": dns,
    }))
}

/// Requests are small, as all pods share the kubelet's machine.
fn container_resources(dice: &mut Dice) -> Value {
    let cpu = dice.maybe(40, "20m");
    let cpu_limit = if cpu.is_null() { Value::Null } else { dice.any(60, ["500m", "1", "1500m"]) };
    json!({
        "requests": {"cpu": cpu, "memory": dice.maybe(25, "32Mi")},
        "limits": {"cpu": cpu_limit, "memory": dice.any(50, ["96Mi", "100M"]), "ephemeral-storage": dice.maybe(10, "1Gi")},
    })
}

fn pod_resources(dice: &mut Dice) -> Value {
    let limits = json!({"cpu": dice.maybe(60, "1750m"), "memory": dice.maybe(70, "600Mi")});
    dice.maybe(20, json!({"requests": {"cpu": "100m"}, "limits": limits}))
}

fn identity(dice: &mut Dice, percent: u8) -> Value {
    json!({
        "runAsUser": dice.any(percent, [0, 1000, 1234]),
        "runAsGroup": dice.any(percent, [0, 2000]),
        "runAsNonRoot": dice.maybe(3, true),
        "seccompProfile": dice.any(percent, ["RuntimeDefault", "Unconfined"].map(|kind| json!({"type": kind}))),
    })
}

fn pod_security(dice: &mut Dice) -> Value {
    let sysctls = json!([{"name": "kernel.shm_rmid_forced", "value": "1"}, {"name": "net.ipv4.ip_unprivileged_port_start", "value": "80"}]);
    let own = json!({"fsGroup": dice.maybe(40, 4000), "supplementalGroups": dice.maybe(20, [5000, 10]), "sysctls": dice.maybe(10, sysctls)});
    let mut all = with(identity(dice, 30), own);
    // containerd 1.6 cannot start a pod that has a group and no user.
    if all["runAsUser"].is_null() {
        all["runAsGroup"].take();
    }
    all
}

fn container_security(dice: &mut Dice) -> Value {
    let mut own = json!({"readOnlyRootFilesystem": dice.maybe(25, true)});
    if dice.chance(5) {
        own["privileged"] = true.into();
    } else {
        own["allowPrivilegeEscalation"] = dice.any(30, [false, true]);
        own["capabilities"] = json!({
            "add": dice.any(20, [["NET_ADMIN", "SYS_TIME"], ["NET_BIND_SERVICE", "chown"]]),
            "drop": dice.any(25, [["ALL"], ["CHOWN"], ["NET_RAW"]]),
        });
    }
    with(identity(dice, 15), own)
}

fn without_nulls(value: Value) -> Value {
    let is_something = |value: &Value| !value.is_null() && *value != json!([]);
    match value {
        Value::Array(items) => items.into_iter().map(without_nulls).filter(is_something).collect(),
        Value::Object(fields) => fields
            .into_iter()
            .map(|(key, value)| (key, without_nulls(value)))
            .filter(|(_, value)| is_something(value))
            .collect(),
        other => other,
    }
}
