//! Lets a test mount file systems and change network rules without touching the machine's.

use std::env;
use std::process::Command;

const INSIDE: &str = "SOLOPOD_TEST_ISOLATED";

/// Who the test is inside its namespaces.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Privilege {
    /// The real root if the tests run as root, and otherwise as `OneId`.
    Full,
    /// The root of a user namespace that has no other id.
    OneId,
}

/// Runs the calling test again in mount and network namespaces of its own, where it then runs `body`.
/// It has no CA bundle there, until it writes the file that `SSL_CERT_FILE` names.
pub(crate) fn isolated(privilege: Privilege, body: impl FnOnce()) {
    if env::var_os(INSIDE).is_some() {
        return body();
    }
    let mut command = Command::new("unshare");
    if privilege == Privilege::OneId || !rustix::process::geteuid().is_root() {
        command.args(["--user", "--map-root-user"]);
    }
    // Mounts vanish with the namespace, and only then can the directories under them be removed.
    let scratch = tempfile::tempdir().unwrap();
    // Under qemu-user the kernel cannot start this program by itself.
    let runner =
        env::var("CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER").ok().filter(|_| cfg!(target_arch = "aarch64"));
    command.args(["--mount", "--net"]).args(runner.unwrap_or_default().split_whitespace());
    command.arg(env::current_exe().unwrap());
    command.args(["--exact", std::thread::current().name().unwrap()]).env(INSIDE, "1").env("TMPDIR", scratch.path());
    command.env("SSL_CERT_FILE", scratch.path().join("ca.pem")).env_remove("SSL_CERT_DIR").env("NO_PROXY", "127.0.0.1");
    let output = command.output().expect("these tests need `unshare`");
    let report = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success() && report.contains("1 passed"), "{report}");
}

/// Runs a script that must succeed, and returns its output.
pub(crate) fn shell(script: &str) -> String {
    let output = Command::new("sh").args(["-ec", &format!("PATH=$PATH:/usr/sbin:/sbin; {script}")]).output().unwrap();
    assert!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}
