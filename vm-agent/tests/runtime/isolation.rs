//! Runs a test again in new namespaces, so that it changes nothing on the host and leaves no process.

use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;
use std::{env, fs};

use crate::fixture::Fixture;

const DIR_VARIABLE: &str = "SOLOPOD_RUNTIME_TEST_DIR";
const DEADLINE: Duration = Duration::from_secs(180);
const NOBODY: u32 = 65534;

#[derive(Clone, Copy, PartialEq)]
pub enum Mode {
    Container,
    /// Containers, as an ordinary user in a user namespace with one id.
    Rootless,
    Process,
}

pub fn isolated(mode: Mode, test: impl AsyncFnOnce(Fixture)) {
    let Some(dir) = env::var_os(DIR_VARIABLE) else { return relaunch(mode) };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let test = async { tokio::time::timeout(DEADLINE, test(Fixture::new(mode, dir.into()))).await };
    runtime.block_on(test).expect("the test timed out");
}

fn relaunch(mode: Mode) {
    let dir = tempfile::Builder::new().prefix("solopod-runtime-").tempdir().unwrap();
    fs::set_permissions(dir.path(), fs::Permissions::from_mode(0o777)).unwrap();
    // An ordinary user may be unable to reach the programs where they are.
    let programs = [
        ("test", env::current_exe().unwrap()),
        ("vm-agent", env!("CARGO_BIN_EXE_vm-agent").into()),
        ("runc", find("runc")),
        ("busybox", find("busybox")),
    ];
    for (name, source) in programs {
        let (source, target) = (source.canonicalize().unwrap(), dir.path().join(name));
        fs::hard_link(&source, &target).or_else(|_| fs::copy(&source, &target).map(drop)).unwrap();
    }

    let mut command = Command::new("unshare");
    if mode == Mode::Rootless {
        command.arg("--map-root-user");
        if rustix::process::geteuid().is_root() {
            command.uid(NOBODY).gid(NOBODY);
        }
    }
    command.args(["--mount", "--net", "--ipc", "--uts", "--pid", "--mount-proc", "--kill-child"]);
    // The shell is process 1, and reaps orphans. It ignores signals as for an agent started in the background.
    command.args([
        "sh",
        "-c",
        r#"trap '' HUP INT QUIT; ./test --exact "$0"; exit $?"#,
        std::thread::current().name().unwrap(),
    ]);
    let output = command.current_dir(dir.path()).env(DIR_VARIABLE, dir.path()).output().unwrap();

    let trees = fs::read_dir("/sys/fs/cgroup").unwrap().map(|tree| tree.unwrap().path());
    for tree in trees.chain(["/sys/fs/cgroup".into()]) {
        remove_cgroup(&tree.join(dir.path().file_name().unwrap()));
    }
    let report = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success() && report.contains("1 passed"), "{report}");
}

/// Looks where `make setup` puts programs, and then on PATH.
fn find(program: &str) -> PathBuf {
    let cache = env::var_os("XDG_CACHE_HOME").map(PathBuf::from).or_else(|| Some(env::home_dir()?.join(".cache")));
    let cached = cache.map(|cache| cache.join("solopod").join(program).join("bin"));
    let path = env::var_os("PATH").unwrap();
    let dirs = cached.into_iter().chain(env::split_paths(&path)).chain(["/usr/sbin".into()]);
    let found = dirs.map(|dir| dir.join(program)).find(|path| path.exists());
    found.unwrap_or_else(|| panic!("{program} is missing; `make setup` gets it"))
}

fn remove_cgroup(dir: &Path) {
    let Ok(entries) = fs::read_dir(dir) else { return };
    entries.flatten().for_each(|entry| remove_cgroup(&entry.path()));
    fs::remove_dir(dir).unwrap();
}
