//! Where a log's files are. As under a kubelet, a full one is renamed to `NAME.TIME`, and a new one takes its name.

use std::fs::{self, DirBuilder};
use std::io;
use std::os::unix::fs::{DirBuilderExt, symlink};
use std::path::{Path, PathBuf};

use vm_agent_proto::v1::PodSpec;

use super::version_1;
use crate::files::{if_present, ignore_missing};

/// In a run's directory: the file that is being written, or a link to it.
const OUTPUT: &str = "output.log";
/// A link to its link in `containers`.
const CONTAINER_LINK: &str = "container-link";
const MAX_STEM_BYTES: usize = 251;

pub(super) fn current(dir: &Path) -> PathBuf {
    fs::read_link(dir.join(OUTPUT)).unwrap_or_else(|_| dir.join(OUTPUT))
}

/// Oldest first.
pub(super) fn rotated(current: &Path) -> io::Result<Vec<PathBuf>> {
    let prefix = format!("{}.", current.file_name().unwrap_or_default().display());
    listed(current.parent().unwrap_or(current), |name| name.strip_prefix(&prefix).map(str::to_owned))
}

pub(super) fn of_version_1(dir: &Path) -> io::Result<Vec<PathBuf>> {
    listed(dir, version_1::file_number)
}

fn listed<K: Ord>(dir: &Path, key: impl Fn(&str) -> Option<K>) -> io::Result<Vec<PathBuf>> {
    let mut found = Vec::new();
    for entry in if_present(fs::read_dir(dir))?.into_iter().flatten() {
        let entry = entry?;
        found.extend(entry.file_name().to_str().and_then(&key).map(|key| (key, entry.path())));
    }
    found.sort();
    Ok(found.into_iter().map(|(_, path)| path).collect())
}

/// Has a run's log written below `root`, in `pods` with a link in `containers`, where a node's log agent looks.
pub(crate) fn place_as_kubelet(
    dir: &Path,
    root: &Path,
    pod: &PodSpec,
    (container, attempt): (&str, u32),
    container_id: &str,
) -> io::Result<()> {
    let [namespace, name, uid] = [&pod.namespace, &pod.name, &pod.uid].map(|text| text.replace('/', "-"));
    let short = |text: &str, most: usize| text[..text.floor_char_boundary(most)].to_owned();
    let of_pod = short(&format!("{namespace}_{name}"), MAX_STEM_BYTES.saturating_sub(uid.len()));
    let (logs, links) = (root.join("pods").join(format!("{of_pod}_{uid}")).join(container), root.join("containers"));
    [&logs, &links].into_iter().try_for_each(|dir| DirBuilder::new().recursive(true).mode(0o755).create(dir))?;
    let file = logs.join(format!("{attempt}.log"));
    let link = links.join(short(&format!("{name}_{namespace}_{container}-{container_id}"), MAX_STEM_BYTES) + ".log");
    symlink(&file, dir.join(OUTPUT))?;
    symlink(&link, dir.join(CONTAINER_LINK))?;
    // A log agent may pass over a link that leads nowhere, and not look again.
    super::writer::open(&file)?;
    ignore_missing(fs::remove_file(&link))?;
    symlink(file, link)
}

fn files_elsewhere(dir: &Path) -> Vec<PathBuf> {
    let Ok(current) = fs::read_link(dir.join(OUTPUT)) else { return Vec::new() };
    rotated(&current).unwrap_or_default().into_iter().chain([current]).collect()
}

/// How much of a run's log is outside its directory.
pub(crate) fn bytes_elsewhere(dir: &Path) -> u64 {
    files_elsewhere(dir).iter().filter_map(|file| file.metadata().ok()).map(|found| found.len()).sum()
}

pub(crate) fn remove_elsewhere(dir: &Path) -> io::Result<()> {
    let mut all = fs::read_link(dir.join(CONTAINER_LINK)).into_iter().chain(files_elsewhere(dir));
    all.try_for_each(|file| ignore_missing(fs::remove_file(file)))
}
