//! What an installation holds on its machine at one moment.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use crate::process_tree::Process;
use crate::server::Server;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    MemoryMib,
    Descriptors,
    Threads,
    /// Something that only a sandbox should bring.
    Count,
}

pub type Holdings = BTreeMap<(Kind, String), f64>;

pub fn measure(server: &Server) -> Result<Holdings> {
    let (mut holdings, up) = (Holdings::new(), Process(server.pid()));
    let children = up.children();
    let gateway = children
        .iter()
        .find(|child| child.name() == "berth-gateway");
    let gateway = *gateway.context("no gateway runs")?;
    for (name, process) in [("berth up", up), ("gateway", gateway)] {
        let mut add = |kind, what, value| holdings.insert((kind, format!("{name}: {what}")), value);
        add(Kind::MemoryMib, "memory", process.heap_mib()?);
        add(Kind::Descriptors, "descriptors", process.descriptors()?);
        add(Kind::Threads, "threads", process.threads()?);
    }

    let installation = server.installation()?;
    let mark = format!("berth-{installation}");
    let is_marked = |path: &PathBuf| path.to_string_lossy().contains(&mark);
    let cgroups = below(Path::new("/sys/fs/cgroup")).into_iter();
    let cgroups = cgroups.filter(is_marked);
    let namespaces = entries(Path::new("/run/netns")).into_iter();
    let mounts = fs::read_to_string(format!("/proc/{}/mountinfo", up.0))?;
    let data_dir = server.data_dir().to_string_lossy().into_owned();
    let mounts = mounts
        .lines()
        .filter(|mount| mount.contains(&mark) || mount.contains(&data_dir));
    let folders = [
        server.data_dir().join("host"),
        Path::new("/run/berth").join(installation),
    ];
    for (name, count) in [
        ("child processes", children.len()),
        ("namespaces", namespaces.filter(is_marked).count()),
        ("mounts", mounts.count()),
        ("cgroups", cgroups.filter(|path| path.is_dir()).count()),
        ("files", folders.iter().flat_map(|dir| below(dir)).count()),
    ] {
        // The pooled sandbox has some of each.
        ensure!(count > 0, "cannot find the installation's {name}");
        holdings.insert((Kind::Count, name.to_owned()), count as f64);
    }
    Ok(holdings)
}

/// Empty for a file or a link, and for what has just been removed.
fn entries(dir: &Path) -> Vec<PathBuf> {
    let listing = fs::read_dir(dir).ok().filter(|_| !dir.is_symlink());
    let listing = listing.into_iter().flatten().flatten();
    listing.map(|entry| entry.path()).collect()
}

fn below(dir: &Path) -> Vec<PathBuf> {
    let mut found = entries(dir);
    found.extend(found.clone().iter().flat_map(|entry| below(entry)));
    found
}
