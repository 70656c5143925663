//! A build's last phase, which ends in the snapshot with memory.

use berth_model::Pairs;
use berth_model::template::{Defaults, Job};
use berth_store::Product;
use serde_json::json;

use super::builder::{Builder, key};
use super::workshop::Workshop;
use crate::Error;

impl Builder<'_> {
    /// Boots the finished files, so that the template is the same whichever steps were cached.
    pub async fn finish(mut self) -> Result<Product, Error> {
        let (scheduler, caller, build) = (self.scheduler, self.caller, self.build);
        // These take their variables from the sandbox that they run in.
        let job = |argv: &Vec<String>| Job {
            env: Pairs::new(),
            ..self.job(argv)
        };
        let defaults = Defaults {
            resources: build.resources,
            user: (self.stage.user.clone()).unwrap_or(Defaults::default().user),
            workdir: self.stage.workdir.clone().unwrap_or_default(),
            env: self.stage.env.clone(),
            start: self.recipe.start.as_ref().map(job),
            ready: self.recipe.ready.as_ref().map(job),
            min_isolation: self.stage.min_isolation,
        };
        let work = json!({ "finish": [build.template_id, defaults] });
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
        workshop.start_up(&defaults, Some(self.log)).await?;
        let snapshot = workshop.snapshot(true).await?;
        self.cache(&key, snapshot).await?;
        Ok(Product { snapshot, defaults })
    }
}
