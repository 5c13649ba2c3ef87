//! Holds `node-agent iam-policy` to the calls that the simulator saw, by an evaluator that others wrote.

use std::process::Stdio;

use serde_json::{Value, json};
use testkit::ec2::{Access, account};
use testkit::sandbox::Sandbox;
use testkit::tools;
use tokio::io::AsyncWriteExt;

/// Stands in for the classes that a test has made and deleted again.
pub const EVERY_FEATURE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/e2e/fixtures/every-feature.yaml");

/// The policy is for the cluster's classes, and those that `flags` name.
pub async fn assert_allows_all_calls(sandbox: &Sandbox, flags: &[&str]) {
    let classes = sandbox.command("kubectl").args(["get", "instanceclasses", "--output=json"]).output().unwrap();
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, if classes.status.success() { &classes.stdout[..] } else { b"{}" }).unwrap();
    let arguments = [&["iam-policy", "--classes", file.path().to_str().unwrap()], flags].concat();
    let output = super::node_agent(sandbox, &arguments).await;
    let policy: Value = serde_json::from_str(&output.stdout).unwrap_or_else(|_| panic!("{output:#?}"));
    assert_eq!(denied(&policy, &sandbox.accesses().await.unwrap()).await, "", "{policy}");
}

/// A line for each.
pub async fn denied(policy: &Value, accesses: &[Access]) -> String {
    let mut node = tokio::process::Command::new(tools::find("node").unwrap());
    node.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/e2e/harness/iam.mjs"))
        .arg(tools::cache_dir().join("iam-simulate"));
    let mut node = node.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let input = json!({"policy": policy, "account": account::ID, "accesses": accesses}).to_string();
    node.stdin.take().unwrap().write_all(input.as_bytes()).await.unwrap();
    let output = node.wait_with_output().await.unwrap();
    assert!(output.status.success(), "the evaluator failed; `make setup` installs it");
    String::from_utf8(output.stdout).unwrap()
}
