//! One pod at a time, by the same code on Solopod and on a kubelet.

use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::core::v1::Pod;
use kube::Client;
use provider_core::pod::recorded_placement;
use rand::Rng;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use tokio::process::Command;
use tokio::time::{Instant, sleep};

use super::report::{Report, quantile};
use super::workload::{Workspace, cordon_virtual_nodes};
use super::{finish, processes, start_sandbox};
use crate::sandbox::KUBELET_NODE;
use crate::tools::{self, Scratch};

const PODS: usize = 15;
const NODE_PROGRAMS: [&str; 4] = ["kubelet", "containerd", "containerd-shim-runc-v2", "kube-proxy"];
const TRANSFERS: usize = 3;
const TRANSFER_MIB: usize = 256;

/// Medians, but for the memory.
struct Figures {
    start_ms: f64,
    delete_ms: f64,
    memory_mib: f64,
    /// `kubectl cp` to the pod, `kubectl cp` from it, and port-forward from it.
    mib_per_second: [f64; 3],
}

pub async fn compare(report: &mut Report) -> Result<()> {
    let sandbox = start_sandbox(&["--warm", "3"]).await?;
    let memory = async |pod: &Pod| {
        let instance = recorded_placement(pod).context("the pod has no instance")?;
        Ok(processes::in_sandbox(&sandbox, instance, "vm-agent").await?.resident_mib)
    };
    let ours = measure(&sandbox.client().await?, &sandbox.kubeconfig(), memory).await?;
    let controller = processes::in_sandbox(&sandbox, "node-agent-0", "node-agent").await?;
    finish(sandbox)?;
    let theirs = measure_kubelet().await?;

    for (measure, unit, ours, theirs, most) in [
        ("Warm start, create to Ready", "ms", ours.start_ms, theirs.start_ms, 0.08),
        ("Delete to gone", "ms", ours.delete_ms, theirs.delete_ms, 0.3),
        ("Memory beside one container", "MiB", ours.memory_mib, theirs.memory_mib, 0.1),
    ] {
        report.row(measure, beside(ours, theirs, unit), &format!("at most {most}x"), ours / theirs <= most);
    }
    let transfers = [("kubectl cp to a pod", 1.3), ("kubectl cp from a pod", 1.0), ("Port-forward from a pod", 1.0)];
    for (((measure, least), ours), theirs) in transfers.into_iter().zip(ours.mib_per_second).zip(theirs.mib_per_second)
    {
        report.row(measure, beside(ours, theirs, "MiB/s"), &format!("at least {least}x"), ours >= theirs * least);
    }
    report.note("node-agent's peak memory over those transfers", format_args!("{:.0} MiB", controller.peak_mib));
    Ok(())
}

async fn measure_kubelet() -> Result<Figures> {
    let sandbox = start_sandbox(&["--kubelet"]).await?;
    let client = sandbox.client().await?;
    cordon_virtual_nodes(&client).await?;
    let memory = async |_: &Pod| {
        let listing = sandbox.exec(KUBELET_NODE, &["sh", "-c", processes::SCRIPT]).await?.stdout;
        Ok(processes::total(&listing, &NODE_PROGRAMS)?.resident_mib)
    };
    let figures = measure(&client, &sandbox.kubeconfig(), memory).await?;
    finish(sandbox).map(|()| figures)
}

fn beside(ours: f64, theirs: f64, unit: &str) -> String {
    format!("{ours:.1} {unit}; kubelet {theirs:.1}; {:.2}x", ours / theirs)
}

async fn measure(client: &Client, kubeconfig: &Path, memory: impl AsyncFn(&Pod) -> Result<f64>) -> Result<Figures> {
    let mut space = Workspace::create(client).await?;
    // The first pod warms the caches, and is not timed.
    let pod = space.start("first").await?;
    pause().await;
    let memory_mib = memory(&pod).await?;
    let mib_per_second = transfers(kubeconfig, &space.namespace, "first").await?;
    space.delete("first").await?;
    let (mut starts, mut deletes) = (Vec::new(), Vec::new());
    for name in (0..PODS).map(|index| format!("pod-{index}")) {
        pause().await;
        starts.push(1000.0 * seconds(space.start(&name)).await?);
        pause().await;
        deletes.push(1000.0 * seconds(space.delete(&name)).await?);
    }
    Ok(Figures { start_ms: quantile(starts, 0.5), delete_ms: quantile(deletes, 0.5), memory_mib, mib_per_second })
}

/// Lets a pool refill, and keeps out of step with a kubelet's poll once a second.
async fn pause() {
    sleep(Duration::from_millis(rand::random_range(500..1500))).await;
}

async fn seconds<T>(work: impl Future<Output = Result<T>>) -> Result<f64> {
    let start = Instant::now();
    work.await.map(|_| start.elapsed().as_secs_f64())
}

async fn transfers(kubeconfig: &Path, namespace: &str, pod: &str) -> Result<[f64; 3]> {
    let (program, scratch) = (tools::find("kubectl")?, Scratch::new("bench")?);
    let kubectl = |arguments: &[&str]| {
        let mut command = Command::new(&program);
        command.env_clear().env("HOME", scratch.path()).env("KUBECONFIG", kubeconfig).current_dir(scratch.path());
        command.args(["--namespace", namespace]).args(arguments).stdout(Stdio::piped()).kill_on_drop(true);
        command
    };
    let run = async |arguments: &[&str]| {
        let output = kubectl(arguments).output().await?;
        ensure!(output.status.success(), "kubectl {arguments:?}: {}", String::from_utf8_lossy(&output.stderr));
        Ok(())
    };
    let mut data = vec![0; TRANSFER_MIB << 20];
    rand::rng().fill_bytes(&mut data);
    std::fs::write(scratch.path().join("sent"), &data)?;
    run(&["exec", pod, "--", "sh", "-c", "httpd -p 8080 -h /tmp </dev/null >/dev/null 2>&1"]).await?;
    let mut forward = kubectl(&["port-forward", "--address=127.0.0.1", pod, ":8080"]).spawn()?;
    let mut lines = BufReader::new(forward.stdout.take().context("no pipe")?).lines();
    let announcement = lines.next_line().await?.unwrap_or_default();
    let address = announcement.split(' ').nth(2).context("kubectl port-forward named no address")?;

    let (remote, mut times) = (format!("{pod}:/tmp/data"), [const { Vec::new() }; 3]);
    for _ in 0..TRANSFERS {
        times[0].push(seconds(run(&["cp", "sent", &remote])).await?);
        times[1].push(seconds(run(&["cp", &remote, "received"])).await?);
        ensure!(std::fs::read(scratch.path().join("received"))? == data, "kubectl cp changed the bytes");
        times[2].push(seconds(download(address)).await?);
    }
    Ok(times.map(|times| TRANSFER_MIB as f64 / quantile(times, 0.5)))
}

async fn download(address: &str) -> Result<()> {
    let mut connection = TcpStream::connect(address).await?;
    connection.write_all(b"GET /data HTTP/1.0\r\n\r\n").await?;
    let bytes = tokio::io::copy_buf(&mut BufReader::with_capacity(1 << 20, connection), &mut tokio::io::sink()).await?;
    ensure!(bytes > (TRANSFER_MIB << 20) as u64, "port-forward ended after {bytes} bytes");
    Ok(())
}
