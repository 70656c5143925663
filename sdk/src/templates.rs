//! Templates, and the builds that make them.

use std::collections::BTreeMap;
use std::time::Duration;

use chrono::{DateTime, Utc};
use reqwest::Method;
use serde::{Deserialize, Serialize};
use tokio::io::AsyncRead;

use crate::client::Page;
use crate::files::streamed;
use crate::{Client, Result};

/// A build whose steps are all cached ends within moments.
const FIRST_POLL: Duration = Duration::from_millis(10);
const SLOWEST_POLL: Duration = Duration::from_millis(250);

/// One tag of a template.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Template {
    /// What to create a sandbox from.
    pub id: String,
    /// `None` for a snapshot that was given no name.
    pub name: Option<String>,
    /// The tag.
    pub tag: String,
    /// The build that made it, or `None` for a snapshot of a sandbox.
    pub build: Option<String>,
    /// Its sandboxes' CPU limit.
    pub cpus: u32,
    /// Its sandboxes' memory limit.
    pub memory_mib: u32,
    /// When the tag was set.
    pub created_at: DateTime<Utc>,
}

/// A request to build a template.
#[derive(Clone, Default, Serialize)]
pub struct NewBuild {
    /// `NAME` or `NAME:TAG`.
    pub name: String,
    /// The Dockerfile's text.
    pub dockerfile: String,
    /// The digest given to [`Client::upload_context`].
    pub context: Option<String>,
    /// More tags.
    pub tags: Vec<String>,
    /// Values for `ARG`.
    pub args: BTreeMap<String, String>,
    /// The CPU limit of the build and of the template's sandboxes.
    pub cpus: Option<u32>,
    /// Their memory limit.
    pub memory_mib: Option<u32>,
    /// Their writable disk, which also holds what the steps wrote.
    pub disk_mib: Option<u32>,
    /// In place of `ENTRYPOINT` and `CMD`. Empty means none.
    pub start_command: Option<String>,
    /// In place of `HEALTHCHECK`. Empty means none.
    pub ready_command: Option<String>,
    /// Runs every step, cached or not.
    pub no_cache: bool,
    /// For the image that `FROM` names.
    pub registry_login: Option<RegistryLogin>,
}

/// An account at a container registry.
#[derive(Clone, Serialize)]
pub struct RegistryLogin {
    /// The account's name.
    pub username: String,
    /// Its password or token.
    pub password: String,
}

/// A build, as it was when it was read.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Build {
    /// The build's ID.
    pub id: String,
    /// The template's name.
    pub name: String,
    /// The tags that it sets once it is ready.
    pub tags: Vec<String>,
    /// `waiting`, `building`, `ready` or `error`.
    pub status: String,
    /// Why it failed.
    pub error: Option<String>,
    /// When it was asked for.
    pub created_at: DateTime<Utc>,
    /// How far it has come.
    pub progress: BuildProgress,
    /// The part of the log that was asked for.
    #[serde(skip_serializing)]
    pub log: Vec<BuildLine>,
}

/// How far a build has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct BuildProgress {
    /// The number of its steps.
    pub steps: u64,
    /// Those that have run or were cached.
    pub steps_done: u64,
    /// The size of the image that it pulls, or 0.
    pub image_bytes: u64,
    /// How much of that has arrived.
    pub bytes_pulled: u64,
}

/// A line of a build's log. Its text may come from the build's commands.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct BuildLine {
    /// When it was written.
    pub time: DateTime<Utc>,
    /// `info`, `warn` or `error`.
    pub level: String,
    /// `base`, a step's number from 1, or `finalize`.
    pub step: String,
    /// The text.
    pub message: String,
}

impl Client {
    /// Every tag of every template of the team, the newest first.
    pub async fn templates(&self) -> Result<Vec<Template>> {
        let call = self.call(Method::GET, &["templates"])?;
        call.json().await.map(|page: Page<_>| page.items)
    }

    /// Removes one tag, or without a tag the whole template.
    pub async fn remove_template(&self, name: &str) -> Result<()> {
        let call = self.call(Method::DELETE, &["templates", name])?;
        call.done().await
    }

    /// Makes `tags` stand for what `name` stands for, and gives every tag of that template.
    pub async fn tag_template(&self, name: &str, tags: &[String]) -> Result<Vec<Template>> {
        let call = self.call(Method::POST, &["templates", name, "tags"])?;
        let answer = call.json_body(&serde_json::json!({ "tags": tags })).json();
        answer.await.map(|page: Page<_>| page.items)
    }

    /// Forgets the team's cached steps, images and uploads. Templates are untouched.
    pub async fn clear_build_cache(&self) -> Result<()> {
        self.call(Method::DELETE, &["build-cache"])?.done().await
    }

    /// Whether files have been uploaded under this digest.
    pub async fn has_context(&self, digest: &str) -> Result<bool> {
        match self.call(Method::GET, &["contexts", digest])?.done().await {
            Err(error) if error.is_not_found() => Ok(false),
            outcome => outcome.map(|()| true),
        }
    }

    /// Uploads the files that a build copies, as a tar that may be gzipped.
    pub async fn upload_context(
        &self,
        digest: &str,
        archive: impl AsyncRead + Send + 'static,
    ) -> Result<()> {
        let call = self.call(Method::PUT, &["contexts", digest])?;
        let call = call.raw_body(streamed(archive));
        call.without_deadline().done().await
    }

    /// Starts a build, which goes on without the caller.
    pub async fn start_build(&self, new: &NewBuild) -> Result<Build> {
        let call = self.call(Method::POST, &["builds"])?;
        call.json_body(new).json().await
    }

    /// Starts building the team's copy of a built-in template, or gives the build under way.
    pub async fn build_built_in(&self, name: &str, no_cache: bool) -> Result<Build> {
        let call = self.call(Method::POST, &["templates", name, "build"])?;
        call.json_body(&serde_json::json!({ "no_cache": no_cache }))
            .json()
            .await
    }

    /// The newest 100 builds without their logs, of one template or of all.
    pub async fn builds(&self, template: Option<&str>) -> Result<Vec<Build>> {
        let call = self.call(Method::GET, &["builds"])?;
        let answer = call.query(&[("template", template)]).json();
        answer.await.map(|page: Page<_>| page.items)
    }

    /// Reads a build, with up to 1000 lines of its log after the first `skip`.
    pub async fn build(&self, id: &str, skip: usize) -> Result<Build> {
        let call = self.call(Method::GET, &["builds", id])?;
        call.query(&[("skip", skip)]).json().await
    }

    /// Shows the build again and again, each time with the new lines of its log, and gives it once
    /// it is ready or has failed.
    pub async fn follow_build(&self, id: &str, mut show: impl FnMut(&Build)) -> Result<Build> {
        let (mut shown, mut pause) = (0, FIRST_POLL);
        loop {
            let build = self.build(id, shown).await?;
            show(&build);
            shown += build.log.len();
            match (build.status.as_str(), build.log.is_empty()) {
                ("ready" | "error", true) => return Ok(build),
                (_, true) => {
                    tokio::time::sleep(pause).await;
                    pause = SLOWEST_POLL.min(pause * 3 / 2);
                }
                (_, false) => {}
            }
        }
    }
}
