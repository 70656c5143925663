//! A host that speaks the real contract, runs nothing, and reports only when told to.

use std::collections::{HashMap, HashSet};
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard};

use berth_model::{HostId, Sandbox, SnapshotId};
use berth_proto::guest::Frame;
use berth_proto::host::control_client::ControlClient;
use berth_proto::host::host_server::{Host, HostServer};
use berth_proto::host::*;
use berth_proto::transport;
use futures::StreamExt;
use tokio::sync::{RwLock, mpsc};
use tokio_stream::wrappers::{ReceiverStream, UnixListenerStream};
use tonic::transport::Channel;
use tonic::{Request, Response, Status, Streaming};

#[derive(Default)]
pub struct Script {
    /// By ID, each with the deadline and rules that it was last sent.
    pub running: HashMap<String, StartRequest>,
    pub ended: Vec<EndedSandbox>,
    pub starts_asked: usize,
    pub open_calls: usize,
    /// The answer to every call.
    pub refusal: Option<Status>,
    /// It starts sandboxes, and the connection breaks before it can say so.
    pub loses_answers: bool,
    /// What its snapshots need. Without one it takes none.
    pub image: Option<SnapshotId>,
    pub snapshots_taken: usize,
    pub last_snapshot: String,
    /// The IDs of the volumes whose images it sees.
    pub volumes: HashSet<String>,
    pub connections: usize,
    pub free_memory_mib: u64,
    pub platform: &'static str,
}

impl Script {
    pub fn roomy(image: Option<SnapshotId>) -> Self {
        Self {
            image,
            free_memory_mib: 100_000,
            platform: "gvisor usual",
            ..Self::default()
        }
    }
}

#[derive(Clone)]
pub struct ScriptedHost {
    pub id: HostId,
    /// Starts wait while a test holds this for writing.
    pub start_gate: Arc<RwLock<()>>,
    /// Likewise for the answers to snapshots.
    pub snapshot_gate: Arc<RwLock<()>>,
    script: Arc<Mutex<Script>>,
    address: String,
    control_address: String,
}

impl ScriptedHost {
    pub async fn start(dir: &Path) -> Self {
        let id = HostId::random();
        let socket = dir.join(id.to_string());
        let host = Self {
            id,
            start_gate: Arc::default(),
            snapshot_gate: Arc::default(),
            script: Arc::default(),
            address: transport::unix_address(&socket),
            control_address: transport::unix_address(&dir.join("control")),
        };
        let incoming = UnixListenerStream::new(transport::listen(&socket).unwrap());
        let script = host.script.clone();
        let incoming = incoming.inspect(move |_| script.lock().unwrap().connections += 1);
        let server = transport::server().add_service(HostServer::new(host.clone()));
        tokio::spawn(server.serve_with_incoming(incoming));
        host.report().await;
        host
    }

    pub fn script(&self) -> MutexGuard<'_, Script> {
        self.script.lock().unwrap()
    }

    /// What it holds for a sandbox that it runs.
    pub fn held(&self, sandbox: &Sandbox) -> Option<StartRequest> {
        self.script().running.get(sandbox.id.as_str()).cloned()
    }

    pub fn end(&self, sandbox: &Sandbox, cause: EndCause, reason: &str) {
        let mut script = self.script();
        let ended = EndedSandbox {
            sandbox: script.running.remove(sandbox.id.as_str()).unwrap().sandbox,
            cause: cause.into(),
            reason: reason.into(),
        };
        script.ended.push(ended);
    }

    pub fn control(&self) -> ControlClient<Channel> {
        ControlClient::new(transport::channel(&self.control_address).unwrap())
    }

    pub fn compose_report(&self) -> HostReport {
        let mut script = self.script();
        let running = script.running.values().map(|held| RunningSandbox {
            sandbox: held.sandbox.clone(),
            deadline_unix_ms: held.deadline_unix_ms,
            rules_version: held.rules.as_ref().map_or(0, |rules| rules.version),
        });
        HostReport {
            host: self.id.to_string(),
            address: self.address.clone(),
            isolation: "gvisor".into(),
            running: running.collect(),
            ended: std::mem::take(&mut script.ended),
            templates: vec!["base".into()],
            platform: script.platform.into(),
            capacity: Some(Capacity {
                max_sandboxes: 1000,
                memory_mib: script.free_memory_mib,
                memory_claimed_mib: 0,
            }),
            ..HostReport::default()
        }
    }

    /// Sends a report, and kills what the answer says to kill.
    pub async fn send(&self, report: HostReport) -> HostOrders {
        let orders = self.control().report(report).await.unwrap().into_inner();
        let mut script = self.script();
        script.running.retain(|_, held| {
            !orders
                .kill
                .iter()
                .any(|unwanted| held.sandbox.as_ref() == Some(unwanted))
        });
        orders
    }

    pub async fn report(&self) -> HostOrders {
        self.send(self.compose_report()).await
    }

    fn willing(&self) -> Result<(), Status> {
        self.script().refusal.clone().map_or(Ok(()), Err)
    }

    fn with(
        &self,
        sandbox: &Option<SandboxRef>,
        change: impl FnOnce(&mut StartRequest),
    ) -> Result<(), Status> {
        self.willing()?;
        let mut script = self.script();
        let held = script
            .running
            .values_mut()
            .find(|held| held.sandbox == *sandbox);
        held.map(change)
            .ok_or_else(|| Status::not_found("it does not run here"))
    }
}

type Answer<T> = Result<Response<T>, Status>;

#[tonic::async_trait]
impl Host for ScriptedHost {
    type VolumeStream = ReceiverStream<Result<VolumeOutput, Status>>;

    async fn volume(&self, request: Request<Streaming<VolumeInput>>) -> Answer<Self::VolumeStream> {
        let first = request.into_inner().message().await?;
        let Some(volume_input::Input::Open(open)) = first.and_then(|first| first.input) else {
            return Err(Status::invalid_argument("the call was not opened"));
        };
        self.willing()?;
        match open.call {
            Some(volume_open::Call::Format(_)) => self.script().volumes.insert(open.volume),
            Some(volume_open::Call::Destroy(_)) => self.script().volumes.remove(&open.volume),
            _ => return Err(Status::unimplemented("its volumes have no content")),
        };
        let (answer, outputs) = mpsc::channel(1);
        let output = Some(volume_output::Output::End(Default::default()));
        answer.try_send(Ok(VolumeOutput { output })).unwrap();
        Ok(Response::new(ReceiverStream::new(outputs)))
    }

    async fn start(&self, request: Request<StartRequest>) -> Answer<StartResponse> {
        let request = request.into_inner();
        self.script().starts_asked += 1;
        drop(self.start_gate.read().await);
        self.willing()?;
        let id = request.sandbox.clone().unwrap().id;
        self.script().running.entry(id).or_insert(request);
        if self.script().loses_answers {
            std::panic::resume_unwind(Box::new("the answer is lost"));
        }
        let path = StartPath::Pool.into();
        Ok(Response::new(StartResponse { path }))
    }

    async fn set_deadline(
        &self,
        request: Request<SetDeadlineRequest>,
    ) -> Answer<SetDeadlineResponse> {
        let request = request.into_inner();
        self.with(&request.sandbox, |held| {
            held.deadline_unix_ms = request.deadline_unix_ms
        })?;
        Ok(Response::new(SetDeadlineResponse {}))
    }

    async fn set_rules(&self, request: Request<SetRulesRequest>) -> Answer<SetRulesResponse> {
        let request = request.into_inner();
        self.with(&request.sandbox, |held| held.rules = request.rules)?;
        Ok(Response::new(SetRulesResponse {}))
    }

    async fn kill(&self, request: Request<KillRequest>) -> Answer<KillResponse> {
        self.willing()?;
        let sandbox = request.into_inner().sandbox;
        self.script()
            .running
            .retain(|_, held| held.sandbox != sandbox);
        Ok(Response::new(KillResponse {}))
    }

    async fn snapshot(&self, request: Request<SnapshotRequest>) -> Answer<SnapshotResponse> {
        let Some(image) = self.script().image else {
            return Err(Status::failed_precondition("this host stores no snapshots"));
        };
        self.script().last_snapshot = request.into_inner().snapshot;
        self.script().snapshots_taken += 1;
        drop(self.snapshot_gate.read().await);
        Ok(Response::new(SnapshotResponse {
            root: image.to_string(),
            ..SnapshotResponse::default()
        }))
    }

    async fn thaw(&self, request: Request<ThawRequest>) -> Answer<ThawResponse> {
        self.with(&request.get_ref().sandbox, |_| {})?;
        Ok(Response::new(ThawResponse {}))
    }

    async fn resolve_image(&self, _: Request<ImageSource>) -> Answer<ResolvedImage> {
        Err(Status::failed_precondition("this host pulls no images"))
    }

    type MakeImageStream = ReceiverStream<Result<ImageProgress, Status>>;

    async fn make_image(&self, _: Request<MakeImageRequest>) -> Answer<Self::MakeImageStream> {
        Err(Status::failed_precondition("this host pulls no images"))
    }

    type GuestStream = ReceiverStream<Result<Frame, Status>>;

    /// Sends back every frame.
    async fn guest(&self, request: Request<Streaming<GuestInput>>) -> Answer<Self::GuestStream> {
        let mut input = request.into_inner();
        let first = input.message().await?.and_then(|message| message.input);
        let Some(guest_input::Input::Open(open)) = first else {
            return Err(Status::invalid_argument("the call was not opened"));
        };
        self.with(&open.sandbox, |_| {})?;
        self.script().open_calls += 1;
        let (host, (echo, frames)) = (self.clone(), mpsc::channel(1));
        tokio::spawn(async move {
            while let Ok(Some(message)) = input.message().await
                && let Some(guest_input::Input::Frame(frame)) = message.input
            {
                let answer = host.with(&open.sandbox, |_| {}).map(|()| frame);
                echo.send(answer).await.ok();
            }
            host.script().open_calls -= 1;
        });
        Ok(Response::new(ReceiverStream::new(frames)))
    }

    async fn create_watcher(&self, _: Request<GuestOpen>) -> Answer<WatcherResponse> {
        Err(Status::failed_precondition("this host has no files"))
    }

    async fn poll_watcher(&self, _: Request<PollWatcherRequest>) -> Answer<WatcherResponse> {
        Err(Status::failed_precondition("this host has no files"))
    }

    async fn metrics(&self, request: Request<MetricsRequest>) -> Answer<MetricsResponse> {
        self.with(&request.get_ref().sandbox, |_| {})?;
        Ok(Response::new(MetricsResponse::default()))
    }

    async fn logs(&self, request: Request<LogsRequest>) -> Answer<LogsResponse> {
        self.with(&request.get_ref().sandbox, |_| {})?;
        Ok(Response::new(LogsResponse::default()))
    }
}
