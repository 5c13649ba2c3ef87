//! Volumes whose files all change at one instant, in the kubelet's layout, which programs watch for:
//!
//! ```text
//! ..2025_01_31_12_00_00.123456789/key   the content
//! ..data -> ..2025_01_31_12_00_00.123456789
//! key -> ..data/key
//! ```

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::os::unix::fs::symlink;
use std::path::{Component, Path, PathBuf};
use std::{fs, io};

use aws_lc_rs::digest::{Context, SHA256};
use prost::Message;
use vm_agent_proto::v1::File;

use super::access::{invalid, make_dirs, set_access, set_dir_access};
use crate::files::{read_if_present, replace};

const DATA: &str = "..data";
const NEXT_DATA: &str = "..data_tmp";

pub(super) fn is_written(volume: &Path) -> bool {
    volume.join(DATA).exists()
}

/// Makes the directory, with the directories in it on which other volumes are mounted.
pub(super) fn prepare(
    volume: &Path,
    mode: u32,
    mount_points: &BTreeSet<PathBuf>,
    fs_group: Option<u32>,
) -> io::Result<()> {
    make_dirs(volume)?;
    set_dir_access(volume, fs_group, mode)?;
    let dirs: BTreeSet<_> = mount_points.iter().flat_map(|path| path.ancestors()).collect();
    for dir in dirs.into_iter().map(|dir| volume.join(dir)).filter(|dir| !dir.exists()) {
        fs::create_dir(&dir)?;
        set_dir_access(&dir, fs_group, 0o755)?;
    }
    Ok(())
}

pub(super) fn write(volume: &Path, files: &[File], fs_group: Option<u32>) -> io::Result<()> {
    let paths = files.iter().map(|file| checked(&file.path)).collect::<io::Result<Vec<_>>>()?;
    let (record, fingerprint) = (volume.with_extension("written"), fingerprint(files, fs_group));
    if read_if_present(&record)?.as_ref() == Some(&fingerprint) {
        return Ok(());
    }
    replace(&record, &[])?;

    let version = jiff::Timestamp::now().strftime("..%Y_%m_%d_%H_%M_%S.%N").to_string();
    let dir = volume.join(&version);
    fs::create_dir(&dir)?;
    if let Err(error) = fill(&dir, files, &paths, fs_group) {
        fs::remove_dir_all(dir)?;
        return Err(error);
    }
    if volume.join(NEXT_DATA).is_symlink() {
        fs::remove_file(volume.join(NEXT_DATA))?;
    }
    symlink(&version, volume.join(NEXT_DATA))?;
    fs::rename(volume.join(NEXT_DATA), volume.join(DATA))?;

    relink(volume, &version, paths.iter().filter_map(|path| path.iter().next()).collect())?;
    replace(&record, &fingerprint)
}

fn checked(path: &str) -> io::Result<PathBuf> {
    let parts: Vec<_> = Path::new(path).components().filter(|part| *part != Component::CurDir).collect();
    let clean: PathBuf = parts.iter().collect();
    let plain = !parts.is_empty() && parts.iter().all(|part| matches!(part, Component::Normal(_)));
    if plain && !clean.as_os_str().as_encoded_bytes().starts_with(b"..") {
        return Ok(clean);
    }
    Err(invalid(format!("the path {path:?} must be relative, and neither hold nor begin with '..'")))
}

fn fingerprint(files: &[File], fs_group: Option<u32>) -> Vec<u8> {
    let mut hasher = Context::new(&SHA256);
    hasher.update(format!("{fs_group:?}").as_bytes());
    for file in files {
        hasher.update(&file.encode_length_delimited_to_vec());
    }
    hasher.finish().as_ref().to_owned()
}

fn fill(dir: &Path, files: &[File], paths: &[PathBuf], fs_group: Option<u32>) -> io::Result<()> {
    let parents: BTreeSet<_> = paths.iter().flat_map(|path| path.ancestors().skip(1)).chain([Path::new("")]).collect();
    for parent in parents {
        fs::create_dir_all(dir.join(parent))?;
        set_dir_access(&dir.join(parent), fs_group, 0o755)?;
    }
    for (file, path) in files.iter().zip(paths) {
        let (path, mode) = (dir.join(path), file.mode & 0o777 | if fs_group.is_some() { 0o440 } else { 0 });
        let written = fs::write(&path, &file.content).and_then(|()| set_access(&path, file.owner, fs_group, mode));
        written.map_err(|error| io::Error::new(error.kind(), format!("{:?}: {error}", file.path)))?;
    }
    Ok(())
}

/// Links the names that are wanted, and removes other links and versions. Mount points, and directories that sub-paths made, stay.
fn relink(volume: &Path, version: &str, names: BTreeSet<&OsStr>) -> io::Result<()> {
    for name in &names {
        match symlink(Path::new(DATA).join(name), volume.join(name)) {
            Err(error) if error.kind() != io::ErrorKind::AlreadyExists => return Err(error),
            _ => {}
        }
    }
    for entry in fs::read_dir(volume)? {
        let entry = entry?;
        let name = entry.file_name();
        if name == DATA || name == version || names.contains(name.as_os_str()) {
            continue;
        }
        if entry.file_type()?.is_symlink() {
            fs::remove_file(entry.path())?;
        } else if name.as_encoded_bytes().starts_with(b"..") {
            fs::remove_dir_all(entry.path())?;
        }
    }
    Ok(())
}
