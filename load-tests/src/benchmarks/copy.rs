//! Copying a repository in as `berth run` does, against a `tar` pipe into the same sandbox.

use std::fs;
use std::path::Path;
use std::process::Stdio;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use berth_sdk::{Command, CopyOptions, Folder, Input, NewSandbox, Sandbox, Selection};
use futures::TryStreamExt;
use tokio_util::io::ReaderStream;

use super::milliseconds;
use crate::Options;
use crate::report::{Figure, Target, median};
use crate::server::Server;

const FILES: usize = 20_000;
const FILES_PER_FOLDER: usize = 50;
/// Of 65 bytes each.
const LINES_PER_FILE: usize = 32;
const TURNS: usize = 3;
const PIPE_CHUNK_BYTES: usize = 64 << 10;
const TARGET_RATIO: f64 = 2.0;

pub async fn run(options: &Options) -> Result<Vec<Figure>> {
    let server = Server::start(&options.berth, "[scheduler]\npool_target = 0").await?;
    let repository = tempfile::tempdir()?;
    fill(repository.path())?;
    let new = NewSandbox {
        timeout_seconds: Some(3600),
        ..NewSandbox::default()
    };
    let sandbox = server.client.create(&new).await?;
    let (mut pipes, mut copies, mut diffs) = (Vec::new(), Vec::new(), Vec::new());
    for _ in 0..TURNS {
        let start = Instant::now();
        pipe(&sandbox, repository.path()).await?;
        pipes.push(milliseconds(start));
        sandbox.remove("piped").await?;

        let start = Instant::now();
        let folder = Folder::open(repository.path())?;
        let copied = sandbox.copy_in(&folder, &CopyOptions::default()).await?;
        copies.push(milliseconds(start));
        let start = Instant::now();
        let changes = sandbox.changes(&Selection::default()).await?;
        diffs.push(milliseconds(start));
        ensure!(
            copied.files == FILES as u64 && changes.is_empty(),
            "the copy is not whole"
        );
        sandbox.remove(berth_sdk::COPY_DIRECTORY).await?;
        sandbox.remove(berth_proto::changes::BASELINE).await?;
    }
    let (pipe, copy) = (median(&pipes), median(&copies));
    Ok(vec![
        Figure::new(
            format!("tar pipe of {FILES} files and their history"),
            pipe,
            "ms",
        ),
        Figure::new("copy of the same", copy, "ms"),
        Figure::new("first diff of that copy", median(&diffs), "ms"),
        Figure::new("copy against tar pipe", copy / pipe, "x")
            .with_target(Target::AtMost(TARGET_RATIO)),
    ])
}

/// Its history is one pack, as after a clone: loose objects would double the pipe's files.
fn fill(repository: &Path) -> Result<()> {
    for number in 0..FILES {
        let folder = repository.join(format!("src/part-{}", number / FILES_PER_FOLDER));
        fs::create_dir_all(&folder)?;
        let line = |line| format!("{}\n", blake3::hash(format!("{number} {line}").as_bytes()));
        let text: String = (0..LINES_PER_FILE).map(line).collect();
        fs::write(folder.join(format!("file-{number}.txt")), text)?;
    }
    let script = "git init -q && git add -A && git -c gc.auto=0 -c user.name=Bench \
                  -c user.email=bench@berth.invalid commit -qm Files && git repack -adq --window=0";
    let mut git = std::process::Command::new("sh");
    git.args(["-c", script])
        .current_dir(repository)
        .env("GIT_CONFIG_GLOBAL", "/dev/null");
    ensure!(git.status()?.success(), "git could not make the repository");
    Ok(())
}

/// As `tar -c . | berth exec SANDBOX -- tar -x`.
async fn pipe(sandbox: &Sandbox, repository: &Path) -> Result<()> {
    let mut tar = tokio::process::Command::new("tar");
    let mut tar = tar
        .args(["-c", "."])
        .current_dir(repository)
        .stdout(Stdio::piped())
        .spawn()?;
    let archive = tar.stdout.take().context("tar has no output")?;
    let unpack = Command::new("sh").args(["-c", "mkdir piped && exec tar -x -C piped"]);
    let mut process = sandbox.spawn(unpack, Input::Pipe).await?;
    let (input, mut chunks) = (
        process.input(),
        ReaderStream::with_capacity(archive, PIPE_CHUNK_BYTES),
    );
    while let Some(chunk) = chunks.try_next().await? {
        input.write(chunk).await?;
    }
    // It may have ended already, at the archive's own end.
    input.close().await.ok();
    ensure!(
        process.wait().await?.success() && tar.wait().await?.success(),
        "tar failed"
    );
    Ok(())
}
