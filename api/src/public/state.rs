//! Keeping a sandbox's state: pause, resume, fork and snapshot.

use berth_model::Caller;
use berth_model::limits::timeout_from_seconds;
use berth_scheduler::Resume;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{Api, ApiError, Result, views};

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct PauseSandbox {
    /// Keeps its files but not its memory and processes, so that it boots when resumed.
    #[serde(default)]
    pub files_only: bool,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct ResumeSandbox {
    /// The least that it lives from now. The default is 300.
    #[schema(minimum = 0)]
    pub timeout_seconds: Option<i64>,
    /// Boots from its files and leaves its memory behind.
    #[serde(default)]
    pub files_only: bool,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct ForkSandbox {
    /// The default is 1.
    #[schema(minimum = 1)]
    pub count: Option<u32>,
    /// How long each lives. The default is 300.
    #[schema(minimum = 1)]
    pub timeout_seconds: Option<i64>,
}

/// Each fork starts or fails on its own.
#[derive(Default, Serialize, ToSchema)]
pub(crate) struct Forks {
    pub sandboxes: Vec<views::Sandbox>,
    /// One for each fork that did not start.
    pub errors: Vec<ApiError>,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct CreateSnapshot {
    /// `NAME` or `NAME:TAG`. One that is in use moves to the new snapshot.
    pub name: Option<String>,
    /// Leaves memory and processes out, so that sandboxes boot from it.
    #[serde(default)]
    pub files_only: bool,
}

impl Api {
    pub async fn pause_sandbox(
        &self,
        caller: &Caller,
        sandbox: &str,
        request: PauseSandbox,
    ) -> Result<views::Sandbox> {
        Ok(self
            .scheduler
            .pause(caller, sandbox, !request.files_only)
            .await?
            .into())
    }

    pub async fn resume_sandbox(
        &self,
        caller: &Caller,
        sandbox: &str,
        request: ResumeSandbox,
    ) -> Result<views::Sandbox> {
        let resume = Resume {
            timeout: request
                .timeout_seconds
                .map(timeout_from_seconds)
                .transpose()?,
            cold: request.files_only,
        };
        Ok(self
            .scheduler
            .resume(caller, sandbox, resume)
            .await?
            .sandbox
            .into())
    }

    /// Fails as a whole if no fork started, so that a caller who looks no further is not misled.
    pub async fn fork_sandbox(
        &self,
        caller: &Caller,
        sandbox: &str,
        request: ForkSandbox,
    ) -> Result<Forks> {
        let timeout = request
            .timeout_seconds
            .map(timeout_from_seconds)
            .transpose()?;
        let count = request.count.unwrap_or(1);
        let mut forks = Forks::default();
        for outcome in self.scheduler.fork(caller, sandbox, count, timeout).await? {
            match outcome {
                Ok(sandbox) => forks.sandboxes.push(sandbox.into()),
                Err(error) => forks.errors.push(error.into()),
            }
        }
        if forks.sandboxes.is_empty()
            && let Some(error) = forks.errors.pop()
        {
            return Err(error);
        }
        Ok(forks)
    }

    pub async fn snapshot_sandbox(
        &self,
        caller: &Caller,
        sandbox: &str,
        request: CreateSnapshot,
    ) -> Result<views::Snapshot> {
        let (name, memory) = (request.name.as_deref(), !request.files_only);
        Ok(self
            .scheduler
            .snapshot(caller, sandbox, name, memory)
            .await?
            .into())
    }
}
