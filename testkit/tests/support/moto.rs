//! Moto, a stand-in for AWS that others wrote.

use std::net::{SocketAddr, TcpListener};
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result};
use testkit::tools::{Process, find};

pub async fn start_moto(home: &Path) -> Result<(Process, SocketAddr)> {
    let address = TcpListener::bind("127.0.0.1:0")?.local_addr()?;
    let mut command = Command::new(find("moto_server")?);
    command.args(["-H", "127.0.0.1", "-p", &address.port().to_string()]);
    command.env("HOME", home).env("AWS_EC2_METADATA_DISABLED", "true");
    let moto = Process::spawn(command, home.join("moto.log"))?;
    let listening = async {
        while tokio::net::TcpStream::connect(address).await.is_err() {
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    };
    tokio::time::timeout(Duration::from_mins(5), listening).await.with_context(|| moto.log_tail())?;
    Ok((moto, address))
}
