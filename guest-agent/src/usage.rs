//! What the guest's kernel says about memory and disk.

use std::fs;

use berth_proto::guest::Usage;
use nix::sys::statvfs::statvfs;

use crate::failure::{Context, Result};
use crate::init::DISK;

pub fn measure() -> Result<Usage> {
    let meminfo = fs::read_to_string("/proc/meminfo").context("read /proc/meminfo")?;
    let bytes = |name| counter(&meminfo, name).unwrap_or(0) * 1024;
    let disk = statvfs(DISK).context("measure the disk")?;
    Ok(Usage {
        memory_used_bytes: bytes("MemTotal:").saturating_sub(bytes("MemAvailable:")),
        memory_cached_bytes: bytes("Cached:"),
        disk_used_bytes: disk.blocks().saturating_sub(disk.blocks_free()) * disk.fragment_size(),
    })
}

/// How many processes Linux has killed for lack of memory since it booted.
pub fn out_of_memory_kills() -> Option<u64> {
    counter(&fs::read_to_string("/proc/vmstat").ok()?, "oom_kill")
}

fn counter(table: &str, name: &str) -> Option<u64> {
    table.lines().find_map(|line| {
        let mut words = line.split_whitespace();
        (words.next()? == name).then(|| words.next()?.parse().ok())?
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_counter_is_found_by_its_whole_name() {
        let table = "SwapCached:  1 kB\nCached:     20 kB\noom_kill 3\n";
        assert_eq!(counter(table, "Cached:"), Some(20));
        assert_eq!(counter(table, "oom_kill"), Some(3));
        assert_eq!(counter(table, "oom"), None);
    }
}
