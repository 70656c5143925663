//! The audit rows for changes that leave a sandbox's copy of a user's folder.

use berth_model::Caller;
use berth_model::audit::Event;
use serde_json::{Value, json};

use crate::{Error, Route, Scheduler};

const PATHS_PER_ROW: usize = 500;
/// The guest picks the paths, and must not fill the trail with them.
const MAX_PATH_BYTES_RECORDED: usize = 1 << 20;

pub struct ChangesEvent {
    pub kind: &'static str,
    pub outcome: &'static str,
    /// An object, to which the paths are added.
    pub detail: Value,
    pub paths: Vec<String>,
}

impl Scheduler {
    /// `route` shows that the caller may enter the sandbox. Many paths take several rows.
    pub async fn record_changes(
        &self,
        caller: &Caller,
        route: &Route,
        event: ChangesEvent,
    ) -> Result<(), Error> {
        let mut bytes = 0;
        let fits = |path: &&String| {
            bytes += path.len();
            bytes <= MAX_PATH_BYTES_RECORDED
        };
        let recorded = &event.paths[..event.paths.iter().take_while(fits).count()];
        let mut details: Vec<_> = recorded
            .chunks(PATHS_PER_ROW)
            .map(|paths| {
                let mut detail = event.detail.clone();
                detail["paths"] = json!(paths);
                detail["path_count"] = json!(event.paths.len());
                detail
            })
            .collect();
        if details.is_empty() {
            details.push(event.detail);
        }
        let rows = details.into_iter().map(|detail| {
            let row = Event::new(event.kind, &caller.actor, detail).of_sandbox(&route.sandbox);
            (route.team, row.with_outcome(event.outcome))
        });
        Ok(self.store().record_all(&Vec::from_iter(rows)).await?)
    }
}
