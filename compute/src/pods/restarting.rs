//! Calls to an agent that may be restarting.

use std::time::Duration;

use provider_core::cloud::Backoff;
use tokio::time::Instant;

use crate::agent::AgentError;

const LIMIT: Duration = Duration::from_secs(15);
const RETRY: Backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(5));

pub(super) async fn patiently<T, F>(call: impl Fn() -> F) -> Result<T, AgentError>
where
    F: Future<Output = Result<T, AgentError>>,
{
    let (began, mut backoff) = (Instant::now(), RETRY);
    loop {
        match call().await {
            Err(AgentError::Unreachable(_)) if began.elapsed() < LIMIT => backoff.wait().await,
            result => return result,
        }
    }
}
