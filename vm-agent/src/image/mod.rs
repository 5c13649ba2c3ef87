//! Pulls images from registries, and keeps their layers unpacked as overlayfs wants them.

mod auth;
mod digest;
mod disk;
mod download;
mod error;
mod layer;
mod manifest;
mod mirror;
mod prefetch;
mod pull;
mod registry;
mod source;
mod transport;
mod trust;

use std::io;
use std::path::Path;
use std::sync::Arc;

use image_reference::Reference;
use rustls::pki_types::CertificateDer;
use vm_agent_proto::v1::{self, PullPolicy};

use disk::Disk;
pub use disk::LocalImage;
pub use error::ImageError;
use error::{Failure, PullError};
pub use mirror::{Mirror, MirrorError};
use pull::{Puller, Purpose};
use transport::Transport;

use crate::blocking::blocking;
use crate::keyed_mutex::KeyedMutex;

/// The store's place in the state directory.
pub(crate) const DIR: &str = "images";

/// How registries are reached.
#[derive(Default)]
pub struct Registries {
    /// Tried in order, before their registries.
    pub mirrors: Vec<Mirror>,
    /// Certificates to trust beside the machine's own.
    pub trusted: Vec<CertificateDer<'static>>,
}

/// The images of one machine. Clones share them.
#[derive(Clone)]
pub struct ImageStore {
    puller: Arc<Puller>,
    /// Holds a pull's result for those who queued behind it.
    pulls: Arc<KeyedMutex<Option<Arc<LocalImage>>>>,
}

impl ImageStore {
    /// Opens the store in `dir`, and clears away what a crash left unfinished.
    ///
    /// # Errors
    /// If the directory cannot be created or cleaned.
    pub fn open(dir: &Path, Registries { mirrors, trusted }: Registries) -> io::Result<Self> {
        let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
        let puller = Puller::new(Disk::open(dir, &boot)?, mirrors, Transport::trusting(trusted));
        Ok(Self { puller: Arc::new(puller), pulls: Arc::default() })
    }

    /// The image, if it is on disk and its pull policy allows using that. `None` calls for [`Self::pull`].
    ///
    /// # Errors
    /// If the name is invalid, or the image is absent and its pull policy is `Never`.
    pub fn present(&self, image: &v1::Image) -> Result<Option<Arc<LocalImage>>, ImageError> {
        let reference = parse(image)?;
        match (image.pull_policy(), self.puller.disk.image(&reference)) {
            (PullPolicy::Always, _) => Ok(None),
            (PullPolicy::Never, None) => Err(Failure::NeverPull(image.reference.clone()).into()),
            (_, found) => Ok(found.map(Arc::new)),
        }
    }

    /// Asks the registry what the reference means now, and fetches what is missing.
    ///
    /// It is safe to cancel, and concurrent calls share their work. The image can be used at once,
    /// while it is still being written through to the disk.
    ///
    /// # Errors
    /// If the name is invalid, no server has a valid image for it, or the image cannot be stored.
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
    ///
    /// # Errors
    /// As [`Self::present`] and [`Self::pull`].
    pub async fn ensure(&self, image: &v1::Image) -> Result<Arc<LocalImage>, ImageError> {
        let image = match self.present(image)? {
            Some(present) => present,
            None => self.fetch(image).await?,
        };
        self.flush(image.clone()).await?;
        Ok(image)
    }

    /// Fetches the layers of these images in the background, as far as the disk has room, in place of those named
    /// before. Each must be named by its digest. That makes none of them [present](Self::present).
    pub fn prefetch(&self, images: Vec<v1::Image>) {
        let wanted = &self.puller.prefetched.wanted;
        wanted.send_replace(images.into_iter().filter_map(|it| Some((parse(&it).ok()?, it))).collect());
        if wanted.is_closed() {
            tokio::spawn(prefetch::run(Arc::downgrade(&self.puller), wanted.subscribe()));
        }
    }

    /// Gives up what was prefetched, apart from the repositories from which these images have yet to be pulled.
    pub fn keep_prefetched<'a>(&self, images: impl Iterator<Item = &'a v1::Image>) {
        let missing = images.filter(|image| matches!(self.present(image), Ok(None)));
        let missing: Vec<_> = missing.filter_map(|image| parse(image).ok()).collect();
        let is_needless = |image: &Reference| !missing.iter().any(|own| own.is_same_repository(image));
        prefetch::warn(self.puller.prefetched.give_up(&self.puller.disk, is_needless));
    }

    async fn fetch(&self, image: &v1::Image) -> Result<Arc<LocalImage>, ImageError> {
        let reference = parse(image)?;
        let mut outcome = self.pulls.lock(reference.to_string()).await;
        if let Some(pulled) = &*outcome {
            return Ok(pulled.clone());
        }
        let pulled = pull::pull(&self.puller, &reference, image, Purpose::Use).await;
        let pulled = pulled.map_err(|source| Failure::Pull { reference: reference.to_string(), source })?;
        Ok(outcome.insert(Arc::new(pulled)).clone())
    }

    async fn flush(&self, image: Arc<LocalImage>) -> Result<(), ImageError> {
        let (puller, reference) = (self.puller.clone(), image.reference.clone());
        let flushed = blocking(move || puller.disk.flush(&image)).await;
        Ok(flushed.map_err(|error| Failure::Pull { reference, source: PullError::Disk(error) })?)
    }
}

fn parse(image: &v1::Image) -> Result<Reference, Failure> {
    image.reference.parse().map_err(|why| Failure::InvalidName { reference: error::excerpt(&image.reference), why })
}
