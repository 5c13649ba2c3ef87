//! Container logs: a directory per run, with numbered files that keep the output's bytes exactly.

mod changes;
mod format;
mod reader;
#[cfg(test)]
mod tests;
mod writer;

pub(crate) use reader::last_lines;
pub use reader::read;
pub use writer::{Limits, Writer};
