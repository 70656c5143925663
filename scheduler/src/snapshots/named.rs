//! Snapshots that users take and keep. Each is a template.

use berth_model::template::{DEFAULT_TAG, Defaults, Reference, Version};
use berth_model::{Caller, Permission, Sandbox, audit, limits};
use berth_store::{NewVersion, VersionFilter};
use serde_json::json;

use super::Capture;
use crate::types::time_token;
use crate::{Error, Page, PageRequest, Scheduler, templates};

#[derive(Clone, Debug, Default)]
pub struct SnapshotFilter {
    /// The ID of the sandbox that they were taken of.
    pub sandbox: Option<String>,
    pub name: Option<String>,
}

impl Scheduler {
    /// The sandbox runs on. A name that is in use moves to the new snapshot.
    pub async fn snapshot(
        &self,
        caller: &Caller,
        id_or_name: &str,
        name: Option<&str>,
        memory: bool,
    ) -> Result<Version, Error> {
        self.require(caller, Permission::Sandboxes).await?;
        // A name may be a template's, whose next sandboxes would then run this one's code.
        if name.is_some() {
            self.require(caller, Permission::Templates).await?;
        }
        let name = name.map(templates::new_name).transpose()?;
        let (source, actor) = (self.get(caller, id_or_name).await?, caller.actor.clone());
        self.operation(source.team, |scheduler| async move {
            let defaults = scheduler.defaults_of(&source).await?;
            let taken = scheduler
                .take_snapshot(
                    &source,
                    Capture {
                        memory,
                        freeze: false,
                    },
                )
                .await?;
            let version = NewVersion {
                name: name.as_ref().map(|name| name.name.as_str()),
                tag: name.as_ref().map_or(DEFAULT_TAG, Reference::tag_or_default),
                snapshot: taken.id,
                defaults: &defaults,
                source_sandbox: Some(&source.id),
            };
            let detail = json!({
                "snapshot": taken.id,
                "name": version.name,
                "tag": version.tag,
                "memory": memory,
                "bytes_stored": taken.bytes_stored,
            });
            let event = audit::Event::new("snapshot.create", &actor, detail).of_sandbox(&source.id);
            let saved = scheduler
                .store()
                .save_version(source.team, &version, &event)
                .await;
            scheduler.release(source.team, taken.id).await;
            scheduler
                .version(source.team, &format!("{}:{}", saved?, version.tag))
                .await
        })
        .await
    }

    /// The newest first.
    pub async fn snapshots(
        &self,
        caller: &Caller,
        filter: SnapshotFilter,
        page: PageRequest,
    ) -> Result<Page<Version>, Error> {
        let limit = page.checked_limit()?;
        let reference = filter
            .name
            .as_deref()
            .map(templates::reference)
            .transpose()?;
        if let Some(sandbox) = &filter.sandbox {
            limits::check_label("the sandbox's ID", sandbox, limits::MAX_NAME_BYTES)?;
        }
        let filter = VersionFilter {
            reference: reference.as_ref(),
            only_snapshots: true,
            source_sandbox: filter.sandbox.as_deref(),
            after: page.after()?,
        };
        let items = self
            .store()
            .versions(Some(caller.team), &filter, limit + 1)
            .await?;
        Ok(Page::of(items, limit, |last| {
            time_token(last.created_at, last.snapshot)
        }))
    }

    /// What sandboxes made from a snapshot of this one start with.
    pub(super) async fn defaults_of(&self, sandbox: &Sandbox) -> Result<Defaults, Error> {
        Ok(Defaults {
            resources: sandbox.resources,
            user: sandbox.settings.default_user.clone(),
            workdir: sandbox.settings.default_workdir.clone(),
            env: self.store().sandbox_env(sandbox.team, &sandbox.id).await?,
            min_isolation: sandbox.settings.min_isolation,
            ..Defaults::default()
        })
    }
}
