//! Which registries' certificates are trusted.

use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{WebPkiServerVerifier, verify_server_name};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme};
use x509_parser::time::ASN1Time;

use super::error::PullError;
use crate::tls::provider;

/// Trusts the machine's certificates, and `extra`.
pub(super) fn client_config(extra: &[CertificateDer<'static>]) -> Result<ClientConfig, PullError> {
    let verifier = Verifier::new([&rustls_native_certs::load_native_certs().certs, extra].concat())?;
    let builder = ClientConfig::builder_with_provider(provider()).with_safe_default_protocol_versions();
    let builder = builder.map_err(|error| PullError::Tls(error.into()))?;
    Ok(builder.dangerous().with_custom_certificate_verifier(Arc::new(verifier)).with_no_client_auth())
}

/// Also accepts a server that shows a trusted certificate itself, as Go does. `openssl req -x509` marks such a
/// certificate as a CA's, and webpki would refuse it for that.
#[derive(Debug)]
struct Verifier {
    chains: Arc<WebPkiServerVerifier>,
    trusted: Vec<CertificateDer<'static>>,
}

impl Verifier {
    fn new(trusted: Vec<CertificateDer<'static>>) -> Result<Self, PullError> {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(trusted.iter().cloned());
        let chains = WebPkiServerVerifier::builder_with_provider(roots.into(), provider()).build();
        Ok(Self { chains: chains.map_err(|error| PullError::Tls(error.into()))?, trusted })
    }
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        own: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        if self.trusted.contains(own) && is_valid_at(own, now) {
            verify_server_name(&ParsedCertificate::try_from(own)?, name)?;
            return Ok(ServerCertVerified::assertion());
        }
        self.chains.verify_server_cert(own, intermediates, name, ocsp, now)
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.chains.verify_tls12_signature(message, certificate, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.chains.verify_tls13_signature(message, certificate, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.chains.supported_verify_schemes()
    }
}

fn is_valid_at(certificate: &CertificateDer<'_>, now: UnixTime) -> bool {
    match (x509_parser::parse_x509_certificate(certificate), ASN1Time::from_timestamp(now.as_secs().cast_signed())) {
        (Ok((_, parsed)), Ok(now)) => parsed.validity().is_valid_at(now),
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use rcgen::{BasicConstraints, CertificateParams, IsCa, Issuer, KeyPair};

    use super::*;

    fn self_signed(expiry_year: i32) -> (CertificateDer<'static>, Issuer<'static, KeyPair>) {
        let (mut params, key) = (CertificateParams::new(["a.test".to_owned()]).unwrap(), KeyPair::generate().unwrap());
        (params.is_ca, params.not_after) =
            (IsCa::Ca(BasicConstraints::Unconstrained), rcgen::date_time_ymd(expiry_year, 1, 1));
        params.distinguished_name.push(rcgen::DnType::OrganizationName, expiry_year.to_string());
        (params.self_signed(&key).unwrap().into(), Issuer::new(params, key))
    }

    #[test]
    fn a_trusted_certificate_serves_as_a_ca_and_as_its_own_servers() {
        let [(trusted, issuer), (expired, _), (stranger, _)] = [2999, 2001, 2998].map(self_signed);
        let params = CertificateParams::new(["b.test".to_owned()]).unwrap();
        let issued = params.signed_by(&KeyPair::generate().unwrap(), &issuer).unwrap().into();
        let verifier = Verifier::new(vec![trusted.clone(), expired.clone()]).unwrap();
        for (index, (shown, name, is_accepted)) in [
            (&trusted, "a.test", true),
            (&issued, "b.test", true),
            (&trusted, "b.test", false),
            (&expired, "a.test", false),
            (&stranger, "a.test", false),
        ]
        .into_iter()
        .enumerate()
        {
            let outcome = verifier.verify_server_cert(shown, &[], &name.try_into().unwrap(), &[], UnixTime::now());
            assert_eq!(outcome.is_ok(), is_accepted, "{index}: {outcome:?}");
        }
    }
}
