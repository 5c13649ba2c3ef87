//! What a pod's containers share: namespaces, `/dev/shm` and sysctls.
//!
//! Each namespace is kept alive by a mount on a file, so it outlives the agent.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use rustix::mount::MountFlags;
use rustix::thread::UnshareFlags;
use vm_agent_proto::v1::PodSpec;

use super::pause;
use crate::files::{create_private_dir, ignore_missing};
use crate::namespaces::{enter_network, is_pinned, pin, set_sysctl, unshare};
use crate::runtime::api::Error;
use crate::runtime::os::unmount;

/// As under containerd, any user may bind a low port and ping.
const DEFAULT_SYSCTLS: [(&str, &str); 2] =
    [("net/ipv4/ip_unprivileged_port_start", "0"), ("net/ipv4/ping_group_range", "0 2147483647")];

pub(super) struct PodNamespaces {
    dir: PathBuf,
    network: Option<PathBuf>,
    pub ipc: PathBuf,
    pub uts: PathBuf,
    pub pid: PathBuf,
    pub shm: PathBuf,
    pub hostname_file: PathBuf,
    pause_record: PathBuf,
}

impl PodNamespaces {
    pub fn new(dir: PathBuf, network: Option<PathBuf>) -> Self {
        let [ipc, uts, pid, shm] = ["ipc", "uts", "pid", "shm"].map(|name| dir.join(name));
        Self {
            network,
            ipc,
            uts,
            pid,
            shm,
            hostname_file: dir.join("hostname"),
            pause_record: dir.join("pause.json"),
            dir,
        }
    }

    /// `None` if the pod is in the instance's.
    pub fn network(&self, pod: &PodSpec) -> Option<&Path> {
        self.network.as_deref().filter(|_| !pod.host_network)
    }

    pub fn prepare(&self, pod: &PodSpec, helper: &Path, monitor_cgroups: &[PathBuf]) -> Result<(), Error> {
        // The UTS namespace is pinned last, so it shows that all before it was done.
        if !is_pinned(&self.uts) {
            self.release().and_then(|()| self.create_files(pod)).map_err(Error::io("create the pod's /dev/shm"))?;
            on_own_thread(|| self.create_namespaces(pod))?;
        }
        if pod.share_process_namespace && !pod.host_pid && pause::find(&self.pause_record, &self.pid).is_none() {
            let start = || {
                unmount(&self.pid)?;
                unshare(UnshareFlags::NEWPID)?;
                let mut pause = pause::start(helper, &self.dir, &self.pause_record, monitor_cgroups)?;
                pin("pid_for_children", &self.pid).inspect_err(|_| drop(pause.kill())).map(|()| pause)
            };
            let mut pause = on_own_thread(|| start().map_err(Error::io("create the pod's process namespace")))?;
            std::thread::Builder::new().spawn(move || pause.wait()).map_err(Error::io("start a thread"))?;
        }
        Ok(())
    }

    fn create_files(&self, pod: &PodSpec) -> io::Result<()> {
        create_private_dir(&self.dir)?;
        let mut hostname = File::create(&self.hostname_file)?;
        hostname.set_permissions(std::os::unix::fs::PermissionsExt::from_mode(0o644))?;
        writeln!(hostname, "{}", pod.hostname)?;
        fs::create_dir(&self.shm)?;
        let flags = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
        Ok(rustix::mount::mount("shm", &self.shm, "tmpfs", flags, c"mode=1777,size=65536k")?)
    }

    fn create_namespaces(&self, pod: &PodSpec) -> Result<(), Error> {
        unshare(UnshareFlags::NEWIPC | UnshareFlags::NEWUTS).map_err(Error::io("create the pod's namespaces"))?;
        if !pod.hostname.is_empty() {
            rustix::system::sethostname(pod.hostname.as_bytes())
                .map_err(|error| Error::Config(format!("cannot set the hostname {:?}: {error}", pod.hostname)))?;
        }
        self.network(pod).map(enter_network).transpose().map_err(Error::io("enter the pod's network namespace"))?;
        for (path, value) in DEFAULT_SYSCTLS.into_iter().filter(|_| !pod.host_network) {
            // In a user namespace the group range is refused.
            let _ = set_sysctl(path, value);
        }
        for sysctl in &pod.sysctls {
            set_sysctl(&sysctl_path(&sysctl.name, pod.host_ipc)?, &sysctl.value).map_err(|error| {
                Error::Config(format!("cannot set the sysctl {} to {:?}: {error}", sysctl.name, sysctl.value))
            })?;
        }
        pin("ipc", &self.ipc).and_then(|()| pin("uts", &self.uts)).map_err(Error::io("keep the pod's namespaces"))
    }

    pub fn release(&self) -> io::Result<()> {
        if let Some(pause) = pause::find(&self.pause_record, &self.pid) {
            let _ = rustix::process::kill_process(pause, rustix::process::Signal::KILL);
        }
        [&self.uts, &self.ipc, &self.pid, &self.shm].iter().try_for_each(|path| unmount(path))?;
        ignore_missing(fs::remove_dir_all(&self.dir))
    }
}

fn on_own_thread<T: Send>(work: impl FnOnce() -> Result<T, Error> + Send) -> Result<T, Error> {
    crate::namespaces::on_own_thread(work).map_err(Error::io("start a thread"))?
}

/// The file below `/proc/sys`. Only settings of a namespace are allowed, as on a kubelet.
fn sysctl_path(name: &str, host_ipc: bool) -> Result<String, Error> {
    // The first separator says which of the two it is; the other is then part of a name, as in `eth0.100`.
    let path: String = if name.chars().find(|c| matches!(c, '.' | '/')) == Some('/') {
        name.into()
    } else {
        name.split('.').map(|part| part.replace('/', ".")).collect::<Vec<_>>().join("/")
    };
    let of_ipc = ["kernel/shm", "kernel/msg", "kernel/sem", "fs/mqueue/"].iter().any(|start| path.starts_with(start));
    let problem = if path.split('/').any(|part| matches!(part, "" | "." | "..")) {
        "it is not a valid name"
    } else if of_ipc && host_ipc {
        "the pod uses the instance's IPC namespace"
    } else if of_ipc || path.starts_with("net/") || path == "kernel/domainname" {
        return Ok(path);
    } else {
        "it does not belong to a namespace"
    };
    Err(Error::Config(format!("cannot set the sysctl {name}: {problem}")))
}

#[cfg(test)]
mod tests {
    use super::sysctl_path;

    #[test]
    fn only_namespaced_sysctls_have_a_path() {
        for (name, path) in [
            ("kernel.shm_rmid_forced", Some("kernel/shm_rmid_forced")),
            ("net.ipv4.conf.eth0/100.rp_filter", Some("net/ipv4/conf/eth0.100/rp_filter")),
            ("net/ipv4/conf/eth0.100/rp_filter", Some("net/ipv4/conf/eth0.100/rp_filter")),
            ("vm.swappiness", None),
            ("net/../vm/swappiness", None),
            ("net.//.vm.swappiness", None),
        ] {
            assert_eq!(sysctl_path(name, false).ok().as_deref(), path, "{name}");
        }
        assert!(sysctl_path("kernel.sem", true).is_err());
    }
}
