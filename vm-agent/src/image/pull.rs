//! One pull, from a reference to unpacked layers.

use std::io;
use std::sync::Arc;

use futures::TryStreamExt;
use futures::stream::FuturesOrdered;
use image_reference::{Reference, Target};
use tokio::sync::{OwnedMutexGuard, Semaphore, mpsc};
use tokio::task::spawn_blocking;
use tokio_stream::StreamExt;
use tokio_stream::wrappers::ReceiverStream;
use tokio_util::io::{StreamReader, SyncIoBridge};
use vm_agent_proto::v1::Image;

use super::digest::sha256;
use super::disk::{Disk, LayerKey, LocalImage, Record, StagingDir};
use super::error::PullError;
use super::keyed_mutex::KeyedMutex;
use super::layer::{self, Limits};
use super::manifest::{self, ARCHITECTURE, Descriptor, Document, Manifest};
use super::mirror::{self, Mirror, Server};
use super::registry::{Download, Repository};
use super::source::Source;
use super::transport::Transport;
use crate::blocking::blocking;

const MAX_INDEX_DEPTH: usize = 4;
/// How many chunks may wait between the network and the disk, for each layer.
const CHUNKS_IN_FLIGHT: usize = 16;
/// How many layers are fetched and unpacked at once, over all pulls.
const PARALLEL_LAYERS: usize = 6;

/// What all pulls share.
pub(super) struct Puller {
    pub disk: Disk,
    mirrors: Vec<Mirror>,
    transport: Transport,
    downloads: Semaphore,
    layers: KeyedMutex<()>,
}

impl Puller {
    pub fn new(disk: Disk, mirrors: Vec<Mirror>) -> Self {
        let downloads = Semaphore::new(PARALLEL_LAYERS);
        Self { disk, mirrors, transport: Transport::default(), downloads, layers: KeyedMutex::default() }
    }
}

/// Tries each server with each of its logins, and then what the controller has resolved. If none serves the image, it
/// reports the controller's failure, or else the first.
pub(super) async fn pull(puller: &Arc<Puller>, reference: &Reference, image: &Image) -> Result<LocalImage, PullError> {
    let is_mirrored = puller.mirrors.iter().any(|mirror| mirror.serves(&reference.host));
    let mut first_error = None;
    for Server { url, credentials } in mirror::servers(&puller.mirrors, &reference.host, &image.credentials)? {
        // A registry that the controller has to read allows no anonymous pulls.
        let anonymous = (credentials.is_empty() && (is_mirrored || image.resolved.is_none())).then_some(None);
        for credential in credentials.into_iter().map(Some).chain(anonymous) {
            let source = Source::Registry(Repository::new(&puller.transport, &url, &reference.repository, credential));
            match pull_from(puller, &source, reference).await {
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
        return pull_from(puller, &Source::Resolved(&puller.transport, resolved), reference).await;
    }
    Err(first_error.unwrap_or_else(|| PullError::Protocol("there is no server to ask".into())))
}

async fn pull_from(puller: &Arc<Puller>, source: &Source<'_>, reference: &Reference) -> Result<LocalImage, PullError> {
    let body = source.manifest(&reference.target).await?;
    let pinned = match reference.target {
        Target::Tag(_) => reference.pinned(sha256(&body)),
        Target::Digest(_) => reference.clone(),
    };
    let record = match puller.disk.record(&pinned) {
        Some(record) => record,
        None => {
            let manifest = descend(source, body).await?;
            let config = async { manifest::parse_config(&source.config(&manifest.config).await?) };
            let (config, layers) = tokio::try_join!(config, fetch_layers(puller, source, &manifest.layers))?;
            let size = manifest.layers.iter().map(|layer| layer.size).sum();
            Record { id: pinned.to_string(), layers, config, size }
        }
    };
    puller.disk.save(reference, record).map_err(PullError::Disk)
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
    staging: StagingDir,
    unpacked: layer::Unpacked,
    _guard: OwnedMutexGuard<()>,
}

/// Unpacks the layers side by side, and puts them in place from the lowest up.
async fn fetch_layers(
    puller: &Arc<Puller>,
    source: &Source<'_>,
    layers: &[Descriptor],
) -> Result<Vec<LayerKey>, PullError> {
    if layers.is_empty() {
        return Ok(vec![puller.disk.empty_layer().map_err(PullError::Disk)?]);
    }
    let keys = LayerKey::chain(layers.iter().map(|layer| &layer.digest));
    let mut stages: FuturesOrdered<_> =
        layers.iter().zip(&keys).map(|(layer, key)| stage(puller, source, layer, key)).collect();
    let mut lower = Vec::new();
    for key in &keys {
        let dir = puller.disk.layer(key);
        if let Some(Some(staged)) = TryStreamExt::try_next(&mut stages).await? {
            let (lower, dir) = (lower.clone(), dir.clone());
            let commit = move || {
                let Staged { staging, unpacked, _guard } = staged;
                unpacked.inherit(&lower)?;
                staging.commit(&dir)
            };
            blocking(commit).await.map_err(PullError::Disk)?;
        }
        lower.push(dir);
    }
    drop(stages);
    Ok(keys)
}

/// `None` if the layer is on disk already.
async fn stage(
    puller: &Puller,
    source: &Source<'_>,
    layer: &Descriptor,
    key: &LayerKey,
) -> Result<Option<Staged>, PullError> {
    let guard = puller.layers.lock(key.to_string()).await;
    if puller.disk.layer(key).is_dir() {
        return Ok(None);
    }
    let _permit = puller.downloads.acquire().await;
    let staging = puller.disk.stage().map_err(PullError::Disk)?;
    let (chunks, receiver) = mpsc::channel(CHUNKS_IN_FLIGHT);
    let reader = SyncIoBridge::new(StreamReader::new(ReceiverStream::new(receiver).map(io::Result::Ok)));
    // The thread owns the directory, so that a cancelled pull removes it only after the last write.
    let unpacking = spawn_blocking(move || Ok((layer::unpack(reader, staging.path(), Limits::default())?, staging)));
    let download = source.download(layer, chunks).await?;
    let (unpacked, staging) = unpacking
        .await
        .unwrap_or_else(|panic| Err(panic.into()))
        .map_err(|error| PullError::Unpack { digest: layer.digest.clone(), source: error })?;
    if download != Download::Verified {
        return Err(PullError::Mismatch(layer.digest.clone()));
    }
    Ok(Some(Staged { staging, unpacked, _guard: guard }))
}
