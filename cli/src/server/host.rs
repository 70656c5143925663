//! `berth host`: a host agent that works for a fleet. However it stops, its sandboxes stay.

use std::net::SocketAddr;
use std::pin::pin;

use anyhow::{Result, bail};
use berth_host_agent::{ControlLink, HostAgent, HostConfig, IsolationChoice};
use tokio_util::sync::CancellationToken;

use super::installation::Installation;
use super::process::{StopRequests, isolation_parser, raise_descriptor_limit};
use super::{Location, down, say, serve};

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    location: Location,
    /// A replica's control address; repeat it for each
    #[arg(long = "server", value_name = "HOST:PORT")]
    servers: Vec<String>,
    /// From `berth hosts token`; needed only to join
    #[arg(long, value_name = "TOKEN")]
    join_token: Option<String>,
    /// The address on which replicas call this host [default: 0.0.0.0:7072]
    #[arg(long, value_name = "IP:PORT")]
    listen: Option<SocketAddr>,
    /// The address that replicas are to dial [default: this host's own, towards them]
    #[arg(long, value_name = "HOST:PORT")]
    advertise: Option<String>,
    /// The name that `berth hosts` shows [default: the machine's]
    #[arg(long)]
    name: Option<String>,
    /// What isolates sandboxes [default: auto]
    #[arg(long, value_parser = isolation_parser())]
    isolation: Option<IsolationChoice>,
}

pub async fn run(options: Options) -> Result<()> {
    let (dir, mut config) = options.location.load()?;
    let fleet = &mut config.fleet;
    if !options.servers.is_empty() {
        fleet.servers = options.servers;
    }
    fleet.join_token = options.join_token.or(fleet.join_token.take());
    fleet.host_listen = options.listen.unwrap_or(fleet.host_listen);
    fleet.advertise = options.advertise.or(fleet.advertise.take());
    fleet.name = options.name.or(fleet.name.take());
    config.host.isolation = options.isolation.unwrap_or(config.host.isolation);
    let link = ControlLink::Fleet(config.fleet.link()?);
    serve::require_shared_objects(&config)?;
    let _telemetry = berth_telemetry::start("host", &config.telemetry)?;
    let mut stop_requests = StopRequests::listen()?;
    raise_descriptor_limit()?;
    let installation = Installation::open_for_host(dir)?;
    installation.dir.remove(down::MARKER)?;
    let host_config = HostConfig {
        link,
        ..installation.host_config(&config)?
    };

    let stop = CancellationToken::new();
    let host = tokio::select! {
        host = HostAgent::start(host_config, stop.clone()) => host?,
        _ = stop_requests.next() => return Ok(()),
    };
    say(format!(
        "Host {} is ready. Isolation: {} ({})",
        host.id(),
        host.isolation(),
        host.isolation_reason()
    ));
    let mut stopped = pin!(host.stopped());
    tokio::select! {
        () = &mut stopped => bail!("the host agent stopped; see the log above"),
        _ = stop_requests.next() => stop.cancel(),
    }
    say("Stopping. Sandboxes run on without egress until the next start; `berth down` ends them.");
    tokio::select! {
        () = stopped => Ok(()),
        _ = stop_requests.next() => bail!("stopped without cleaning up"),
    }
}
