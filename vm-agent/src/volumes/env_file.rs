//! Reads variables from a file that a container wrote, for `fileKeyRef`.

use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::path::Path;

use super::access::invalid;
use super::sub_path::{self, Missing};

const MAX_FILE_BYTES: u64 = 1 << 20;
/// A kubelet's limit.
const MAX_VALUE_BYTES: usize = 32 << 10;

/// `None` if the file or the key does not exist. No error quotes the file, which may hold secrets.
pub(super) fn read(volume: &Path, path: &str, key: &str) -> io::Result<Option<String>> {
    let found = match sub_path::open(volume, Path::new(path), Missing::Fail) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        found => found?.file,
    };
    if !found.metadata()?.is_file() {
        return Err(invalid("it is not a regular file"));
    }
    let mut content = Vec::new();
    reopen(found)?.take(MAX_FILE_BYTES + 1).read_to_end(&mut content)?;
    if content.len() as u64 > MAX_FILE_BYTES {
        return Err(invalid(format!("it is larger than the limit of {MAX_FILE_BYTES} bytes")));
    }
    match find(&String::from_utf8_lossy(&content), key)? {
        Some(value) if value.len() > MAX_VALUE_BYTES => {
            Err(invalid(format!("the value of {key} is larger than the limit of {MAX_VALUE_BYTES} bytes")))
        }
        value => Ok(value),
    }
}

/// On Linux the handle can only name the file.
fn reopen(handle: File) -> io::Result<File> {
    use std::os::fd::AsRawFd;
    if cfg!(target_os = "linux") { File::open(format!("/proc/self/fd/{}", handle.as_raw_fd())) } else { Ok(handle) }
}

/// Lines are `KEY='VALUE'`, where the value may span lines, or `KEY=VALUE` as in Kubernetes 1.34. The first wins.
fn find(text: &str, key: &str) -> io::Result<Option<String>> {
    let mut lines = (1..).zip(text.trim_start_matches('\u{feff}').lines());
    while let Some((number, line)) = lines.next() {
        let line = line.trim_start();
        if line.is_empty() || line.starts_with('#') {
            continue;
        }
        let wrong = |what| invalid(format!("line {number} {what}"));
        let (name, value) = line.split_once('=').ok_or_else(|| wrong("has no '='"))?;
        let value = match value.strip_prefix('\'') {
            None => value.to_owned(),
            Some(start) => {
                let mut quoted = start.to_owned();
                let mut last = start;
                while !last.contains('\'') {
                    last = lines.next().ok_or_else(|| wrong("opens a quote that is not closed"))?.1;
                    quoted.extend(["\n", last]);
                }
                let (value, rest) = quoted.split_once('\'').unwrap_or_default();
                if !rest.trim().is_empty() && !rest.trim_start().starts_with('#') {
                    return Err(wrong("has text after its closing quote"));
                }
                value.to_owned()
            }
        };
        if name.trim_end() == key {
            return Ok(Some(value));
        }
    }
    Ok(None)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_are_read_as_users_write_them() {
        for (text, expected) in [
            ("# note\n\n  A='$x \"y\" # z' # note\nA='second'", Ok(Some("$x \"y\" # z"))),
            ("\u{feff}A='one\r\ntwo'\r\n", Ok(Some("one\ntwo"))),
            ("B='\nA=inside\n'\nA=a=b c\r\n", Ok(Some("a=b c"))),
            ("A=''", Ok(Some(""))),
            ("AB='1'", Ok(None)),
            ("B=1\nhunter2", Err("line 2 has no '='")),
            ("A='hunter2", Err("line 1 opens a quote that is not closed")),
            ("A='a'hunter2", Err("line 1 has text after its closing quote")),
        ] {
            let found = find(text, "A").map_err(|error| error.to_string());
            assert_eq!(found.as_ref().map(Option::as_deref).map_err(String::as_str), expected, "{text:?}");
        }
    }

    #[test]
    fn only_a_regular_file_within_the_volume_is_read() {
        let dir = tempfile::tempdir().unwrap();
        let volume = dir.path().join("volume");
        std::fs::create_dir_all(volume.join("dir")).unwrap();
        for (path, text) in
            [("outside", "A=out".into()), ("volume/env", "A=in".into()), ("volume/huge", "#".repeat(2 << 20))]
        {
            std::fs::write(dir.path().join(path), text).unwrap();
        }
        std::os::unix::fs::symlink("../outside", volume.join("link")).unwrap();
        assert_eq!(read(&volume, "env", "A").unwrap().as_deref(), Some("in"));
        assert_eq!((read(&volume, "no/file", "A").unwrap(), volume.join("no").exists()), (None, false));
        for (path, cause) in [("link", "outside the volume"), ("dir", "not a regular file"), ("huge", "limit")] {
            assert!(read(&volume, path, "A").unwrap_err().to_string().contains(cause), "{path}");
        }
    }
}
