//! A crate outside the checkout that depends on `provider-core` by a git URL, and so gets the last commit.
//!
//! It is made in `TMPDIR`, and compiles its dependencies afresh. To spare that, give that directory this workspace's
//! build directory and set `SOLOPOD_REUSE_BUILD`, which makes the dependencies' features those of the workspace.

use std::fs;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use k8s_openapi::api::core::v1::Pod;
use kube::Api;
use kube::runtime::wait::{await_condition, conditions};
use serde_json::json;
use testkit::control_plane::ControlPlane;
use testkit::tools::Process;

const MANIFEST: &str = r#"
[package]
name = "outsider"
edition = "2024"

[dependencies]
async-trait = "0.1"
futures = "0.3"
k8s-openapi = { version = "0.29", features = ["v1_34"] }
kube = { version = "5.3", default-features = false, features = ["client"] }
parking_lot = "0.12"
rustls = { version = "0.23", default-features = false, features = ["aws_lc_rs"] }
tokio = { version = "1", features = ["macros", "rt-multi-thread"] }
"#;

fn build(checkout: &Path, dir: &Path) -> Result<()> {
    let mut manifest = format!("{MANIFEST}provider-core.git = \"file://{}\"\n", checkout.display());
    if std::env::var_os("SOLOPOD_REUSE_BUILD").is_some() {
        let workspace = fs::read_to_string(checkout.join("Cargo.toml"))?;
        let profiles = &workspace[workspace.find("[profile.dev]").context("the workspace has no profile")?..];
        manifest += &format!("features.path = {:?}\n{profiles}", checkout.join("testkit/features"));
    }
    fs::create_dir(dir.join("src"))?;
    fs::write(dir.join("Cargo.toml"), manifest)?;
    fs::copy(checkout.join("Cargo.lock"), dir.join("Cargo.lock"))?;
    fs::copy(checkout.join("provider-core/examples/own_lifecycle.rs"), dir.join("src/main.rs"))?;
    let built = Command::new(env!("CARGO")).args(["build", "--target-dir", "target"]).current_dir(dir).status()?;
    ensure!(built.success(), "the crate does not build");
    Ok(())
}

#[tokio::test]
#[ignore = "compiles a crate of its own; run by `make test-install`"]
async fn a_crate_outside_the_checkout_runs_the_first_example() -> Result<()> {
    let (checkout, dir) = (Path::new(env!("CARGO_MANIFEST_DIR")).join("..").canonicalize()?, tempfile::tempdir()?);
    build(&checkout, dir.path())?;

    let plane = ControlPlane::builder().start().await?;
    let mut command = Command::new(dir.path().join("target/debug/outsider"));
    command.env_clear().env("KUBECONFIG", plane.kubeconfig());
    let outsider = Process::spawn(command, dir.path().join("log"))?;

    let pods = Api::<Pod>::namespaced(plane.client().await?, &plane.create_namespace().await?);
    let spec = json!({"nodeName": "pretend", "containers": [{"name": "main", "image": "none"}]});
    let pod = serde_json::from_value(json!({"metadata": {"name": "hello"}, "spec": spec}))?;
    pods.create(&Default::default(), &pod).await?;
    let running = await_condition(pods, "hello", conditions::is_pod_running());
    tokio::select! {
        running = tokio::time::timeout(Duration::from_secs(120), running) => running.context("the pod does not run")??,
        ended = outsider.ended() => bail!(ended),
    };
    Ok(())
}
