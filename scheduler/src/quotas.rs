//! Quotas, rate limits and usage. Postgres itself refuses what would exceed a quota.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use berth_model::audit::Event;
use berth_model::quota::{InUse, Quota, Usage, UsageFilter};
use berth_model::{Caller, Permission, TeamId};
use serde_json::json;

use crate::cache::Cache;
use crate::types::time_token;
use crate::{Error, ErrorKind, Page, PageRequest, Scheduler};

/// The longest that another replica goes on with a rate limit that was changed.
const LIMIT_CACHE_TIME: Duration = Duration::from_secs(5);
const METER_EVERY: Duration = Duration::from_secs(5);
/// The most by which the usage of a team whose use is steady lags behind.
const METER_STEADY_EVERY: Duration = Duration::from_secs(60);
const MAX_USAGE_ROWS: u32 = 1000;

pub(crate) struct Rates {
    limits: Cache<TeamId, Option<u32>>,
    /// This replica's own counts, for when Redis is away.
    counts: Cache<String, Arc<AtomicU32>>,
}

impl Default for Rates {
    fn default() -> Self {
        Self {
            limits: Cache::new(LIMIT_CACHE_TIME),
            counts: Cache::new(Duration::from_secs(1)),
        }
    }
}

impl Rates {
    fn count_here(&self, counter: String) -> u32 {
        let count = self.counts.get(&counter).unwrap_or_else(|| {
            let fresh = Arc::<AtomicU32>::default();
            let ticket = self.counts.ticket();
            self.counts.insert(ticket, counter, fresh.clone());
            fresh
        });
        count.fetch_add(1, Ordering::Relaxed) + 1
    }
}

impl Scheduler {
    pub async fn quota(&self, caller: &Caller) -> Result<(Quota, InUse), Error> {
        let store = self.store();
        Ok(tokio::try_join!(
            store.quota(caller.team),
            store.in_use(caller.team)
        )?)
    }

    /// What the team already uses beyond the new quota goes on.
    pub async fn set_quota(&self, caller: &Caller, quota: Quota) -> Result<(), Error> {
        self.require(caller, Permission::Operate).await?;
        if quota.requests_per_second == Some(0) {
            return Err(Error::invalid("requests_per_second must be 1 or more"));
        }
        let event = Event::new("quota.set", &caller.actor, json!(quota));
        self.store().set_quota(caller.team, quota, &event).await?;
        self.0.rates.limits.remove(&caller.team);
        Ok(())
    }

    /// Counts a request against the team's rate limit. Operators have none, so that they can
    /// always change it.
    pub async fn throttle(&self, caller: &Caller) -> Result<(), Error> {
        if caller.may(Permission::Operate) {
            return Ok(());
        }
        let Some(limit) = self.rate_limit(caller.team).await? else {
            return Ok(());
        };
        // A runaway program must not lock out the people who would stop it.
        let who = caller.person.map_or("programs", |_| "people");
        let counter = format!("{}:{who}", caller.team);
        let count = match self.store().count_request(&counter).await {
            Some(count) => count,
            None => self.0.rates.count_here(counter),
        };
        if count > limit {
            let message = format!("the team's {who} may make {limit} requests a second; try again");
            return Err(Error::new(ErrorKind::Throttled, message));
        }
        Ok(())
    }

    async fn rate_limit(&self, team: TeamId) -> Result<Option<u32>, Error> {
        let limits = &self.0.rates.limits;
        if let Some(limit) = limits.get(&team) {
            return Ok(limit);
        }
        // The flood that a limit is there to stop must not reach Postgres when this runs out.
        let _turn = self.anonymous_turn().await?;
        if let Some(limit) = limits.get(&team) {
            return Ok(limit);
        }
        let ticket = limits.ticket();
        let limit = self.store().quota(team).await?.requests_per_second;
        limits.insert(ticket, team, limit);
        Ok(limit)
    }

    /// Oldest first.
    pub async fn usage(
        &self,
        caller: &Caller,
        filter: UsageFilter,
        page: PageRequest,
    ) -> Result<Page<Usage>, Error> {
        if filter.all_teams {
            self.require(caller, Permission::Operate).await?;
        }
        let limit = page.limit.unwrap_or(MAX_USAGE_ROWS);
        berth_model::limits::check_range("the page's limit", limit, 1..=MAX_USAGE_ROWS)?;
        let store = self.store();
        let rows = store.usage(caller.team, filter, page.after()?, limit + 1);
        Ok(Page::of(rows.await?, limit, |last| {
            time_token(last.start, last.team)
        }))
    }

    pub(crate) fn start_meter(&self) {
        self.every(METER_EVERY, "meter usage", |scheduler| async move {
            Ok(scheduler.store().meter(METER_STEADY_EVERY).await?)
        });
    }
}
