//! Runs one Kubernetes pod on the machine that it is installed on.
//!
//! To run pods in a way of your own, or to have many agents in one process for a test, give an [`Agent`] a
//! [`runtime::Runtime`]:
//!
//! ```no_run
//! # async fn serve(runtime: std::sync::Arc<dyn vm_agent::runtime::Runtime>) -> Result<(), Box<dyn std::error::Error>>
//! { let ca_pem = std::fs::read("/etc/solopod/ca.pem")?;
//! let agent = vm_agent::Agent::new("i-0123456789abcdef0", ca_pem, "/var/lib/solopod", "/run/solopod", runtime);
//! agent.serve(tokio::net::TcpListener::bind("0.0.0.0:9440").await?).await?;
//! # Ok(())
//! # }
//! ```

mod agent;
mod async_file;
mod blocking;
mod cli;
mod daemon_sets;
mod disk_use;
mod dns_label;
mod error_chain;
mod files;
mod http_client;
// Not part of the API: it is public only for the tests that pull from a registry.
#[doc(hidden)]
pub mod image;
mod keyed_mutex;
pub mod logs;
mod metadata;
#[cfg(target_os = "linux")]
mod namespaces;
mod network;
#[cfg(target_os = "linux")]
mod overlay;
mod privilege;
mod quantity;
pub mod runtime;
mod server;
mod state;
mod supervisor;
#[cfg(test)]
#[cfg(target_os = "linux")]
mod test_support;
mod time;
mod tls;
mod volumes;

pub use agent::{Agent, Error};
#[doc(hidden)]
pub use {cli::main, tls::AnyServer};
