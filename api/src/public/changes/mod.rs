//! The changes in a sandbox's copy of a user's folder: showing them, handing them out to be applied,
//! and recording what came of that. Only the client can write the folder.

pub(crate) mod fuzz;
mod git;
mod runs_later;
pub(crate) mod views;

use std::collections::BTreeSet;
use std::time::Duration;

use berth_model::Caller;
use berth_model::limits::{check_text, quoted};
use berth_proto::changes::BASELINE;
use berth_scheduler::{ChangesEvent, Error};
use futures::stream;
use serde::Deserialize;
use serde_json::json;
use utoipa::ToSchema;

use self::git::{Change, Listing, Side};
use self::views::Changes;
use super::{Api, ApiError, ErrorCode, Result, files};
use crate::guest::Guest;

/// Old and new contents together.
const MAX_CONTENT_BYTES: u64 = 64 << 20;
const MAX_CHOSEN_PATHS: usize = 1000;
const MAX_BRANCH_BYTES: usize = 255;
const LIST_WAIT: Duration = Duration::from_secs(280);

/// Which changes. A path is a file or a folder, from the top of the copy.
#[derive(Default, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Selection {
    /// Only these. The default is all.
    pub paths: Vec<String>,
    pub exclude: Vec<String>,
    /// The commits made in the copy, in place of its files as they are now.
    pub commits: bool,
    /// Also the changes that were applied before.
    pub all: bool,
    /// Fails unless the changes are still those that had this ID.
    pub id: Option<String>,
}

/// What a client did with the changes that it was handed.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct Report {
    /// Of those changes.
    id: String,
    outcome: Outcome,
    /// The branch that took the commits.
    branch: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
#[schema(as = ApplyOutcome)]
enum Outcome {
    Applied,
    Conflict,
    Failed,
}

impl Selection {
    fn holds(&self, change: &Change) -> bool {
        let lies_in = |side: &Side, folder: &String| {
            let folder = folder.trim_start_matches("./").trim_end_matches('/');
            let rest = side.path.strip_prefix(folder.as_bytes());
            matches!(folder, "" | ".") || matches!(rest, Some([] | [b'/', ..]))
        };
        let touches = |folder| change.sides().any(|side| lies_in(side, folder));
        (self.paths.is_empty() || self.paths.iter().any(touches))
            && !self.exclude.iter().any(touches)
    }

    async fn fetch(&self, guest: &Guest) -> Result<Listing> {
        if self.paths.len() + self.exclude.len() > MAX_CHOSEN_PATHS {
            let message = format!("at most {MAX_CHOSEN_PATHS} paths can be chosen or excluded");
            return Err(ApiError::invalid(message));
        }
        files::stat(guest, BASELINE.into()).await.map_err(no_copy)?;
        let what = match (self.commits, self.all) {
            (true, _) => "commits",
            (false, true) => "all",
            (false, false) => "files",
        };
        promptly(async {
            let mut listing = git::list(guest, &[what], |change| self.holds(change)).await?;
            git::read(guest, &mut listing, MAX_CONTENT_BYTES).await?;
            Ok(listing)
        })
        .await
    }

    async fn view(&self, listing: Listing, with_contents: bool) -> Result<Changes> {
        let view = tokio::task::spawn_blocking(move || Changes::new(listing, with_contents));
        let changes = view.await.map_err(Error::internal)?;
        if self.id.as_ref().is_some_and(|id| *id != changes.id) {
            let message = "the changes are no longer those that were reviewed; review them again";
            return Err(ApiError::new(ErrorCode::Conflict, message));
        }
        Ok(changes)
    }
}

impl Api {
    pub async fn changes(&self, caller: &Caller, sandbox: &str, of: &Selection) -> Result<Changes> {
        let guest = self.enter(caller, sandbox, "").await?;
        let changes = of.view(of.fetch(&guest).await?, false).await?;
        self.record(caller, &guest, "changes.read", "ok", &changes)
            .await?;
        Ok(changes)
    }

    /// With their contents, and only if every one may be applied.
    pub async fn take_changes(
        &self,
        caller: &Caller,
        sandbox: &str,
        of: &Selection,
    ) -> Result<Changes> {
        let guest = self.enter(caller, sandbox, "").await?;
        let listing = of.fetch(&guest).await?;
        let entries = index_entries(&listing.changes);
        let changes = of.view(listing, true).await?;
        let refusal = refusal(&changes);
        let outcome = if refusal.is_some() { "denied" } else { "ok" };
        self.record(caller, &guest, "changes.take", outcome, &changes)
            .await?;
        if let Some(refusal) = refusal {
            return Err(refusal);
        }
        if !entries.is_empty() {
            let path = format!("{BASELINE}/taken/{}", changes.id);
            files::write(&guest, path, None, stream::iter([Ok(entries.into())])).await?;
        }
        Ok(changes)
    }

    pub async fn report_apply(&self, caller: &Caller, sandbox: &str, report: Report) -> Result<()> {
        if report.id.len() != 40 || !report.id.bytes().all(|byte| byte.is_ascii_hexdigit()) {
            return Err(ApiError::invalid("the ID of changes has 40 hex digits"));
        }
        let branch = report.branch.as_deref();
        check_text("the branch", branch.unwrap_or_default(), MAX_BRANCH_BYTES)?;
        let guest = self.enter(caller, sandbox, "").await?;
        let event = ChangesEvent {
            kind: "changes.apply",
            outcome: match report.outcome {
                Outcome::Applied => "ok",
                Outcome::Conflict => "conflict",
                Outcome::Failed => "failed",
            },
            detail: json!({ "id": report.id, "branch": branch, "reported_by": "client" }),
            paths: Vec::new(),
        };
        self.scheduler
            .record_changes(caller, guest.route(), event)
            .await?;
        if report.outcome == Outcome::Applied && branch.is_none() {
            promptly(git::list(&guest, &["advance", &report.id], |_| false)).await?;
        }
        Ok(())
    }

    async fn record(
        &self,
        caller: &Caller,
        guest: &Guest,
        kind: &'static str,
        outcome: &'static str,
        changes: &Changes,
    ) -> Result<()> {
        let paths = changes
            .all()
            .flat_map(|file| file.old_path.iter().chain([&file.path]));
        let event = ChangesEvent {
            kind,
            outcome,
            detail: json!({ "id": changes.id, "reported_by": "guest" }),
            paths: BTreeSet::from_iter(paths).into_iter().cloned().collect(),
        };
        Ok(self
            .scheduler
            .record_changes(caller, guest.route(), event)
            .await?)
    }
}

fn refusal(changes: &Changes) -> Option<ApiError> {
    let mut refused = changes
        .all()
        .filter_map(|file| Some((&file.path, file.refusal?)));
    let (path, why) = refused.next()?;
    let others = match refused.count() {
        0 => String::new(),
        count => format!(" (and {count} more)"),
    };
    Some(ApiError::invalid(format!(
        "{} cannot be applied{others}: {why}; exclude it, or have it changed in the sandbox",
        quoted(path)
    )))
}

/// For `git update-index --index-info`, with which the baseline follows what was applied.
fn index_entries(changes: &[Change]) -> Vec<u8> {
    let entry = |mode: &str, side: &Side| {
        [
            format!("{mode} {}\t", side.object).as_bytes(),
            &side.path,
            b"\0",
        ]
        .concat()
    };
    let removed = changes.iter().flat_map(|change| &change.old);
    let added = changes.iter().flat_map(|change| &change.new);
    let removals = removed.flat_map(|side| entry("0", side));
    removals
        .chain(added.flat_map(|side| entry(&side.mode, side)))
        .collect()
}

fn no_copy(error: ApiError) -> ApiError {
    let message = "this sandbox holds no copy of a folder; `berth run` makes one";
    match error.code {
        ErrorCode::NotFound => ApiError::new(ErrorCode::NotFound, message),
        _ => error,
    }
}

async fn promptly<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::time::timeout(LIST_WAIT, work).await.map_err(|_| {
        let message = format!("git in the sandbox did not finish within {LIST_WAIT:?}");
        ApiError::new(ErrorCode::GuestFailed, message)
    })?
}
