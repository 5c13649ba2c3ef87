//! The pod's network namespace, its link to the instance, and the routes that go with the rules in `steering`.

use std::fs::File;
use std::io;
use std::net::Ipv4Addr;
use std::os::fd::{AsFd, AsRawFd};
use std::path::Path;

use libc::{NLM_F_ACK, NLM_F_CREATE, NLM_F_EXCL, NLM_F_REPLACE};
use rustix::net::netdevice::{index_to_name, name_to_index};
use rustix::thread::UnshareFlags;

use super::netlink::{Netlink, attribute, find, first_word};
use crate::namespaces::{enter_network, is_pinned, on_own_thread, pin, set_sysctl, unshare};
use crate::network::steering::{GATEWAY, LINK, POD_MARK};

const POD_LINK: &str = "eth0";
/// Both ends have it and use no ARP, because the instance would not answer a request from its own address.
const MAC: [u8; 6] = [0x02, 0x50, 0xd0, 0, 0, 1];
const POD_TABLE: u8 = 80;
const POD_RULE_PRIORITY: u32 = 10;
const LOCAL_RULE_PRIORITY: u32 = 20;

// What the `libc` crate lacks.
const VETH_INFO_PEER: u16 = 1;
const IFLA_MACVLAN_MODE: u16 = 1;
const MACVLAN_MODE_PASSTHRU: u32 = 8;
const FRA_IIFNAME: u16 = 3;
const FRA_PRIORITY: u16 = 6;
const FRA_FWMARK: u16 = 10;
const FRA_FWMASK: u16 = 16;
const FRA_PROTOCOL: u16 = 21;
const FR_ACT_TO_TBL: u8 = 1;
const FR_ACT_BLACKHOLE: u8 = 6;
const RTM_F_FIB_MATCH: u32 = 0x2000;
const INET: u8 = libc::AF_INET as u8;

pub(crate) fn in_namespace<T: Send>(file: &Path, work: impl FnOnce() -> io::Result<T> + Send) -> io::Result<T> {
    on_own_thread(|| enter_network(file).and_then(|()| work()))?
}

pub(crate) fn set_mark(socket: &impl AsFd, mark: u32) -> io::Result<()> {
    Ok(nix::sys::socket::setsockopt(socket, nix::sys::socket::sockopt::Mark, &mark)?)
}

/// Makes all that does not depend on the pod. No packet takes the new way yet. Repeatable.
pub(crate) fn create_namespace(file: &Path) -> io::Result<()> {
    let instance = Netlink::open(None)?;
    create_link(&instance, file)?;

    // The kernel's first rule delivers all that is for the instance's address, so it moves behind the pod's.
    let mark = attribute(FRA_FWMARK, &POD_MARK.to_ne_bytes());
    create(&instance, libc::RTM_NEWRULE, &[&rule(POD_RULE_PRIORITY, POD_TABLE), &mark])?;
    // So nothing leaves the pod while the nftables rules, which set the mark, are missing.
    let mut unmarked = rule(POD_RULE_PRIORITY + 1, 0);
    unmarked[7] = FR_ACT_BLACKHOLE;
    let from_pod = attribute(FRA_IIFNAME, format!("{LINK}\0").as_bytes());
    create(&instance, libc::RTM_NEWRULE, &[&unmarked, &from_pod, &attribute(FRA_FWMASK, &u32::MAX.to_ne_bytes())])?;
    let moved = [&rule(LOCAL_RULE_PRIORITY, libc::RT_TABLE_LOCAL)[..]];
    match instance.ask(libc::RTM_NEWRULE, NLM_F_ACK | NLM_F_CREATE | NLM_F_EXCL, &moved) {
        // To delete, a priority of 0 matches any. A second time, that would take the moved rule.
        Ok(_) => instance.ask(libc::RTM_DELRULE, NLM_F_ACK, &[&rule(0, libc::RT_TABLE_LOCAL)]).map(drop),
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
        Err(error) => Err(error),
    }
}

/// With `NET_ADMIN`, a pod can make devices on those of the namespace that its own device leads to, and so pass the
/// rules. Therefore the veth ends in a namespace that has nothing else, and the pod gets a macvlan on that end.
fn create_link(instance: &Netlink, file: &Path) -> io::Result<()> {
    let between = file.with_extension("link");
    for file in [file, &between].into_iter().filter(|file| !is_pinned(file)) {
        on_own_thread(|| unshare(UnshareFlags::NEWNET).and_then(|()| pin("net", file)))??;
    }
    let (pod_namespace, link_namespace) = (File::open(file)?, File::open(&between)?);
    let within = |namespace: &File| attribute(libc::IFLA_NET_NS_FD, &namespace.as_raw_fd().to_ne_bytes());
    let device = |name: &str| {
        let name = attribute(libc::IFLA_IFNAME, format!("{name}\0").as_bytes());
        [link_header(0, libc::IFF_NOARP), name, attribute(libc::IFLA_ADDRESS, &MAC)].concat()
    };
    let kind = |name: &[u8], data: Vec<u8>| {
        let parts = [attribute(libc::IFLA_INFO_KIND, name), attribute(libc::IFLA_INFO_DATA, &data)];
        attribute(libc::IFLA_LINKINFO, &parts.concat())
    };
    let peer = attribute(VETH_INFO_PEER, &[device(LINK), within(&link_namespace)].concat());
    create(instance, libc::RTM_NEWLINK, &[&device(LINK), &kind(b"veth", peer)])?;
    in_namespace(&between, || {
        let netlink = Netlink::open(None)?;
        let end = bring_up(&netlink, LINK, &attribute(libc::IFLA_MTU, &u32::from(u16::MAX).to_ne_bytes()))?;
        let macvlan = kind(b"macvlan", attribute(IFLA_MACVLAN_MODE, &MACVLAN_MODE_PASSTHRU.to_ne_bytes()));
        let parent = attribute(libc::IFLA_LINK, &end.to_ne_bytes());
        match create(&netlink, libc::RTM_NEWLINK, &[&device(POD_LINK), &parent, &within(&pod_namespace), &macvlan]) {
            // The end takes only one, and a running pod may have renamed it.
            Err(error) if error.kind() == io::ErrorKind::InvalidInput => Ok(()),
            created => created,
        }
    })
}

/// Gives the pod the instance's address, and from then on the packets that are marked as its own. Repeatable.
pub(crate) fn give_address(file: &Path, address: Ipv4Addr) -> io::Result<()> {
    let instance = Netlink::open(None)?;
    let uplink = link_with(&instance, address)?;
    let details = instance.ask(libc::RTM_GETLINK, 0, &[&link_header(uplink, 0)])?;
    let mtu = attribute(libc::IFLA_MTU, find(&details, 16, libc::IFLA_MTU)?);
    let link = bring_up(&instance, LINK, &mtu)?;
    add_address(&instance, link, GATEWAY)?;
    in_namespace(file, || {
        let pod = Netlink::open(None)?;
        bring_up(&pod, "lo", &[])?;
        let link = bring_up(&pod, POD_LINK, &mtu)?;
        add_address(&pod, link, address)?;
        add_route(&pod, libc::RT_TABLE_MAIN, link, Some(GATEWAY))?;
        add_route(&pod, libc::RT_TABLE_MAIN, link, None)?;
        // The instance's ICMP errors come from the address that the pod has too.
        set_sysctl(&format!("net/ipv4/conf/{POD_LINK}/accept_local"), "1")?;
        ["all", POD_LINK].iter().try_for_each(|name| set_sysctl(&format!("net/ipv4/conf/{name}/rp_filter"), "0"))
    })?;
    for name in [LINK, &index_to_name(&instance.0, uplink)?] {
        set_sysctl(&format!("net/ipv4/conf/{name}/src_valid_mark"), "1")?;
        set_sysctl(&format!("net/ipv4/conf/{name}/forwarding"), "1")?;
    }
    // It would give a packet to a socket of the instance that has the same ports, before the routing rules are asked.
    set_sysctl("net/ipv4/ip_early_demux", "0")?;
    add_route(&instance, POD_TABLE, link, Some(address))
}

fn create(netlink: &Netlink, kind: u16, body: &[&[u8]]) -> io::Result<()> {
    match netlink.ask(kind, NLM_F_ACK | NLM_F_CREATE | NLM_F_EXCL, body) {
        Err(error) if error.kind() != io::ErrorKind::AlreadyExists => Err(error),
        _ => Ok(()),
    }
}

/// An `ifinfomsg` that sets these flags.
fn link_header(index: u32, flags: i32) -> Vec<u8> {
    [[0; 4], index.to_ne_bytes(), flags.to_ne_bytes(), flags.to_ne_bytes()].concat()
}

/// It is labelled as the kernel's own, since systemd-networkd removes any other that it does not know.
fn rule(priority: u32, table: u8) -> Vec<u8> {
    let header = vec![INET, 0, 0, 0, table, 0, 0, FR_ACT_TO_TBL, 0, 0, 0, 0];
    [header, attribute(FRA_PRIORITY, &priority.to_ne_bytes()), attribute(FRA_PROTOCOL, &[libc::RTPROT_KERNEL])].concat()
}

fn link_with(netlink: &Netlink, address: Ipv4Addr) -> io::Result<u32> {
    let (header, destination) = ([INET, 32, 0, 0, 0, 0, 0, 0], attribute(libc::RTA_DST, &address.octets()));
    let route = netlink.ask(libc::RTM_GETROUTE, 0, &[&header, &RTM_F_FIB_MATCH.to_ne_bytes(), &destination])?;
    if route.get(7) != Some(&libc::RTN_LOCAL) {
        return Err(io::Error::other(format!("the instance does not have the address {address}")));
    }
    first_word(find(&route, 12, libc::RTA_OIF)?).map(u32::from_ne_bytes)
}

/// Returns the link's index.
fn bring_up(netlink: &Netlink, name: &str, attributes: &[u8]) -> io::Result<u32> {
    let index = name_to_index(&netlink.0, name)?;
    netlink.ask(libc::RTM_SETLINK, NLM_F_ACK, &[&link_header(index, libc::IFF_UP), attributes]).map(|_| index)
}

fn add_address(netlink: &Netlink, link: u32, address: Ipv4Addr) -> io::Result<()> {
    let local = attribute(libc::IFA_LOCAL, &address.octets());
    create(netlink, libc::RTM_NEWADDR, &[&[INET, 32, 0, 0], &link.to_ne_bytes(), &local])
}

/// To one address on the link or, with none, to everywhere through the gateway.
fn add_route(netlink: &Netlink, table: u8, link: u32, to: Option<Ipv4Addr>) -> io::Result<()> {
    let (prefix, scope, target) = match to {
        Some(address) => (32, libc::RT_SCOPE_LINK, attribute(libc::RTA_DST, &address.octets())),
        None => (0, libc::RT_SCOPE_UNIVERSE, attribute(libc::RTA_GATEWAY, &GATEWAY.octets())),
    };
    let header = [INET, prefix, 0, 0, table, libc::RTPROT_STATIC, scope, libc::RTN_UNICAST, 0, 0, 0, 0];
    let body: [&[u8]; 3] = [&header, &target, &attribute(libc::RTA_OIF, &link.to_ne_bytes())];
    netlink.ask(libc::RTM_NEWROUTE, NLM_F_ACK | NLM_F_CREATE | NLM_F_REPLACE, &body).map(drop)
}
