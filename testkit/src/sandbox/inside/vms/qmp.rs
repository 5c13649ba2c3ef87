//! QEMU's JSON protocol, which both its monitor and the guest agent in a machine speak.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use base64::prelude::*;
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use tokio::sync::Mutex;
use tokio::time::{sleep, timeout};

use crate::sandbox::control::Output;
use crate::sandbox::inside::machines::SYSTEM_PATH;

/// Long enough for a machine to boot.
const ANSWER_LIMIT: Duration = Duration::from_mins(5);
const POLL_PERIOD: Duration = Duration::from_millis(100);

pub async fn press_power_button(monitor: &Path) -> Result<()> {
    call(&mut open_monitor(monitor).await?, "system_powerdown", json!({})).await.map(drop)
}

/// Plugs in an NVMe controller with the serial that EBS would give it. One that is there keeps its size, as QEMU's
/// controller does not follow its drive's.
pub async fn attach_volume(monitor: &Path, id: &str, file: &Path, bytes: u64) -> Result<()> {
    let connect = async {
        loop {
            // QEMU may have only just started.
            match open_monitor(monitor).await {
                Ok(stream) => return stream,
                Err(_) => sleep(POLL_PERIOD).await,
            }
        }
    };
    let mut stream = timeout(ANSWER_LIMIT, connect).await?;
    if call(&mut stream, "block_resize", json!({"node-name": id, "size": bytes})).await.is_ok() {
        return Ok(());
    }
    let drive = json!({"driver": "raw", "node-name": id, "file": {"driver": "file", "filename": file}});
    call(&mut stream, "blockdev-add", drive).await?;
    let device = json!({"driver": "nvme", "id": format!("nvme-{id}"), "drive": id, "serial": id.replace('-', "")});
    call(&mut stream, "device_add", device).await.map(drop)
}

/// Returns whether it is gone. The machine takes a while to let go.
pub async fn detach_volume(monitor: &Path, id: &str) -> Result<bool> {
    let mut stream = open_monitor(monitor).await?;
    let _ = call(&mut stream, "device_del", json!({"id": format!("nvme-{id}")})).await;
    let _ = call(&mut stream, "blockdev-del", json!({"node-name": id})).await;
    let nodes = call(&mut stream, "query-named-block-nodes", json!({"flat": true})).await?;
    Ok(nodes.as_array().into_iter().flatten().all(|node| node["node-name"] != id))
}

async fn open_monitor(monitor: &Path) -> Result<BufReader<UnixStream>> {
    let mut stream = BufReader::new(UnixStream::connect(monitor).await?);
    call(&mut stream, "qmp_capabilities", json!({})).await.map(|_| stream)
}

/// Its socket serves one caller at a time.
#[derive(Clone)]
pub struct GuestAgent(Arc<Mutex<PathBuf>>);

impl GuestAgent {
    pub fn new(socket: PathBuf) -> Self {
        Self(Arc::new(Mutex::new(socket)))
    }

    /// Runs a command as root. It needs no network, so it works whatever the machine's rules are.
    pub async fn exec(&self, command: &[String]) -> Result<Output> {
        let environment = [format!("PATH={SYSTEM_PATH}")];
        let start = json!({"path": "/usr/bin/env", "arg": command, "env": environment, "capture-output": true});
        let process = self.call("guest-exec", start).await?;
        loop {
            let status = self.call("guest-exec-status", json!({"pid": process["pid"]})).await?;
            if status["exited"] == true {
                let text = |name: &str| {
                    let bytes = BASE64_STANDARD.decode(status[name].as_str().unwrap_or_default());
                    bytes.map(|bytes| String::from_utf8_lossy(&bytes).into_owned())
                };
                let code = status["exitcode"].as_u64().or(status["signal"].as_u64().map(|signal| 128 + signal));
                return Ok(Output {
                    code: code.unwrap_or(1) as u8,
                    stdout: text("out-data")?,
                    stderr: text("err-data")?,
                });
            }
            sleep(POLL_PERIOD).await;
        }
    }

    async fn call(&self, command: &str, arguments: Value) -> Result<Value> {
        let socket = self.0.lock().await;
        call(&mut BufReader::new(UnixStream::connect(&*socket).await?), command, arguments).await
    }
}

/// Skips greetings, events, and answers to callers that have left.
async fn call(stream: &mut BufReader<UnixStream>, command: &str, arguments: Value) -> Result<Value> {
    let id: u32 = rand::random();
    stream.write_all(format!("{}\n", json!({"execute": command, "arguments": arguments, "id": id})).as_bytes()).await?;
    let answer = async {
        let mut lines = stream.lines();
        loop {
            let line = lines.next_line().await?.context("the machine has stopped")?;
            let mut message: Value = serde_json::from_str(&line).unwrap_or_default();
            match message["error"]["desc"].as_str() {
                _ if message["id"] != id => {}
                Some(why) => bail!("{command}: {why}"),
                None => return Ok(message["return"].take()),
            }
        }
    };
    timeout(ANSWER_LIMIT, answer).await.context("the machine does not answer")?
}
