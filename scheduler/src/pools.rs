//! Pool targets: how many sandboxes each host keeps restored and waiting.

use std::collections::BTreeMap;

use berth_model::audit::Event;
use berth_model::{Caller, Role, limits};
use berth_proto::host::PoolLevel;
use serde_json::json;

use crate::templates::{BASE, Template};
use crate::{Error, Pool, Scheduler, auth, fleet};

impl Scheduler {
    pub async fn pools(&self, caller: &Caller) -> Result<Vec<Pool>, Error> {
        let targets = self.pool_targets().await?;
        let templates = self.templates(caller.team).await?.into_iter();
        let pools = templates.map(|template| self.pool(template, &targets));
        Ok(pools.collect())
    }

    /// For administrators, since a pool takes room on every host.
    pub async fn set_pool(
        &self,
        caller: &Caller,
        template: &str,
        target: u32,
    ) -> Result<Pool, Error> {
        auth::require_role(caller, Role::Administrator, "set a pool's target")?;
        check_target(target)?;
        let template = self.template(caller.team, template).await?;
        let store = self.store();
        store
            .set_pool_target(caller.team, &template.id, target)
            .await?;
        let detail = json!({ "template": template.id, "target": target });
        store
            .record(caller.team, &Event::new("pool.set", &caller.actor, detail))
            .await?;
        Ok(self.pool(template, &self.pool_targets().await?))
    }

    /// Every pool that a host should keep.
    pub(crate) async fn pool_orders(&self) -> Result<Vec<PoolLevel>, Error> {
        let base = Template::base();
        let origin = Some(fleet::origin(&base.id, base.resources));
        let count = self.pool(base, &self.pool_targets().await?).target;
        Ok(vec![PoolLevel { origin, count }])
    }

    async fn pool_targets(&self) -> Result<BTreeMap<String, u32>, Error> {
        let mut targets = self.store().pool_targets().await?;
        let configured = self.0.config.pool_target;
        targets.entry(BASE.to_owned()).or_insert(configured);
        Ok(targets)
    }

    fn pool(&self, template: Template, targets: &BTreeMap<String, u32>) -> Pool {
        Pool {
            ready: self.0.fleet.pooled(&template.id),
            target: targets.get(&template.id).copied().unwrap_or(0),
            template: template.id,
        }
    }
}

pub(crate) fn check_target(target: u32) -> Result<u32, Error> {
    Ok(limits::check_range(
        "the pool's target",
        target,
        limits::POOL_TARGET,
    )?)
}
