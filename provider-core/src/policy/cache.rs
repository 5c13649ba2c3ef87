//! The policy store, shared between the watches that write it and the tasks that wait on it.

use tokio::sync::watch;

use super::store::PolicyStore;

#[derive(Clone)]
pub(super) struct PolicyCache {
    store: watch::Sender<PolicyStore>,
    changes: watch::Sender<()>,
}

impl PolicyCache {
    pub fn new(store: PolicyStore) -> Self {
        Self { store: watch::Sender::new(store), changes: watch::Sender::new(()) }
    }

    pub fn read(&self) -> watch::Ref<'_, PolicyStore> {
        self.store.borrow()
    }

    /// `change` returns whether to wake those who wait.
    pub fn update(&self, change: impl FnOnce(&mut PolicyStore) -> bool) {
        if self.store.send_if_modified(change) {
            self.changes.send_replace(());
        }
    }

    pub fn changes(&self) -> watch::Receiver<()> {
        self.changes.subscribe()
    }

    pub async fn wait_for<T>(&self, find: impl Fn(&PolicyStore) -> Option<T>) -> T {
        let mut changes = self.changes();
        loop {
            let found = find(&self.read());
            if let Some(found) = found {
                return found;
            }
            // It cannot fail, as `self` holds the sender.
            let _ = changes.changed().await;
        }
    }
}
