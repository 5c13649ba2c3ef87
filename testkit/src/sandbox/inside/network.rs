//! The sandbox's two networks: the VPC with the instances, and a routed one with the `node-agent` replicas.

use std::fs::{self, File};
use std::io::{self, Write};
use std::net::Ipv4Addr;
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::{Context, Result};
use rustix::thread::{UnshareFlags, move_into_link_name_space};

use crate::sandbox::layout::{CONTROLLER_GATEWAY, HUB, METADATA};
use crate::tools;

/// One of the two networks.
#[derive(Clone, Copy)]
pub struct Segment {
    pub bridge: &'static str,
    pub gateway: Ipv4Addr,
    pub prefix: u8,
}

pub const VPC: Segment = Segment { bridge: "vpc", gateway: HUB, prefix: 16 };
pub const CONTROLLERS: Segment = Segment { bridge: "controllers", gateway: CONTROLLER_GATEWAY, prefix: 24 };

#[derive(Clone)]
pub struct Network {
    ip: PathBuf,
    /// Machines on one bridge reach each other only by way of the hub.
    is_routed: bool,
}

impl Network {
    pub fn create(is_routed: bool) -> Result<Self> {
        let network = Self { ip: tools::find("ip")?, is_routed };
        let mut script = "link set lo up\n".to_owned();
        for Segment { bridge, gateway, prefix } in [VPC, CONTROLLERS] {
            // A machine that is dialled just before it boots is asked for again soon, not after a second.
            script += &format!(
                "link add {bridge} address {} up type bridge\naddress add {gateway}/{prefix} dev {bridge}\n\
                 ntable change name arp_cache dev {bridge} retrans 100 mcast_probes 30\n",
                mac(gateway)
            );
        }
        script += &format!("address add {}/32 dev {}\n", METADATA.ip(), VPC.bridge);
        network.run(&script).context("could not build the sandbox's network")?;
        if is_routed {
            fs::write(format!("/proc/sys/net/ipv4/conf/{}/proxy_arp_pvlan", VPC.bridge), "1")?;
            network.run(&format!("ntable change name arp_cache dev {} proxy_delay 0\n", VPC.bridge))?;
        }
        network.set_partitioned(false)?;
        Ok(network)
    }

    /// Without forwarding, packets between the two networks vanish, and both still reach the sandbox's own services.
    pub fn set_partitioned(&self, partitioned: bool) -> Result<()> {
        fs::write("/proc/sys/net/ipv4/ip_forward", if partitioned { "0" } else { "1" })
            .context("could not switch forwarding")
    }

    /// Moves the calling thread to a new network namespace that has `address` on `segment`, and returns it.
    pub fn join(&self, segment: Segment, address: Ipv4Addr) -> io::Result<File> {
        let Segment { bridge, gateway, prefix } = segment;
        let namespace = || File::open("/proc/thread-self/ns/net");
        let (sandbox, port) = (namespace()?, port_name(address));
        super::unshare(UnshareFlags::NEWNET)?;
        let own = namespace()?;
        self.run(&format!(
            "link set lo up\nlink add eth0 address {} type veth peer name {port} netns 1\n\
             address add {address}/{prefix} dev eth0\nlink set eth0 up\nroute add default via {gateway}\n",
            mac(address)
        ))?;
        move_into_link_name_space(sandbox.as_fd(), None)?;
        self.run(&self.plug(&port, bridge))?;
        move_into_link_name_space(own.as_fd(), None)?;
        Ok(own)
    }

    /// Adds a tap device to the VPC for a virtual machine that has `address`, and returns its name.
    pub fn add_tap(&self, address: Ipv4Addr) -> io::Result<String> {
        let tap = port_name(address);
        self.run(&format!("tuntap add dev {tap} mode tap\n{}", self.plug(&tap, VPC.bridge)))?;
        Ok(tap)
    }

    /// Makes one network namespace that has every address of every subnet, and returns it.
    pub fn gather_instances(&self) -> Result<File> {
        const SUBNETS: &str = "10.0.0.0/17";
        const HOST: Ipv4Addr = Ipv4Addr::new(10, 0, 255, 3);
        self.route(SUBNETS, HOST)?;
        super::on_own_thread(|| {
            let namespace = self.join(VPC, HOST)?;
            self.run(&format!("route add local {SUBNETS} dev lo\n"))?;
            Ok(namespace)
        })
    }

    /// Sends what is for a range of addresses to the machine that has them.
    pub fn route(&self, range: &str, machine: Ipv4Addr) -> io::Result<()> {
        self.run(&format!("route add {range} via {machine}\n"))
    }

    /// Frees an address at once; the kernel takes its time over an abandoned namespace.
    pub fn unplug(&self, address: Ipv4Addr) {
        let _ = self.run(&format!("link delete {}\n", port_name(address)));
    }

    fn plug(&self, port: &str, bridge: &str) -> String {
        let isolate =
            if self.is_routed { format!("link set {port} type bridge_slave isolated on\n") } else { String::new() };
        format!("link set {port} master {bridge}\n{isolate}link set {port} up\n")
    }

    fn run(&self, script: &str) -> io::Result<()> {
        let mut ip =
            Command::new(&self.ip).args(["-batch", "-"]).stdin(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
        ip.stdin.take().map(|mut input| input.write_all(script.as_bytes())).transpose()?;
        let output = ip.wait_with_output()?;
        if output.status.success() {
            return Ok(());
        }
        Err(io::Error::other(format!("ip: {}in:\n{script}", String::from_utf8_lossy(&output.stderr))))
    }
}

fn port_name(address: Ipv4Addr) -> String {
    format!("v{:08x}", address.to_bits())
}

/// Follows from the address, so that neighbours' caches stay right when an address is used again.
pub fn mac(address: Ipv4Addr) -> String {
    let [a, b, c, d] = address.octets();
    format!("02:00:{a:02x}:{b:02x}:{c:02x}:{d:02x}")
}
