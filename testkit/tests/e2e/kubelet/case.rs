//! From a case to a pod, and from the pod's status to whether it has done all that it will.

use serde_json::{Value, json};

pub fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

/// Turns each container's plan into arguments for `observe.sh`.
pub fn pod(case: &Value, name: &str, node: &str) -> Value {
    let mut spec = case.clone();
    let last = items(&case["containers"]).last().map(|container| container["name"].clone());
    let lists = spec.as_object_mut().unwrap().iter_mut().filter(|(key, _)| key.ends_with("ontainers"));
    for container in lists.flat_map(|(_, list)| list.as_array_mut().unwrap()) {
        let plan = container.as_object_mut().unwrap().remove("plan").unwrap();
        let name = text(&container["name"]);
        let port = format!("808{}", &name[name.len() - 1..]);
        // While later containers are being made, what is in the volumes is a matter of timing.
        let (is_init, is_last) = (name.starts_with("init"), Some(&container["name"]) == last.as_ref());
        let mut listed =
            if is_init || is_last { "/v /data /var/run/secrets" } else { "" }.to_owned() + " /state /image /made";
        // A privileged container has its machine's devices.
        listed +=
            if container["securityContext"]["privileged"] == true { "" } else { " /dev/[a-r]* /dev/[t-z]* /dev/std*" };
        let paths = items(&container["volumeMounts"]).iter().map(|mount| text(&mount["mountPath"]));
        let written: Vec<_> = paths.filter(|path| is_init && *path != "/dev/shm").collect();
        let hook = if container["lifecycle"]["postStart"].is_null() { "" } else { "hook" };
        let own = [name, text(&plan), &port, &listed, &written.join(" "), hook].map(Value::from);
        container["args"] = [&own, items(&container["args"])].concat().into();
    }
    spec["nodeName"] = node.into();
    let metadata = json!({"name": name, "labels": {"app": "web", "tier": ""}, "annotations": {"note": "say \"hi\"\n"}});
    json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})
}

pub fn statuses(pod: &Value) -> impl Iterator<Item = &Value> {
    items(&pod["status"]["initContainerStatuses"]).iter().chain(items(&pod["status"]["containerStatuses"]))
}

pub fn has_ended(pod: &Value) -> bool {
    matches!(text(&pod["status"]["phase"]), "Succeeded" | "Failed")
}

/// Whether the status will stay as it is until the pod is deleted.
pub fn is_settled(pod: &Value) -> bool {
    let state = |container: &Value| {
        let status = statuses(pod).find(|status| status["name"] == container["name"]).unwrap_or(&Value::Null);
        State::of(pod, container, status)
    };
    let early = items(&pod["spec"]["initContainers"]).iter().map(state);
    let apps: Vec<_> = items(&pod["spec"]["containers"]).iter().map(state).collect();
    has_ended(pod)
        || match early.into_iter().find(|state| !matches!(state, State::Serving | State::Succeeded)) {
            Some(state) => state == State::Stuck,
            None => !apps.contains(&State::Busy) && (apps.contains(&State::Serving) || apps.contains(&State::Stuck)),
        }
}

#[derive(PartialEq)]
enum State {
    Busy,
    Serving,
    Stuck,
    Succeeded,
    Failed,
}

impl State {
    fn of(pod: &Value, container: &Value, status: &Value) -> Self {
        let plan: Vec<_> = text(&container["args"][1]).split(' ').collect();
        let step = plan[(status["restartCount"].as_u64().unwrap_or(0) as usize).min(plan.len() - 1)];
        let Some(code) = status["state"]["terminated"]["exitCode"].as_i64() else {
            return match text(&status["state"]["waiting"]["reason"]) {
                "CreateContainerConfigError" => Self::Stuck,
                _ if status["ready"] == true && step.starts_with("serve") => Self::Serving,
                _ => Self::Busy,
            };
        };
        let matches = |rule: &Value| {
            items(&rule["exitCodes"]["values"]).contains(&code.into()) == (rule["exitCodes"]["operator"] == "In")
        };
        let restarts = items(&container["restartPolicyRules"]).iter().any(matches)
            || match container["restartPolicy"].as_str().unwrap_or(text(&pod["spec"]["restartPolicy"])) {
                "Never" => false,
                "OnFailure" => code != 0 || step == "hang",
                _ => true,
            };
        match code {
            0 if !restarts || text(&container["name"]).starts_with("init") => Self::Succeeded,
            _ if restarts => Self::Busy,
            _ => Self::Failed,
        }
    }
}
