//! Lets in the controller and nobody else.

use std::sync::Arc;

use rustls::client::danger::HandshakeSignatureValid;
use rustls::client::verify_server_name;
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::server::{ParsedCertificate, WebPkiClientVerifier};
use rustls::{CertificateError, DigitallySignedStruct, DistinguishedName, Error, RootCertStore, SignatureScheme};
use vm_agent_proto::CONTROLLER_NAME;

/// Demands a certificate from the CA, made for clients, that names the controller.
#[derive(Debug)]
pub(super) struct ControllerOnly(Arc<dyn ClientCertVerifier>);

impl ControllerOnly {
    pub fn new(roots: Arc<RootCertStore>) -> Result<Self, Error> {
        let chain = WebPkiClientVerifier::builder_with_provider(roots, super::crypto::provider()).build();
        chain.map(Self).map_err(|error| Error::General(error.to_string()))
    }
}

/// Fails unless the certificate is for this DNS name.
pub(super) fn check_name(certificate: &CertificateDer<'_>, name: &str) -> Result<(), Error> {
    let name = ServerName::try_from(name).map_err(|_| CertificateError::NotValidForName)?;
    verify_server_name(&ParsedCertificate::try_from(certificate)?, &name)
}

impl ClientCertVerifier for ControllerOnly {
    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        self.0.root_hint_subjects()
    }

    fn verify_client_cert(
        &self,
        certificate: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        now: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        let verified = self.0.verify_client_cert(certificate, intermediates, now)?;
        check_name(certificate, CONTROLLER_NAME)?;
        // The chain check also passes a certificate that states no usage at all.
        let (_, parsed) =
            x509_parser::parse_x509_certificate(certificate).map_err(|_| CertificateError::BadEncoding)?;
        match parsed.extended_key_usage() {
            Ok(Some(usage)) if usage.value.client_auth => Ok(verified),
            _ => Err(CertificateError::InvalidPurpose.into()),
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.0.verify_tls12_signature(message, certificate, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.0.verify_tls13_signature(message, certificate, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.supported_verify_schemes()
    }
}
