//! An object's name on the command line.

use std::fmt;
use std::str::FromStr;

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::Pod;
use kube::{Api, Client};

#[derive(Clone)]
pub struct NamespacedName {
    pub namespace: String,
    pub name: String,
}

impl FromStr for NamespacedName {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (namespace, name) = text.split_once('/').ok_or("expected NAMESPACE/NAME")?;
        Ok(Self { namespace: parse_name(namespace)?, name: parse_name(name)? })
    }
}

/// It can stand in a URL as it is.
pub fn parse_name(text: &str) -> Result<String, &'static str> {
    let is_name = text.starts_with(|c: char| c.is_ascii_alphanumeric())
        && text.chars().all(|c| c.is_ascii_lowercase() || c.is_ascii_digit() || "-.".contains(c));
    is_name.then(|| text.to_owned()).ok_or("a name has only lower-case letters, digits, - and .")
}

impl fmt::Display for NamespacedName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.namespace, self.name)
    }
}

impl NamespacedName {
    pub async fn pod(&self, client: &Client) -> Result<Pod> {
        let found = Api::namespaced(client.clone(), &self.namespace).get_opt(&self.name).await;
        found.with_context(|| format!("cannot read the pod {self}"))?.with_context(|| format!("there is no pod {self}"))
    }
}
