//! Finding, installing and running the outside programs that the sandbox and the tests need.

mod process;
mod scratch;
#[cfg(test)]
mod setup_tests;

use std::env;
use std::ffi::OsStr;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

pub(crate) use process::die_with_parent;
pub use process::{Process, ProcessError, log_tail};
pub use scratch::Scratch;
pub(crate) use scratch::remove_tree;

/// Where system programs live that an ordinary user's PATH often lacks.
const SYSTEM_DIRS: [&str; 3] = ["/usr/local/sbin", "/usr/sbin", "/sbin"];
const VM_IMAGE_SCRIPT: &str = include_str!("vm-image.sh");

/// A program could not be found.
#[derive(Debug, thiserror::Error)]
#[error("the program `{name}` was not found; {remedy}")]
pub struct MissingTool {
    name: String,
    remedy: &'static str,
}

/// The directory that set-up installs into: `${XDG_CACHE_HOME:-~/.cache}/solopod`.
pub fn cache_dir() -> PathBuf {
    let base = env::var_os("XDG_CACHE_HOME").filter(|dir| !dir.is_empty()).map(PathBuf::from);
    base.unwrap_or_else(|| env::home_dir().unwrap_or_default().join(".cache")).join("solopod")
}

/// Finds an outside program, such as `etcd`: first in the cache directory, whose versions are known to fit, then on PATH.
pub fn find(name: &str) -> Result<PathBuf, MissingTool> {
    let mut cached: Vec<_> =
        cache_dir().read_dir().into_iter().flatten().flatten().map(|entry| entry.path().join("bin")).collect();
    cached.sort();
    let remedy = "`make setup` or `sandbox setup --tests` installs it";
    search(name, cached.into_iter().chain(path_dirs()).chain(SYSTEM_DIRS.map(PathBuf::from)), remedy)
}

/// Finds one of Solopod's own programs, such as `vm-agent`: beside the running executable or, in this
/// crate's integration tests, beside `sandbox`; then on PATH.
pub fn find_own(name: &str) -> Result<PathBuf, MissingTool> {
    // A test's executable is in cargo's build directory, away from the programs.
    let beside = env::var_os("CARGO_BIN_EXE_sandbox").map(PathBuf::from);
    let dirs = env::current_exe().into_iter().chain(beside).filter_map(|program| program.parent().map(Path::to_owned));
    search(name, dirs.chain(path_dirs()), "`cargo build --workspace` builds it")
}

/// What set-up gets, beside the programs of every sandbox.
#[derive(Clone, Copy)]
pub(crate) enum Extra {
    Nothing,
    Tests,
    Vms,
}

/// Installs what is missing.
pub(crate) fn set_up(extra: Extra) -> anyhow::Result<()> {
    let run = |script: &str, argument: &OsStr| {
        let status = std::process::Command::new("sh").args(["-c", script, "setup"]).arg(argument).status()?;
        anyhow::ensure!(status.success(), "set-up did not finish");
        Ok(())
    };
    let programs = |name: &str| run(include_str!("setup.sh"), name.as_ref());
    match extra {
        Extra::Nothing => programs(""),
        Extra::Tests => programs("tests"),
        Extra::Vms => programs("vms").and_then(|()| run(VM_IMAGE_SCRIPT, vm_image_dir().as_ref())),
    }
}

/// The folder of the virtual machines' image. It is named after the script that builds it, so a change builds a new one.
pub(crate) fn vm_image_dir() -> PathBuf {
    let digest = aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, VM_IMAGE_SCRIPT.as_bytes());
    cache_dir().join(format!("vm-image-{}", hex::encode(&digest.as_ref()[..4])))
}

fn path_dirs() -> Vec<PathBuf> {
    env::split_paths(&env::var_os("PATH").unwrap_or_default()).filter(|dir| dir.is_absolute()).collect()
}

fn search(name: &str, dirs: impl Iterator<Item = PathBuf>, remedy: &'static str) -> Result<PathBuf, MissingTool> {
    let mut candidates = dirs.map(|dir| dir.join(name));
    candidates.find(|path| is_program(path)).ok_or_else(|| MissingTool { name: name.to_owned(), remedy })
}

fn is_program(path: &Path) -> bool {
    path.metadata().is_ok_and(|file| file.is_file() && file.permissions().mode() & 0o111 != 0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn takes_the_first_file_that_can_be_run() {
        let dirs = [0o644, 0o755, 0o755].map(|mode| {
            let dir = tempfile::tempdir().unwrap();
            std::fs::write(dir.path().join("tool"), "").unwrap();
            std::fs::set_permissions(dir.path().join("tool"), std::fs::Permissions::from_mode(mode)).unwrap();
            dir
        });
        let found = search("tool", dirs.iter().map(|dir| dir.path().to_owned()), "").unwrap();
        assert_eq!(found, dirs[1].path().join("tool"));
    }

    #[test]
    fn a_missing_program_is_named_with_its_remedy() {
        let message = find("no-such-program").unwrap_err().to_string();
        assert!(message.contains("`no-such-program`") && message.contains("make setup"), "{message}");
    }
}
