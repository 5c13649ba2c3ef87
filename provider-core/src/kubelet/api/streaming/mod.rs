//! Exec, attach and port forwarding.

pub(super) mod forward;
pub(super) mod session;

use std::time::Duration;

/// How long a SPDY client may take to open the streams that belong together.
const STREAM_CREATION_LIMIT: Duration = Duration::from_secs(30);
