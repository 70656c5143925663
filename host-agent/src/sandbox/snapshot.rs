//! Takes a snapshot of a running sandbox, one at a time, in a task that no caller can cancel.

use std::sync::Arc;
use std::time::Duration;

use berth_model::{Isolation, SnapshotId, TeamId};
use berth_proto::host::SnapshotResponse;
use tokio::sync::oneshot;
use tokio::time::{sleep, timeout};
use tonic::Status;

use super::{Change, Hold, Sandbox};
use crate::host::Host;
use crate::machines::{Instance, MachineError};

const TURN_WAIT: Duration = Duration::from_secs(60);
/// A control plane that says neither Kill nor Thaw for this long has lost track of the pause.
const VERDICT_WAIT: Duration = Duration::from_secs(60);
const DISCONNECT_PAUSE: Duration = Duration::from_millis(15);

pub struct SnapshotOrder {
    pub id: SnapshotId,
    pub team: TeamId,
    pub memory: bool,
    pub freeze: bool,
}

impl Sandbox {
    pub async fn snapshot(
        self: Arc<Self>,
        host: Arc<Host>,
        order: SnapshotOrder,
    ) -> Result<SnapshotResponse, Status> {
        let (instance, _) = self.running().await?;
        if order.freeze {
            // A pause that is being retried may have left it frozen.
            self.thaw();
        }
        let Ok(turn) = timeout(TURN_WAIT, self.snapshot_turn.clone().lock_owned()).await else {
            return Err(Status::unavailable(
                "another snapshot of the sandbox is under way; retry",
            ));
        };
        if order.freeze {
            self.change(Change::Pausing(order.id)).await?;
        }
        let (reply, outcome) = oneshot::channel();
        host.machines.tasks.clone().spawn(async move {
            let outcome = tokio::select! {
                biased;
                status = self.gone() => Err(status),
                outcome = self.save(&host, &instance, &order) => outcome.map_err(|error| {
                    tracing::warn!(sandbox = %self.id, %error, "could not take a snapshot");
                    let status = error.status();
                    Status::new(status.code(), format!("cannot take the snapshot: {error}"))
                }),
            };
            let stays_frozen = order.freeze && outcome.is_ok();
            if stays_frozen {
                self.hold.send_replace(Hold::AwaitingVerdict);
            }
            if reply.send(outcome).is_ok() && stays_frozen {
                self.await_verdict(&host).await;
            }
            self.release(&host, &instance, order.id).await;
            drop(turn);
        });
        let lost = |_| Status::internal("the snapshot's task failed");
        outcome.await.map_err(lost)?
    }

    /// Ends a wait for the verdict on a pause, if there is one.
    pub fn thaw(&self) {
        self.hold.send_if_modified(|hold| {
            let waiting = *hold == Hold::AwaitingVerdict;
            if waiting {
                *hold = Hold::Thawing;
            }
            waiting
        });
    }

    /// Waits out a capture, a pause or a fence. What a guest says meanwhile may not be in the
    /// snapshot, or may come from a sandbox that was given up, so nobody may hear it unless the
    /// sandbox runs on.
    pub async fn unheld(&self) {
        loop {
            self.no_snapshot().await;
            if !self.is_fenced() {
                return;
            }
            // It cannot fail: `self` holds the sender.
            let _ = self.fenced.subscribe().wait_for(|fenced| !fenced).await;
        }
    }

    pub(super) async fn no_snapshot(&self) {
        // It cannot fail: `self` holds the sender.
        let _ = self
            .hold
            .subscribe()
            .wait_for(|hold| *hold == Hold::None)
            .await;
    }

    async fn save(
        &self,
        host: &Host,
        instance: &Instance,
        order: &SnapshotOrder,
    ) -> Result<SnapshotResponse, MachineError> {
        let storage = &host.storage;
        storage.secure_root(&instance.root).await?;
        self.hold.send_replace(Hold::Saving);
        let capture = storage
            .capture(instance, order.memory, self.disconnect(host))
            .await?;
        if order.freeze {
            self.hold.send_replace(Hold::Storing);
            instance.machine.freeze().await?;
        } else {
            self.hold.send_replace(Hold::None);
        }
        Ok(SnapshotResponse {
            root: instance.root.id.to_string(),
            bytes_stored: storage
                .store(instance, capture, order.id, order.team)
                .await?,
        })
    }

    /// gVisor resets open connections while it saves, which can leave a program that waits on one
    /// deaf for good. Closed beforehand, they are only errors that the program has already seen.
    async fn disconnect(&self, host: &Host) {
        if host.machines.driver.isolation() == Isolation::Gvisor {
            self.cut.notify_waiters();
            host.egress.reset_connections(&self.id).await;
            sleep(DISCONNECT_PAUSE).await;
        }
    }

    async fn await_verdict(&self, host: &Host) {
        let mut hold = self.hold.subscribe();
        tokio::select! {
            _ = hold.wait_for(|hold| *hold == Hold::Thawing) => {}
            _ = self.gone() => {}
            () = sleep(VERDICT_WAIT) => {}
            () = host.shutdown.cancelled() => {}
        }
    }

    async fn release(&self, host: &Host, instance: &Instance, snapshot: SnapshotId) {
        if self.is_frozen_for_pause() {
            // The pause may have been recorded after all, and the sandbox resumed elsewhere. At a
            // shutdown it stays frozen for the next host agent, which asks the same.
            let verdict = async {
                host.lease.abandon_pause(snapshot);
                host.lease.confirmed().await;
            };
            tokio::select! {
                biased;
                () = self.killed.cancelled() => return,
                _ = self.gone() => return,
                () = host.shutdown.cancelled() => return,
                () = verdict => {}
            }
        }
        if self.running().await.is_err() {
            return;
        }
        // From here on a fence that lifts thaws it.
        self.hold.send_replace(Hold::Saving);
        if !self.is_fenced()
            && let Err(error) = instance.machine.thaw().await
        {
            tracing::error!(sandbox = %self.id, %error, "could not thaw a sandbox");
        }
        self.hold.send_replace(Hold::None);
    }
}
