//! A small, short-lived memory of what the store said.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::Mutex;
use std::time::Duration;

use tokio::time::Instant;

use crate::lock;

const MAX_ENTRIES: usize = 16_384;

pub(crate) struct Cache<K, V> {
    lifetime: Duration,
    state: Mutex<State<K, V>>,
}

struct State<K, V> {
    entries: HashMap<K, (V, Instant)>,
    removals: u64,
    swept_at: Instant,
}

/// Taken before the store is read. It keeps out a value that was made stale during the read.
#[derive(Clone, Copy)]
pub(crate) struct Ticket(u64);

impl<K: Hash + Eq, V: Clone> Cache<K, V> {
    pub(crate) fn new(lifetime: Duration) -> Self {
        let state = Mutex::new(State {
            entries: HashMap::new(),
            removals: 0,
            swept_at: Instant::now(),
        });
        Self { lifetime, state }
    }

    pub(crate) fn get(&self, key: &K) -> Option<V> {
        let state = lock(&self.state);
        let (value, stored) = state.entries.get(key)?;
        (stored.elapsed() < self.lifetime).then(|| value.clone())
    }

    pub(crate) fn ticket(&self) -> Ticket {
        Ticket(lock(&self.state).removals)
    }

    pub(crate) fn insert(&self, ticket: Ticket, key: K, value: V) {
        let mut state = lock(&self.state);
        if state.removals == ticket.0 {
            // Most keys are never asked for again, and would stay until the cache was full.
            if state.swept_at.elapsed() >= self.lifetime {
                state.swept_at = Instant::now();
                (state.entries).retain(|_, (_, stored)| stored.elapsed() < self.lifetime);
            }
            if state.entries.len() >= MAX_ENTRIES {
                state.entries.clear();
            }
            state.entries.insert(key, (value, Instant::now()));
        }
    }

    pub(crate) fn remove(&self, key: &K) {
        let mut state = lock(&self.state);
        state.entries.remove(key);
        state.removals += 1;
    }

    pub(crate) fn remove_where(&self, is_stale: impl Fn(&K) -> bool) {
        let mut state = lock(&self.state);
        state.entries.retain(|key, _| !is_stale(key));
        state.removals += 1;
    }

    pub(crate) fn clear(&self) {
        let mut state = lock(&self.state);
        state.entries.clear();
        state.removals += 1;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_read_that_a_removal_overtook_is_not_remembered() {
        let cache = Cache::new(Duration::MAX);
        let ticket = cache.ticket();
        cache.remove(&"key");
        cache.insert(ticket, "key", "stale");
        assert_eq!(cache.get(&"key"), None);
        cache.insert(cache.ticket(), "key", "fresh");
        assert_eq!(cache.get(&"key"), Some("fresh"));
    }

    #[test]
    fn entries_expire() {
        let cache = Cache::new(Duration::ZERO);
        cache.insert(cache.ticket(), "key", "value");
        assert_eq!(cache.get(&"key"), None);
        cache.insert(cache.ticket(), "another", "value");
        assert_eq!(lock(&cache.state).entries.len(), 1);
    }
}
