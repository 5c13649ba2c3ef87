//! Carrying out requests from the control socket.

use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures::future::try_join_all;
use k8s_openapi::api::core::v1::Pod;
use kube::Api;
use kube::api::ListParams;
use rustix::process::Signal;
use serde_json::{Value, json};
use tokio::net::{TcpListener, UnixListener, UnixStream};
use tokio::time::{Instant, sleep};

use super::machines::SYSTEM_PATH;
use super::replica::{self, Replica};
use super::{World, class};
use crate::sandbox::audit::{Audit, Finding};
use crate::sandbox::control::{self, AgentSignal, Fault, Output, Reply, Request, Switch};
use crate::sandbox::layout::{HUB, KUBELET_NODE};
use crate::sandbox::relay;
use crate::tools::Process;
use crate::{ec2, tools};

const WHOLE_MACHINE: &str = "--net --uts --ipc --pid --mount";

/// The agent's monitors run the same program, as its children or as orphans.
const KILL_VM_AGENT: &str = r#"
[ ! -d /run/systemd/system ] || exec systemctl kill --kill-whom=main --signal=KILL solopod-agent.service
is_agent() { [ "/proc/$1/exe" -ef /usr/local/bin/vm-agent ]; }
cd /proc
for process in [0-9]*; do
  is_agent "$process" && read -r _ _ _ parent _ <"$process/stat" && [ "$parent" -gt 1 ] && ! is_agent "$parent" &&
    kill -KILL "$process" && exit
done
exit 1
"#;

pub async fn serve(world: Arc<World>, listener: UnixListener) -> Result<()> {
    loop {
        let (stream, _) = listener.accept().await?;
        // Runs to its end even if the caller leaves, so that a restart is never left half done.
        tokio::spawn(answer(world.clone(), stream));
    }
}

async fn answer(world: Arc<World>, mut stream: UnixStream) -> Result<()> {
    let mut tunnel = None;
    let request = control::receive(&mut stream).await?;
    let outcome = async {
        anyhow::Ok(match request {
            Request::RestartAgent { replica, down } => json!(world.restart_agent(replica, down).await?),
            Request::Audit { patience } => json!(world.audit(patience).await?),
            Request::Fault(fault) => json!(world.inject(fault).await?),
            Request::WindUp { patience } => json!(world.teardown(patience).await?),
            Request::Leader => json!(replica::leader(&world.replicas).await?),
            Request::Calls => json!(world.ec2.call_counts()),
            Request::Accesses => json!(world.ec2.accesses()),
            Request::AddGroup(group) => json!(world.ec2.add_group(group)),
            Request::Snapshot => json!(world.ec2.snapshot()),
            Request::NetworkChanges => json!(*world.network_changes.lock()),
            Request::Exec { machine, command } => json!(world.exec(&machine, &command).await?),
            Request::Offer(port, socket) => {
                let listener = TcpListener::bind((HUB, port)).await?;
                tokio::spawn(relay::serve(listener, move || UnixStream::connect(socket.clone())));
                Value::Null
            }
            Request::Connect(address) => {
                tunnel = Some(relay::dial(address).await.with_context(|| format!("could not reach {address}"))?);
                Value::Null
            }
        })
    };
    let reply: Reply<Value> = outcome.await.map_err(|error| format!("{error:#}"));
    control::send(&mut stream, &reply).await?;
    if let Some(far) = tunnel {
        relay::join(stream, far).await;
    }
    Ok(())
}

impl World {
    fn replica(&self, index: u8) -> Result<&Replica> {
        let count = self.replicas.len();
        self.replicas.get(usize::from(index)).with_context(|| format!("no replica {index}: there are {count}, from 0"))
    }

    async fn restart_agent(&self, replica: Option<u8>, down: Duration) -> Result<()> {
        match replica {
            Some(index) => self.replica(index)?.restart(down).await,
            None => {
                try_join_all(self.replicas.iter().map(|replica| replica.restart(down))).await?;
                replica::leader(&self.replicas).await.map(drop)
            }
        }
    }

    async fn audit(&self, patience: Duration) -> Result<Vec<Finding>> {
        let deadline = Instant::now() + patience;
        loop {
            // EC2 first: a pod that owns one of these instances is then certain to be listed.
            let snapshot = self.ec2.snapshot();
            let pods = Api::<Pod>::all(self.client.clone()).list(&ListParams::default()).await?.items;
            let pools = class::pool_sizes(&self.client).await?;
            let findings =
                Audit::new(&snapshot, &pods).pools(pools).foreign_writes(&self.ec2.foreign_writes()).findings();
            let is_final = |finding: &Finding| matches!(finding, Finding::ForeignResourceTouched(_));
            if findings.iter().all(is_final) || Instant::now() >= deadline {
                return Ok(findings);
            }
            sleep(Duration::from_millis(250)).await;
        }
    }

    async fn inject(&self, fault: Fault) -> Result<()> {
        match fault {
            Fault::LoseReply { action, times } => self.fail_calls(ec2::Fault::lost_reply(), action, times)?,
            Fault::FailCall { action, code, times, after_effect } => {
                let error = ec2::Fault::error(&code);
                self.fail_calls(if after_effect { error.after_effect() } else { error }, action, times)?;
            }
            Fault::Ec2Outage { state } => self.ec2.configure(|settings| settings.outage = state == Switch::On),
            Fault::Partition { state } => self.network.set_partitioned(state == Switch::On)?,
            Fault::KillInstance { instance } => self.ec2.kill(&instance)?,
            Fault::RebootInstance { instance } => self.ec2.reboot(&instance)?,
            Fault::InterruptSpot { instance } => self.ec2.interrupt_spot(&instance)?,
            Fault::RecommendRebalance { instance } => self.ec2.recommend_rebalance(&instance)?,
            Fault::ScheduleEvent { instance, code, after } => {
                self.ec2.schedule_event(&instance, code, Duration::from_secs(after.into()))?;
            }
            Fault::KillVmAgent { instance } => {
                let killed = self.exec(&instance, &["sh", "-c", KILL_VM_AGENT].map(String::from)).await?;
                ensure!(killed.code == 0, "no vm-agent runs on {instance}. {}", killed.stderr);
            }
            Fault::SignalAgent { signal, replica } => {
                let signal = match signal {
                    AgentSignal::Kill => Signal::KILL,
                    AgentSignal::Term => Signal::TERM,
                    AgentSignal::Stop => Signal::STOP,
                    AgentSignal::Cont => Signal::CONT,
                };
                self.replica(replica)?.signal(signal).await;
            }
        }
        Ok(())
    }

    fn fail_calls(&self, fault: ec2::Fault, action: String, times: u64) -> Result<()> {
        let known: Vec<_> = ec2::Throttle::published().into_keys().collect();
        ensure!(known.contains(&action), "the simulator has no action {action:?}; it has {}", known.join(", "));
        self.ec2.inject(fault.on(action).times(times));
        Ok(())
    }

    async fn exec(&self, machine: &str, command: &[String]) -> Result<Output> {
        if let Some(guest) = self.vms.as_ref().and_then(|vms| vms.guest_agent(machine)) {
            return guest.exec(command).await;
        }
        let (process, namespaces) = match self.replicas.iter().find(|replica| replica.name() == machine) {
            Some(replica) => (replica.process_id().await, "--net --uts"),
            None if machine == KUBELET_NODE => (self.kubelet.as_ref().and_then(Process::id), WHOLE_MACHINE),
            None => (self.machines.init_of(machine), WHOLE_MACHINE),
        };
        let process = process.with_context(|| format!("no machine {machine:?} is running"))?;
        let mut enter = tokio::process::Command::new(tools::find("nsenter")?);
        enter.arg(format!("--target={process}")).args(namespaces.split(' ')).arg("--").args(command);
        Ok(enter.env_clear().env("PATH", SYSTEM_PATH).stdin(Stdio::null()).output().await?.into())
    }
}
