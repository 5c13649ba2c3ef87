//! Lets work on the same thing take turns.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tokio::sync::OwnedMutexGuard;

/// One lock for each key. Its value lasts only while someone holds it or waits for it.
#[derive(Default)]
pub(crate) struct KeyedMutex<T>(Mutex<HashMap<String, Weak<tokio::sync::Mutex<T>>>>);

impl<T: Default> KeyedMutex<T> {
    pub async fn lock(&self, key: String) -> OwnedMutexGuard<T> {
        let lock = {
            let mut locks = self.0.lock();
            locks.retain(|_, lock| lock.strong_count() > 0);
            let lock = locks.get(&key).and_then(Weak::upgrade).unwrap_or_default();
            locks.insert(key, Arc::downgrade(&lock));
            lock
        };
        lock.lock_owned().await
    }
}
