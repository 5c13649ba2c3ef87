//! The CAs that client certificates are verified against.

use std::convert::Infallible;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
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

type Verifier = Arc<dyn ClientCertVerifier>;

#[derive(Default)]
pub(super) struct ClientCa {
    /// The cluster's own, and then the others. Those of an old EKS cluster are too many to find one among.
    verifiers: watch::Sender<[Option<Verifier>; 2]>,
    has_rejected: AtomicBool,
}

impl ClientCa {
    pub async fn follow_file(&self, path: &Path) -> Infallible {
        let mut last_problem = None;
        loop {
            let loaded = async { self.load(1, certificates(&tokio::fs::read(path).await?)?) }.await;
            warn_once(&path.to_string_lossy(), loaded, &mut last_problem);
            tokio::time::sleep(FILE_CHECK_PERIOD).await;
        }
    }

    pub async fn follow_cluster(&self, client: Client) -> Infallible {
        let api = Api::namespaced(client, "kube-system");
        let of_clients = async {
            let mut watch = Watch::named(api.clone(), CONFIG_MAP, |map: ConfigMap| map.data?.remove("client-ca-file"));
            let mut last_problem = None;
            loop {
                let loaded = watch.next().await.into_latest().map_err(BoxError::from).and_then(|pem| {
                    self.load(1, certificates(pem.flatten().ok_or("it has no entry client-ca-file")?.as_bytes())?)
                });
                warn_once(CONFIG_MAP, loaded, &mut last_problem);
            }
        };
        // On EKS it signs the API server's certificate for kubelets. Elsewhere the bundle may hold public CAs too.
        let of_cluster = async {
            let mut watch = Watch::named(api.clone(), "kube-root-ca.crt", |map: ConfigMap| map.data?.remove("ca.crt"));
            loop {
                if let Ok(Some(Some(pem))) = watch.next().await.into_latest() {
                    let own = certificates(pem.as_bytes()).unwrap_or_default().into_iter().filter(is_of_kubernetes);
                    let _ = self.load(0, own.collect());
                }
            }
        };
        tokio::select! {
            biased;
            never = of_cluster => never,
            never = of_clients => never,
        }
    }

    /// On an error the old authorities stay.
    fn load(&self, place: usize, authorities: Vec<CertificateDer<'static>>) -> Result<(), BoxError> {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(authorities);
        let verifier = WebPkiClientVerifier::builder_with_provider(roots.into(), crypto_provider()).build()?;
        self.verifiers.send_modify(|verifiers| verifiers[place] = Some(verifier));
        Ok(())
    }

    /// The common name is the user, and the organizations are the groups.
    pub async fn identify(&self, chain: &[CertificateDer<'_>]) -> Option<UserInfo> {
        let (leaf, intermediates) = chain.split_first()?;
        let mut current = self.verifiers.subscribe();
        let loaded = current.wait_for(|verifiers| verifiers.iter().any(Option::is_some));
        let verifiers = tokio::time::timeout(FIRST_LOAD_LIMIT, loaded).await.ok()?.ok()?.clone();
        if !verifiers.iter().flatten().any(|it| it.verify_client_cert(leaf, intermediates, UnixTime::now()).is_ok()) {
            if !self.has_rejected.swap(true, Ordering::Relaxed) {
                tracing::warn!(
                    "a client certificate was not accepted; if logs and exec fail, set kubeletApi.clientCaFile"
                );
            }
            return None;
        }
        let (_, leaf) = x509_parser::parse_x509_certificate(leaf).ok()?;
        let name = leaf.subject().iter_common_name().last()?.as_str().ok().filter(|name| !name.is_empty())?;
        let groups = leaf.subject().iter_organization().filter_map(|group| group.as_str().ok());
        let groups = groups.chain(["system:authenticated"]).map(str::to_owned).collect();
        Some(UserInfo { username: Some(name.to_owned()), groups: Some(groups), ..Default::default() })
    }
}

fn certificates(pem: &[u8]) -> Result<Vec<CertificateDer<'static>>, BoxError> {
    Ok(CertificateDer::pem_slice_iter(pem).collect::<Result<_, _>>()?)
}

fn is_of_kubernetes(authority: &CertificateDer<'_>) -> bool {
    x509_parser::parse_x509_certificate(authority).is_ok_and(|(_, it)| it.subject().to_string() == "CN=kubernetes")
}

fn warn_once(source: &str, outcome: Result<(), BoxError>, last_problem: &mut Option<String>) {
    let problem = outcome.err().map(|error| error_chain(&*error));
    if problem.is_some() && problem != *last_problem {
        tracing::warn!(source, problem, "cannot read the authorities for the kubelet API's client certificates");
    }
    *last_problem = problem;
}
