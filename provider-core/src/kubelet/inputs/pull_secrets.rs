//! Which registry logins apply to an image.

use std::collections::BTreeMap;

use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD;
use serde::Deserialize;
use wildmatch::WildMatch;

use super::sources::ObjectData;
use crate::pod::RegistryCredential;

const DOCKER_HUB: &str = "index.docker.io";
/// Each login is tried in turn, so more would only delay the failure.
const MAX_CREDENTIALS: usize = 16;

// Go reads field names in any case, so capitalised ones work on a kubelet.
#[derive(Deserialize)]
struct DockerConfig {
    #[serde(default, alias = "Auths")]
    auths: BTreeMap<String, AuthEntry>,
}

#[derive(Deserialize)]
struct AuthEntry {
    #[serde(alias = "Username")]
    username: Option<String>,
    #[serde(alias = "Password")]
    password: Option<String>,
    #[serde(alias = "Auth")]
    auth: Option<String>,
}

/// The logins of a pod's pull secrets.
#[derive(Default)]
pub(super) struct Keyring(Vec<(Location, RegistryCredential)>);

impl Keyring {
    /// Tells whether the secret is a pull secret at all. Parse errors are not passed on, as they quote their input.
    pub(super) fn add(&mut self, secret: &ObjectData) -> bool {
        let modern = secret.entries.get(".dockerconfigjson");
        let modern =
            modern.and_then(|json| serde_json::from_slice::<DockerConfig>(json).ok()).map(|config| config.auths);
        let Some(entries) = modern.or_else(|| serde_json::from_slice(secret.entries.get(".dockercfg")?).ok()) else {
            return false;
        };
        self.0.extend(entries.into_iter().filter_map(|(key, entry)| Some((Location::of_key(&key), entry.login()?))));
        true
    }

    /// The logins for the image's registry, and then those for the mirror that `mirrors` names for it.
    pub(super) fn matching(&self, image: &str, mirrors: &BTreeMap<String, String>) -> Vec<RegistryCredential> {
        let Some(image) = Location::of_image(image) else { return Vec::new() };
        let mut logins = self.covering(&image);
        for (_, mirror) in mirrors.iter().filter(|(registry, _)| Location::new(registry, "").covers(&image)) {
            let at_mirror = format!("{mirror}/{}", image.path);
            let (authority, path) = at_mirror.split_once('/').unwrap_or_default();
            let for_mirror = self.covering(&Location::new(authority, path)).into_iter();
            logins.extend(for_mirror.map(|login| RegistryCredential { mirror: Some(authority.into()), ..login }));
        }
        logins
    }

    fn covering(&self, image: &Location) -> Vec<RegistryCredential> {
        let mut found: Vec<_> = self.0.iter().filter(|(key, _)| key.covers(image)).collect();
        found.sort_by_key(|(key, _)| (std::cmp::Reverse(key.path.len()), key.host.contains('*')));
        found.into_iter().take(MAX_CREDENTIALS).map(|(_, credential)| credential.clone()).collect()
    }
}

impl AuthEntry {
    fn login(self) -> Option<RegistryCredential> {
        let Some(auth) = self.auth.filter(|auth| !auth.is_empty()) else {
            let (username, password) = (self.username?, self.password.unwrap_or_default());
            return Some(RegistryCredential { username, password, mirror: None });
        };
        // The `base64` command breaks long lines.
        let auth = auth.replace(['\r', '\n'], "");
        let pair = String::from_utf8(STANDARD_NO_PAD.decode(auth.trim().trim_end_matches('=')).ok()?).ok()?;
        let (username, password) = pair.split_once(':')?;
        Some(RegistryCredential { username: username.into(), password: password.into(), mirror: None })
    }
}

struct Location {
    host: String,
    port: Option<String>,
    path: String,
}

impl Location {
    fn new(authority: &str, path: &str) -> Self {
        let (host, port) = match authority.rsplit_once(':').filter(|(_, port)| !port.ends_with(']')) {
            Some((host, port)) => (host, Some(port.to_owned())),
            None => (authority, None),
        };
        let host = if matches!(host, "docker.io" | "registry-1.docker.io") { DOCKER_HUB } else { host };
        Self { host: host.to_lowercase(), port, path: path.to_owned() }
    }

    fn of_key(key: &str) -> Self {
        let key = key.split_once("://").map_or(key, |(_, rest)| rest);
        let (authority, path) = key.split_once('/').unwrap_or((key, ""));
        Self::new(authority, path.strip_prefix("v1/").or_else(|| path.strip_prefix("v2/")).unwrap_or(path))
    }

    /// `None` for an invalid name, which the agent refuses to pull.
    fn of_image(image: &str) -> Option<Self> {
        let image: image_reference::Reference = image.parse().ok()?;
        Some(Self::new(&image.host, &image.repository))
    }

    fn covers(&self, image: &Self) -> bool {
        let (patterns, labels) = (self.host.split('.'), image.host.split('.'));
        self.port == image.port
            && image.path.starts_with(&self.path)
            && patterns.clone().count() == labels.clone().count()
            && patterns.zip(labels).all(|(pattern, label)| WildMatch::new(pattern).matches(label))
    }
}
