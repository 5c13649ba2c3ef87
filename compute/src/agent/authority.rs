//! The certificate authority of one installation.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use provider_core::InstanceId;
use rcgen::{
    BasicConstraints, CertificateParams, CertificateSigningRequestParams, DistinguishedName, DnType,
    ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair, KeyUsagePurpose,
};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use time::OffsetDateTime;
use vm_agent_proto::{CONTROLLER_NAME, agent_name};

/// The CA is part of every instance's user data, so it has to outlast them all.
const CA_LIFETIME: Duration = Duration::from_secs(50 * 365 * 24 * 3600);
/// An instance's clock may be behind ours.
const CLOCK_SKEW: Duration = Duration::from_secs(3600);

/// Signs the certificates by which the controller and its agents know each other.
#[derive(Clone)]
pub struct Authority {
    issuer: Arc<Issuer<'static, KeyPair>>,
    certificate: CertificateDer<'static>,
    certificate_pem: String,
}

/// Why the certificate authority cannot be had or used.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum AuthorityError {
    /// A key or certificate could not be read, made or signed.
    #[error("cannot read or make a certificate")]
    Certificate(#[from] rcgen::Error),
    /// The certificate is not in PEM.
    #[error("the CA certificate is not PEM")]
    Pem(#[from] rustls::pki_types::pem::Error),
    /// TLS refuses the certificates.
    #[error("the CA cannot be used for TLS")]
    Tls(#[source] provider_core::BoxError),
    /// The API server refused or failed.
    #[error("cannot read or create the CA Secret")]
    Kubernetes(#[source] Box<kube::Error>),
    /// The Secret holds something else.
    #[error("Secret {secret} is not a Solopod CA that this version can read: {problem}")]
    Malformed {
        /// Its name.
        secret: String,
        /// What is wrong with it.
        problem: String,
    },
    /// The Secret is gone, and instances that trust it remain.
    #[error(
        "Secret {0} is missing, but instances that trust it exist; restore it from a backup, or end them with \
         `node-agent cleanup`"
    )]
    Lost(String),
    /// It is not known whether instances remain.
    #[error("cannot tell whether instances exist that trust an earlier CA")]
    Unknown(#[source] provider_core::BoxError),
}

impl Authority {
    /// Makes a new authority, which no instance trusts yet.
    ///
    /// # Errors
    /// If no key can be made.
    pub fn generate() -> Result<Self, AuthorityError> {
        let key = new_key()?;
        let mut params = valid_for(CA_LIFETIME, "Solopod agent CA");
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
        Self::from_pem(&params.self_signed(&key)?.pem(), &key.serialize_pem())
    }

    pub(super) fn from_pem(certificate_pem: &str, key_pem: &str) -> Result<Self, AuthorityError> {
        let certificate = CertificateDer::from_pem_slice(certificate_pem.as_bytes())?;
        let issuer = Issuer::from_ca_cert_der(&certificate, KeyPair::from_pem(key_pem)?)?;
        Ok(Self { issuer: Arc::new(issuer), certificate, certificate_pem: certificate_pem.to_owned() })
    }

    /// The public certificate, for user data.
    pub fn certificate_pem(&self) -> &str {
        &self.certificate_pem
    }

    pub(super) fn key_pem(&self) -> String {
        self.issuer.key().serialize_pem()
    }

    pub(super) fn certificate(&self) -> &CertificateDer<'static> {
        &self.certificate
    }

    /// A client certificate whose key never leaves this process.
    pub(super) fn certify_controller(&self) -> Result<(CertificateDer<'static>, PrivateKeyDer<'static>), rcgen::Error> {
        let key = new_key()?;
        let params = leaf(CONTROLLER_NAME, ExtendedKeyUsagePurpose::ClientAuth, CA_LIFETIME)?;
        let certificate = params.signed_by(&key, &self.issuer)?;
        Ok((certificate.der().clone(), PrivateKeyDer::Pkcs8(key.serialize_der().into())))
    }

    /// A server certificate for the key in `request`. Nothing else that the agent asked for is granted.
    pub(super) fn certify_agent(
        &self,
        id: &InstanceId,
        request: &[u8],
        lifetime: Duration,
    ) -> Result<CertificateDer<'static>, rcgen::Error> {
        let key = CertificateSigningRequestParams::from_der(&request.into())?.public_key;
        let params = leaf(&agent_name(id.as_str()), ExtendedKeyUsagePurpose::ServerAuth, lifetime)?;
        Ok(params.signed_by(&key, &self.issuer)?.der().clone())
    }
}

impl fmt::Debug for Authority {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Authority").finish_non_exhaustive()
    }
}

fn valid_for(lifetime: Duration, common_name: &str) -> CertificateParams {
    let now = OffsetDateTime::now_utc();
    let mut params = CertificateParams::default();
    params.not_before = now - CLOCK_SKEW;
    params.not_after = now + lifetime.min(CA_LIFETIME);
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, common_name);
    params
}

/// P-256, as the agents' keys are. Each connection checks signatures, which takes several times longer with P-384.
fn new_key() -> Result<KeyPair, rcgen::Error> {
    KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)
}

fn leaf(name: &str, purpose: ExtendedKeyUsagePurpose, lifetime: Duration) -> Result<CertificateParams, rcgen::Error> {
    let mut params = valid_for(lifetime, name);
    params.subject_alt_names = vec![rcgen::SanType::DnsName(name.try_into()?)];
    params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
    params.extended_key_usages = vec![purpose];
    // The default serial number comes from the key, which a renewal keeps.
    params.serial_number = Some(rand::random::<u64>().into());
    Ok(params)
}

#[cfg(test)]
mod tests {
    use x509_parser::prelude::*;

    use super::*;

    #[test]
    fn an_agent_gets_its_own_name_whatever_it_asks_for() {
        let mut asked = CertificateParams::new([CONTROLLER_NAME.to_owned()]).unwrap();
        asked.extended_key_usages = vec![ExtendedKeyUsagePurpose::ClientAuth];
        let request = asked.serialize_request(&KeyPair::generate().unwrap()).unwrap();

        let id = "i-0abc".parse().unwrap();
        let der = Authority::generate().unwrap().certify_agent(&id, request.der(), Duration::from_secs(60)).unwrap();

        let (_, certificate) = X509Certificate::from_der(&der).unwrap();
        let names = &certificate.subject_alternative_name().unwrap().unwrap().value.general_names;
        assert_eq!(names, &[GeneralName::DNSName("i-0abc.agent.solopod.invalid")]);
        let usage = certificate.extended_key_usage().unwrap().unwrap().value;
        assert!(usage.server_auth && !usage.client_auth && !certificate.is_ca());
    }
}
