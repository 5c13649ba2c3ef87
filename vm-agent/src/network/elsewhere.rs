//! Only Linux has nftables and network namespaces. Elsewhere the agent leaves the network alone, and calls none of this.

use std::io;
use std::net::Ipv4Addr;
use std::path::Path;

use super::services::LiveEndpoints;

fn unsupported<T>() -> io::Result<T> {
    Err(io::ErrorKind::Unsupported.into())
}

pub(super) fn delete_stale_udp(_: &LiveEndpoints) -> io::Result<()> {
    unsupported()
}

pub(super) fn generation() -> io::Result<u32> {
    unsupported()
}

pub(super) struct RuleChanges;

impl RuleChanges {
    pub(super) fn subscribe() -> io::Result<Self> {
        unsupported()
    }

    pub(super) async fn next(&self) -> io::Result<()> {
        unsupported()
    }
}

pub(super) fn create_namespace(_: &Path) -> io::Result<()> {
    unsupported()
}

pub(super) fn give_address(_: &Path, _: Ipv4Addr) -> io::Result<()> {
    unsupported()
}

pub(super) fn in_namespace<T>(_: &Path, _: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
    unsupported()
}

pub(super) fn set_mark<S>(_: &S, _: u32) -> io::Result<()> {
    Ok(())
}
