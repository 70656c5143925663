//! Mixed work on the test fleet while its parts fail, and the checks that follow.
//!
//! A seed decides the faults and each worker's choices, but not how they interleave. No check
//! depends on how fast anything is, or on whether a call made during a fault succeeds.

mod audit;
mod book;
mod faults;
mod leaks;
mod machines;
mod quotas;
mod report;
mod work;

use std::fs;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use berth_sdk::{Client, NewKey, QuotaLimits};
use futures::future::{join_all, try_join_all};
use object_store::ObjectStore;
use rand::SeedableRng;
use rand::rngs::StdRng;
use sqlx::{AssertSqlSafe, Connection, PgConnection};
use tokio_util::sync::CancellationToken;

use self::machines::Lookout;
pub use self::report::{Check, Report};
use self::work::Worker;
use crate::{Fleet, Options};

const TEAMS: [&str; 2] = ["red", "blue"];
const WORKERS_PER_TEAM: usize = 2;
/// Fewer than a team's workers would like to run, so that they meet it.
const SANDBOX_QUOTA: u32 = 3;
const STORAGE_QUOTA_MIB: u32 = 4096;
/// Together they are shorter than the longest fault of a default run.
const LEASE: Duration = Duration::from_secs(10);
const MARGIN: Duration = Duration::from_secs(10);
const PATIENCE: Duration = Duration::from_secs(180);
const POLL_INTERVAL: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, Debug)]
pub struct Plan {
    /// Each has two faults at once. Every five hold each kind of fault.
    pub rounds: usize,
    pub longest_fault: Duration,
}

pub struct Team {
    pub id: String,
    /// The operator, acting in this team.
    pub client: Client,
}

pub struct Chaos {
    pub teams: Vec<Team>,
    /// The bucket, past any trouble.
    pub objects: Arc<dyn ObjectStore>,
    /// How long a check waits for the fleet to put things right.
    pub patience: Duration,
    seed: u64,
    random: StdRng,
    faults: usize,
    workers: Vec<Worker>,
    lookout: Arc<Lookout>,
    pub fleet: Fleet,
}

impl Chaos {
    pub fn options(berth: impl Into<PathBuf>) -> Options {
        Options {
            lease: LEASE,
            margin: MARGIN,
            pool_target: 0,
            ..Options::new(berth)
        }
    }

    /// Returns once every team has done each kind of work, so that no check can be empty.
    pub async fn start(options: Options, seed: u64) -> Result<Self> {
        let mut fleet = Fleet::start(options).await?;
        let (admin, lookout) = (fleet.admin()?, Lookout::start(&fleet)?);
        let mut random = StdRng::seed_from_u64(seed);
        let (mut teams, mut workers) = (Vec::new(), Vec::new());
        for name in TEAMS {
            let (id, client) = (admin.create_team(name).await?.id, admin.with_team(name));
            let mut limits = QuotaLimits::default();
            (limits.sandboxes, limits.stored_mib) = (Some(SANDBOX_QUOTA), Some(STORAGE_QUOTA_MIB));
            client.set_quota(limits).await?;
            let key = client.create_key(&NewKey::default()).await?.key;
            for number in 1..=WORKERS_PER_TEAM {
                let replicas = fleet.replica_urls.iter().map(|url| Client::new(url, &key));
                workers.push(Worker::new(
                    format!("{name}-{number}"),
                    replicas.collect::<Result<_, _>>()?,
                    StdRng::from_rng(&mut random),
                    lookout.clone(),
                ));
            }
            teams.push(Team { id, client });
        }
        let firsts = workers.iter_mut().step_by(WORKERS_PER_TEAM);
        try_join_all(firsts.map(Worker::warm_up)).await?;
        Ok(Self {
            objects: fleet.open_objects().await?,
            patience: PATIENCE,
            faults: 0,
            teams,
            seed,
            random,
            workers,
            lookout,
            fleet,
        })
    }

    /// Leaves the fleet whole, and the workers idle.
    pub async fn run(&mut self, plan: Plan) -> Result<()> {
        let (rounds, done) = (
            faults::draw(&mut self.random, plan),
            CancellationToken::new(),
        );
        let havoc = async {
            let _stop_work = done.drop_guard_ref();
            for (number, round) in (1..).zip(rounds) {
                eprintln!("Round {number} of {}: {round}", plan.rounds);
                self.faults += round.faults.len();
                round.play(&mut self.fleet, &self.lookout).await?;
            }
            Ok(())
        };
        let work = join_all(self.workers.iter_mut().map(|worker| worker.work(&done)));
        tokio::join!(havoc, work).0
    }

    /// Gives what is wrong. [`Check::Leaks`] removes all that the teams have, so it comes last.
    pub async fn check(&mut self, check: Check) -> Result<Vec<String>> {
        let mut found = match check {
            Check::Snapshots => self.read_everything_back().await?,
            Check::Audit => self.once_settled(async || audit::check(self).await).await,
            Check::SingleCopy => self.lookout.doubles(),
            Check::Quotas => self.once_settled(async || quotas::check(self).await).await,
            Check::Leaks => self.once_settled(async || leaks::check(self).await).await,
        };
        for worker in &mut self.workers {
            found.extend(worker.book.take_findings(check));
        }
        Ok(found)
    }

    pub async fn check_all(&mut self) -> Result<Report> {
        let mut report = Report::new(self.seed, self.faults);
        for check in Check::ALL {
            let (began, found) = (Instant::now(), self.check(check).await?);
            eprintln!("Checked {check} in {:.1?}", began.elapsed());
            report.add_findings(check, found);
        }
        for worker in &self.workers {
            report.add_work(&worker.book);
        }
        Ok(report)
    }

    pub async fn sql(&self, statements: &str) -> Result<()> {
        let statements = sqlx::raw_sql(AssertSqlSafe(statements));
        statements.execute(&mut self.database().await?).await?;
        Ok(())
    }

    /// For a query that gives one column of text.
    pub async fn select(&self, query: &str) -> Result<Vec<String>> {
        let query = sqlx::query_scalar(AssertSqlSafe(query));
        Ok(query.fetch_all(&mut self.database().await?).await?)
    }

    async fn database(&self) -> Result<PgConnection> {
        let postgres = self.fleet.postgres.as_ref().context("Postgres is down")?;
        Ok(PgConnection::connect(postgres.url()).await?)
    }

    fn workers_of(&self, team: usize) -> &[Worker] {
        &self.workers[team * WORKERS_PER_TEAM..][..WORKERS_PER_TEAM]
    }

    /// From the object store, since the hosts' caches go first.
    async fn read_everything_back(&mut self) -> Result<Vec<String>> {
        for team in &self.teams {
            team.client.set_quota(QuotaLimits::default()).await?;
        }
        for host in &self.fleet.hosts {
            // A snapshot that a fault cut short may still be writing there.
            fs::remove_dir_all(host.data_dir.join("host/snapshot-cache")).ok();
        }
        let (workers, patience) = (self.workers.iter_mut(), self.patience);
        let unread = join_all(workers.map(|worker| worker.read_back(patience))).await;
        Ok(unread.concat())
    }

    /// Repairs take their time, so only what stays wrong counts.
    async fn once_settled(&self, check: impl AsyncFn() -> Result<Vec<String>>) -> Vec<String> {
        let give_up = Instant::now() + self.patience;
        loop {
            let failed = |error| vec![format!("the check cannot be made: {error:#}")];
            let found = check().await.unwrap_or_else(failed);
            if found.is_empty() || Instant::now() > give_up {
                return found;
            }
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    }
}
