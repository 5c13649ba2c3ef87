//! Reads indexes, manifests and configurations, in Docker's form and the OCI's.

use image_reference::Digest;
use oci_spec::image::Config;
use serde::Deserialize;
use serde_json::{Map, Value};

use super::error::{PullError, excerpt};

pub(super) const MAX_MANIFEST_BYTES: u64 = 4 << 20;
pub(super) const MAX_CONFIG_BYTES: u64 = 8 << 20;
const MAX_LAYER_BYTES: u64 = 64 << 30;
const MAX_LAYERS: usize = 127;

pub(super) const MEDIA_TYPES: &str = "application/vnd.oci.image.index.v1+json, \
    application/vnd.oci.image.manifest.v1+json, \
    application/vnd.docker.distribution.manifest.list.v2+json, \
    application/vnd.docker.distribution.manifest.v2+json";

const CONFIG_TYPES: [&str; 2] =
    ["application/vnd.oci.image.config.v1+json", "application/vnd.docker.container.image.v1+json"];

/// This machine's architecture, by the name that images use.
pub(super) const ARCHITECTURE: &str = match std::env::consts::ARCH.as_bytes() {
    b"x86_64" => "amd64",
    b"aarch64" => "arm64",
    _ => std::env::consts::ARCH,
};

#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Descriptor {
    #[serde(default)]
    media_type: String,
    pub(super) digest: Digest,
    pub(super) size: u64,
    platform: Option<Platform>,
    artifact_type: Option<String>,
}

impl Descriptor {
    /// An index may also list what is no image, even under a platform.
    fn may_be_image(&self) -> bool {
        let is_known = self.media_type.is_empty() || MEDIA_TYPES.split(", ").any(|known| known == self.media_type);
        // Some tools give an image the type of its configuration.
        is_known && self.artifact_type.as_deref().is_none_or(|kind| kind.is_empty() || CONFIG_TYPES.contains(&kind))
    }
}

#[derive(Debug, Deserialize)]
struct Platform {
    os: String,
    architecture: String,
    variant: Option<String>,
}

#[derive(Debug)]
pub(super) struct Manifest {
    pub(super) config: Descriptor,
    pub(super) layers: Vec<Descriptor>,
}

#[derive(Debug)]
pub(super) enum Document {
    /// An index, of which this entry fits the machine.
    Index(Digest),
    Manifest(Manifest),
}

impl Document {
    /// Goes by the content: registries are careless with the media types of these.
    pub(super) fn parse(body: &[u8], architecture: &str) -> Result<Self, PullError> {
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Fields {
            schema_version: u32,
            manifests: Option<Vec<Descriptor>>,
            config: Option<Descriptor>,
            layers: Option<Vec<Descriptor>>,
        }

        match serde_json::from_slice(body).map_err(|source| PullError::Malformed { what: "manifest", source })? {
            Fields { schema_version: 2, manifests: Some(mut entries), config: None, layers: None } => {
                entries.retain(Descriptor::may_be_image);
                choose(&entries, architecture).map(Self::Index)
            }
            Fields { schema_version: 2, manifests: None, config: Some(config), layers } => {
                checked(Manifest { config, layers: layers.unwrap_or_default() }).map(Self::Manifest)
            }
            Fields { schema_version: 2, .. } => Err(unsupported("it is neither a manifest nor an index".into())),
            Fields { schema_version, .. } => {
                Err(unsupported(format!("its manifest has schema {schema_version}; push it again with a newer tool")))
            }
        }
    }
}

fn unsupported(why: String) -> PullError {
    PullError::Protocol(format!("the image is not supported: {why}"))
}

fn checked(manifest: Manifest) -> Result<Manifest, PullError> {
    let Manifest { config, layers } = &manifest;
    if layers.len() > MAX_LAYERS {
        return Err(unsupported(format!("it has {} layers, and the limit is {MAX_LAYERS}", layers.len())));
    }
    if config.size > MAX_CONFIG_BYTES {
        return Err(PullError::TooLarge { what: "configuration", limit: MAX_CONFIG_BYTES });
    }
    if layers.iter().any(|layer| layer.size > MAX_LAYER_BYTES) {
        return Err(PullError::TooLarge { what: "layer", limit: MAX_LAYER_BYTES });
    }
    let is_archive = |kind: &str| {
        ["application/vnd.oci.image.layer.", "application/vnd.docker.image.rootfs."]
            .iter()
            .any(|it| kind.starts_with(it))
            && !kind.ends_with("+encrypted")
    };
    match layers.iter().find(|layer| !is_archive(&layer.media_type)) {
        Some(layer) => Err(unsupported(format!("a layer has the type {:?}", excerpt(&layer.media_type)))),
        None => Ok(manifest),
    }
}

/// Takes the lowest variant, which asks least of the CPU. An entry with no platform is the last resort.
fn choose(entries: &[Descriptor], architecture: &str) -> Result<Digest, PullError> {
    let fits = |platform: &Platform| {
        let named = match platform.architecture.as_str() {
            "x86_64" | "x86-64" => "amd64",
            "aarch64" => "arm64",
            other => other,
        };
        platform.os == "linux" && named == architecture
    };
    let candidates = entries.iter().filter(|entry| entry.platform.as_ref().is_none_or(fits));
    let best = candidates.min_by_key(|entry| {
        let variant = entry.platform.as_ref().and_then(|it| it.variant.as_deref());
        // These are what no variant means, on amd64 and on arm64.
        (entry.platform.is_none(), variant.filter(|variant| !matches!(*variant, "" | "v1" | "v8")))
    });
    best.map(|entry| entry.digest.clone()).ok_or_else(|| {
        let platforms = entries.iter().filter_map(|entry| entry.platform.as_ref()).filter(|it| it.os != "unknown");
        let offered: Vec<_> = platforms.map(|it| format!("{}/{}", it.os, it.architecture)).collect();
        let offered = excerpt(&offered.join(", "));
        PullError::Protocol(format!("no match for platform linux/{architecture} in the index, which has [{offered}]"))
    })
}

/// Reads only what a container needs, so that an oddity elsewhere does no harm.
pub(super) fn parse_config(body: &[u8]) -> Result<Config, PullError> {
    #[derive(Deserialize)]
    struct Fields {
        config: Option<Map<String, Value>>,
        #[serde(default)]
        rootfs: Value,
    }

    let malformed = |source| PullError::Malformed { what: "configuration", source };
    let Fields { config, rootfs } = serde_json::from_slice::<Fields>(body).map_err(malformed)?;
    if let Some(kind) = rootfs["type"].as_str().filter(|kind| !matches!(*kind, "" | "layers")) {
        return Err(unsupported(format!("its root file system has the type {:?}", excerpt(kind))));
    }
    let mut fields = config.unwrap_or_default();
    let volumes = fields.get("Volumes").and_then(Value::as_object).map(|paths| paths.keys().cloned().collect());
    fields.retain(|key, _| ["User", "Env", "Entrypoint", "Cmd", "WorkingDir", "StopSignal"].contains(&key.as_str()));
    let mut config: Config = serde_json::from_value(fields.into()).map_err(malformed)?;
    config.set_volumes(volumes);
    Ok(config)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::image::digest::sha256;

    fn parse(document: &Value, architecture: &str) -> Result<Document, PullError> {
        Document::parse(document.to_string().as_bytes(), architecture)
    }

    #[test]
    fn the_plainest_fitting_platform_is_chosen() {
        let platforms =
            ["windows/amd64/", "linux/amd64/v3", "linux/amd64/", "linux/arm/v7", "linux/arm64/v9", "linux/aarch64/v8"];
        let entries = platforms.map(|name| {
            let parts: Vec<_> = name.split('/').collect();
            let platform = json!({"os": parts[0], "architecture": parts[1], "variant": parts[2]});
            json!({"digest": sha256(name.as_bytes()).to_string(), "size": 1, "platform": platform})
        });
        let index = json!({"schemaVersion": 2, "manifests": entries});
        for (architecture, expected) in [("amd64", "linux/amd64/"), ("arm64", "linux/aarch64/v8")] {
            assert!(
                matches!(parse(&index, architecture), Ok(Document::Index(it)) if it == sha256(expected.as_bytes()))
            );
        }
        let message = parse(&index, "riscv64").unwrap_err().to_string();
        assert!(message.contains("linux/riscv64") && message.contains("linux/arm,"), "{message}");
    }

    #[test]
    fn an_index_entry_of_an_unknown_type_is_passed_over() {
        let known = "application/vnd.docker.distribution.manifest.v2+json";
        let entries = ["application/vnd.example.disk", known].map(|kind| {
            let (digest, platform) = (sha256(kind.as_bytes()), json!({"os": "linux", "architecture": "amd64"}));
            json!({"mediaType": kind, "digest": digest.to_string(), "size": 1, "platform": platform})
        });
        let index = json!({"schemaVersion": 2, "manifests": entries});
        assert!(matches!(parse(&index, "amd64"), Ok(Document::Index(it)) if it == sha256(known.as_bytes())));
    }

    #[test]
    fn an_artifact_beside_the_image_is_passed_over() {
        let entry = |name: &str, variant: &str, artifact_type: Option<&str>| {
            let platform = json!({"os": "linux", "architecture": "arm64", "variant": variant});
            json!({"digest": sha256(name.as_bytes()).to_string(), "size": 1, "platform": platform, "artifactType": artifact_type})
        };
        for entries in [
            [entry("artifact", "", Some("application/vnd.amazon.soci.index.v2+json")), entry("image", "v8", None)],
            [entry("image", "v8", Some(CONFIG_TYPES[0])), entry("artifact", "", None)],
        ] {
            let index = json!({"schemaVersion": 2, "manifests": entries});
            assert!(matches!(parse(&index, "arm64"), Ok(Document::Index(it)) if it == sha256(b"image")), "{index}");
        }
    }

    #[test]
    fn manifests_past_a_limit_or_of_another_kind_are_refused() {
        let blob = |kind: &str, size: u64| json!({"mediaType": kind, "digest": sha256(b"").to_string(), "size": size});
        let layer = |size| blob("application/vnd.oci.image.layer.v1.tar+gzip", size);
        let manifest =
            |config, layers: Vec<Value>| json!({"schemaVersion": 2, "config": blob("", config), "layers": layers});
        assert!(parse(&manifest(MAX_CONFIG_BYTES, vec![layer(MAX_LAYER_BYTES); MAX_LAYERS]), "amd64").is_ok());
        for (document, expected) in [
            (manifest(1, vec![layer(1); MAX_LAYERS + 1]), "128 layers"),
            (manifest(1, vec![layer(MAX_LAYER_BYTES + 1)]), "layer is larger"),
            (manifest(MAX_CONFIG_BYTES + 1, vec![]), "configuration is larger"),
            (manifest(1, vec![blob("application/vnd.cncf.helm.chart.content.v1.tar+gzip", 1)]), "helm"),
            (json!({"schemaVersion": 1}), "schema 1"),
            (json!({"schemaVersion": 2, "config": {"digest": "sha256:../x", "size": 1}}), "not valid"),
        ] {
            let message = parse(&document, "amd64").unwrap_err().to_string();
            assert!(message.contains(expected), "{message}");
        }
    }

    #[test]
    fn a_configuration_keeps_its_volumes() {
        let config = parse_config(br#"{"config": {"Volumes": {"/data": {}}}}"#).unwrap();
        assert_eq!(config.volumes(), &Some(vec!["/data".to_owned()]));
    }

    #[test]
    fn a_root_that_is_not_made_of_layers_is_refused() {
        assert!(parse_config(br#"{"rootfs": {"type": "layers"}}"#).is_ok());
        let message = parse_config(br#"{"rootfs": {"type": "disk"}}"#).unwrap_err().to_string();
        assert_eq!(message, r#"the image is not supported: its root file system has the type "disk""#);
    }

    #[test]
    fn nulls_and_unknown_fields_in_a_configuration_do_no_harm() {
        let config = parse_config(br#"{"config": {"Cmd": null, "User": "app", "Volumes": [], "Tty": false}}"#).unwrap();
        assert_eq!((config.cmd(), config.user().as_deref()), (&None, Some("app")));
        assert_eq!(parse_config(br#"{"config": null}"#).unwrap(), Config::default());
    }
}
