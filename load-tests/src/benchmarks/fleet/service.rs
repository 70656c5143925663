//! The `Host` service of a simulated host. It refuses whatever would need a guest or a disk.

use std::sync::Arc;

use berth_proto::guest::Frame;
use berth_proto::host::host_server::Host;
use berth_proto::host::*;
use futures::stream::Empty;
use tonic::{Request, Response, Status, Streaming};

use super::host::SimulatedHost;

pub struct Service(pub Arc<SimulatedHost>);

type Answer<T> = Result<Response<T>, Status>;
type NoStream<T> = Empty<Result<T, Status>>;

impl Service {
    fn change(
        &self,
        sandbox: Option<SandboxRef>,
        change: impl FnOnce(&mut RunningSandbox),
    ) -> Result<(), Status> {
        let mut state = self.0.state();
        let held = sandbox.and_then(|sandbox| state.running.get_mut(&sandbox.id));
        held.map(change)
            .ok_or_else(|| Status::not_found("it does not run here"))
    }
}

fn refuse<T>() -> Answer<T> {
    Err(Status::unimplemented("a simulated host has no guests"))
}

#[tonic::async_trait]
impl Host for Service {
    type GuestStream = NoStream<Frame>;
    type VolumeStream = NoStream<VolumeOutput>;
    type MakeImageStream = NoStream<ImageProgress>;

    async fn start(&self, request: Request<StartRequest>) -> Answer<StartResponse> {
        let path = self.0.start(request.into_inner()).into();
        Ok(Response::new(StartResponse { path }))
    }

    async fn set_deadline(
        &self,
        request: Request<SetDeadlineRequest>,
    ) -> Answer<SetDeadlineResponse> {
        let request = request.into_inner();
        self.change(request.sandbox, |held| {
            held.deadline_unix_ms = request.deadline_unix_ms;
        })?;
        Ok(Response::new(SetDeadlineResponse {}))
    }

    async fn set_rules(&self, request: Request<SetRulesRequest>) -> Answer<SetRulesResponse> {
        let request = request.into_inner();
        let version = request.rules.map_or(0, |rules| rules.version);
        self.change(request.sandbox, |held| {
            held.rules_version = held.rules_version.max(version);
        })?;
        Ok(Response::new(SetRulesResponse {}))
    }

    async fn kill(&self, request: Request<KillRequest>) -> Answer<KillResponse> {
        self.0
            .kill(request.into_inner().sandbox.unwrap_or_default());
        Ok(Response::new(KillResponse {}))
    }

    async fn snapshot(&self, _: Request<SnapshotRequest>) -> Answer<SnapshotResponse> {
        refuse()
    }

    async fn thaw(&self, _: Request<ThawRequest>) -> Answer<ThawResponse> {
        refuse()
    }

    async fn guest(&self, _: Request<Streaming<GuestInput>>) -> Answer<Self::GuestStream> {
        refuse()
    }

    async fn create_watcher(&self, _: Request<GuestOpen>) -> Answer<WatcherResponse> {
        refuse()
    }

    async fn poll_watcher(&self, _: Request<PollWatcherRequest>) -> Answer<WatcherResponse> {
        refuse()
    }

    async fn metrics(&self, _: Request<MetricsRequest>) -> Answer<MetricsResponse> {
        refuse()
    }

    async fn logs(&self, _: Request<LogsRequest>) -> Answer<LogsResponse> {
        refuse()
    }

    async fn volume(&self, _: Request<Streaming<VolumeInput>>) -> Answer<Self::VolumeStream> {
        refuse()
    }

    async fn resolve_image(&self, _: Request<ImageSource>) -> Answer<ResolvedImage> {
        refuse()
    }

    async fn make_image(&self, _: Request<MakeImageRequest>) -> Answer<Self::MakeImageStream> {
        refuse()
    }
}
