//! Running Helm and kubectl.

use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::{Value, json};
use testkit::ec2::account;
use testkit::tools::{self, Scratch};

pub const CHART: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../node-agent/chart");
pub const NAMESPACE: &str = "platform";
pub const NAME: &str = "pods";
pub const NODE: &str = "from-chart";
pub const TIMEOUT: &str = "--timeout=180s";

/// The release [`NAME`] in [`NAMESPACE`].
pub struct Release {
    kubeconfig: PathBuf,
    scratch: Scratch,
}

/// The least values that give a node, with `more` as a merge patch.
pub fn values(more: Value) -> Value {
    let mut values = json!({
        "image": {"repository": "registry.test/node-agent"},
        "logArchive": {"existingClaim": "logs"},
        "config": {"cluster": "sandbox", "nodes": [{"name": NODE, "subnets": account::SUBNETS}]},
    });
    json_patch::merge(&mut values, &more);
    values
}

impl Release {
    pub fn offline() -> Self {
        Self::in_cluster("/dev/null".into())
    }

    pub fn in_cluster(kubeconfig: PathBuf) -> Self {
        Self { kubeconfig, scratch: Scratch::new("chart").unwrap() }
    }

    pub fn dir(&self) -> &Path {
        self.scratch.path()
    }

    pub fn write(&self, name: &str, text: &str) -> String {
        let path = self.dir().join(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(&path, text).unwrap();
        path.display().to_string()
    }

    pub async fn run(&self, program: &str, arguments: &[&str]) -> Result<String, String> {
        let mut command = Command::new(tools::find(program).unwrap());
        command.env_clear().env("HOME", self.dir()).env("KUBECONFIG", &self.kubeconfig);
        command.args(["--namespace", NAMESPACE]).args(arguments);
        output(command).await
    }

    pub async fn kubectl(&self, arguments: &[&str]) -> String {
        self.run("kubectl", arguments).await.unwrap()
    }

    pub async fn get(&self, object: &str) -> Value {
        serde_json::from_str(&self.kubectl(&["get", object, "--output=json"]).await).unwrap()
    }

    pub async fn apply(&self, object: &Value) {
        self.kubectl(&["apply", "--validate=false", "--filename", &self.write("object.json", &object.to_string())])
            .await;
    }

    /// `helm VERB` with these values.
    pub async fn helm(&self, verb: &str, values: &Value, flags: &[&str]) -> Result<String, String> {
        let file = self.write("values.json", &values.to_string());
        self.run("helm", &[&[verb, NAME, CHART, "--values", &file], flags].concat()).await
    }

    /// Returns what Helm printed, which ends with the notes.
    pub async fn install(&self, values: &Value) -> String {
        self.helm("install", values, &["--create-namespace"]).await.unwrap()
    }

    pub async fn upgrade(&self, values: &Value) -> String {
        self.helm("upgrade", values, &[]).await.unwrap()
    }

    pub async fn render(&self, values: &Value, flags: &[&str]) -> Objects {
        Objects::parse(&self.helm("template", values, flags).await.unwrap())
    }
}

/// The standard output, or the standard error after a failure.
pub async fn output(command: Command) -> Result<String, String> {
    let output = tokio::process::Command::from(command).kill_on_drop(true).output().await.unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    if output.status.success() { Ok(text(output.stdout)) } else { Err(text(output.stderr)) }
}

pub struct Objects(pub Vec<Value>);

impl Objects {
    pub fn parse(yaml: &str) -> Self {
        Self(serde_saphyr::from_multiple(yaml).unwrap())
    }

    pub fn find(&self, kind: &str) -> Option<&Value> {
        self.0.iter().find(|object| object["kind"] == kind)
    }

    pub fn pod(&self) -> &Value {
        &self.find("Deployment").unwrap()["spec"]["template"]
    }

    pub fn settings_text(&self) -> &str {
        self.0.iter().find_map(|object| object["data"]["config.yaml"].as_str()).unwrap()
    }

    pub fn settings(&self) -> Value {
        serde_saphyr::from_str(self.settings_text()).unwrap()
    }
}

pub fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

pub fn text(value: &Value) -> &str {
    value.as_str().unwrap()
}
