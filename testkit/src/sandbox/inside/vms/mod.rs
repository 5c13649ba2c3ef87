//! Instances as QEMU machines, each with its own kernel, systemd and cloud-init.

mod dhcp;
mod disks;
mod qmp;

use std::collections::BTreeMap;
use std::fs;
use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::Result;
use async_trait::async_trait;
use parking_lot::Mutex;
use tokio::task::spawn_blocking;
use tokio::time::{sleep, timeout};

pub use self::dhcp::serve as serve_dhcp;
use self::qmp::GuestAgent;
use super::block_devices::backing_file;
use super::network::{self, Network};
use crate::ec2::{Hypervisor, Machine, Volume};
use crate::sandbox::layout::SandboxDir;
use crate::tools::{self, Process};

/// After this long EC2 cuts the power of an instance that is to reboot.
const SHUTDOWN_LIMIT: Duration = Duration::from_mins(4);
/// A machine that is still booting does not hear its power button.
const BUTTON_PERIOD: Duration = Duration::from_secs(5);
const KERNEL_ARGUMENTS: &str = "console=ttyS0 quiet net.ifnames=0 mitigations=off no_timer_check tsc=reliable rw";

pub struct VirtualMachines {
    image: Image,
    running: Mutex<BTreeMap<String, Running>>,
}

struct Running {
    qemu: Process,
    address: Ipv4Addr,
    guest_agent: GuestAgent,
}

/// What all instances have in common.
#[derive(Clone)]
struct Image {
    dir: SandboxDir,
    network: Network,
    agent_disk: PathBuf,
    public_images: bool,
}

impl VirtualMachines {
    pub fn new(dir: SandboxDir, network: Network, public_images: bool) -> Result<Self> {
        let agent_disk = disks::make_agent_disk(&dir.0)?;
        Ok(Self { image: Image { dir, network, agent_disk, public_images }, running: Mutex::default() })
    }

    pub fn guest_agent(&self, instance: &str) -> Option<GuestAgent> {
        self.running.lock().get(instance).map(|running| running.guest_agent.clone())
    }

    fn monitor(&self, instance: &str) -> PathBuf {
        self.image.dir.instance_disk(instance).join("monitor")
    }
}

#[async_trait]
impl Hypervisor for VirtualMachines {
    async fn boot(&self, machine: &Machine) -> Result<()> {
        let (image, booting, id) = (self.image.clone(), machine.clone(), machine.instance_id.clone());
        let start = move || image.start(&booting).inspect_err(|_| image.network.unplug(booting.private_ip));
        let qemu =
            spawn_blocking(start).await?.inspect_err(|error| eprintln!("sandbox: {id} could not boot: {error}"))?;
        let (ended, name) = (qemu.ended(), id.clone());
        tokio::spawn(async move {
            if let tools::ProcessError::Ended { status, log, .. } = ended.await
                && status.code().is_some_and(|code| code != 0)
            {
                eprintln!("sandbox: QEMU failed for {name}: {log}");
            }
        });
        let guest_agent = GuestAgent::new(self.image.dir.instance_disk(&id).join("guest-agent"));
        self.running.lock().insert(id, Running { qemu, address: machine.private_ip, guest_agent });
        Ok(())
    }

    async fn shut_down(&self, instance: &str) {
        let Some(ended) = self.running.lock().get(instance).map(|running| running.qemu.ended()) else { return };
        let monitor = self.monitor(instance);
        let press = async {
            loop {
                let _ = qmp::press_power_button(&monitor).await;
                sleep(BUTTON_PERIOD).await;
            }
        };
        tokio::select! {
            _ = timeout(SHUTDOWN_LIMIT, ended) => {}
            () = press => {}
        }
    }

    async fn console_output(&self, instance: &str) -> Vec<u8> {
        tokio::fs::read(self.image.dir.console(instance)).await.unwrap_or_default()
    }

    async fn attach_volume(&self, instance: &str, volume: &Volume) {
        let attach = async {
            let (file, bytes) = (backing_file(&self.image.dir, volume)?, u64::from(volume.spec.size_gib) << 30);
            qmp::attach_volume(&self.monitor(instance), &volume.id, &file, bytes).await
        };
        if let Err(error) = attach.await {
            eprintln!("sandbox: {} gets no device: {error:#}", volume.id);
        }
    }

    async fn detach_volume(&self, instance: &str, volume: &str) -> bool {
        let is_running = self.running.lock().contains_key(instance);
        !is_running || qmp::detach_volume(&self.monitor(instance), volume).await.unwrap_or(false)
    }

    async fn power_off(&self, instance: &str) {
        let Some(Running { qemu, address, .. }) = self.running.lock().remove(instance) else { return };
        qemu.kill().await;
        let network = self.image.network.clone();
        let _ = spawn_blocking(move || network.unplug(address)).await;
    }

    async fn terminate(&self, instance: &str) {
        self.power_off(instance).await;
        let _ = tokio::fs::remove_dir_all(self.image.dir.instance_disk(instance)).await;
    }
}

impl Image {
    fn start(&self, machine: &Machine) -> Result<Process> {
        let id = &machine.instance_id;
        let (own, logs, image) = (self.dir.instance_disk(id), self.dir.instance_logs(id), tools::vm_image_dir());
        if machine.first_boot {
            fs::create_dir_all(&logs)?;
            disks::make_instance_disks(&own, machine, self.public_images)?;
        }
        let tap = self.network.add_tap(machine.private_ip)?;
        // In QEMU's options a comma is written twice.
        let option = |path: &Path| path.display().to_string().replace(',', ",,");
        let log = |id, path: &Path| format!("file,id={id},append=on,path={}", option(path));
        let mut qemu = Command::new(tools::find("qemu-system-x86_64")?);
        qemu.current_dir(&own).args(["-nodefaults", "-no-user-config", "-display", "none", "-machine", "pc"]);
        qemu.args(if has_kvm() {
            ["-accel", "kvm", "-cpu", "host"]
        } else {
            ["-accel", "tcg", "-cpu", "qemu64,+rdrand"]
        });
        qemu.arg("-kernel").arg(image.join("kernel")).arg("-initrd").arg(image.join("initrd"));
        for (flag, value) in [
            ("-m", memory_mib(machine.memory_mib).to_string()),
            ("-append", KERNEL_ARGUMENTS.to_owned()),
            // The image finds the ports by this order.
            ("-device", "virtio-serial-pci".to_owned()),
            ("-chardev", "socket,id=guest-agent,path=guest-agent,server=on,wait=off".to_owned()),
            ("-device", "virtserialport,chardev=guest-agent".to_owned()),
            ("-chardev", log("agent-log", &logs.join("solopod-agent.log"))),
            ("-device", "virtserialport,chardev=agent-log".to_owned()),
            ("-chardev", log("console", &self.dir.console(id))),
            ("-serial", "chardev:console".to_owned()),
            ("-qmp", "unix:monitor,server=on,wait=off".to_owned()),
            ("-netdev", format!("tap,id=vpc,ifname={tap},script=no,downscript=no")),
            ("-device", format!("virtio-net-pci,netdev=vpc,romfile=,mac={}", network::mac(machine.private_ip))),
        ] {
            qemu.arg(flag).arg(value);
        }
        for (index, drive) in [
            format!("file={},format=qcow2", disks::ROOT),
            format!("file={},format=raw,readonly=on", disks::FILES),
            format!("file={},format=raw,readonly=on", option(&self.agent_disk)),
        ]
        .iter()
        .take(if super::disk::has_agent(&machine.image_id) { 3 } else { 2 })
        .enumerate()
        {
            qemu.arg("-drive").arg(format!("{drive},if=none,id=disk{index}"));
            qemu.arg("-device").arg(format!("virtio-blk-pci,drive=disk{index}"));
        }
        Ok(Process::spawn(qemu, logs.join("qemu.log"))?)
    }
}

/// Types keep their order of size, and several machines fit on a laptop.
fn memory_mib(of_type: u32) -> u32 {
    of_type.min(512 + of_type / 8).min(4096)
}

/// The device can exist in a machine whose processor has nothing behind it.
fn has_kvm() -> bool {
    let features = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    features.split_whitespace().any(|feature| feature == "vmx" || feature == "svm")
        && fs::File::options().read(true).write(true).open("/dev/kvm").is_ok()
}
