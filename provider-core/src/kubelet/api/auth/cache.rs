//! A bounded cache of TokenReview and SubjectAccessReview results.

use std::collections::BTreeMap;
use std::time::Duration;

use aws_lc_rs::digest::{SHA256, digest};
use parking_lot::Mutex;
use tokio::time::Instant;

const CAPACITY: usize = 4096;

/// Keys are kept as digests, so that no token stays in memory and their length costs nothing.
pub(super) struct TtlCache<V>(Mutex<BTreeMap<Vec<u8>, (Instant, V)>>);

impl<V: Clone> TtlCache<V> {
    pub fn new() -> Self {
        Self(Mutex::default())
    }

    pub fn get(&self, key: &str) -> Option<V> {
        let entries = self.0.lock();
        entries.get(&hash(key)).filter(|(expiry, _)| *expiry > Instant::now()).map(|(_, value)| value.clone())
    }

    /// When full, drops the half that expires first.
    pub fn insert(&self, key: &str, value: V, ttl: Duration) {
        let mut entries = self.0.lock();
        if entries.len() >= CAPACITY {
            let mut expiries: Vec<Instant> = entries.values().map(|(expiry, _)| *expiry).collect();
            let median = *expiries.select_nth_unstable(CAPACITY / 2).1;
            entries.retain(|_, (expiry, _)| *expiry > median);
        }
        entries.insert(hash(key), (Instant::now() + ttl, value));
    }
}

fn hash(key: &str) -> Vec<u8> {
    digest(&SHA256, key.as_bytes()).as_ref().to_vec()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_flood_of_short_lived_entries_is_bounded_and_spares_the_rest() {
        let cache = TtlCache::new();
        cache.insert("good", true, Duration::from_secs(120));
        for number in 0..3 * CAPACITY {
            cache.insert(&number.to_string(), false, Duration::from_secs(30));
        }
        assert!(cache.0.lock().len() <= CAPACITY);
        assert_eq!(cache.get("good"), Some(true));
        tokio::time::advance(Duration::from_secs(120)).await;
        assert_eq!(cache.get("good"), None);
    }
}
