//! Neither agent serves a stranger.

use std::net::SocketAddr;
use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::{AlertDescription, ClientConfig, DigitallySignedStruct, Error, SignatureScheme};
use serde_json::Value;
use tokio::io::AsyncReadExt;
use tokio_rustls::TlsConnector;

use crate::harness::TestNamespace;
use crate::harness::pods::{IDLE, spec};

#[tokio::test]
async fn vm_agent_refuses_a_client_without_the_controllers_certificate() {
    let space = TestNamespace::new().await;
    let pod = space.start("guarded", spec(IDLE)).await;
    let settings: Value = serde_json::from_slice(&std::fs::read(space.sandbox.settings(0)).unwrap()).unwrap();
    let agent = format!("{}:{}", pod["status"]["podIP"].as_str().unwrap(), settings["agent"]["port"]).parse().unwrap();
    let client = || {
        let provider = ClientConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into());
        let versions = provider.with_safe_default_protocol_versions().unwrap();
        versions.dangerous().with_custom_certificate_verifier(Arc::new(AnyServer))
    };

    assert_eq!(refusal(&space, agent, client().with_no_client_auth()).await, AlertDescription::CertificateRequired);

    let own = rcgen::generate_simple_self_signed(["controller".to_owned()]).unwrap();
    let stranger = client().with_client_auth_cert(vec![own.cert.der().clone()], own.signing_key.into()).unwrap();
    assert_eq!(refusal(&space, agent, stranger).await, AlertDescription::UnknownCA);
}

#[tokio::test]
async fn the_kubelet_api_refuses_an_anonymous_caller() {
    let space = TestNamespace::new().await;
    let curl = "curl --silent --insecure --output /dev/null --write-out %{http_code} https://10.1.0.10:10250/pods";
    let output = space.sandbox.exec("node-agent-0", &curl.split(' ').collect::<Vec<_>>()).await.unwrap();
    assert_eq!(output.stdout, "401", "{output:?}");
}

/// The alert with which the server ends the connection.
async fn refusal(space: &TestNamespace, server: SocketAddr, mut client: ClientConfig) -> AlertDescription {
    client.alpn_protocols = vec![b"h2".to_vec()];
    let stream = space.sandbox.connect(server).await.unwrap();
    let connect = TlsConnector::from(Arc::new(client)).connect(server.ip().into(), stream);
    // In TLS 1.3 the client's handshake ends before the server has judged it.
    let error = async { connect.await?.read_u8().await }.await.expect_err("the server began to speak HTTP/2");
    match error.get_ref().and_then(|cause| cause.downcast_ref()) {
        Some(Error::AlertReceived(alert)) => *alert,
        _ => panic!("not a refusal: {error}"),
    }
}

#[derive(Debug)]
struct AnyServer;

type Signed = Result<HandshakeSignatureValid, Error>;

impl ServerCertVerifier for AnyServer {
    fn verify_server_cert(
        &self,
        _: &CertificateDer,
        _: &[CertificateDer],
        _: &ServerName,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(&self, _: &[u8], _: &CertificateDer, _: &DigitallySignedStruct) -> Signed {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn verify_tls13_signature(&self, _: &[u8], _: &CertificateDer, _: &DigitallySignedStruct) -> Signed {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        rustls::crypto::aws_lc_rs::default_provider().signature_verification_algorithms.supported_schemes()
    }
}
