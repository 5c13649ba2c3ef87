//! The CAs that client certificates are verified against.

use std::convert::Infallible;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::authentication::v1::UserInfo;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::{Api, Client};
use rustls::RootCertStore;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, UnixTime};
use rustls::server::WebPkiClientVerifier;
use rustls::server::danger::ClientCertVerifier;
use tokio::sync::watch;

use crate::tls::{FILE_CHECK_PERIOD, crypto_provider};
use crate::{BoxError, Watch, error_chain};

const CONFIG_MAP: &str = "extension-apiserver-authentication";
/// How long a request waits for the authorities to be read for the first time.
const FIRST_LOAD_LIMIT: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(super) struct ClientCa(watch::Sender<Option<Arc<dyn ClientCertVerifier>>>);

impl ClientCa {
    pub async fn follow_file(&self, path: &Path) -> Infallible {
        let mut last_problem = None;
        loop {
            let loaded = async { self.load(&tokio::fs::read(path).await?) }.await;
            warn_once(&path.to_string_lossy(), loaded, &mut last_problem);
            tokio::time::sleep(FILE_CHECK_PERIOD).await;
        }
    }

    pub async fn follow_cluster(&self, client: Client) -> Infallible {
        let bundle = |map: ConfigMap| map.data?.remove("client-ca-file");
        let mut watch = Watch::named(Api::namespaced(client, "kube-system"), CONFIG_MAP, bundle);
        let mut last_problem = None;
        loop {
            let latest = watch.next().await.into_latest().map_err(BoxError::from);
            let loaded =
                latest.and_then(|pem| self.load(pem.flatten().ok_or("it has no entry client-ca-file")?.as_bytes()));
            warn_once(CONFIG_MAP, loaded, &mut last_problem);
        }
    }

    /// On an error the old authorities stay.
    fn load(&self, pem: &[u8]) -> Result<(), BoxError> {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(CertificateDer::pem_slice_iter(pem).collect::<Result<Vec<_>, _>>()?);
        let verifier = WebPkiClientVerifier::builder_with_provider(roots.into(), crypto_provider()).build()?;
        self.0.send_replace(Some(verifier));
        Ok(())
    }

    /// The common name is the user, and the organizations are the groups.
    pub async fn identify(&self, chain: &[CertificateDer<'_>]) -> Option<UserInfo> {
        let (leaf, intermediates) = chain.split_first()?;
        let mut current = self.0.subscribe();
        let verifier =
            tokio::time::timeout(FIRST_LOAD_LIMIT, current.wait_for(Option::is_some)).await.ok()?.ok()?.clone()?;
        if let Err(error) = verifier.verify_client_cert(leaf, intermediates, UnixTime::now()) {
            tracing::debug!(%error, "a client certificate was not accepted");
            return None;
        }
        let (_, leaf) = x509_parser::parse_x509_certificate(leaf).ok()?;
        let name = leaf.subject().iter_common_name().last()?.as_str().ok().filter(|name| !name.is_empty())?;
        let groups = leaf.subject().iter_organization().filter_map(|group| group.as_str().ok());
        let groups = groups.chain(["system:authenticated"]).map(str::to_owned).collect();
        Some(UserInfo { username: Some(name.to_owned()), groups: Some(groups), ..Default::default() })
    }
}

fn warn_once(source: &str, outcome: Result<(), BoxError>, last_problem: &mut Option<String>) {
    let problem = outcome.err().map(|error| error_chain(&*error));
    if problem.is_some() && problem != *last_problem {
        tracing::warn!(source, problem, "cannot read the authorities for the kubelet API's client certificates");
    }
    *last_problem = problem;
}
