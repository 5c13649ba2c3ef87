//! The objects of one kind, by name.

use std::collections::{BTreeMap, BTreeSet};

use crate::watch::Change;

/// What a watch has shown of one cluster-scoped kind.
pub struct ObjectStore<T>(Option<BTreeMap<String, T>>);

impl<T> Default for ObjectStore<T> {
    fn default() -> Self {
        Self(None)
    }
}

impl<T> ObjectStore<T> {
    /// Whether a complete list has been applied.
    pub fn is_synced(&self) -> bool {
        self.0.is_some()
    }

    /// The object with this name.
    pub fn get(&self, name: &str) -> Option<&T> {
        self.0.as_ref()?.get(name)
    }

    pub(super) fn names(&self) -> BTreeSet<String> {
        self.0.iter().flat_map(BTreeMap::keys).cloned().collect()
    }

    /// Returns the names of the objects that may have changed. A failure is logged with `kind`.
    pub fn apply(&mut self, change: Change<(String, T)>, kind: &str) -> BTreeSet<String> {
        match change {
            Change::Listed(all) => {
                let former = self.0.replace(all.into_iter().collect()).unwrap_or_default();
                former.into_keys().chain(self.names()).collect()
            }
            Change::Applied((name, object)) => {
                self.0.as_mut().map(|all| all.insert(name.clone(), object));
                BTreeSet::from([name])
            }
            Change::Deleted((name, _)) => {
                self.0.as_mut().map(|all| all.remove(&name));
                BTreeSet::from([name])
            }
            Change::Failed(error) => {
                tracing::warn!(error, "cannot watch {kind}");
                BTreeSet::new()
            }
        }
    }
}
