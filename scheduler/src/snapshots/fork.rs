//! Forking: one snapshot of a running sandbox, and any number of new sandboxes from it.

use std::ops::RangeInclusive;
use std::time::Duration;

use berth_model::{Caller, Permission, Sandbox, audit, limits};
use berth_proto::host::MemoryUse;
use futures::{StreamExt, stream};
use serde_json::json;

use super::Capture;
use crate::templates::Template;
use crate::{Error, NewSandbox, Scheduler};

pub const FORK_COUNT: RangeInclusive<u32> = 1..=100;
/// So that other starts get their turn on a host in between.
const PARALLEL_FORKS: usize = 4;

impl Scheduler {
    /// The source runs on. Each fork has its memory, files, variables and network rules, and fails
    /// or starts on its own.
    pub async fn fork(
        &self,
        caller: &Caller,
        id_or_name: &str,
        count: u32,
        timeout: Option<Duration>,
    ) -> Result<Vec<Result<Sandbox, Error>>, Error> {
        self.require(caller, Permission::Sandboxes).await?;
        limits::check_range("the number of forks", count, FORK_COUNT)?;
        let (source, caller) = (self.get(caller, id_or_name).await?, caller.clone());
        let request = NewSandbox {
            timeout,
            metadata: source.metadata.clone(),
            settings: source.settings.clone(),
            access: self.access_of(&source).await?.0,
            ..NewSandbox::default()
        };
        crate::create::check(&request)?;
        self.operation(source.team, |scheduler| async move {
            let defaults = scheduler.defaults_of(&source).await?;
            let capture = Capture {
                memory: true,
                freeze: false,
            };
            let taken = scheduler.take_snapshot(&source, capture).await?;
            let detail =
                json!({ "snapshot": taken.id, "count": count, "bytes_stored": taken.bytes_stored });
            let event = audit::Event::new("sandbox.fork", &caller.actor, detail);
            let event = event.of_sandbox(&source.id);
            if let Err(error) = scheduler.store().record(source.team, &event).await {
                scheduler.release(source.team, taken.id).await;
                return Err(error.into());
            }
            let template = Template {
                id: source.template.clone(),
                name: source.settings.template_name.clone(),
                snapshot: Some(taken.id),
                defaults,
                memory: MemoryUse::Required,
            };
            let forks = (0..count).map(|_| scheduler.admit(&caller, &request, &template));
            let forks = stream::iter(forks.collect::<Vec<_>>());
            let forks = forks.buffered(PARALLEL_FORKS).collect::<Vec<_>>().await;
            scheduler.release(source.team, taken.id).await;
            Ok(forks)
        })
        .await
    }
}
