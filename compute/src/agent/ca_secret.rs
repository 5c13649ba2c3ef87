//! Keeping the authority in a Secret.
//!
//! Agents trust only the authority that they were launched with. So each one that a release has used also has a copy,
//! in the Secret `NAME-DIGEST`, and whichever Secret is deleted is written again from the others.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::time::Duration;

use aws_lc_rs::digest::{SHA256, digest};
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::Secret;
use kube::ResourceExt;
use kube::api::{Api, ListParams, ObjectMeta, PostParams};
use provider_core::cloud::Backoff;
use provider_core::{BoxError, error_chain};

use super::authority::{Authority, AuthorityError};

const VERSION_KEY: &str = "version";
const CERTIFICATE_KEY: &str = "tls.crt";
const PRIVATE_KEY: &str = "tls.key";
const VERSION: &str = "1";
/// On a copy: [`OWN`], or [`INHERITED`] for one that is used only to reach the agents of a release that was taken over.
const COPY_LABEL: &str = "solopod.io/agent-ca";
const OWN: &str = "own";
const INHERITED: &str = "inherited";
const DIGEST_DIGITS: usize = 8;
const CHECK_PERIOD: Duration = Duration::from_secs(5);
const REQUEST_LIMIT: Duration = Duration::from_secs(30);

/// The Secrets that hold a release's authorities. It gets, lists and creates them.
#[derive(Clone, Debug)]
pub struct AuthoritySecrets {
    secrets: Api<Secret>,
    name: String,
}

async fn request<T>(call: impl Future<Output = kube::Result<T>>) -> Result<T, AuthorityError> {
    let answer = tokio::time::timeout(REQUEST_LIMIT, call).await;
    let answer = answer.unwrap_or_else(|late| Err(kube::Error::Service(late.into())));
    answer.map_err(|error| AuthorityError::Kubernetes(Box::new(error)))
}

impl Authority {
    /// Reads the authority from the Secret `name` or its latest copy, or makes and stores one.
    ///
    /// `instances_exist` is awaited only if there is none to read. If it gives true, none is made, as their agents would
    /// not trust it.
    ///
    /// # Errors
    /// If the API server fails, or there is none to read and `instances_exist` gives true or fails.
    pub async fn load_or_create(
        secrets: &Api<Secret>,
        name: &str,
        instances_exist: impl Future<Output = Result<bool, BoxError>>,
    ) -> Result<Self, AuthorityError> {
        let store = AuthoritySecrets::new(secrets.clone(), name);
        let problem = match request(secrets.get_opt(name)).await?.map(|secret| decode(name, &secret)) {
            Some(Ok(authority)) => return Ok(authority),
            Some(Err(malformed)) => Some(malformed),
            None => None,
        };
        let is_own = |copy: &Secret| copy.labels().get(COPY_LABEL).is_some_and(|kind| kind == OWN);
        let mut copies = store.copies().await?.into_iter().rev().filter(is_own);
        if let Some(authority) = copies.find_map(|copy| decode(name, &copy).ok()) {
            tracing::warn!("Secret {name} is missing or cannot be read, so its copy is used");
            return Ok(authority);
        }
        if instances_exist.await.map_err(AuthorityError::Unknown)? {
            return Err(problem.unwrap_or_else(|| AuthorityError::Lost(name.to_owned())));
        }
        let authority = Self::generate()?;
        if let Some(malformed) = problem {
            tracing::warn!("{malformed}; it is left as it is, and new instances get a new CA");
            store.create(&store.copy(&authority, OWN)).await?;
        } else if !store.create(&encode(name, &authority)).await? {
            return decode(name, &request(secrets.get(name)).await?);
        }
        Ok(authority)
    }
}

impl AuthoritySecrets {
    /// The Secret `name` and its copies.
    pub fn new(secrets: Api<Secret>, name: impl Into<String>) -> Self {
        Self { secrets, name: name.into() }
    }

    /// Reads the authority, or makes and stores one, and tries until the API server answers. If it and all its copies
    /// are lost, new pods get a new one; the old pods run on, and say what they lack.
    ///
    /// # Errors
    /// If no key or certificate can be made.
    pub async fn load(&self) -> Result<Authority, AuthorityError> {
        let mut backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(30));
        loop {
            match Authority::load_or_create(&self.secrets, &self.name, async { Ok(false) }).await {
                Err(error @ AuthorityError::Kubernetes(_)) => {
                    tracing::warn!(error = error_chain(&error), "no certificate authority yet");
                }
                outcome => return outcome,
            }
            backoff.wait().await;
        }
    }

    /// Keeps `current` and every authority that turns up in these Secrets stored, and gives each to `found` once.
    pub async fn keep(&self, current: Authority, found: impl Fn(Authority)) -> Infallible {
        let mut known = BTreeMap::from([(self.copy_name(&current), (current.clone(), OWN))]);
        loop {
            if let Err(error) = self.check(&current, &mut known, &found).await {
                tracing::warn!(error = error_chain(&error), "cannot check the Secrets of the agents' CA");
            }
            tokio::time::sleep(CHECK_PERIOD).await;
        }
    }

    async fn check(
        &self,
        current: &Authority,
        known: &mut BTreeMap<String, (Authority, &'static str)>,
        found: impl Fn(Authority),
    ) -> Result<(), AuthorityError> {
        let stored = self.all().await?;
        for secret in &stored {
            let Ok(authority) = decode(&self.name, secret) else { continue };
            let kind = if secret.labels().get(COPY_LABEL).is_some_and(|it| it == INHERITED) { INHERITED } else { OWN };
            known.entry(self.copy_name(&authority)).or_insert_with(|| {
                found(authority.clone());
                (authority, kind)
            });
        }
        let is_missing = |name: &String| stored.iter().all(|secret| secret.name_any() != *name);
        for (_, (authority, kind)) in known.iter().filter(|(name, _)| is_missing(name)) {
            self.create(&self.copy(authority, kind)).await?;
        }
        if is_missing(&self.name) && self.create(&encode(&self.name, current)).await? {
            tracing::warn!("Secret {} was deleted, and has been written again", self.name);
        }
        Ok(())
    }

    /// Copies the authorities of a release whose pods this one takes over.
    ///
    /// # Errors
    /// If a Secret cannot be read or written.
    pub async fn inherit(&self, from: &Self) -> Result<(), AuthorityError> {
        for authority in from.all().await?.iter().filter_map(|secret| decode(&from.name, secret).ok()) {
            self.create(&self.copy(&authority, INHERITED)).await?;
        }
        Ok(())
    }

    /// By listing, which unlike reading is allowed in every namespace.
    async fn all(&self) -> Result<Vec<Secret>, AuthorityError> {
        let named = ListParams::default().fields(&format!("metadata.name={}", self.name));
        Ok([self.copies().await?, request(self.secrets.list(&named)).await?.items].concat())
    }

    /// The oldest first.
    async fn copies(&self) -> Result<Vec<Secret>, AuthorityError> {
        let mut copies = request(self.secrets.list(&ListParams::default().labels(COPY_LABEL))).await?.items;
        copies.retain(|copy| copy.name_any().rsplit_once('-').is_some_and(|(original, _)| original == self.name));
        copies.sort_by_key(ResourceExt::creation_timestamp);
        Ok(copies)
    }

    fn copy_name(&self, authority: &Authority) -> String {
        format!("{}-{}", self.name, &hex::encode(digest(&SHA256, authority.certificate()))[..DIGEST_DIGITS])
    }

    fn copy(&self, authority: &Authority, kind: &str) -> Secret {
        let mut copy = encode(&self.copy_name(authority), authority);
        copy.labels_mut().insert(COPY_LABEL.to_owned(), kind.to_owned());
        copy
    }

    /// Returns false if one of its name exists.
    async fn create(&self, secret: &Secret) -> Result<bool, AuthorityError> {
        request(async {
            match self.secrets.create(&PostParams::default(), secret).await {
                Err(kube::Error::Api(status)) if status.code == 409 => Ok(false),
                created => created.map(|_| true),
            }
        })
        .await
    }
}

fn encode(name: &str, authority: &Authority) -> Secret {
    let key = authority.key_pem();
    let data = [(VERSION_KEY, VERSION), (CERTIFICATE_KEY, authority.certificate_pem()), (PRIVATE_KEY, &key)];
    Secret {
        metadata: ObjectMeta { name: Some(name.to_owned()), ..ObjectMeta::default() },
        type_: Some("kubernetes.io/tls".to_owned()),
        immutable: Some(true),
        data: Some(BTreeMap::from(data.map(|(key, value)| (key.to_owned(), ByteString(value.into()))))),
        ..Secret::default()
    }
}

fn decode(name: &str, secret: &Secret) -> Result<Authority, AuthorityError> {
    let malformed = |problem| AuthorityError::Malformed { secret: name.to_owned(), problem };
    let text = |key: &str| {
        let value = secret.data.as_ref().and_then(|data| data.get(key));
        value
            .and_then(|value| str::from_utf8(&value.0).ok())
            .ok_or_else(|| malformed(format!("it has no text at {key}")))
    };
    match text(VERSION_KEY)? {
        VERSION => Authority::from_pem(text(CERTIFICATE_KEY)?, text(PRIVATE_KEY)?)
            .map_err(|error| malformed(error_chain(&error))),
        other => Err(malformed(format!("its format is version {other:?}"))),
    }
}

#[cfg(test)]
mod tests {
    use base64::prelude::*;
    use serde_json::json;

    use super::*;

    fn stored(version: &str, authority: &Authority) -> Secret {
        let data = json!({
            "version": BASE64_STANDARD.encode(version),
            "tls.crt": BASE64_STANDARD.encode(authority.certificate_pem()),
            "tls.key": BASE64_STANDARD.encode(authority.key_pem()),
        });
        serde_json::from_value(json!({ "metadata": { "name": "ca" }, "data": data })).unwrap()
    }

    #[test]
    fn version_1_is_what_is_written_and_read() {
        let authority = Authority::generate().unwrap();
        let secret = stored("1", &authority);
        assert_eq!(encode("ca", &authority).data, secret.data);
        assert_eq!(decode("ca", &secret).unwrap().certificate(), authority.certificate());
    }

    #[test]
    fn a_later_format_is_refused_by_name() {
        let error = decode("ca", &stored("2", &Authority::generate().unwrap())).unwrap_err();
        assert!(error.to_string().ends_with(r#"its format is version "2""#), "{error}");
    }
}
