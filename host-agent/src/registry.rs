//! Which sandboxes this host runs, how much room is left, and why the latest ones ended.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Mutex};

use berth_model::SandboxId;
use berth_proto::host::{Capacity, EndedSandbox, RunningSandbox, SandboxRef};
use tokio::sync::Notify;
use tonic::Status;

use crate::lock;
use crate::sandbox::{Ending, Sandbox};

/// Past this many, the control plane learns only that a sandbox is gone, and not why.
const MAX_ENDINGS: usize = 4096;

struct Ended {
    id: SandboxId,
    generation: u64,
    ending: Ending,
    reported: bool,
}

impl Ended {
    fn is(&self, sandbox: &SandboxRef) -> bool {
        self.id.as_str() == sandbox.id && self.generation == sandbox.generation
    }
}

#[derive(Default)]
struct State {
    live: HashMap<SandboxId, Arc<Sandbox>>,
    memory_claimed_mib: u64,
    ended: VecDeque<Ended>,
}

impl State {
    fn insert(&mut self, sandbox: &Arc<Sandbox>) {
        self.memory_claimed_mib += u64::from(sandbox.resources.memory_mib);
        self.live.insert(sandbox.id.clone(), sandbox.clone());
    }

    fn note_ending(&mut self, id: &SandboxId, generation: u64, ending: &Ending) {
        if self.ended.len() == MAX_ENDINGS {
            self.ended.pop_front();
        }
        self.ended.push_back(Ended {
            id: id.clone(),
            generation,
            ending: ending.clone(),
            reported: false,
        });
    }

    fn ending(&self, sandbox: &SandboxRef) -> Option<Status> {
        let ended = self.ended.iter().rev().find(|ended| ended.is(sandbox))?;
        Some(ended.ending.status(&ended.id))
    }
}

pub struct Inventory {
    pub capacity: Capacity,
    pub running: Vec<RunningSandbox>,
    pub ended: Vec<EndedSandbox>,
}

pub struct Registry {
    max_sandboxes: u32,
    memory_mib: u64,
    state: Mutex<State>,
    changed: Arc<Notify>,
}

impl Registry {
    pub fn new(max_sandboxes: u32, memory_mib: u64, changed: Arc<Notify>) -> Self {
        Self {
            max_sandboxes,
            memory_mib,
            state: Mutex::default(),
            changed,
        }
    }

    /// Makes room for a new sandbox, or gives the one that an earlier Start of it made.
    pub fn admit(&self, sandbox: &Arc<Sandbox>) -> Result<Option<Arc<Sandbox>>, Status> {
        let mut state = lock(&self.state);
        if let Some(earlier) = state.live.get(&sandbox.id) {
            if earlier.generation == sandbox.generation {
                return Ok(Some(earlier.clone()));
            }
            let message = "another generation of the sandbox still runs on this host; retry";
            return Err(Status::unavailable(message));
        }
        if let Some(status) = state.ending(&sandbox.reference()) {
            return Err(status);
        }
        if state.live.len() >= self.max_sandboxes as usize {
            return Err(Status::resource_exhausted(format!(
                "the host is full: it runs its limit of {} sandboxes",
                self.max_sandboxes
            )));
        }
        let free_mib = self.memory_mib.saturating_sub(state.memory_claimed_mib);
        if u64::from(sandbox.resources.memory_mib) > free_mib {
            return Err(Status::resource_exhausted(format!(
                "the host is full: the sandbox needs {} MiB of memory and {free_mib} MiB is free",
                sandbox.resources.memory_mib
            )));
        }
        state.insert(sandbox);
        Ok(None)
    }

    /// Adds a sandbox that already runs, whether or not today's limits have room for it.
    pub fn adopt(&self, sandbox: &Arc<Sandbox>) {
        lock(&self.state).insert(sandbox);
    }

    /// Notes a sandbox that was found dead.
    pub fn bury(&self, id: &SandboxId, generation: u64, ending: &Ending) {
        lock(&self.state).note_ending(id, generation, ending);
    }

    /// Frees a sandbox's room. One that never ran has no ending.
    pub fn retire(&self, sandbox: &Sandbox, ending: Option<&Ending>) {
        let mut state = lock(&self.state);
        if state.live.remove(&sandbox.id).is_some() {
            state.memory_claimed_mib -= u64::from(sandbox.resources.memory_mib);
        }
        if let Some(ending) = ending {
            state.note_ending(&sandbox.id, sandbox.generation, ending);
        }
        self.changed.notify_one();
    }

    pub fn all(&self) -> Vec<Arc<Sandbox>> {
        lock(&self.state).live.values().cloned().collect()
    }

    pub fn get(&self, id: &SandboxId) -> Option<Arc<Sandbox>> {
        lock(&self.state).live.get(id).cloned()
    }

    pub fn find(&self, wanted: Option<&SandboxRef>) -> Result<Arc<Sandbox>, Status> {
        let wanted = wanted.ok_or_else(|| Status::invalid_argument("no sandbox is named"))?;
        let state = lock(&self.state);
        let live = wanted.id.parse().ok().and_then(|id| state.live.get(&id));
        match live.filter(|sandbox| sandbox.generation == wanted.generation) {
            Some(sandbox) => Ok(sandbox.clone()),
            None => Err(state.ending(wanted).unwrap_or_else(|| {
                Status::not_found(format!("sandbox {} does not run on its host", wanted.id))
            })),
        }
    }

    /// Taken at one instant, so that an ending sandbox is in exactly one of the lists.
    pub fn inventory(&self) -> Inventory {
        let state = lock(&self.state);
        let unreported = state.ended.iter().filter(|ended| !ended.reported);
        let ended = unreported.map(|ended| EndedSandbox {
            sandbox: Some(SandboxRef {
                id: ended.id.to_string(),
                generation: ended.generation,
            }),
            cause: ended.ending.cause.into(),
            reason: ended.ending.reason.clone(),
        });
        Inventory {
            capacity: Capacity {
                max_sandboxes: self.max_sandboxes,
                memory_mib: self.memory_mib,
                memory_claimed_mib: state.memory_claimed_mib,
            },
            running: state.live.values().map(|live| live.report()).collect(),
            ended: ended.collect(),
        }
    }

    pub fn mark_reported(&self, reported: &[EndedSandbox]) {
        let mut state = lock(&self.state);
        for sandbox in reported.iter().filter_map(|ended| ended.sandbox.as_ref()) {
            if let Some(ended) = state.ended.iter_mut().rev().find(|ended| ended.is(sandbox)) {
                ended.reported = true;
            }
        }
    }
}
