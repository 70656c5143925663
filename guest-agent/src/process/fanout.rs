//! Shares one process's output among its readers.
//!
//! The fastest reader sets the pace, so a lone reader loses nothing and a slow one stalls nobody.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Mutex};

use berth_proto::guest::{Exit, Output, frame::Body};
use berth_proto::wire::CHUNK_BYTES;
use tokio::sync::Notify;

use crate::agent::lock;
use crate::failure::{Failure, Result};

/// The process waits while every reader has this much left to take.
const WINDOW_BYTES: usize = 256 << 10;
/// A reader with this much left to take is dropped. Readers share the bytes.
const MAX_LAG_BYTES: usize = 16 << 20;
/// What a queued piece costs beyond its bytes.
const PIECE_OVERHEAD_BYTES: usize = 128;

#[derive(Default)]
pub struct Fanout {
    state: Mutex<State>,
    changed: Notify,
}

#[derive(Default)]
struct State {
    backlogs: HashMap<u64, Backlog>,
    next_reader: u64,
    exit: Option<Exit>,
}

#[derive(Default)]
struct Backlog {
    pieces: VecDeque<Output>,
    bytes: usize,
}

fn cost(piece: &Output) -> usize {
    piece.data.len() + PIECE_OVERHEAD_BYTES
}

impl Fanout {
    pub fn subscribe(self: &Arc<Self>) -> Subscription {
        let reader = self.change(|state| {
            state.next_reader += 1;
            state.backlogs.insert(state.next_reader, Backlog::default());
            state.next_reader
        });
        let fanout = self.clone();
        Subscription { fanout, reader }
    }

    /// Waits until some reader wants more, or there is none.
    pub async fn room(&self) {
        self.until(|state| {
            let least = state.backlogs.values().map(|backlog| backlog.bytes).min();
            (least.unwrap_or(0) < WINDOW_BYTES).then_some(())
        })
        .await;
    }

    pub fn publish(&self, piece: &Output) {
        self.change(|state| {
            state.backlogs.retain(|_, backlog| {
                backlog.bytes += cost(piece);
                backlog.pieces.push_back(piece.clone());
                backlog.bytes <= MAX_LAG_BYTES
            });
        });
    }

    pub fn finish(&self, exit: Exit) {
        self.change(|state| state.exit = Some(exit));
    }

    fn change<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let outcome = change(&mut lock(&self.state));
        self.changed.notify_waiters();
        outcome
    }

    async fn until<T>(&self, mut check: impl FnMut(&mut State) -> Option<T>) -> T {
        loop {
            let changed = self.changed.notified();
            if let Some(outcome) = check(&mut lock(&self.state)) {
                return outcome;
            }
            changed.await;
        }
    }
}

pub struct Subscription {
    fanout: Arc<Fanout>,
    reader: u64,
}

impl Subscription {
    /// Gives about a chunk of waiting output at most, and `exit` after the last of it.
    pub async fn next_batch(&self) -> Result<Vec<Body>> {
        let batch = self.fanout.until(|state| {
            let Some(backlog) = state.backlogs.get_mut(&self.reader) else {
                return Some(Err(Failure::exhausted(format!(
                    "this reader fell {} MiB behind the process's other readers; attach again",
                    MAX_LAG_BYTES >> 20
                ))));
            };
            let (mut batch, before) = (Vec::new(), backlog.bytes);
            while before - backlog.bytes < CHUNK_BYTES
                && let Some(piece) = backlog.pieces.pop_front()
            {
                backlog.bytes -= cost(&piece);
                batch.push(Body::Output(piece));
            }
            if backlog.pieces.is_empty() {
                batch.extend(state.exit.map(Body::Exit));
            }
            (!batch.is_empty()).then_some(Ok(batch))
        });
        let batch = batch.await;
        self.fanout.changed.notify_waiters();
        batch
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        self.fanout
            .change(|state| state.backlogs.remove(&self.reader));
    }
}

#[cfg(test)]
mod tests {
    use std::pin::pin;
    use std::task::{Context, Waker};

    use berth_proto::guest::ErrorCode;

    use super::*;

    fn piece(bytes: usize) -> Output {
        Output {
            data: vec![7; bytes].into(),
            ..Output::default()
        }
    }

    fn has_room(fanout: &Fanout) -> bool {
        pin!(fanout.room())
            .poll(&mut Context::from_waker(Waker::noop()))
            .is_ready()
    }

    #[tokio::test]
    async fn a_lone_reader_holds_the_process_back_until_it_reads_or_leaves() {
        let fanout = Arc::new(Fanout::default());
        let reader = fanout.subscribe();
        fanout.publish(&piece(WINDOW_BYTES));
        assert!(!has_room(&fanout));
        assert_eq!(
            reader.next_batch().await.unwrap(),
            [Body::Output(piece(WINDOW_BYTES))]
        );
        assert!(has_room(&fanout));
        fanout.publish(&piece(WINDOW_BYTES));
        drop(reader);
        assert!(has_room(&fanout));
    }

    #[tokio::test]
    async fn a_stalled_reader_is_dropped_and_the_other_gets_everything() {
        let fanout = Arc::new(Fanout::default());
        let (stalled, quick) = (fanout.subscribe(), fanout.subscribe());
        let piece = piece(WINDOW_BYTES);
        for _ in 0..=MAX_LAG_BYTES / WINDOW_BYTES {
            assert!(has_room(&fanout));
            fanout.publish(&piece);
            assert_eq!(quick.next_batch().await.unwrap().len(), 1);
        }
        assert_eq!(
            stalled.next_batch().await.unwrap_err().code,
            ErrorCode::Exhausted
        );
    }

    #[tokio::test]
    async fn exit_follows_all_output_and_a_late_reader_gets_only_exit() {
        let fanout = Arc::new(Fanout::default());
        let reader = fanout.subscribe();
        fanout.publish(&piece(CHUNK_BYTES));
        fanout.publish(&piece(1));
        fanout.finish(Exit::default());
        let exit = Body::Exit(Exit::default());
        assert_eq!(reader.next_batch().await.unwrap().len(), 1);
        assert_eq!(
            reader.next_batch().await.unwrap(),
            [Body::Output(piece(1)), exit.clone()]
        );
        assert_eq!(fanout.subscribe().next_batch().await.unwrap(), [exit]);
    }
}
