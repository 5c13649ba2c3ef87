//! What outlives the agent.
//!
//! The run directory is memory-backed. It holds the spec and the whole record, and so serves a restart of the agent.
//! The state directory is on disk. It holds the part of the record that matters after a reboot, and never the spec.

pub(crate) mod record;
mod slots;
#[cfg(test)]
mod tests;

use std::fs::{File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;
use prost::Message;
use serde::{Deserialize, Serialize};
use vm_agent_proto::v1::PodSpec;

use self::record::Record;
use self::slots::{Slot, Slots};
use crate::blocking::blocking;
use crate::files::{create_passable_dir, open_private, read_if_present, replace};

const VERSION: u32 = 1;
const RECORD_FILE: &str = "pod.json";
const SPEC_FILE: &str = "spec.v1.pb";

#[derive(Debug, thiserror::Error)]
pub(crate) enum StateError {
    #[error("cannot use {}", .0.display())]
    Io(PathBuf, #[source] io::Error),
    #[error("another agent is using {}", .0.display())]
    InUse(PathBuf),
    #[error("the state in {} is damaged", .0.display())]
    Damaged(PathBuf),
    #[error("the state in {} has version {}, and this agent reads only version {VERSION}", .0.display(), .1)]
    Version(PathBuf, u32),
}

#[derive(Serialize, Deserialize)]
struct Stored<R> {
    version: u32,
    /// Tells which of two copies is newer.
    serial: u64,
    pod: R,
}

/// What an earlier agent left.
#[derive(Default)]
pub(crate) struct Recovered {
    pub record: Record,
    pub spec: Option<PodSpec>,
    /// The record is from before the instance last booted.
    pub rebooted: bool,
}

pub(crate) struct Store {
    run_dir: PathBuf,
    serial: u64,
    durable: Record,
    disk: Arc<Disk>,
    _lock: File,
}

/// The copy on disk.
pub(crate) struct Disk {
    dir: PathBuf,
    slots: Mutex<Slots>,
    unwritten: Mutex<Option<Vec<u8>>>,
}

impl Store {
    pub fn open(state_dir: &Path, run_dir: &Path) -> Result<(Self, Recovered), StateError> {
        create_passable_dir(state_dir).map_err(at(state_dir))?;
        create_passable_dir(run_dir).map_err(at(run_dir))?;
        let lock = open_private(&run_dir.join("agent.lock")).map_err(at(run_dir))?;
        lock.try_lock().map_err(|error| match error {
            TryLockError::WouldBlock => StateError::InUse(run_dir.to_owned()),
            TryLockError::Error(error) => at(run_dir)(error),
        })?;

        let (slots, on_disk) = open_disk(state_dir)?;
        let durable = on_disk.as_ref().map(|stored| stored.pod.clone()).unwrap_or_default();
        let in_memory = read_if_present(&run_dir.join(RECORD_FILE)).map_err(at(run_dir))?;
        let in_memory = in_memory.map(|json| parse(&json, run_dir)).transpose()?;
        let rebooted = in_memory.is_none() && on_disk.is_some();
        let newest = on_disk.into_iter().chain(in_memory).max_by_key(|stored| stored.serial);
        let (serial, record) = newest.map(|stored| (stored.serial, stored.pod)).unwrap_or_default();
        let spec = read_if_present(&run_dir.join(SPEC_FILE)).map_err(at(run_dir))?;
        let spec = spec.map(|bytes| PodSpec::decode(&*bytes)).transpose();
        let spec = spec.map_err(|_| StateError::Damaged(run_dir.to_owned()))?;

        let disk = Arc::new(Disk { dir: state_dir.to_owned(), slots: Mutex::new(slots), unwritten: Mutex::new(None) });
        let store = Self { run_dir: run_dir.to_owned(), serial, durable, disk, _lock: lock };
        Ok((store, Recovered { record, spec, rebooted }))
    }

    pub fn disk(&self) -> Arc<Disk> {
        self.disk.clone()
    }

    pub fn save_spec(&self, spec: &PodSpec) -> Result<(), StateError> {
        replace(&self.run_dir.join(SPEC_FILE), &spec.encode_to_vec()).map_err(at(&self.run_dir))
    }

    /// Writes the record to the run directory, and leaves its durable part for [`Disk::flush`] if that has changed.
    pub fn save(&mut self, record: &Record) -> Result<(), StateError> {
        let serial = self.serial + 1;
        let encode = |pod| serde_json::to_vec(&Stored { version: VERSION, serial, pod }).map_err(io::Error::from);
        let durable = record.durable();
        if durable != self.durable {
            *self.disk.unwritten.lock() = Some(encode(&durable).map_err(at(&self.disk.dir))?);
        }
        let saved = encode(record).and_then(|json| replace(&self.run_dir.join(RECORD_FILE), &json));
        (self.serial, self.durable) = (serial, durable);
        saved.map_err(at(&self.run_dir))
    }
}

impl Disk {
    pub fn is_behind(&self) -> bool {
        self.unwritten.lock().is_some()
    }

    /// Returns when all that was saved before the call is on disk. Callers that overlap share one write.
    pub async fn flush(self: Arc<Self>) -> Result<(), StateError> {
        let disk = self.clone();
        let written = blocking(move || {
            let mut slots = disk.slots.lock();
            let Some(line) = disk.unwritten.lock().take() else { return Ok(()) };
            slots.write(&line).inspect_err(|_| {
                disk.unwritten.lock().get_or_insert(line);
            })
        });
        written.await.map_err(at(&self.dir))
    }
}

fn open_disk(dir: &Path) -> Result<(Slots, Option<Stored<Record>>), StateError> {
    let (mut slots, held) = Slots::open(dir).map_err(at(dir))?;
    // One write at most can have been cut short. To guess "unclaimed" could give the instance to a second pod.
    if held == [Slot::Torn, Slot::Torn] || held == [Slot::Blank, Slot::Torn] {
        return Err(StateError::Damaged(dir.to_owned()));
    }
    let mut newest: Option<Stored<Record>> = None;
    for (index, slot) in held.iter().enumerate() {
        let Slot::Whole(json) = slot else { continue };
        let stored = parse(json, dir)?;
        if newest.as_ref().is_none_or(|other| other.serial < stored.serial) {
            slots.keep(index);
            newest = Some(stored);
        }
    }
    Ok((slots, newest))
}

fn parse(json: &[u8], dir: &Path) -> Result<Stored<Record>, StateError> {
    #[derive(Deserialize)]
    struct Header {
        version: u32,
    }
    let damaged = |_| StateError::Damaged(dir.to_owned());
    match serde_json::from_slice::<Header>(json).map_err(damaged)?.version {
        VERSION => serde_json::from_slice(json).map_err(damaged),
        other => Err(StateError::Version(dir.to_owned(), other)),
    }
}

fn at(dir: &Path) -> impl Fn(io::Error) -> StateError {
    move |error| StateError::Io(dir.to_owned(), error)
}
