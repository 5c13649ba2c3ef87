//! Wall time as the protocol writes it.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

/// Nanoseconds since the Unix epoch, or between two such times.
pub(crate) type Nanos = i64;

pub(crate) const MILLISECOND: Nanos = 1_000_000;
pub(crate) const SECOND: Nanos = 1000 * MILLISECOND;

/// Longer spans are cut to this, about 30 years, so that sums of times cannot overflow.
const LONGEST: Nanos = 1_000_000_000 * SECOND;

pub(crate) fn now() -> Nanos {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |since| since.as_nanos() as Nanos)
}

pub(crate) fn millis(count: u64) -> Nanos {
    Nanos::try_from(count).map_or(LONGEST, |count| count.saturating_mul(MILLISECOND).min(LONGEST))
}

pub(crate) fn seconds(count: impl Into<u64>) -> Nanos {
    millis(count.into().saturating_mul(1000))
}

/// Up to a fifth less than `pause`, so that instances that failed together do not retry together. The microseconds of
/// the time of the failure are the source of randomness.
pub(crate) fn jittered(pause: Nanos, failed_at: Nanos) -> Nanos {
    pause - pause / 5000 * (failed_at / 1000).rem_euclid(1000)
}

/// How long it is until `time`; zero if that has passed.
pub(crate) fn until(time: Nanos) -> Duration {
    Duration::from_nanos(time.saturating_sub(now()).max(0).unsigned_abs())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn jitter_takes_off_at_most_a_fifth() {
        let pauses = [0, 500, 999].map(|micros| jittered(10 * SECOND, 7 * SECOND + micros * 1000) / MILLISECOND);
        assert_eq!(pauses, [10_000, 9000, 8002]);
    }
}
