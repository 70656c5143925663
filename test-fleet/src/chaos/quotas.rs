//! What each team is charged is what the hosts run and the bucket holds.

use std::collections::HashMap;

use anyhow::{Context, Result};
use berth_snapshotter::{Contents, Snapshotter};
use serde_json::Value;

use super::machines::{Host, read_json};
use super::{Chaos, Team};

#[derive(Debug, Default, PartialEq, Eq)]
struct Use {
    sandboxes: u64,
    cpus: u64,
    memory_mib: u64,
    stored_mib: u64,
}

pub async fn check(chaos: &Chaos) -> Result<Vec<String>> {
    let mut found = Vec::new();
    for team in &chaos.teams {
        let in_use = team.client.quota().await?.in_use;
        let charged = Use {
            sandboxes: in_use.sandboxes,
            cpus: in_use.cpus,
            memory_mib: in_use.memory_mib,
            stored_mib: in_use.stored_mib,
        };
        let real = Use {
            stored_mib: stored_bytes(chaos, team).await?.div_ceil(1 << 20),
            ..running(chaos, team)?
        };
        if charged != real {
            found.push(format!(
                "team {} is charged {charged:?} and has {real:?}",
                team.id
            ));
        }
    }
    Ok(found)
}

fn running(chaos: &Chaos, team: &Team) -> Result<Use> {
    let mut real = Use::default();
    let guests = chaos.lookout.hosts.iter().flat_map(Host::guests);
    for guest in guests.filter(|guest| guest.team == team.id && guest.runs()) {
        let machine: Value = read_json(&guest.record.with_extension("machine-v1"))?;
        let size = |name: &str| {
            let size = machine["spec"]["resources"][name].as_u64();
            size.context("a machine's record has no size")
        };
        real.sandboxes += 1;
        real.cpus += size("cpus")?;
        real.memory_mib += size("memory_mib")?;
    }
    Ok(real)
}

/// By the manifests, with each chunk counted once.
async fn stored_bytes(chaos: &Chaos, team: &Team) -> Result<u64> {
    let (bucket, mut lengths) = (Snapshotter::new(chaos.objects.clone()), HashMap::new());
    let finished = format!(
        "SELECT id::text FROM snapshots WHERE ready AND team = '{}'",
        team.id
    );
    for id in chaos.select(&finished).await? {
        let contents = bucket.manifest(id.parse()?).await?.contents;
        if let Contents::Sandbox {
            changes, memory, ..
        } = contents
        {
            let files = memory
                .into_iter()
                .flat_map(|memory| memory.files.into_values());
            let chunks = files.chain([changes]).flat_map(|blob| blob.chunks);
            lengths.extend(chunks.map(|chunk| (chunk.hash, chunk.length as u64)));
        }
    }
    Ok(lengths.values().sum())
}
