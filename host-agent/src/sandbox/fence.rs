//! Keeps a sandbox frozen and without egress for as long as the host has no lease.

use std::future::pending;
use std::pin::pin;
use std::time::Duration;

use tokio::time::{sleep, timeout};

use super::{Hold, Sandbox};
use crate::host::Host;
use crate::machines::Instance;

/// Well within the shortest margin on a lease.
const FREEZE_EVERY: Duration = Duration::from_secs(1);
const RETRY_PAUSE: Duration = Duration::from_millis(250);

impl Sandbox {
    /// Never returns. An adopted sandbox starts fenced, until its generation has been checked.
    pub(super) async fn keep_fenced(&self, host: &Host, instance: &Instance) {
        loop {
            if !self.is_fenced() {
                host.lease.lapsed().await;
                let note = "frozen, since its host has lost touch with the control plane";
                self.logs.push("warn", note.into());
                self.fenced.send_replace(true);
            }
            tokio::join!(
                host.egress.reset_connections(&self.id),
                self.freeze_until_confirmed(host, instance)
            );
            if self.killed.is_cancelled() {
                return pending().await;
            }
            while !self.is_frozen_for_pause()
                && let Err(error) = instance.machine.thaw().await
            {
                tracing::error!(sandbox = %self.id, %error, "could not thaw a sandbox");
                sleep(RETRY_PAUSE).await;
            }
            self.fenced.send_replace(false);
        }
    }

    /// Again and again, since a checkpoint that is under way thaws its machine.
    async fn freeze_until_confirmed(&self, host: &Host, instance: &Instance) {
        let mut confirmed = pin!(host.lease.confirmed());
        loop {
            if let Err(error) = instance.machine.freeze().await {
                tracing::error!(sandbox = %self.id, %error, "could not freeze a sandbox");
            }
            if timeout(FREEZE_EVERY, &mut confirmed).await.is_ok() {
                return;
            }
        }
    }

    pub(super) fn is_fenced(&self) -> bool {
        *self.fenced.borrow()
    }

    /// Then it is the pause that thaws it.
    pub(super) fn is_frozen_for_pause(&self) -> bool {
        !matches!(*self.hold.borrow(), Hold::None | Hold::Saving)
    }
}
