//! Container logs, in the CRI format. They keep the output's bytes exactly.
//!
//! Each run has a directory. It holds the log, or a link to where a kubelet would keep it.

mod changes;
mod cursor;
mod format;
mod location;
mod reader;
#[cfg(test)]
mod tests;
mod version_1;
mod writer;

pub(crate) use location::{bytes_elsewhere, place_as_kubelet, remove_elsewhere};
pub(crate) use reader::last_lines;
pub use reader::read;
pub use writer::{Limits, Writer};
