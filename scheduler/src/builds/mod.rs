//! Building templates.
//!
//! A build is a client of ordinary sandboxes, so the team's policy, the gateway and the audit trail
//! apply to its steps. It lives in one task, under a lease: if that task dies, the build has failed.

pub(crate) mod archive;
mod builder;
mod built_in;
mod copy;
mod dockerfile;
mod finish;
mod flatten;
mod image;
mod log;
mod recipe;
mod startup;
mod tags;
mod uploads;
mod word;
mod workshop;

use std::ops::RangeInclusive;
use std::time::Duration;

use berth_model::template::DEFAULT_TAG;
use berth_model::{Caller, Permission, Resources, TeamId, audit, limits};
use berth_store::BuildFilter;
pub use berth_store::{Build, BuildId, BuildLevel, BuildLine, BuildProgress, BuildStatus};
use serde_json::json;

use self::builder::Builder;
use self::log::Log;
pub use self::recipe::{Action, Base, Dialect, Login, Recipe, Source, Step, Transfer};
pub use self::tags::Tagged;
pub use self::uploads::Uploader;
pub use self::word::Word;
pub(crate) use self::workshop::BUILD_LABEL;
use crate::{Error, ErrorKind, Scheduler, now, templates};

const MAX_BUILDS_AT_ONCE: u32 = 16;
const MAX_BUILD_TIME: Duration = Duration::from_secs(3600);
/// Between asking for a build and starting it, which is when a client uploads.
const START_WAIT: Duration = Duration::from_secs(2 * 3600);
const LEASE: Duration = Duration::from_secs(30);
const MAX_LINES_AT_ONCE: u32 = 1000;
const MAX_BUILDS_LISTED: u32 = 100;
const DISK_MIB: RangeInclusive<u32> = 1 << 10..=100 << 10;
const BUILDS_KEPT: Duration = Duration::from_secs(30 * 24 * 3600);
const SWEEP_EVERY: Duration = Duration::from_secs(5);
const PRUNE_EVERY: Duration = Duration::from_secs(600);

#[derive(Clone, Debug, Default)]
pub struct NewBuild {
    /// `NAME` or `NAME:TAG`.
    pub name: String,
    pub tags: Vec<String>,
    pub cpus: Option<u32>,
    pub memory_mib: Option<u32>,
    pub disk_mib: Option<u32>,
}

impl Scheduler {
    /// Gives a build that waits for `start_build`.
    pub async fn request_build(&self, caller: &Caller, new: NewBuild) -> Result<Build, Error> {
        self.require(caller, Permission::Templates).await?;
        let reference = templates::new_name(&new.name)?;
        let mut tags = tags::checked(reference.tag.iter().chain(&new.tags))?;
        if tags.is_empty() {
            tags.push(DEFAULT_TAG.to_owned());
        }
        let usual = Resources::default();
        let resources = Resources {
            cpus: new.cpus.unwrap_or(usual.cpus),
            memory_mib: new.memory_mib.unwrap_or(usual.memory_mib),
            disk_mib: new.disk_mib.unwrap_or(usual.disk_mib),
        };
        limits::check_range("the disk in MiB", resources.disk_mib, DISK_MIB)?;
        limits::check_resources(resources)?;
        let store = self.store();
        let id = store.register_build(caller, &reference.name, &tags, resources, START_WAIT);
        self.build(caller, &id.await?.to_string()).await
    }

    /// Answers once the build is under way.
    pub async fn start_build(
        &self,
        caller: &Caller,
        id: &str,
        recipe: Recipe,
    ) -> Result<Build, Error> {
        self.require(caller, Permission::Templates).await?;
        recipe.check()?;
        let (mut build, caller) = (self.build(caller, id).await?, caller.clone());
        if build.status != BuildStatus::Waiting {
            let message = format!("build {} has already been started", build.id);
            return Err(Error::new(ErrorKind::Conflict, message));
        }
        self.operation(caller.team, |scheduler| async move {
            let event = event("template.build", &caller, &build, &recipe);
            let store = scheduler.store();
            let start = store.start_build(caller.team, build.id, MAX_BUILDS_AT_ONCE, LEASE, &event);
            if !start.await? {
                let message =
                    format!("the team runs {MAX_BUILDS_AT_ONCE} builds; wait for one to end");
                return Err(Error::new(ErrorKind::Exhausted, message));
            }
            build.status = BuildStatus::Building;
            scheduler.until_shutdown(scheduler.clone().run_build(caller, build.clone(), recipe));
            Ok(build)
        })
        .await
    }

    pub async fn build(&self, caller: &Caller, id: &str) -> Result<Build, Error> {
        let found = match id.parse() {
            Ok(id) => (self
                .store()
                .builds(caller.team, BuildFilter::Id(id), 1)
                .await?)
                .pop(),
            Err(_) => None,
        };
        found.ok_or_else(|| {
            let message = format!("build {} was not found", limits::quoted(id));
            Error::new(ErrorKind::NotFound, message)
        })
    }

    /// The newest first, of one template or of all.
    pub async fn builds(&self, caller: &Caller, name: Option<&str>) -> Result<Vec<Build>, Error> {
        let reference = name.map(templates::reference).transpose()?;
        let filter = reference
            .as_ref()
            .map_or(BuildFilter::All, BuildFilter::Template);
        let builds = self.store().builds(caller.team, filter, MAX_BUILDS_LISTED);
        Ok(builds.await?)
    }

    /// Lines from the number `first`. The log of a build that had ended when it was read is whole.
    pub async fn build_log(
        &self,
        build: &Build,
        first: u32,
        limit: Option<u32>,
    ) -> Result<Vec<BuildLine>, Error> {
        let limit = limit.map_or(MAX_LINES_AT_ONCE, |limit| limit.min(MAX_LINES_AT_ONCE));
        Ok(self.store().build_log(build.id, first, limit).await?)
    }

    /// Frees the storage that only cached steps, images and uploads take.
    pub async fn clear_build_cache(&self, caller: &Caller) -> Result<(), Error> {
        self.require(caller, Permission::Templates).await?;
        self.store().clear_build_cache(caller.team).await?;
        let event = audit::Event::new("template.prune", &caller.actor, json!({}));
        Ok(self.store().record(caller.team, &event).await?)
    }

    async fn run_build(self, caller: Caller, build: Build, recipe: Recipe) {
        let log = Log::new(self.clone(), build.id);
        let builder = Builder::new(&self, &caller, &build, &recipe, &log);
        let outcome = tokio::select! {
            outcome = builder.run() => outcome,
            () = log.report_while_wanted() => Err(Error::invalid("the build was given up")),
            () = tokio::time::sleep(MAX_BUILD_TIME) => {
                let minutes = MAX_BUILD_TIME.as_secs() / 60;
                Err(Error::invalid(format!("the build was not done after {minutes} minutes")))
            }
        };
        self.close_workshops(caller.team, build.id).await;
        let (store, event) = (
            self.store(),
            event("template.built", &caller, &build, &recipe),
        );
        let completed = async {
            let product = outcome?;
            log.report().await?;
            Ok::<_, Error>((store.complete_build(caller.team, &build, &product, &event)).await?)
        };
        let Err(error) = completed.await else {
            return;
        };
        let recorded = async {
            let failure = log.say(BuildLevel::Error, &error.message);
            log.report().await?;
            store.fail_build(build.id, &log.step(), &failure).await?;
            let event = event.with_outcome("failed");
            Ok::<_, Error>(store.record(caller.team, &event).await?)
        };
        if let Err(error) = recorded.await {
            tracing::warn!(build = %build.id, %error, "leaving a build to run out of its lease");
        }
    }

    pub(crate) fn start_build_upkeep(&self) {
        self.every(SWEEP_EVERY, "end interrupted builds", Self::sweep_builds);
        self.every(PRUNE_EVERY, "prune builds", |scheduler| async move {
            scheduler.store().prune_builds(now() - BUILDS_KEPT).await?;
            scheduler.store().prune_build_cache().await?;
            scheduler.prune_uploads().await
        });
    }

    async fn sweep_builds(self) -> Result<(), Error> {
        for (team, build) in self.store().fail_silent_builds().await? {
            self.close_workshops(team, build).await;
        }
        Ok(())
    }

    /// What this misses ends at its own deadline.
    async fn close_workshops(&self, team: TeamId, build: BuildId) {
        if let Err(error) = workshop::close_all(self, team, build).await {
            tracing::warn!(%build, %error, "cannot end a build's sandbox");
        }
    }
}

fn event(kind: &str, caller: &Caller, build: &Build, recipe: &Recipe) -> audit::Event {
    let detail = json!({
        "build": build.id,
        "template": build.name,
        "tags": build.tags,
        "from": recipe.base.name(),
    });
    audit::Event::new(kind, &caller.actor, detail)
}
