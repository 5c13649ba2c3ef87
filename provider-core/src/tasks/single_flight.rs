//! Many callers, one fresh answer.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

/// The last answer for a key, with the number of callers that had arrived when its call began.
type Latest<V> = tokio::sync::Mutex<Option<(u64, V)>>;

/// Makes one call at a time for each key. Those who arrive during a call share the next, so an answer is never older
/// than its request.
#[derive(Debug)]
pub struct SingleFlight<K, V> {
    arrivals: AtomicU64,
    by_key: Mutex<BTreeMap<K, Weak<Latest<V>>>>,
}

impl<K, V> Default for SingleFlight<K, V> {
    fn default() -> Self {
        Self { arrivals: AtomicU64::new(0), by_key: Mutex::default() }
    }
}

impl<K: Ord, V: Clone> SingleFlight<K, V> {
    /// The outcome of `call`, or of another caller's that began after this one arrived.
    pub async fn share(&self, key: K, call: impl Future<Output = V>) -> V {
        let arrival = self.arrivals.fetch_add(1, Ordering::SeqCst);
        let latest = {
            let mut by_key = self.by_key.lock();
            by_key.retain(|_, latest| latest.strong_count() > 0);
            let latest = by_key.get(&key).and_then(Weak::upgrade).unwrap_or_default();
            by_key.insert(key, Arc::downgrade(&latest));
            latest
        };
        let mut latest = latest.lock().await;
        if let Some((_, answer)) = latest.as_ref().filter(|(arrived, _)| *arrived > arrival) {
            return answer.clone();
        }
        let arrived = self.arrivals.load(Ordering::SeqCst);
        latest.insert((arrived, call.await)).1.clone()
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn those_who_arrive_during_a_call_share_the_next() {
        let (flights, calls) = (SingleFlight::default(), AtomicU64::new(0));
        let ask = |key| {
            flights.share(key, async {
                let number = calls.fetch_add(1, Ordering::SeqCst);
                tokio::time::sleep(Duration::from_secs(1)).await;
                number
            })
        };
        assert_eq!(futures::future::join_all(["a", "a", "a", "b"].map(ask)).await, [0, 2, 2, 1]);
        assert_eq!(ask("a").await, 3);
    }
}
