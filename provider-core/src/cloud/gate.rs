//! What every EC2 call passes through.

use std::collections::BTreeMap;
use std::error::Error;
use std::sync::Arc;
use std::time::Duration;

use aws_smithy_types::error::metadata::ProvideErrorMetadata;
use futures::TryFutureExt;
use parking_lot::Mutex;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::registry::Registry;

use super::{Backoff, CloudError, ErrorClass, TokenBucket};

const TIME_LIMIT: Duration = Duration::from_secs(60);
const TRIES: u32 = 5;

/// Gives EC2 calls a token bucket per action, a time limit and retries, and counts them. Clones share all that.
///
/// Switch off the SDK's own retries, which would bypass the buckets.
#[derive(Clone, Debug, Default)]
pub struct Gate {
    buckets: Arc<Mutex<BTreeMap<&'static str, Arc<TokenBucket>>>>,
    calls: Family<[(&'static str, &'static str); 2], Counter>,
}

impl Gate {
    /// A gate that counts its own calls and shares this one's buckets, as EC2 has one set for the whole account.
    pub fn with_own_metrics(&self) -> Self {
        Self { buckets: self.buckets.clone(), calls: Family::default() }
    }

    /// Registers the counter `ec2_calls`. Gates that share a registry need a prefix each.
    pub fn register_metrics(&self, registry: &mut Registry) {
        registry.register("ec2_calls", "EC2 calls by action and result", self.calls.clone());
    }

    /// An action's bucket, with the size and rate that EC2 publishes.
    pub fn bucket(&self, action: &'static str) -> Arc<TokenBucket> {
        let (size, per_second) = match action {
            "RunInstances" | "StartInstances" => (5, 2),
            "CreateTags" | "DeleteTags" => (100, 10),
            "TerminateInstances"
            | "CreateNetworkInterface"
            | "DeleteNetworkInterface"
            | "ModifyNetworkInterfaceAttribute" => (100, 5),
            _ if action.starts_with("Describe") => (100, 20),
            _ => (50, 5),
        };
        self.buckets.lock().entry(action).or_insert_with(|| Arc::new(TokenBucket::new(size, per_second))).clone()
    }

    /// Makes a repeatable call, and tries again a few times after a transient error.
    ///
    /// If one of the tries may have had its effect, the call does not end as merely throttled.
    ///
    /// # Errors
    /// If EC2 refuses, or the last try fails.
    pub async fn call<T, F>(&self, action: &'static str, mut call: impl FnMut() -> F) -> Result<T, CloudError>
    where
        F: Future<Output = Result<T, CloudError>>,
    {
        let mut backoff = Backoff::new(Duration::from_millis(200), Duration::from_secs(5));
        let mut unanswered = None;
        let mut tries = 0;
        loop {
            self.bucket(action).acquire().await;
            tries += 1;
            match self.send(action, call()).await {
                Err(error) if error.class.is_transient() => {
                    if error.class == ErrorClass::Unavailable {
                        unanswered = Some(error.clone());
                    }
                    if tries == TRIES {
                        return Err(unanswered.unwrap_or(error));
                    }
                }
                result => return result,
            }
            backoff.wait().await;
        }
    }

    /// Like [`call`](Self::call), for a request of an AWS SDK.
    ///
    /// # Errors
    /// If EC2 refuses, or the last try fails.
    pub async fn call_sdk<T, E, F>(&self, action: &'static str, call: impl Fn() -> F) -> Result<T, CloudError>
    where
        E: ProvideErrorMetadata + Error + 'static,
        F: Future<Output = Result<T, E>>,
    {
        self.call(action, || call().map_err(|error| CloudError::from_sdk(action, &error))).await
    }

    /// Makes one try, for which the caller has taken a token from the action's [`bucket`](Self::bucket).
    ///
    /// # Errors
    /// If the try fails, or takes too long.
    pub async fn send<T>(
        &self,
        action: &'static str,
        call: impl Future<Output = Result<T, CloudError>>,
    ) -> Result<T, CloudError> {
        let result = tokio::time::timeout(TIME_LIMIT, call).await;
        let result = result.unwrap_or_else(|_| Err(CloudError::unanswered(action, "no answer in time")));
        let class = result.as_ref().err().map(|error| error.class);
        self.calls.get_or_create(&[("action", action), ("result", class.map_or("ok", ErrorClass::as_str))]).inc();
        if class == Some(ErrorClass::Throttled) {
            self.bucket(action).drain();
        }
        result
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn outcome(codes: &[&'static str]) -> (Result<(), ErrorClass>, usize) {
        let mut tries = 0;
        let reply = || {
            tries += 1;
            std::future::ready(codes.get(tries - 1).map_or(Ok(()), |code| Err(CloudError::new("Act", *code, ""))))
        };
        (Gate::default().call("Act", reply).await.map_err(|error| error.class), tries)
    }

    #[tokio::test(start_paused = true)]
    async fn only_transient_errors_are_retried() {
        const THROTTLED: &str = "RequestLimitExceeded";
        assert_eq!(outcome(&[THROTTLED, "InternalError"]).await, (Ok(()), 3));
        assert_eq!(outcome(&["InsufficientInstanceCapacity"]).await, (Err(ErrorClass::NoCapacity), 1));
        assert_eq!(outcome(&[THROTTLED; 9]).await, (Err(ErrorClass::Throttled), 5));
        let warning = ["InternalError", THROTTLED, THROTTLED, THROTTLED, THROTTLED];
        assert_eq!(outcome(&warning).await, (Err(ErrorClass::Unavailable), 5));
    }

    #[tokio::test(start_paused = true)]
    async fn a_call_that_hangs_ends_unanswered() {
        let result: Result<(), _> = Gate::default().send("Act", std::future::pending()).await;
        assert_eq!(result.unwrap_err().class, ErrorClass::Unavailable);
    }

    #[tokio::test(start_paused = true)]
    async fn jobs_that_count_apart_still_share_the_accounts_limit() {
        let gate = Gate::default();
        gate.with_own_metrics().bucket("CreateTags").drain();
        assert_eq!(gate.bucket("CreateTags").available(), 0);
    }
}
