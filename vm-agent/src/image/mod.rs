//! Pulls images from registries, and keeps their layers unpacked as overlayfs wants them.

mod auth;
mod digest;
mod disk;
mod error;
mod layer;
mod manifest;
mod mirror;
mod pull;
mod reference;
mod registry;
mod source;
mod transport;

use std::collections::HashMap;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::{OwnedMutexGuard, Semaphore};
use vm_agent_proto::v1::{self, PullPolicy};

use disk::Disk;
pub use error::ImageError;
use error::{Failure, PullError};
pub(crate) use layer::{lacks_privilege, needs_userxattr};
pub use mirror::{Mirror, MirrorError};
use reference::Reference;
use transport::Transport;

/// How many layers are fetched and unpacked at once, over all pulls.
const PARALLEL_LAYERS: usize = 6;

/// An image on disk.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct LocalImage {
    /// The reference in full, such as `docker.io/library/busybox:1`.
    pub reference: String,
    /// `repository@digest`.
    pub id: String,
    /// The layers' folders, the lowest first. There is at least one, and none is repeated.
    pub layers: Vec<PathBuf>,
    /// How the image wants to be run.
    pub config: oci_spec::image::Config,
    /// The size of its layers as the registry holds them, in bytes.
    pub size: u64,
}

/// The images of one machine. Clones share them.
#[derive(Clone)]
pub struct ImageStore {
    shared: Arc<Shared>,
}

struct Shared {
    disk: Disk,
    mirrors: Vec<Mirror>,
    transport: Transport,
    downloads: Semaphore,
    /// Holds a pull's result for those who queued behind it.
    pulls: Turns<Option<Arc<LocalImage>>>,
    layers: Turns<()>,
}

impl ImageStore {
    /// Opens the store in `folder`, and clears away what a crash left unfinished.
    pub fn open(folder: &Path, mirrors: Vec<Mirror>) -> io::Result<Self> {
        let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
        let shared = Shared {
            disk: Disk::open(folder, &boot)?,
            mirrors,
            transport: Transport::default(),
            downloads: Semaphore::new(PARALLEL_LAYERS),
            pulls: Turns::default(),
            layers: Turns::default(),
        };
        Ok(Self { shared: Arc::new(shared) })
    }

    /// The image, if it is on disk and its pull policy allows using that. `None` calls for [`Self::pull`].
    pub fn present(&self, image: &v1::Image) -> Result<Option<Arc<LocalImage>>, ImageError> {
        let reference = parse(image)?;
        match (image.pull_policy(), self.shared.disk.image(&reference)) {
            (PullPolicy::Always, _) => Ok(None),
            (PullPolicy::Never, None) => Err(Failure::NeverPull(image.reference.clone()).into()),
            (_, found) => Ok(found.map(Arc::new)),
        }
    }

    /// Asks the registry what the reference means now, and fetches what is missing.
    ///
    /// It is safe to cancel, and concurrent calls share their work. The image can be used at once,
    /// while it is still being written through to the disk.
    pub async fn pull(&self, image: &v1::Image) -> Result<Arc<LocalImage>, ImageError> {
        let pulled = self.fetch(image).await?;
        let (store, image) = (self.clone(), pulled.clone());
        tokio::spawn(async move {
            if let Err(error) = store.flush(image).await {
                tracing::warn!(error = error.cause().message, "a reboot will lose an image");
            }
        });
        Ok(pulled)
    }

    /// Pulls the image if its policy says so, and returns once it would survive a power cut.
    pub async fn ensure(&self, image: &v1::Image) -> Result<Arc<LocalImage>, ImageError> {
        let image = match self.present(image)? {
            Some(present) => present,
            None => self.fetch(image).await?,
        };
        self.flush(image.clone()).await?;
        Ok(image)
    }

    async fn fetch(&self, image: &v1::Image) -> Result<Arc<LocalImage>, ImageError> {
        let reference = parse(image)?;
        let mut outcome = self.shared.pulls.take(reference.to_string()).await;
        if let Some(pulled) = &*outcome {
            return Ok(pulled.clone());
        }
        let pulled = pull::pull(&self.shared, &reference, image).await;
        let pulled = pulled.map_err(|source| Failure::Pull { reference: reference.to_string(), source })?;
        Ok(outcome.insert(Arc::new(pulled)).clone())
    }

    async fn flush(&self, image: Arc<LocalImage>) -> Result<(), ImageError> {
        let (shared, reference) = (self.shared.clone(), image.reference.clone());
        let flushed = blocking(move || shared.disk.flush(&image)).await;
        Ok(flushed.map_err(|error| Failure::Pull { reference, source: PullError::Disk(error) })?)
    }
}

fn parse(image: &v1::Image) -> Result<Reference, Failure> {
    image.reference.parse().map_err(|why| Failure::InvalidName { reference: error::excerpt(&image.reference), why })
}

/// Starts work on a thread at once, and returns a future of its result.
fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> impl Future<Output = io::Result<T>> {
    let task = tokio::task::spawn_blocking(work);
    async { task.await? }
}

/// One lock for each key. Its value lasts only while someone holds it or waits for it.
#[derive(Default)]
struct Turns<T>(Mutex<HashMap<String, Weak<tokio::sync::Mutex<T>>>>);

impl<T: Default> Turns<T> {
    async fn take(&self, key: String) -> OwnedMutexGuard<T> {
        let lock = {
            let mut locks = self.0.lock();
            locks.retain(|_, lock| lock.strong_count() > 0);
            let lock = locks.get(&key).and_then(Weak::upgrade).unwrap_or_default();
            locks.insert(key, Arc::downgrade(&lock));
            lock
        };
        lock.lock_owned().await
    }
}
