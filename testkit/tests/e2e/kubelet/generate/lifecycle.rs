//! Plans, restart policies, probes and hooks. No container restarts twice, as that would wait for a back-off.

use serde_json::{Value, json};

use super::dice::Dice;
use crate::harness::pods::with;

pub fn fields(dice: &mut Dice, name: &str, port: u16, pod_policy: &str) -> Value {
    if name.starts_with("sidecar") {
        return with(serving(dice, name, port), json!({"restartPolicy": "Always"}));
    }
    let is_init = name.starts_with("init");
    let own_policy = dice.any(25, ["Never", "OnFailure", if is_init { "Never" } else { "Always" }]);
    let rule = json!({"action": "Restart", "exitCodes": {"operator": dice.pick(["In", "NotIn"]), "values": [3]}});
    let rules = dice.maybe(if own_policy.is_null() { 0 } else { 40 }, [rule]);
    let restarts_after_success = own_policy.as_str().unwrap_or(pod_policy) == "Always" || !rules.is_null();
    let plan = match dice.pick(["0", "0", "3", "4", "serve", "serve", "hang"]) {
        "3" if is_init => json!({"plan": "3 0"}),
        _ if is_init => json!({"plan": "0"}),
        "serve" => serving(dice, name, port),
        "hang" => {
            let is_well = exec(&format!("test ! -e /dev/shm/{name}.hung"));
            let probe = with(is_well, json!({"periodSeconds": 1, "timeoutSeconds": 60, "failureThreshold": 1}));
            json!({"plan": "hang serve", "livenessProbe": probe})
        }
        code => {
            json!({"plan": format!("{code} {}", if restarts_after_success || dice.chance(50) { "serve" } else { "0" })})
        }
    };
    // What a kubelet makes of this depends on whether another container is running just then.
    let rules = if own_policy == "Never" && plan["plan"] == "hang serve" { Value::Null } else { rules };
    with(plan, json!({"restartPolicy": own_policy, "restartPolicyRules": rules}))
}

fn serving(dice: &mut Dice, name: &str, port: u16) -> Value {
    let mut probe = |percent| {
        let actions = [
            json!({"httpGet": {"port": port}}),
            json!({"httpGet": {"port": "web", "path": "index.html?a=b", "httpHeaders": [{"name": "Host", "value": "a.test"}]}}),
            json!({"tcpSocket": {"port": port}}),
            exec(&format!("test -e /dev/shm/{name}.run")),
        ];
        // However slow the machine is, it kills nothing.
        let patient = json!({"periodSeconds": 1, "timeoutSeconds": 60, "failureThreshold": 600});
        dice.any(percent, actions.map(|action| with(action, patient.clone())))
    };
    let probes = json!({"startupProbe": probe(15), "readinessProbe": probe(35), "livenessProbe": probe(15)});
    let report = |file: &str| exec(&format!("echo $(id) $PWD $HOME $MODE >/dev/shm/{name}.{file}"));
    let hooks = json!({
        "postStart": dice.maybe(20, report("hook")),
        "preStop": dice.any(25, [report("pre-stop"), json!({"sleep": {"seconds": 1}}), json!({"httpGet": {"port": port}})]),
    });
    let plan = dice.pick(["serve", "serve", "serve-untidily"]);
    with(probes, json!({"plan": plan, "ports": [{"name": "web", "containerPort": port}], "lifecycle": hooks}))
}

fn exec(script: &str) -> Value {
    json!({"exec": {"command": ["/bin/sh", "-c", script]}})
}
