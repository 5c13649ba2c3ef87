//! TLS connections to agents, and what their certificates prove.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use parking_lot::Mutex;
use provider_core::{BoxError, InstanceId};
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{Resumption, WebPkiServerVerifier, verify_server_name};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;
use x509_parser::prelude::{FromDer, X509Certificate};

use super::{AgentError, Authority};

/// A booting instance drops packets, and the kernel's own retries back off for too long.
const CONNECT_LIMIT: Duration = Duration::from_secs(2);
const HANDSHAKE_LIMIT: Duration = Duration::from_secs(15);

/// A connection on which nothing has been sent. Look at `certified_until` before using it.
pub(super) struct Dialled {
    pub stream: TlsStream<TcpStream>,
    /// When the peer's certificate for the instance runs or ran out; none if it has no such certificate.
    pub certified_until: Option<Timestamp>,
    /// The authority that signed that certificate, or else the one that new instances trust.
    pub authority: Authority,
}

/// Dials each agent as the controller of the authority that it was launched with.
pub(super) struct Dialler {
    current: Arc<Identity>,
    earlier: Mutex<Vec<Arc<Identity>>>,
}

struct Identity {
    authority: Authority,
    connector: TlsConnector,
    verifier: Arc<WebPkiServerVerifier>,
}

impl Dialler {
    pub fn new(authority: Authority) -> Result<Self, BoxError> {
        Ok(Self { current: Identity::new(authority)?, earlier: Mutex::default() })
    }

    pub fn add(&self, authority: Authority) -> Result<(), BoxError> {
        let mut earlier = self.earlier.lock();
        if earlier.iter().chain([&self.current]).all(|known| known.authority.certificate() != authority.certificate()) {
            earlier.push(Identity::new(authority)?);
        }
        Ok(())
    }

    pub async fn dial(&self, id: &InstanceId, address: SocketAddr) -> Result<Dialled, AgentError> {
        let unreachable = |error: io::Error| AgentError::Unreachable(error.into());
        let name = ServerName::try_from(vm_agent_proto::agent_name(id.as_str()));
        let name = name.map_err(|error| AgentError::Unreachable(error.into()))?;
        let dialled = self.current.dial(&name, address).await.map_err(unreachable)?;
        let Some(presented) = presented(&dialled.stream).filter(|_| dialled.certified_until.is_none()) else {
            return Ok(dialled);
        };
        let signer = self.earlier.lock().iter().find(|it| it.certified_until(presented, &name).is_some()).cloned();
        match signer {
            Some(identity) => identity.dial(&name, address).await.map_err(unreachable),
            None if is_issued_for(presented, &name) => Err(AgentError::UnknownAuthority),
            None => Ok(dialled),
        }
    }
}

fn presented(stream: &TlsStream<TcpStream>) -> Option<&CertificateDer<'static>> {
    stream.get_ref().1.peer_certificates()?.first()
}

/// Whether someone other than the agent itself has signed a certificate for this name.
fn is_issued_for(certificate: &CertificateDer<'_>, name: &ServerName<'_>) -> bool {
    let is_self_signed = X509Certificate::from_der(certificate).is_ok_and(|(_, it)| it.issuer() == it.subject());
    !is_self_signed && ParsedCertificate::try_from(certificate).is_ok_and(|it| verify_server_name(&it, name).is_ok())
}

impl Identity {
    fn new(authority: Authority) -> Result<Arc<Self>, BoxError> {
        let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
        let mut roots = RootCertStore::empty();
        roots.add(authority.certificate().clone())?;
        let verifier = WebPkiServerVerifier::builder_with_provider(roots.into(), provider.clone()).build()?;
        let (certificate, key) = authority.certify_controller()?;
        let mut config = ClientConfig::builder_with_provider(provider)
            .with_protocol_versions(&[&rustls::version::TLS13])?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(KeyProofOnly(verifier.clone())))
            .with_client_auth_cert(vec![certificate], key)?;
        config.alpn_protocols = vec![b"h2".to_vec()];
        // A resumed session would show the certificate from before a renewal.
        config.resumption = Resumption::disabled();
        Ok(Arc::new(Self { authority, connector: Arc::new(config).into(), verifier }))
    }

    async fn dial(&self, name: &ServerName<'static>, address: SocketAddr) -> io::Result<Dialled> {
        let socket = tokio::time::timeout(CONNECT_LIMIT, TcpStream::connect(address)).await??;
        socket.set_nodelay(true)?;
        let stream = tokio::time::timeout(HANDSHAKE_LIMIT, self.connector.connect(name.clone(), socket)).await??;
        let certified_until = presented(&stream).and_then(|certificate| self.certified_until(certificate, name));
        Ok(Dialled { stream, certified_until, authority: self.authority.clone() })
    }

    /// Checks the certificate as of its last second, so that an agent that was stopped for long can be renewed.
    fn certified_until(&self, certificate: &CertificateDer<'_>, name: &ServerName<'_>) -> Option<Timestamp> {
        let end = X509Certificate::from_der(certificate).ok()?.1.validity().not_after.timestamp();
        let then = UnixTime::since_unix_epoch(Duration::from_secs(end.try_into().ok()?));
        self.verifier.verify_server_cert(certificate, &[], name, &[], then).ok()?;
        Timestamp::from_second(end).ok()
    }
}

/// Makes the peer prove that it holds its certificate's key, and leaves the certificate to [`Dialler::dial`]: an agent
/// has none worth the name until it is bootstrapped.
#[derive(Debug)]
struct KeyProofOnly(Arc<WebPkiServerVerifier>);

impl ServerCertVerifier for KeyProofOnly {
    fn verify_server_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.0.verify_tls12_signature(message, certificate, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.0.verify_tls13_signature(message, certificate, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.supported_verify_schemes()
    }
}
