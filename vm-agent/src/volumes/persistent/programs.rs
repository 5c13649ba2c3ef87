//! Runs the instance's own programs for file systems.

use std::ffi::OsStr;
use std::io;
use std::path::Path;
use std::process::Command;

use super::super::access::invalid;

/// A service's own may lack the directories of system programs.
const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

pub(super) struct Program {
    command: Command,
    allowed_codes: &'static [i32],
}

impl Program {
    pub fn new(name: &str) -> Self {
        let mut command = Command::new(name);
        command.env("PATH", PATH).env("LC_ALL", "C");
        Self { command, allowed_codes: &[] }
    }

    pub fn arg(mut self, argument: impl AsRef<OsStr>) -> Self {
        self.command.arg(argument);
        self
    }

    /// Exit codes besides 0 that are no failure.
    pub fn allowing(self, allowed_codes: &'static [i32]) -> Self {
        Self { allowed_codes, ..self }
    }

    /// Returns its standard output. A failure carries all that it wrote.
    pub fn run(mut self) -> io::Result<String> {
        let name = self.command.get_program().display().to_string();
        let output = self.command.output().map_err(|error| match error.kind() {
            io::ErrorKind::NotFound => invalid(format!("the instance's image lacks {name}")),
            _ => error,
        })?;
        let [out, complaint] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
        if output.status.code().is_some_and(|code| code == 0 || self.allowed_codes.contains(&code)) {
            return Ok(out.into_owned());
        }
        let words: Vec<_> = complaint.split_whitespace().chain(out.split_whitespace()).collect();
        Err(io::Error::other(format!("{name} ended with {}: {}", output.status, words.join(" "))))
    }
}

/// The program knows which options are flags, and which helper to call.
pub(super) fn mount<'a>(
    kind: &str,
    source: &Path,
    target: &Path,
    options: impl Iterator<Item = &'a str>,
) -> io::Result<()> {
    let program = Program::new("mount").arg("-t").arg(kind);
    let program = options.fold(program, |program, option| program.arg("-o").arg(option));
    program.arg("--source").arg(source).arg("--target").arg(target).run().map(drop)
}

pub(super) fn has_mount_helper(kind: &str) -> bool {
    ["/sbin", "/usr/sbin"].iter().any(|dir| Path::new(dir).join(format!("mount.{kind}")).exists())
}
