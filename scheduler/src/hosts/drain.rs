//! Moves sandboxes off a draining host: a pause, and a resume elsewhere, in one turn.
//!
//! In between, the row says that the sandbox is paused and wanted running, so any replica can
//! finish a move that was cut short, or that failed.

use std::collections::HashMap;
use std::time::Duration;

use berth_model::{HostId, Sandbox, State, Wanted};
use futures::{StreamExt, stream};

use crate::builds::BUILD_LABEL;
use crate::snapshots::Restart;
use crate::turns::Turn;
use crate::{Error, ErrorKind, Scheduler, now};

const HOSTS_AT_ONCE: usize = 8;
const MOVES_AT_ONCE: usize = 4;
const FAILED_MOVE_REST: Duration = Duration::from_secs(30);
/// After other hosts refused a sandbox's memory, which only a change to the fleet will mend.
pub(crate) const MISFIT_REST: Duration = Duration::from_secs(10 * 60);

impl Scheduler {
    pub(super) async fn drain_hosts(self) -> Result<(), Error> {
        let draining = stream::iter(self.0.fleet.draining());
        draining
            .for_each_concurrent(HOSTS_AT_ONCE, |host| self.drain_host(host))
            .await;
        Ok(())
    }

    async fn drain_host(&self, host: HostId) {
        let (mut groups, mut sharing) = (Vec::new(), HashMap::<_, Vec<_>>::new());
        for sandbox in self.store().sandboxes_on(host).await.unwrap_or_default() {
            // A move would cut a build's running step, so builds are left to finish.
            if sandbox.metadata.contains_key(BUILD_LABEL) {
                continue;
            }
            // One host at a time holds a volume, so those that might share one move together.
            match sandbox.settings.volumes.is_empty() {
                true => groups.push(vec![sandbox]),
                false => sharing.entry(sandbox.team).or_default().push(sandbox),
            }
        }
        groups.extend(sharing.into_values());
        let moves = stream::iter(groups);
        moves
            .for_each_concurrent(MOVES_AT_ONCE, |group| self.move_away(group))
            .await;
    }

    async fn move_away(&self, group: Vec<Sandbox>) {
        let can_go =
            |sandbox: &Sandbox| !self.is_resting(sandbox) && self.0.fleet.could_take(sandbox);
        if !group.iter().all(can_go) {
            return;
        }
        let mut paused = Vec::new();
        for sandbox in &group {
            match self.pause_to_move(sandbox).await {
                Ok(moving) => paused.extend(moving),
                Err(error) => {
                    self.rest(sandbox, &error);
                    break;
                }
            }
        }
        for (_turn, sandbox, left) in paused {
            if let Err(error) = self.restart_anywhere(sandbox.clone(), left).await {
                self.rest(&sandbox, &error);
            }
        }
    }

    fn is_resting(&self, sandbox: &Sandbox) -> bool {
        self.0.failed_moves.get(&sandbox.id) > Some(now())
    }

    fn rest(&self, sandbox: &Sandbox, error: &Error) {
        tracing::warn!(sandbox = %sandbox.id, %error, "cannot move a sandbox");
        let rest = match error.kind {
            ErrorKind::Conflict => MISFIT_REST,
            _ => FAILED_MOVE_REST,
        };
        let rests = &self.0.failed_moves;
        rests.insert(rests.ticket(), sandbox.id.clone(), now() + rest);
    }

    /// Gives the sandbox with the time that it had left, unless something else has it in hand.
    async fn pause_to_move(
        &self,
        listed: &Sandbox,
    ) -> Result<Option<(Turn, Sandbox, Duration)>, Error> {
        let Some(turn) = self.0.turns.take_if_free(&listed.id).await? else {
            return Ok(None);
        };
        let (sandbox, source) = (self.reload(listed).await?, listed.host);
        let left = (sandbox.deadline - now()).to_std().unwrap_or_default();
        let still_there = sandbox.state() == State::Running && sandbox.host == source;
        if !still_there || left.is_zero() || !self.0.fleet.draining().contains(&source) {
            return Ok(None);
        }
        Ok(Some((turn, self.pause_for_later(sandbox).await?, left)))
    }

    /// One that no other host will take goes back to where it was. That still counts as a failure.
    async fn restart_anywhere(&self, paused: Sandbox, left: Duration) -> Result<(), Error> {
        let Err(error) = self
            .resume_now(paused.clone(), Restart::with_time(left))
            .await
        else {
            return Ok(());
        };
        let sandbox = self.reload(&paused).await?;
        if sandbox.state() == State::Paused && self.0.fleet.live_hosts().contains(&paused.host) {
            let back = Restart {
                onto: Some((paused.host, paused.isolation)),
                ..Restart::with_time(left)
            };
            self.resume_now(sandbox, back).await?;
        }
        Err(error)
    }

    pub(super) async fn finish_moves(self) -> Result<(), Error> {
        for (listed, left) in self.store().suspended_sandboxes().await? {
            // Just after an outage no host may have reported yet.
            if self.is_resting(&listed) || self.0.fleet.live_hosts().is_empty() {
                continue;
            }
            let Some(_turn) = self.0.turns.take_if_free(&listed.id).await? else {
                continue;
            };
            let sandbox = self.reload(&listed).await?;
            if sandbox.lifecycle == listed.lifecycle
                && sandbox.lifecycle.wanted == Wanted::Running
                && sandbox.state() == State::Paused
                && let Err(error) = self.restart_anywhere(sandbox, left).await
            {
                self.rest(&listed, &error);
            }
        }
        Ok(())
    }
}
