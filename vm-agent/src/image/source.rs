//! Where one try of a pull gets its manifests and blobs.

use bytes::Bytes;
use image_reference::{Digest, Target};
use tokio::sync::mpsc;
use url::Url;
use vm_agent_proto::v1::ResolvedImage;

use super::digest::has_digest;
use super::download::Download;
use super::error::PullError;
use super::manifest::Descriptor;
use super::registry::Repository;
use super::transport::Transport;

pub(super) enum Source<'a> {
    Registry(Repository<'a>),
    /// The controller has read the manifests, and has had the blobs' URLs signed.
    Resolved(&'a Transport, &'a ResolvedImage),
}

impl Source<'_> {
    /// What the target means now, if that can be learned without fetching its manifest.
    pub(super) async fn digest_of(&self, target: &Target) -> Result<Option<Digest>, PullError> {
        match self {
            Self::Registry(repository) => repository.digest_of(target).await,
            Self::Resolved(..) => Ok(None),
        }
    }

    pub(super) async fn manifest(&self, target: &Target) -> Result<Vec<u8>, PullError> {
        let image = match self {
            Self::Registry(repository) => return repository.manifest(target).await,
            Self::Resolved(_, image) if !image.problem.is_empty() => {
                return Err(PullError::Protocol(image.problem.clone()));
            }
            Self::Resolved(_, image) => image,
        };
        let found = match target {
            Target::Tag(_) => image.manifests.first(),
            Target::Digest(digest) => image.manifests.iter().find(|manifest| has_digest(manifest, digest)),
        };
        found.map(|body| body.to_vec()).ok_or_else(|| PullError::Protocol(format!("it lacks the manifest {target}")))
    }

    pub(super) async fn config(&self, config: &Descriptor) -> Result<Vec<u8>, PullError> {
        let url = self.url(config)?;
        match self {
            Self::Registry(repository) => repository.config(&url, config).await,
            Self::Resolved(transport, _) => Repository::new(transport, &url, "", None).config(&url, config).await,
        }
    }

    pub(super) async fn download(&self, blob: &Descriptor, chunks: mpsc::Sender<Bytes>) -> Result<Download, PullError> {
        let url = self.url(blob)?;
        match self {
            Self::Registry(repository) => repository.download(&url, blob, chunks).await,
            Self::Resolved(transport, _) => {
                Repository::new(transport, &url, "", None).download(&url, blob, chunks).await
            }
        }
    }

    fn url(&self, blob: &Descriptor) -> Result<Url, PullError> {
        let digest = blob.digest.to_string();
        let url = match self {
            Self::Registry(repository) => Some(repository.blob_url(blob)),
            Self::Resolved(_, image) => {
                image.blobs.iter().find(|it| it.digest == digest).and_then(|it| it.url.parse().ok())
            }
        };
        url.ok_or_else(|| PullError::Protocol(format!("the controller sent no URL for {digest}")))
    }
}
