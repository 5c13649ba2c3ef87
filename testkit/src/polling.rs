//! The one way in which tests wait for a condition.

use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};

/// Calls `look` until it finds something. `None` means "not yet" from `look`, and that `limit` has passed from this.
///
/// Each pause is a twentieth of the wait so far, so short waits end promptly and days of paused time take few looks.
pub async fn poll<T>(limit: Duration, mut look: impl AsyncFnMut() -> Option<T>) -> Option<T> {
    let began = Instant::now();
    let looks = async {
        loop {
            match look().await {
                Some(found) => return found,
                None => sleep((began.elapsed() / 20).max(Duration::from_millis(50))).await,
            }
        }
    };
    timeout(limit, looks).await.ok()
}
