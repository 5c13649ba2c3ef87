//! A small in-memory image registry, and a builder of images to put in it.
//!
//! ```no_run
//! # async fn example() -> anyhow::Result<()> {
//! use testkit::registry::{Image, Layer, Registry};
//!
//! let registry = Registry::with_standard_images()?;
//! let greeter = Image::busybox()?.layer(Layer::new().file("motd", 0o644, "hello")).cmd(["cat", "/motd"]);
//! registry.push("greeter", "1", &greeter);
//! registry.serve(tokio::net::TcpListener::bind("127.0.0.1:0").await?).await?;
//! # Ok(()) }
//! ```

mod image;
mod layer;
mod server;
mod standard;

use std::collections::BTreeMap;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::net::TcpListener;

pub use image::{Blob, Format, Image};
pub use layer::{Compression, Layer};
pub(crate) use server::serve_connection;

/// The registry's name in image references. Agents find it through a mirror.
pub const HOST: &str = "sandbox.test";

/// Its name as the simulated account's ECR registry.
pub const ECR_HOST: &str = "123456789012.dkr.ecr.us-east-1.amazonaws.com";

/// The user who may read the repositories below `private/`.
pub const USERNAME: &str = "sandbox";

/// The password of [`USERNAME`].
pub const PASSWORD: &str = "sandbox-password";
/// The password inside the token that ECR's `GetAuthorizationToken` returns. The user is `AWS`.
pub const ECR_PASSWORD: &str = "simulated-ecr-password";

/// How a client proves that it may read a repository below `private/`. All others are open.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Auth {
    /// It trades its password for a token, as on most public registries.
    #[default]
    Bearer,
    /// It sends its password with each request, as on ECR.
    Basic,
}

/// A way for one request for a blob to go wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Fault {
    /// Answer 503.
    Unavailable,
    /// Answer 429, and ask for a pause of one second.
    Throttled,
    /// Send half of the blob and drop the connection.
    Cut,
    /// Send the blob with one byte changed.
    Corrupt,
}

/// How blobs are sent.
#[derive(Clone, Copy, Debug, Default)]
pub struct Link {
    /// For each connection.
    pub bytes_per_second: Option<std::num::NonZeroU64>,
    /// Answers a request for a range with the whole blob, as some registries do.
    pub ignores_ranges: bool,
}

#[derive(Default)]
struct Repository {
    /// By tag and by digest.
    manifests: BTreeMap<String, Blob>,
    blobs: BTreeMap<String, Bytes>,
    pulls: u64,
    manifest_downloads: u64,
    downloads: u64,
}

#[derive(Default)]
struct State {
    auth: Auth,
    link: Link,
    storage: Option<SocketAddr>,
    repositories: BTreeMap<String, Repository>,
    faults: BTreeMap<String, Fault>,
}

/// Serves images by the OCI distribution protocol, over plain HTTP. Clones share their content.
#[derive(Clone, Default)]
pub struct Registry {
    state: Arc<Mutex<State>>,
}

impl Registry {
    /// An empty registry.
    pub fn new() -> Self {
        Self::default()
    }

    /// Chooses how private repositories are guarded.
    pub fn set_auth(&self, auth: Auth) {
        self.state.lock().auth = auth;
    }

    /// Changes how blobs are sent.
    pub fn set_link(&self, link: Link) {
        self.state.lock().link = link;
    }

    /// Redirects requests for blobs to signed URLs at `storage`, where a clone of this registry must be served.
    /// As on S3, such a URL is refused if credentials come with it.
    pub fn redirect_blobs(&self, storage: SocketAddr) {
        self.state.lock().storage = Some(storage);
    }

    /// Stores an image, moves the tag to it, and returns its digest.
    pub fn push(&self, repository: &str, tag: &str, image: &Image) -> String {
        let manifest = self.store(repository, image);
        self.push_manifest(repository, tag, manifest)
    }

    /// Stores one image for each platform under an index, and returns the index's digest.
    pub fn push_index(&self, repository: &str, tag: &str, images: &[Image]) -> String {
        for image in images {
            self.store(repository, image);
        }
        self.push_manifest(repository, tag, Image::index(images))
    }

    /// Stores any bytes as a manifest, sound or not, and returns their digest.
    pub fn push_manifest(&self, repository: &str, tag: &str, manifest: Blob) -> String {
        let digest = manifest.digest.clone();
        let mut state = self.state.lock();
        let manifests = &mut state.repositories.entry(repository.to_owned()).or_default().manifests;
        manifests.extend([(digest.clone(), manifest.clone()), (tag.to_owned(), manifest)]);
        digest
    }

    /// How often a manifest of the repository was asked for by tag, with HEAD or GET.
    pub fn pulls(&self, repository: &str) -> u64 {
        self.state.lock().repositories.get(repository).map_or(0, |repository| repository.pulls)
    }

    /// How often a manifest of the repository was asked for with GET, which is what Docker Hub counts.
    pub fn manifest_downloads(&self, repository: &str) -> u64 {
        self.state.lock().repositories.get(repository).map_or(0, |repository| repository.manifest_downloads)
    }

    /// How often a layer or configuration of the repository was asked for.
    pub fn downloads(&self, repository: &str) -> u64 {
        self.state.lock().repositories.get(repository).map_or(0, |repository| repository.downloads)
    }

    /// Spoils the next request for the blob with this digest.
    pub fn fail_once(&self, digest: &str, fault: Fault) {
        self.state.lock().faults.insert(digest.to_owned(), fault);
    }

    /// A manifest or an index, by tag or by digest.
    pub(crate) fn manifest(&self, repository: &str, reference: &str) -> Option<Blob> {
        self.state.lock().repositories.get(repository)?.manifests.get(reference).cloned()
    }

    /// A URL that opens one blob with no login, if this registry is served at `address`.
    pub(crate) fn signed_url(address: SocketAddr, repository: &str, digest: &str) -> String {
        format!("http://{address}/storage/{repository}/{digest}?{}", server::SIGNATURE)
    }

    /// Answers on the listener until the future is dropped.
    ///
    /// # Errors
    /// If the listener fails.
    pub async fn serve(self, listener: TcpListener) -> io::Result<()> {
        server::serve(self, listener).await
    }

    fn store(&self, repository: &str, image: &Image) -> Blob {
        let manifest = image.manifest();
        let blobs = image.blobs();
        let mut state = self.state.lock();
        let repository = state.repositories.entry(repository.to_owned()).or_default();
        repository.blobs.extend(blobs.into_iter().map(|blob| (blob.digest, blob.bytes)));
        repository.manifests.insert(manifest.digest.clone(), manifest.clone());
        manifest
    }
}
