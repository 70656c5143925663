//! The states of a sandbox and the moves between them.
//!
//! What is wanted is kept apart from what was last observed, so that work which a crash cut short
//! shows as a difference between the two. An end, wanted or observed, is final.

use serde::{Deserialize, Serialize};

crate::word_enum! {
    /// What was last observed.
    State, "state" {
        Starting = "starting",
        Running = "running",
        Paused = "paused",
        Ended = "ended",
    }
}

crate::word_enum! {
    Wanted, "wanted state" {
        Running = "running",
        Paused = "paused",
        Ended = "ended",
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Lifecycle {
    pub wanted: Wanted,
    pub observed: State,
    /// Grows with each placement. What a host says of another generation counts for nothing.
    pub generation: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    /// The host has started this generation.
    Started(u64),
    /// A host did not start this generation, and another is tried.
    Moved(u64),
    /// This generation no longer runs.
    Stopped(u64),
    KillRequested,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    #[error("the sandbox has ended")]
    Ended,
    #[error("the sandbox has moved on since")]
    Superseded,
}

impl Lifecycle {
    pub const NEW: Self = Self {
        wanted: Wanted::Running,
        observed: State::Starting,
        generation: 1,
    };

    /// The state to show: a sandbox counts as ended from the moment that its end is asked for.
    pub fn state(self) -> State {
        match self.wanted {
            Wanted::Ended => State::Ended,
            Wanted::Running | Wanted::Paused => self.observed,
        }
    }

    /// Whether a host may go on running this generation.
    pub fn permits(self, generation: u64) -> bool {
        generation == self.generation && matches!(self.state(), State::Starting | State::Running)
    }

    /// Gives `self` unchanged for a repeat, since a retry is not an error.
    pub fn apply(self, event: Event) -> Result<Self, Refusal> {
        use Event::{KillRequested, Moved, Started, Stopped};
        let ended = Self {
            wanted: Wanted::Ended,
            observed: State::Ended,
            ..self
        };
        match (event, self.observed) {
            (_, State::Ended) => Err(Refusal::Ended),
            (Started(of) | Moved(of) | Stopped(of), _) if of != self.generation => {
                Err(Refusal::Superseded)
            }
            // No host holds a paused sandbox, so there is nobody to wait for.
            (KillRequested, State::Paused) => Ok(ended),
            (KillRequested, observed) => Ok(Self { observed, ..ended }),
            (Stopped(_), State::Starting | State::Running) => Ok(ended),
            (Started(_) | Moved(_), _) if self.wanted == Wanted::Ended => Err(Refusal::Ended),
            (Started(_), State::Starting | State::Running) => Ok(Self {
                observed: State::Running,
                ..self
            }),
            (Moved(generation), State::Starting) => Ok(Self {
                generation: generation + 1,
                ..self
            }),
            (Started(_) | Moved(_) | Stopped(_), _) => Err(Refusal::Superseded),
        }
    }
}
