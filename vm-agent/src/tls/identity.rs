//! The agent's key, which never leaves the instance, and the certificate that it serves.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::{Mutex, RwLock};
use rcgen::{CertificateParams, KeyPair};
use rustls::client::verify_server_cert_signed_by_trust_anchor;
use rustls::pki_types::pem::{self, PemObject};
use rustls::pki_types::{CertificateDer, PrivateKeyDer, UnixTime};
use rustls::server::{ClientHello, NoServerSessionStorage, ParsedCertificate, ResolvesServerCert};
use rustls::sign::CertifiedKey;
use rustls::{CertificateError, RootCertStore, ServerConfig};
use vm_agent_proto::agent_name;

use super::crypto::provider;
use super::verifier::{ControllerOnly, check_name};
use crate::files::{read_if_present, replace_durably};
use crate::time::{Nanos, SECOND};

const KEY_FILE: &str = "key.der";
const CERTIFICATE_FILE: &str = "certificate.der";

#[derive(Debug, thiserror::Error)]
pub(crate) enum IdentityError {
    #[error("the CA certificate is not valid PEM")]
    AuthorityPem(#[source] pem::Error),
    #[error("the CA file holds no certificate")]
    NoAuthority,
    #[error("cannot use {}", .0.display())]
    File(PathBuf, #[source] io::Error),
    #[error("cannot use the agent's key")]
    Key(#[from] rcgen::Error),
    #[error("the certificate is not acceptable")]
    Certificate(#[from] rustls::Error),
}

#[derive(Debug)]
struct Served {
    key: Arc<CertifiedKey>,
    /// 0 for the self-signed certificate.
    expires_at: Nanos,
}

#[derive(Debug)]
pub(crate) struct Identity {
    name: String,
    key: KeyPair,
    roots: Arc<RootCertStore>,
    /// Locked while it is written.
    certificate_file: Mutex<PathBuf>,
    served: RwLock<Served>,
}

impl Identity {
    /// Reads the identity kept in `dir`, or makes one.
    pub fn open(dir: &Path, instance_id: &str, ca_pem: &[u8]) -> Result<Self, IdentityError> {
        let mut roots = RootCertStore::empty();
        for authority in CertificateDer::pem_slice_iter(ca_pem) {
            roots.add(authority.map_err(IdentityError::AuthorityPem)?)?;
        }
        if roots.is_empty() {
            return Err(IdentityError::NoAuthority);
        }
        let name = agent_name(instance_id);
        let key = open_key(&dir.join(KEY_FILE))?;
        let path = dir.join(CERTIFICATE_FILE);
        let stored = read_if_present(&path).map_err(|error| IdentityError::File(path.clone(), error))?;
        // One that has run out is still served: the controller sees that, and enrols the agent again.
        let served = match stored.and_then(|der| pair(&key, der.into()).ok()) {
            Some(served) => served,
            None => {
                let own = CertificateParams::new([name.clone()])?.self_signed(&key)?;
                Served { expires_at: 0, ..pair(&key, own.into())? }
            }
        };
        Ok(Self { name, key, roots: Arc::new(roots), certificate_file: Mutex::new(path), served: RwLock::new(served) })
    }

    pub fn server_config(self: &Arc<Self>) -> Result<ServerConfig, IdentityError> {
        let mut config = ServerConfig::builder_with_provider(provider())
            .with_protocol_versions(&[&rustls::version::TLS13])?
            .with_client_cert_verifier(Arc::new(ControllerOnly::new(self.roots.clone())?))
            .with_cert_resolver(self.clone());
        config.alpn_protocols = vec![b"h2".to_vec()];
        // A resumed session would skip both certificates.
        config.session_storage = Arc::new(NoServerSessionStorage {});
        config.send_tls13_tickets = 0;
        Ok(config)
    }

    pub fn signing_request(&self) -> Result<Vec<u8>, IdentityError> {
        Ok(CertificateParams::new([self.name.clone()])?.serialize_request(&self.key)?.der().to_vec())
    }

    /// When the installed certificate runs out; 0 before enrolment.
    pub fn expires_at(&self) -> Nanos {
        self.served.read().expires_at
    }

    /// Checks and stores a certificate, and serves it from the next connection on. Blocks on the disk.
    pub fn install(&self, der: &[u8]) -> Result<(), IdentityError> {
        let certificate = CertificateDer::from(der.to_vec());
        let algorithms = provider().signature_verification_algorithms.all;
        let parsed = ParsedCertificate::try_from(&certificate)?;
        verify_server_cert_signed_by_trust_anchor(&parsed, &self.roots, &[], UnixTime::now(), algorithms)?;
        check_name(&certificate, &self.name)?;
        let served = pair(&self.key, certificate)?;
        let path = self.certificate_file.lock();
        match replace_durably(&path, der) {
            // A full disk must not cut the pod off from the controller. After a restart the agent is enrolled again.
            Err(error) if error.kind() == io::ErrorKind::StorageFull => {
                tracing::warn!("the disk is full: the new certificate is kept in memory only");
            }
            stored => stored.map_err(|error| IdentityError::File(path.clone(), error))?,
        }
        *self.served.write() = served;
        Ok(())
    }
}

impl ResolvesServerCert for Identity {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        Some(self.served.read().key.clone())
    }
}

fn open_key(path: &Path) -> Result<KeyPair, IdentityError> {
    let failed = |error| IdentityError::File(path.to_owned(), error);
    if let Some(der) = read_if_present(path).map_err(failed)? {
        return Ok(KeyPair::try_from(der)?);
    }
    // The curve with the quickest handshake.
    let key = KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)?;
    replace_durably(path, key.serialized_der()).map_err(failed)?;
    Ok(key)
}

/// Fails unless the certificate is for this key.
fn pair(key: &KeyPair, certificate: CertificateDer<'static>) -> Result<Served, rustls::Error> {
    let (_, parsed) = x509_parser::parse_x509_certificate(&certificate).map_err(|_| CertificateError::BadEncoding)?;
    let expires_at = parsed.validity().not_after.timestamp().saturating_mul(SECOND);
    let key = CertifiedKey::from_der(vec![certificate], PrivateKeyDer::Pkcs8(key.serialize_der().into()), &provider())?;
    Ok(Served { key: Arc::new(key), expires_at })
}
