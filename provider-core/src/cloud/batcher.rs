//! Many callers, one call.

use std::collections::BTreeMap;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot};

use super::{CloudError, ErrorClass};

type Reply<V> = oneshot::Sender<Result<Option<V>, CloudError>>;

/// Merges requests about single resources into calls about many.
///
/// A lone request goes out at once. Those that arrive during a call or the pause after it share the next, so an answer
/// is never older than its request. The queue holds one entry per caller.
#[derive(Debug)]
pub struct Batcher<K, V> {
    action: &'static str,
    max_size: usize,
    pause: Duration,
    share_capacity: fn(&K, &K) -> bool,
    queue: Mutex<Vec<(K, Reply<V>)>>,
    arrived: Notify,
}

impl<K: Ord + Clone, V: Clone> Batcher<K, V> {
    /// Batches of up to `max_size` keys, with `pause` after each that empties the queue.
    pub fn new(action: &'static str, max_size: usize, pause: Duration) -> Self {
        Self {
            action,
            max_size: max_size.max(1),
            pause,
            share_capacity: |_, _| true,
            queue: Mutex::default(),
            arrived: Notify::new(),
        }
    }

    /// Says which keys draw on the same capacity; those must sort next to each other. A call that finds no capacity
    /// is then made again for each such group, so that the error reaches only the groups that it is about.
    pub fn sharing_capacity(self, share_capacity: fn(&K, &K) -> bool) -> Self {
        Self { share_capacity, ..self }
    }

    /// Asks about `key`; `None` if the reply left it out. This waits until [`run`](Self::run) has served it.
    ///
    /// # Errors
    /// If the call for this key fails.
    pub async fn request(&self, key: K) -> Result<Option<V>, CloudError> {
        let (reply, answer) = oneshot::channel();
        self.queue.lock().push((key, reply));
        self.arrived.notify_one();
        answer.await.unwrap_or_else(|_| Err(CloudError::unanswered(self.action, "the call was abandoned")))
    }

    /// How many requests wait for a call.
    pub fn depth(&self) -> usize {
        self.queue.lock().len()
    }

    /// Serves requests with `call`, for ever. Where one key may have failed a whole call, the batch is halved until
    /// the error reaches that key alone.
    pub async fn run<F>(&self, call: impl Fn(Vec<K>) -> F)
    where
        F: Future<Output = Result<BTreeMap<K, V>, CloudError>>,
    {
        loop {
            let mut batch = self.next_batch();
            if batch.is_empty() {
                self.arrived.notified().await;
                continue;
            }
            let is_full = batch.len() == self.max_size;
            let mut parts = vec![batch.keys().cloned().collect::<Vec<_>>()];
            while let Some(mut keys) = parts.pop() {
                let result = call(keys.clone()).await;
                if keys.len() > 1 && result.as_ref().is_err_and(blames_a_key) {
                    parts.push(keys.split_off(keys.len() / 2));
                    parts.push(keys);
                    continue;
                }
                if result.as_ref().is_err_and(|error| error.class == ErrorClass::NoCapacity) {
                    let groups: Vec<Vec<K>> = keys.chunk_by(self.share_capacity).map(<[K]>::to_vec).collect();
                    if groups.len() > 1 {
                        parts.extend(groups.into_iter().rev());
                        continue;
                    }
                }
                for key in keys {
                    for reply in batch.remove(&key).unwrap_or_default() {
                        let _ = reply.send(result.as_ref().map(|found| found.get(&key).cloned()).map_err(Clone::clone));
                    }
                }
            }
            if !is_full {
                tokio::time::sleep(self.pause).await;
            }
        }
    }

    fn next_batch(&self) -> BTreeMap<K, Vec<Reply<V>>> {
        let mut queue = self.queue.lock();
        let mut batch = BTreeMap::<K, Vec<_>>::new();
        for (key, reply) in std::mem::take(&mut *queue).into_iter().filter(|(_, reply)| !reply.is_closed()) {
            if batch.len() < self.max_size || batch.contains_key(&key) {
                batch.entry(key).or_default().push(reply);
            } else {
                queue.push((key, reply));
            }
        }
        batch
    }
}

fn blames_a_key(error: &CloudError) -> bool {
    match error.class {
        ErrorClass::NotFound | ErrorClass::Busy | ErrorClass::Invalid => true,
        // IAM judges each resource of a change, but allows a listing as a whole.
        ErrorClass::Denied => error.code == "UnauthorizedOperation" && !error.action.starts_with("Describe"),
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_denial_is_blamed_on_a_key_only_where_iam_judges_each_resource() {
        let blames = |action, code| blames_a_key(&CloudError::new(action, code, ""));
        assert!(blames("TerminateInstances", "UnauthorizedOperation"));
        assert!(!blames("TerminateInstances", "AuthFailure") && !blames("DescribeInstances", "UnauthorizedOperation"));
    }

    #[tokio::test(start_paused = true)]
    async fn requests_share_calls_and_a_bad_key_fails_alone() {
        let batcher = Batcher::new("Act", 4, Duration::from_secs(1));
        let calls = Mutex::new(Vec::new());
        let serve = batcher.run(|keys: Vec<u32>| {
            calls.lock().push(keys.clone());
            std::future::ready(match keys.contains(&3) {
                true => Err(CloudError::new("Act", "InvalidInstanceID.NotFound", "")),
                false => Ok(keys.into_iter().filter(|key| *key != 5).map(|key| (key, key * 10)).collect()),
            })
        });
        let requests = futures::future::join_all([1, 2, 3, 4, 5, 6, 1].map(|key| batcher.request(key)));
        let answers = tokio::select! { () = serve => unreachable!(), answers = requests => answers };
        let answers: Vec<_> = answers.into_iter().map(Result::ok).collect();
        let found = |value| Some(Some(value));
        assert_eq!(answers, [found(10), found(20), None, found(40), Some(None), found(60), found(10)]);
        assert_eq!(*calls.lock(), [vec![1, 2, 3, 4], vec![1, 2], vec![3, 4], vec![3], vec![4], vec![5, 6]]);
    }

    #[tokio::test(start_paused = true)]
    async fn a_lack_of_capacity_fails_only_the_keys_that_share_it() {
        let batcher = Batcher::<u32, ()>::new("Act", 9, Duration::ZERO).sharing_capacity(|a, b| *a / 10 == *b / 10);
        let calls = Mutex::new(Vec::new());
        let serve = batcher.run(|keys: Vec<u32>| {
            calls.lock().push(keys.clone());
            std::future::ready(match keys.contains(&20) {
                true => Err(CloudError::new("Act", "InsufficientInstanceCapacity", "")),
                false => Ok(BTreeMap::new()),
            })
        });
        let requests = futures::future::join_all([10, 11, 20, 21].map(|key| batcher.request(key)));
        let answers = tokio::select! { () = serve => unreachable!(), answers = requests => answers };
        assert_eq!(answers.iter().map(Result::is_ok).collect::<Vec<_>>(), [true, true, false, false]);
        assert_eq!(*calls.lock(), [vec![10, 11, 20, 21], vec![10, 11], vec![20, 21]]);
    }
}
