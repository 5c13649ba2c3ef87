//! Sends the agent to an instance whose boot script waits for it.
//!
//! The receiver greets with the SHA-256 that it accepts, so nothing here has to be secret or authenticated.

use std::collections::BTreeSet;
use std::io;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use aws_lc_rs::digest::{SHA256, digest};
use parking_lot::Mutex;
use provider_core::Architecture;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::Semaphore;
use tokio::time::timeout;

const GREETING: &str = "solopod-receiver ";
const MAX_PUSHES: usize = 32;
const GREETING_LIMIT: Duration = Duration::from_secs(10);
const PUSH_LIMIT: Duration = Duration::from_mins(3);

/// An agent for Linux that the controller can send.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct AgentProgram {
    pub(crate) architecture: Architecture,
    pub(crate) sha256: String,
    pub(crate) size: usize,
    path: PathBuf,
}

impl AgentProgram {
    pub(crate) fn all_in(dir: &Path) -> io::Result<Vec<Self>> {
        let read = |architecture: Architecture| {
            let path = dir.join(format!("vm-agent-linux-{}", architecture.as_str()));
            match std::fs::read(&path) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => None,
                read => Some(read.map(|bytes| Self {
                    architecture,
                    sha256: hex::encode(digest(&SHA256, &bytes)),
                    size: bytes.len(),
                    path,
                })),
            }
        };
        [Architecture::Amd64, Architecture::Arm64].into_iter().filter_map(read).collect()
    }
}

pub(super) struct Pusher {
    programs: Vec<AgentProgram>,
    turns: Semaphore,
    under_way: Mutex<BTreeSet<SocketAddr>>,
}

impl Pusher {
    pub fn new(programs: Vec<AgentProgram>) -> Arc<Self> {
        Arc::new(Self { programs, turns: Semaphore::new(MAX_PUSHES), under_way: Mutex::default() })
    }

    pub fn is_pushing(&self, address: SocketAddr) -> bool {
        self.under_way.lock().contains(&address)
    }

    /// It goes on in the background, as it can take longer than a try to reach an agent may.
    pub fn begin(self: &Arc<Self>, address: SocketAddr) {
        if self.programs.is_empty() || !self.under_way.lock().insert(address) {
            return;
        }
        let this = self.clone();
        tokio::spawn(async move {
            let _turn = this.turns.acquire().await;
            if let Err(error) = timeout(PUSH_LIMIT, this.push(address)).await.unwrap_or_else(|late| Err(late.into())) {
                tracing::warn!(%address, %error, "cannot send the agent");
            }
            this.under_way.lock().remove(&address);
        });
    }

    async fn push(&self, address: SocketAddr) -> io::Result<()> {
        let mut greeting = [0; GREETING.len() + 64];
        let greeted = async {
            let mut stream = TcpStream::connect(address).await?;
            stream.read_exact(&mut greeting).await.map(|_| stream)
        };
        let mut stream = timeout(GREETING_LIMIT, greeted).await??;
        let is_wanted = |program: &&AgentProgram| greeting == format!("{GREETING}{}", program.sha256).as_bytes();
        let program = self.programs.iter().find(is_wanted).ok_or_else(|| io::Error::other("it asks for another"))?;
        let mut file = tokio::io::BufReader::with_capacity(256 << 10, tokio::fs::File::open(&program.path).await?);
        tokio::io::copy_buf(&mut file, &mut stream).await?;
        stream.shutdown().await?;
        // It closes once it has read all.
        stream.read(&mut [0]).await.map(drop)
    }
}
