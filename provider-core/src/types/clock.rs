//! Wall time that a test can pause.

use jiff::Timestamp;
use tokio::time::Instant;

/// A source of wall time. The default is the system's.
#[derive(Clone, Copy, Debug, Default)]
pub struct Clock {
    origin: Option<(Timestamp, Instant)>,
}

impl Clock {
    /// A clock that shows `now` and from then on follows tokio's, so that it pauses and jumps with it.
    pub fn starting_at(now: Timestamp) -> Self {
        Self { origin: Some((now, Instant::now())) }
    }

    /// The present time.
    pub fn now(&self) -> Timestamp {
        match self.origin {
            Some((wall, instant)) => wall.checked_add(instant.elapsed()).unwrap_or(Timestamp::MAX),
            None => Timestamp::now(),
        }
    }

    /// How long it is until `time`; zero if that has passed.
    pub fn until(&self, time: Timestamp) -> std::time::Duration {
        time.duration_since(self.now()).try_into().unwrap_or_default()
    }

    /// How long ago `time` was; zero if it is still to come.
    pub fn since(&self, time: Timestamp) -> std::time::Duration {
        self.now().duration_since(time).try_into().unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn follows_paused_time() {
        let start = Timestamp::from_second(1_000).unwrap();
        let clock = Clock::starting_at(start);
        tokio::time::advance(Duration::from_secs(90)).await;
        assert_eq!(clock.now().as_second(), 1_090);
        assert_eq!(clock.since(start), Duration::from_secs(90));
        assert_eq!(clock.until(start), Duration::ZERO);
    }
}
