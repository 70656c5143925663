//! Follows a build: its log, under a bar for the pull and then for the steps.

use std::io::{self, Write};
use std::time::Duration;

use anyhow::{Result, bail};
use berth_sdk::{Build, BuildLine, Client};
use indicatif::{ProgressBar, ProgressStyle};

use crate::output::printable;

const TICK: Duration = Duration::from_millis(200);
const PULLING: &str = "{spinner} pulling {wide_bar} {bytes}/{total_bytes} {elapsed}";
const BUILDING: &str = "{spinner} building {wide_bar} {pos}/{len} steps {elapsed}";

/// Gives the build once it is ready. Its failure is the error.
pub async fn follow(
    client: &Client,
    id: &str,
    mut show: impl FnMut(&BuildLine) -> Result<()>,
) -> Result<Build> {
    let pulling = ProgressStyle::with_template(PULLING)?;
    let building = ProgressStyle::with_template(BUILDING)?;
    let bar = ProgressBar::new(0).with_style(building.clone());
    bar.enable_steady_tick(TICK);
    let mut shown = Ok(());
    let ended = client.follow_build(id, |build| {
        let progress = build.progress;
        let (style, done, total) = match progress.bytes_pulled < progress.image_bytes {
            true => (&pulling, progress.bytes_pulled, progress.image_bytes),
            false => (&building, progress.steps_done, progress.steps),
        };
        bar.set_style(style.clone());
        bar.update(|state| {
            state.set_len(total);
            state.set_pos(done);
        });
        if shown.is_ok() && !build.log.is_empty() {
            shown = bar.suspend(|| build.log.iter().try_for_each(&mut show));
        }
    });
    let ended = ended.await;
    bar.finish_and_clear();
    let build = shown.and(Ok(ended?))?;
    if let Some(error) = &build.error {
        bail!("the build failed: {error}");
    }
    Ok(build)
}

/// The failure is left out, since it ends the command as its error.
pub fn to_stderr(line: &BuildLine) -> Result<()> {
    if line.level != "error" {
        // A build goes on although nobody reads its log.
        writeln!(io::stderr(), "{}", printable(&text_of(line))).ok();
    }
    Ok(())
}

pub fn text_of(line: &BuildLine) -> String {
    line.message.replace('\t', "    ")
}
