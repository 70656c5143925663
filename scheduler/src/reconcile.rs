//! Brings a host and Postgres back into agreement, each time that the host reports.
//!
//! A report is older than the rows it is compared with, so an operation under way looks like a
//! fault. Hence a difference must show in two reports in a row, and its repair reads the row again
//! and asks the host before it concludes anything. Repairs are the operations' own steps.
//!
//! Where the report and the rows have the same tally, the rows are not even read.

use std::collections::{HashMap, HashSet};
use std::sync::Mutex;

use berth_model::{EndCause, HostId, Sandbox, SandboxId, State, TeamId};
use berth_proto::host::{self as proto, EndedSandbox, HostReport, RunningSandbox, SandboxRef};
use berth_store::{Contact, Tally};

use crate::lifecycle::ending;
use crate::turns::EXTEND_EVERY;
use crate::{Error, ErrorKind, Scheduler, lock, now};

const MAX_REASON_CHARS: usize = 500;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Difference {
    StartUnfinished,
    KillUnfinished,
    Missing,
    WrongDeadline,
    DueToPause,
}

type Doubt = (SandboxId, u64, Difference);

/// What each host's last report showed.
#[derive(Default)]
pub(crate) struct Doubts(Mutex<HashMap<HostId, HashSet<Doubt>>>);

fn tally(report: &HostReport) -> Tally {
    let mut tally = Tally::default();
    for running in &report.running {
        if let Some(SandboxRef { id, generation }) = &running.sandbox {
            tally.add(
                id,
                *generation,
                running.deadline_unix_ms,
                running.rules_version,
            );
        }
    }
    tally
}

fn difference(sandbox: &Sandbox, reported: Option<&RunningSandbox>) -> Option<Difference> {
    match (sandbox.state(), reported) {
        (State::Ended, _) => Some(Difference::KillUnfinished),
        (State::Starting, _) => Some(Difference::StartUnfinished),
        (State::Running, None) => Some(Difference::Missing),
        (State::Running, Some(_)) if sandbox.is_due_to_pause(now()) => Some(Difference::DueToPause),
        (State::Running, Some(running)) => {
            let agree = running.deadline_unix_ms == sandbox.host_deadline().timestamp_millis();
            (!agree).then_some(Difference::WrongDeadline)
        }
        (State::Paused, _) => None,
    }
}

fn by_reference<T>(
    entries: &[T],
    reference: impl Fn(&T) -> Option<&SandboxRef>,
) -> HashMap<(&str, u64), &T> {
    let keyed = entries.iter().filter_map(|entry| {
        let SandboxRef { id, generation } = reference(entry)?;
        Some(((id.as_str(), *generation), entry))
    });
    keyed.collect()
}

impl Scheduler {
    /// Gives the sandboxes that the host must kill.
    pub(crate) async fn reconcile(
        &self,
        host: HostId,
        report: &HostReport,
        contact: &Contact,
    ) -> Result<Vec<SandboxRef>, Error> {
        let earlier = lock(&self.0.doubts.0).remove(&host).unwrap_or_default();
        // Then every row is reported as running, so the endings in the report are no news either.
        if contact.tally == Some(tally(report)) {
            return Ok(Vec::new());
        }
        self.repair_rules(host, report).await?;
        let mut unwanted = by_reference(&report.running, |entry| entry.sandbox.as_ref());
        let ended = by_reference(&report.ended, |entry| entry.sandbox.as_ref());
        let mut doubts = HashSet::new();

        // A row is written before its host hears of it, so all that the report holds is here.
        let sandboxes = self.store().sandboxes_on(host).await?;
        for sandbox in &sandboxes {
            let generation = sandbox.lifecycle.generation;
            let key = (sandbox.id.as_str(), generation);
            // A start that failed belongs to its creator, who may try another host.
            if let Some(end) = ended.get(&key)
                && sandbox.state() != State::Starting
            {
                self.record_end(sandbox, end).await?;
                continue;
            }
            let wanted = sandbox.lifecycle.permits(generation);
            let reported = wanted.then(|| unwanted.remove(&key)).flatten();
            if let Some(difference) = difference(sandbox, reported) {
                let doubt = (sandbox.id.clone(), generation, difference);
                if earlier.contains(&doubt) || difference == Difference::DueToPause {
                    self.start_repair(sandbox.team, doubt.clone());
                }
                doubts.insert(doubt);
            }
        }
        lock(&self.0.doubts.0).insert(host, doubts);
        let unwanted = unwanted.into_values();
        Ok(unwanted.filter_map(|entry| entry.sandbox.clone()).collect())
    }

    async fn record_end(&self, sandbox: &Sandbox, end: &EndedSandbox) -> Result<(), Error> {
        let cause = match end.cause() {
            proto::EndCause::Crashed => EndCause::Crashed,
            proto::EndCause::Killed => EndCause::Killed,
            proto::EndCause::Expired => EndCause::Expired,
            proto::EndCause::OutOfMemory => EndCause::OutOfMemory,
        };
        let change = ending(cause, printable(&end.reason));
        self.record_stop(sandbox.clone(), &change).await
    }

    /// Does nothing while an operation has the sandbox in hand. The next report tries again.
    fn start_repair(&self, team: TeamId, doubt: Doubt) {
        if self.0.turns.is_taken(&doubt.0) {
            return;
        }
        let scheduler = self.clone();
        let repair = self.spawn(None, async move {
            if let Err(error) = scheduler.repair(team, &doubt).await {
                let (sandbox, _, difference) = doubt;
                tracing::warn!(%sandbox, ?difference, %error, "cannot repair a sandbox");
            }
        });
        repair.ok();
    }

    async fn repair(
        &self,
        team: TeamId,
        (id, generation, difference): &Doubt,
    ) -> Result<(), Error> {
        let Some(_turn) = self.0.turns.take_if_free(id).await? else {
            return Ok(());
        };
        let sandbox = self.store().sandbox(team, id).await?;
        let Some(sandbox) = sandbox.filter(|now| now.lifecycle.generation == *generation) else {
            return Ok(());
        };
        match (difference, sandbox.state()) {
            (_, State::Ended) => self.finish_kill(sandbox).await,
            (Difference::StartUnfinished, State::Starting) => {
                // Another replica may be creating it, with a turn that does not show yet.
                let is_young = sandbox.started_at + EXTEND_EVERY * 2 > now();
                if is_young && self.0.config.fleet.is_some() {
                    return Ok(());
                }
                self.finish_start(sandbox).await.map(drop)
            }
            (Difference::DueToPause, _) => self.pause_if_due(sandbox).await,
            // Sending the deadline also asks the host whether it has the sandbox.
            (Difference::Missing | Difference::WrongDeadline, State::Running) => {
                match (difference, self.send_deadline(&sandbox).await) {
                    (Difference::Missing, Err(error)) if error.kind == ErrorKind::Gone => {
                        let reason = format!("its host lost it ({})", printable(&error.message));
                        self.record_stop(sandbox, &ending(EndCause::Lost, reason))
                            .await
                    }
                    // It has just ended, and the next report will say why.
                    (_, Err(error)) if error.kind == ErrorKind::Gone => Ok(()),
                    (_, outcome) => outcome,
                }
            }
            _ => Ok(()),
        }
    }
}

/// A reason may quote a guest's last words.
fn printable(reason: &str) -> String {
    let letters = reason.chars().take(MAX_REASON_CHARS);
    let plain = |letter: char| if letter.is_control() { ' ' } else { letter };
    letters.map(plain).collect()
}
