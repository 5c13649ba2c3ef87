//! Reads images in Amazon ECR on the controller's own identity, which never reaches an instance.
//!
//! An ECR login opens every repository that its maker can read. So an agent gets none: it gets one image's manifests,
//! and signed URLs for that image's layers.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use aws_config::SdkConfig;
use aws_config::timeout::TimeoutConfig;
use aws_sdk_ecr::Client;
use aws_sdk_ecr::config::Region;
use aws_sdk_ecr::types::ImageIdentifier;
use futures::{StreamExt, TryStreamExt, stream};
use image_reference::{Reference, Target, canonical_host};
use parking_lot::Mutex;
use provider_core::SingleFlight;
use provider_core::cloud::CloudError;
use serde::Deserialize;
use tokio::time::Instant;
use vm_agent_proto::v1::{Blob, ResolvedImage};

/// How long an image's URLs are handed out again. ECR signs them for an hour.
const REUSE: Duration = Duration::from_mins(5);
const CALL_LIMIT: Duration = Duration::from_secs(10);
const CONCURRENT_CALLS: usize = 16;
/// Whoever can push an image decides how much it lists.
const MAX_MANIFESTS: usize = 16;
const MAX_BLOBS: usize = 1024;
const MAX_CACHED: usize = 256;
const MEDIA_TYPES: [&str; 4] = [
    "application/vnd.oci.image.index.v1+json",
    "application/vnd.oci.image.manifest.v1+json",
    "application/vnd.docker.distribution.manifest.list.v2+json",
    "application/vnd.docker.distribution.manifest.v2+json",
];

/// Resolves images in ECR for agents.
pub struct EcrImages {
    config: SdkConfig,
    /// The pull-through caches, by the registry that each stands in for.
    caches: BTreeMap<String, String>,
    /// By reference. A tag may have just moved, so it is always read anew.
    lookups: SingleFlight<String, Arc<ResolvedImage>>,
    recent: Mutex<Recent>,
}

/// When each image was resolved, by repository and first manifest.
type Recent = BTreeMap<(Repository, String), (Instant, Arc<ResolvedImage>)>;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Repository {
    pub account: String,
    pub region: String,
    pub name: String,
}

/// As much of a manifest or an index as says what else is needed.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Document {
    manifests: Vec<Descriptor>,
    config: Option<Descriptor>,
    layers: Vec<Descriptor>,
}

#[derive(Deserialize)]
struct Descriptor {
    digest: String,
    platform: Option<Platform>,
}

#[derive(Deserialize)]
struct Platform {
    os: String,
    architecture: String,
}

impl Descriptor {
    fn may_suit_an_instance(&self) -> bool {
        let architectures = ["amd64", "x86_64", "x86-64", "arm64", "aarch64"];
        self.platform.as_ref().is_none_or(|it| it.os == "linux" && architectures.contains(&it.architecture.as_str()))
    }
}

impl EcrImages {
    /// Reads with the credentials of `config`.
    pub fn new(config: &SdkConfig) -> Self {
        Self {
            config: config.clone(),
            caches: BTreeMap::new(),
            lookups: SingleFlight::default(),
            recent: Mutex::default(),
        }
    }

    /// Also reads the images of each registry whose mirror is in ECR. `mirrors` is
    /// [`AgentSettings::mirror_hosts`](crate::fleet::AgentSettings::mirror_hosts).
    pub fn mirrors(self, mirrors: BTreeMap<String, String>) -> Self {
        let caches = mirrors.into_iter().filter_map(|(registry, mirror)| Some((canonical_host(&registry)?, mirror)));
        Self { caches: caches.collect(), ..self }
    }

    pub(crate) fn holds(&self, reference: &str) -> bool {
        self.locate(reference).is_some()
    }

    /// Where in ECR the image is, and the host of its mirror if that is how.
    fn locate(&self, reference: &str) -> Option<(Repository, ImageIdentifier, String)> {
        let Reference { host, repository: name, target } = reference.parse().ok()?;
        let id = match target {
            Target::Tag(tag) => ImageIdentifier::builder().image_tag(tag).build(),
            Target::Digest(digest) => ImageIdentifier::builder().image_digest(digest.to_string()).build(),
        };
        if let Some(repository) = Repository::parse(&format!("{host}/{name}")) {
            return Some((repository, id, String::new()));
        }
        let cache = self.caches.get(&host)?;
        Some((Repository::parse(&format!("{cache}/{name}"))?, id, cache.split('/').next()?.to_owned()))
    }

    /// `None` for an image that is neither in ECR nor mirrored there.
    pub(crate) async fn resolve(&self, reference: &str) -> Option<ResolvedImage> {
        let (repository, id, mirror) = self.locate(reference)?;
        let look_up = async {
            Box::pin(self.look_up(repository, id)).await.unwrap_or_else(|why| {
                Arc::new(ResolvedImage {
                    problem: format!("the controller cannot read it from ECR: {why}"),
                    ..Default::default()
                })
            })
        };
        Some(ResolvedImage {
            mirror,
            ..ResolvedImage::clone(&*self.lookups.share(reference.to_owned(), look_up).await)
        })
    }

    async fn look_up(&self, repository: Repository, id: ImageIdentifier) -> Result<Arc<ResolvedImage>, String> {
        let config = aws_sdk_ecr::config::Builder::from(&self.config)
            .region(Region::new(repository.region.clone()))
            .timeout_config(TimeoutConfig::builder().operation_timeout(CALL_LIMIT).build());
        let client = Client::from_conf(config.build());
        let key = (repository.clone(), repository.manifest(&client, id).await??);
        if let Some((_, image)) = self.recent.lock().get(&key).filter(|(since, _)| since.elapsed() < REUSE) {
            return Ok(image.clone());
        }
        let image = Arc::new(repository.image(&client, key.1.clone()).await?);
        let mut recent = self.recent.lock();
        recent.retain(|_, (since, _)| since.elapsed() < REUSE);
        if recent.len() < MAX_CACHED {
            recent.insert(key, (Instant::now(), image.clone()));
        }
        Ok(image)
    }
}

impl Repository {
    /// `None` unless `HOST/NAME` is in ECR.
    pub fn parse(location: &str) -> Option<Self> {
        let (host, name) = location.split_once('/')?;
        let (account, region) = match host.split('.').collect::<Vec<_>>()[..] {
            [account, "dkr", "ecr" | "ecr-fips", region, "amazonaws", "com"]
            | [account, "dkr", "ecr", region, "amazonaws", "com", "cn"]
            | [account, "dkr", "ecr", region, "amazonaws", "eu"]
            | [account, "dkr-ecr" | "dkr-ecr-fips", region, "on", "aws"] => (account, region),
            _ => return None,
        };
        let is_account = account.len() == 12 && account.bytes().all(|b| b.is_ascii_digit());
        let is_region = matches!(region.split('-').collect::<Vec<_>>()[..], [area, _, .., number]
        if area != "s3" && number.parse::<u8>().is_ok())
            && region.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'-');
        (is_account && is_region).then(|| Self { account: account.into(), region: region.into(), name: name.into() })
    }

    async fn image(&self, client: &Client, first: String) -> Result<ResolvedImage, String> {
        let (mut manifests, mut digests, mut next) = (vec![first], BTreeSet::new(), 0);
        while let Some(text) = manifests.get(next) {
            // The agent says what is wrong with one that cannot be read.
            let document: Document = serde_json::from_str(text).unwrap_or_default();
            digests.extend(document.config.into_iter().chain(document.layers).map(|blob| blob.digest));
            let entries: Vec<_> = document.manifests.into_iter().filter(Descriptor::may_suit_an_instance).collect();
            if manifests.len() + entries.len() > MAX_MANIFESTS || digests.len() > MAX_BLOBS {
                return Err(format!("it has more than {MAX_MANIFESTS} manifests or {MAX_BLOBS} layers"));
            }
            let by_digest = |entry: Descriptor| ImageIdentifier::builder().image_digest(entry.digest).build();
            let listed = entries.into_iter().map(|entry| self.manifest(client, by_digest(entry)));
            // A mirrored index often lists platforms that were not copied.
            manifests.extend(futures::future::try_join_all(listed).await?.into_iter().flatten());
            next += 1;
        }
        let blobs = stream::iter(digests).map(|digest| self.blob(client, digest)).buffered(CONCURRENT_CALLS);
        let manifests = manifests.into_iter().map(Into::into).collect();
        Ok(ResolvedImage { manifests, blobs: blobs.try_collect().await?, ..Default::default() })
    }

    /// The inner error says why ECR has no such manifest.
    async fn manifest(&self, client: &Client, id: ImageIdentifier) -> Result<Result<String, String>, String> {
        let call = client.batch_get_image().registry_id(&self.account).repository_name(&self.name).image_ids(id);
        let call = call.set_accepted_media_types(Some(MEDIA_TYPES.map(str::to_owned).into()));
        let reply = call.send().await.map_err(|error| CloudError::from_sdk("ecr:BatchGetImage", &error).to_string())?;
        let manifest = reply.images().iter().find_map(|image| image.image_manifest());
        let reason = reply.failures().iter().find_map(|failure| failure.failure_reason());
        Ok(manifest.map(str::to_owned).ok_or_else(|| reason.unwrap_or("the reply holds no manifest").to_owned()))
    }

    async fn blob(&self, client: &Client, digest: String) -> Result<Blob, String> {
        let call = client.get_download_url_for_layer().registry_id(&self.account).repository_name(&self.name);
        let reply = call.layer_digest(&digest).send().await;
        let reply = reply.map_err(|error| CloudError::from_sdk("ecr:GetDownloadUrlForLayer", &error).to_string())?;
        Ok(Blob { digest, url: reply.download_url.unwrap_or_default() })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn images() -> EcrImages {
        let mirrors =
            [("index.docker.io", "123456789012.dkr.ecr.eu-west-1.amazonaws.com/hub"), ("quay.io", "harbor.test/quay")];
        EcrImages::new(&SdkConfig::builder().build()).mirrors(mirrors.map(|(from, to)| (from.into(), to.into())).into())
    }

    #[test]
    fn a_reference_gives_the_region_the_repository_and_the_tag_or_digest() {
        let digest = format!("sha256:{}", "0a".repeat(32));
        for (reference, expected) in [
            ("123456789012.dkr.ecr.eu-west-1.amazonaws.com/app:1", "eu-west-1 app 1"),
            ("busybox:1", "eu-west-1 hub/library/busybox 1"),
            ("123456789012.dkr.ecr.cn-north-1.amazonaws.com.cn/a/b", "cn-north-1 a/b latest"),
            (
                &format!("123456789012.dkr-ecr.us-gov-west-1.on.aws/app:1@{digest}"),
                &format!("us-gov-west-1 app {digest}"),
            ),
        ] {
            let (Repository { region, name, .. }, id, _) = images().locate(reference).unwrap();
            let target = [id.image_tag(), id.image_digest()].map(Option::unwrap_or_default).concat();
            assert_eq!(format!("{region} {name} {target}"), expected);
        }
    }

    #[test]
    fn what_only_looks_like_ecr_is_not_read_from_it() {
        for other in [
            "quay.io/a/b",
            "public.ecr.aws/a/b",
            "123456789012.dkr.ecr.eu-west-1.amazonaws.com.example.com/app",
            "example.com/123456789012.dkr.ecr.eu-west-1.amazonaws.com/app",
            "123456789012.dkr.ecr.s3.amazonaws.com/app",
            "123456789012.dkr.ecr.s3-us-west-2.amazonaws.com/app",
        ] {
            assert!(!images().holds(other), "{other}");
        }
    }
}
