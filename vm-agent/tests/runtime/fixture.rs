//! A runtime, a pod and a busybox image to test with.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use futures::{StreamExt, TryStreamExt};
use serde_json::json;
use vm_agent::logs;
use vm_agent::runtime::{self, Error, Exit, HostMount, Run, RunId, Runtime, Session, Settings, StartRequest};
use vm_agent_proto::v1::session_output::Output;
use vm_agent_proto::v1::{Container, LogRequest, Mount, PodSpec, SessionStart};

use crate::isolation::Mode;

pub const IDLE: &str = "trap 'exit 0' TERM; echo ready; sleep 1000 & wait";

pub struct Fixture {
    pub dir: PathBuf,
    pub mode: Mode,
    pub settings: Settings,
    pub pod: PodSpec,
}

impl Fixture {
    pub fn new(mode: Mode, dir: PathBuf) -> Self {
        let bin = dir.join("base/bin");
        fs::create_dir_all(&bin).unwrap();
        fs::copy(dir.join("busybox"), bin.join("busybox")).unwrap();
        let applets = Command::new(dir.join("busybox")).arg("--list").output().unwrap().stdout;
        for applet in String::from_utf8(applets).unwrap().lines().filter(|applet| *applet != "busybox") {
            symlink("busybox", bin.join(applet)).unwrap();
        }
        fs::create_dir_all(dir.join("top/etc")).unwrap();
        fs::write(dir.join("top/etc/passwd"), "root:x:0:0::/root:/bin/sh\napp:x:100:101::/home/app:/bin/sh\n").unwrap();
        fs::write(dir.join("top/etc/group"), "video:x:44:app\n").unwrap();

        let mut settings = Settings::new(dir.join("state"), dir.join("run")).unwrap();
        settings.helper = dir.join("vm-agent");
        settings.runc = dir.join("runc");
        settings.cgroup_parent = Path::new("/").join(dir.file_name().unwrap());
        settings.seccomp_dir = dir.clone();
        settings.cdi_dirs = vec![dir.clone()];
        let pod = PodSpec { uid: "uid".into(), hostname: "web-0".into(), ..PodSpec::default() };
        Self { dir, mode, settings, pod }
    }

    /// A new one each time, as after a restart of the agent.
    pub fn runtime(&self) -> Arc<dyn Runtime> {
        let create = if self.mode == Mode::Process { runtime::process } else { runtime::container };
        create(self.settings.clone()).unwrap()
    }

    pub fn request(&self, name: &str, script: &str) -> StartRequest {
        let container = Container { name: name.into(), command: shell(script), ..Container::default() };
        let mut request = StartRequest::new(id(name), Arc::new(self.pod.clone()), container);
        request.image.layers = vec![self.dir.join("base"), self.dir.join("top")];
        request.image.config = serde_json::from_value(json!({"Env": ["PATH=/bin"]})).unwrap();
        request
    }

    /// A directory that anyone may write to, mounted at `path`.
    pub fn volume(&self, name: &str, path: &str) -> HostMount {
        let source = self.dir.join(name);
        fs::create_dir_all(&source).unwrap();
        fs::set_permissions(&source, fs::Permissions::from_mode(0o777)).unwrap();
        HostMount { source, mount: Mount { path: path.into(), ..Mount::default() } }
    }

    pub async fn try_start(&self, request: StartRequest) -> Result<Arc<dyn Run>, Error> {
        let runtime = self.runtime();
        runtime.prepare_pod(&self.pod).await?;
        runtime.start(request).await
    }

    pub async fn start(&self, request: StartRequest) -> Arc<dyn Run> {
        self.try_start(request).await.unwrap()
    }

    /// Starts a run and waits for its first line.
    pub async fn start_ready(&self, request: StartRequest) -> Arc<dyn Run> {
        let dir = self.runtime().log_dir(&request.id);
        let run = self.start(request).await;
        let follow = LogRequest { follow: true, ..LogRequest::default() };
        logs::read(dir, &follow, std::future::pending()).next().await.unwrap().unwrap();
        run
    }

    pub async fn finish(&self, request: StartRequest) -> (Exit, String) {
        let name = request.id.container.clone();
        let exit = self.start(request).await.wait().await;
        (exit, self.log(&name).await)
    }

    /// The log of a run that must succeed.
    pub async fn output(&self, request: StartRequest) -> String {
        let (exit, log) = self.finish(request).await;
        assert_eq!(exit.code, 0, "{log}");
        log
    }

    pub async fn log(&self, name: &str) -> String {
        let batches = logs::read(self.runtime().log_dir(&id(name)), &LogRequest::default(), async {});
        let batches: Vec<_> = batches.try_collect().await.unwrap();
        let bytes: Vec<_> =
            batches.into_iter().flat_map(|batch| batch.records).flat_map(|record| record.data).collect();
        String::from_utf8_lossy(&bytes).into_owned()
    }

    /// Releases the pod, and checks that no mount or process of its is left.
    pub async fn release(&self) {
        self.runtime().release_pod().await.unwrap();
        let mounts = fs::read_to_string("/proc/self/mounts").unwrap();
        assert!(!mounts.contains(self.dir.to_str().unwrap()), "{mounts}");
        eventually(|| processes("").len() == 2).await;
    }
}

pub fn id(name: &str) -> RunId {
    RunId { container: name.into(), attempt: 0 }
}

pub fn shell(script: &str) -> Vec<String> {
    ["sh", "-c", script].map(String::from).into()
}

pub fn exec_of(script: &str) -> SessionStart {
    SessionStart { command: shell(script), stdout: true, stderr: true, ..SessionStart::default() }
}

/// Stdout, stderr and the exit code.
pub async fn collect(session: &mut Session) -> Result<(String, String, i32), Error> {
    let (mut stdout, mut stderr) = (String::new(), String::new());
    loop {
        match session.output.recv().await.unwrap()? {
            Output::Stdout(data) => stdout += &String::from_utf8_lossy(&data),
            Output::Stderr(data) => stderr += &String::from_utf8_lossy(&data),
            Output::ExitCode(code) => return Ok((stdout, stderr, code)),
        }
    }
}

/// The live processes in the test's own PID namespace whose command line contains `text`.
pub fn processes(text: &str) -> Vec<i32> {
    let matching = |entry: fs::DirEntry| {
        let line = fs::read_to_string(entry.path().join("cmdline")).ok()?.replace('\0', " ");
        entry.file_name().to_str()?.parse().ok().filter(|_| !line.is_empty() && line.contains(text))
    };
    fs::read_dir("/proc").unwrap().flatten().filter_map(matching).collect()
}

pub async fn eventually(condition: impl Fn() -> bool) {
    while !condition() {
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
}
