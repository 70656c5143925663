//! Listing templates, and setting and removing their tags.

use std::collections::BTreeSet;

use berth_model::template::Version;
use berth_model::{Caller, Permission, audit, limits};
use berth_store::{Product, VersionFilter};
use serde_json::json;

use super::BuildId;
use crate::{Error, Scheduler, templates};

const MAX_TAGS_AT_ONCE: usize = 32;
const MAX_LISTED: u32 = 10_000;

#[derive(Clone, Debug)]
pub struct Tagged {
    pub version: Version,
    /// `None` for a snapshot of a sandbox.
    pub build: Option<BuildId>,
}

/// In lower case, each once. A tag may also be written as `NAME:TAG`.
pub(super) fn checked<'a>(tags: impl Iterator<Item = &'a String>) -> Result<Vec<String>, Error> {
    let mut checked = BTreeSet::new();
    for tag in tags {
        let reference = templates::reference(tag)?;
        if reference.team.is_some() && reference.tag.is_none() {
            let tag = limits::quoted(tag);
            return Err(Error::invalid(format!("the tag {tag} has a '/' in it")));
        }
        checked.insert(reference.tag.unwrap_or(reference.name));
    }
    limits::check_count("tags", checked.len(), MAX_TAGS_AT_ONCE)?;
    Ok(checked.into_iter().collect())
}

impl Scheduler {
    /// Every tag of every template of the team, the newest first.
    pub async fn templates(&self, caller: &Caller) -> Result<Vec<Tagged>, Error> {
        self.list_tags(caller, &VersionFilter::default()).await
    }

    /// Never empty. With a tag in the name, it gives that one alone.
    pub async fn template_tags(&self, caller: &Caller, name: &str) -> Result<Vec<Tagged>, Error> {
        let reference = name.parse().map_err(|_| templates::not_found(name))?;
        let filter = VersionFilter {
            reference: Some(&reference),
            ..VersionFilter::default()
        };
        let tags = Some(self.list_tags(caller, &filter).await?);
        tags.filter(|tags| !tags.is_empty())
            .ok_or_else(|| templates::not_found(name))
    }

    /// Makes `tags` stand for what `target` stands for. Gives that, and the tags as they were set.
    pub async fn tag_template(
        &self,
        caller: &Caller,
        target: &str,
        tags: &[String],
    ) -> Result<(Tagged, Vec<String>), Error> {
        self.require(caller, Permission::Templates).await?;
        let tags = checked(tags.iter())?;
        let version = self.version(caller.team, target).await?;
        let product = Product {
            snapshot: version.snapshot,
            defaults: version.defaults.clone(),
        };
        let detail = json!({ "template": version.reference(), "tags": tags });
        let event = audit::Event::new("template.tag", &caller.actor, detail);
        let store = self.store();
        store
            .tag_template(caller.team, &version.template_id, &tags, &product, &event)
            .await?;
        let builds = store.builds_of(caller.team, &[version.snapshot]).await?;
        let build = builds.get(&version.snapshot).copied();
        Ok((Tagged { version, build }, tags))
    }

    /// Removes none of them unless all exist.
    pub async fn untag_template(
        &self,
        caller: &Caller,
        name: &str,
        tags: &[String],
    ) -> Result<(), Error> {
        self.require(caller, Permission::Templates).await?;
        let tags = checked(tags.iter())?;
        let names = Vec::from_iter(tags.iter().map(|tag| format!("{name}:{tag}")));
        for name in &names {
            self.version(caller.team, name).await?;
        }
        for name in &names {
            self.remove_template(caller, name).await?;
        }
        Ok(())
    }

    async fn list_tags(
        &self,
        caller: &Caller,
        filter: &VersionFilter<'_>,
    ) -> Result<Vec<Tagged>, Error> {
        let store = self.store();
        let versions = store
            .versions(Some(caller.team), filter, MAX_LISTED)
            .await?;
        let snapshots = Vec::from_iter(versions.iter().map(|version| version.snapshot));
        let builds = store.builds_of(caller.team, &snapshots).await?;
        let tagged = |version: Version| Tagged {
            build: builds.get(&version.snapshot).copied(),
            version,
        };
        Ok(versions.into_iter().map(tagged).collect())
    }
}
