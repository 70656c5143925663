//! A build's last phase: the start command, the ready check and the snapshot with memory.

use std::pin::pin;
use std::time::Duration;

use berth_model::template::Defaults;
use berth_store::Product;
use serde_json::json;
use tokio::time::{sleep, timeout};

use super::builder::{Builder, key, succeed};
use super::workshop::{Job, Workshop};
use crate::Error;

const READY_WAIT: Duration = Duration::from_secs(600);
const READY_RETRY: Duration = Duration::from_secs(2);
/// What a start command without a ready check gets.
const START_GRACE: Duration = Duration::from_secs(2);

impl Builder<'_> {
    /// Boots the finished files, so that the template is the same whichever steps were cached.
    pub async fn finish(mut self) -> Result<Product, Error> {
        let (scheduler, caller, build) = (self.scheduler, self.caller, self.build);
        let defaults = Defaults {
            resources: build.resources,
            user: (self.stage.user.clone()).unwrap_or(Defaults::default().user),
            workdir: self.stage.workdir.clone().unwrap_or_default(),
            env: self.stage.env.clone(),
        };
        let job = |argv: &Option<Vec<String>>| argv.as_ref().map(|argv| self.job(argv));
        let (start, ready) = (job(&self.recipe.start), job(&self.recipe.ready));
        let work = json!({ "finish": [build.template_id, defaults, start, ready] });
        let key = key(self.stage.snapshot, &work);
        self.log.info("Capturing the template");
        if let Some(snapshot) = self.cached(&key).await? {
            return Ok(Product { snapshot, defaults });
        }
        if self.workshop.take().is_some() {
            scheduler.close_workshops(caller.team, build.id).await;
        }
        self.flatten_if_large().await?;
        let files = self.stage.snapshot;
        let workshop = Workshop::open(scheduler, caller, build, files, defaults.clone()).await?;
        workshop.home(&defaults.user).await?;
        self.start(&workshop, start, ready).await?;
        let snapshot = workshop.snapshot(true).await?;
        self.cache(&key, snapshot).await?;
        Ok(Product { snapshot, defaults })
    }

    async fn start(
        &self,
        workshop: &Workshop,
        start: Option<Job>,
        ready: Option<Job>,
    ) -> Result<(), Error> {
        let mut becomes_ready = pin!(async {
            let Some(ready) = &ready else {
                sleep(start.as_ref().map_or(Duration::ZERO, |_| START_GRACE)).await;
                return Ok(());
            };
            timeout(READY_WAIT, self.await_success(workshop, ready))
                .await
                .map_err(|_| {
                    let minutes = READY_WAIT.as_secs() / 60;
                    Error::invalid(format!("the ready check did not pass in {minutes} minutes"))
                })?
        });
        if let Some(start) = &start {
            self.log.info("Running the start command");
            // A ready check that passes at once must not cut off the command's start.
            let running = workshop.start(start).await?;
            tokio::select! {
                ended = running.follow(self.log) => succeed("the start command", ended?)?,
                ready = &mut becomes_ready => return ready,
            }
        }
        becomes_ready.await
    }

    async fn await_success(&self, workshop: &Workshop, check: &Job) -> Result<(), Error> {
        self.log.info("Waiting for the ready check");
        while workshop.run(check, self.log).await?.is_some() {
            sleep(READY_RETRY).await;
        }
        Ok(())
    }
}
