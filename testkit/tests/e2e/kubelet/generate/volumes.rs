//! Volumes, and mounts of them that a kubelet can make.

use serde_json::{Value, json};

use super::dice::Dice;
use crate::harness::pods::with;

/// Each comes after those that it lies below.
const PATHS: [&str; 9] =
    ["/v/a", "/v/a/in", "/v/a/in/deep", "/v/a/file", "/v/b/", "/v/b/x/y", "/v/file", "/data", "/dev/shm"];

/// Those whose name begins with `unused` could not be set up.
pub fn declare(dice: &mut Dice) -> Vec<Value> {
    let mut mode = || dice.any(40, [0o400, 0o440, 0o600, 0o755]);
    let items =
        |key: &str, mode: Value| json!([{"key": key, "path": key, "mode": mode}, {"key": key, "path": "dir/copy"}]);
    let about_pod = json!([
        {"path": "labels", "fieldRef": {"fieldPath": "metadata.labels"}, "mode": mode()},
        {"path": "dir/note", "fieldRef": {"fieldPath": "metadata.annotations['note']"}},
    ]);
    let projected = json!([
        {"configMap": {"name": "settings", "items": items("app.conf", mode())}},
        {"secret": {"name": "keys"}},
        {"secret": {"name": "absent", "optional": true}},
        {"serviceAccountToken": {"path": "token", "audience": "someone"}},
    ]);
    let all = [
        json!({"name": "disk", "emptyDir": {}}),
        json!({"name": "limited-disk", "emptyDir": {"sizeLimit": "10Mi"}}),
        json!({"name": "memory", "emptyDir": {"medium": "Memory"}}),
        json!({"name": "limited-memory", "emptyDir": {"medium": "Memory", "sizeLimit": "128Mi"}}),
        json!({"name": "settings", "configMap": {"name": "settings", "defaultMode": mode()}}),
        json!({"name": "some-settings", "configMap": {"name": "settings", "items": items("app.conf", mode())}}),
        json!({"name": "keys", "secret": {"secretName": "keys", "defaultMode": mode()}}),
        json!({"name": "optional", "secret": {"secretName": "absent", "optional": true}}),
        json!({"name": "about", "downwardAPI": {"items": about_pod, "defaultMode": mode()}}),
        json!({"name": "projected", "projected": {"sources": projected, "defaultMode": mode()}}),
    ];
    let unused = [
        json!({"name": "unused-secret", "secret": {"secretName": "absent"}}),
        json!({"name": "unused-path", "hostPath": {"path": "/absent", "type": "Directory"}}),
        json!({"name": "unused-share", "nfs": {"server": "192.0.2.1", "path": "/"}}),
    ];
    [dice.some(30, all), dice.some(8, unused)].concat()
}

pub fn mounts(dice: &mut Dice, volumes: &[Value]) -> Vec<Value> {
    let usable: Vec<_> = volumes.iter().filter(|volume| !name(volume).starts_with("unused")).collect();
    // Each mount, and whether it is of an emptyDir.
    let mut mounts: Vec<(Value, bool)> = Vec::new();
    for path in PATHS {
        if usable.is_empty() || !dice.chance(35) {
            continue;
        }
        let volume = dice.pick(&usable);
        let (is_empty_dir, is_file) = (volume["emptyDir"].is_object(), path.ends_with("file"));
        let parent = mounts.iter().rev().find(|(above, _)| path.starts_with(above["mountPath"].as_str().unwrap()));
        // A kubelet makes only directories to mount on, and only in the volumes that it fills.
        let has_mount_point = parent.is_none_or(|(parent, is_empty_dir)| match is_empty_dir {
            true => parent["readOnly"].is_null(),
            false => parent["subPath"].is_null() && !is_file,
        });
        let fields = match (name(volume), is_file) {
            _ if path == "/dev/shm" => (name(volume) == "limited-memory").then(|| json!({})),
            ("settings" | "some-settings" | "projected", true) => Some(json!({"subPath": "app.conf"})),
            ("keys", true) => Some(json!({"subPath": "tls.key"})),
            (_, true) => None,
            ("some-settings" | "about", false) => Some(json!({"subPath": dice.maybe(20, "dir")})),
            _ if is_empty_dir => Some(with(
                dice.pick([
                    json!({}),
                    json!({}),
                    json!({"subPath": "part/of"}),
                    json!({"subPathExpr": "by-$(KUBERNETES_SERVICE_PORT)"}),
                ]),
                json!({"readOnly": dice.maybe(20, true)}),
            )),
            _ => Some(json!({"readOnly": dice.maybe(30, true)})),
        };
        if let Some(fields) = fields.filter(|_| has_mount_point) {
            mounts.push((with(json!({"name": name(volume), "mountPath": path}), fields), is_empty_dir));
        }
    }
    dice.some(100, mounts.into_iter().map(|(mount, _)| mount))
}

/// A `fileKeyRef`, without its key, to a file that one of the init containers writes.
pub fn env_file(volumes: &[Value], inits: &[Value]) -> Option<Value> {
    let is_empty_dir =
        |mount: &Value| volumes.iter().any(|it| it["name"] == mount["name"] && it["emptyDir"].is_object());
    let is_whole = |mount: &&Value| mount.as_object().unwrap().len() == 2 && mount["mountPath"] != "/dev/shm";
    inits.iter().filter(|init| name(init).starts_with("init")).find_map(|init| {
        let mount = init["volumeMounts"].as_array()?.iter().filter(is_whole).find(|mount| is_empty_dir(mount))?;
        Some(json!({"volumeName": mount["name"], "path": format!("{}.env", name(init))}))
    })
}

fn name(object: &Value) -> &str {
    object["name"].as_str().unwrap()
}
