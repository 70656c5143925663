//! The settings that the scheduler gets, under `berth up` and `berth serve` alike.

use std::sync::Arc;

use anyhow::Result;
use berth_scheduler::{Oidc, SchedulerConfig};
use object_store::ObjectStore;

use super::config::Config;
use super::master_key::MasterKeys;

/// `url` is where this process is reached, if the configuration names no public address.
pub fn scheduler_config(
    config: &Config,
    keys: &MasterKeys,
    objects: Arc<dyn ObjectStore>,
    url: &str,
) -> Result<SchedulerConfig> {
    let public_url = config.api.public_url.as_deref().unwrap_or(url);
    let mut settings = SchedulerConfig::new(keys.current);
    settings.retired_master_keys.clone_from(&keys.retired);
    settings.oidc = Oidc::new(&config.oidc)?;
    settings.pool_target = config.scheduler.pool_target;
    settings.webhook_guard = config.webhooks.guard();
    settings.mcp_guard = config.mcp.guard();
    settings.objects = objects;
    settings.audit_retention = config.audit.retention();
    settings.public_url = public_url.trim_end_matches('/').to_owned();
    settings.webhook = config.approvals.webhook()?;
    Ok(settings)
}
