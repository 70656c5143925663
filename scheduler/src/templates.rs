//! What a template's name stands for.

use berth_model::limits::quoted;
use berth_model::template::{BadReference, Defaults, Reference, Version};
use berth_model::{Caller, Permission, SandboxId, SnapshotId, TeamId, audit};
use berth_proto::host::MemoryUse;
use berth_store::VersionFilter;
use serde_json::json;

pub(crate) use berth_model::template::BASE;

use crate::{Error, ErrorKind, Scheduler};

/// What a new sandbox is made from.
pub(crate) struct Template {
    pub id: String,
    pub name: Option<String>,
    /// `None` for `base`, which hosts build for themselves.
    pub snapshot: Option<SnapshotId>,
    pub defaults: Defaults,
    pub memory: MemoryUse,
}

impl Template {
    pub(crate) fn base() -> Self {
        Self {
            id: BASE.to_owned(),
            name: Some(BASE.to_owned()),
            snapshot: None,
            defaults: Defaults::default(),
            memory: MemoryUse::IfPossible,
        }
    }
}

impl From<Version> for Template {
    fn from(version: Version) -> Self {
        Self {
            id: version.template_id,
            name: version.name,
            snapshot: Some(version.snapshot),
            defaults: version.defaults,
            memory: MemoryUse::IfPossible,
        }
    }
}

/// What hosts know a template's content by.
pub(crate) fn origin_name(snapshot: Option<SnapshotId>) -> String {
    snapshot.map_or_else(|| BASE.to_owned(), |snapshot| snapshot.to_string())
}

pub(crate) fn reference(text: &str) -> Result<Reference, Error> {
    text.parse()
        .map_err(|error: BadReference| Error::invalid(error.to_string()))
}

/// A name that a template may be given.
pub(crate) fn new_name(text: &str) -> Result<Reference, Error> {
    let reference = reference(text)?;
    // A template's ID has the form of a sandbox's.
    if reference.name == BASE || reference.name.parse::<SandboxId>().is_ok() {
        let message = format!(
            "{} is reserved or looks like an ID; choose another name",
            quoted(text)
        );
        return Err(Error::invalid(message));
    }
    Ok(reference)
}

pub(crate) fn not_found(name: &str) -> Error {
    let message = format!("template {} was not found", quoted(name));
    Error::new(ErrorKind::NotFound, message)
}

impl Scheduler {
    /// Removes one tag, or without a tag the whole template. Sandboxes made from it are untouched.
    pub async fn remove_template(&self, caller: &Caller, name: &str) -> Result<(), Error> {
        self.require(caller, Permission::Templates).await?;
        let reference: Reference = name.parse().map_err(|_| not_found(name))?;
        if reference.is_base() {
            return Err(Error::invalid(
                "the built-in template \"base\" cannot be removed",
            ));
        }
        let event = audit::Event::new(
            "template.remove",
            &caller.actor,
            json!({ "template": name }),
        );
        let removed = self
            .store()
            .remove_template(caller.team, &reference, &event)
            .await?;
        removed.then_some(()).ok_or_else(|| not_found(name))
    }

    pub(crate) async fn template(&self, team: TeamId, name: &str) -> Result<Template, Error> {
        match name.parse::<Reference>() {
            Ok(reference) if reference.is_base() => Ok(Template::base()),
            _ => self.version(team, name).await.map(Template::from),
        }
    }

    pub(crate) async fn version(&self, team: TeamId, name: &str) -> Result<Version, Error> {
        let found = self.find_version(Some(team), name).await?;
        found.ok_or_else(|| not_found(name))
    }

    /// Without a team it takes only an ID.
    pub(crate) async fn find_version(
        &self,
        team: Option<TeamId>,
        name: &str,
    ) -> Result<Option<Version>, Error> {
        let Ok(mut reference) = name.parse::<Reference>() else {
            return Ok(None);
        };
        reference.tag = Some(reference.tag_or_default().to_owned());
        let filter = VersionFilter {
            reference: Some(&reference),
            ..VersionFilter::default()
        };
        Ok(self.store().versions(team, &filter, 1).await?.pop())
    }
}
