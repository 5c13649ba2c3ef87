//! Which capabilities a container has.

use oci_spec::runtime::Capabilities;
use vm_agent_proto::v1::Security;

use crate::runtime::api::Error;

/// In the kernel's order.
const NAMES: &str = "CHOWN DAC_OVERRIDE DAC_READ_SEARCH FOWNER FSETID KILL SETGID SETUID SETPCAP LINUX_IMMUTABLE \
    NET_BIND_SERVICE NET_BROADCAST NET_ADMIN NET_RAW IPC_LOCK IPC_OWNER SYS_MODULE SYS_RAWIO SYS_CHROOT SYS_PTRACE \
    SYS_PACCT SYS_ADMIN SYS_BOOT SYS_NICE SYS_RESOURCE SYS_TIME SYS_TTY_CONFIG MKNOD LEASE AUDIT_WRITE AUDIT_CONTROL \
    SETFCAP MAC_OVERRIDE MAC_ADMIN SYSLOG WAKE_ALARM BLOCK_SUSPEND AUDIT_READ PERFMON BPF CHECKPOINT_RESTORE";

/// What containerd gives.
const DEFAULT: &str = "CHOWN DAC_OVERRIDE FOWNER FSETID KILL SETGID SETUID SETPCAP NET_BIND_SERVICE NET_RAW \
    SYS_CHROOT MKNOD AUDIT_WRITE SETFCAP";

fn bit(name: &str) -> Option<u64> {
    let name = name.to_ascii_uppercase();
    let name = name.strip_prefix("CAP_").unwrap_or(&name);
    NAMES.split_whitespace().position(|known| known == name).map(|number| 1 << number)
}

/// `ALL` applies before single names, and a drop after an add.
pub(super) fn resolve(security: &Security, available: u64) -> Result<Capabilities, Error> {
    let is_all = |name: &String| name.eq_ignore_ascii_case("ALL");
    let mut set = available;
    if !security.privileged {
        if security.drop_capabilities.iter().any(is_all) {
            set = 0;
        } else if !security.add_capabilities.iter().any(is_all) {
            set &= DEFAULT.split_whitespace().filter_map(bit).sum::<u64>();
        }
        for name in security.add_capabilities.iter().filter(|name| !is_all(name)) {
            let bit = bit(name).ok_or_else(|| Error::Config(format!("there is no capability named {name:?}")))?;
            if available & bit == 0 {
                return Err(Error::Config(format!("cannot add the capability {name}: the agent itself lacks it")));
            }
            set |= bit;
        }
        security.drop_capabilities.iter().filter_map(|name| bit(name)).for_each(|bit| set &= !bit);
    }
    let held = NAMES.split_whitespace().enumerate().filter(|(number, _)| set >> number & 1 == 1);
    Ok(held.filter_map(|(_, name)| name.parse().ok()).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn adds_and_drops_combine_as_under_containerd() {
        let available = 0x1ff_feff_ffff;
        let words = |text: &str| text.split_whitespace().map(String::from).collect();
        for (add, drop, expected) in [
            ("", "", Some(0xa804_25fb)),
            ("net_admin", "CAP_CHOWN NONSENSE", Some(0xa804_35fa)),
            ("NET_BIND_SERVICE", "ALL", Some(0x400)),
            ("ALL", "CHOWN", Some(available - 1)),
            ("ALL", "ALL", Some(0)),
            ("NONSENSE", "", None),
            ("SYS_RESOURCE", "", None),
        ] {
            let security =
                Security { add_capabilities: words(add), drop_capabilities: words(drop), ..Security::default() };
            let set = resolve(&security, available)
                .ok()
                .map(|names| names.iter().filter_map(|name| bit(&name.to_string())).sum());
            assert_eq!(set, expected, "add {add}, drop {drop}");
        }
    }
}
