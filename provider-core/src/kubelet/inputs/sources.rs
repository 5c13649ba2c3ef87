//! What has been fetched of a pod's ConfigMaps, Secrets, tokens and Services.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use k8s_openapi::api::core::v1::ServiceAccountTokenProjection;
use tokio::sync::watch;

use crate::pod::{EnvRequest, ServiceLinks};

pub(super) type Variables = BTreeMap<String, String>;

/// How much text one pod's references may grow to. A few lines of `$(A)$(A)` could otherwise fill the memory.
pub(super) const MAX_GENERATED_BYTES: usize = 8 << 20;

/// A value that is fetched from the API server.
#[derive(Clone, Default, PartialEq)]
pub(super) enum FetchState<T> {
    #[default]
    Loading,
    /// No attempt has succeeded yet. Once one has, its result stands through later failures.
    Failed(String),
    Ready(T),
}

impl<T: PartialEq> FetchState<T> {
    pub(super) fn publish(self, sender: &watch::Sender<Self>) {
        sender.send_if_modified(|current| {
            let has_changed = *current != self && !matches!((&*current, &self), (Self::Ready(_), Self::Failed(_)));
            if has_changed {
                *current = self;
            }
            has_changed
        });
    }

    fn ready(&self, what: impl FnOnce() -> String) -> Result<&T, ResolveError> {
        match self {
            Self::Loading => Err(ResolveError::Loading),
            Self::Failed(error) => Err(ResolveError::Failed(format!("failed to fetch {}: {error}", what()))),
            Self::Ready(value) => Ok(value),
        }
    }
}

/// Why an input cannot be resolved.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum ResolveError {
    /// It is still being fetched, which needs no event.
    Loading,
    Failed(String),
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Kind {
    ConfigMap,
    Secret,
}

impl Kind {
    pub(super) fn named(self, name: &str) -> ObjectKey {
        ObjectKey { kind: self, name: name.to_owned() }
    }
}

/// A ConfigMap or Secret in the pod's namespace.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct ObjectKey {
    pub(super) kind: Kind,
    pub(super) name: String,
}

impl std::fmt::Display for ObjectKey {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let kind = if self.kind == Kind::Secret { "secret" } else { "configmap" };
        write!(f, "{kind} {:?}", self.name)
    }
}

/// The content of a ConfigMap or Secret.
#[derive(Default, PartialEq)]
pub(super) struct ObjectData {
    pub(super) entries: BTreeMap<String, Bytes>,
    /// A ConfigMap's `binaryData`, which only volumes show.
    pub(super) binary_entries: BTreeMap<String, Bytes>,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct TokenKey {
    pub(super) audience: Option<String>,
    pub(super) seconds: Option<i64>,
}

impl From<&ServiceAccountTokenProjection> for TokenKey {
    fn from(projection: &ServiceAccountTokenProjection) -> Self {
        let audience = projection.audience.clone().filter(|audience| !audience.is_empty());
        Self { audience, seconds: projection.expiration_seconds }
    }
}

#[derive(Clone, Default, PartialEq)]
pub(super) struct ServiceVariables {
    pub(super) api_server: Arc<Variables>,
    pub(super) links: ServiceLinks,
}

/// What is known at one moment of all that a pod refers to.
#[derive(Default)]
pub(super) struct Sources {
    /// `None` for an object that does not exist.
    pub(super) objects: BTreeMap<ObjectKey, FetchState<Option<Arc<ObjectData>>>>,
    pub(super) tokens: BTreeMap<TokenKey, FetchState<Bytes>>,
    pub(super) service_env: FetchState<ServiceVariables>,
    /// Each container's latest request for which the objects have been read again.
    pub(super) env_requests: BTreeMap<String, EnvRequest>,
}

impl Sources {
    /// `None` only if the object is optional and known not to exist.
    pub(super) fn object(&self, key: &ObjectKey, optional: Option<bool>) -> Result<Option<&ObjectData>, ResolveError> {
        match self.objects.get(key).ok_or(ResolveError::Loading)?.ready(|| key.to_string())? {
            None if optional != Some(true) => Err(ResolveError::Failed(format!("{key} not found"))),
            data => Ok(data.as_deref()),
        }
    }

    pub(super) fn token(&self, key: &TokenKey) -> Result<&Bytes, ResolveError> {
        self.tokens.get(key).ok_or(ResolveError::Loading)?.ready(|| "token".into())
    }

    pub(super) fn service_env(&self) -> Result<&ServiceVariables, ResolveError> {
        self.service_env.ready(|| "services".into())
    }
}

/// What is left of [`MAX_GENERATED_BYTES`].
pub(super) struct Budget(Cell<usize>);

impl Default for Budget {
    fn default() -> Self {
        Self(Cell::new(MAX_GENERATED_BYTES))
    }
}

impl Budget {
    pub(super) fn spend(&self, bytes: usize) -> Result<(), ResolveError> {
        let left = self.0.get().checked_sub(bytes).ok_or_else(|| {
            let limit = MAX_GENERATED_BYTES >> 20;
            ResolveError::Failed(format!(
                "the pod's variables, arguments and downward API files come to more than {limit} MiB"
            ))
        })?;
        self.0.set(left);
        Ok(())
    }
}
