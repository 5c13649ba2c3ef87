//! The benchmarks behind the `bench` program. They measure, and never pass or fail on a figure.

mod config_map;
mod daemon_set;
mod network;
mod processes;
mod pull;
mod report;
mod scale;
mod single;
mod spread;
pub mod trunk_restart;
mod vm_boot;
mod workload;

use std::process::ExitCode;

use anyhow::Result;
use clap::{Parser, ValueEnum};

use self::report::Report;
use crate::sandbox::OwnedSandbox;
use crate::tools;

/// Measures Solopod in sandboxes, beside a real kubelet. Needs root, release builds and an idle machine.
#[derive(Parser)]
#[command(version)]
struct Cli {
    /// Which benchmarks to run; all by default
    benchmarks: Vec<Benchmark>,
    /// How many pods the larger idle benchmark has; the smaller has a tenth
    #[arg(long, default_value_t = 5000)]
    pods: usize,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Benchmark {
    /// Start, delete, memory and streams of one pod, here and on a kubelet
    Single,
    /// A warm start with a DaemonSet and without
    DaemonSet,
    /// A large image, here and on a kubelet
    Pull,
    /// An edit of a large ConfigMap that 150 pods mount
    ConfigMap,
    /// From the network to the agent, in a virtual machine
    VmBoot,
    /// A standby's takeover
    Failover,
    /// 1,000 cold pods under EC2's throttles
    Burst,
    /// Memory, idle load and a restart with many pods
    Idle,
    /// Changes among 2,000 Services, 200 NetworkPolicies and 1,000 pods
    Network,
    /// 200 replicas with required anti-affinity
    Spread,
    /// A restart of the branch controller with 2,500 nodes
    Trunks,
}

/// The `bench` program.
#[doc(hidden)]
#[tokio::main]
pub async fn main() -> Result<ExitCode> {
    let cli = Cli::parse();
    let chosen = if cli.benchmarks.is_empty() { Benchmark::value_variants() } else { &cli.benchmarks };
    let (mut report, mut code) = (Report::default(), ExitCode::SUCCESS);
    for benchmark in chosen {
        let outcome = match benchmark {
            Benchmark::Single => single::compare(&mut report).await,
            Benchmark::DaemonSet => daemon_set::compare(&mut report).await,
            Benchmark::Pull => pull::compare(&mut report).await,
            Benchmark::ConfigMap => config_map::edit(&mut report).await,
            Benchmark::VmBoot => vm_boot::compare(&mut report).await,
            Benchmark::Failover => scale::failover(&mut report).await,
            Benchmark::Burst => scale::burst(&mut report).await,
            Benchmark::Idle => scale::idle(&mut report, cli.pods).await,
            Benchmark::Spread => spread::run(&mut report).await,
            Benchmark::Network => network::run(&mut report).await,
            Benchmark::Trunks => scale::trunks(&mut report).await,
        };
        if let Err(error) = outcome {
            eprintln!("bench: {error:#}");
            code = ExitCode::FAILURE;
        }
    }
    print!("{}", report.table()?);
    Ok(code)
}

async fn start_sandbox(flags: &[&str]) -> Result<OwnedSandbox> {
    eprintln!("bench: sandbox {}", flags.join(" "));
    let program = tools::find_own("sandbox")?;
    tokio::task::block_in_place(|| OwnedSandbox::start(&program, flags))
}

async fn start_sandbox_with(settings: &serde_json::Value, flags: &[&str]) -> Result<OwnedSandbox> {
    let scratch = tools::Scratch::new("bench")?;
    let file = scratch.path().join("settings.yaml");
    std::fs::write(&file, settings.to_string())?;
    start_sandbox(&[&["--config", &file.to_string_lossy()], flags].concat()).await
}

fn finish(sandbox: OwnedSandbox) -> Result<()> {
    tokio::task::block_in_place(|| sandbox.finish())
}
