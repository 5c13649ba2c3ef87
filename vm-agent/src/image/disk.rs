//! The store's directory.
//!
//! ```text
//! v1/boot              the boot in which the store was last opened
//! v1/drafts/N/         layers being unpacked
//! v1/layers/KEY/       whole layers
//! v1/flushed/KEY       says that the layer has reached the disk
//! v1/images/HASH.json  what one reference means
//! v1/prefetched/HASH   the layers of an image that no pod has asked for
//! ```
//!
//! A layer appears by a rename, which is all that a crash of the agent calls for. A pod does not wait for
//! the disk, so after a reboot only the layers that are known to be flushed are kept.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};

use image_reference::{Digest, Reference};
use oci_spec::image::Config;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::digest::sha256;
use crate::files::{create_private_dir, ignore_missing, read_if_present, replace};

/// Up to this many files are flushed one by one, which does not wait for what others have written.
const MAX_SINGLE_FLUSHES: usize = 64;

/// An image on disk.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct LocalImage {
    /// The reference in full, such as `docker.io/library/busybox:1`.
    pub reference: String,
    /// `repository@digest`.
    pub id: String,
    /// The layers' directories, the lowest first. There is at least one, and none is repeated.
    pub layers: Vec<PathBuf>,
    /// How the image wants to be run.
    pub config: oci_spec::image::Config,
    /// The size of its layers as the registry holds them, in bytes.
    pub size: u64,
}

/// Names a layer together with all those below it, from which it inherits. Short, as mount options are scarce.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) struct LayerKey(pub String);

impl LayerKey {
    pub(super) fn chain<'a>(digests: impl Iterator<Item = &'a Digest>) -> Vec<Self> {
        let next = |below: &mut String, digest| {
            *below = sha256(format!("{below} {digest}").as_bytes()).hex()[..32].to_owned();
            Some(Self(below.clone()))
        };
        digests.scan(String::new(), next).collect()
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Record {
    pub(super) id: String,
    pub(super) layers: Vec<LayerKey>,
    pub(super) config: Config,
    pub(super) size: u64,
}

pub(super) struct Disk {
    root: PathBuf,
    staging_count: AtomicU64,
    saving: Mutex<()>,
}

impl Disk {
    pub(super) fn open(dir: &Path, boot: &str) -> io::Result<Self> {
        let root = std::path::absolute(dir)?.join("v1");
        // Private, because layers hold setuid programs and devices.
        create_private_dir(&root)?;
        if root.join("drafts").exists() {
            fs::remove_dir_all(root.join("drafts"))?;
        }
        for name in ["drafts", "layers", "flushed", "images", "prefetched"] {
            fs::create_dir_all(root.join(name))?;
        }
        if read_if_present(&root.join("boot"))?.as_deref() != Some(boot.as_bytes()) {
            for layer in fs::read_dir(root.join("layers"))? {
                let layer = layer?;
                if !root.join("flushed").join(layer.file_name()).exists() {
                    fs::remove_dir_all(layer.path())?;
                }
            }
            replace(&root.join("boot"), boot.as_bytes())?;
        }
        Ok(Self { root, staging_count: AtomicU64::new(0), saving: Mutex::new(()) })
    }

    pub(super) fn layer(&self, key: &LayerKey) -> PathBuf {
        self.root.join("layers").join(&key.0)
    }

    /// For an image that has no layers, as overlayfs needs one.
    pub(super) fn empty_layer(&self) -> io::Result<LayerKey> {
        let key = LayerKey("empty".into());
        fs::create_dir_all(self.layer(&key))?;
        Ok(key)
    }

    pub(super) fn stage(&self) -> io::Result<StagingDir> {
        let path = self.root.join("drafts").join(self.staging_count.fetch_add(1, Ordering::Relaxed).to_string());
        fs::create_dir(&path)?;
        Ok(StagingDir(path))
    }

    pub(super) fn prefetched_dir(&self) -> PathBuf {
        self.root.join("prefetched")
    }

    pub(super) fn recorded_layers(&self) -> io::Result<Vec<LayerKey>> {
        let read = |file: fs::DirEntry| serde_json::from_slice::<Record>(&fs::read(file.path()).ok()?).ok();
        Ok(fs::read_dir(self.root.join("images"))?.flatten().filter_map(read).flat_map(|it| it.layers).collect())
    }

    /// It is gone at once, and its files go in the background.
    pub(super) fn remove_layer(&self, key: &LayerKey) -> io::Result<()> {
        ignore_missing(fs::remove_file(self.root.join("flushed").join(&key.0)))?;
        ignore_missing(fs::rename(self.layer(key), self.stage()?.path()))
    }

    /// A record that is damaged, or that has lost a layer, counts as none: the next pull repairs it.
    pub(super) fn record(&self, reference: &Reference) -> Option<Record> {
        let record: Record = serde_json::from_slice(&fs::read(self.record_path(&reference.to_string())).ok()?).ok()?;
        record.layers.iter().all(|key| self.layer(key).is_dir()).then_some(record)
    }

    pub(super) fn image(&self, reference: &Reference) -> Option<LocalImage> {
        self.record(reference).map(|record| self.describe(reference, record))
    }

    /// Files the record under the reference and under its digest.
    pub(super) fn save(&self, reference: &Reference, record: Record) -> io::Result<LocalImage> {
        let content = serde_json::to_vec(&record)?;
        let _guard = self.saving.lock();
        for path in [self.record_path(&record.id), self.record_path(&reference.to_string())] {
            if read_if_present(&path)?.as_ref() != Some(&content) {
                replace(&path, &content)?;
            }
        }
        Ok(self.describe(reference, record))
    }

    /// Makes the image survive a power cut.
    pub(super) fn flush(&self, image: &LocalImage) -> io::Result<()> {
        let marker = |layer: &Path| self.root.join("flushed").join(layer.file_name().unwrap_or_default());
        let pending: Vec<_> = image.layers.iter().filter(|layer| !marker(layer).exists()).cloned().collect();
        if flush_few(pending.clone()).is_none() {
            flush_file_system(&self.root)?;
        }
        flush(&self.root.join("layers"))?;
        for layer in &pending {
            File::create(marker(layer))?;
        }
        let records = [&image.id, &image.reference].map(|name| self.record_path(name));
        let dirs = ["flushed", "images", "."].map(|name| self.root.join(name));
        records.iter().chain(&dirs).try_for_each(|path| flush(path))
    }

    pub(super) fn describe(&self, reference: &Reference, Record { id, layers, config, size }: Record) -> LocalImage {
        let layers = layers.iter().map(|key| self.layer(key)).collect();
        LocalImage { reference: reference.to_string(), id, layers, config, size }
    }

    fn record_path(&self, reference: &str) -> PathBuf {
        self.root.join("images").join(format!("{}.json", sha256(reference.as_bytes()).hex()))
    }
}

fn flush(path: &Path) -> io::Result<()> {
    File::open(path)?.sync_all()
}

/// Flushes the directories and all in them, unless that is too much or fails.
fn flush_few(mut paths: Vec<PathBuf>) -> Option<()> {
    let mut next = 0;
    while let Some(path) = paths.get(next).cloned() {
        next += 1;
        for entry in path.is_dir().then(|| fs::read_dir(&path)).transpose().ok()?.into_iter().flatten() {
            let entry = entry.ok()?;
            let kind = entry.file_type().ok()?;
            if kind.is_dir() || kind.is_file() {
                paths.push(entry.path());
            }
            if paths.len() > MAX_SINGLE_FLUSHES {
                return None;
            }
        }
    }
    paths.iter().try_for_each(|path| flush(path)).ok()
}

fn flush_file_system(path: &Path) -> io::Result<()> {
    let dir = File::open(path)?;
    #[cfg(target_os = "linux")]
    rustix::fs::syncfs(&dir)?;
    #[cfg(not(target_os = "linux"))]
    rustix::fs::sync();
    dir.sync_all()
}

/// A directory that is removed unless it is committed.
pub(super) struct StagingDir(PathBuf);

impl StagingDir {
    pub(super) fn path(&self) -> &Path {
        &self.0
    }

    pub(super) fn commit(self, layer: &Path) -> io::Result<()> {
        fs::rename(&self.0, layer)
    }
}

impl Drop for StagingDir {
    fn drop(&mut self) {
        // A layer can have a hundred thousand files, and this may be the thread that answers probes and pings.
        // After a commit there is nothing to remove. What cannot be removed now goes when the store is next opened.
        let path = std::mem::take(&mut self.0);
        std::thread::Builder::new().spawn(|| fs::remove_dir_all(path)).ok();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn store(disk: &Disk, name: &str) -> (Reference, LocalImage) {
        let (reference, digest): (Reference, _) = (name.parse().unwrap(), sha256(name.as_bytes()));
        let layers = LayerKey::chain([&digest].into_iter());
        disk.stage().unwrap().commit(&disk.layer(&layers[0])).unwrap();
        let record = Record { id: reference.pinned(digest).to_string(), layers, config: Config::default(), size: 1 };
        let image = disk.save(&reference, record).unwrap();
        (reference, image)
    }

    #[test]
    fn a_restart_keeps_every_image_and_a_reboot_those_that_were_flushed() {
        let dir = tempfile::tempdir().unwrap();
        let disk = Disk::open(dir.path(), "first").unwrap();
        let ((safe, safe_image), (fresh, fresh_image)) = (store(&disk, "safe"), store(&disk, "fresh"));
        disk.flush(&safe_image).unwrap();
        let staging = std::mem::ManuallyDrop::new(disk.stage().unwrap());

        let disk = Disk::open(dir.path(), "first").unwrap();
        assert_eq!(disk.image(&fresh), Some(fresh_image));
        assert!(!staging.path().exists());

        let disk = Disk::open(dir.path(), "second").unwrap();
        assert_eq!((disk.image(&safe), disk.image(&fresh)), (Some(safe_image), None));
    }

    #[test]
    fn version_1_is_read() {
        let dir = tempfile::tempdir().unwrap();
        let v1 = dir.path().join("v1");
        for name in ["layers/0a", "flushed", "images"] {
            fs::create_dir_all(v1.join(name)).unwrap();
        }
        fs::write(v1.join("flushed/0a"), "").unwrap();
        let record = r#"{"id":"a.test/b@sha256:1","layers":["0a"],"config":{"Cmd":["sh"]},"size":7}"#;
        fs::write(v1.join("images/f2ecee3f4e2386eea9770c6f7ce5af9a3ede8116b44993eb37c428c9825d282e.json"), record)
            .unwrap();

        let image = Disk::open(dir.path(), "boot").unwrap().image(&"a.test/b:1".parse().unwrap()).unwrap();
        assert_eq!((image.id.as_str(), image.size, image.layers), ("a.test/b@sha256:1", 7, vec![v1.join("layers/0a")]));
        assert_eq!(image.config.cmd(), &Some(vec!["sh".to_owned()]));
    }
}
