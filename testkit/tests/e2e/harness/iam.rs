//! Holds `node-agent iam-policy` to the calls that the simulator saw.

use serde_json::Value;
use testkit::sandbox::Sandbox;

/// Stands in for the classes that a test has made and deleted again.
pub const EVERY_FEATURE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/e2e/fixtures/every-feature.yaml");

pub async fn assert_allows_all_calls(sandbox: &Sandbox, flags: &[&str]) {
    let output = super::node_agent(sandbox, &[&["iam-policy"], flags].concat()).await;
    let policy: Value = serde_json::from_str(&output.stdout).unwrap_or_else(|_| panic!("{output:#?}"));
    let statements = policy["Statement"].as_array().unwrap().iter();
    let allowed: Vec<_> =
        statements.flat_map(|it| it["Action"].as_array().unwrap()).filter_map(Value::as_str).collect();
    for action in sandbox.call_counts().await.unwrap().into_keys() {
        let needed = match action.as_str() {
            // Anyone may call it.
            "GetCallerIdentity" => continue,
            "BatchGetImage" | "GetDownloadUrlForLayer" => format!("ecr:{action}"),
            "GetProducts" => format!("pricing:{action}"),
            _ => format!("ec2:{action}"),
        };
        assert!(allowed.contains(&needed.as_str()), "{needed} was called, but iam-policy allows only {allowed:?}");
    }
}
