//! Starts work no faster than the process gets through it.

use std::time::Duration;

use tokio::sync::Mutex;
use tokio::time::{Instant, sleep};

/// How much starts at once while the runtime keeps up.
const BATCH: u32 = 8;
/// A timer that fires later than this shows that tasks queue for the CPU.
const LAG_LIMIT: Duration = Duration::from_millis(30);

/// Spaces out CPU-heavy work such as TLS handshakes. A thousand that start at once on too little CPU all time out and
/// retry. A concurrency limit would not do, as work that only waits for the network must not count against it.
#[derive(Debug, Default)]
pub struct Pacer {
    /// How many have started since the lag was last measured.
    started: Mutex<u32>,
}

impl Pacer {
    /// Waits for the caller's turn. Call it before any time limit begins.
    pub async fn wait(&self) {
        let mut started = self.started.lock().await;
        if *started == BATCH {
            let began = Instant::now();
            sleep(Duration::from_millis(1)).await;
            *started = if began.elapsed() > LAG_LIMIT { BATCH - 1 } else { 0 };
        }
        *started += 1;
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicU32, Ordering};

    use futures::future::join_all;
    use tokio::task::yield_now;

    use super::*;

    /// How many start while the clock makes ten steps of this length.
    async fn started_in_ten_steps(step: Duration) -> u32 {
        let (pacer, started) = (Pacer::default(), AtomicU32::new(0));
        let start = async |_| {
            pacer.wait().await;
            started.fetch_add(1, Ordering::Relaxed);
        };
        let steps = async {
            for _ in 0..10 {
                tokio::time::advance(step).await;
                for _ in 0..4 * BATCH {
                    yield_now().await;
                }
            }
        };
        tokio::select! {
            biased;
            _ = join_all((0..1000).map(start)) => unreachable!(),
            () = steps => started.load(Ordering::Relaxed),
        }
    }

    #[tokio::test(start_paused = true)]
    async fn work_starts_in_batches_while_timers_are_on_time_and_singly_while_they_lag() {
        assert_eq!(started_in_ten_steps(LAG_LIMIT / 2).await, BATCH + 10 * BATCH);
        assert_eq!(started_in_ten_steps(LAG_LIMIT * 2).await, BATCH + 10);
    }
}
