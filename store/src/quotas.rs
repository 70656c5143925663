//! Teams' quotas, and the count of their requests. Triggers enforce all but the rate.

use berth_model::TeamId;
use berth_model::audit::Event;
use berth_model::quota::{InUse, Quota};
use tokio::sync::{Semaphore, SemaphorePermit};

use crate::database::CONNECTION_WAIT;
use crate::error::number;
use crate::{Store, StoreError, audit};

/// A count lasts for a second from its first request.
const COUNT_SCRIPT: &str = "local count = redis.call('INCR', KEYS[1])
    if count == 1 then redis.call('PEXPIRE', KEYS[1], 1000) end
    return count";

const LANES: usize = 64;
const LANE_WIDTH: usize = 4;

/// A team's creates wait for each other at its quota. Most do so here, where they hold none of
/// the connections that other teams need.
pub(crate) struct Lanes([Semaphore; LANES]);

impl Lanes {
    pub(crate) fn new() -> Self {
        Self(std::array::from_fn(|_| Semaphore::new(LANE_WIDTH)))
    }

    pub(crate) async fn enter(&self, team: TeamId) -> Result<SemaphorePermit<'_>, StoreError> {
        let lane = &self.0[usize::from(team.0.as_bytes()[15]) % LANES];
        let entered = tokio::time::timeout(CONNECTION_WAIT, lane.acquire()).await;
        let permit = entered.ok().and_then(Result::ok);
        Ok(permit.ok_or(sqlx::Error::PoolTimedOut)?)
    }
}

impl Store {
    pub async fn quota(&self, team: TeamId) -> Result<Quota, StoreError> {
        let row = sqlx::query!(
            "SELECT sandboxes, cpus, memory_mib, stored_mib, requests_per_second
             FROM quotas WHERE team = $1",
            team.0,
        );
        let Some(row) = row.fetch_optional(&self.db).await? else {
            return Ok(Quota::default());
        };
        let limit = |value: Option<i64>| value.map(number).transpose();
        Ok(Quota {
            sandboxes: limit(row.sandboxes)?,
            cpus: limit(row.cpus)?,
            memory_mib: limit(row.memory_mib)?,
            stored_mib: limit(row.stored_mib)?,
            requests_per_second: limit(row.requests_per_second)?,
        })
    }

    pub async fn set_quota(
        &self,
        team: TeamId,
        quota: Quota,
        event: &Event,
    ) -> Result<(), StoreError> {
        let mut transaction = self.db.begin().await?;
        let upsert = sqlx::query!(
            "INSERT INTO quotas VALUES ($1, $2, $3, $4, $5, $6)
             ON CONFLICT (team) DO UPDATE SET sandboxes = $2, cpus = $3, memory_mib = $4,
                 stored_mib = $5, requests_per_second = $6",
            team.0,
            quota.sandboxes.map(i64::from),
            quota.cpus.map(i64::from),
            quota.memory_mib.map(i64::from),
            quota.stored_mib.map(i64::from),
            quota.requests_per_second.map(i64::from),
        );
        upsert.execute(&mut *transaction).await?;
        audit::record(&mut *transaction, team, event).await?;
        Ok(transaction.commit().await?)
    }

    pub async fn in_use(&self, team: TeamId) -> Result<InUse, StoreError> {
        let sums = sqlx::query!(
            "SELECT sum(sandboxes)::bigint AS sandboxes, sum(cpus)::bigint AS cpus,
                 sum(memory_mib)::bigint AS memory_mib,
                 ceil(sum(stored_bytes) / 1048576)::bigint AS stored_mib
             FROM use_changes WHERE team = $1",
            team.0,
        );
        let sums = sums.fetch_one(&self.db).await?;
        let amount = |sum: Option<i64>| number(sum.unwrap_or(0));
        Ok(InUse {
            sandboxes: amount(sums.sandboxes)?,
            cpus: amount(sums.cpus)?,
            memory_mib: amount(sums.memory_mib)?,
            stored_mib: amount(sums.stored_mib)?,
        })
    }

    /// Counts a request on all replicas together. Gives this second's count, or `None` without
    /// Redis.
    pub async fn count_request(&self, counter: &str) -> Option<u32> {
        let key = self.hints.key(format_args!("requests:{counter}"));
        let mut command = redis::cmd("EVAL");
        self.hints
            .ask(command.arg(COUNT_SCRIPT).arg(1).arg(key))
            .await
    }
}
