//! Takes turns in sending large specs, as each is a copy of its pod's ConfigMaps and Secrets while it is on its way.

use std::time::Duration;

use tokio::sync::Semaphore;
use tokio::time::timeout;

const LARGE_BYTES: usize = 64 << 10;
const BYTES_AT_ONCE: usize = 6 << 20;
/// So that an agent that does not read holds up no other for longer.
const LONGEST_TURN: Duration = Duration::from_secs(1);

pub(super) struct LargeSpecs(Semaphore);

impl Default for LargeSpecs {
    fn default() -> Self {
        Self(Semaphore::new(BYTES_AT_ONCE))
    }
}

impl LargeSpecs {
    pub async fn send<T>(&self, bytes: usize, mut call: impl Future<Output = T> + Unpin) -> T {
        if bytes >= LARGE_BYTES {
            let _turn = self.0.acquire_many(bytes.min(BYTES_AT_ONCE) as u32).await;
            if let Ok(reply) = timeout(LONGEST_TURN, &mut call).await {
                return reply;
            }
        }
        call.await
    }
}

#[cfg(test)]
mod tests {
    use std::future::{pending, ready};

    use tokio::time::Instant;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_stalled_call_delays_large_specs_by_one_turn_and_small_ones_not_at_all() {
        let (specs, began) = (LargeSpecs::default(), Instant::now());
        let wait = async |bytes| (specs.send(bytes, ready(())).await, began.elapsed()).1;
        tokio::select! {
            biased;
            () = specs.send(usize::MAX, pending()) => unreachable!(),
            waits = async { tokio::join!(wait(1 << 20), wait(1000)) } => assert_eq!(waits, (LONGEST_TURN, Duration::ZERO)),
        }
    }
}
