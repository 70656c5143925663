//! A server's own processes: `berth up`, the gateway, Postgres and Redis, and no sandbox.

use std::collections::HashSet;
use std::fs;
use std::time::Duration;

use nix::time::clock_getcpuclockid;
use nix::unistd::Pid;

use crate::process_tree::Process;

/// `root` and its descendants, but for those in `others` and theirs.
pub fn family(root: Process, others: &HashSet<Pid>) -> Vec<Pid> {
    let id = Pid::from_raw(root.0.cast_signed());
    if others.contains(&id) {
        return Vec::new();
    }
    let below = root.children().into_iter();
    below
        .flat_map(|child| family(child, others))
        .chain([id])
        .collect()
}

/// Finer than the ticks in `/proc`. `None` for a process that has ended.
pub fn cpu_time(process: Pid) -> Option<Duration> {
    Some(clock_getcpuclockid(process).ok()?.now().ok()?.into())
}

/// Its share of the pages that no file backs, which is what is counted for sandboxes too.
pub fn memory_bytes(process: Pid) -> u64 {
    let totals = fs::read_to_string(format!("/proc/{process}/smaps_rollup")).unwrap_or_default();
    let rows = totals.lines().filter_map(|row| row.split_once(':'));
    rows.filter(|(name, _)| ["Pss_Anon", "Pss_Shmem"].contains(name))
        .filter_map(|(_, size)| size.trim_end_matches("kB").trim().parse::<u64>().ok())
        .map(|kib| kib << 10)
        .sum()
}
