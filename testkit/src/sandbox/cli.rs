//! The `sandbox` program's command line.

use std::ffi::OsString;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use clap::{Args, Parser};
use serde::{Deserialize, Serialize};
use tokio::net::TcpListener;

use super::{Fault, Sandbox, audit, demo, inside, outside};
use crate::tools::{self, Extra};

const EXAMPLES: &str = "\
Examples:
  sandbox demo
  sandbox up --warm 2
  sandbox run -- kubectl get nodes
  sandbox run -- sh -c 'kubectl apply -f app.yaml && sandbox restart-agent && sandbox audit'";

/// Solopod on this machine: a real Kubernetes control plane and real agents, with EC2 simulated
#[derive(Parser)]
#[command(name = "sandbox", version, after_help = EXAMPLES)]
enum Command {
    /// Run a Job and a Deployment in a new sandbox, show their instances, and clean up
    Demo(Options),
    /// Start a sandbox and keep it until Ctrl-C
    Up(Options),
    /// Run a command against a new sandbox, then delete the remaining pods and audit
    Run {
        #[command(flatten)]
        options: Options,
        /// The command and its arguments
        #[arg(required = true, trailing_var_arg = true)]
        command: Vec<OsString>,
    },
    /// Get the programs that a sandbox needs
    Setup {
        /// Also those that Solopod's tests need
        #[arg(long)]
        tests: bool,
        /// Also QEMU and the machine image of --vms
        #[arg(long)]
        vms: bool,
    },
    /// From inside: send SIGKILL to node-agent, wait, and start it again
    RestartAgent {
        /// How long it stays down
        #[arg(long, value_name = "SECONDS", default_value = "0", value_parser = seconds)]
        down: Duration,
        /// Only this replica, counting from 0
        #[arg(long, value_name = "N")]
        replica: Option<u8>,
    },
    /// From inside: list what has leaked, runs twice or was wrongly touched, and fail if anything has
    Audit {
        /// How long work in progress may take to settle
        #[arg(long, value_name = "SECONDS", default_value = "30", value_parser = seconds)]
        wait: Duration,
    },
    /// From inside: make something go wrong
    #[command(subcommand)]
    Fault(Fault),
    /// From inside: wait until a replica of node-agent leads, and print its number
    Leader,
    /// From inside: print how often each EC2 action was called, as JSON
    Calls,
    /// From inside: run a command as root on an instance, or beside a node-agent replica
    Exec {
        /// An instance's id, node-agent-N, or kubelet
        machine: String,
        /// The command and its arguments
        #[arg(required = true, trailing_var_arg = true)]
        command: Vec<String>,
    },
    /// From inside: offer an address of the sandbox, such as a pod's, on this machine's loopback
    Forward {
        /// The address, as IP:PORT
        address: SocketAddr,
        /// The local port; by default a free one
        #[arg(long)]
        port: Option<u16>,
    },
    #[command(hide = true)]
    Inside,
}

/// What a new sandbox runs.
#[derive(Args, Clone, Debug, Serialize, Deserialize)]
pub(super) struct Options {
    /// Keep N running instances warm, with the busybox image pulled
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub warm: u32,
    /// Add N ordinary nodes whose pods can get branch interfaces; their containers do not run
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub workers: u16,
    /// Add the node `kubelet`, with the real kubelet, containerd and kube-proxy; needs root
    #[arg(long)]
    pub kubelet: bool,
    /// Make that node an instance of an EKS cluster, and let security groups filter all packets; needs root
    #[arg(long, conflicts_with = "no_op_agents")]
    pub eks: bool,
    /// Lay these node-agent settings (YAML or JSON) over the sandbox's
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// Use EC2's published throttles and a boot of seconds
    #[arg(long)]
    pub realistic: bool,
    /// Run N replicas of node-agent
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u8).range(1..=9))]
    pub replicas: u8,
    /// For scale tests: make each instance an in-process agent whose containers run nothing
    #[arg(long)]
    pub no_op_agents: bool,
    /// Make each instance a QEMU machine with its own kernel, systemd and cloud-init; needs root and x86-64
    #[arg(long, conflicts_with = "no_op_agents")]
    pub vms: bool,
    /// Let instances reach public HTTPS servers through this machine, to pull images
    #[arg(long)]
    pub public_images: bool,
    /// Write the logs of node-agent and the instances to this directory, and keep them
    #[arg(long, value_name = "DIR", env = "SOLOPOD_SANDBOX_LOGS")]
    pub logs: Option<PathBuf>,
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    let duration = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    duration.filter(|duration| *duration <= Duration::from_hours(24)).ok_or("expected seconds, from 0 to 86400")
}

/// Runs the `sandbox` program.
#[tokio::main]
pub async fn main() -> ExitCode {
    let command = Command::parse();
    tracing_subscriber::fmt()
        .with_env_filter("testkit=warn")
        .with_writer(std::io::stderr)
        .with_ansi(false)
        .without_time()
        .init();
    match carry_out(command).await {
        Ok(code) => code.into(),
        Err(error) => {
            eprintln!("sandbox: {error:#}");
            ExitCode::FAILURE
        }
    }
}

async fn carry_out(command: Command) -> Result<u8> {
    match command {
        Command::Demo(options) => {
            tools::set_up(Extra::Nothing)?;
            return outside::with_sandbox(options, demo::run).await;
        }
        Command::Up(options) => return outside::up(options).await,
        Command::Run { options, command } => return outside::run(options, &command).await,
        Command::Setup { tests, vms } => {
            tools::set_up(if tests { Extra::Tests } else { Extra::Nothing })?;
            vms.then(|| tools::set_up(Extra::Vms)).transpose()?;
        }
        Command::RestartAgent { down, replica } => Sandbox::current()?.restart_agent(replica, down).await?,
        Command::Audit { wait } => {
            let findings = Sandbox::current()?.audit(wait).await?;
            println!("{}", audit::report(&findings));
            return Ok(u8::from(!findings.is_empty()));
        }
        Command::Fault(fault) => Sandbox::current()?.inject(fault).await?,
        Command::Leader => println!("{}", Sandbox::current()?.leader().await?),
        Command::Calls => println!("{}", serde_json::to_string_pretty(&Sandbox::current()?.call_counts().await?)?),
        Command::Exec { machine, command } => {
            let output = Sandbox::current()?.exec(&machine, &command).await?;
            print!("{}", output.stdout);
            eprint!("{}", output.stderr);
            return Ok(output.code);
        }
        Command::Forward { address, port } => {
            let sandbox = Sandbox::current()?;
            let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port.unwrap_or(0))).await?;
            println!("{}", listener.local_addr()?);
            sandbox.forward(listener, address).await?;
        }
        Command::Inside => inside::run().await?,
    }
    Ok(0)
}
