//! How soon after the network is up the agent serves, in a virtual machine.

use anyhow::{Context, Result};
use compute::class::InstanceClass;
use kube::Api;
use kube::api::{Patch, PatchParams};
use provider_core::pod::recorded_placement;
use serde_json::json;

use super::report::Report;
use super::workload::Workspace;
use super::{finish, start_sandbox};

/// Prints the seconds from the one to the other.
const SCRIPT: &str = r#"up=$(systemctl show -P ActiveEnterTimestampMonotonic systemd-networkd-wait-online)
journalctl -u solopod-agent -o short-monotonic | tr -d '[]' | awk -v up=$up 'up && /serving/ {print $1 - up / 1e6; exit}'"#;

/// With a script of the class's own, the agent starts at the end of cloud-init.
pub async fn compare(report: &mut Report) -> Result<()> {
    let sandbox = start_sandbox(&["--vms"]).await?;
    let client = sandbox.client().await?;
    let (mut space, classes) = (Workspace::create(&client).await?, Api::<InstanceClass>::all(client));
    let mut seconds = async |name| {
        let pod = space.start(name).await?;
        let instance = recorded_placement(&pod).context("the pod has no instance")?;
        let output = sandbox.exec(instance, &["sh", "-c", SCRIPT]).await?;
        space.delete(name).await?;
        output.stdout.trim().parse::<f64>().with_context(|| format!("the journal tells no time: {}", output.stderr))
    };
    let early = seconds("early").await?;
    classes.patch("default", &PatchParams::default(), &Patch::Merge(json!({"spec": {"userData": "true"}}))).await?;
    let late = seconds("late").await?;
    let figure = format_args!("{early:.1} s; with userData {late:.1}; {:.2}x", early / late);
    report.row("Network up to agent serving", figure, "at most 0.5x", early / late <= 0.5);
    finish(sandbox)
}
