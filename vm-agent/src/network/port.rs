//! Ports and their protocols, checked.

use serde::{Deserialize, Serialize};
use vm_agent_proto::v1::Protocol;

use super::error::NetworkError;

/// With its number in IP headers. For a name, nft would need `/etc/protocols`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Transport {
    Tcp = 6,
    Udp = 17,
    Sctp = 132,
}

impl Transport {
    pub(super) fn parse(protocol: i32) -> Result<Self, NetworkError> {
        match Protocol::try_from(protocol) {
            Ok(Protocol::Tcp) => Ok(Self::Tcp),
            Ok(Protocol::Udp) => Ok(Self::Udp),
            Ok(Protocol::Sctp) => Ok(Self::Sctp),
            Err(_) => Err(NetworkError::BadInput(format!("protocol {protocol} is not known"))),
        }
    }
}

pub(super) fn parse_port(port: u32) -> Result<u16, NetworkError> {
    u16::try_from(port)
        .ok()
        .filter(|port| *port != 0)
        .ok_or_else(|| NetworkError::BadInput(format!("{port} is not a port")))
}
