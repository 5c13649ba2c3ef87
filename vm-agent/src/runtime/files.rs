//! Where a run's files are, and the records among them.

use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::api::{Exit, RunId};
use super::os::descriptor_path;
use super::settings::Settings;
use crate::files::{create_private_dir, ignore_missing, read_if_present, replace};

const VERSION: u32 = 1;
const TERMINATION_MESSAGE_BYTES: u64 = 4 << 10;
const SOCKET: &str = "socket";
const EXIT: &str = "exit.json";

/// The two directories of a run.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct RunFiles {
    /// Outlives a reboot.
    pub state: PathBuf,
    /// In memory. It is the OCI bundle and the monitor's working directory.
    pub bundle: PathBuf,
}

/// Written just before the command starts, and deleted if it does not.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct StartRecord {
    pub container_id: String,
    pub started_at: i64,
}

impl RunFiles {
    pub fn new(settings: &Settings, id: &RunId) -> Self {
        let name = Path::new("runs").join(id.to_string());
        Self { state: settings.state_dir.join(&name), bundle: settings.run_dir.join(name) }
    }

    pub fn log(&self) -> PathBuf {
        self.state.join("log")
    }

    pub fn start_record(&self) -> PathBuf {
        self.state.join("start.json")
    }

    pub fn termination_message(&self) -> PathBuf {
        self.state.join("termination-message")
    }

    pub fn plan(&self) -> PathBuf {
        self.bundle.join("plan.json")
    }

    pub fn pid_record(&self) -> PathBuf {
        self.bundle.join("pid.json")
    }

    /// It exists if the disk was all but full when the run ended. The run's root is gone by the time anyone asks.
    pub fn disk_low(&self) -> PathBuf {
        self.bundle.join("disk-low")
    }

    /// Where the container's root is mounted.
    #[cfg(target_os = "linux")]
    pub fn root(&self) -> PathBuf {
        self.bundle.join("rootfs")
    }

    /// Holds what the container wrote to its root.
    pub fn writable_layer(&self) -> PathBuf {
        self.state.join("layer")
    }

    /// While it exists, the writable layer of a run that has failed stays.
    pub fn keep_marker(&self) -> PathBuf {
        self.state.join("keep-layer")
    }

    pub fn create(&self) -> io::Result<()> {
        create_private_dir(&self.log())?;
        create_private_dir(&self.bundle)?;
        File::create(self.termination_message())?.set_permissions(fs::Permissions::from_mode(0o666))
    }

    /// Unmounts the run's root, if it has one, and deletes what was written to it.
    pub fn discard_root(&self) -> io::Result<()> {
        #[cfg(target_os = "linux")]
        super::os::unmount(&self.root())?;
        // Overlayfs makes this directory with no permissions, which stops all but root from listing it.
        let _ = fs::remove_dir(self.writable_layer().join("work/work"));
        if self.keep_marker().exists() && self.recorded_exit().is_some_and(|exit| exit.code != 0) {
            return Ok(());
        }
        ignore_missing(fs::remove_dir_all(self.writable_layer()))
    }

    pub fn delete(&self) -> io::Result<()> {
        crate::logs::remove_elsewhere(&self.log())?;
        ignore_missing(fs::remove_dir_all(&self.bundle))?;
        ignore_missing(fs::remove_dir_all(&self.state))
    }

    /// Writes to both directories, since the disk may be full and the memory is lost in a reboot.
    pub fn record_exit(&self, exit: &Exit) {
        for dir in [&self.bundle, &self.state] {
            let _ = write_record(&dir.join(EXIT), exit);
        }
    }

    pub fn sync_exit(&self) -> io::Result<()> {
        [self.start_record(), self.state.join(EXIT), self.state.clone()]
            .iter()
            .try_for_each(|path| File::open(path)?.sync_all())
    }

    pub fn recorded_exit(&self) -> Option<Exit> {
        [&self.bundle, &self.state].into_iter().find_map(|dir| read_record(&dir.join(EXIT)).ok().flatten())
    }

    pub fn read_termination_message(&self) -> io::Result<String> {
        let mut file = File::open(self.termination_message())?;
        file.seek(SeekFrom::Start(file.metadata()?.len().saturating_sub(TERMINATION_MESSAGE_BYTES)))?;
        let mut message = Vec::new();
        file.take(TERMINATION_MESSAGE_BYTES).read_to_end(&mut message)?;
        Ok(String::from_utf8_lossy(&message).into_owned())
    }

    /// A path to the monitor's socket that fits a socket address, valid while the returned directory is open.
    pub fn socket(&self) -> io::Result<(PathBuf, File)> {
        let dir = File::open(&self.bundle)?;
        let path = if cfg!(target_os = "linux") { descriptor_path(&dir) } else { self.bundle.clone() };
        Ok((path.join(SOCKET), dir))
    }
}

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    version: u32,
    record: T,
}

/// Replaces the file atomically.
pub(super) fn write_record(path: &Path, record: &impl Serialize) -> io::Result<()> {
    replace(path, &serde_json::to_vec(&Versioned { version: VERSION, record })?)
}

/// `None` if the file is missing, or empty as a power cut can leave it.
pub(super) fn read_record<T: DeserializeOwned>(path: &Path) -> io::Result<Option<T>> {
    let Some(content) = read_if_present(path)?.filter(|content| !content.is_empty()) else { return Ok(None) };
    let Versioned { version, record } = serde_json::from_slice::<Versioned<serde_json::Value>>(&content)?;
    if version != VERSION {
        return Err(io::Error::other(format!("{} has the unknown version {version}", path.display())));
    }
    Ok(Some(serde_json::from_value(record)?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_version_1_and_refuses_another() {
        let dir = tempfile::tempdir().unwrap();
        let files = RunFiles { state: dir.path().into(), bundle: dir.path().join("gone") };
        let exit = r#"{"version":1,"record":{"code":137,"oomKilled":true,"lost":false,"finishedAt":9}}"#;
        fs::write(dir.path().join("exit.json"), exit).unwrap();
        assert_eq!(files.recorded_exit(), Some(Exit { code: 137, oom_killed: true, lost: false, finished_at: 9 }));

        fs::write(files.start_record(), r#"{"version":1,"record":{"containerId":"ab","startedAt":7}}"#).unwrap();
        let start = read_record(&files.start_record()).unwrap();
        assert_eq!(start, Some(StartRecord { container_id: "ab".into(), started_at: 7 }));

        fs::write(files.start_record(), r#"{"version":2,"record":{}}"#).unwrap();
        let error = read_record::<StartRecord>(&files.start_record()).unwrap_err();
        assert!(error.to_string().ends_with("has the unknown version 2"), "{error}");
    }
}
