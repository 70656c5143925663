//! `berth up`: every role in one process, started and stopped in the order in which they need each
//! other. Asked to stop, it pauses its sandboxes; killed, it leaves them running.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use berth_host_agent::{HostAgent, HostConfig, IsolationChoice};
use berth_proto::transport;
use berth_scheduler::Scheduler;
use tokio::net::TcpListener;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::config::Config;
use super::database::PrivateServers;
use super::installation::Installation;
use super::process::{
    Sandboxes, StopRequests, dialable, isolation_parser, listen, raise_descriptor_limit,
};
use super::{Location, backup, control_plane, down, env, master_key, say};

/// Streams never end by themselves, so clients get only this long to finish.
const API_STOP_WAIT: Duration = Duration::from_secs(2);
const HOST_STOP_WAIT: Duration = Duration::from_secs(30);
const AUDIT_STOP_WAIT: Duration = Duration::from_secs(10);
/// From the host agent's start to its first report.
const REGISTRATION_WAIT: Duration = Duration::from_secs(120);
const POLL_INTERVAL: Duration = Duration::from_millis(20);

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    location: Location,
    /// The address to serve on; port 0 picks a free one [default: 127.0.0.1:7070]
    #[arg(long, value_name = "IP:PORT")]
    listen: Option<SocketAddr>,
    /// What isolates sandboxes [default: auto]
    #[arg(long, value_parser = isolation_parser())]
    isolation: Option<IsolationChoice>,
}

pub async fn run(options: Options) -> Result<()> {
    let (dir, mut config) = options.location.load()?;
    config.api.listen = options.listen.unwrap_or(config.api.listen);
    config.host.isolation = options.isolation.unwrap_or(config.host.isolation);
    backup::refuse_unfinished_restore(&dir)?;
    let _telemetry = berth_telemetry::start("up", &config.telemetry)?;
    let mut stop_requests = StopRequests::listen()?;
    raise_descriptor_limit()?;
    let installation = Installation::open(dir)?;
    // Whoever waits for this file must not take the last start's for ours.
    installation.dir.remove(env::FILE)?;
    let listener = listen(config.api.listen, "--listen")?;

    let mut roles = Roles::default();
    let outcome = tokio::select! {
        outcome = roles.run(&installation, &config, listener) => outcome.map(|()| Sandboxes::Leave),
        sandboxes = stop_requests.next() => Ok(sandboxes),
    };
    let sandboxes = *outcome.as_ref().unwrap_or(&Sandboxes::Leave);
    let stopped = tokio::select! {
        stopped = roles.stop(sandboxes) => stopped,
        _ = stop_requests.next() => Err(anyhow!("stopped without cleaning up")),
    };
    outcome.and(stopped)
}

/// What has been started so far.
#[derive(Default)]
struct Roles {
    databases: PrivateServers,
    scheduler: Option<Scheduler>,
    stop_scheduler: CancellationToken,
    api: JoinSet<std::io::Result<()>>,
    stop_api: CancellationToken,
    host: Option<HostAgent>,
    stop_host: CancellationToken,
}

impl Roles {
    /// Returns only if something fails.
    async fn run(
        &mut self,
        installation: &Installation,
        config: &Config,
        listener: TcpListener,
    ) -> Result<()> {
        let address = dialable(listener.local_addr()?);
        let (url, api_config) = (config.api.url(address), config.api.front()?);
        let host_config = installation.host_config(config)?;
        let scheduler = self
            .start_scheduler(installation, config, &host_config, &url)
            .await?;
        let credentials = scheduler.bootstrap(installation.credentials()?).await?;
        installation.save_credentials(&credentials)?;

        let domain = api_config.sandbox_domain.clone();
        let stop_api = self.stop_api.clone();
        self.api.spawn(berth_api::serve(
            listener,
            scheduler.clone(),
            api_config,
            stop_api,
        ));

        let host = self
            .host
            .insert(HostAgent::start(host_config, self.stop_host.clone()).await?);
        say(format!(
            "Isolation: {} ({})",
            host.isolation(),
            host.isolation_reason()
        ));
        let registered = timeout(REGISTRATION_WAIT, async {
            while !scheduler.ready() {
                sleep(POLL_INTERVAL).await;
            }
        });
        registered
            .await
            .ok()
            .context("the host agent did not register; see the log above")?;

        if installation.dir.read(down::MARKER)?.is_some() {
            scheduler.end_suspended().await?;
            installation.dir.remove(down::MARKER)?;
        }
        let unresumed = scheduler.resume_suspended().await?;
        if unresumed > 0 {
            say(format!(
                "{unresumed} sandboxes could not be resumed and stay paused; see the log above."
            ));
        }

        let operator = scheduler.authenticate(&credentials.admin_token).await?;
        let link = match prints_to_the_journal() {
            true => None,
            false => Some(scheduler.sign_in_link(&operator, None).await?),
        };
        env::write(
            &installation.dir,
            &url,
            address.port(),
            domain.as_deref(),
            &credentials,
        )?;
        say(welcome(installation, &url));
        if let Some(link) = link {
            say(format!(
                "\nSign in to the console with this link. It works once; `berth console` makes another.\n\n  {}",
                link.url
            ));
        }

        tokio::select! {
            error = self.databases.watch(installation) => Err(error.into()),
            Some(ended) = self.api.join_next() => {
                ended?.context("the API stopped")?;
                bail!("the API stopped")
            }
        }
    }

    async fn start_scheduler(
        &mut self,
        installation: &Installation,
        config: &Config,
        host: &HostConfig,
        url: &str,
    ) -> Result<Scheduler> {
        let keys = master_key::read(&installation.dir)?;
        let settings = control_plane::scheduler_config(config, &keys, host.objects.clone(), url)?;

        let store = self
            .databases
            .open_store(installation, &config.database)
            .await?;
        let scheduler = Scheduler::start(store, settings, self.stop_scheduler.clone()).await?;
        self.scheduler = Some(scheduler.clone());
        master_key::forget(&installation.dir, &keys.retired)?;
        let socket = installation.control_socket();
        let listener = transport::listen(&socket)
            .with_context(|| format!("cannot listen on {}", socket.display()))?;
        let control = scheduler.clone();
        tokio::spawn(async move { control.serve_control(listener).await });
        Ok(scheduler)
    }

    /// The host goes before the scheduler, which takes its last audit events.
    async fn stop(mut self, sandboxes: Sandboxes) -> Result<()> {
        self.stop_api.cancel();
        timeout(API_STOP_WAIT, self.api.join_next()).await.ok();
        let paused = match (&self.scheduler, &self.host, sandboxes) {
            (Some(scheduler), Some(host), Sandboxes::Pause) => pause_all(scheduler, host).await,
            _ => Ok(()),
        };
        self.stop_host.cancel();
        if let Some(host) = self.host
            && timeout(HOST_STOP_WAIT, host.stopped()).await.is_err()
        {
            tracing::warn!("the host agent did not stop in time; the next start cleans up");
        }
        if let Some(scheduler) = self.scheduler {
            // Whatever this leaves undone, the next start does.
            timeout(AUDIT_STOP_WAIT, scheduler.seal_audit()).await.ok();
        }
        self.stop_scheduler.cancel();
        self.databases.stop().await;
        paused
    }
}

async fn pause_all(scheduler: &Scheduler, host: &HostAgent) -> Result<()> {
    say("Stopping. Running sandboxes are paused, and the next start resumes them.");
    match scheduler.suspend_host(host.id()).await? {
        0 => Ok(()),
        left => bail!(
            "{left} sandboxes could not be paused and still run; the next start takes them over, and `berth down` ends them"
        ),
    }
}

/// Users other than root read the journal, so it must get no link that signs in the operator.
fn prints_to_the_journal() -> bool {
    // The variable is inherited by programs whose output goes elsewhere.
    let journal = std::env::var("JOURNAL_STREAM").ok();
    let output = nix::sys::stat::fstat(std::io::stdout());
    output.is_ok_and(|output| journal == Some(format!("{}:{}", output.st_dev, output.st_ino)))
}

fn welcome(installation: &Installation, url: &str) -> String {
    let berth = std::env::args()
        .next()
        .unwrap_or_else(|| "berth".to_owned());
    // Whoever needed sudo to start us needs it to read the keys.
    let sudo = std::env::var_os("SUDO_USER").map_or("", |_| "sudo ");
    let flag = installation.dir.flag();
    format!(
        "Berth is ready at {url}. In another terminal:\n\n  \
         eval \"$({sudo}{berth} env{flag})\"\n  \
         {berth} create --name first\n  \
         {berth} exec first -- python3 -c 'print(6 * 7)'\n\n\
         After the first line, programs that use E2B's SDK run here too."
    )
}
