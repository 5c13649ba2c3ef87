//! Creation, merge patches and graceful deletion.

use std::sync::Arc;
use std::time::Duration;

use serde_json::{Value, json};

use super::{Call, Key, Object, Refusal};
use crate::judge;
use crate::sabotage::Sabotage;
use crate::world::World;

pub fn create(world: &Arc<World>, resource: &str, namespace: &str, mut object: Value) -> Result<Object, Refusal> {
    let key = Key::new(resource, namespace, object["metadata"]["name"].as_str().unwrap());
    if world.api.get(&key).is_ok() {
        return Err(Refusal(409, format!("{} already exists", key.name)));
    }
    let uid = format!("{}-v{}", key.name, world.api.store.lock().log.len() + 1);
    let namespace = (!namespace.is_empty()).then_some(namespace);
    let own = json!({"uid": uid, "namespace": namespace, "generation": 1, "creationTimestamp": time_in(world, 0)});
    json_patch::merge(&mut object["metadata"], &own);
    Ok(commit(world, &key, object, false))
}

/// A user's merge patch, which may change anything.
pub fn edit(world: &Arc<World>, key: &Key, patch: &Value) {
    if let Ok(object) = world.api.get(key) {
        let mut object = Value::clone(&object);
        json_patch::merge(&mut object, patch);
        commit(world, key, object, false);
    }
}

pub(super) fn patch(world: &Arc<World>, call: &Call) -> Result<Object, Refusal> {
    let old = world.api.get(&call.key)?;
    let mut new = Value::clone(&old);
    assert!(call.body.is_object(), "the model of the API server has only merge patches");
    json_patch::merge(&mut new, &call.body);
    if new["metadata"]["resourceVersion"].is_null() || world.suffers(Sabotage::VersionsAreIgnored) {
        new["metadata"]["resourceVersion"] = old["metadata"]["resourceVersion"].clone();
    }
    if new["metadata"]["resourceVersion"] != old["metadata"]["resourceVersion"] {
        return Err(Refusal(409, "the object has been modified".into()));
    }
    if new["metadata"]["uid"] != old["metadata"]["uid"] {
        return Err(Refusal(422, "metadata.uid is immutable".into()));
    }
    let out_of_reach = if call.subresource == "status" { "spec" } else { "status" };
    json_patch::merge(&mut new, &json!({out_of_reach: null}));
    if let Some(kept) = old.get(out_of_reach) {
        new[out_of_reach] = kept.clone();
    }
    if revives_a_container(&old, &new) {
        return Err(Refusal(422, "a container may not be transitioned to a non-terminated state".into()));
    }
    Ok(if new == *old { old } else { commit(world, &call.key, new, false) })
}

/// The real server refuses this. It does let a pod leave a terminal phase.
fn revives_a_container(old: &Value, new: &Value) -> bool {
    let [before, after] = [old, new].map(|pod| &pod["status"]["containerStatuses"][0]["state"]["terminated"]);
    let is_final = match old["spec"]["restartPolicy"].as_str() {
        Some("Never") => !before.is_null(),
        Some("OnFailure") => before["exitCode"] == 0,
        _ => false,
    };
    is_final && after.is_null()
}

/// `options` are `DeleteOptions`.
pub fn delete(world: &Arc<World>, key: &Key, options: &Value) -> Result<Object, Refusal> {
    let old = world.api.get(key)?;
    for field in ["uid", "resourceVersion"] {
        let wanted = &options["preconditions"][field];
        if !wanted.is_null() && *wanted != old["metadata"][field] {
            return Err(Refusal(409, format!("the precondition on {field} failed")));
        }
    }
    let is_finished = matches!(old["status"]["phase"].as_str(), Some("Succeeded" | "Failed"));
    let asked = options["gracePeriodSeconds"].as_u64().or(old["spec"]["terminationGracePeriodSeconds"].as_u64());
    let grace = asked.filter(|_| !is_finished && !old["spec"]["nodeName"].is_null()).unwrap_or(0);
    if old["metadata"]["deletionGracePeriodSeconds"].as_u64().is_some_and(|earlier| earlier <= grace) {
        return Ok(old);
    }
    let mut new = Value::clone(&old);
    new["metadata"]["deletionGracePeriodSeconds"] = grace.into();
    new["metadata"]["deletionTimestamp"] = time_in(world, grace).into();
    Ok(commit(world, key, new, grace == 0))
}

fn time_in(world: &World, seconds: u64) -> String {
    format!("{:.0}", world.clock.now() + Duration::from_secs(seconds))
}

fn commit(world: &Arc<World>, key: &Key, object: Value, is_deletion: bool) -> Object {
    let before = world.api.pod(key);
    let object = world.api.commit(key, object, is_deletion);
    if key.resource == "pods" {
        judge::pod_changed(world, before.as_deref(), world.api.pod(key).as_deref());
    }
    object
}
