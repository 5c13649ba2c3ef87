//! Trunk and branch interfaces for ordinary nodes, wired to EC2.

use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow};
use eni::branch::BranchController;
use eni::ec2::SdkEc2;
use provider_core::Clock;
use provider_core::node::NodeManagerHandle;
use tokio::net::TcpListener;
use tokio::task::JoinSet;

use super::health::Starting;
use super::leader::Leader;

/// Returns only with an error.
pub async fn run(leader: &Leader<'_>, starting: Starting) -> Result<()> {
    let settings = &leader.settings.security_groups.branches;
    let (clock, gate) = (Clock::default(), leader.replica.gate.with_own_metrics());
    let controller = BranchController::new(
        leader.kube.clone(),
        Arc::new(SdkEc2::new(&leader.ec2, gate.clone())),
        leader.replica.policies.source(),
        leader.recorder.clone(),
        clock,
        leader.settings.interface_owner(),
        settings.clone(),
    );
    let handle = controller.handle();
    leader.term_health.register_metrics(|registry| {
        handle.register_metrics(registry);
        gate.register_metrics(registry.sub_registry_with_prefix("branch"));
    });
    let nodes = handle.nodes().clone();
    leader.term_health.add_health_check(move || Ok(handle.nodes().health()?));

    let mut tasks = JoinSet::new();
    tasks.spawn(controller.run());
    let catch_up_and_serve = async {
        nodes.pods().await;
        drop(starting);
        introspect(&nodes, settings.introspection_address).await
    };
    tokio::select! {
        ended = tasks.join_next() => Err(anyhow!("a task of the branch interface job ended: {ended:?}")),
        served = catch_up_and_serve => served,
    }
}

async fn introspect(nodes: &NodeManagerHandle, address: Option<SocketAddr>) -> Result<()> {
    let Some(address) = address else { return std::future::pending().await };
    let listener = TcpListener::bind(address).await;
    let listener =
        listener.with_context(|| format!("cannot listen on securityGroups.branches.introspectionAddress {address}"))?;
    Ok(nodes.serve_introspection(listener).await?)
}
