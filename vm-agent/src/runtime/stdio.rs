//! A command's standard streams: pipes or a terminal.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;

/// Which streams a command gets.
#[derive(Clone, Copy)]
pub(super) struct StdioConfig {
    pub stdin: bool,
    pub tty: bool,
}

/// Our ends of a command's standard streams.
pub(super) struct Streams<F = File> {
    /// With a terminal, its master side.
    pub stdout: F,
    pub stderr: Option<F>,
    pub stdin: Option<F>,
}

impl Streams {
    pub fn of_terminal(master: OwnedFd, stdin: bool) -> io::Result<Self> {
        let stdout = File::from(master);
        Ok(Self { stdin: stdin.then(|| stdout.try_clone()).transpose()?, stderr: None, stdout })
    }

    /// The order in which they are sent to the agent.
    pub fn in_order(&self) -> impl Iterator<Item = &File> {
        [Some(&self.stdout), self.stderr.as_ref(), self.stdin.as_ref()].into_iter().flatten()
    }

    /// The reverse of [`Self::in_order`].
    pub fn from_descriptors(descriptors: Vec<OwnedFd>, tty: bool) -> Option<Self> {
        let mut files = descriptors.into_iter().map(File::from);
        Some(Self { stdout: files.next()?, stderr: if tty { None } else { files.next() }, stdin: files.next() })
    }
}

/// Does nothing to what is not a terminal.
pub(super) fn resize(terminal: impl std::os::fd::AsFd, columns: u32, rows: u32) {
    let clamp = |length| u16::try_from(length).unwrap_or(u16::MAX);
    let size = rustix::termios::Winsize { ws_col: clamp(columns), ws_row: clamp(rows), ws_xpixel: 0, ws_ypixel: 0 };
    let _ = rustix::termios::tcsetwinsize(terminal, size);
}
