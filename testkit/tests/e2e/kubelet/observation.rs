//! What was seen of a pod, as named values from which everything that belongs to one run of it has been taken out.

use std::collections::BTreeMap;

use serde_json::Value;

use super::case::{items, text};

/// More memory than this is not a limit of the pod's, but the size of a machine or no limit at all.
const LARGEST_LIMIT: u64 = 2 << 30;
const PROCESS_FIELDS: [&str; 13] = [
    "Umask",
    "Uid",
    "Gid",
    "Groups",
    "CapInh",
    "CapPrm",
    "CapEff",
    "CapBnd",
    "CapAmb",
    "NoNewPrivs",
    "Seccomp",
    "SigBlk",
    "SigIgn",
];

pub struct Observation {
    pub values: BTreeMap<String, String>,
    /// Text that is this pod's own, and what stands for it.
    replacements: Vec<(String, &'static str)>,
    node: String,
}

impl Observation {
    pub fn of(pod: &Value) -> Self {
        let (metadata, status) = (&pod["metadata"], &pod["status"]);
        let own = [
            (&metadata["uid"], "UID"),
            (&metadata["name"], "POD"),
            (&status["podIP"], "IP"),
            (&status["hostIP"], "IP"),
        ];
        let volumes = items(&pod["spec"]["volumes"]).iter().map(|volume| (&volume["name"], "kube-api-access"));
        let own = own.into_iter().chain(volumes.filter(|(name, prefix)| text(name).starts_with(prefix)));
        let replacements = own.filter_map(|(value, name)| Some((value.as_str()?.to_owned(), name))).collect();
        Self { values: BTreeMap::new(), replacements, node: text(&pod["spec"]["nodeName"]).to_owned() }
    }

    /// Adds each leaf of a status. The items of a list go by their name or type.
    pub fn add_status(&mut self, key: &str, value: &Value) {
        let is_unique = ["Time", "At", "containerID"].iter().any(|end| key.ends_with(end));
        match value {
            Value::Object(fields) => {
                fields.iter().for_each(|(name, value)| self.add_status(&format!("{key}.{name}"), value))
            }
            Value::Array(_) => {
                for item in items(value) {
                    let name = ["mountPath", "name", "type"].into_iter().find_map(|field| item[field].as_str());
                    self.add_status(&format!("{key}[{}]", name.unwrap_or_default()), item);
                }
            }
            Value::Null => {}
            _ if is_unique => self.add(key.into(), "set"),
            other => self.add(key.into(), &other.as_str().map_or_else(|| other.to_string(), str::to_owned)),
        }
    }

    /// Adds what `observe.sh` printed.
    pub fn add_log(&mut self, container: &str, log: &str) {
        let mut section = "start";
        for line in log.lines() {
            if let Some(next) = line.strip_prefix("## ") {
                section = next;
                self.add(format!("{container} reached {section}"), "yes");
                continue;
            }
            let pair = match section {
                "kernel" => kernel_setting(line),
                "mount" => mount(line),
                _ => {
                    let (name, value) =
                        line.split_once(if section == "content" { ':' } else { '=' }).unwrap_or(("other", line));
                    Some((name.to_owned(), value.to_owned()))
                }
            };
            if let Some((name, value)) = pair {
                self.add(format!("{container} {section} {}", without_versions(&name)), &value);
            }
        }
    }

    /// A name that comes up again gathers lines.
    fn add(&mut self, key: String, value: &str) {
        let value = if value == self.node { "NODE" } else { value };
        let value = self.replacements.iter().fold(value.to_owned(), |value, (own, name)| value.replace(own, name));
        self.values.entry(key).and_modify(|earlier| *earlier += &format!("\n{value}")).or_insert(value);
    }
}

/// The directory that holds a volume's present files is named after the time.
fn without_versions(path: &str) -> String {
    Vec::from_iter(path.split('/').map(|part| if part.starts_with("..2") { "..TIME" } else { part })).join("/")
}

fn kernel_setting(line: &str) -> Option<(String, String)> {
    let (file, text) = line.split_once(':')?;
    let (name, value) = match file {
        "status" => text.split_once(':').filter(|(field, _)| PROCESS_FIELDS.contains(field))?,
        "limits" => text.split_once("  ")?,
        "memory/memory.stat" => text.split_once(' ').filter(|(field, _)| *field == "hierarchical_memory_limit")?,
        _ => (file, text),
    };
    let value = Vec::from_iter(value.split_whitespace()).join(" ");
    let is_unlimited = name.contains("memory") && value.parse().is_ok_and(|bytes: u64| bytes > LARGEST_LIMIT);
    Some((name.to_owned(), if is_unlimited { "none".into() } else { value }))
}

/// A line of `mountinfo`: its flags, whether mounts reach it, its file system and that one's size if it is in memory.
fn mount(line: &str) -> Option<(String, String)> {
    let (own, file_system) = line.split_once(" - ")?;
    let (own, file_system): (Vec<_>, Vec<_>) = (own.split(' ').collect(), file_system.split(' ').collect());
    let propagation = Vec::from_iter(own[6..].iter().filter_map(|tag| tag.split(':').next())).join(",");
    let kibibytes =
        file_system.last()?.split(',').find_map(|option| option.strip_prefix("size=")?.strip_suffix('k')?.parse().ok());
    let size =
        kibibytes.filter(|size: &u64| size << 10 <= LARGEST_LIMIT).map(|size| format!("{size}k")).unwrap_or_default();
    Some((own[4].to_owned(), [own[5], &propagation, file_system[0], &size].join(" ")))
}
