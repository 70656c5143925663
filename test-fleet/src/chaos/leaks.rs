//! Once the teams have removed all that they can see, nothing of theirs is left anywhere.

use std::path::{Path, PathBuf};

use anyhow::Result;
use berth_host_agent::driver::MachineId;
use berth_sdk::Filter;
use futures::TryStreamExt;

use super::Chaos;
use super::machines::{CGROUPS, Host, entries};

const ROWS: &str = "
    SELECT 'the row of sandbox ' || id FROM sandboxes WHERE observed <> 'ended'
    UNION ALL SELECT 'the row of snapshot ' || id FROM snapshots WHERE team IS NOT NULL
    UNION ALL SELECT count(*) || ' rows of chunks' FROM chunks JOIN teams ON teams.id = scope
        HAVING count(*) > 0
    UNION ALL SELECT 'the turn at ' || sandbox FROM turns WHERE held_until > now()
    UNION ALL SELECT 'a charge to team ' || team FROM use_changes GROUP BY team
        HAVING (sum(sandboxes), sum(cpus), sum(memory_mib), sum(stored_bytes)) <> (0, 0, 0, 0)";
/// In place of waiting an hour for the second deletion, which catches uploads that landed late.
const SKIP_AHEAD: &str =
    "UPDATE dead_chunks SET due_at = now(); UPDATE dead_manifests SET due_at = now()";
const IMAGES: &str = "SELECT 'manifests/' || id FROM snapshots WHERE team IS NULL";
const KEPT_FOLDERS: [&str; 2] = ["audit/", "chunks/built-in/"];

pub async fn check(chaos: &Chaos) -> Result<Vec<String>> {
    for team in &chaos.teams {
        for sandbox in team.client.list(&Filter::default()).await? {
            sandbox.kill().await?;
        }
        for snapshot in team.client.snapshots(None).await? {
            team.client.remove_snapshot(&snapshot.id).await?;
        }
    }
    let mut left = Vec::from_iter(chaos.lookout.hosts.iter().flat_map(on_host));
    if left.is_empty() {
        chaos.sql(SKIP_AHEAD).await?;
    }
    left.extend(chaos.select(ROWS).await?);
    let images = chaos.select(IMAGES).await?;
    let objects: Vec<_> = chaos.objects.list(None).try_collect().await?;
    for name in objects.iter().map(|object| object.location.to_string()) {
        if !images.contains(&name) && !KEPT_FOLDERS.iter().any(|kept| name.starts_with(kept)) {
            left.push(format!("the object {name}"));
        }
    }
    Ok(left)
}

/// A machine's processes are in its cgroups, and its one mount is its namespace's name.
fn on_host(host: &Host) -> Vec<String> {
    let name = |path: &Path| path.file_name().unwrap_or_default().display().to_string();
    let is_marked = |path: &PathBuf| name(path).starts_with(&host.mark);
    let is_machine = |path: &PathBuf| MachineId::parse(&name(path)).is_some();
    let cgroups = entries(CGROUPS);
    let of_controllers = Vec::from_iter(cgroups.iter().flat_map(entries));
    let shared = [cgroups, of_controllers, entries("/run/netns")].concat();
    let own = entries(host.state_dir.join("driver"));
    (shared.into_iter().filter(is_marked))
        .chain(own.into_iter().filter(is_machine))
        .chain(entries(host.state_dir.join("machines")))
        .map(|path| format!("{} of {}", path.display(), host.name))
        .collect()
}
