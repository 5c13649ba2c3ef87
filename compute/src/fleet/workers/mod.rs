//! The fleet's I/O. A worker reads the model, calls EC2, an agent or the API server, and reports the outcome.

pub mod adopt;
mod boot;
pub mod classes;
mod context;
pub mod dispatch;
pub mod garbage_collection;
pub mod groups;
mod launch;
pub mod obtain;
mod power;
pub mod prices;
pub mod records;
pub mod sync;

pub use context::Context;
