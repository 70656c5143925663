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
    /// This generation is stored. Wanting it to run has it resumed when a host can take it.
    Paused(u64, Wanted),
    ResumeRequested(u64),
    /// No host started this generation from the snapshot, which is still there. Wanting it to run
    /// has it tried again.
    ResumeFailed(u64, Wanted),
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
        use Event::{
            KillRequested, Moved, Paused, ResumeFailed, ResumeRequested, Started, Stopped,
        };
        let ended = Self {
            wanted: Wanted::Ended,
            observed: State::Ended,
            ..self
        };
        match (event, self.observed) {
            (_, State::Ended) => Err(Refusal::Ended),
            (
                Started(of)
                | Moved(of)
                | Stopped(of)
                | Paused(of, _)
                | ResumeRequested(of)
                | ResumeFailed(of, _),
                _,
            ) if of != self.generation => Err(Refusal::Superseded),
            // No host holds a paused sandbox, so there is nobody to wait for.
            (KillRequested, State::Paused) => Ok(ended),
            (KillRequested, observed) => Ok(Self { observed, ..ended }),
            (Stopped(_), State::Starting | State::Running) => Ok(ended),
            _ if self.wanted == Wanted::Ended => Err(Refusal::Ended),
            (Paused(_, wanted @ (Wanted::Running | Wanted::Paused)), State::Running) => Ok(Self {
                wanted,
                observed: State::Paused,
                ..self
            }),
            (ResumeRequested(generation), State::Paused) => Ok(Self {
                generation: generation + 1,
                ..Self::NEW
            }),
            (ResumeFailed(_, wanted @ (Wanted::Running | Wanted::Paused)), State::Starting) => {
                Ok(Self {
                    wanted,
                    observed: State::Paused,
                    ..self
                })
            }
            (Started(_), State::Starting | State::Running) => Ok(Self {
                observed: State::Running,
                ..self
            }),
            (Moved(generation), State::Starting) => Ok(Self {
                generation: generation + 1,
                ..self
            }),
            _ => Err(Refusal::Superseded),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn event() -> impl Strategy<Value = Event> {
        prop_oneof![
            3 => (1..4u64).prop_map(Event::Started),
            3 => (1..4u64).prop_map(Event::Moved),
            1 => (1..4u64).prop_map(Event::Stopped),
            2 => (1..4u64).prop_map(|generation| Event::Paused(generation, Wanted::Paused)),
            2 => (1..4u64).prop_map(Event::ResumeRequested),
            1 => (1..4u64).prop_map(|generation| Event::ResumeFailed(generation, Wanted::Paused)),
            1 => Just(Event::KillRequested),
        ]
    }

    /// Any that events lead to, from a new sandbox or a paused one.
    fn lifecycle() -> impl Strategy<Value = Lifecycle> {
        let paused = Lifecycle {
            wanted: Wanted::Paused,
            observed: State::Paused,
            generation: 1,
        };
        let first = prop_oneof![4 => Just(Lifecycle::NEW), 1 => Just(paused)];
        (first, prop::collection::vec(event(), 0..8)).prop_map(|(first, events)| {
            let step = |now: Lifecycle, event| now.apply(event).unwrap_or(now);
            events.into_iter().fold(first, step)
        })
    }

    proptest! {
        #[test]
        fn an_end_is_final_and_no_generation_comes_back(before in lifecycle(), event in event()) {
            let after = before.apply(event).unwrap_or(before);
            prop_assert!(after.generation >= before.generation);
            prop_assert!(before.state() != State::Ended || after.state() == State::Ended);
            prop_assert!(after.observed != State::Ended || after.wanted == Wanted::Ended);
        }

        #[test]
        fn a_repeated_event_changes_nothing(before in lifecycle(), event in event()) {
            let once = before.apply(event).unwrap_or(before);
            prop_assert_eq!(once.apply(event).unwrap_or(once), once);
        }

        #[test]
        fn news_of_another_generation_is_refused(now in lifecycle(), other in 1..6u64) {
            prop_assume!(other != now.generation);
            prop_assert!(!now.permits(other));
            for event in [Event::Started(other), Event::Moved(other), Event::Stopped(other)] {
                prop_assert!(now.apply(event).is_err());
            }
        }

        #[test]
        fn a_kill_leads_out_of_every_state(before in lifecycle()) {
            let asked = before.apply(Event::KillRequested).unwrap_or(before);
            prop_assert_eq!(asked.state(), State::Ended);
            prop_assert!(!asked.permits(asked.generation));
            let done = asked.apply(Event::Stopped(asked.generation)).unwrap_or(asked);
            prop_assert_eq!(done.observed, State::Ended);
        }
    }

    #[test]
    fn no_generation_runs_during_a_pause_or_twice_after_it() {
        let running = Lifecycle::NEW.apply(Event::Started(1)).unwrap();
        let paused = running.apply(Event::Paused(1, Wanted::Paused)).unwrap();
        assert!(!paused.permits(1));
        assert_eq!(paused.apply(Event::Stopped(1)), Err(Refusal::Superseded));
        let resuming = paused.apply(Event::ResumeRequested(1)).unwrap();
        assert!(resuming.permits(2) && !resuming.permits(1));
        let failed = resuming
            .apply(Event::ResumeFailed(2, Wanted::Paused))
            .unwrap();
        assert_eq!(failed.state(), State::Paused);
        assert_eq!(failed.apply(Event::Started(2)), Err(Refusal::Superseded));
    }

    #[test]
    fn a_start_runs_on_the_last_host_that_was_tried() {
        let moved = Lifecycle::NEW.apply(Event::Moved(1)).unwrap();
        assert_eq!(moved.apply(Event::Started(1)), Err(Refusal::Superseded));
        let running = moved.apply(Event::Started(2)).unwrap();
        assert_eq!(running.state(), State::Running);
        assert!(running.permits(2));
        assert_eq!(running.apply(Event::Moved(2)), Err(Refusal::Superseded));
    }
}
