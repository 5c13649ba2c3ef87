//! The kubelet's HTTPS API: logs, streams and stats.
//!
//! | Path | Serves |
//! |---|---|
//! | `/containerLogs` | `kubectl logs` |
//! | `/exec`, `/attach`, `/portForward` | `kubectl exec`, `cp`, `attach` and `port-forward`, over SPDY/3.1 or WebSocket |
//! | `/stats/summary`, `/metrics/resource` | CPU and memory use |
//! | `/pods`, `/healthz` | The node's pods, and `ok` |
//!
//! Every request is authenticated and authorized as by a kubelet in webhook mode. For that the client needs to create
//! `tokenreviews` and `subjectaccessreviews`, and to watch the ConfigMap
//! `kube-system/extension-apiserver-authentication`. It also gets pods and creates events.

mod auth;
mod certificate;
mod channel;
mod context;
mod error;
mod logs;
mod pods;
mod query;
mod routes;
mod settings;
mod spdy;
mod stats;
mod streaming;
mod upgrade;
mod websocket;

use std::convert::Infallible;
use std::net::IpAddr;
use std::sync::Arc;

use axum::middleware;
use futures::future::join;
use kube::Client;
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;

use self::auth::Authenticator;
use self::certificate::CertificateManager;
use self::context::ApiContext;
use self::pods::NodePods;
use self::routes::routes;
pub use self::settings::{CertificateSource, KubeletApiSettings};
use self::stats::collector::Collector;
use self::upgrade::Upgrades;
use crate::events::Recorder;
use crate::tls::{self, ServingCertificate};
use crate::{Clock, PodLifecycle};

/// The kubelet API of one virtual node.
///
/// ```no_run
/// # use std::sync::Arc;
/// # use provider_core::kubelet::api::{KubeletApi, KubeletApiSettings};
/// # async fn example(client: kube::Client, provider: Arc<dyn provider_core::PodLifecycle>) -> std::io::Result<()> {
/// let listener = tokio::net::TcpListener::bind("10.0.0.7:10250").await?;
/// let addresses = vec![listener.local_addr()?.ip()];
/// let api = KubeletApi::new(client, "virtual-a", provider, addresses, KubeletApiSettings::default());
/// match api.run(listener).await {}
/// # }
/// ```
pub struct KubeletApi {
    pods: NodePods,
    addresses: Vec<IpAddr>,
    settings: KubeletApiSettings,
}

impl KubeletApi {
    /// Serves those of `lifecycle`'s pods that are bound to the group `node`. A certificate that it makes or asks for names
    /// `node` and `addresses`, which should be those that the Node advertises.
    pub fn new(
        client: Client,
        node: &str,
        lifecycle: Arc<dyn PodLifecycle>,
        addresses: Vec<IpAddr>,
        settings: KubeletApiSettings,
    ) -> Self {
        Self { pods: NodePods { client, node: node.to_owned(), lifecycle }, addresses, settings }
    }

    /// Serves until it is dropped, which closes every connection.
    pub async fn run(self, listener: TcpListener) -> Infallible {
        let Self { pods, addresses, settings } = self;
        let (client, node, clock) = (pods.client.clone(), pods.node.clone(), Clock::default());
        let stop = CancellationToken::new();
        let _stop_on_drop = stop.clone().drop_guard();

        let authenticator = Arc::new(Authenticator::new(client.clone(), node.clone()));
        let context = ApiContext { pods, upgrades: Upgrades::new(stop), usage: Collector::new(clock), clock };
        let router = routes()
            .with_state(Arc::new(context))
            .layer(middleware::from_fn_with_state(authenticator.clone(), auth::guard));
        let recorder = Recorder::new(client.clone(), "kubelet", clock);
        let manager = CertificateManager { client, node, addresses, clock, certificate: ServingCertificate::default() };
        // The watches are boxed, or a caller's future nests deeper than the compiler's recursion limit.
        tokio::select! {
            never = Box::pin(manager.keep_current(&settings.certificate)) => never,
            (never, ()) = join(manager.report_problems(&recorder), recorder.run()) => never,
            never = Box::pin(authenticator.follow_client_ca(settings.client_ca_file.as_deref())) => never,
            never = tls::serve_asking_for_certificates(listener, manager.certificate.clone(), router) => never,
        }
    }
}
