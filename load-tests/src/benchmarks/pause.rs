//! What a pause stores and how long it takes, and what forks cost.
//!
//! Sizes and counts are read from the object store's folder, not from the server's own figures.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Result, ensure};
use berth_sdk::{Command, Keep, NewSandbox, Sandbox};

use super::bare_runtime::BareRuntime;
use super::{MIB, NO_POOL, milliseconds};
use crate::Options;
use crate::probe::LOGIN_SHELL;
use crate::report::{Figure, Target, median};
use crate::server::Server;

const ROUNDS: usize = 7;
const FORKS: u32 = 10;

pub async fn run(options: &Options) -> Result<Vec<Figure>> {
    let server = Server::start(&options.berth, NO_POOL).await?;
    let objects = server.data_dir().join("objects");
    let new = NewSandbox {
        timeout_seconds: Some(3600),
        ..NewSandbox::default()
    };
    let sandbox = server.client.create(&new).await?;

    let (first_mib, image_mib) = stored_by_pause(&objects, &sandbox).await?;
    succeed(&sandbox, "head -c 10M /dev/urandom > written").await?;
    let (second_mib, _) = stored_by_pause(&objects, &sandbox).await?;
    let share = 100.0 * first_mib / f64::from(sandbox.info().memory_mib);

    succeed(&sandbox, "rm written").await?;
    let mut cycles = Vec::new();
    for _ in 0..ROUNDS {
        let start = Instant::now();
        sandbox.pause(Keep::Everything).await?;
        sandbox.resume(Keep::Everything, None).await?;
        cycles.push(milliseconds(start));
    }
    let bare = median(&bare_cycles(&server, &sandbox).await?);

    let (before, start) = (files(&objects.join("manifests"))?, Instant::now());
    let forks = sandbox.fork(FORKS, None).await?;
    let forking = milliseconds(start);
    let checkpoints = added(&objects.join("manifests"), &before)?.len();
    ensure!(
        checkpoints > 0,
        "the forks' checkpoint is not in the object store"
    );
    for fork in forks {
        succeed(&fork?, "true").await?;
    }
    Ok(vec![
        Figure::new(
            "built-in image, stored once by the first pause",
            image_mib,
            "MiB",
        ),
        Figure::new("stored by pausing an idle sandbox", first_mib, "MiB"),
        Figure::new("that, of its memory limit", share, "%").with_target(Target::Under(10.0)),
        Figure::new(
            "stored by a second pause, after writing 10 MiB",
            second_mib,
            "MiB",
        )
        .with_target(Target::Under(35.0)),
        Figure::new("the bare runtime's checkpoint plus restore", bare, "ms"),
        Figure::new("pause plus resume", median(&cycles), "ms"),
        Figure::new("pause plus resume: ratio", median(&cycles) / bare, "x")
            .with_target(Target::AtMost(2.0)),
        Figure::new(format!("{FORKS} forks"), forking, "ms"),
        Figure::new(
            format!("{FORKS} forks cost"),
            checkpoints as f64,
            "checkpoints",
        )
        .with_target(Target::AtMost(1.0)),
    ])
}

/// The milliseconds of each checkpoint plus restore, until the guest answers.
async fn bare_cycles(server: &Server, like: &Sandbox) -> Result<Vec<f64>> {
    let bare = BareRuntime::like(&server.machine_of(like.id())?).await?;
    let mut machine = bare.boot().await?;
    machine.run(&LOGIN_SHELL).await?;
    let mut times = Vec::new();
    for _ in 0..ROUNDS {
        let start = Instant::now();
        let checkpoint = bare.checkpoint(&machine).await?;
        let saving = milliseconds(start);
        bare.remove(machine).await?;
        bare.prepare(1).await?;
        let start = Instant::now();
        machine = bare.restore(&checkpoint).await?;
        machine.answers().await?;
        times.push(saving + milliseconds(start));
    }
    Ok(times)
}

/// Pauses and resumes. Gives the MiB stored for the sandbox, and for the image that all share.
async fn stored_by_pause(objects: &Path, sandbox: &Sandbox) -> Result<(f64, f64)> {
    let before = files(objects)?;
    sandbox.pause(Keep::Everything).await?;
    let (mut own, mut shared) = (0.0, 0.0);
    for (path, bytes) in added(objects, &before)? {
        match path.starts_with(objects.join("chunks/built-in")) {
            true => shared += bytes as f64 / MIB as f64,
            false => own += bytes as f64 / MIB as f64,
        }
    }
    ensure!(
        own > 0.0,
        "the pause stored nothing in {}",
        objects.display()
    );
    sandbox.resume(Keep::Everything, None).await?;
    Ok((own, shared))
}

async fn succeed(sandbox: &Sandbox, script: &str) -> Result<()> {
    let output = sandbox
        .exec(Command::new("sh").args(["-c", script]))
        .await?;
    ensure!(output.status.success(), "{script}: {}", output.stderr);
    Ok(())
}

type Sizes = HashMap<PathBuf, u64>;

/// Not a difference of totals, from which garbage collection would subtract.
fn added(folder: &Path, before: &Sizes) -> Result<Sizes> {
    let mut now = files(folder)?;
    now.retain(|path, _| !before.contains_key(path));
    Ok(now)
}

fn files(folder: &Path) -> Result<Sizes> {
    let mut sizes = Sizes::new();
    for entry in fs::read_dir(folder)? {
        let path = entry?.path();
        match path.metadata() {
            Ok(metadata) if metadata.is_dir() => sizes.extend(files(&path)?),
            Ok(metadata) => drop(sizes.insert(path, metadata.len())),
            // Collected since it was listed.
            Err(_) => {}
        }
    }
    Ok(sizes)
}
