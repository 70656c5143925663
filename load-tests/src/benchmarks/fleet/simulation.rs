//! A real control plane, its simulated hosts with their sandboxes, and the teams that call it.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use berth_proto::host::{RunningSandbox, SandboxRef};
use berth_sdk::{NewKey, QuotaLimits};
use futures::{StreamExt, TryStreamExt, stream};
use tokio_util::sync::{CancellationToken, DropGuard};

use super::control_plane::ControlPlane;
use super::host::{REPORT_INTERVAL, SimulatedHost, State};
use crate::e2b::{E2b, Sandbox};

pub const SANDBOXES_PER_HOST: u32 = 100;
const TEAMS: u32 = 10;
const JOINS_AT_ONCE: usize = 8;
const SEED: &str = include_str!("seed.sql");
const SHIPPED_EVENTS: &str = "SELECT (SELECT count(*) FROM audit WHERE actor = 'key:simulated')
    + (SELECT count(*) FROM audit_inbox WHERE event::jsonb ->> 'actor' = 'key:simulated')";
const AGREEMENT_WAIT: Duration = Duration::from_secs(60);

pub struct Simulation {
    stop: DropGuard,
    hosts: Vec<Arc<SimulatedHost>>,
    teams: Vec<Arc<E2b>>,
    pub control_plane: ControlPlane,
}

pub struct Created {
    team: Arc<E2b>,
    sandbox: Sandbox,
}

impl Created {
    pub async fn kill(self) -> Result<()> {
        self.team.kill(&self.sandbox).await
    }
}

impl Simulation {
    /// Returns once every host has reported its sandboxes.
    pub async fn start(binary: &Path, host_count: u32) -> Result<Self> {
        let (control_plane, stop) = (ControlPlane::start(binary).await?, CancellationToken::new());
        let guard = stop.clone().drop_guard();
        let mut teams = Vec::new();
        for number in 0..TEAMS {
            teams.push(Arc::new(add_team(&control_plane, number).await?));
        }
        let joins = stream::iter(0..host_count).map(async |_| {
            let token = control_plane.operator.join_token(None).await?.token;
            SimulatedHost::join(&control_plane.control_address, &token, &stop).await
        });
        let hosts: Vec<_> = joins.buffer_unordered(JOINS_AT_ONCE).try_collect().await?;
        seed(&control_plane, &hosts).await?;
        for (number, host) in (0..).zip(&hosts) {
            // Real hosts do not start in step, and each first report costs a handshake.
            let first_after = REPORT_INTERVAL * 3 * number / host_count;
            let reporting = host.clone().keep_reporting(first_after);
            tokio::spawn(stop.clone().run_until_cancelled_owned(reporting));
        }
        let simulation = Self {
            stop: guard,
            hosts,
            teams,
            control_plane,
        };
        simulation.check(0).await?;
        Ok(simulation)
    }

    /// The teams take turns by `number`.
    pub fn create(&self, number: usize) -> impl Future<Output = Result<Created>> + use<> {
        let team = self.teams[number % self.teams.len()].clone();
        async move {
            let sandbox = team.create(None).await?;
            Ok(Created { team, sandbox })
        }
    }

    /// Of all hosts together.
    pub fn total(&self, count: impl Fn(&State) -> u64) -> u64 {
        self.hosts.iter().map(|host| count(&host.state())).sum()
    }

    /// Fails unless hosts and Postgres come to hold the seeded sandboxes and `created` more, and no
    /// report or audit event was lost. Otherwise the figures would be those of another fleet.
    pub async fn check(&self, created: usize) -> Result<()> {
        let deadline = Instant::now() + AGREEMENT_WAIT;
        loop {
            for host in &self.hosts {
                if let Some(fault) = &host.state().fault {
                    bail!("on host {}, {fault}", host.id);
                }
            }
            match self.agree(created).await {
                Err(_) if Instant::now() < deadline => tokio::time::sleep(REPORT_INTERVAL).await,
                outcome => return outcome,
            }
        }
    }

    async fn agree(&self, created: usize) -> Result<()> {
        let listed = self.control_plane.operator.hosts().await?;
        let ready = listed.iter().filter(|host| host.state == "ready").count();
        ensure!(ready == self.hosts.len(), "only {ready} hosts are ready");

        let expected = ready as u64 * u64::from(SANDBOXES_PER_HOST) + created as u64;
        let recorded: u64 = listed.iter().map(|host| host.sandboxes).sum();
        let held = self.total(|host| host.running.len() as u64);
        ensure!(
            [recorded, held] == [expected; 2],
            "of {expected} sandboxes, Postgres has {recorded} and the hosts {held}"
        );

        let stored = self.control_plane.sql(SHIPPED_EVENTS, &[]).await?;
        let stored: u64 = stored.trim().parse()?;
        let shipped = self.total(|host| host.events_shipped);
        ensure!(
            stored == shipped,
            "{shipped} audit events were shipped, and {stored} stored"
        );
        Ok(())
    }

    pub async fn stop(self) -> Result<()> {
        drop(self.stop);
        self.control_plane.stop().await
    }
}

/// With a quota, so that each create is checked against one.
async fn add_team(control_plane: &ControlPlane, number: u32) -> Result<E2b> {
    let name = format!("team-{number}");
    control_plane.operator.create_team(&name).await?;
    let operator = control_plane.operator.with_team(&name);
    let mut limits = QuotaLimits::default();
    limits.sandboxes = Some(1_000_000);
    operator.set_quota(limits).await?;
    let key = operator.create_key(&NewKey::default()).await?.key;
    E2b::new(&control_plane.url, &key)
}

async fn seed(control_plane: &ControlPlane, hosts: &[Arc<SimulatedHost>]) -> Result<()> {
    let by_id: HashMap<_, _> = hosts
        .iter()
        .map(|host| (host.id.to_string(), host))
        .collect();
    let variables = [("per_host", SANDBOXES_PER_HOST)];
    for row in control_plane.sql(SEED, &variables).await?.lines() {
        let [host, id, deadline, rules_version] = Vec::from_iter(row.split('|'))[..] else {
            bail!("the seed printed {row:?}");
        };
        let running = RunningSandbox {
            sandbox: Some(SandboxRef {
                id: id.to_owned(),
                generation: 1,
            }),
            deadline_unix_ms: deadline.parse()?,
            rules_version: rules_version.parse()?,
        };
        let host = by_id.get(host).context("the seed names another host")?;
        host.state().running.insert(id.to_owned(), running);
    }
    Ok(())
}
