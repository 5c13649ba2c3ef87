//! Instances with their own kernel, systemd and cgroup v2. `make test-vm` runs these, as each boot is slow.
//!
//! Only here may a test use up memory, a disk or process ids.

mod exhaustion;
mod system;
mod volumes;

use std::path::Path;
use std::sync::LazyLock;

use testkit::sandbox::{OwnedSandbox, Sandbox};

use crate::harness::{SANDBOX, TestNamespace};

async fn space() -> TestNamespace {
    static SHARED: LazyLock<OwnedSandbox> =
        LazyLock::new(|| OwnedSandbox::start(Path::new(SANDBOX), &["--vms"]).unwrap());
    TestNamespace::within(tokio::task::spawn_blocking(|| Sandbox::clone(&SHARED)).await.unwrap()).await
}
