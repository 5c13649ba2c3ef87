//! A CA, and clients with its certificates.

use std::net::SocketAddr;
use std::sync::Arc;

use rcgen::{
    BasicConstraints, CertificateParams, CertificateSigningRequestParams, CertifiedIssuer, ExtendedKeyUsagePurpose,
    IsCa, KeyPair,
};
use tonic::transport::{Certificate, Channel, ClientTlsConfig, Endpoint, Identity};
use vm_agent::AnyServer;
use vm_agent_proto::{CONTROLLER_NAME, agent_name};

pub struct Authority(CertifiedIssuer<'static, KeyPair>);

impl Authority {
    pub fn new() -> Self {
        let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.distinguished_name.push(rcgen::DnType::CommonName, "test CA");
        Self(CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap())
    }

    pub fn pem(&self) -> String {
        self.0.pem()
    }

    pub fn controller(&self) -> Identity {
        self.identity(CONTROLLER_NAME, &[ExtendedKeyUsagePurpose::ClientAuth])
    }

    pub fn identity(&self, name: &str, usages: &[ExtendedKeyUsagePurpose]) -> Identity {
        let key = KeyPair::generate().unwrap();
        let mut params = CertificateParams::new([name.to_owned()]).unwrap();
        params.extended_key_usages = usages.to_vec();
        Identity::from_pem(params.signed_by(&key, &self.0).unwrap().pem(), key.serialize_pem())
    }

    /// A server certificate for the key in `request`, good until the beginning of `year`.
    pub fn certify(&self, request: &[u8], instance_id: &str, year: i32) -> Vec<u8> {
        let mut request = CertificateSigningRequestParams::from_der(&request.into()).unwrap();
        request.params = CertificateParams::new([agent_name(instance_id)]).unwrap();
        request.params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        request.params.not_after = rcgen::date_time_ymd(year, 1, 1);
        request.signed_by(&self.0).unwrap().der().to_vec()
    }

    /// Reaches only an agent that this CA has certified as `instance_id`.
    pub fn checking_channel(&self, address: SocketAddr, instance_id: &str) -> Channel {
        let tls = ClientTlsConfig::new().ca_certificate(Certificate::from_pem(self.pem())).identity(self.controller());
        endpoint(address).tls_config(tls.domain_name(agent_name(instance_id))).unwrap().connect_lazy()
    }
}

/// Reaches an agent whether or not it is enrolled.
pub fn trusting_channel(address: SocketAddr, identity: Option<Identity>) -> Channel {
    let tls = identity.into_iter().fold(ClientTlsConfig::new(), ClientTlsConfig::identity);
    endpoint(address).tls_config_with_verifier(tls, Arc::new(AnyServer)).unwrap().connect_lazy()
}

fn endpoint(address: SocketAddr) -> Endpoint {
    Endpoint::from_shared(format!("https://{address}")).unwrap()
}
