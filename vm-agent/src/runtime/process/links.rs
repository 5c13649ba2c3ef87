//! Symbolic links that stand in for mounts. They never replace what the host has.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::{fs, io};

use serde::{Deserialize, Serialize};

use crate::files::ignore_missing;
use crate::runtime::files::{read_record, write_record};

pub(super) struct Links {
    pub record: PathBuf,
}

/// What we have put on the host.
#[derive(Default, Serialize, Deserialize)]
struct Created {
    /// Each link with the container that it is for.
    links: BTreeMap<PathBuf, String>,
    #[serde(rename = "folders")]
    dirs: Vec<PathBuf>,
}

impl Links {
    /// Makes `path` lead to `source`. Only its `owner` may point a link elsewhere.
    pub fn place(&self, path: &Path, source: &Path, owner: &str) -> io::Result<()> {
        if fs::canonicalize(path).ok() == Some(fs::canonicalize(source)?) {
            return Ok(());
        }
        let mut created: Created = read_record(&self.record)?.unwrap_or_default();
        match created.links.get(path).filter(|_| path.is_symlink()) {
            Some(holder) if holder == owner => fs::remove_file(path)?,
            Some(holder) => return Err(io::Error::other(format!("the container {holder} has another volume there"))),
            None if path.symlink_metadata().is_ok() => return Err(io::Error::other("the path exists on the host")),
            None => {}
        }
        let missing: Vec<_> = path.ancestors().skip(1).take_while(|dir| !dir.exists()).collect();
        created.dirs.extend(missing.iter().rev().map(PathBuf::from));
        created.links.insert(path.into(), owner.into());
        write_record(&self.record, &created)?;
        missing.iter().rev().try_for_each(fs::create_dir)?;
        std::os::unix::fs::symlink(source, path)
    }

    pub fn remove_all(&self) -> io::Result<()> {
        let created: Created = read_record(&self.record)?.unwrap_or_default();
        let mut paths: Vec<_> = created.links.keys().chain(&created.dirs).collect();
        paths.sort();
        for path in paths.into_iter().rev() {
            if created.links.contains_key(path) && path.is_symlink() {
                fs::remove_file(path)?;
            } else if created.dirs.contains(path) {
                // One that has gained other content stays.
                let _ = fs::remove_dir(path);
            }
        }
        ignore_missing(fs::remove_file(&self.record))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn links_spare_the_host_and_each_other_and_leave_nothing() {
        let dir = tempfile::tempdir().unwrap();
        let [one, two, host] = ["one", "two", "host"].map(|name| dir.path().join(name));
        [&one, &two, &host].into_iter().for_each(|dir| fs::create_dir(dir).unwrap());
        let (links, path) = (Links { record: dir.path().join("links.json") }, host.join("a/b/data"));

        links.place(&path, &one, "app").unwrap();
        links.place(&path, &one, "sidecar").unwrap();
        let refusal = |path, owner| links.place(path, &two, owner).unwrap_err().to_string();
        assert_eq!(refusal(&path, "sidecar"), "the container app has another volume there");
        assert_eq!(refusal(&host, "app"), "the path exists on the host");
        links.place(&path, &two, "app").unwrap();
        assert_eq!(fs::read_link(&path).unwrap(), two);

        links.remove_all().unwrap();
        assert_eq!(fs::read_dir(&host).unwrap().count(), 0);
    }

    #[test]
    fn reads_version_1() {
        let dir = tempfile::tempdir().unwrap();
        fs::create_dir(dir.path().join("a")).unwrap();
        std::os::unix::fs::symlink("anywhere", dir.path().join("a/link")).unwrap();
        let record = r#"{"version":1,"record":{"links":{"DIR/a/link":"app"},"folders":["DIR/a"]}}"#;
        fs::write(dir.path().join("links.json"), record.replace("DIR", dir.path().to_str().unwrap())).unwrap();
        Links { record: dir.path().join("links.json") }.remove_all().unwrap();
        assert_eq!(fs::read_dir(dir.path()).unwrap().count(), 0);
    }
}
