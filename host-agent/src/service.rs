//! The `Host` gRPC service.

use std::str::FromStr;
use std::sync::Arc;

use berth_model::IdError;
use berth_proto::guest::Frame;
use berth_proto::host::make_image_request::Material as Asked;
use berth_proto::host::{
    GuestInput, GuestOpen, ImageProgress, ImageSource, KillRequest, KillResponse, LogsRequest,
    LogsResponse, MakeImageRequest, MetricsRequest, MetricsResponse, PollWatcherRequest,
    ResolvedImage, SetDeadlineRequest, SetDeadlineResponse, SetRulesRequest, SetRulesResponse,
    SnapshotRequest, SnapshotResponse, StartRequest, StartResponse, ThawRequest, ThawResponse,
    VolumeInput, VolumeOutput, WatcherResponse, host_server,
};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Response, Status, Streaming};

use crate::host::Host;
use crate::pool::{Origin, Template};
use crate::pull::{self, ImageOrder, Material};
use crate::records::SandboxRecord;
use crate::relay;
use crate::sandbox::{Change, Owner, Rules, SnapshotOrder};
use crate::volumes;

type Answer<T> = Result<Response<T>, Status>;

pub struct Service(pub Arc<Host>);

#[tonic::async_trait]
impl host_server::Host for Service {
    async fn start(&self, request: Request<StartRequest>) -> Answer<StartResponse> {
        let (host, request) = (&self.0, request.into_inner());
        let memory_use = request.memory();
        // A refusal means that it does not run here, so a repeat is never refused.
        if let Ok(earlier) = host.registry.find(request.sandbox.as_ref()) {
            let path = earlier.running().await?.1.into();
            return Ok(Response::new(StartResponse { path }));
        }
        let origin = Origin::try_from(request.origin.unwrap_or_default())?;
        if host.shutdown.is_cancelled() {
            return Err(Status::unavailable("the host agent is stopping"));
        }
        host.lease.require().await?;
        host.disk.check()?;
        let rules = Rules::try_from(request.rules.unwrap_or_default())?;
        let reference = request.sandbox.unwrap_or_default();
        let record = SandboxRecord {
            id: parse(&reference.id)?,
            generation: reference.generation,
            team: request.team,
            deadline_unix_ms: request.deadline_unix_ms,
            guest_key: Vec::new(),
            env: request.env,
            default_user: request.default_user,
            default_workdir: request.default_workdir,
            root_denied: rules.policy.root_denied(),
            volumes: volumes::parse_mounts(request.volumes)?,
            audit_grant: request.audit_grant.into(),
            last_pause: None,
        };
        let owner = Owner::new(host, record, origin.resources, Some(rules));
        let sandbox = match host.registry.admit(owner.sandbox())? {
            Some(earlier) => earlier,
            None => {
                let sandbox = owner.sandbox().clone();
                host.machines.tasks.spawn(owner.start(origin, memory_use));
                sandbox
            }
        };
        let (_, path) = sandbox.running().await?;
        if let (true, Template::Stored(snapshot)) = (request.last_use, origin.template) {
            host.storage.forget(snapshot);
        }
        Ok(Response::new(StartResponse { path: path.into() }))
    }

    async fn set_deadline(
        &self,
        request: Request<SetDeadlineRequest>,
    ) -> Answer<SetDeadlineResponse> {
        let request = request.into_inner();
        let sandbox = self.0.registry.find(request.sandbox.as_ref())?;
        let change = Change::Deadline(request.deadline_unix_ms);
        sandbox.change(change).await?;
        Ok(Response::new(SetDeadlineResponse {}))
    }

    async fn set_rules(&self, request: Request<SetRulesRequest>) -> Answer<SetRulesResponse> {
        let request = request.into_inner();
        let sandbox = self.0.registry.find(request.sandbox.as_ref())?;
        let rules = Rules::try_from(request.rules.unwrap_or_default())?;
        sandbox.change(Change::Rules(Arc::new(rules))).await?;
        Ok(Response::new(SetRulesResponse {}))
    }

    async fn kill(&self, request: Request<KillRequest>) -> Answer<KillResponse> {
        if let Ok(sandbox) = self.0.registry.find(request.get_ref().sandbox.as_ref()) {
            sandbox.kill();
            sandbox.gone().await;
        }
        Ok(Response::new(KillResponse {}))
    }

    async fn snapshot(&self, request: Request<SnapshotRequest>) -> Answer<SnapshotResponse> {
        let request = request.into_inner();
        let sandbox = self.0.registry.find(request.sandbox.as_ref())?;
        self.0.lease.require().await?;
        self.0
            .disk
            .check()
            .map_err(|full| Status::unavailable(full.message()))?;
        let order = SnapshotOrder {
            id: parse(&request.snapshot)?,
            team: parse(&sandbox.team)?,
            memory: request.memory,
            freeze: request.freeze,
        };
        let stored = sandbox.snapshot(self.0.clone(), order).await?;
        Ok(Response::new(stored))
    }

    async fn thaw(&self, request: Request<ThawRequest>) -> Answer<ThawResponse> {
        self.0
            .registry
            .find(request.get_ref().sandbox.as_ref())?
            .thaw();
        Ok(Response::new(ThawResponse {}))
    }

    type GuestStream = ReceiverStream<Result<Frame, Status>>;

    async fn guest(&self, request: Request<Streaming<GuestInput>>) -> Answer<Self::GuestStream> {
        self.0.lease.require().await?;
        let frames = relay::open(&self.0.registry, request.into_inner()).await?;
        Ok(Response::new(ReceiverStream::new(frames)))
    }

    async fn create_watcher(&self, request: Request<GuestOpen>) -> Answer<WatcherResponse> {
        self.0.lease.require().await?;
        let created = relay::create_watcher(&self.0.registry, request.into_inner());
        Ok(Response::new(created.await?))
    }

    async fn poll_watcher(&self, request: Request<PollWatcherRequest>) -> Answer<WatcherResponse> {
        let request = request.into_inner();
        let sandbox = self.0.registry.find(request.sandbox.as_ref())?;
        Ok(Response::new(
            sandbox.watchers.poll(&request.watcher, request.remove)?,
        ))
    }

    async fn metrics(&self, request: Request<MetricsRequest>) -> Answer<MetricsResponse> {
        let sandbox = self.0.registry.find(request.get_ref().sandbox.as_ref())?;
        let (instance, _) = sandbox.running().await?;
        let samples = sandbox.samples.all(&instance).await;
        Ok(Response::new(MetricsResponse { samples }))
    }

    async fn logs(&self, request: Request<LogsRequest>) -> Answer<LogsResponse> {
        let sandbox = self.0.registry.find(request.get_ref().sandbox.as_ref())?;
        let lines = sandbox.logs.since(request.get_ref().since_unix_ms);
        Ok(Response::new(LogsResponse { lines }))
    }

    type VolumeStream = ReceiverStream<Result<VolumeOutput, Status>>;

    async fn volume(&self, request: Request<Streaming<VolumeInput>>) -> Answer<Self::VolumeStream> {
        let outputs = volumes::answer(self.0.clone(), request.into_inner()).await?;
        Ok(Response::new(ReceiverStream::new(outputs)))
    }

    async fn resolve_image(&self, request: Request<ImageSource>) -> Answer<ResolvedImage> {
        let resolved = self.0.puller.resolve(request.into_inner()).await?;
        Ok(Response::new(resolved))
    }

    type MakeImageStream = ReceiverStream<Result<ImageProgress, Status>>;

    async fn make_image(
        &self,
        request: Request<MakeImageRequest>,
    ) -> Answer<Self::MakeImageStream> {
        let request = request.into_inner();
        let order = ImageOrder {
            material: match request.material {
                Some(Asked::Pull(source)) => Material::Pull(source),
                Some(Asked::Flatten(snapshot)) => Material::Flatten(parse(&snapshot)?),
                None => return Err(Status::invalid_argument("say what to make the image of")),
            },
            snapshot: parse(&request.snapshot)?,
            team: parse(&request.team)?,
        };
        let progress = pull::start(self.0.clone(), order);
        Ok(Response::new(ReceiverStream::new(progress)))
    }
}

pub fn parse<T: FromStr<Err = IdError>>(id: &str) -> Result<T, Status> {
    let invalid = |error: IdError| Status::invalid_argument(error.to_string());
    id.parse().map_err(invalid)
}
