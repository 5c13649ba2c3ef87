//! Keeps the pod running as its spec says. [`model`] decides, [`executor`] acts, and the server holds a handle.

mod actions;
mod eviction;
mod executor;
mod handle;
mod host;
mod model;
mod recovery;

pub(crate) use self::executor::Executor;
pub(crate) use self::handle::{Request, RequestError, Supervisor, View};
pub(crate) use self::host::Host;
pub(crate) use self::model::{NetworkState, Refusal};
