//! A map that forgets what has not been used for long.

use std::collections::BTreeMap;

const GENERATION_SIZE: usize = 2048;

/// Holds two generations of entries. Using an entry moves it to the young one.
pub(super) struct GenerationalCache<V> {
    young: BTreeMap<String, V>,
    old: BTreeMap<String, V>,
}

impl<V> Default for GenerationalCache<V> {
    fn default() -> Self {
        Self { young: BTreeMap::new(), old: BTreeMap::new() }
    }
}

impl<V> GenerationalCache<V> {
    pub(super) fn entry(&mut self, key: String, new: impl FnOnce() -> V) -> &mut V {
        let known = self.young.remove(&key).or_else(|| self.old.remove(&key));
        if self.young.len() >= GENERATION_SIZE {
            self.old = std::mem::take(&mut self.young);
        }
        self.young.entry(key).or_insert(known.unwrap_or_else(new))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keeps_what_is_used_and_stays_bounded() {
        let mut cache = GenerationalCache::default();
        for index in 0..5 * GENERATION_SIZE {
            cache.entry(index.to_string(), || 0);
            *cache.entry("busy".into(), || 0) += 1;
        }
        assert_eq!(*cache.entry("busy".into(), || 0), 5 * GENERATION_SIZE);
        assert!(cache.young.len() + cache.old.len() <= 2 * GENERATION_SIZE);
    }
}
