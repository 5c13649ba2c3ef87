//! Pauses that grow.

use std::time::Duration;

/// Pauses that double up to a limit. Each is up to a fifth shorter, so that callers that failed together drift apart.
#[derive(Clone, Copy, Debug)]
pub struct Backoff {
    next: Duration,
    longest: Duration,
}

impl Backoff {
    /// Pauses from `first` to `longest`.
    pub const fn new(first: Duration, longest: Duration) -> Self {
        Self { next: first, longest }
    }

    /// The length of the next pause.
    pub fn step(&mut self) -> Duration {
        let pause = self.next.min(self.longest);
        self.next = pause.saturating_mul(2);
        pause.mul_f64(rand::random_range(0.8..=1.0))
    }

    /// Sleeps for the next pause.
    pub async fn wait(&mut self) {
        tokio::time::sleep(self.step()).await;
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn pauses_double_up_to_the_limit_and_differ_between_callers() {
        let pauses = || {
            let mut backoff = Backoff::new(Duration::from_secs(10), Duration::from_secs(30));
            [(); 4].map(|()| backoff.step())
        };
        let callers: BTreeSet<_> = (0..20).map(|_| pauses()).collect();
        assert_eq!(callers.len(), 20);
        for (pause, most) in callers.iter().flat_map(|pauses| pauses.iter().zip([10, 20, 30, 30])) {
            assert!((most * 800..=most * 1000).contains(&pause.as_millis()), "{pause:?} for {most}s");
        }
    }
}
