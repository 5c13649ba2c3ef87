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
use super::download::Download;
use super::error::PullError;
use super::layer::{self, Limits};
use super::manifest::{self, ARCHITECTURE, Descriptor, Document, Manifest};
use super::mirror::{self, Mirror, Server};
use super::prefetch::{self, Prefetched};
use super::registry::Repository;
use super::source::Source;
use super::transport::Transport;
use crate::blocking::blocking;
use crate::error_chain::error_chain;
use crate::keyed_mutex::KeyedMutex;

const MAX_INDEX_DEPTH: usize = 4;
/// How many chunks may wait between the network and the disk, for each layer.
const CHUNKS_IN_FLIGHT: usize = 16;
/// How many layers are fetched and unpacked at once, over all pulls.
const PARALLEL_LAYERS: usize = 6;

/// What all pulls share.
pub(super) struct Puller {
    pub disk: Disk,
    pub prefetched: Prefetched,
    mirrors: Vec<Mirror>,
    transport: Transport,
    downloads: Semaphore,
    layers: KeyedMutex<()>,
}

impl Puller {
    pub fn new(disk: Disk, mirrors: Vec<Mirror>, transport: Transport) -> Self {
        Self {
            disk,
            prefetched: Prefetched::default(),
            mirrors,
            transport,
            downloads: Semaphore::new(PARALLEL_LAYERS),
            layers: KeyedMutex::default(),
        }
    }
}

#[derive(Clone, Copy)]
pub(super) enum Purpose {
    Use,
    /// Only the layers are kept, so a pod must still get the manifest with its own rights.
    Prefetch,
}

/// Tries each server in turn, and reports how each has failed.
pub(super) async fn pull(
    puller: &Arc<Puller>,
    reference: &Reference,
    image: &Image,
    purpose: Purpose,
) -> Result<LocalImage, PullError> {
    let mut failure = None;
    for server in mirror::servers(&puller.mirrors, reference)? {
        match (pull_from_server(puller, &server, reference, image, purpose).await, failure) {
            (Ok(image), _) => return Ok(image),
            (Err(error), _) if error.is_local() => return Err(error),
            (Err(error), None) => failure = Some(error),
            (Err(error), Some(earlier)) => failure = Some(PullError::AfterMirror(error_chain(&earlier), error.into())),
        }
    }
    Err(failure.unwrap_or_else(|| PullError::Protocol("there is no server to ask".into())))
}

/// Tries each of the server's logins, and then what the controller has read from it. If none serves the image, it
/// reports the controller's failure, or else the first.
async fn pull_from_server(
    puller: &Arc<Puller>,
    server: &Server,
    reference: &Reference,
    image: &Image,
    purpose: Purpose,
) -> Result<LocalImage, PullError> {
    let resolved = image.resolved.as_ref().filter(|resolved| server.is(&resolved.mirror));
    let logins: Vec<_> = image.credentials.iter().filter(|login| server.is(&login.mirror)).map(Some).collect();
    // A server that the controller has to read allows no anonymous pulls.
    let anonymous = (logins.is_empty() && resolved.is_none()).then_some(None);
    let mut first_error = None;
    for login in logins.into_iter().chain(anonymous) {
        let source = Source::Registry(Repository::new(&puller.transport, &server.url, &server.repository, login));
        match pull_from(puller, &source, reference, purpose).await {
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
    match (resolved, first_error) {
        (Some(resolved), _) => {
            pull_from(puller, &Source::Resolved(&puller.transport, resolved), reference, purpose).await
        }
        (None, error) => Err(error.unwrap_or_else(|| PullError::Protocol("there is no login to try".into()))),
    }
}

async fn pull_from(
    puller: &Arc<Puller>,
    source: &Source<'_>,
    reference: &Reference,
    purpose: Purpose,
) -> Result<LocalImage, PullError> {
    let (digest, body) = match (source.digest_of(&reference.target).await?, &reference.target) {
        (Some(digest), _) => (digest, None),
        (None, Target::Digest(digest)) => (digest.clone(), Some(source.manifest(&reference.target).await?)),
        (None, tag) => source.manifest(tag).await.map(|body| (sha256(&body), Some(body)))?,
    };
    let pinned = reference.pinned(digest);
    let record = match puller.disk.record(&pinned) {
        Some(record) => {
            make_room(puller, &pinned, &record.layers, record.size, purpose)?;
            record
        }
        None => {
            let body = match body {
                Some(body) => body,
                None => source.manifest(&pinned.target).await?,
            };
            let manifest = descend(source, body).await?;
            let config = async { manifest::parse_config(&source.config(&manifest.config).await?) };
            let size = size_of_all(&manifest.layers);
            let keys = LayerKey::chain(manifest.layers.iter().map(|layer| &layer.digest));
            let room = make_room(puller, &pinned, &keys, size, purpose)?;
            let layers = fetch_layers(puller, source, &pinned, &manifest.layers, keys, room);
            let fetched = tokio::try_join!(config, layers);
            let (config, layers) = fetched.map_err(|error| error.in_image_of(size))?;
            Record { id: pinned.to_string(), layers, config, size }
        }
    };
    match purpose {
        Purpose::Use => puller.disk.save(reference, record).map_err(PullError::Disk),
        Purpose::Prefetch => Ok(puller.disk.describe(reference, record)),
    }
}

/// Returns how many bytes a prefetch may take. A pod's image has no such limit.
fn make_room(
    puller: &Puller,
    pinned: &Reference,
    layers: &[LayerKey],
    size: u64,
    purpose: Purpose,
) -> Result<Option<u64>, PullError> {
    let room = match purpose {
        Purpose::Use => puller.prefetched.take_into_use(&puller.disk, pinned, layers).map(|()| None),
        Purpose::Prefetch => puller.prefetched.begin(&puller.disk, pinned, layers, size).map(Some),
    };
    room.map_err(PullError::Disk)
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
    pinned: &Reference,
    layers: &[Descriptor],
    keys: Vec<LayerKey>,
    room: Option<u64>,
) -> Result<Vec<LayerKey>, PullError> {
    if layers.is_empty() {
        return Ok(vec![puller.disk.empty_layer().map_err(PullError::Disk)?]);
    }
    let mut stages: FuturesOrdered<_> = layers
        .iter()
        .zip(&keys)
        .map(|(layer, key)| stage(puller, source, layer, key, limits(layer, layers, room)))
        .collect();
    let mut lower = Vec::new();
    for key in &keys {
        let dir = puller.disk.layer(key);
        if let Some(Some(staged)) = TryStreamExt::try_next(&mut stages).await? {
            let (puller, pinned, lower, dir) = (puller.clone(), pinned.clone(), lower.clone(), dir.clone());
            let commit = move || {
                let Staged { staging, unpacked, _guard } = staged;
                unpacked.inherit(&lower)?;
                match room {
                    Some(_) => puller.prefetched.commit(&puller.disk, &pinned, staging, &dir),
                    None => staging.commit(&dir),
                }
            };
            blocking(commit).await.map_err(PullError::Disk)?;
        }
        lower.push(dir);
    }
    drop(stages);
    Ok(keys)
}

fn limits(layer: &Descriptor, all: &[Descriptor], room: Option<u64>) -> Limits {
    room.map_or_else(Limits::default, |room| {
        Limits::within(prefetch::share(room, layer.size, size_of_all(all), all.len()))
    })
}

fn size_of_all(layers: &[Descriptor]) -> u64 {
    layers.iter().fold(0, |sum, layer| sum.saturating_add(layer.size))
}

/// `None` if the layer is on disk already.
async fn stage(
    puller: &Puller,
    source: &Source<'_>,
    layer: &Descriptor,
    key: &LayerKey,
    limits: Limits,
) -> Result<Option<Staged>, PullError> {
    let guard = puller.layers.lock(key.0.clone()).await;
    if puller.disk.layer(key).is_dir() {
        return Ok(None);
    }
    let _permit = puller.downloads.acquire().await;
    let staging = puller.disk.stage().map_err(PullError::Disk)?;
    let (chunks, receiver) = mpsc::channel(CHUNKS_IN_FLIGHT);
    let reader = SyncIoBridge::new(StreamReader::new(ReceiverStream::new(receiver).map(io::Result::Ok)));
    // The thread owns the directory, so that a cancelled pull removes it only after the last write.
    let unpacking = spawn_blocking(move || Ok((layer::unpack(reader, staging.path(), limits)?, staging)));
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
