//! Finds and kills all that a command has started.
//!
//! gVisor has no cgroup2. A supervising subreaper would cost every command a second fork, and a
//! command that is its own subreaper collects zombies. So each command gets a number that children
//! inherit through `fork`, `setsid` and `exec` and that the agent can read back: its soft
//! `RLIMIT_RSS`, which neither kernel enforces. A process that changes that limit is still found by
//! its parent or its session. This is housekeeping, not a boundary; the sandbox is the boundary.

use std::collections::HashSet;
use std::fs;
use std::sync::atomic::{AtomicU64, Ordering};

use nix::sys::signal::{Signal, kill, killpg};
use nix::unistd::Pid;

use crate::sys;

/// A family that forks while it is being killed needs more than one round.
const MAX_KILL_ROUNDS: usize = 64;

/// A command's number, and below it that of the `sudo` call within the command, if any.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Mark(u64);

impl Mark {
    /// Far above any real memory size, for programs that size their buffers by the limit.
    const BASE: u64 = 1 << 61;
    const BRANCH_BITS: u32 = 24;
    const BRANCHES: u64 = (1 << Self::BRANCH_BITS) - 1;

    pub fn fresh() -> Self {
        Self(Self::BASE | next_number() << Self::BRANCH_BITS)
    }

    /// For a command that runs on behalf of `caller`: it dies with the caller's family, and can
    /// also be killed alone.
    pub fn branching_from(caller: Pid) -> Self {
        Self::of(caller).unwrap_or_else(Self::fresh).branch()
    }

    pub fn as_limit(self) -> u64 {
        self.0
    }

    fn of(pid: Pid) -> Option<Self> {
        let limit = sys::resident_set_limit(pid).ok()?;
        (Self::BASE..2 * Self::BASE)
            .contains(&limit)
            .then_some(Self(limit))
    }

    fn branch(self) -> Self {
        Self(self.trunk().0 | (next_number() % Self::BRANCHES + 1))
    }

    fn trunk(self) -> Self {
        Self(self.0 & !Self::BRANCHES)
    }

    fn covers(self, other: Self) -> bool {
        self == other || self == other.trunk()
    }
}

fn next_number() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

#[derive(Clone, Copy)]
pub struct Family {
    /// The first process, which leads its own session and process group.
    pub leader: Pid,
    pub mark: Mark,
}

impl Family {
    pub fn kill(&self) {
        // Stopped, the group cannot fork, nor run its next step on seeing a child die.
        let _ = killpg(self.leader, Signal::SIGSTOP);
        let mut killed = HashSet::new();
        for _ in 0..MAX_KILL_ROUNDS {
            let members = self.members(&all_processes());
            let fresh: Vec<Pid> = members.difference(&killed).copied().collect();
            if fresh.is_empty() {
                break;
            }
            for signal in [Signal::SIGSTOP, Signal::SIGKILL] {
                for pid in &fresh {
                    let _ = kill(*pid, signal);
                }
            }
            killed.extend(fresh);
        }
        // Needs no /proc, which cannot be read while descriptors are short.
        let _ = killpg(self.leader, Signal::SIGKILL);
    }

    pub fn signal_session(&self, signal: Signal) {
        for process in all_processes() {
            if process.session == self.leader {
                let _ = kill(process.pid, signal);
            }
        }
    }

    fn members(&self, processes: &[Lineage]) -> HashSet<Pid> {
        let mut members = HashSet::new();
        loop {
            let known = members.len();
            for process in processes {
                if process.session == self.leader
                    || process.mark.is_some_and(|mark| self.mark.covers(mark))
                    || members.contains(&process.parent)
                {
                    members.insert(process.pid);
                }
            }
            if members.len() == known {
                return members;
            }
        }
    }
}

#[derive(Debug, PartialEq)]
struct Lineage {
    pid: Pid,
    parent: Pid,
    session: Pid,
    mark: Option<Mark>,
}

fn all_processes() -> Vec<Lineage> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    entries
        .filter_map(|entry| {
            let pid = Pid::from_raw(entry.file_name().to_str()?.parse().ok()?);
            let stat = fs::read(entry.path().join("stat")).ok()?;
            let (parent, session) = parent_and_session(&String::from_utf8_lossy(&stat))?;
            Some(Lineage {
                pid,
                parent,
                session,
                mark: Mark::of(pid),
            })
        })
        .collect()
}

fn parent_and_session(stat: &str) -> Option<(Pid, Pid)> {
    // The name in brackets is the process's own choice, and may hold brackets and spaces.
    let mut fields = stat.rsplit_once(')')?.1.split_whitespace();
    let mut second_next = || fields.nth(1)?.parse().ok().map(Pid::from_raw);
    Some((second_next()?, second_next()?))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn members(leader: i32, mark: Mark, table: &[(i32, i32, i32, Option<Mark>)]) -> Vec<i32> {
        let lineage = |&(pid, parent, session, mark)| Lineage {
            pid: Pid::from_raw(pid),
            parent: Pid::from_raw(parent),
            session: Pid::from_raw(session),
            mark,
        };
        let leader = Pid::from_raw(leader);
        let members =
            Family { leader, mark }.members(&table.iter().map(lineage).collect::<Vec<_>>());
        let mut pids: Vec<i32> = members.into_iter().map(Pid::as_raw).collect();
        pids.sort_unstable();
        pids
    }

    #[test]
    fn a_family_is_found_by_mark_session_or_parent() {
        let (ours, theirs) = (Mark::fresh(), Mark::fresh());
        let through_sudo = ours.branch();
        let table = [
            (1, 0, 1, None),
            (5, 12, 5, None),
            (10, 1, 10, Some(ours)),
            (11, 1, 10, None),
            (12, 1, 12, Some(ours)),
            (13, 1, 13, Some(through_sudo)),
            (14, 1, 14, Some(through_sudo)),
            (20, 1, 20, Some(theirs)),
            (21, 1, 21, Some(theirs.branch())),
        ];
        assert_eq!(members(10, ours, &table), [5, 10, 11, 12, 13, 14]);
        assert_eq!(members(13, through_sudo, &table), [13, 14]);
    }

    #[test]
    fn a_name_cannot_forge_its_lineage() {
        let found = parent_and_session("7 (a) S 1 1 1 (b) S 4 5 6 0 -1");
        assert_eq!(found, Some((Pid::from_raw(4), Pid::from_raw(6))));
    }
}
