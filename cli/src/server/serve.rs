//! The control plane of a fleet: `berth migrate`, `berth bootstrap` and `berth serve`.
//!
//! A replica needs no root and writes no file, and any number of them can run at once.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use berth_scheduler::{Bootstrap, Scheduler};
use berth_store::Store;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::config::Config;
use super::installation::DataDir;
use super::process::{StopRequests, dialable, listen, raise_descriptor_limit};
use super::{Location, backup, control_plane, master_key, say};
use crate::output::{self, Output};

/// Fleets can still share a Redis, since every key holds an ID that is unique.
const REDIS_NAMESPACE: &str = "fleet";
const API_STOP_WAIT: Duration = Duration::from_secs(10);
const AUDIT_STOP_WAIT: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    location: Location,
    /// The address to serve clients on [default: 127.0.0.1:7070]
    #[arg(long, value_name = "IP:PORT")]
    listen: Option<SocketAddr>,
    /// The address to serve hosts on [default: 0.0.0.0:7071]
    #[arg(long, value_name = "IP:PORT")]
    control_listen: Option<SocketAddr>,
}

pub async fn migrate(location: Location) -> Result<()> {
    let (dir, config) = location.load()?;
    backup::refuse_unfinished_restore(&dir)?;
    // Redis is not asked anything here.
    let redis_url = config
        .database
        .redis_url
        .as_deref()
        .unwrap_or("redis://unused.invalid");
    let store = connect(&config, redis_url).await?;
    store.migrate().await.context("cannot update the schema")?;
    say("The database is up to date.");
    let key_file = key_file(&dir, &config);
    if !key_file.exists() && !store.has_keys().await? {
        master_key::create_at(&key_file)?;
        say(format!(
            "Made the master key {}. Every replica needs a copy, and so does your backup.",
            key_file.display()
        ));
    }
    Ok(())
}

/// Credentials that are in the environment, and still work, are kept.
pub async fn bootstrap(location: Location, output: Output) -> Result<()> {
    let (dir, config) = location.load()?;
    // A replica for this one call, which does no background work.
    let stopped = CancellationToken::new();
    stopped.cancel();
    let scheduler = start(
        &dir,
        &config,
        &config.api.url(dialable(config.api.listen)),
        stopped,
    )
    .await?;
    let previous = Bootstrap {
        program_key: std::env::var("E2B_API_KEY").unwrap_or_default(),
        admin_token: std::env::var("BERTH_TOKEN").unwrap_or_default(),
    };
    let Bootstrap {
        program_key,
        admin_token,
    } = scheduler.bootstrap(previous).await?;
    let variables = [("BERTH_TOKEN", admin_token), ("E2B_API_KEY", program_key)];
    if output.is_json() {
        return output.item(&BTreeMap::from(variables), "");
    }
    let lines = variables.map(|(name, value)| format!("export {name}={value}\n"));
    output::write_bytes(lines.concat().as_bytes())
}

pub async fn run(options: Options) -> Result<()> {
    let (dir, mut config) = options.location.load()?;
    config.api.listen = options.listen.unwrap_or(config.api.listen);
    let control_listen = options
        .control_listen
        .unwrap_or(config.fleet.control_listen);
    let _telemetry = berth_telemetry::start("serve", &config.telemetry)?;
    let mut stop_requests = StopRequests::listen()?;
    raise_descriptor_limit()?;
    let clients = listen(config.api.listen, "--listen")?;
    let hosts = listen(control_listen, "--control-listen")?;
    let (url, control_address) = (
        config.api.url(dialable(clients.local_addr()?)),
        hosts.local_addr()?,
    );
    let api_config = config.api.front()?;

    let (stop_api, stop_scheduler) = (CancellationToken::new(), CancellationToken::new());
    let scheduler = tokio::select! {
        scheduler = start(&dir, &config, &url, stop_scheduler.clone()) => scheduler?,
        _ = stop_requests.next() => return Ok(()),
    };
    let mut api = tokio::spawn(berth_api::serve(
        clients,
        scheduler.clone(),
        api_config,
        stop_api.clone(),
    ));
    let (control, hosts) = (scheduler.clone(), scheduler.fleet_listener(hosts)?);
    let mut control = tokio::spawn(async move { control.serve_control(hosts).await });
    say(format!(
        "Serving clients at {url} and hosts at {control_address}."
    ));
    tokio::select! {
        ended = &mut api => bail!("the API stopped: {ended:?}"),
        ended = &mut control => bail!("stopped serving hosts: {ended:?}"),
        _ = stop_requests.next() => stop_api.cancel(),
    }
    // Whatever these leave undone, another replica or the next start does.
    timeout(API_STOP_WAIT, api).await.ok();
    timeout(AUDIT_STOP_WAIT, scheduler.seal_audit()).await.ok();
    stop_scheduler.cancel();
    Ok(())
}

/// A folder of one machine's own would strand every snapshot there.
pub fn require_shared_objects(config: &Config) -> Result<()> {
    ensure!(
        config.objects.url.is_some(),
        "a fleet needs objects.url: an S3 bucket, or a folder that all of its machines share"
    );
    Ok(())
}

async fn start(
    dir: &DataDir,
    config: &Config,
    url: &str,
    stop: CancellationToken,
) -> Result<Scheduler> {
    let terms = config.fleet.terms()?;
    let redis_url = config
        .database
        .redis_url
        .as_deref()
        .context("a fleet needs database.redis_url")?;
    require_shared_objects(config)?;
    let keys = master_key::read_from(&key_file(dir, config))?;
    let objects = config.objects.open(dir.path())?;
    let mut settings = control_plane::scheduler_config(config, &keys, objects, url)?;
    settings.fleet = Some(terms);
    let store = connect(config, redis_url).await?;
    ensure!(
        store.is_migrated().await?,
        "the database's schema is older than this Berth; run `berth migrate`"
    );
    Ok(Scheduler::start(store, settings, stop).await?)
}

async fn connect(config: &Config, redis_url: &str) -> Result<Store> {
    let postgres_url = config.database.postgres_url.as_deref();
    let store = Store::connect(
        postgres_url.context("a fleet needs database.postgres_url")?,
        redis_url,
        REDIS_NAMESPACE,
    );
    store
        .await
        .context("cannot connect; check [database] in the configuration")
}

pub fn key_file(dir: &DataDir, config: &Config) -> PathBuf {
    let configured = config.fleet.master_key_file.clone();
    configured.unwrap_or_else(|| dir.join(master_key::FILE))
}
