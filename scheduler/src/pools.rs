//! Pool targets: how many sandboxes each host keeps restored and waiting.

use std::collections::BTreeMap;

use berth_model::audit::Event;
use berth_model::template::{DEFAULT_TAG, Version};
use berth_model::{Caller, Permission, TeamId, limits};
use berth_proto::host::PoolLevel;
use serde_json::json;

use crate::templates::{BASE, Template, origin_name, reference};
use crate::{Error, Pool, Scheduler, fleet};

impl Scheduler {
    pub async fn pools(&self, caller: &Caller) -> Result<Vec<Pool>, Error> {
        let targets = self.pool_targets().await?;
        let templates = self.pooled_templates(Some(caller.team), &targets).await?;
        let pools = templates
            .into_iter()
            .map(|version| self.pool(version, &targets));
        Ok(pools.collect())
    }

    /// For administrators, since a pool takes room on every host.
    pub async fn set_pool(
        &self,
        caller: &Caller,
        template: &str,
        target: u32,
    ) -> Result<Pool, Error> {
        self.require(caller, Permission::Administer).await?;
        check_target(target)?;
        if reference(template)?.tag_or_default() != DEFAULT_TAG {
            return Err(Error::invalid(format!(
                "a pool holds a template's tag {DEFAULT_TAG:?}; leave the tag out"
            )));
        }
        let version = match reference(template)?.is_base() {
            true => None,
            false => Some(self.version(caller.team, template).await?),
        };
        let (store, id) = (self.store(), template_of(version.clone()).id);
        store.set_pool_target(caller.team, &id, target).await?;
        let detail = json!({ "template": id, "target": target });
        store
            .record(caller.team, &Event::new("pool.set", &caller.actor, detail))
            .await?;
        Ok(self.pool(version, &self.pool_targets().await?))
    }

    /// Every pool that a host should keep.
    pub(crate) async fn pool_orders(&self) -> Result<Vec<PoolLevel>, Error> {
        let targets = self.pool_targets().await?;
        let order = |template: Template| PoolLevel {
            origin: Some(fleet::origin(
                &origin_name(template.snapshot),
                template.defaults.resources,
            )),
            count: targets.get(&template.id).copied().unwrap_or(0),
        };
        let templates = self.pooled_templates(None, &targets).await?;
        Ok(templates.into_iter().map(template_of).map(order).collect())
    }

    /// `None` for `base`, and each template that has a target, of one team or of all.
    async fn pooled_templates(
        &self,
        team: Option<TeamId>,
        targets: &BTreeMap<String, u32>,
    ) -> Result<Vec<Option<Version>>, Error> {
        let mut templates = vec![None];
        for (id, _) in targets
            .iter()
            .filter(|(id, target)| *id != BASE && **target > 0)
        {
            templates.extend(self.find_version(team, id).await?.map(Some));
        }
        Ok(templates)
    }

    async fn pool_targets(&self) -> Result<BTreeMap<String, u32>, Error> {
        let mut targets = self.store().pool_targets().await?;
        let configured = self.0.config.pool_target;
        targets.entry(BASE.to_owned()).or_insert(configured);
        Ok(targets)
    }

    fn pool(&self, version: Option<Version>, targets: &BTreeMap<String, u32>) -> Pool {
        let name = version.as_ref().and_then(|version| version.name.clone());
        let template = template_of(version);
        Pool {
            ready: self.0.fleet.pooled(&origin_name(template.snapshot)),
            target: targets.get(&template.id).copied().unwrap_or(0),
            template: name.unwrap_or(template.id),
        }
    }
}

fn template_of(version: Option<Version>) -> Template {
    version.map_or_else(Template::base, Template::from)
}

pub(crate) fn check_target(target: u32) -> Result<u32, Error> {
    Ok(limits::check_range(
        "the pool's target",
        target,
        limits::POOL_TARGET,
    )?)
}
