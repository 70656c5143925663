//! Counts what each of many holders has open, so that none can take what all of them share.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::{Arc, Mutex};

use crate::lock;

struct Counts<K> {
    each: HashMap<K, usize>,
    total: usize,
}

pub(crate) struct Tally<K>(Arc<Mutex<Counts<K>>>);

/// Counts until it is dropped.
pub(crate) struct Counted<K: Eq + Hash> {
    counts: Arc<Mutex<Counts<K>>>,
    holder: K,
}

impl<K: Clone + Eq + Hash> Tally<K> {
    pub(crate) fn new() -> Self {
        let (each, total) = (HashMap::new(), 0);
        Self(Arc::new(Mutex::new(Counts { each, total })))
    }

    /// Counts one more, if `has_room` for what this holder has and what all have together.
    pub(crate) fn add_if(
        &self,
        holder: K,
        has_room: impl FnOnce(usize, usize) -> bool,
    ) -> Option<Counted<K>> {
        let mut counts = lock(&self.0);
        let own = counts.each.get(&holder).copied().unwrap_or(0);
        if !has_room(own, counts.total) {
            return None;
        }
        counts.each.insert(holder.clone(), own + 1);
        counts.total += 1;
        let counts = self.0.clone();
        Some(Counted { counts, holder })
    }
}

impl<K: Eq + Hash> Drop for Counted<K> {
    fn drop(&mut self) {
        let mut counts = lock(&self.counts);
        counts.total -= 1;
        match counts.each.get_mut(&self.holder) {
            Some(own) if *own > 1 => *own -= 1,
            _ => drop(counts.each.remove(&self.holder)),
        }
    }
}
