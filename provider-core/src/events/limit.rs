//! How many events one object may get.

use std::time::Duration;

use tokio::time::Instant;

use super::cache::GenerationalCache;

/// A limit for each reason keeps a failing probe from using up the share of an event that matters more.
const PER_REASON: Rate = Rate { burst: 25, refill: Duration::from_secs(60) };
const PER_OBJECT: Rate = Rate { burst: 100, refill: Duration::from_secs(10) };

struct Rate {
    burst: u32,
    refill: Duration,
}

/// Token buckets, each kept as the time at which it will be full again.
#[derive(Default)]
pub(super) struct RateLimit {
    full_at: GenerationalCache<Instant>,
}

impl RateLimit {
    pub(super) fn admit(&mut self, object: &str, reason: &str) -> bool {
        self.take(format!("{object} {reason}"), &PER_REASON) && self.take(object.to_owned(), &PER_OBJECT)
    }

    fn take(&mut self, key: String, rate: &Rate) -> bool {
        let now = Instant::now();
        let full_at = self.full_at.entry(key, || now);
        let later = now.max(*full_at) + rate.refill;
        let has_token = later <= now + rate.refill * rate.burst;
        if has_token {
            *full_at = later;
        }
        has_token
    }
}
