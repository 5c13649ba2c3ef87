//! Opens a connection to a run's monitor.

use std::io::{self, ErrorKind};

use tokio::net::UnixStream;

use super::files::RunFiles;
use super::wire::{self, Message};

/// Sends a request to the monitor. `None` if there is no monitor.
pub(super) async fn request(files: &RunFiles, request: Message) -> io::Result<Option<UnixStream>> {
    let send = async {
        let (socket, _dir) = files.socket()?;
        let mut stream = UnixStream::connect(socket).await?;
        wire::write(&mut stream, request).await?;
        Ok::<_, io::Error>(stream)
    };
    match send.await {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::ConnectionRefused) => Ok(None),
        sent => sent.map(Some),
    }
}
