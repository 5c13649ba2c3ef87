//! The old configuration as a list of values, whose keys are in any letter case.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::str::FromStr;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde_json::Value;

use crate::settings::parse;

/// The values that have not been taken yet: by path in lower case, each with its path as written.
pub struct Source(BTreeMap<String, (String, Value)>);

impl Source {
    pub fn parse(text: &str) -> Result<Self> {
        let documents = parse::documents(text)?;
        let objects =
            documents.iter().flat_map(|it| it["items"].as_array().map_or(std::slice::from_ref(it), Vec::as_slice));
        let maps = objects.filter(|it| it["kind"] == "ConfigMap").filter_map(|it| it["data"].as_object());
        let files: Vec<_> = maps.flatten().filter(|(name, _)| name.ends_with(".json")).collect();
        let root: Value = match files[..] {
            [] => parse::from_text(text)?,
            [(name, file)] => {
                parse::from_text(file.as_str().unwrap_or_default()).with_context(|| format!("in {name}"))?
            }
            _ => bail!("the ConfigMaps hold several JSON files; expected only that of aws-virtual-kubelet"),
        };
        ensure!(root.is_object(), "expected a JSON object with keys such as ClusterName");
        let mut source = Self(BTreeMap::new());
        source.add(String::new(), root)?;
        Ok(source)
    }

    /// An empty value counts as absent, as it does in Go.
    fn add(&mut self, path: String, value: Value) -> Result<()> {
        match value {
            Value::Null => {}
            Value::String(text) if text.trim().is_empty() => {}
            Value::Object(members) => {
                for (key, member) in members {
                    self.add(if path.is_empty() { key } else { format!("{path}.{key}") }, member)?;
                }
            }
            Value::Array(items) => {
                for (index, item) in items.into_iter().enumerate() {
                    self.add(format!("{path}[{index}]"), item)?;
                }
            }
            value => {
                if let Some((other, _)) = self.0.insert(path.to_lowercase(), (path.clone(), value)) {
                    bail!("{other} and {path} are the same key; keep one");
                }
            }
        }
        Ok(())
    }

    pub fn take<T: FromStr<Err: Display>>(&mut self, path: &str) -> Result<Option<T>> {
        let path = path.to_lowercase();
        if let Some(written) = self.beginning(&format!("{path}[")).chain(self.beginning(&format!("{path}."))).next() {
            bail!("{written}: expected a single value, not a list or an object");
        }
        let Some((written, value)) = self.0.remove(&path) else { return Ok(None) };
        let text = value.as_str().map_or_else(|| value.to_string(), |text| text.trim().to_owned());
        text.parse().map(Some).map_err(|error| anyhow!("{written}: cannot use {value}: {error}"))
    }

    /// The paths of a list's members.
    pub fn members(&self, path: &str) -> Result<Vec<String>> {
        let lower = path.to_lowercase();
        let is_no_list = self.0.contains_key(&lower) || self.beginning(&format!("{lower}.")).next().is_some();
        ensure!(!is_no_list, "{path}: expected a list, in square brackets");
        let start = format!("{lower}[");
        let index = |key: &String| key.strip_prefix(&start)?.split_once(']')?.0.parse::<usize>().ok();
        let indexes: std::collections::BTreeSet<_> = self.0.keys().filter_map(index).collect();
        Ok(indexes.into_iter().map(|index| format!("{path}[{index}]")).collect())
    }

    pub fn take_all<T: FromStr<Err: Display>>(&mut self, path: &str) -> Result<Vec<T>> {
        self.members(path)?.iter().filter_map(|member| self.take(member).transpose()).collect()
    }

    /// The paths that remain, as written.
    pub fn rest(&self) -> impl Iterator<Item = &str> {
        self.0.values().map(|(written, _)| written.as_str())
    }

    fn beginning(&self, start: &str) -> impl Iterator<Item = &str> + use<'_> {
        let start = start.to_owned();
        let within = self.0.range(start.clone()..).take_while(move |(key, _)| key.starts_with(&start));
        within.map(|(_, (written, _))| written.as_str())
    }
}
