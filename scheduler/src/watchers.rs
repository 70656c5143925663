//! Watches that a client polls. Their events wait on the sandbox's host, so any replica can answer.

use berth_proto::guest::Request;
use berth_proto::host::{GuestOpen, PollWatcherRequest, WatcherResponse};

use crate::fleet::{self, CALL_WAIT};
use crate::{Error, Route, Scheduler};

impl Scheduler {
    pub async fn create_watcher(
        &self,
        route: &Route,
        actor: &str,
        request: Request,
    ) -> Result<WatcherResponse, Error> {
        let request = &request;
        self.along(route, |route| async move {
            let open = GuestOpen {
                sandbox: Some(fleet::reference(&route.sandbox, route.generation)),
                actor: actor.to_owned(),
                request: Some(request.clone()),
            };
            let mut host = self.carrier(route.host).await?.client();
            fleet::within(CALL_WAIT, host.create_watcher(open)).await
        })
        .await
    }

    /// Collects the events that wait, or with `remove` ends the watcher.
    pub async fn poll_watcher(
        &self,
        route: &Route,
        watcher: &str,
        remove: bool,
    ) -> Result<WatcherResponse, Error> {
        self.along(route, |route| async move {
            let request = PollWatcherRequest {
                sandbox: Some(fleet::reference(&route.sandbox, route.generation)),
                watcher: watcher.to_owned(),
                remove,
            };
            let mut host = self.carrier(route.host).await?.client();
            fleet::within(CALL_WAIT, host.poll_watcher(request)).await
        })
        .await
    }
}
