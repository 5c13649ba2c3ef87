//! The inner process: process 1 of the sandbox's namespaces, and the parent of everything in them.

mod block_devices;
mod class;
mod commands;
mod disk;
mod dns;
mod eks;
mod foreign;
mod kubelet;
mod machines;
mod network;
mod no_op;
mod objects;
mod provisioner;
mod replica;
mod security_groups;
mod settings;
mod teardown;
mod vms;
mod workers;

use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail, ensure};
use futures::future::try_join_all;
use futures::{FutureExt, TryFutureExt};
use parking_lot::Mutex;
use rustix::thread::UnshareFlags;
use tokio::io::AsyncReadExt;
use tokio::net::{TcpListener, UnixListener};
use tokio::task::JoinSet;

use self::machines::Machines;
use self::network::Network;
use self::no_op::NoOpAgents;
use self::replica::Replica;
use self::settings::Settings;
use self::vms::VirtualMachines;
use super::cli::Options;
use super::control::{self, NetworkChanges, Reply};
use super::layout::{self, SandboxDir};
use super::lifeline::{self, HostPorts, Orders};
use super::relay;
use crate::control_plane::ControlPlane;
use crate::ec2::{self, Hypervisor, Simulator};
use crate::registry::Registry;
use crate::tools::Process;

/// Everything that requests can act on.
struct World {
    plane: ControlPlane,
    client: kube::Client,
    ec2: Simulator,
    network: Network,
    machines: Arc<Machines>,
    vms: Option<Arc<VirtualMachines>>,
    network_changes: Arc<Mutex<NetworkChanges>>,
    kubelet: Option<Process>,
    replicas: Vec<Replica>,
    settings: Settings,
}

/// Tasks that should never end. The first that does ends the sandbox.
type Services = JoinSet<Result<()>>;

/// Runs the sandbox until the outer process lets go of it.
pub async fn run() -> Result<()> {
    ensure!(std::process::id() == 1, "`inside` is for the sandbox's own use; try `sandbox up`");
    let lifeline = UnixStream::from(std::io::stdin().as_fd().try_clone_to_owned()?);
    let ports = HostPorts::receive(&lifeline)?;
    let (mut from_outside, mut to_outside) = lifeline::asynchronous(lifeline)?.into_split();
    let orders = control::receive(&mut from_outside).await?;
    // Our end makes the kernel kill every other process here, so there is nothing to wind up.
    tokio::spawn(async move {
        let _ = from_outside.read_u8().await;
        std::process::exit(0)
    });
    let mut services = Services::new();
    let lived = async {
        start(orders, ports, &mut services).await?;
        control::send(&mut to_outside, &Reply::Ok(())).await?;
        services.join_next().await.context("nothing runs")???;
        bail!("one of the sandbox's services ended")
    };
    let outcome: Reply<()> = lived.await.map_err(|error| format!("{error:#}"));
    control::send(&mut to_outside, &outcome).await?;
    std::future::pending().await
}

async fn start(Orders { dir, options, overlay }: Orders, ports: HostPorts, services: &mut Services) -> Result<()> {
    let dir = SandboxDir(dir);
    let overlay = if options.workers > 0 { workers::settings(&dir, &overlay)? } else { overlay };
    let settings = Settings::write(&dir, options.replicas, &overlay)?;
    let manifests = objects::node_agent_manifests(&dir).with_context(|| match &options.config {
        Some(file) => format!("node-agent refused the sandbox's settings with {} laid over them", file.display()),
        None => "node-agent refused the sandbox's settings".to_owned(),
    })?;
    let network = Network::create(options.eks)?;
    let machines = Arc::new(Machines::new(dir.clone(), network.clone(), options.public_images)?);
    let vms = options.vms.then(|| VirtualMachines::new(dir.clone(), network.clone(), options.public_images));
    let vms = vms.transpose()?.map(Arc::new);
    let network_changes = Arc::default();
    let hypervisor: Arc<dyn Hypervisor> = match &vms {
        Some(vms) => {
            services.spawn(vms::serve_dhcp());
            vms.clone()
        }
        None if options.no_op_agents => Arc::new(NoOpAgents::new(dir.clone(), &network, Arc::clone(&network_changes))?),
        None => machines.clone(),
    };
    let (plane, ec2) =
        tokio::try_join!(start_control_plane(&dir), async { start_cloud(&dir, &options, hypervisor, services).await })?;
    services.spawn(ec2.serve(TcpListener::from_std(ports.ec2)?).err_into());
    std::fs::write(dir.kubeconfig(), plane.admin_kubeconfig(ports.api_server.local_addr()?)?)?;
    let api_server = plane.address();
    services.spawn(relay::serve(TcpListener::from_std(ports.api_server)?, move || relay::dial(api_server)).err_into());
    let (dns, plane_failure) = (dns::start(&dir, &plane.kubeconfig())?, plane.failure());
    services.spawn(async move { Err(dns.ended().await.into()) });
    services.spawn(async { Err(plane_failure.await.into()) });

    if options.eks {
        eks::add_groups(&ec2);
        services.spawn(security_groups::enforce(ec2.clone(), api_server.port()));
    }
    let kubelet =
        (options.kubelet || options.eks).then(|| kubelet::start(&dir, &network, &plane, &settings)).transpose()?;

    let client = plane.client().await?;
    objects::install(&plane, &settings.namespace, &manifests).await?;
    services.spawn(provisioner::run(client.clone(), ec2.clone(), dir.clone()));
    class::create(&client, options.warm).await?;
    let kubeconfig = plane.service_account_kubeconfig(&settings.namespace, objects::SERVICE_ACCOUNT).await?;
    let start = |index| Replica::start(index, &dir, &network, &settings, kubeconfig.clone());
    let replicas = (0..options.replicas).map(start).collect::<Result<Vec<_>>>()?;
    try_join_all(replicas.iter().map(Replica::ready)).await?;
    let elect = async { Ok(&replicas[usize::from(replica::leader(&replicas).await?)]) };
    let leader = replicas.first().context("no replica")?.await_outcome("see a leader elected", elect).await?;
    leader.await_outcome("make its nodes ready", objects::nodes_ready(&client, &settings.node_names())).await?;
    leader.await_outcome("give the workers trunks", workers::start(&client, &ec2, options.workers, services)).await?;
    leader.await_outcome("fill the warm pool", class::warm(&client, options.warm)).await?;
    if let Some(node) = &kubelet {
        kubelet::await_ready(node, &client).await?;
        if options.eks {
            eks::join_node(&ec2, &client).await?;
        }
        services.spawn(node.ended().map(|error| Err(error.into())));
    }

    let world =
        Arc::new(World { plane, client, ec2, network, machines, vms, network_changes, kubelet, replicas, settings });
    services.spawn(commands::serve(world.clone(), UnixListener::bind(dir.control_socket())?));
    services.spawn(async move { try_join_all(world.replicas.iter().map(Replica::supervise)).await.map(drop) });
    Ok(())
}

async fn start_control_plane(dir: &SandboxDir) -> Result<ControlPlane> {
    let own = dir.0.join("control-plane");
    std::fs::create_dir(&own)?;
    let gates = format!("--feature-gates={}", layout::FEATURE_GATES.map(|gate| format!("{gate}=true")).join(","));
    Ok(ControlPlane::builder()
        .scheduler()
        .controller_manager()
        .api_server_flag(gates)
        .advertise(layout::HUB)
        .dir(own)
        .start()
        .await?)
}

/// Starts what stands in for AWS: EC2, its instances, their metadata service and their registries.
async fn start_cloud(
    dir: &SandboxDir,
    options: &Options,
    hypervisor: Arc<dyn Hypervisor>,
    services: &mut Services,
) -> Result<Simulator> {
    let mut behaviour = if options.realistic { ec2::Settings::realistic() } else { ec2::Settings::default() };
    behaviour.seed = rand::random();
    let ec2 = Simulator::new(behaviour);
    foreign::add_to(&ec2)?;
    let hosting = ec2.host(hypervisor);
    services.spawn(hosting.map(Ok));
    services.spawn(ec2.serve(TcpListener::bind(layout::EC2).await?).err_into());
    services.spawn(ec2.serve_metadata(TcpListener::bind(layout::METADATA).await?).err_into());
    let registry = tokio::task::spawn_blocking(Registry::with_standard_images).await??;
    ec2.serve_ecr_from(registry.clone(), layout::REGISTRY.into());
    for address in [layout::REGISTRY, layout::NAMED_REGISTRY] {
        services.spawn(registry.clone().serve(TcpListener::bind(address).await?).err_into());
    }
    if options.public_images {
        let socket = dir.image_relay_socket();
        let connect = move || tokio::net::UnixStream::connect(socket.clone());
        services.spawn(relay::serve(TcpListener::bind(layout::IMAGE_RELAY).await?, connect).err_into());
    }
    Ok(ec2)
}

/// For work that changes its thread's namespaces.
fn on_own_thread<T: Send>(work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    std::thread::scope(|scope| scope.spawn(work).join()).map_err(|_| anyhow!("a thread panicked"))?
}

/// Gives the calling thread, and the processes that it starts, new namespaces.
#[allow(unsafe_code)]
fn unshare(namespaces: UnshareFlags) -> std::io::Result<()> {
    // SAFETY: the call is unsafe only for `FILES`, which would split the descriptor table, and that is left out.
    Ok(unsafe { rustix::thread::unshare_unsafe(namespaces - UnshareFlags::FILES) }?)
}
