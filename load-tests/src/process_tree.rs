//! What `/proc` says of a process and of those below it.

use std::fs;
use std::time::Duration;

use anyhow::{Context, Result};

/// The unit of the times in `/proc`, on every architecture that Berth runs on.
const TICK: Duration = Duration::from_millis(10);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Process(pub u32);

impl Process {
    pub fn own() -> Self {
        Self(std::process::id())
    }

    /// Empty once it has ended.
    pub fn name(self) -> String {
        self.read("comm").unwrap_or_default().trim().to_owned()
    }

    /// Zombies included. Not every kernel has the file `children`.
    pub fn children(self) -> Vec<Self> {
        let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
        let ids = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
        let is_child = |other: &Self| other.status("PPid").ok() == Some(self.0.into());
        ids.map(Self).filter(is_child).collect()
    }

    /// Its own, and that of the children that it has waited for.
    pub fn cpu_time(self) -> Result<Duration> {
        let stat = self.read("stat")?;
        // The name before this may hold anything.
        let (_, fields) = stat.rsplit_once(')').context("no name in stat")?;
        let ticks = fields
            .split_whitespace()
            .skip(11)
            .take(4)
            .map(str::parse::<u32>);
        Ok(TICK * ticks.sum::<Result<u32, _>>()?)
    }

    /// A child that ends meanwhile is counted by its parent at the next call.
    pub fn cpu_time_of_tree(self) -> Result<Duration> {
        let children = self.children().into_iter();
        let below = children.filter_map(|child| child.cpu_time_of_tree().ok());
        Ok(self.cpu_time()? + below.sum::<Duration>())
    }

    /// Leaves out the program's own pages, which the kernel loads and drops as it likes.
    pub fn heap_mib(self) -> Result<f64> {
        Ok((self.status("RssAnon")? + self.status("VmSwap")?) / 1024.0)
    }

    pub fn threads(self) -> Result<f64> {
        self.status("Threads")
    }

    pub fn descriptors(self) -> Result<f64> {
        Ok(fs::read_dir(format!("/proc/{}/fd", self.0))?.count() as f64)
    }

    fn status(self, field: &str) -> Result<f64> {
        let status = self.read("status")?;
        let value = status.lines().find_map(|line| {
            let rest = line.strip_prefix(field)?.strip_prefix(':')?;
            rest.split_whitespace().next()?.parse().ok()
        });
        value.with_context(|| format!("process {} has no {field}", self.0))
    }

    fn read(self, file: &str) -> Result<String> {
        let path = format!("/proc/{}/{file}", self.0);
        fs::read_to_string(&path).with_context(|| format!("cannot read {path}"))
    }
}
