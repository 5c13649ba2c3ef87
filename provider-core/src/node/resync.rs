//! When a node is next reconciled.

use std::time::Duration;

use crate::cloud::Backoff;

const LONGEST_FACTOR: u32 = 15;

/// Pauses that grow while a node is clean.
pub(super) struct ResyncInterval {
    first: Duration,
    backoff: Backoff,
}

impl ResyncInterval {
    pub(super) fn new(first: Duration) -> Self {
        Self { first, backoff: Self::after(first) }
    }

    /// Starts over, and gives the first pause.
    pub(super) fn reset(&mut self) -> Duration {
        self.backoff = Self::after(self.first);
        self.first
    }

    /// The pause after a clean reconciliation.
    pub(super) fn increase(&mut self) -> Duration {
        self.backoff.step()
    }

    fn after(first: Duration) -> Backoff {
        Backoff::new(first * 2, first * LONGEST_FACTOR)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pauses_grow_from_one_minute_to_fifteen_and_start_over() {
        let mut interval = ResyncInterval::new(Duration::from_mins(1));
        for _ in 0..2 {
            assert_eq!(interval.reset(), Duration::from_mins(1));
            for minutes in [2, 4, 8, 15, 15] {
                let pause = interval.increase().as_secs();
                assert!((minutes * 48..=minutes * 60).contains(&pause), "{pause}s for {minutes} minutes");
            }
        }
    }
}
