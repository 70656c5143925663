//! What really runs, by the hosts' records and the kernel. It asks no part of Berth.

use std::collections::{BTreeSet, HashMap};
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::Result;
use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::Fleet;

pub const CGROUPS: &str = "/sys/fs/cgroup";
const LOOK_EVERY: Duration = Duration::from_millis(100);
const SIGKILL_BIT: u64 = 1 << 8;

pub struct Host {
    pub name: String,
    pub state_dir: PathBuf,
    /// Begins the name of each of its cgroups and namespaces.
    pub mark: String,
}

/// One machine that was claimed for a sandbox.
#[derive(Deserialize)]
pub struct Guest {
    pub id: String,
    pub generation: u64,
    pub team: String,
    #[serde(skip)]
    pub record: PathBuf,
    #[serde(skip)]
    cgroup: PathBuf,
}

pub fn entries(folder: impl AsRef<Path>) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.map(|entry| entry.path()).collect()
}

pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    Ok(serde_json::from_slice(&fs::read(path)?)?)
}

fn read(path: impl AsRef<Path>) -> String {
    fs::read_to_string(path).unwrap_or_default()
}

impl Host {
    pub fn guests(&self) -> Vec<Guest> {
        let freezer = Some(Path::new(CGROUPS).join("freezer")).filter(|v1| v1.exists());
        let cgroups = freezer.unwrap_or_else(|| CGROUPS.into());
        let guest = |record: PathBuf| {
            let machine = record.file_name()?.to_str()?.strip_suffix(".sandbox-v1")?;
            let cgroup = cgroups.join(format!("{}-{machine}", self.mark));
            let guest: Guest = read_json(&record).ok()?;
            Some(Guest {
                record,
                cgroup,
                ..guest
            })
        };
        let records = entries(self.state_dir.join("machines"));
        records.into_iter().filter_map(guest).collect()
    }
}

impl Guest {
    /// Whether it has processes, which are neither frozen nor dying.
    pub fn runs(&self) -> bool {
        let is_thawed = read(self.cgroup.join("freezer.state")).trim() == "THAWED"
            || read(self.cgroup.join("cgroup.freeze")).trim() == "0";
        let processes = read(self.cgroup.join("cgroup.procs"));
        is_thawed && !processes.is_empty() && processes.lines().all(is_alive)
    }
}

fn is_alive(pid: &str) -> bool {
    let status = read(format!("/proc/{pid}/status"));
    let pending = status.lines().find_map(|line| line.strip_prefix("ShdPnd:"));
    let pending = pending.and_then(|mask| u64::from_str_radix(mask.trim(), 16).ok());
    pending.is_some_and(|pending| pending & SIGKILL_BIT == 0)
}

/// Keeps looking for a sandbox that runs in two places.
pub struct Lookout {
    pub hosts: Vec<Host>,
    seen: Mutex<Seen>,
}

#[derive(Default)]
struct Seen {
    /// The generation in which each sandbox was handed to its creator. An earlier one is a start
    /// that went unanswered, which nobody can reach.
    first_generations: HashMap<String, u64>,
    /// A host whose agent is dead. Its sandboxes are not frozen, but nothing passes in or out.
    agentless: Option<usize>,
    suspects: BTreeSet<String>,
    doubles: BTreeSet<String>,
}

impl Lookout {
    /// It looks for as long as it is held.
    pub fn start(fleet: &Fleet) -> Result<Arc<Self>> {
        #[derive(Deserialize)]
        struct Installation {
            id: String,
        }
        let mut hosts = Vec::new();
        for node in &fleet.hosts {
            let Installation { id } = read_json(&node.data_dir.join("installation.json"))?;
            hosts.push(Host {
                name: node.name.clone(),
                state_dir: node.data_dir.join("host"),
                mark: format!("berth-{id}"),
            });
        }
        let seen = Mutex::default();
        let lookout = Arc::new(Self { hosts, seen });
        let weak = Arc::downgrade(&lookout);
        std::thread::spawn(move || {
            while let Some(lookout) = weak.upgrade() {
                lookout.look();
                std::thread::sleep(LOOK_EVERY);
            }
        });
        Ok(lookout)
    }

    /// For a sandbox that has just been created.
    pub fn watch(&self, id: &str) {
        let guests = self.hosts.iter().flat_map(Host::guests);
        let generations = guests.filter_map(|guest| (guest.id == id).then_some(guest.generation));
        let first = generations.max().unwrap_or_default();
        self.seen().first_generations.insert(id.to_owned(), first);
    }

    pub fn set_agentless(&self, host: Option<usize>) {
        self.seen().agentless = host;
    }

    pub fn doubles(&self) -> Vec<String> {
        self.seen().doubles.iter().cloned().collect()
    }

    fn look(&self) {
        let seen = &mut *self.seen();
        let mut copies = HashMap::<String, Vec<(&Host, Guest)>>::new();
        let hosts = self.hosts.iter().enumerate();
        for (_, host) in hosts.filter(|(index, _)| seen.agentless != Some(*index)) {
            for guest in host.guests() {
                let first = seen.first_generations.get(&guest.id);
                if first.is_some_and(|first| guest.generation >= *first) {
                    let id = guest.id.clone();
                    copies.entry(id).or_default().push((host, guest));
                }
            }
        }
        let mut suspects = BTreeSet::new();
        for (id, copies) in copies.iter().filter(|(_, copies)| copies.len() > 1) {
            let running = copies.iter().filter(|(_, guest)| guest.runs());
            let places =
                BTreeSet::from_iter(running.map(|(host, guest)| {
                    format!("{} in generation {}", host.name, guest.generation)
                }));
            if places.len() > 1 {
                suspects.insert(format!("sandbox {id} ran at once on {places:?}"));
            }
        }
        // One look reads the copies in turn, so only two prove that they ran at one time.
        let proved = suspects.intersection(&seen.suspects).cloned();
        seen.doubles.extend(proved);
        seen.suspects = suspects;
    }

    fn seen(&self) -> MutexGuard<'_, Seen> {
        self.seen.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
