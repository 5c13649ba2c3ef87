//! Layers that a pool's member fetches in case its pod wants them. They give way to whatever that pod needs.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::sync::Weak;
use std::{fs, io};

use futures::FutureExt;
use image_reference::Reference;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use vm_agent_proto::v1::Image;

use super::digest::sha256;
use super::disk::{Disk, LayerKey, StagingDir};
use super::pull::{Puller, Purpose, pull};
use crate::error_chain::error_chain;
use crate::files::{ignore_missing, replace};

/// What prefetching leaves free on the disk.
const RESERVED_BYTES: u64 = 1 << 30;
/// Few images grow more than this when they are unpacked.
const USUAL_GROWTH: u64 = 3;

/// One file of the directory.
#[derive(Serialize, Deserialize)]
struct Entry {
    reference: String,
    layers: Vec<LayerKey>,
}

#[derive(Default)]
pub(super) struct Prefetched {
    /// What [`run`] should fetch.
    pub wanted: watch::Sender<Vec<(Reference, Image)>>,
    /// The layers of every real pull since the agent started, as those that are under way have no record yet.
    in_use: Mutex<HashSet<LayerKey>>,
}

impl Prefetched {
    /// Notes the layers before any is fetched, and returns how many bytes they may take.
    pub fn begin(&self, disk: &Disk, image: &Reference, layers: &[LayerKey], compressed_bytes: u64) -> io::Result<u64> {
        let space = rustix::fs::statvfs(disk.prefetched_dir())?;
        let room = space.f_bavail.saturating_mul(space.f_frsize).saturating_sub(RESERVED_BYTES);
        let is_there = layers.iter().all(|key| disk.layer(key).is_dir());
        if !is_there && room < compressed_bytes.saturating_mul(USUAL_GROWTH) {
            return Err(io::ErrorKind::StorageFull.into());
        }
        let entry = Entry { reference: image.to_string(), layers: layers.to_vec() };
        let _in_use = self.in_use.lock();
        replace(&entry_path(disk, image), &serde_json::to_vec(&entry)?)?;
        Ok(room)
    }

    /// Puts a layer in place, unless its image was given up meanwhile: then those below it may be gone.
    pub fn commit(&self, disk: &Disk, image: &Reference, staging: StagingDir, layer: &Path) -> io::Result<()> {
        let _in_use = self.in_use.lock();
        fs::metadata(entry_path(disk, image))?;
        staging.commit(layer)
    }

    /// Now that it is known which image of the repository is needed, its others go.
    pub fn take_into_use(&self, disk: &Disk, image: &Reference, layers: &[LayerKey]) -> io::Result<()> {
        self.in_use.lock().extend(layers.iter().cloned());
        self.give_up(disk, |own| own.is_same_repository(image) && own != image)
    }

    /// Stops fetching these images, and discards them.
    pub fn give_up(&self, disk: &Disk, goes: impl Fn(&Reference) -> bool) -> io::Result<()> {
        self.wanted.send_if_modified(|all| all.extract_if(.., |(image, _)| goes(image)).count() > 0);
        self.discard(disk, goes)
    }

    /// Removes these images' layers, apart from those that another image has.
    fn discard(&self, disk: &Disk, goes: impl Fn(&Reference) -> bool) -> io::Result<()> {
        let in_use = self.in_use.lock();
        let read = |file: fs::DirEntry| Some((file.path(), serde_json::from_slice(&fs::read(file.path()).ok()?).ok()?));
        let entries = fs::read_dir(disk.prefetched_dir())?.flatten().filter_map(read);
        let (going, staying): (Vec<(PathBuf, Entry)>, _) =
            entries.partition(|(_, entry): &(_, Entry)| entry.reference.parse().is_ok_and(|it| goes(&it)));
        if going.is_empty() {
            return Ok(());
        }
        let mut needed: HashSet<_> = staying.into_iter().flat_map(|(_, entry)| entry.layers).collect();
        needed.extend(disk.recorded_layers()?);
        for (file, Entry { layers, .. }) in going {
            let mut unneeded = layers.iter().filter(|key| !needed.contains(key) && !in_use.contains(key));
            unneeded.try_for_each(|key| disk.remove_layer(key))?;
            ignore_missing(fs::remove_file(file))?;
        }
        Ok(())
    }
}

fn entry_path(disk: &Disk, image: &Reference) -> PathBuf {
    disk.prefetched_dir().join(sha256(image.to_string().as_bytes()).hex())
}

/// A layer's part of the room: by its size, and a little for each, as small layers may grow the most.
pub(super) fn share(room: u64, layer_bytes: u64, image_bytes: u64, layers: usize) -> u64 {
    let by_size = u128::from(room / 10 * 9) * u128::from(layer_bytes) / u128::from(image_bytes.max(1));
    u64::try_from(by_size).unwrap_or(0) + room / 10 / layers.max(1) as u64
}

/// Tries each wanted image once, one at a time and the first first.
pub(super) async fn run(puller: Weak<Puller>, mut wanted: watch::Receiver<Vec<(Reference, Image)>>) {
    let mut tried = Vec::new();
    while let Some(puller) = puller.upgrade() {
        let all = wanted.borrow_and_update().clone();
        let is_in = |all: &[(Reference, Image)], image: &Reference| all.iter().any(|(own, _)| own == image);
        tried.retain(|image| is_in(&all, image));
        let Some((reference, image)) = all.iter().find(|(reference, _)| !tried.contains(reference)) else {
            // Only now, so that a new tag takes over the layers that it shares with the old one.
            warn(puller.prefetched.discard(&puller.disk, |image| !is_in(&all, image)));
            drop(puller);
            wanted.changed().await.ok();
            continue;
        };
        let is_needless = |image: &Reference| !all.iter().any(|(own, _)| own.is_same_repository(image));
        warn(puller.prefetched.discard(&puller.disk, is_needless));
        let pulled = tokio::select! {
            pulled = pull(&puller, reference, image, Purpose::Prefetch) => pulled,
            () = wanted.wait_for(|all| !is_in(all, reference)).map(drop) => continue,
        };
        if let Err(error) = pulled {
            tracing::info!(error = error_chain(&error), "cannot prefetch {reference}");
            warn(puller.prefetched.discard(&puller.disk, |image| image == reference));
        }
        tried.push(reference.clone());
    }
}

pub(super) fn warn(discarded: io::Result<()>) {
    if let Err(error) = discarded {
        tracing::warn!(%error, "cannot remove prefetched layers");
    }
}
