//! What `node-agent init` writes, as cfn-lint reads it.

use std::path::Path;
use std::process::Command;

use testkit::sandbox::OwnedSandbox;

#[tokio::test]
#[ignore = "run by make test-interop"]
async fn the_stack_passes_cfn_lint_and_init_only_reads() {
    let start = || OwnedSandbox::start(Path::new(env!("CARGO_BIN_EXE_sandbox")), &["--eks"]);
    let (sandbox, dir) = (tokio::task::spawn_blocking(start).await.unwrap().unwrap(), tempfile::tempdir().unwrap());
    let init = |flags: &[&str]| {
        let output =
            sandbox.command("node-agent").args(["init", "--output"]).arg(dir.path()).args(flags).output().unwrap();
        String::from_utf8(if output.status.success() { output.stdout } else { output.stderr }).unwrap()
    };
    for (flags, expected) in [
        (&["--cluster", "another"][..], "give --cluster"),
        (&["--release", "Not_A_Name"], "release: expected"),
        (&[], "aws cloudformation deploy"),
        (&[], "give --force"),
    ] {
        let said = init(flags);
        assert!(said.contains(expected), "{said}");
    }
    let calls = sandbox.call_counts().await.unwrap();
    assert!(calls.keys().all(|action| action.starts_with("Describe") || action.starts_with("Get")), "{calls:?}");

    let mut lint = Command::new(testkit::tools::find("cfn-lint").unwrap());
    let output = lint.arg(dir.path().join("stack.yaml")).env("AWS_EC2_METADATA_DISABLED", "true").output().unwrap();
    assert!(
        output.status.success(),
        "{}{}",
        String::from_utf8_lossy(&output.stdout),
        String::from_utf8_lossy(&output.stderr)
    );
}
