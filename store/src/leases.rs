//! Hosts' leases, which run by the control plane's uptime, and turns at a sandbox. Across teams.

use std::time::Duration;

use berth_model::{HostId, Sandbox, SandboxId};
use uuid::Uuid;

use crate::sandbox_row::{all, sandbox_query};
use crate::{Store, StoreError};

/// Sandboxes that one query hands over to be given up.
const BATCH: i64 = 256;

impl Store {
    /// The clock stands still while several hosts have all been silent for `lease`, since then it
    /// is the control plane that cannot be reached.
    pub async fn tick_fleet_clock(&self, lease: Duration) -> Result<(), StoreError> {
        let tick = sqlx::query!(
            "UPDATE fleet_clock SET ticked_at = clock_timestamp(), uptime = uptime + CASE
                 WHEN (
                     SELECT count(heard_at) > 1
                         AND max(heard_at) + make_interval(secs => $1) < fleet_clock.uptime
                     FROM hosts WHERE NOT lost AND removed_at IS NULL
                 ) THEN interval '0'
                 ELSE counted_since(ticked_at)
             END
             WHERE commit_durably(false)",
            lease.as_secs_f64(),
        );
        tick.execute(&self.db).await?;
        Ok(())
    }

    /// Notes contact with a host that was not a report.
    pub async fn keep_host_alive(&self, host: HostId) -> Result<(), StoreError> {
        let update = sqlx::query!(
            "UPDATE hosts SET heard_at = fleet_uptime()
             WHERE id = $1 AND removed_at IS NULL AND commit_durably(false)",
            host.0,
        );
        update.execute(&self.db).await?;
        Ok(())
    }

    /// Marks the hosts that have been silent for this much uptime, and gives their names.
    pub async fn mark_lost_hosts(&self, silence: Duration) -> Result<Vec<String>, StoreError> {
        let marked = sqlx::query_scalar!(
            "UPDATE hosts SET lost = true
             WHERE NOT lost AND heard_at + make_interval(secs => $1) < (SELECT fleet_uptime())
             RETURNING name",
            silence.as_secs_f64(),
        );
        Ok(marked.fetch_all(&self.db).await?)
    }

    /// Some of what lost hosts held, or one of them.
    pub async fn sandboxes_on_lost_hosts(
        &self,
        only: Option<HostId>,
    ) -> Result<Vec<Sandbox>, StoreError> {
        let rows = sandbox_query!(
            "SELECT",
            "FROM sandboxes WHERE observed IN ('starting', 'running')
                 AND host = ANY(ARRAY(SELECT id FROM hosts WHERE lost AND id = coalesce($1, id)))
             LIMIT $2",
            only.map(|host| host.0),
            BATCH,
        );
        all(rows.fetch_all(&self.db).await?)
    }

    pub async fn mark_host_found(&self, host: HostId) -> Result<(), StoreError> {
        let update = sqlx::query!("UPDATE hosts SET lost = false WHERE id = $1", host.0);
        update.execute(&self.db).await?;
        Ok(())
    }

    /// Whether a sandbox that is being resumed was paused without anybody asking.
    pub async fn is_being_moved(&self, sandbox: &SandboxId) -> Result<bool, StoreError> {
        let moving = sqlx::query_scalar!(
            "SELECT moving FROM sandboxes WHERE id = $1",
            sandbox.as_str()
        );
        Ok(moving.fetch_optional(&self.db).await?.unwrap_or(false))
    }

    /// Takes or extends the turn at a sandbox. Gives false while another holds it.
    pub async fn hold_turn(
        &self,
        sandbox: &SandboxId,
        holder: Uuid,
        time: Duration,
    ) -> Result<bool, StoreError> {
        let hold = sqlx::query!(
            "INSERT INTO turns
             SELECT $1, $2, now() + make_interval(secs => $3) WHERE commit_durably(false)
             ON CONFLICT (sandbox) DO UPDATE SET holder = $2, held_until = excluded.held_until
             WHERE turns.holder = $2 OR turns.held_until < now()",
            sandbox.as_str(),
            holder,
            time.as_secs_f64(),
        );
        Ok(hold.execute(&self.db).await?.rows_affected() == 1)
    }

    pub async fn end_turn(&self, sandbox: &SandboxId, holder: Uuid) -> Result<(), StoreError> {
        let delete = sqlx::query!(
            "DELETE FROM turns WHERE sandbox = $1 AND holder = $2 AND commit_durably(false)",
            sandbox.as_str(),
            holder,
        );
        delete.execute(&self.db).await?;
        Ok(())
    }

    /// Those whose holder died.
    pub async fn prune_turns(&self) -> Result<(), StoreError> {
        let delete = sqlx::query!("DELETE FROM turns WHERE held_until < now()");
        delete.execute(&self.db).await?;
        Ok(())
    }
}
