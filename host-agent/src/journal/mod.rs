//! The host's audit journal: what happened in its sandboxes, until Postgres has it.
//!
//! An event is in the journal's file before its action begins, so a killed host agent loses none.
//! If it cannot be written, the action must be refused.

mod budget;
mod detail;
mod shipper;

use std::collections::VecDeque;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use berth_proto::host::AuditEvent;
use berth_proto::wire;
use tokio::sync::Notify;
use tokio::time::Instant;

use self::budget::{Budgets, Charges};
pub use self::detail::clean;
use crate::lock;

/// Events that come within this time share one sync.
const SYNC_DELAY: Duration = Duration::from_millis(50);
const SEGMENT_EXTENSION: &str = "v1";

#[derive(Debug, thiserror::Error)]
pub enum JournalError {
    #[error("this sandbox is acting faster than its audit trail can be kept; slow down and retry")]
    OverBudget,
    #[error("the host's audit journal is full, since the control plane is not taking its events")]
    Full,
    #[error("the host's audit journal cannot be written: {0}")]
    Io(#[from] io::Error),
}

/// A file of length-prefixed events.
struct Segment {
    path: PathBuf,
    charges: Charges,
    /// For one that an earlier host agent left, when it was found.
    begun: Instant,
}

#[derive(Default)]
struct State {
    next_number: u64,
    open: Option<(Arc<File>, Segment)>,
    /// No longer written to, oldest first.
    sealed: VecDeque<Segment>,
    unsynced: Vec<Arc<File>>,
    budgets: Budgets,
}

pub struct Journal {
    dir: PathBuf,
    state: Mutex<State>,
    to_sync: Notify,
    to_ship: Notify,
}

impl Journal {
    /// Whatever an earlier host agent left in `dir` is shipped first.
    pub fn open(dir: &Path) -> io::Result<Self> {
        fs::create_dir_all(dir)?;
        let mut found = Vec::new();
        for entry in fs::read_dir(dir)? {
            let path = entry?.path();
            let number = path
                .file_stem()
                .and_then(|stem| stem.to_str()?.parse().ok());
            found.extend(number.map(|number: u64| (number, path)));
        }
        found.sort();
        let next_number = found.last().map_or(0, |(number, _)| number + 1);
        let sealed = found.into_iter().map(|(_, path)| Segment {
            path,
            charges: Charges::default(),
            begun: Instant::now(),
        });
        Ok(Self {
            dir: dir.to_owned(),
            state: Mutex::new(State {
                next_number,
                sealed: sealed.collect(),
                ..State::default()
            }),
            to_sync: Notify::new(),
            to_ship: Notify::new(),
        })
    }

    pub fn append(&self, event: &AuditEvent) -> Result<(), JournalError> {
        let mut state = lock(&self.state);
        match state.budgets.admit(&event.sandbox, Instant::now()) {
            Ok(()) => self.write(&mut state, event),
            Err(refusal) => {
                if let Some(refused) = refusal.to_report {
                    self.write(&mut state, &refusal_notice(event, refused))?;
                }
                Err(refusal.error)
            }
        }
    }

    /// How long the oldest event that is not yet shipped has waited.
    pub fn lag(&self) -> Duration {
        let state = lock(&self.state);
        let open = state.open.as_ref().map(|(_, segment)| segment);
        let oldest = state.sealed.front().or(open);
        oldest.map_or(Duration::ZERO, |segment| segment.begun.elapsed())
    }

    /// Drops the rate budget of a sandbox that has ended.
    pub fn forget(&self, sandbox: &str) {
        lock(&self.state).budgets.forget(sandbox);
    }

    fn write(&self, state: &mut State, event: &AuditEvent) -> Result<(), JournalError> {
        let mut bytes = Vec::new();
        wire::encode(event, &mut bytes).map_err(io::Error::other)?;
        let (file, mut segment) = match state.open.take() {
            Some(open) => open,
            None => self.new_segment(state)?,
        };
        if let Err(error) = file.as_ref().write_all(&bytes) {
            // Part of the event may be in the file, and nothing can be read after that.
            state.sealed.push_back(segment);
            return Err(error.into());
        }
        state
            .budgets
            .charge(&mut segment.charges, &event.sandbox, bytes.len());
        if !state.unsynced.iter().any(|other| Arc::ptr_eq(other, &file)) {
            state.unsynced.push(file.clone());
            self.to_sync.notify_one();
        }
        state.open = Some((file, segment));
        Ok(())
    }

    fn new_segment(&self, state: &mut State) -> io::Result<(Arc<File>, Segment)> {
        let name = format!("{:020}.{SEGMENT_EXTENSION}", state.next_number);
        state.next_number += 1;
        let path = self.dir.join(name);
        let mut options = File::options();
        let file = options
            .append(true)
            .create_new(true)
            .mode(0o600)
            .open(&path)?;
        let segment = Segment {
            path,
            charges: Charges::default(),
            begun: Instant::now(),
        };
        Ok((Arc::new(file), segment))
    }

    /// Never returns. It is apart from shipping, which may be stuck for long.
    pub async fn keep_synced(&self) {
        loop {
            self.to_sync.notified().await;
            tokio::time::sleep(SYNC_DELAY).await;
            let files = std::mem::take(&mut lock(&self.state).unsynced);
            self.to_ship.notify_one();
            let dir = self.dir.clone();
            let sync = move || {
                files.iter().try_for_each(|file| file.sync_data())?;
                File::open(dir)?.sync_all()
            };
            if let Ok(Err(error)) = tokio::task::spawn_blocking(sync).await {
                tracing::error!(%error, "could not sync the audit journal");
            }
        }
    }

    /// The oldest segment, which from now on is not written to.
    fn oldest(&self) -> Option<PathBuf> {
        let mut state = lock(&self.state);
        if state.sealed.is_empty() {
            let (_, segment) = state.open.take()?;
            state.sealed.push_back(segment);
        }
        state.sealed.front().map(|segment| segment.path.clone())
    }

    fn release_oldest(&self) {
        let mut state = lock(&self.state);
        if let Some(segment) = state.sealed.pop_front() {
            state.budgets.release(segment.charges);
        }
    }
}

fn refusal_notice(refused: &AuditEvent, count: u64) -> AuditEvent {
    AuditEvent {
        kind: "audit.dropped".into(),
        actor: "host".into(),
        outcome: "denied".into(),
        detail_json: serde_json::json!({ "actions_refused": count }).to_string(),
        ..refused.clone()
    }
}

#[cfg(test)]
mod tests;
