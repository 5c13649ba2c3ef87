//! Keeps the reference pages current. `SOLOPOD_REWRITE_DOCS=1` rewrites them.

use std::path::Path;
use std::process::Command;

use serde_json::Value;
use testkit::sandbox::Output;

use crate::harness::SANDBOX;

pub const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");
const SWITCH: &str = "SOLOPOD_REWRITE_DOCS";

pub fn read(path: &str) -> String {
    std::fs::read_to_string(Path::new(ROOT).join(path)).unwrap()
}

#[track_caller]
pub fn keep_current(name: &str, page: &str) {
    let path = format!("docs/reference/{name}");
    let page = format!("<!-- Generated from the code. `{SWITCH}=1 make test` rewrites it. -->\n{page}");
    if std::env::var_os(SWITCH).is_some() {
        std::fs::write(Path::new(ROOT).join(&path), &page).unwrap();
    }
    let written = read(&path);
    let only_in =
        |one: &str, other: &str| one.lines().filter(|line| !other.contains(line)).collect::<Vec<_>>().join("\n");
    let (new, old) = (only_in(&page, &written), only_in(&written, &page));
    assert!(written == page, "{path} is out of date; set {SWITCH}=1 to rewrite it.\nNew:\n{new}\nOld:\n{old}");
}

fn node_agent(arguments: &[&str]) -> String {
    let output =
        Command::new(Path::new(SANDBOX).with_file_name("node-agent")).args(arguments).current_dir(ROOT).output();
    let output = Output::from(output.unwrap());
    assert_eq!(output.code, 0, "{output:#?}");
    output.stdout
}

/// One key that a JSON schema describes.
struct Key {
    path: String,
    kind: String,
    default: String,
    meaning: String,
}

/// What a schema may be, without references and without null.
fn forms<'a>(root: &'a Value, schema: &'a Value) -> Vec<&'a Value> {
    if let Some(pointer) = schema["$ref"].as_str() {
        return forms(root, root.pointer(&pointer[1..]).unwrap());
    }
    match schema["anyOf"].as_array().or(schema["oneOf"].as_array()) {
        Some(choices) => choices.iter().flat_map(|choice| forms(root, choice)).collect(),
        None => Vec::from_iter((schema["type"] != "null").then_some(schema)),
    }
}

fn kind(root: &Value, schema: &Value) -> String {
    let of_form = |form: &Value| match form["type"].as_str().or(form["type"][0].as_str()).unwrap_or("string") {
        _ if form["const"].is_string() => format!("`{}`", form["const"].as_str().unwrap()),
        "array" => format!("list of {}", kind(root, &form["items"])),
        "object" if form["additionalProperties"].is_object() => {
            format!("map of {}", kind(root, &form["additionalProperties"]))
        }
        other => other.to_owned(),
    };
    let mut kinds: Vec<_> = forms(root, schema).into_iter().map(of_form).collect();
    kinds.dedup();
    kinds.join(" or ")
}

fn keys(root: &Value, schema: &Value, path: &str, all: &mut Vec<Key>) {
    for form in forms(root, schema) {
        for (inner, step) in [(&form["items"], "[]"), (&form["additionalProperties"], ".NAME")] {
            if inner.is_object() {
                keys(root, inner, &format!("{path}{step}"), all);
            }
        }
        for (name, property) in form["properties"].as_object().into_iter().flatten() {
            let path = format!("{path}.{name}").trim_start_matches('.').to_owned();
            let is_required = form["required"].as_array().is_some_and(|names| names.iter().any(|it| it == name));
            let default = match &property["default"] {
                Value::Null | Value::Object(_) | Value::Array(_) if is_required && property["const"].is_null() => {
                    "required".into()
                }
                Value::String(text) if !text.is_empty() => format!("`{text}`"),
                value @ (Value::Bool(_) | Value::Number(_)) => format!("`{value}`"),
                _ => String::new(),
            };
            // The tag of a variant is described by the variant.
            let meaning = property["description"]
                .as_str()
                .or(form["description"].as_str().filter(|_| !property["const"].is_null()));
            let meaning = meaning.unwrap_or_else(|| panic!("{path} has no doc comment")).replace('\n', " ");
            all.push(Key { path: path.clone(), kind: kind(root, property), default, meaning });
            keys(root, property, &path, all);
        }
    }
}

fn settings_keys() -> Vec<Key> {
    let (schema, mut all): (Value, _) = (serde_json::from_str(&node_agent(&["schema"])).unwrap(), Vec::new());
    keys(&schema, &schema, "", &mut all);
    all
}

#[test]
fn the_settings_page_is_current() {
    let mut page = "# Settings\n\nThe file is YAML or JSON, of at most 1 MiB. Times need their unit: `90s`, `1m30s`, `24h`. \
        An unknown key is refused.\n`node-agent check-config FILE` checks a file offline, and `node-agent schema` prints \
        a JSON schema for editors.\n[examples/config.yaml](../examples/config.yaml) shows every key. \
        `kubectl explain instanceclass.spec` describes classes.\n\n| Key | Type | Default | Meaning |\n|---|---|---|---|\n"
        .to_owned();
    for Key { path, kind, default, meaning } in settings_keys() {
        page += &format!("| `{path}` | {kind} | {default} | {meaning} |\n");
    }
    keep_current("settings.md", &page);
}

#[test]
fn the_example_settings_are_valid_and_show_every_key() {
    let effective = tempfile::NamedTempFile::new().unwrap();
    let printed = node_agent(&["check-config", "docs/examples/config.yaml"]);
    std::fs::write(&effective, &printed).unwrap();
    assert_eq!(node_agent(&["check-config", effective.path().to_str().unwrap()]), printed);
    let example = read("docs/examples/config.yaml");
    for Key { path, .. } in settings_keys() {
        assert!(example.contains(&format!("{}:", path.rsplit('.').next().unwrap())), "the example lacks {path}");
    }
}

#[test]
fn the_annotations_page_is_current() {
    let sections: [(&str, &[&str]); 3] = [
        (
            "On pods of virtual nodes",
            &["compute/src/class/annotations.rs", "compute/src/pods/teardown.rs", "provider-core/src/pod/report.rs"],
        ),
        ("On pods of ordinary nodes", &["eni/src/lib.rs", "eni/src/webhooks/mod.rs"]),
        ("On SecurityGroupPolicy objects", &["provider-core/src/policy/resource.rs"]),
    ];
    let mut page =
        "# Annotations\n\nA pod may choose an image, subnet, groups, profile, key pair or a type outside its \
        class only where the class's `overrides`\nallow that for its namespace.\n"
            .to_owned();
    for (title, files) in sections {
        page += &format!("\n## {title}\n\n| Annotation | Meaning |\n|---|---|\n");
        for file in files {
            let rows = annotations_in(file);
            assert!(!rows.is_empty(), "{file} declares no annotation");
            page += &rows;
        }
    }
    keep_current("annotations.md", &page);
}

/// The documented constants that name an annotation, as rows of a table.
fn annotations_in(file: &str) -> String {
    let (mut rows, mut comment) = (String::new(), String::new());
    for line in read(file).lines() {
        if let Some(text) = line.strip_prefix("///") {
            comment += text;
            continue;
        }
        let comment = std::mem::take(&mut comment);
        if let Some((declared, value)) = line.split_once(": &str = ")
            && !comment.is_empty()
            && (declared.ends_with("_ANNOTATION") || file.ends_with("annotations.rs"))
        {
            rows += &format!("| `{}` |{comment} |\n", value.trim_matches(['"', ';']));
        }
    }
    rows
}
