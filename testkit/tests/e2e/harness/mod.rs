//! What end-to-end tests share.
//!
//! Most tests take a namespace in the one shared sandbox with [`TestNamespace::new`]. A test that would disturb others, or
//! that counts instances or calls, starts a [`Cluster`] of its own and ends with [`Cluster::finish`], which audits.

pub mod debian;
pub mod iam;
mod namespace;
pub mod pods;

use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::time::Duration;

pub use namespace::TestNamespace;
use testkit::ec2::Instance;
use testkit::registry::Registry;
use testkit::sandbox::{Output, OwnedSandbox, Sandbox};
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::task::spawn_blocking;

pub const SANDBOX: &str = env!("CARGO_BIN_EXE_sandbox");
/// How long anything may take on a heavily loaded machine.
pub const TIMEOUT: Duration = Duration::from_secs(180);

/// The shared sandbox, which winds up by itself when the tests end.
async fn shared() -> Sandbox {
    static SHARED: LazyLock<anyhow::Result<OwnedSandbox>> =
        LazyLock::new(|| OwnedSandbox::start(Path::new(SANDBOX), &[]));
    match spawn_blocking(|| &*SHARED).await.unwrap() {
        Ok(sandbox) => Sandbox::clone(sandbox),
        Err(error) => panic!("the shared sandbox did not start: {error:#}"),
    }
}

/// Leave to start a sandbox. Each takes half a gigabyte and several seconds of CPU.
pub async fn turn() -> SemaphorePermit<'static> {
    static TURNS: Semaphore = Semaphore::const_new(3);
    TURNS.acquire().await.unwrap()
}

/// A sandbox of a test's own.
pub struct Cluster {
    sandbox: OwnedSandbox,
    _turn: SemaphorePermit<'static>,
}

impl Cluster {
    /// Takes the flags of `sandbox run`.
    pub async fn start(flags: &[&str]) -> Self {
        Self::start_from(SANDBOX.into(), flags).await
    }

    /// Lays `settings` over the sandbox's own.
    pub async fn with_settings(settings: serde_json::Value, flags: &[&str]) -> Self {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, settings.to_string()).unwrap();
        Self::start(&[flags, &["--config", file.path().to_str().unwrap()]].concat()).await
    }

    /// Its pods pull the images of `host` from `registry`.
    pub async fn with_registry(host: &str, registry: Registry, flags: &[&str]) -> Self {
        const PORT: u16 = 5001;
        let mirrors = serde_json::json!({host: format!("http://{}:{PORT}", testkit::sandbox::EC2.ip())});
        let cluster = Self::with_settings(serde_json::json!({"agent": {"registryMirrors": mirrors}}), flags).await;
        cluster.offer_registry(PORT, registry).await.unwrap();
        cluster
    }

    /// With the `node-agent` and `vm-agent` that lie beside this copy of `sandbox`.
    pub async fn start_from(program: PathBuf, flags: &[&str]) -> Self {
        let _turn = turn().await;
        let flags: Vec<String> = flags.iter().map(ToString::to_string).collect();
        let start = move || OwnedSandbox::start(&program, &flags.iter().map(|f| &**f).collect::<Vec<_>>());
        Self { sandbox: spawn_blocking(start).await.unwrap().unwrap(), _turn }
    }

    pub async fn space(&self) -> TestNamespace {
        TestNamespace::within(Sandbox::clone(self)).await
    }

    /// Every instance that `node-agent` has launched, ended ones too.
    pub async fn launched(&self) -> Vec<Instance> {
        self.snapshot().await.unwrap().instances.into_values().filter(|instance| !instance.seeded).collect()
    }

    /// Deletes all pods, and fails unless the audit is then clean and the IAM policy allows every call so far.
    pub async fn finish(self) {
        iam::assert_allows_all_calls(&self, &["--classes", iam::EVERY_FEATURE]).await;
        self.finish_whatever_iam_says().await;
    }

    pub async fn finish_whatever_iam_says(self) {
        spawn_blocking(move || self.sandbox.finish()).await.unwrap().unwrap();
    }
}

impl Deref for Cluster {
    type Target = Sandbox;

    fn deref(&self) -> &Sandbox {
        &self.sandbox
    }
}

/// Runs `node-agent` on the host, as a person with the sandbox's settings and an administrator's rights would.
pub async fn node_agent(sandbox: &Sandbox, arguments: &[&str]) -> Output {
    let mut command = tokio::process::Command::from(sandbox.command("node-agent"));
    command.args(arguments).stdin(std::process::Stdio::null());
    command.output().await.unwrap().into()
}
