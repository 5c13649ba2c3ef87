//! The instance's nftables rules: Service addresses, host ports, and what is closed to containers.
//!
//! Each change is one transaction. Rule text is built only from parsed addresses and numbers.

#[cfg(target_os = "linux")]
mod conntrack;
mod error;
mod firewall;
mod generation;
mod guard;
mod nft;
mod pod;
mod port;
mod rules;
mod services;
#[cfg(test)]
#[cfg(target_os = "linux")]
mod tests;

pub(crate) use error::NetworkError;
pub(crate) use firewall::{Firewall, FirewallSettings};
