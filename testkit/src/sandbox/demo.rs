//! `sandbox demo`: the example workloads, from `kubectl apply` until their instances are gone.

use std::fs;
use std::time::Duration;

use anyhow::{Result, ensure};

use super::{Sandbox, audit};
use crate::tools;

const EXAMPLES: [(&str, &str); 2] = [
    ("job.yaml", include_str!("../../../docs/examples/job.yaml")),
    ("deployment.yaml", include_str!("../../../docs/examples/deployment.yaml")),
];
const COLUMNS: &str = concat!(
    "--output=custom-columns=POD:.metadata.name,PHASE:.status.phase,IP:.status.podIP,",
    r#"INSTANCE:.status.conditions[?(@.type=="solopod.io/Placed")].message"#
);

pub async fn run(sandbox: &Sandbox) -> Result<u8> {
    for (name, text) in EXAMPLES {
        fs::write(sandbox.dir.0.join(name), text)?;
    }
    kubectl(sandbox, "apply -f job.yaml -f deployment.yaml", &[]).await?;
    kubectl(sandbox, "wait --for=condition=Complete job/hello", &["--timeout=180s"]).await?;
    kubectl(sandbox, "rollout status deployment/web", &["--timeout=180s"]).await?;
    kubectl(sandbox, "get pods", &[COLUMNS]).await?;
    kubectl(sandbox, "logs job/hello", &[]).await?;
    kubectl(sandbox, "delete -f job.yaml -f deployment.yaml", &["--cascade=foreground", "--timeout=180s"]).await?;

    println!("\n$ sandbox audit");
    let findings = sandbox.audit(Duration::from_secs(120)).await?;
    println!("{}", audit::report(&findings));
    let account = sandbox.snapshot().await?;
    let launched = account.instances.values().filter(|instance| !instance.seeded).count();
    let left = account.live_instances().filter(|instance| !instance.seeded).count();
    println!("\nInstances launched: {launched}. Instances left: {left}.");
    Ok(u8::from(!findings.is_empty()))
}

/// Shows a command and its output; `unshown` holds the flags that would only clutter the screen.
async fn kubectl(sandbox: &Sandbox, arguments: &str, unshown: &[&str]) -> Result<()> {
    println!("\n$ kubectl {arguments}");
    let mut command = sandbox.command("kubectl");
    tools::die_with_parent(command.current_dir(&sandbox.dir.0).args(arguments.split(' ')).args(unshown));
    let status = tokio::process::Command::from(command).kill_on_drop(true).status().await?;
    let log = || tools::log_tail(&sandbox.dir.log("node-agent-0"));
    ensure!(status.success(), "kubectl ended with {status}; node-agent's log ends:\n{}", log());
    Ok(())
}
