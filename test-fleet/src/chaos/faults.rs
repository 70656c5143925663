//! Which parts fail in each round, and how.

use std::fmt;
use std::time::Duration;

use anyhow::{Context, Result};
use chrono::Utc;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use rand::RngExt;
use rand::rngs::StdRng;
use rand::seq::SliceRandom;
use tokio::time::sleep;

use super::Plan;
use super::machines::Lookout;
use crate::process::until;
use crate::{Fleet, HOSTS, POSTGRES_PORT, REPLICAS, StoreTrouble};

/// Work in peace before each round, so that its faults find calls under way.
const CALM: Duration = Duration::from_secs(2);
const SHARE_OF_LONGEST: f64 = 0.3;

#[derive(Clone, Copy, Debug)]
pub enum Fault {
    KillReplica(usize),
    StallReplica(usize),
    KillHostAgent(usize),
    PartitionHost(usize),
    CrashPostgres,
    SilencePostgres,
    StopRedis,
    Store(StoreTrouble),
}

pub struct Round {
    pub faults: [Fault; 2],
    length: Duration,
}

pub fn draw(random: &mut StdRng, plan: Plan) -> Vec<Round> {
    let (mut rounds, longest) = (Vec::new(), plan.longest_fault);
    while rounds.len() < plan.rounds {
        let deck = shuffled_deck(random);
        let (pairs, _) = deck.as_chunks::<2>();
        // One fault would hide the other.
        if (pairs.iter()).any(|[first, second]| first.part() == second.part()) {
            continue;
        }
        for &faults in pairs {
            let length = match random.random_bool(SHARE_OF_LONGEST) {
                true => longest,
                false => longest.mul_f64(random.random_range(0.1..0.6)),
            };
            rounds.push(Round { faults, length });
        }
    }
    rounds.truncate(plan.rounds);
    rounds
}

fn shuffled_deck(random: &mut StdRng) -> [Fault; 10] {
    let mut one_of = |count: u8| usize::from(random.random_range(0..count));
    let mut deck = [
        Fault::KillReplica(one_of(REPLICAS)),
        Fault::StallReplica(one_of(REPLICAS)),
        Fault::KillHostAgent(one_of(HOSTS)),
        Fault::PartitionHost(one_of(HOSTS)),
        Fault::CrashPostgres,
        Fault::SilencePostgres,
        Fault::StopRedis,
        Fault::Store(StoreTrouble::Slow),
        Fault::Store(StoreTrouble::Failing),
        Fault::Store(StoreTrouble::Full),
    ];
    deck.shuffle(random);
    deck
}

impl Round {
    /// Returns once the fleet is whole again.
    pub async fn play(&self, fleet: &mut Fleet, lookout: &Lookout) -> Result<()> {
        sleep(CALM).await;
        for fault in self.faults {
            fault.begin(fleet, lookout).await?;
        }
        sleep(self.length).await;
        let mended = Some(Utc::now());
        fleet.settle().await?;
        let admin = fleet.admin()?;
        let all_reported = async || {
            let hosts = admin.hosts().await;
            Ok(hosts.is_ok_and(|hosts| hosts.iter().all(|host| host.seen_at > mended)))
        };
        until("every host to report", all_reported).await?;
        lookout.set_agentless(None);
        Ok(())
    }
}

impl Fault {
    fn part(self) -> String {
        match self {
            Self::KillReplica(index) | Self::StallReplica(index) => {
                format!("replica-{}", index + 1)
            }
            Self::KillHostAgent(index) | Self::PartitionHost(index) => {
                format!("host-{}", index + 1)
            }
            Self::CrashPostgres | Self::SilencePostgres => "Postgres".into(),
            Self::StopRedis => "Redis".into(),
            Self::Store(_) => "the object store".into(),
        }
    }

    async fn begin(self, fleet: &mut Fleet, lookout: &Lookout) -> Result<()> {
        match self {
            Self::KillReplica(index) => drop(fleet.replicas[index].stop(Signal::SIGKILL).await?),
            Self::StallReplica(index) => fleet.replicas[index].signal(Signal::SIGSTOP),
            Self::KillHostAgent(index) => {
                lookout.set_agentless(Some(index));
                fleet.hosts[index].stop(Signal::SIGKILL).await?;
            }
            Self::PartitionHost(index) => fleet.partition(index)?,
            Self::CrashPostgres => crash_postgres(fleet).await?,
            Self::SilencePostgres => {
                for replica in &fleet.replicas {
                    replica.machine.cut_port(POSTGRES_PORT)?;
                }
            }
            // It keeps nothing on disk, so any end loses all that it has.
            Self::StopRedis => fleet.redis.take().context("Redis is down")?.stop().await,
            Self::Store(trouble) => fleet.store_front.set(Some(trouble)),
        }
        Ok(())
    }
}

/// At SIGQUIT every process exits at once: what was not flushed is lost, and the log is replayed.
async fn crash_postgres(fleet: &mut Fleet) -> Result<()> {
    let postgres = fleet.postgres.take().context("Postgres is down")?;
    let lock = std::fs::read_to_string(fleet.folder().join("postgres/data/postmaster.pid"))?;
    let pid = lock.lines().next().context("Postgres names no process")?;
    kill(Pid::from_raw(pid.parse()?), Signal::SIGQUIT)?;
    postgres.died().await;
    Ok(())
}

impl fmt::Display for Fault {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let state = match self {
            Self::KillReplica(_)
            | Self::KillHostAgent(_)
            | Self::CrashPostgres
            | Self::StopRedis => "dead",
            Self::StallReplica(_) => "stalled",
            Self::PartitionHost(_) => "cut off",
            Self::SilencePostgres => "silent",
            Self::Store(StoreTrouble::Slow) => "slow",
            Self::Store(StoreTrouble::Failing) => "failing",
            Self::Store(StoreTrouble::Full) => "full",
        };
        write!(formatter, "{} is {state}", self.part())
    }
}

impl fmt::Display for Round {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [first, second] = self.faults;
        write!(formatter, "{first} and {second}, for {:.1?}", self.length)
    }
}
