//! Connections that the agent makes as if from inside the pod: for probes, hooks and port-forwards.

use std::io;
use std::path::PathBuf;

use tokio::net::{TcpSocket, TcpStream, ToSocketAddrs, lookup_host};

use super::kernel;

/// Of its packets in the pod's namespace. No mesh or CNI plugin is known to use this bit.
pub(super) const DIALER_MARK: u32 = 0x4000_0000;

#[derive(Clone, Default)]
pub(crate) struct Dialer {
    /// With none, the pod is in the agent's own.
    pub(super) namespace: Option<PathBuf>,
}

impl Dialer {
    pub async fn connect(&self, target: impl ToSocketAddrs) -> io::Result<TcpStream> {
        let mut outcome = Err(io::ErrorKind::AddrNotAvailable.into());
        for address in lookup_host(target).await? {
            let open = || if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() };
            let marked = || open().and_then(|socket| kernel::set_mark(&socket, DIALER_MARK).map(|()| socket));
            let socket = self.namespace.as_ref().map_or_else(open, |namespace| kernel::in_namespace(namespace, marked));
            outcome = async { socket?.connect(address).await }.await;
            if outcome.is_ok() {
                break;
            }
        }
        outcome.and_then(|stream| stream.set_nodelay(true).map(|()| stream))
    }
}
