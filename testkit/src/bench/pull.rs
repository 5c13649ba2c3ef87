//! A pod whose large image must be pulled, on Solopod and on a kubelet.

use std::num::NonZeroU64;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;
use serde_json::json;
use tokio::time::{Instant, sleep};

use super::report::Report;
use super::workload::{Workspace, cordon_virtual_nodes, idle_pod};
use super::{finish, processes, start_sandbox_with};
use crate::registry::{Image, Layer, Link, Registry};
use crate::sandbox::{EC2, OwnedSandbox};

const PORT: u16 = 5001;
const HOST: &str = "bench.test";
const MIB: u64 = 1 << 20;
/// For the pool to refill, and to fetch the image.
const BETWEEN_PODS: Duration = Duration::from_secs(20);

pub async fn compare(report: &mut Report) -> Result<()> {
    let registry = Registry::new();
    for mebibytes in [60, 600] {
        registry.push(&format!("of-{mebibytes}"), "1", &image(mebibytes * MIB)?);
    }
    for (mebibytes, rate) in [(60, 0), (600, 0), (600, 25)] {
        registry.set_link(Link { bytes_per_second: NonZeroU64::new(rate * MIB), ..Link::default() });
        let image = format!("{HOST}/of-{mebibytes}:1");
        let what = match rate {
            0 => format!("Create to Ready with a {mebibytes} MiB image"),
            _ => format!("The same at {rate} MiB/s for each connection"),
        };

        let (sandbox, mut space) = start(&registry, &["--warm", "1"]).await?;
        let (ours, instance) = time(&mut space, "first", &image).await?;
        let memory = processes::in_sandbox(&sandbox, &instance, "vm-agent").await?.peak_mib;
        sleep(BETWEEN_PODS).await;
        let (second, _) = time(&mut space, "second", &image).await?;
        finish(sandbox)?;

        let (sandbox, mut space) = start(&registry, &["--kubelet"]).await?;
        cordon_virtual_nodes(&sandbox.client().await?).await?;
        space.start("pulls-the-pause-image").await?;
        let (theirs, _) = time(&mut space, "first", &image).await?;
        finish(sandbox)?;

        let figure = format_args!("{ours:.2} s; kubelet {theirs:.2}; {:.2}x", ours / theirs);
        report.row(&what, figure, "at most 0.2x", ours / theirs <= 0.2);
        report.note("  The agent's peak memory", format_args!("{memory:.0} MiB"));
        report.note("  The class's second pod", format_args!("{:.0} ms", second * 1000.0));
    }
    Ok(())
}

async fn start(registry: &Registry, flags: &[&str]) -> Result<(OwnedSandbox, Workspace)> {
    let settings = json!({"agent": {"registryMirrors": {HOST: format!("http://{}:{PORT}", EC2.ip())}}});
    let sandbox = start_sandbox_with(&settings, flags).await?;
    sandbox.offer_registry(PORT, registry.clone()).await?;
    let space = Workspace::create(&sandbox.client().await?).await?;
    // What an earlier run has written should not be on its way to the disk any more.
    rustix::fs::sync();
    Ok((sandbox, space))
}

/// The seconds, and the pod's instance.
async fn time(space: &mut Workspace, name: &str, image: &str) -> Result<(f64, String)> {
    let mut pod = idle_pod(name, None)?;
    pod.spec.iter_mut().for_each(|spec| spec.containers[0].image = Some(image.into()));
    let began = Instant::now();
    let pod = space.run(&pod).await?;
    Ok((began.elapsed().as_secs_f64(), provider_core::pod::recorded_placement(&pod).unwrap_or_default().into()))
}

/// Real programs and texts, from this machine: a layer of large files, and three of small ones.
fn image(bytes: u64) -> Result<Image> {
    let mut files = Vec::new();
    list(Path::new("/usr"), &mut files);
    files.sort();
    let pick = |sizes: Range<u64>, mut left: u64| {
        let fitting = files.iter().filter(move |(_, size)| sizes.contains(size));
        // As an archive holds them.
        let is_within = move |(_, size): &&(_, u64)| left.checked_sub(size + 768).map(|rest| left = rest).is_some();
        Vec::from_iter(fitting.filter(is_within).map(|(path, _)| path))
    };
    let small = pick(0..64 << 10, bytes / 3);
    let layers = (0..3).map(|index| small.iter().copied().skip(index).step_by(3).collect());
    let add = |layer: Layer, path: &PathBuf| {
        anyhow::Ok(layer.file(&format!("data{}", path.display()), 0o644, std::fs::read(path)?))
    };
    let mut layers = [pick(MIB..64 * MIB, bytes / 3 * 2)].into_iter().chain(layers);
    layers.try_fold(Image::busybox()?, |image, paths| Ok(image.layer(paths.into_iter().try_fold(Layer::new(), add)?)))
}

fn list(dir: &Path, files: &mut Vec<(PathBuf, u64)>) {
    for entry in std::fs::read_dir(dir).into_iter().flatten().flatten() {
        match entry.metadata() {
            Ok(found) if found.is_dir() => list(&entry.path(), files),
            Ok(found) if found.is_file() => files.push((entry.path(), found.len())),
            _ => {}
        }
    }
}
