//! Image references, read as Docker and containerd read them.
//!
//! The controller picks an image's logins and the agent sends them, so both must agree on its registry. `oci_spec` has
//! a parser too, but first compiles a large Unicode regex, which a pod's start would wait for.

mod digest;
mod error;
mod reference;

pub use digest::Digest;
pub use error::ParseError;
pub use reference::{DOCKER_HUB, Reference, Target, canonical_host};
