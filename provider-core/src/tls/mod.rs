//! An HTTPS server whose certificate can change while it runs.
//!
//! ```no_run
//! # async fn example(listener: tokio::net::TcpListener, router: axum::Router) {
//! use provider_core::tls::{self, ServingCertificate};
//!
//! let certificate = ServingCertificate::default();
//! tokio::select! {
//!     never = certificate.follow_files("tls.crt".as_ref(), "tls.key".as_ref()) => match never {},
//!     never = tls::serve(listener, certificate.clone(), router) => match never {},
//! }
//! # }
//! ```

mod certificate;
mod peer;
mod server;

pub use certificate::{CertificateError, ServingCertificate};
pub(crate) use certificate::{FILE_CHECK_PERIOD, crypto_provider};
pub(crate) use peer::PeerCertificates;
pub use server::serve;
pub(crate) use server::serve_asking_for_certificates;
