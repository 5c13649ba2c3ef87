//! An instance's root file system: a directory of its own, with the host's system programs mounted read-only.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use rustix::fs::StatVfsMountFlags;
use rustix::mount::{self, MountFlags, MountPropagationFlags, UnmountFlags};

use crate::sandbox::layout::HUB;
use crate::tools;

/// What the machine image takes from the host, where the host has it.
const FROM_HOST: [&str; 13] = [
    "usr",
    "bin",
    "sbin",
    "lib",
    "lib64",
    "etc/alternatives",
    "etc/ld.so.cache",
    "etc/os-release",
    "etc/pki/ca-trust",
    "etc/pki/tls/certs",
    "etc/protocols",
    "etc/services",
    "etc/ssl/certs",
];
const DEVICES: [&str; 6] = ["null", "zero", "full", "random", "urandom", "tty"];
const DEVICE_LINKS: [(&str, &str); 5] = [
    ("ptmx", "pts/ptmx"),
    ("fd", "/proc/self/fd"),
    ("stdin", "/proc/self/fd/0"),
    ("stdout", "/proc/self/fd/1"),
    ("stderr", "/proc/self/fd/2"),
];
/// Where an instance keeps its `/usr/local`, since the rest of `/usr` is the host's.
const LOCAL: &str = "var/local";

/// The programs that the machine image has in `/usr/local/bin`.
#[derive(Clone)]
pub struct Programs(Vec<(&'static str, PathBuf)>);

impl Programs {
    pub fn find() -> Result<Self> {
        let agent = tools::find_own("vm-agent")?;
        Ok(Self(vec![("vm-agent", agent), ("runc", tools::find("runc")?), ("nft", tools::find("nft")?)]))
    }

    pub fn of_image(&self, image_id: &str) -> Self {
        Self(self.0.iter().filter(|(name, _)| *name != "vm-agent" || has_agent(image_id)).cloned().collect())
    }
}

pub fn has_agent(image_id: &str) -> bool {
    !crate::ec2::account::IMAGES_OF_AMAZON.contains(&image_id)
}

pub struct Disk {
    pub root: PathBuf,
    pub logs: PathBuf,
}

impl Disk {
    /// Writes what a fresh instance has on its disk.
    pub fn format(&self, hostname: &str, user_data: &[u8]) -> io::Result<()> {
        fs::create_dir_all(&self.logs)?;
        for dir in ["etc", "proc", "root", "tmp", "var/lib/cloud", "var/tmp", "var/local/bin"] {
            fs::create_dir_all(self.root.join(dir))?;
        }
        fs::set_permissions(self.root.join("tmp"), Permissions::from_mode(0o1777))?;
        symlink("../run", self.root.join("var/run"))?;
        for (file, text) in [
            ("etc/hostname", format!("{hostname}\n")),
            ("etc/hosts", hosts_file(hostname)),
            ("etc/resolv.conf", format!("nameserver {HUB}\n")),
            ("etc/passwd", "root:x:0:0:root:/root:/bin/sh\nnobody:x:65534:65534::/:/bin/false\n".to_owned()),
            ("etc/group", "root:x:0:\nnogroup:x:65534:\n".to_owned()),
        ] {
            fs::write(self.root.join(file), text)?;
        }
        fs::write(self.root.join("var/lib/cloud/user-data"), user_data)
    }

    /// Mounts everything but `/proc`. The calling thread must have a mount namespace of its own.
    pub fn mount(&self, programs: &Programs) -> Result<()> {
        mount::mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?;
        mount::mount_bind(&self.root, &self.root)?;
        for path in FROM_HOST {
            let source = Path::new("/").join(path);
            match fs::read_link(&source) {
                // Such as /bin, a link to usr/bin.
                Ok(target) if !path.contains('/') => self.link(path, target)?,
                _ if source.exists() => self.bind_read_only(&source, path)?,
                _ => {}
            }
        }
        self.bind(&self.root.join(LOCAL), "usr/local")?;
        for (name, program) in &programs.0 {
            self.bind_read_only(program, &format!("usr/local/bin/{name}"))?;
        }
        self.bind(&self.logs, "var/log")?;
        self.fresh("tmpfs", "run", c"mode=755")?;
        self.mount_devices()?;
        // A user namespace gets no fresh sysfs where the host has covered parts of its own.
        match self.fresh("sysfs", "sys", c"") {
            Ok(()) => self.bind(Path::new("/sys/fs/cgroup"), "sys/fs/cgroup")?,
            Err(_) => self.bind(Path::new("/sys"), "sys")?,
        }
        // It lists the instance's own volumes, in place of the host's disks.
        self.fresh("tmpfs", "sys/block", c"mode=755")
    }

    /// Makes this disk the root of `command`, which must be the first process of a new PID namespace.
    #[allow(unsafe_code)]
    pub fn make_root_of(&self, command: &mut Command) {
        let pivot = || {
            let flags = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
            mount::mount(c"proc", c"proc", c"proc", flags, None)?;
            rustix::process::pivot_root(c".", c".")?;
            mount::unmount(c".", UnmountFlags::DETACH)?;
            // As systemd leaves it.
            mount::mount_change(c"/", MountPropagationFlags::SHARED | MountPropagationFlags::REC)?;
            rustix::process::setsid()?;
            Ok(rustix::process::chdir(c"/")?)
        };
        // SAFETY: the closure only makes system calls on static strings; it neither allocates nor takes a lock.
        unsafe { command.current_dir(&self.root).pre_exec(pivot) };
    }

    fn mount_devices(&self) -> Result<()> {
        self.fresh("tmpfs", "dev", c"mode=755")?;
        self.fresh("tmpfs", "dev/shm", c"mode=1777")?;
        self.fresh("devpts", "dev/pts", c"newinstance,ptmxmode=666")?;
        DEVICES.iter().try_for_each(|name| self.bind(&Path::new("/dev").join(name), &format!("dev/{name}")))?;
        DEVICE_LINKS.iter().try_for_each(|(name, target)| self.link(&format!("dev/{name}"), target))
    }

    fn link(&self, path: &str, target: impl AsRef<Path>) -> Result<()> {
        match symlink(target, self.root.join(path)) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
            outcome => outcome.with_context(|| format!("could not link /{path}")),
        }
    }

    fn fresh(&self, kind: &str, path: &str, options: &std::ffi::CStr) -> Result<()> {
        let target = self.root.join(path);
        fs::create_dir_all(&target)?;
        mount::mount(kind, &target, kind, MountFlags::NOSUID, options)
            .with_context(|| format!("could not mount /{path}"))
    }

    fn bind(&self, source: &Path, path: &str) -> Result<()> {
        let target = self.root.join(path);
        if source.is_dir() {
            fs::create_dir_all(&target)?;
        } else if !target.exists() {
            File::create(&target)?;
        }
        mount::mount_bind_recursive(source, &target).with_context(|| format!("could not mount {}", source.display()))
    }

    fn bind_read_only(&self, source: &Path, path: &str) -> Result<()> {
        self.bind(source, path)?;
        let target = self.root.join(path);
        // A user namespace may not clear these flags, so they are repeated.
        let locked = StatVfsMountFlags::NOSUID | StatVfsMountFlags::NODEV | StatVfsMountFlags::NOEXEC;
        let kept = MountFlags::from_bits_retain((rustix::fs::statvfs(&target)?.f_flag & locked).bits() as u32);
        mount::mount_remount(&target, kept | MountFlags::BIND | MountFlags::RDONLY, "")
            .with_context(|| format!("could not make /{path} read-only"))
    }
}

pub fn hosts_file(hostname: &str) -> String {
    format!("127.0.0.1 localhost {hostname}\n::1 localhost\n{HUB} {}\n", crate::registry::HOST)
}
