//! What can be asked of a running sandbox. A connection carries one request and its reply.
//!
//! To add a fault, add a variant to [`Fault`] and an arm in `inside::commands`: the command line follows from it.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use anyhow::{Result, ensure};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use crate::ec2::{EventCode, SecurityGroup};

const MESSAGE_LIMIT: u32 = 256 << 20;

#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Request {
    RestartAgent {
        replica: Option<u8>,
        down: Duration,
    },
    Audit {
        patience: Duration,
    },
    Fault(Fault),
    WindUp {
        patience: Duration,
    },
    Leader,
    Calls,
    Accesses,
    AddGroup(SecurityGroup),
    Snapshot,
    NetworkChanges,
    Exec {
        machine: String,
        command: Vec<String>,
    },
    /// After the reply, the connection carries this TCP stream.
    Connect(SocketAddr),
    /// From now on, connections to this port of the hub are carried to this socket.
    Offer(u16, PathBuf),
}

/// A value, or the whole chain of an error.
pub(super) type Reply<T> = Result<T, String>;

/// The messages about Services and policies that no-op agents have got, all together.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(crate) struct NetworkChanges {
    pub count: usize,
    pub last: Option<SystemTime>,
}

/// Something that goes wrong on purpose.
#[derive(Clone, Debug, Serialize, Deserialize, clap::Subcommand)]
#[non_exhaustive]
pub enum Fault {
    /// Carry out the next calls of an EC2 action, then break the connection
    LoseReply {
        /// The action, such as RunInstances
        action: String,
        /// How many calls; the SDK's retries count
        #[arg(long, default_value_t = 1)]
        times: u64,
    },
    /// Answer the next calls of an EC2 action with an error
    FailCall {
        /// The action, such as RunInstances
        action: String,
        /// The error code, such as InsufficientInstanceCapacity
        code: String,
        /// How many calls; the SDK's retries count
        #[arg(long, default_value_t = 1)]
        times: u64,
        /// Carry out the call first
        #[arg(long)]
        after_effect: bool,
    },
    /// Answer every EC2 call with 503
    Ec2Outage {
        /// Begin or end it
        state: Switch,
    },
    /// Drop all packets between node-agent and the instances
    Partition {
        /// Begin or end it
        state: Switch,
    },
    /// Terminate an instance as a hardware failure would
    KillInstance {
        /// The instance's id
        instance: String,
    },
    /// Reboot an instance: a virtual machine shuts down first, and any other loses its power
    RebootInstance {
        /// The instance's id
        instance: String,
    },
    /// Give a Spot instance its two-minute notice
    InterruptSpot {
        /// The instance's id
        instance: String,
    },
    /// Give a Spot instance a rebalance recommendation
    RecommendRebalance {
        /// The instance's id
        instance: String,
    },
    /// Announce maintenance in an instance's metadata, and carry it out when it is due
    ScheduleEvent {
        /// The instance's id
        instance: String,
        /// What will happen
        code: EventCode,
        /// How long until then
        #[arg(long, value_name = "SECONDS", default_value_t = 3600)]
        after: u32,
    },
    /// Send SIGKILL to an instance's vm-agent, and to nothing else there
    KillVmAgent {
        /// The instance's id
        instance: String,
    },
    /// Send a signal to node-agent; if it ends, it is started again after a second
    SignalAgent {
        /// The signal
        signal: AgentSignal,
        /// Which replica, counting from 0
        #[arg(long, default_value_t = 0)]
        replica: u8,
    },
}

/// Whether a lasting fault begins or ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[non_exhaustive]
pub enum Switch {
    /// It begins.
    On,
    /// It ends.
    Off,
}

/// A signal for `node-agent`.
#[derive(Clone, Copy, Debug, Serialize, Deserialize, clap::ValueEnum)]
#[non_exhaustive]
pub enum AgentSignal {
    /// A crash.
    Kill,
    /// A clean stop.
    Term,
    /// A pause.
    Stop,
    /// The end of a pause.
    Cont,
}

/// What a finished command left.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Output {
    /// Its exit code, or 128 and the signal that ended it.
    pub code: u8,
    /// Its standard output.
    pub stdout: String,
    /// Its standard error.
    pub stderr: String,
}

impl From<std::process::Output> for Output {
    fn from(output: std::process::Output) -> Self {
        let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
        Self { code: exit_code(output.status), stdout, stderr }
    }
}

/// The code that a shell would report.
pub(super) fn exit_code(status: std::process::ExitStatus) -> u8 {
    use std::os::unix::process::ExitStatusExt;
    status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1) as u8
}

pub(super) async fn send(stream: &mut (impl AsyncWrite + Unpin), message: &impl Serialize) -> Result<()> {
    let bytes = serde_json::to_vec(message)?;
    stream.write_u32(bytes.len().try_into()?).await?;
    Ok(stream.write_all(&bytes).await?)
}

pub(super) async fn receive<T: DeserializeOwned>(stream: &mut (impl AsyncRead + Unpin)) -> Result<T> {
    let length = stream.read_u32().await?;
    ensure!(length <= MESSAGE_LIMIT, "a message of {length} bytes is past the limit of {MESSAGE_LIMIT}");
    let mut bytes = vec![0; length as usize];
    stream.read_exact(&mut bytes).await?;
    Ok(serde_json::from_slice(&bytes)?)
}
