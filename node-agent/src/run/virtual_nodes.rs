//! The virtual kubelet, wired to EC2.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use compute::agent::{Authority, AuthoritySecrets, EcrImages, GrpcAgents};
use compute::cost::AwsPriceList;
use compute::ec2::SdkEc2;
use compute::fleet::{Fleet, FleetParts, FleetSettings, KubeCluster};
use compute::volumes::Volumes;
use compute::{DaemonSets, InstancePods};
use provider_core::cloud::Backoff;
use provider_core::kubelet::api::KubeletApi;
use provider_core::kubelet::{Kubelet, KubeletHandle, NodeChange, ReleaseNodes, SharedInputs};
use provider_core::network_policy::NetworkPolicies;
use provider_core::{VirtualNode, error_chain, events, services};
use tokio::net::TcpListener;
use tokio::task::JoinSet;
use tokio::time::sleep;

use super::health::Starting;
use super::leader::Leader;
use crate::connect;
use crate::settings::ca_secret;

const RETRY: Backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(30));

/// Returns when the release has gained or lost a node, and must start afresh.
pub async fn run(leader: &Leader<'_>, starting: Starting) -> Result<()> {
    let settings = leader.settings;
    let nodes = ReleaseNodes::read(leader.kube.clone(), &settings.installation(), &settings.nodes).await;
    let mut tasks = JoinSet::new();
    let kubelet = if nodes.served().is_empty() { None } else { Some(start(leader, &nodes, &mut tasks).await?) };
    let become_ready = async {
        if let Some(kubelet) = &kubelet {
            kubelet.synced().await;
        }
        // If the other release has gone, this one is about to take its pods over.
        nodes.others_are_alive().await;
        drop(starting);
        std::future::pending().await
    };
    let change = tokio::select! {
        Some(ended) = tasks.join_next() => return Err(anyhow!("a task of the virtual kubelet ended: {ended:?}")),
        change = nodes.changed() => change,
        change = become_ready => change,
    };
    tasks.shutdown().await;
    if let NodeChange::Abandoned { node, release } = &change {
        let take_over = async {
            authority_secrets(leader, &settings.installation()).inherit(&authority_secrets(leader, release)).await?;
            nodes.take_over(node, release).await
        };
        if let Err(error) = take_over.await {
            tracing::warn!(node, error = error_chain(&*error), "cannot take the node over from the release {release}");
        }
    }
    Ok(())
}

async fn start(leader: &Leader<'_>, nodes: &ReleaseNodes, tasks: &mut JoinSet<()>) -> Result<KubeletHandle> {
    let Leader { replica, settings, kube, .. } = leader;
    ensure!(settings.address.is_none_or(|address| address.is_ipv4()), connect::NO_IPV6);
    let mut fleet_settings = settings.fleet_in_cluster(cluster_uid(kube).await, nodes);
    fleet_settings.kubernetes_version = Some(minor_version(kube).await);
    fleet_settings.agent.find_programs().context("agent.pushFrom")?;
    let archive = replica.archive.open(settings, &replica.aws)?;
    let authority = authority_secrets(leader, &settings.installation()).load().await?;
    let ecr = settings.ecr_login.then(|| Arc::new(EcrImages::new(&replica.aws).mirrors(settings.agent.mirror_hosts())));
    let fence = leader.fence.clone();
    let agents = GrpcAgents::builder(authority.clone())
        .certificate_lifetime(settings.agent_certificate_lifetime.0)
        .ecr_images(ecr.clone())
        .programs(fleet_settings.agent.programs.clone())
        .fence(move || fence.is_held());
    let agents = Arc::new(agents.build()?);
    let (ec2, gate) = (Arc::new(SdkEc2::new(&leader.ec2)), replica.gate.with_own_metrics());
    let region = replica.aws.region().map(ToString::to_string);
    let volumes = Arc::new(Volumes::new(kube.clone(), ec2.clone(), gate.clone(), region));
    let cluster = Arc::new(KubeCluster::new(kube.clone()));
    let inputs = SharedInputs::default();
    let daemon_sets = DaemonSets::new(kube.clone(), inputs.clone());
    let parts = FleetParts::new(ec2, agents.clone(), cluster, authority.certificate_pem())
        .gate(gate)
        .daemon_sets(daemon_sets.clone())
        .parameters(Arc::new(aws_sdk_ssm::Client::new(&replica.aws)))
        .prices(Arc::new(AwsPriceList::new(&replica.aws)))
        .records(archive.clone(), settings.log_archive.keep_records_for.0);
    let fleet = fleet(leader, fleet_settings, parts)?;
    let (routes, watch_routes) = services::watch(kube.clone());
    let caches = fleet.caches();
    let network_policies = NetworkPolicies::new(kube.clone());
    let pods = InstancePods::builder(Arc::new(fleet.clone()), agents.clone(), archive.clone())
        .settings(settings.pods.clone())
        .agent_port(settings.agent.port)
        .routes(routes)
        .network_policies(network_policies.clone())
        .volumes(volumes.clone())
        .caches(caches.clone())
        .meter(fleet.meter())
        .daemon_sets(daemon_sets)
        .ecr_images(ecr);
    let pods = Arc::new(pods.build());

    let mut kubelet = Kubelet::new(kube.clone(), pods.clone(), settings.kubelet.clone())
        .release(settings.installation())
        .share_inputs(inputs)
        .registry_mirrors(settings.agent.mirror_hosts())
        .heartbeats(replica.heartbeats.handle.clone(), leader.heartbeat_client())
        .recorder(leader.recorder.clone());
    for mut node in nodes.served().iter().cloned() {
        if let Some(address) = settings.address {
            let listener = listen(address, &node).await?;
            node.port = listener.local_addr()?.port();
            let api =
                KubeletApi::new(kube.clone(), &node.name, pods.clone(), vec![address], settings.kubelet_api.clone());
            tasks.spawn(async { match api.run(listener).await {} });
            kubelet = kubelet.address(address);
        }
        kubelet = kubelet.topology(&node.name, fleet.topology(&node)).node(node);
    }
    let handle = kubelet.handle();
    leader.term_health.register_metrics(|registry| {
        fleet.register_metrics(registry);
        pods.register_metrics(registry);
        handle.register_metrics(registry);
    });
    tasks.spawn(keep_authorities(authority_secrets(leader, &settings.installation()), authority, agents));
    tasks.spawn(watch_routes);
    tasks.spawn(network_policies.run());
    tasks.spawn(volumes.run());
    tasks.spawn(caches.run());
    tasks.spawn(log_summaries(fleet.clone(), settings.summary_interval.0));
    tasks.spawn(async move { fleet.run().await });
    tasks.spawn(kubelet.run());
    tasks.spawn(archive.keep_pruning(handle.clone(), nodes.served().to_vec()));
    Ok(handle)
}

fn fleet(leader: &Leader<'_>, settings: FleetSettings, parts: FleetParts) -> Result<Fleet> {
    let recorder = leader.recorder.clone();
    let mut parts = parts
        .namespace_classes(leader.kube.clone())
        .events(move |pod, event| recorder.record(events::reference(pod), event.kind, event.cause));
    if leader.settings.security_groups.policies.enabled {
        parts = parts.groups(leader.replica.policies.source());
    }
    Ok(Fleet::new(settings, parts)?)
}

async fn minor_version(client: &kube::Client) -> String {
    let mut backoff = RETRY;
    loop {
        match connect::minor_version(client).await {
            Ok(version) => return version,
            Err(error) => tracing::warn!(error = error_chain(&error), "cannot read the cluster's version"),
        }
        backoff.wait().await;
    }
}

async fn cluster_uid(client: &kube::Client) -> Option<String> {
    let mut backoff = RETRY;
    loop {
        match connect::cluster_uid(client).await {
            Ok(uid) => return uid,
            Err(kube::Error::Api(status)) if status.code == 403 => {
                tracing::warn!(
                    "instances are known by their tags alone until this version's RBAC rules are applied: {status}"
                );
                return None;
            }
            Err(error) => tracing::warn!(error = error_chain(&error), "cannot read the namespace kube-system"),
        }
        backoff.wait().await;
    }
}

fn authority_secrets(leader: &Leader<'_>, installation: &str) -> AuthoritySecrets {
    let (namespace, name) = ca_secret(installation);
    AuthoritySecrets::new(kube::Api::namespaced(leader.kube.clone(), namespace), name)
}

async fn keep_authorities(secrets: AuthoritySecrets, current: Authority, agents: Arc<GrpcAgents>) {
    let add = |authority| {
        if let Err(error) = agents.add_authority(authority) {
            tracing::warn!(error = error_chain(&error), "cannot use an earlier certificate authority");
        }
    };
    match secrets.keep(current, add).await {}
}

/// A draining node's successor may have taken its port.
async fn listen(address: IpAddr, node: &VirtualNode) -> Result<TcpListener> {
    let listener = match TcpListener::bind((address, node.port)).await {
        Err(_) if node.is_draining => TcpListener::bind((address, 0)).await,
        bound => bound,
    };
    let hint = if node.port == 10250 { "; on Fargate or a host's network, set another in nodes[].port" } else { "" };
    listener.with_context(|| format!("cannot listen on {address} port {} for node {}{hint}", node.port, node.name))
}

async fn log_summaries(fleet: Fleet, period: Duration) {
    loop {
        sleep(period).await;
        tracing::info!("{}", fleet.status());
    }
}
