//! Checking a chain against its checkpoints, and keeping those checkpoints.

use berth_model::audit::{Event, Fault, Filter, Link, SYSTEM, Walk};
use berth_model::{Caller, TeamId};
use chrono::{DateTime, Utc};
use serde_json::json;

use super::MAX_AUDIT_ROWS;
use super::checkpoint::{Claim, Statement};
use crate::metrics::AUDIT_FAULTS;
use crate::{Error, Scheduler, now};

/// Of the checkpoints within such a span only the last is kept, and retention works in these steps.
const KEEP_ONE_EVERY_SECONDS: i64 = 3600;

#[derive(Clone, Debug)]
pub struct Verification {
    /// Empty if the trail is intact.
    pub faults: Vec<Fault>,
    /// Rows up to here were removed by retention.
    pub pruned_through: i64,
    pub last_seq: i64,
    /// Rows up to here are under a checkpoint.
    pub checkpointed_through: i64,
    /// Verifies checkpoints: Ed25519, in hex.
    pub public_key: String,
}

impl Scheduler {
    pub async fn verify_audit(&self, caller: &Caller) -> Result<Verification, Error> {
        let team = caller.team;
        self.chain(team).await?;
        loop {
            let mut verification = self.verify_once(team).await?;
            if verification.faults.is_empty() {
                // What the caller is told is intact must not be open to a silent cut.
                if let Some((_, head)) = self.store().audit_heads(Some(team)).await?.pop() {
                    verification.checkpointed_through = verification.last_seq;
                    self.checkpoint(team, head).await?;
                }
                return Ok(verification);
            }
            // Otherwise retention has just removed rows from under us.
            if self.floor(team).await?.0.seq == verification.pruned_through {
                return Ok(verification);
            }
        }
    }

    async fn verify_once(&self, team: TeamId) -> Result<Verification, Error> {
        let checkpoints = &self.0.checkpoints;
        let (floor, mut faults) = self.floor(team).await?;
        let (statements, unsigned) = checkpoints.read_all(team, Claim::Checkpoints).await?;
        // Retention removes the floor's own checkpoint last, so without it no row may lie below.
        if floor.seq > 0 && statements.iter().all(|kept| kept.link.seq != floor.seq) {
            let below = Filter {
                before_seq: floor.seq.checked_add(1),
                ..Filter::default()
            };
            let strays = self.store().audit_rows(team, &below, 1).await?;
            faults.extend(strays.iter().map(|row| Fault::Changed(row.seq)));
        }
        let statements = statements.into_iter().chain(checkpoints.last_written(team));
        let mut pins: Vec<_> = statements.map(|statement| statement.link).collect();
        let checkpointed_through = pins.iter().map(|pin| pin.seq).max().unwrap_or(floor.seq);
        let heads = self.store().audit_heads(Some(team)).await?;
        pins.extend(heads.into_iter().map(|(_, head)| head));

        let pruned_through = floor.seq;
        let (last_seq, broken) = self.walk(team, floor, pins, None).await?;
        faults.extend(unsigned.into_iter().chain(broken));
        Ok(Verification {
            faults,
            pruned_through,
            last_seq,
            checkpointed_through,
            public_key: checkpoints.public_key(),
        })
    }

    /// The link that the oldest row still kept must follow.
    async fn floor(&self, team: TeamId) -> Result<(Link, Vec<Fault>), Error> {
        let (mut statements, faults) = self.0.checkpoints.read_all(team, Claim::Pruned).await?;
        Ok((
            statements.pop().map(|last| last.link).unwrap_or_default(),
            faults,
        ))
    }

    /// Checks the rows after `start`, and gives the last one's number.
    async fn walk(
        &self,
        team: TeamId,
        start: Link,
        pins: Vec<Link>,
        before_seq: Option<i64>,
    ) -> Result<(i64, Vec<Fault>), Error> {
        // A forged row could otherwise hide at number 0 or below.
        let mut after_seq = Some(start.seq).filter(|seq| *seq > 0);
        let mut walk = Walk::new(self.0.keyring.chain_key(team), start, pins);
        loop {
            let filter = Filter {
                after_seq,
                before_seq,
                ..Filter::default()
            };
            let rows = self
                .store()
                .audit_rows(team, &filter, MAX_AUDIT_ROWS)
                .await?;
            let last_page = rows.len() < MAX_AUDIT_ROWS as usize;
            rows.into_iter().for_each(|row| walk.step(row));
            if last_page {
                return Ok((walk.at().seq, walk.finish()));
            }
            after_seq = Some(walk.at().seq);
        }
    }

    pub(super) async fn checkpoint_all(self) -> Result<(), Error> {
        for (team, head) in self.store().audit_heads(None).await? {
            self.checkpoint(team, head).await?;
        }
        Ok(())
    }

    async fn checkpoint(&self, team: TeamId, head: Link) -> Result<(), Error> {
        let checkpoints = &self.0.checkpoints;
        let previous = checkpoints.last_written(team);
        if previous.as_ref().map_or(0, |previous| previous.link.seq) >= head.seq {
            return Ok(());
        }
        let written = checkpoints.write(team, Claim::Checkpoints, head).await?;
        checkpoints.remember(written.clone());
        let Some(previous) = previous else {
            return Ok(());
        };
        // The new one stands in for the old only if the chain really leads from one to the other.
        let (pins, beyond) = (vec![written.link.clone()], written.link.seq.checked_add(1));
        let (_, faults) = self.walk(team, previous.link.clone(), pins, beyond).await?;
        AUDIT_FAULTS.add([], (!faults.is_empty()).into());
        match faults.first() {
            Some(fault) => tracing::error!(%team, %fault, "the audit trail has been tampered with"),
            None if span(previous.time) == span(written.time) => {
                checkpoints.remove(&previous).await?
            }
            None => {}
        }
        Ok(())
    }

    pub(crate) async fn prune_audit(self) -> Result<(), Error> {
        let retention = chrono::TimeDelta::from_std(self.0.config.audit_retention).ok();
        let Some(oldest) = retention.and_then(|retention| now().checked_sub_signed(retention))
        else {
            return Ok(());
        };
        for (team, _) in self.store().audit_heads(None).await? {
            self.prune_team(team, oldest).await?;
        }
        Ok(())
    }

    /// States first and removes second, so that a crash between the two leaves no gap unexplained.
    async fn prune_team(&self, team: TeamId, oldest: DateTime<Utc>) -> Result<(), Error> {
        let checkpoints = &self.0.checkpoints;
        let (mut aged, _) = checkpoints.read_all(team, Claim::Checkpoints).await?;
        let young = aged.iter().position(|statement| statement.time > oldest);
        aged.truncate(young.unwrap_or(aged.len()));
        let Some(Statement { link: floor, .. }) = aged.last() else {
            return Ok(());
        };
        let (mut floors, _) = checkpoints.read_all(team, Claim::Pruned).await?;
        if floors.last().is_none_or(|last| last.link.seq < floor.seq) {
            checkpoints
                .write(team, Claim::Pruned, floor.clone())
                .await?;
            let event = Event::new("audit.prune", SYSTEM, json!({ "through": floor.seq }));
            self.store().record(team, &event).await?;
        }
        self.store().prune_audit(team, floor.seq).await?;
        floors.retain(|earlier| earlier.link.seq < floor.seq);
        for statement in floors.iter().chain(&aged) {
            checkpoints.remove(statement).await?;
        }
        Ok(())
    }
}

fn span(time: DateTime<Utc>) -> i64 {
    time.timestamp() / KEEP_ONE_EVERY_SECONDS
}
