//! A small least-recently-used cache.

use isobit_core::Result;

pub(crate) struct Lru<K, V> {
    /// Oldest first.
    entries: Vec<(K, V)>,
    capacity: usize,
}

impl<K: PartialEq, V> Lru<K, V> {
    pub(crate) fn new(capacity: usize) -> Self {
        Self { entries: Vec::new(), capacity }
    }

    pub(crate) fn retain(&mut self, keep: impl Fn(&K) -> bool) {
        self.entries.retain(|(key, _)| keep(key));
    }

    pub(crate) fn get_or_insert(
        &mut self,
        key: K,
        make: impl FnOnce(&K) -> Result<V>,
    ) -> Result<&mut V> {
        if let Some(index) = self.entries.iter().position(|(known, _)| *known == key) {
            self.entries[index..].rotate_left(1);
        } else {
            let value = make(&key)?;
            if self.entries.len() == self.capacity {
                self.entries.remove(0);
            }
            self.entries.push((key, value));
        }
        let newest = self.entries.len() - 1;
        Ok(&mut self.entries[newest].1)
    }
}
