//! A queue of keys for level-triggered work.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep_until};

use crate::cloud::Backoff;

const RETRY: Backoff = Backoff::new(Duration::from_millis(250), Duration::from_secs(60));

/// How the work on a key ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Action {
    /// Nothing is left to do.
    Done,
    /// Work on it again at this time.
    RequeueAt(Instant),
    /// Work on it again after a pause, which doubles with each failure in a row, up to a minute.
    Failed,
}

/// Holds each key at most once, and never gives one key to two workers.
///
/// A key that is added while it is worked on is worked on again afterwards, after the usual pause if the work failed.
#[derive(Debug)]
pub struct WorkQueue<K> {
    state: Mutex<QueueState<K>>,
    added: Notify,
}

/// When a key is due (`None` is the front of the queue), and its place among those due together.
type Position = (Option<Instant>, u64);

#[derive(Debug)]
struct QueueState<K> {
    waiting: BTreeMap<K, Position>,
    /// The waiting keys that are not running.
    order: BTreeSet<(Position, K)>,
    running: BTreeMap<K, Instant>,
    failing: BTreeMap<K, Backoff>,
    additions: u64,
}

impl<K> Default for WorkQueue<K> {
    fn default() -> Self {
        let (waiting, order, running, failing) = Default::default();
        Self { state: Mutex::new(QueueState { waiting, order, running, failing, additions: 0 }), added: Notify::new() }
    }
}

impl<K: Ord + Clone> WorkQueue<K> {
    /// Adds `key` behind those that are due.
    pub fn add(&self, key: K) {
        self.schedule(key, Some(Instant::now()));
    }

    /// Adds `key` ahead of those that are due.
    pub fn add_first(&self, key: K) {
        self.schedule(key, None);
    }

    /// Adds `key`, unless it is pausing after a failure.
    pub fn add_unless_backing_off(&self, key: K) {
        let state = self.state.lock();
        let is_pausing = state.failing.contains_key(&key) && !state.running.contains_key(&key);
        drop(state);
        if !is_pausing {
            self.add(key);
        }
    }

    /// How many keys wait or are worked on.
    pub fn depth(&self) -> usize {
        let state = self.state.lock();
        state.order.len() + state.running.len()
    }

    /// For how long the oldest work in progress has run.
    pub fn longest_running(&self) -> Duration {
        self.state.lock().running.values().map(Instant::elapsed).max().unwrap_or_default()
    }

    /// Calls `work` on due keys, on up to `workers` at a time. It never returns.
    pub async fn run<F: Future<Output = Action>>(&self, workers: usize, work: impl Fn(K) -> F) {
        let mut running = FuturesUnordered::new();
        loop {
            let mut next_due = None;
            while running.len() < workers.max(1) {
                match self.take() {
                    Ok(key) => {
                        let working = work(key.clone());
                        running.push(async move { (key, working.await) });
                    }
                    Err(due) => {
                        next_due = due;
                        break;
                    }
                }
            }
            tokio::select! {
                biased;
                Some((key, outcome)) = running.next() => self.finish(key, outcome),
                () = self.added.notified() => {}
                () = sleep_until(next_due.unwrap_or_else(Instant::now)), if next_due.is_some() => {}
            }
            tokio::task::consume_budget().await;
        }
    }

    fn schedule(&self, key: K, due: Option<Instant>) {
        let mut state = self.state.lock();
        match state.waiting.get(&key).copied() {
            Some((earlier, _)) if earlier <= due => return,
            Some(later) => drop(state.order.remove(&(later, key.clone()))),
            None => {}
        }
        state.additions += 1;
        let position = (due, state.additions);
        if !state.running.contains_key(&key) {
            state.order.insert((position, key.clone()));
        }
        state.waiting.insert(key, position);
        self.added.notify_one();
    }

    /// The next key that is due, or else when one will be.
    fn take(&self) -> Result<K, Option<Instant>> {
        let (mut state, now) = (self.state.lock(), Instant::now());
        if let Some(((due, _), _)) = state.order.first().filter(|((due, _), _)| *due > Some(now)) {
            return Err(*due);
        }
        let (_, key) = state.order.pop_first().ok_or(None)?;
        state.waiting.remove(&key);
        state.running.insert(key.clone(), now);
        Ok(key)
    }

    fn finish(&self, key: K, outcome: Action) {
        let mut state = self.state.lock();
        state.running.remove(&key);
        if outcome == Action::Failed {
            state.waiting.remove(&key);
        }
        if let Some(position) = state.waiting.get(&key).copied() {
            state.order.insert((position, key.clone()));
        }
        let mut backoff = state.failing.remove(&key).unwrap_or(RETRY);
        let due = match outcome {
            Action::Done => return,
            Action::RequeueAt(time) => time,
            Action::Failed => {
                let pause = backoff.step();
                state.failing.insert(key.clone(), backoff);
                Instant::now() + pause
            }
        };
        drop(state);
        self.schedule(key, Some(due));
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::{sleep, timeout};

    use super::*;

    /// The keys that were worked on, each with the millisecond at which that began. Work takes 100 ms.
    async fn history(
        queue: &WorkQueue<char>,
        workers: usize,
        work: impl Fn(char, usize) -> Action,
    ) -> Vec<(char, u128)> {
        let (start, seen) = (Instant::now(), Mutex::new(Vec::new()));
        let running = queue.run(workers, |key| {
            seen.lock().push((key, start.elapsed().as_millis()));
            let outcome = work(key, seen.lock().len());
            async move {
                sleep(Duration::from_millis(100)).await;
                outcome
            }
        });
        timeout(Duration::from_secs(600), running).await.unwrap_err();
        seen.into_inner()
    }

    #[tokio::test(start_paused = true)]
    async fn keys_are_deduplicated_and_shared_among_the_workers() {
        let queue = WorkQueue::default();
        "cabca".chars().for_each(|key| queue.add(key));
        queue.add_first('b');
        assert_eq!(queue.depth(), 3);
        assert_eq!(history(&queue, 2, |_, _| Action::Done).await, [('b', 0), ('c', 0), ('a', 100)]);
        assert_eq!(queue.depth(), 0);
    }

    #[tokio::test(start_paused = true)]
    async fn a_key_added_during_its_work_waits_for_the_end_of_it() {
        let queue = WorkQueue::default();
        queue.add('a');
        let work = |key, round| {
            if round == 1 {
                queue.add(key);
            }
            Action::Done
        };
        assert_eq!(history(&queue, 2, work).await, [('a', 0), ('a', 100)]);
    }

    #[tokio::test(start_paused = true)]
    async fn failures_are_retried_after_growing_pauses() {
        let queue = WorkQueue::default();
        queue.add('a');
        let work = |_, round| if round < 3 { Action::Failed } else { Action::Done };
        let history = history(&queue, 1, work).await;
        assert!(matches!(history[..], [('a', 0), ('a', 300..=351), ('a', 800..=952)]), "{history:?}");
    }

    #[tokio::test(start_paused = true)]
    async fn an_addition_does_not_cut_a_back_off_short() {
        let queue = WorkQueue::default();
        let additions = async {
            for _ in 0..10 {
                queue.add_unless_backing_off('a');
                sleep(Duration::from_millis(30)).await;
            }
        };
        let work = |_, round| if round < 2 { Action::Failed } else { Action::Done };
        let history = tokio::join!(history(&queue, 1, work), additions).0;
        assert!(matches!(history[..], [('a', 0), ('a', 300..=351)]), "{history:?}");
    }

    #[tokio::test(start_paused = true)]
    async fn work_that_hangs_shows() {
        let queue = WorkQueue::default();
        queue.add('a');
        timeout(Duration::from_secs(90), queue.run(1, |_| std::future::pending())).await.unwrap_err();
        assert_eq!(queue.longest_running(), Duration::from_secs(90));
    }
}
