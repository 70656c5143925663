//! `berth doctor` and `berth prepare`: getting a machine ready before `berth up`.

use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use berth_host_agent::doctor::{self, Check, Problem, Scope, Status};
use berth_host_agent::driver::firecracker::kernel;
use berth_host_agent::image::Progress;
use berth_model::Isolation;
use berth_store::local::{LocalError, LocalPostgres, LocalRedis};
use serde_json::json;

use super::Location;
use crate::output::{Output, note};

/// Fails unless the configured isolation can run.
pub fn examine(location: &Location, output: Output) -> Result<()> {
    let (_, config) = location.load()?;
    let database = &config.database;
    let services = vec![
        service(
            "Postgres",
            database.postgres_url.is_some(),
            LocalPostgres::find,
        ),
        service("Redis", database.redis_url.is_some(), LocalRedis::find),
    ];
    let runtime = tokio::runtime::Runtime::new().context("cannot start threads")?;
    let checks = runtime.block_on(doctor::examine(&config.host, services));
    let word = |value: serde_json::Value| value.as_str().unwrap_or_default().to_owned();
    output.table(&checks, ["CHECK", "FOR", "STATUS", "DETAIL"], |check| {
        let (scope, status) = (word(json!(check.scope)), word(json!(check.status)));
        [check.name.into(), scope, status, check.detail.clone()]
    })?;

    let verdict = doctor::usable(&checks, config.host.isolation);
    if !output.is_json() {
        for check in checks.iter().filter(|check| check.status != Status::Ok) {
            note(&format!(
                "To fix {}: {}",
                check.name,
                check.fix.as_deref().unwrap_or_default()
            ));
        }
        match verdict {
            Some(Isolation::Firecracker) => {
                note("`berth up` will use Firecracker if its test VM boots.")
            }
            Some(Isolation::Gvisor) => note("`berth up` will use gVisor."),
            None => {}
        }
    }
    if verdict.is_none() {
        bail!("this machine cannot run Berth as it is configured");
    }
    Ok(())
}

fn service(
    name: &'static str,
    configured: bool,
    find: fn() -> Result<PathBuf, LocalError>,
) -> Check {
    let finding = match configured {
        true => Ok("a server is configured, and was not tried".to_owned()),
        false => find().map(|path| path.display().to_string()),
    };
    Check::new(name, Scope::All, finding.map_err(Problem::from_error))
}

/// Fills the shared cache with all that `berth up` would download.
pub async fn prepare(location: Location, output: Output) -> Result<()> {
    let (_, config) = location.load()?;
    let base = config.host.base(Progress::Stderr).await?;
    let base = base.path.parent().context("the image has no folder")?;
    let kernel = kernel::fetch(&config.host.cache_dir).await?;
    let text = format!("Ready: {} and {}", base.display(), kernel.display());
    output.item(&json!({"base_image": base, "kernel": kernel}), text)
}
