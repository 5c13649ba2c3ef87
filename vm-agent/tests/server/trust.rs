//! Who may talk to the agent, and how it proves who it is.

use std::sync::Arc;

use rcgen::ExtendedKeyUsagePurpose::{ClientAuth, ServerAuth};
use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;
use tonic::Code;
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::{HealthCheckRequest, health_client::HealthClient};
use vm_agent_proto::v1::agent_client::AgentClient;
use vm_agent_proto::v1::{Certificate, ClaimRequest, Description, Empty};
use vm_agent_proto::{CONTROLLER_NAME, agent_name};

use crate::authority::{Authority, trusting_channel};
use crate::instance::{ID, Instance};

async fn signing_request(instance: &Instance) -> Vec<u8> {
    instance.client().get_signing_request(Empty {}).await.unwrap().into_inner().der.into()
}

async fn install(instance: &Instance, der: Vec<u8>) -> Result<(), Code> {
    instance
        .client()
        .install_certificate(Certificate { der: der.into() })
        .await
        .map(drop)
        .map_err(|status| status.code())
}

/// On a new connection, which checks the agent's certificate.
async fn describe_as(instance: &Instance, id: &str) -> Option<Description> {
    let channel = instance.authority.checking_channel(instance.address, id);
    AgentClient::new(channel).describe(Empty {}).await.ok().map(tonic::Response::into_inner)
}

#[tokio::test]
async fn only_the_controller_gets_in() {
    let instance = Instance::boot().await;
    let authority = &instance.authority;
    for (who, identity) in [
        ("no certificate", None),
        ("another CA's controller", Some(Authority::new().controller())),
        ("an agent", Some(authority.identity(&agent_name("i-other"), &[ServerAuth]))),
        ("a client of another name", Some(authority.identity(&agent_name("i-other"), &[ClientAuth]))),
        ("the name on a server's certificate", Some(authority.identity(CONTROLLER_NAME, &[ServerAuth]))),
        ("the name with no usage", Some(authority.identity(CONTROLLER_NAME, &[]))),
    ] {
        let mut stranger = AgentClient::new(trusting_channel(instance.address, identity));
        assert!(stranger.claim(ClaimRequest { pod_uid: "thief".into() }).await.is_err(), "{who}");
    }
    let description = instance.client().describe(Empty {}).await.unwrap().into_inner();
    assert_eq!((description.instance_id.as_str(), description.pod_uid.as_str()), (ID, ""));
    let health = HealthClient::new(instance.channel()).check(HealthCheckRequest::default()).await.unwrap();
    assert_eq!(health.get_ref().status(), ServingStatus::Serving);
}

#[tokio::test]
async fn a_certificate_is_served_at_once_renewed_and_kept() {
    let mut instance = Instance::boot().await;
    assert_eq!(describe_as(&instance, ID).await, None);
    let mut old_connection = instance.client();
    assert_eq!(old_connection.describe(Empty {}).await.unwrap().get_ref().certificate_expires_at, 0);

    let request = signing_request(&instance).await;
    for (year, seconds) in [(2100, 4_102_444_800), (2200, 7_258_118_400)] {
        install(&instance, instance.authority.certify(&request, ID, year)).await.unwrap();
        assert_eq!(describe_as(&instance, ID).await.unwrap().certificate_expires_at, seconds * 1_000_000_000);
    }
    assert_eq!(describe_as(&instance, "i-other").await, None);
    old_connection.describe(Empty {}).await.unwrap();

    instance.reboot().await;
    assert!(describe_as(&instance, ID).await.is_some());
}

#[tokio::test]
async fn a_certificate_that_would_lock_the_controller_out_is_refused() {
    let (instance, other) = (Instance::boot().await, Instance::boot().await);
    let (authority, request) = (&instance.authority, signing_request(&instance).await);
    install(&instance, authority.certify(&request, ID, 2100)).await.unwrap();
    for (what, der) in [
        ("another CA", other.authority.certify(&request, ID, 2100)),
        ("another name", authority.certify(&request, "i-other", 2100)),
        ("another key", authority.certify(&signing_request(&other).await, ID, 2100)),
        ("expired", authority.certify(&request, ID, 2001)),
        ("no certificate", b"text".to_vec()),
    ] {
        assert_eq!(install(&instance, der).await, Err(Code::InvalidArgument), "{what}");
    }
    assert!(describe_as(&instance, ID).await.is_some());
}

#[tokio::test]
async fn idle_connections_give_way_to_the_controller() {
    let instance = Instance::boot().await;
    let mut idle = Vec::new();
    for _ in 0..100 {
        idle.push(TcpStream::connect(instance.address).await.unwrap());
    }
    instance.client().describe(Empty {}).await.unwrap();
    assert_eq!(idle[0].read(&mut [0]).await.unwrap(), 0);
}

#[tokio::test]
async fn tls_1_2_is_refused() {
    let instance = Instance::boot().await;
    let config = rustls::ClientConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into());
    let config = config.with_protocol_versions(&[&rustls::version::TLS12]).unwrap().dangerous();
    let config = config.with_custom_certificate_verifier(Arc::new(vm_agent::AnyServer)).with_no_client_auth();
    let (name, stream) = (agent_name(ID).try_into().unwrap(), TcpStream::connect(instance.address).await.unwrap());
    let error = tokio_rustls::TlsConnector::from(Arc::new(config)).connect(name, stream).await.unwrap_err();
    let expected = rustls::Error::AlertReceived(rustls::AlertDescription::ProtocolVersion);
    assert_eq!(error.downcast::<rustls::Error>().unwrap(), expected);
}
