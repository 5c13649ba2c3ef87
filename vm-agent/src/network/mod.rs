//! The pod's network: a namespace that carries the instance's address, and the nftables rules outside it.
//!
//! Each change of the rules is one transaction. Rule text is built only from parsed addresses and numbers.

mod counters;
mod dialer;
mod error;
mod firewall;
mod guard;
#[cfg(not(target_os = "linux"))]
#[path = "elsewhere.rs"]
mod kernel;
#[cfg(target_os = "linux")]
#[path = "linux/mod.rs"]
mod kernel;
mod nft;
mod pod;
mod policy;
mod port;
mod rules;
mod services;
mod steering;
#[cfg(test)]
#[cfg(target_os = "linux")]
mod tests;

pub(crate) use dialer::Dialer;
pub(crate) use error::NetworkError;
pub(crate) use firewall::Firewall;
pub(crate) use rules::NetworkSettings;
