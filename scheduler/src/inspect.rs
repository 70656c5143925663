//! Looking at sandboxes without changing them.

use berth_model::{Caller, Sandbox, SandboxFilter, State, limits};
use berth_proto::host::{LogLine, LogsRequest, MetricsRequest};
use berth_store::{Overview, SandboxKey};

use crate::fleet::{self, CALL_WAIT};
use crate::types::time_token;
use crate::{Error, Metrics, Page, PageRequest, Scheduler};

/// No longer than an ended sandbox is remembered, since its row is what counts it.
const OVERVIEW_HOURS: i32 = 24;
const MAX_SEARCH_BYTES: usize = 255;

impl Scheduler {
    /// For a sandbox that has ended, the error says why.
    pub async fn get(&self, caller: &Caller, id_or_name: &str) -> Result<Sandbox, Error> {
        let sandbox = self.find(caller, id_or_name).await?;
        match sandbox.state() {
            State::Ended => Err(Error::not_running(&sandbox)),
            State::Starting | State::Running | State::Paused => Ok(sandbox),
        }
    }

    /// One of the caller's team, in any state.
    pub async fn find(&self, caller: &Caller, id_or_name: &str) -> Result<Sandbox, Error> {
        let found = if let Ok(id) = id_or_name.parse() {
            self.store().sandbox(caller.team, &id).await?
        } else if limits::check_sandbox_name(id_or_name).is_ok() {
            self.store().sandbox_named(caller.team, id_or_name).await?
        } else {
            None
        };
        found.ok_or_else(|| Error::no_sandbox(id_or_name))
    }

    pub async fn list(
        &self,
        caller: &Caller,
        filter: SandboxFilter,
        page: PageRequest,
    ) -> Result<Page<Sandbox>, Error> {
        let limit = page.checked_limit()?;
        limits::check_pairs(&filter.metadata, &limits::METADATA)?;
        if let Some(template) = &filter.template {
            limits::check_text("the template", template, limits::MAX_TEMPLATE_NAME_BYTES)?;
        }
        if let Some(search) = &filter.search {
            limits::check_text("the search", search, MAX_SEARCH_BYTES)?;
        }
        let after = page
            .after()?
            .map(|(started_at, id)| SandboxKey { started_at, id });

        let store = self.store();
        let items = store.sandboxes(caller.team, &filter, after.as_ref(), limit + 1);
        Ok(Page::of(items.await?, limit, |last| {
            time_token(last.started_at, &last.id)
        }))
    }

    pub async fn overview(&self, caller: &Caller) -> Result<Overview, Error> {
        Ok(self.store().overview(caller.team, OVERVIEW_HOURS).await?)
    }

    /// A sandbox that is paused or still starting has no samples.
    pub async fn metrics(&self, caller: &Caller, id_or_name: &str) -> Result<Metrics, Error> {
        let sandbox = self.get(caller, id_or_name).await?;
        let mut samples = Vec::new();
        if sandbox.state() == State::Running {
            let request = MetricsRequest {
                sandbox: fleet::current(&sandbox),
            };
            let mut host = self.host_client(sandbox.host).await?;
            samples = match fleet::within(CALL_WAIT, host.metrics(request)).await {
                Ok(answer) => answer.samples,
                Err(error) => return Err(self.explain(sandbox.team, &sandbox.id, error).await),
            };
        }
        let resources = sandbox.resources;
        Ok(Metrics { resources, samples })
    }

    /// The host keeps them, for as long as it has the sandbox.
    pub async fn logs(
        &self,
        caller: &Caller,
        id_or_name: &str,
        since_unix_ms: i64,
    ) -> Result<Vec<LogLine>, Error> {
        let sandbox = self.find(caller, id_or_name).await?;
        let request = LogsRequest {
            sandbox: fleet::current(&sandbox),
            since_unix_ms,
        };
        let mut host = self.host_client(sandbox.host).await?;
        match fleet::within(CALL_WAIT, host.logs(request)).await {
            Ok(answer) => Ok(answer.lines),
            Err(error) => Err(self.explain(sandbox.team, &sandbox.id, error).await),
        }
    }
}
