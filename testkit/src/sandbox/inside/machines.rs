//! Instances as sets of namespaces.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io;
use std::net::Ipv4Addr;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use async_trait::async_trait;
use parking_lot::Mutex;
use rustix::thread::UnshareFlags;
use tokio::task::spawn_blocking;

use super::block_devices::{LoopDevice, backing_file};
use super::disk::{Disk, Programs};
use super::network::{Network, VPC};
use crate::ec2::{Hypervisor, Machine, Volume};
use crate::sandbox::cgroups;
use crate::sandbox::layout::{IMAGE_RELAY, METADATA, SandboxDir};
use crate::tools::{self, Process};

pub const SYSTEM_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// Process 1 of an instance. The user data leaves `/etc/solopod/start` for an init system to run at later boots.
/// `wait` also collects orphans.
const INIT: &str = r#"
if [ "$1" = first ]; then sh /var/lib/cloud/user-data; else sh /etc/solopod/start; fi &
while :; do sleep infinity & wait; done
"#;

pub struct Machines {
    image: Image,
    running: Mutex<BTreeMap<String, (Process, Ipv4Addr)>>,
    /// By instance and volume.
    devices: Mutex<BTreeMap<String, BTreeMap<String, Arc<LoopDevice>>>>,
    shutting_down: Mutex<BTreeSet<String>>,
}

/// What all instances have in common.
#[derive(Clone)]
struct Image {
    dir: SandboxDir,
    network: Network,
    programs: Programs,
    public_images: bool,
}

impl Machines {
    pub fn new(dir: SandboxDir, network: Network, public_images: bool) -> Result<Self> {
        let image = Image { dir, network, programs: Programs::find()?, public_images };
        Ok(Self { image, running: Mutex::default(), devices: Mutex::default(), shutting_down: Mutex::default() })
    }

    /// The id of a running instance's first process.
    pub fn init_of(&self, instance: &str) -> Option<u32> {
        self.running.lock().get(instance).and_then(|(init, _)| init.id())
    }

    fn device(&self, instance: &str, volume: &str) -> Option<Arc<LoopDevice>> {
        self.devices.lock().get(instance)?.get(volume).cloned()
    }
}

#[async_trait]
impl Hypervisor for Machines {
    async fn boot(&self, machine: &Machine) -> Result<()> {
        let (image, booting, id) = (self.image.clone(), machine.clone(), machine.instance_id.clone());
        let booted = spawn_blocking(move || {
            let (network, address) = (image.network.clone(), booting.private_ip);
            let console = image.dir.console(&booting.instance_id);
            let start = move || image.start(&booting).map_err(|error| io::Error::other(format!("{error:#}")));
            Process::keep("init".to_owned(), console, start).inspect_err(|_| network.unplug(address))
        });
        let init = booted.await?.inspect_err(|error| eprintln!("sandbox: {id} could not boot: {error}"))?;
        self.running.lock().insert(id, (init, machine.private_ip));
        Ok(())
    }

    async fn console_output(&self, instance: &str) -> Vec<u8> {
        tokio::fs::read(self.image.dir.console(instance)).await.unwrap_or_default()
    }

    /// Nothing is asked to stop, but what was written is kept, as by a machine that unmounts on its way down.
    async fn shut_down(&self, instance: &str) {
        self.shutting_down.lock().insert(instance.into());
    }

    async fn attach_volume(&self, instance: &str, volume: &Volume) {
        let Some(init) = self.init_of(instance) else { return };
        let (dir, known, own) = (self.image.dir.clone(), self.device(instance, &volume.id), volume.clone());
        let shown = spawn_blocking(move || {
            let file = backing_file(&dir, &own)?;
            let device = known.map_or_else(|| LoopDevice::new(&file).map(Arc::new), Ok)?;
            device.show(init, &own.id).map(|()| device)
        });
        match shown.await.unwrap_or_else(|panic| Err(panic.into())) {
            Ok(device) => {
                drop(self.devices.lock().entry(instance.into()).or_default().insert(volume.id.clone(), device))
            }
            Err(error) => {
                eprintln!("sandbox: {} gets no device, which takes root and loop devices: {error:#}", volume.id)
            }
        }
    }

    async fn detach_volume(&self, instance: &str, volume: &str) -> bool {
        let Some((device, init)) = self.device(instance, volume).zip(self.init_of(instance)) else { return true };
        if device.is_mounted() {
            return false;
        }
        device.hide(init);
        self.devices.lock().entry(instance.into()).or_default().remove(volume);
        true
    }

    async fn power_off(&self, instance: &str) {
        let Some((init, address)) = self.running.lock().remove(instance) else { return };
        let devices = self.devices.lock().remove(instance).unwrap_or_default();
        let (all, is_orderly) = (devices.clone(), self.shutting_down.lock().remove(instance));
        let (network, cgroup) = (self.image.network.clone(), self.image.dir.cgroup().join(instance));
        let cut = move || {
            // First, so that peers see silence, not the resets of closing sockets.
            network.unplug(address);
            for (device, init) in all.values().filter(|_| !is_orderly).filter_map(|it| Some((it, init.id()?))) {
                if let Err(error) = device.lose_power(init) {
                    eprintln!("sandbox: a volume is unmounted cleanly in a power cut: {error}");
                }
            }
            drop(init);
            cgroups::remove(&cgroup);
        };
        let _ = spawn_blocking(cut).await;
        while devices.values().any(|device| device.is_mounted()) {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    }

    async fn terminate(&self, instance: &str) {
        self.power_off(instance).await;
        let disk = self.image.dir.instance_disk(instance);
        if let Ok(Err(error)) = spawn_blocking(move || tools::remove_tree(&disk)).await {
            eprintln!("sandbox: could not remove the disk of {instance}: {error}");
        }
    }
}

impl Image {
    /// Moves the calling thread to new namespaces, and starts the instance's first process in them.
    fn start(&self, machine: &Machine) -> Result<Child> {
        let id = &machine.instance_id;
        let hostname = hostname(machine);
        let disk = Disk { root: self.dir.instance_disk(id), logs: self.dir.instance_logs(id) };
        if machine.first_boot {
            disk.format(&hostname, &machine.user_data).context("could not write the disk")?;
        }
        let console = File::options().create(true).append(true).open(self.dir.console(id))?;
        self.network.join(VPC, machine.private_ip)?;
        super::unshare(UnshareFlags::NEWNS | UnshareFlags::NEWIPC | UnshareFlags::NEWUTS | UnshareFlags::NEWPID)?;
        rustix::system::sethostname(hostname.as_bytes())?;
        disk.mount(&self.programs.of_image(&machine.image_id))?;

        let mut init = Command::new("/bin/sh");
        init.args(["-c", INIT, "init", if machine.first_boot { "first" } else { "again" }]);
        init.stdin(Stdio::null()).stdout(console.try_clone()?).stderr(console);
        init.env_clear().env("PATH", SYSTEM_PATH).env("HOME", "/root");
        init.envs(environment(self.public_images));
        init.env("SOLOPOD_CGROUP_PARENT", Path::new("/").join(self.dir.cgroup()).join(id));
        disk.make_root_of(&mut init);
        init.spawn().context("could not start its first process")
    }
}

pub fn hostname(machine: &Machine) -> String {
    format!("ip-{}", machine.private_ip.to_string().replace('.', "-"))
}

/// Sends an instance's programs to the sandbox's stand-ins.
pub fn environment(public_images: bool) -> Vec<(&'static str, String)> {
    let mut variables = vec![("AWS_EC2_METADATA_SERVICE_ENDPOINT", format!("http://{}", METADATA.ip()))];
    if public_images {
        variables.push(("HTTPS_PROXY", format!("http://{IMAGE_RELAY}")));
        variables.push(("NO_PROXY", "localhost,127.0.0.0/8,10.0.0.0/8".to_owned()));
    }
    variables
}
