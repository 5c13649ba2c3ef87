//! One pull, from a reference to unpacked layers.

use std::io;
use std::sync::Arc;

use futures::TryStreamExt;
use futures::stream::FuturesOrdered;
use tokio::sync::{OwnedMutexGuard, mpsc};
use tokio_stream::StreamExt;
use tokio_stream::wrappers::ReceiverStream;
use tokio_util::io::{StreamReader, SyncIoBridge};
use vm_agent_proto::v1::Image;

use super::digest::Digest;
use super::disk::{Draft, LayerKey, Record};
use super::error::PullError;
use super::layer::{self, Limits};
use super::manifest::{self, ARCHITECTURE, Descriptor, Document, Manifest};
use super::mirror::{self, Server};
use super::reference::{Reference, Target};
use super::registry::{Download, Repository};
use super::source::Source;
use super::{LocalImage, Shared, blocking};

const MAX_INDEX_DEPTH: usize = 4;
/// How many chunks may wait between the network and the disk, for each layer.
const CHUNKS_IN_FLIGHT: usize = 16;

/// Tries each server with each of its logins, and then what the controller has resolved. If none serves the image, it
/// reports the controller's failure, or else the first.
pub(super) async fn pull(shared: &Arc<Shared>, reference: &Reference, image: &Image) -> Result<LocalImage, PullError> {
    let is_mirrored = shared.mirrors.iter().any(|mirror| mirror.serves(&reference.host));
    let mut first_error = None;
    for Server { url, credentials } in mirror::servers(&shared.mirrors, &reference.host, &image.credentials)? {
        // A registry that the controller has to read has nothing for strangers.
        let anonymous = (credentials.is_empty() && (is_mirrored || image.resolved.is_none())).then_some(None);
        for credential in credentials.into_iter().map(Some).chain(anonymous) {
            let source = Source::Registry(Repository::new(&shared.transport, &url, &reference.repository, credential));
            match pull_from(shared, &source, reference).await {
                Ok(image) => return Ok(image),
                Err(error) => {
                    // Some registries tell the wrong user that there is no such image.
                    let blames_user = matches!(error, PullError::Refused { status, .. } if status.is_client_error());
                    first_error.get_or_insert(error);
                    if !blames_user {
                        break;
                    }
                }
            }
        }
    }
    if let Some(resolved) = &image.resolved {
        return pull_from(shared, &Source::Resolved(&shared.transport, resolved), reference).await;
    }
    Err(first_error.unwrap_or_else(|| PullError::Protocol("there is no server to ask".into())))
}

async fn pull_from(shared: &Arc<Shared>, source: &Source<'_>, reference: &Reference) -> Result<LocalImage, PullError> {
    let body = source.manifest(&reference.target).await?;
    let pinned = match reference.target {
        Target::Tag(_) => reference.pinned(Digest::of(&body)),
        Target::Digest(_) => reference.clone(),
    };
    let record = match shared.disk.record(&pinned) {
        Some(record) => record,
        None => {
            let manifest = descend(source, body).await?;
            let config = async { manifest::parse_config(&source.config(&manifest.config).await?) };
            let (config, layers) = tokio::try_join!(config, fetch_layers(shared, source, &manifest.layers))?;
            let size = manifest.layers.iter().map(|layer| layer.size).sum();
            Record { id: pinned.to_string(), layers, config, size }
        }
    };
    shared.disk.save(reference, record).map_err(PullError::Disk)
}

/// Follows indexes to the manifest for this machine.
async fn descend(source: &Source<'_>, mut body: Vec<u8>) -> Result<Manifest, PullError> {
    for _ in 0..=MAX_INDEX_DEPTH {
        match Document::parse(&body, ARCHITECTURE)? {
            Document::Manifest(manifest) => return Ok(manifest),
            Document::Index(entry) => body = source.manifest(&Target::Digest(entry)).await?,
        }
    }
    Err(PullError::Protocol(format!("its indexes are nested more than {MAX_INDEX_DEPTH} deep")))
}

/// A layer that is unpacked and checked, and waits for those below it.
struct Staged {
    draft: Draft,
    unpacked: layer::Unpacked,
    _turn: OwnedMutexGuard<()>,
}

/// Unpacks the layers side by side, and puts them in place from the lowest up.
async fn fetch_layers(
    shared: &Arc<Shared>,
    source: &Source<'_>,
    layers: &[Descriptor],
) -> Result<Vec<LayerKey>, PullError> {
    if layers.is_empty() {
        return Ok(vec![shared.disk.empty_layer().map_err(PullError::Disk)?]);
    }
    let keys = LayerKey::chain(layers.iter().map(|layer| &layer.digest));
    let mut stages: FuturesOrdered<_> =
        layers.iter().zip(&keys).map(|(layer, key)| stage(shared, source, layer, key)).collect();
    let mut lower = Vec::new();
    for key in &keys {
        let folder = shared.disk.layer(key);
        if let Some(Some(staged)) = TryStreamExt::try_next(&mut stages).await? {
            let (lower, folder) = (lower.clone(), folder.clone());
            let commit = move || {
                let Staged { draft, unpacked, _turn } = staged;
                unpacked.inherit(&lower)?;
                draft.commit(&folder)
            };
            blocking(commit).await.map_err(PullError::Disk)?;
        }
        lower.push(folder);
    }
    drop(stages);
    Ok(keys)
}

/// `None` if the layer is on disk already.
async fn stage(
    shared: &Shared,
    source: &Source<'_>,
    layer: &Descriptor,
    key: &LayerKey,
) -> Result<Option<Staged>, PullError> {
    let turn = shared.layers.take(key.to_string()).await;
    if shared.disk.layer(key).is_dir() {
        return Ok(None);
    }
    let _permit = shared.downloads.acquire().await;
    let draft = shared.disk.draft().map_err(PullError::Disk)?;
    let (chunks, receiver) = mpsc::channel(CHUNKS_IN_FLIGHT);
    let reader = SyncIoBridge::new(StreamReader::new(ReceiverStream::new(receiver).map(io::Result::Ok)));
    // The thread owns the draft, so that a cancelled pull removes it only after the last write.
    let unpacking = blocking(move || Ok((layer::unpack(reader, draft.path(), Limits::default())?, draft)));
    let download = source.download(layer, chunks).await?;
    let (unpacked, draft) =
        unpacking.await.map_err(|error| PullError::Unpack { digest: layer.digest.clone(), source: error })?;
    if download != Download::Verified {
        return Err(PullError::Mismatch(layer.digest.clone()));
    }
    Ok(Some(Staged { draft, unpacked, _turn: turn }))
}
