//! Builds an image's configuration and manifest.

use aws_lc_rs::digest::{SHA256, digest};
use bytes::Bytes;
use serde_json::{Map, Value, json};

use super::{Compression, Layer};

/// Bytes as a registry stores them.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Blob {
    /// What they are.
    pub media_type: &'static str,
    /// `sha256:` and their hash.
    pub digest: String,
    /// The content.
    pub bytes: Bytes,
}

impl Blob {
    /// Hashes the bytes.
    pub fn new(media_type: &'static str, bytes: impl Into<Bytes>) -> Self {
        let bytes = bytes.into();
        Self { media_type, digest: sha256(&bytes), bytes }
    }

    fn descriptor(&self) -> Value {
        json!({"mediaType": self.media_type, "digest": self.digest, "size": self.bytes.len()})
    }
}

fn sha256(bytes: &[u8]) -> String {
    format!("sha256:{}", hex::encode(digest(&SHA256, bytes)))
}

/// Which family of media types describes an image.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Format {
    /// The OCI image format.
    #[default]
    Oci,
    /// Docker's schema 2.
    Docker,
}

impl Format {
    fn pick(self, oci: &'static str, docker: &'static str) -> &'static str {
        if self == Self::Oci { oci } else { docker }
    }

    fn layer_type(self, compression: Compression) -> &'static str {
        match (self, compression) {
            (_, Compression::Zstd) => "application/vnd.oci.image.layer.v1.tar+zstd",
            (Self::Oci, Compression::Gzip) => "application/vnd.oci.image.layer.v1.tar+gzip",
            (Self::Oci, Compression::None) => "application/vnd.oci.image.layer.v1.tar",
            (Self::Docker, Compression::Gzip) => "application/vnd.docker.image.rootfs.diff.tar.gzip",
            (Self::Docker, Compression::None) => "application/vnd.docker.image.rootfs.diff.tar",
        }
    }
}

#[derive(Clone, Debug)]
struct BuiltLayer {
    blob: Blob,
    compression: Compression,
    diff_id: String,
}

/// An image for one platform: Linux on this machine's architecture, unless told otherwise.
#[derive(Clone, Debug)]
pub struct Image {
    format: Format,
    platform: Value,
    config: Map<String, Value>,
    env: Vec<String>,
    layers: Vec<BuiltLayer>,
}

impl Image {
    /// This machine's architecture, by the name that images use.
    pub const ARCHITECTURE: &str = if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" };

    /// An image with no layers and no settings.
    pub fn scratch() -> Self {
        let platform = json!({"os": "linux", "architecture": Self::ARCHITECTURE});
        Self { format: Format::default(), platform, config: Map::new(), env: Vec::new(), layers: Vec::new() }
    }

    /// Chooses the media types.
    pub fn format(self, format: Format) -> Self {
        Self { format, ..self }
    }

    /// Labels the image as being for another platform.
    pub fn platform(self, os: &str, architecture: &str, variant: Option<&str>) -> Self {
        let mut platform = json!({"os": os, "architecture": architecture});
        if let Some(variant) = variant {
            platform["variant"] = variant.into();
        }
        Self { platform, ..self }
    }

    /// Puts a layer on top.
    pub fn layer(mut self, layer: Layer) -> Self {
        let compression = layer.compression;
        let (plain, packed) = layer.finish();
        let blob = Blob::new(self.format.layer_type(compression), packed);
        self.layers.push(BuiltLayer { blob, compression, diff_id: sha256(&plain) });
        self
    }

    /// Sets ENTRYPOINT.
    pub fn entrypoint<'a>(self, words: impl IntoIterator<Item = &'a str>) -> Self {
        self.set("Entrypoint", words.into_iter().collect())
    }

    /// Sets CMD.
    pub fn cmd<'a>(self, words: impl IntoIterator<Item = &'a str>) -> Self {
        self.set("Cmd", words.into_iter().collect())
    }

    /// Adds to ENV.
    pub fn env(mut self, name: &str, value: &str) -> Self {
        self.env.push(format!("{name}={value}"));
        self
    }

    /// Sets USER.
    pub fn user(self, user: &str) -> Self {
        self.set("User", user.into())
    }

    /// Sets WORKDIR.
    pub fn working_dir(self, path: &str) -> Self {
        self.set("WorkingDir", path.into())
    }

    /// Sets STOPSIGNAL.
    pub fn stop_signal(self, signal: &str) -> Self {
        self.set("StopSignal", signal.into())
    }

    /// Adds a VOLUME.
    pub fn volume(mut self, path: &str) -> Self {
        self.config.entry("Volumes").or_insert_with(|| json!({}))[path] = json!({});
        self
    }

    /// The configuration, and then the layers from the lowest up.
    pub fn blobs(&self) -> Vec<Blob> {
        let mut document = self.platform.clone();
        document["config"] = self.config.clone().into();
        document["config"]["Env"] = self.env.clone().into();
        let diff_ids: Vec<_> = self.layers.iter().map(|layer| &layer.diff_id).collect();
        document["rootfs"] = json!({"type": "layers", "diff_ids": diff_ids});
        let media_type = self
            .format
            .pick("application/vnd.oci.image.config.v1+json", "application/vnd.docker.container.image.v1+json");
        let layers =
            self.layers.iter().map(|it| Blob { media_type: self.format.layer_type(it.compression), ..it.blob.clone() });
        [Blob::new(media_type, document.to_string())].into_iter().chain(layers).collect()
    }

    /// The manifest, which names all of [`Image::blobs`].
    pub fn manifest(&self) -> Blob {
        let media_type = self
            .format
            .pick("application/vnd.oci.image.manifest.v1+json", "application/vnd.docker.distribution.manifest.v2+json");
        let mut layers: Vec<_> = self.blobs().iter().map(Blob::descriptor).collect();
        let config = layers.remove(0);
        let document = json!({"schemaVersion": 2, "mediaType": media_type, "config": config, "layers": layers});
        Blob::new(media_type, document.to_string())
    }

    /// The index that lists these images by platform, in the first one's format.
    pub fn index(images: &[Self]) -> Blob {
        let format = images.first().map(|image| image.format).unwrap_or_default();
        let media_type = format.pick(
            "application/vnd.oci.image.index.v1+json",
            "application/vnd.docker.distribution.manifest.list.v2+json",
        );
        let entry = |image: &Self| {
            let mut descriptor = image.manifest().descriptor();
            descriptor["platform"] = image.platform.clone();
            descriptor
        };
        let manifests: Vec<_> = images.iter().map(entry).collect();
        Blob::new(media_type, json!({"schemaVersion": 2, "mediaType": media_type, "manifests": manifests}).to_string())
    }

    fn set(mut self, key: &str, value: Value) -> Self {
        self.config.insert(key.to_owned(), value);
        self
    }
}
