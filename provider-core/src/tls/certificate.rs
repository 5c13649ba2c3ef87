//! The certificate that a server presents, and the places that it is reloaded from.

use std::convert::{Infallible, identity};
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Secret;
use kube::{Api, Client};
use rustls::pki_types::pem::{self, PemObject};
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::{ClientHello, ResolvesServerCert};
use rustls::sign::CertifiedKey;
use tokio::sync::watch;

use crate::{Watch, error_chain};

/// Files are read again on a timer, because a mounted Secret changes by a swap of links that file watches miss.
pub(crate) const FILE_CHECK_PERIOD: Duration = Duration::from_secs(5);

/// Why a certificate and key cannot be used.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum CertificateError {
    /// The certificate is not PEM-encoded X.509.
    #[error("the certificate is not PEM-encoded X.509")]
    Certificate,
    /// The key is not a PEM-encoded private key.
    #[error("the key is not a PEM-encoded private key")]
    Key,
    /// The key is of an unknown kind, or belongs to another certificate.
    #[error("the key does not fit the certificate")]
    Mismatch(#[source] rustls::Error),
    /// A file could not be read.
    #[error("could not read {}", .0.display())]
    Read(PathBuf, #[source] std::io::Error),
    /// The Secret lacks an entry.
    #[error("it has no entry {0}")]
    MissingEntry(&'static str),
}

#[derive(Default)]
struct CertificateState {
    current: Option<(Arc<CertifiedKey>, Timestamp)>,
    problem: Option<String>,
}

/// The certificate that a server presents. Clones share it. It begins empty, and handshakes fail until it is set.
#[derive(Clone, Default)]
pub struct ServingCertificate(watch::Sender<CertificateState>);

impl ServingCertificate {
    /// Presents this chain from the next handshake on, and returns when it expires.
    ///
    /// # Errors
    /// If either is not valid PEM, or the key does not fit the certificate. The old certificate stays.
    pub fn set_pem(&self, chain: &[u8], key: &[u8]) -> Result<Timestamp, CertificateError> {
        let chain: Result<Vec<_>, pem::Error> = CertificateDer::pem_slice_iter(chain).collect();
        let chain = chain.map_err(|_| CertificateError::Certificate)?;
        let expiry = chain.first().and_then(expiry_of).ok_or(CertificateError::Certificate)?;
        // The parser's own error may quote the key.
        let key = PrivateKeyDer::from_pem_slice(key).map_err(|_| CertificateError::Key)?;
        let key = CertifiedKey::from_der(chain, key, &crypto_provider()).map_err(CertificateError::Mismatch)?;
        self.0.send_if_modified(|state| {
            let is_new = state.current.as_ref().is_none_or(|(old, _)| old.cert != key.cert);
            if is_new {
                tracing::info!(%expiry, "loaded a serving certificate");
                state.current = Some((Arc::new(key), expiry));
            }
            state.problem.take().is_some() || is_new
        });
        Ok(expiry)
    }

    /// When the present certificate expires, if there is one.
    pub fn expiry(&self) -> Option<Timestamp> {
        self.0.borrow().current.as_ref().map(|(_, expiry)| *expiry)
    }

    /// Keeps the certificate equal to two PEM files. While they are missing or broken the last good one stays.
    pub async fn follow_files(&self, chain: &Path, key: &Path) -> Infallible {
        loop {
            let load = async { self.set_pem(&read(chain).await?, &read(key).await?) };
            if let Err(error) = load.await {
                self.set_problem(format!("{} cannot be used: {}", chain.display(), error_chain(&error)));
            }
            tokio::time::sleep(FILE_CHECK_PERIOD).await;
        }
    }

    /// Keeps the certificate equal to the entries `tls.crt` and `tls.key` of a Secret. While that is missing or broken
    /// the last good one stays.
    pub async fn follow_secret(&self, client: Client, namespace: &str, name: &str) -> Infallible {
        let mut watch = Watch::named(Api::<Secret>::namespaced(client, namespace), name, identity);
        loop {
            let problem = match watch.next().await.into_latest() {
                Ok(Some(secret)) => match self.load_secret(&secret) {
                    Ok(_) => continue,
                    Err(error) => format!("cannot be used: {}", error_chain(&error)),
                },
                Ok(None) => "does not exist".to_owned(),
                // A watch that resumes sends no event, so nothing would clear the problem.
                Err(_) if self.expiry().is_some() => continue,
                Err(error) => format!("cannot be read: {error}"),
            };
            self.set_problem(format!("the Secret {namespace}/{name} {problem}"));
        }
    }

    fn load_secret(&self, secret: &Secret) -> Result<Timestamp, CertificateError> {
        let entry =
            |name| secret.data.as_ref().and_then(|data| data.get(name)).ok_or(CertificateError::MissingEntry(name));
        self.set_pem(&entry("tls.crt")?.0, &entry("tls.key")?.0)
    }

    /// Notes why no newer certificate can be had. The next one that is set clears the note.
    pub(crate) fn set_problem(&self, problem: String) {
        self.0.send_if_modified(|state| {
            let is_new = state.problem.as_ref() != Some(&problem);
            if is_new {
                tracing::warn!(problem, "cannot get a serving certificate");
                state.problem = Some(problem);
            }
            is_new
        });
    }

    pub(crate) fn problem(&self) -> Option<String> {
        self.0.borrow().problem.clone()
    }

    /// Resolves at the first change of the certificate or the problem after this call.
    pub(crate) fn changed(&self) -> impl Future<Output = ()> + use<> {
        let mut changes = self.0.subscribe();
        async move { changes.changed().await.unwrap_or_default() }
    }
}

async fn read(path: &Path) -> Result<Vec<u8>, CertificateError> {
    tokio::fs::read(path).await.map_err(|error| CertificateError::Read(path.to_owned(), error))
}

fn expiry_of(certificate: &CertificateDer<'_>) -> Option<Timestamp> {
    let (_, certificate) = x509_parser::parse_x509_certificate(certificate).ok()?;
    // The year 9999, which stands for "never", is just out of range.
    Some(Timestamp::from_second(certificate.validity().not_after.timestamp()).unwrap_or(Timestamp::MAX))
}

impl ResolvesServerCert for ServingCertificate {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        self.0.borrow().current.as_ref().map(|(key, _)| key.clone())
    }
}

impl fmt::Debug for ServingCertificate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ServingCertificate").field("expiry", &self.expiry()).finish_non_exhaustive()
    }
}

/// Chosen explicitly, so that a program need not install a default provider.
pub(crate) fn crypto_provider() -> Arc<rustls::crypto::CryptoProvider> {
    Arc::new(rustls::crypto::aws_lc_rs::default_provider())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn expiring_in(year: i32) -> (String, String) {
        let key = rcgen::KeyPair::generate().unwrap();
        let mut params = rcgen::CertificateParams::default();
        params.not_after = rcgen::date_time_ymd(year, 1, 1);
        (params.self_signed(&key).unwrap().pem(), key.serialize_pem())
    }

    #[test]
    fn a_broken_pair_leaves_the_old_one_in_place() {
        let ((chain, key), (other_chain, _)) = (expiring_in(2040), expiring_in(2041));
        let certificate = ServingCertificate::default();
        certificate.set_pem(chain.as_bytes(), key.as_bytes()).unwrap();
        let refusal = |chain: &str, key: &str| certificate.set_pem(chain.as_bytes(), key.as_bytes()).unwrap_err();
        assert!(matches!(refusal(&other_chain, &key), CertificateError::Mismatch(_)));
        assert!(matches!(refusal("", &key), CertificateError::Certificate));
        assert!(matches!(refusal(&chain, &chain), CertificateError::Key));
        assert_eq!(certificate.expiry().unwrap().to_string(), "2040-01-01T00:00:00Z");
    }

    #[tokio::test(start_paused = true)]
    async fn files_are_picked_up_when_they_appear_and_when_they_change() {
        let dir = tempfile::tempdir().unwrap();
        let (chain_file, key_file) = (dir.path().join("crt"), dir.path().join("key"));
        let certificate = ServingCertificate::default();
        let check = async {
            certificate.changed().await;
            assert!(certificate.problem().unwrap().contains("could not read"));
            for year in [2040, 2041] {
                let (chain, key) = expiring_in(year);
                std::fs::write(&chain_file, chain).unwrap();
                std::fs::write(&key_file, key).unwrap();
                certificate.changed().await;
                assert_eq!(certificate.expiry().unwrap().to_string(), format!("{year}-01-01T00:00:00Z"));
                assert_eq!(certificate.problem(), None);
            }
        };
        tokio::select! {
            biased;
            () = check => {}
            never = certificate.follow_files(&chain_file, &key_file) => match never {},
        }
    }
}
