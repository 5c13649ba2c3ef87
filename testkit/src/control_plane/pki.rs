use std::fmt;
use std::path::{Path, PathBuf};

use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa,
    KeyPair, KeyUsagePurpose,
};

use super::{Error, write};

/// A certificate and its private key.
#[derive(Clone)]
#[non_exhaustive]
pub struct Identity {
    /// The certificate, in PEM.
    pub certificate: String,
    /// The key, in PKCS #8 PEM.
    pub key: String,
}

impl Identity {
    /// Writes `NAME.crt` and `NAME.key` and returns their paths.
    ///
    /// # Errors
    /// If a file cannot be written.
    pub fn save(&self, dir: &Path, name: &str) -> Result<(PathBuf, PathBuf), Error> {
        Ok((write(dir, &format!("{name}.crt"), &self.certificate)?, write(dir, &format!("{name}.key"), &self.key)?))
    }
}

impl fmt::Debug for Identity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Identity").finish_non_exhaustive()
    }
}

/// The cluster's certificate authority. The API server trusts it for clients and is certified by it.
pub struct Authority(CertifiedIssuer<'static, KeyPair>);

impl Authority {
    pub(crate) fn new() -> Result<Self, Error> {
        let mut params = named("kubernetes", Vec::new()).map_err(Error::Certificate)?;
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.key_usages.push(KeyUsagePurpose::KeyCertSign);
        KeyPair::generate()
            .and_then(|key| CertifiedIssuer::self_signed(params, key))
            .map(Self)
            .map_err(Error::Certificate)
    }

    /// The authority's own certificate, in PEM.
    pub fn certificate(&self) -> String {
        self.0.pem()
    }

    pub(super) fn identity(&self) -> Identity {
        Identity { certificate: self.certificate(), key: self.0.key().serialize_pem() }
    }

    /// A client certificate that the API server takes for this user, in this group.
    ///
    /// # Errors
    /// If the certificate cannot be signed.
    pub fn client(&self, user: &str, group: Option<&str>) -> Result<Identity, Error> {
        let mut params = named(user, Vec::new()).map_err(Error::Certificate)?;
        if let Some(group) = group {
            params.distinguished_name.push(DnType::OrganizationName, group);
        }
        self.issue(params, ExtendedKeyUsagePurpose::ClientAuth)
    }

    /// A serving certificate for these DNS names and IP addresses.
    ///
    /// # Errors
    /// If a name is not valid in a certificate.
    pub fn server(&self, names: &[&str]) -> Result<Identity, Error> {
        let params = named("server", names.iter().map(ToString::to_string).collect()).map_err(Error::Certificate)?;
        self.issue(params, ExtendedKeyUsagePurpose::ServerAuth)
    }

    fn issue(&self, mut params: CertificateParams, usage: ExtendedKeyUsagePurpose) -> Result<Identity, Error> {
        params.extended_key_usages = vec![usage];
        params.use_authority_key_identifier_extension = true;
        let key = KeyPair::generate().map_err(Error::Certificate)?;
        let certificate = params.signed_by(&key, &self.0).map_err(Error::Certificate)?;
        Ok(Identity { certificate: certificate.pem(), key: key.serialize_pem() })
    }
}

fn named(common_name: &str, alternatives: Vec<String>) -> Result<CertificateParams, rcgen::Error> {
    let mut params = CertificateParams::new(alternatives)?;
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, common_name);
    params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
    Ok(params)
}
