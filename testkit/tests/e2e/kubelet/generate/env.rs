//! Variables.

use serde_json::{Value, json};

use super::dice::Dice;

/// `file` is a `fileKeyRef` that lacks its key, to a file that an earlier container writes.
pub fn variables(dice: &mut Dice, file: Option<Value>) -> Vec<Value> {
    let literal = [
        ("MODE", "literal"),
        ("MODE", "$(MODE)-again"),
        ("JOINED", "$(MODE):$(password):$(KEY):$(LATER) $$(MODE) $ $("),
        ("LATER", "two\nlines é"),
        ("PORT", "$(MY_DB_SERVICE_PORT_MAIN_PORT)"),
        ("MY_DB_SERVICE_HOST", "replaced"),
        ("HOME", "/elsewhere"),
        ("HOSTNAME", "other"),
        ("PATH", "/nowhere:/bin"),
        ("EMPTY", ""),
        ("odd name.1", "odd"),
    ];
    let from = |name: &str, kind: &str, source: Value| json!({"name": name, "valueFrom": {kind: source}});
    let fields = [
        "metadata.name",
        "metadata.namespace",
        "metadata.uid",
        "metadata.labels['app']",
        "metadata.annotations['note']",
        "metadata.labels['absent']",
        "spec.nodeName",
        "spec.serviceAccountName",
        "status.podIP",
        "status.hostIP",
    ];
    let resource =
        |name, resource, divisor| from(name, "resourceFieldRef", json!({"resource": resource, "divisor": divisor}));
    let mut all = Vec::from(literal.map(|(name, value)| json!({"name": name, "value": value})));
    all.extend([
        from("MODE", "configMapKeyRef", json!({"name": "settings", "key": "MODE"})),
        from("MODE", "configMapKeyRef", json!({"name": "settings", "key": "absent", "optional": true})),
        from("BINARY", "configMapKeyRef", json!({"name": "settings", "key": "binary", "optional": true})),
        from("password", "secretKeyRef", json!({"name": "keys", "key": "password"})),
        from("ABSENT", "secretKeyRef", json!({"name": "absent", "key": "a", "optional": true})),
        from("FIELD", "fieldRef", json!({"fieldPath": dice.pick(fields)})),
        from("OTHER_FIELD", "fieldRef", json!({"fieldPath": dice.pick(fields)})),
        resource("CPU_REQUEST", "requests.cpu", dice.pick(["1", "1m"])),
        resource("MEMORY_REQUEST", "requests.memory", dice.pick(["1", "1M"])),
        resource("CPU_LIMIT", "limits.cpu", "1m"),
        resource("MEMORY_LIMIT", "limits.memory", "1Mi"),
    ]);
    let mut chosen = dice.some(15, all);
    for (key, optional) in [("KEY", false), ("ABSENT_KEY", true)] {
        if let Some(mut file) = file.clone().filter(|_| dice.chance(50)) {
            (file["key"], file["optional"]) = (key.into(), optional.into());
            chosen.insert(0, from(key, "fileKeyRef", file));
        }
    }
    let required = [("secretKeyRef", "absent"), ("secretKeyRef", "keys"), ("configMapKeyRef", "settings")];
    chosen
        .push(dice.any(2, required.map(|(kind, name)| from("REQUIRED", kind, json!({"name": name, "key": "absent"})))));
    chosen
}

pub fn sources(dice: &mut Dice) -> Vec<Value> {
    let all = [
        json!({"configMapRef": {"name": "settings"}}),
        json!({"configMapRef": {"name": "settings"}, "prefix": "APP_"}),
        json!({"secretRef": {"name": "keys"}}),
        json!({"secretRef": {"name": "absent", "optional": true}}),
    ];
    dice.some(12, all)
}
