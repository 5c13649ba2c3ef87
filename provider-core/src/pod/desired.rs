//! A pod with everything that it refers to looked up.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use bytes::Bytes;
use k8s_openapi::api::core::v1::{Container, FileKeySelector, Pod};

use super::Cause;
use crate::PodUid;

/// What should run.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DesiredPod {
    /// The pod's UID.
    pub uid: PodUid,
    /// The pod as the API server last showed it, status included.
    pub pod: Arc<Pod>,
    /// Its inputs, resolved with the address in that status. A finished pod has none.
    pub inputs: Arc<PodInputs>,
}

impl DesiredPod {
    /// A pod with its UID and its inputs.
    pub fn new(uid: PodUid, pod: Arc<Pod>, inputs: Arc<PodInputs>) -> Self {
        Self { uid, pod, inputs }
    }
}

/// What a kubelet looks up or works out for a pod.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct PodInputs {
    /// Init containers and sidecars in their order, then the app containers, then the ephemeral ones.
    pub containers: Vec<ResolvedContainer>,
    /// The content of each configMap, secret, downwardAPI and projected volume that is mounted, by volume name.
    pub volumes: BTreeMap<String, VolumeContent>,
    /// The pull secrets that match each image volume, by volume name.
    pub image_volume_credentials: BTreeMap<String, Vec<RegistryCredential>>,
    /// Variables for every container, below those of its own `env`.
    pub service_links: ServiceLinks,
    /// The kernel's host name.
    pub hostname: String,
    /// The content of `/etc/hosts`.
    pub hosts_file: String,
    /// The resolver's settings.
    pub dns: Dns,
    /// Whether a variable or a volume comes from a ConfigMap or Secret that the pod's author named, and so may be missing.
    pub names_objects: bool,
}

/// The variables that tell of the Services in a pod's namespace. They can be thousands, so pods share them.
///
/// They follow the Services until each of the pod's containers has run. After that an
/// [`EnvRequest`](super::EnvRequest) brings them up to date.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ServiceLinks(pub(crate) Arc<[Arc<BTreeMap<String, String>>]>);

impl ServiceLinks {
    /// Each name with its value. If a name comes twice, the later counts.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.iter().flat_map(|of_service| of_service.iter()).map(|(name, value)| (name.as_str(), value.as_str()))
    }

    /// The value of one.
    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.iter().rev().find_map(|of_service| of_service.get(name)).map(String::as_str)
    }
}

/// A container's part in its pod.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum ContainerKind {
    /// Runs to its end before the next one starts.
    Init,
    /// An init container that keeps running.
    Sidecar,
    /// One of `spec.containers`.
    #[default]
    App,
    /// Added to a running pod, and never restarted.
    Ephemeral {
        /// The container whose processes it sees.
        target: Option<String>,
    },
}

/// A container that needs no more lookups.
#[derive(Clone, Default, PartialEq)]
#[non_exhaustive]
pub struct ResolvedContainer {
    /// Its part in the pod.
    pub kind: ContainerKind,
    /// Its spec, in which `env` holds only literal values, the API server's address and `envFrom` among them; `$(VAR)` is
    /// expanded in the command, the arguments and exec probes; and each `subPathExpr` has become a `subPath`.
    pub spec: Container,
    /// Why it may not start now. If this is set, `spec` is not fully resolved.
    pub blocked: Option<Cause>,
    /// The pull secrets that match its image or its registry's mirror, the most specific first.
    pub credentials: Vec<RegistryCredential>,
    /// Whether its variables come from something that the pod's own containers can change, such as a Secret. If so, an
    /// [`EnvRequest`](super::EnvRequest) just before its start makes sure that they are current.
    pub has_mutable_env: bool,
    /// Its `fileKeyRef`s. With any, it is blocked until an [`EnvRequest`](super::EnvRequest) brings their values.
    pub env_file_keys: Vec<FileKeySelector>,
    /// The id of the latest request that `spec` answers.
    pub env_request: Option<u64>,
}

impl fmt::Debug for ResolvedContainer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ResolvedContainer")
            .field("name", &self.spec.name)
            .field("kind", &self.kind)
            .field("blocked", &self.blocked)
            .finish_non_exhaustive()
    }
}

/// A login to an image registry.
#[derive(Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct RegistryCredential {
    /// The user.
    pub username: String,
    /// The password or token.
    pub password: String,
    /// The host and port of the mirror that it is for, unless it is for the image's own registry.
    pub mirror: Option<String>,
}

impl fmt::Debug for RegistryCredential {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RegistryCredential").field("username", &self.username).finish_non_exhaustive()
    }
}

/// A volume's files, or why they cannot be had now.
pub type VolumeContent = Result<Vec<VolumeFile>, Cause>;

/// One file of a volume.
#[derive(Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct VolumeFile {
    /// Its path inside the volume.
    pub path: String,
    /// Its bytes.
    pub content: Bytes,
    /// Its permission bits, before `fsGroup` is applied.
    pub mode: u32,
    /// The user who owns it, if not root.
    pub owner: Option<u32>,
}

impl fmt::Debug for VolumeFile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("VolumeFile").field("path", &self.path).field("mode", &self.mode).finish_non_exhaustive()
    }
}

/// A pod's resolver, apart from what it inherits from the machine that it runs on.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Dns {
    /// Whether the machine's servers and options come before `servers` and `options`.
    pub inherit_servers: bool,
    /// Whether the machine's search list goes between `searches` and `extra_searches`.
    pub inherit_searches: bool,
    /// Name servers.
    pub servers: Vec<String>,
    /// The cluster's search domains.
    pub searches: Vec<String>,
    /// The pod's own search domains.
    pub extra_searches: Vec<String>,
    /// `name` or `name:value`; a later one replaces an earlier one of the same name.
    pub options: Vec<String>,
}
