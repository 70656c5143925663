//! The `Sandboxes` service: each call authenticates, then translates.

use berth_model::limits::timeout_from_seconds;
use berth_model::{Caller, SandboxFilter};
use berth_proto::public::sandboxes_server::Sandboxes;
use berth_proto::public::{self as proto, Chunk, PathRequest, WriteRequest};
use berth_scheduler::PageRequest;
use futures::stream::BoxStream;
use futures::{Stream, StreamExt, TryStreamExt};
use tonic::{Request, Response, Status, Streaming};

use super::{exec, upload};
use crate::guest::Guest;
use crate::public::state::{CreateSnapshot, ForkSandbox, PauseSandbox, ResumeSandbox};
use crate::public::{Api, ApiError, Result, command, files, views};

type Answer<T> = std::result::Result<Response<T>, Status>;
type Answers<T> = BoxStream<'static, std::result::Result<T, Status>>;

impl Api {
    async fn accept<T>(&self, request: Request<T>) -> Result<(Caller, T)> {
        let (metadata, _, message) = request.into_parts();
        Ok((self.authenticate(&metadata.into_headers()).await?, message))
    }

    async fn accept_path(&self, request: Request<PathRequest>) -> Result<(Guest, String)> {
        let (caller, request) = self.accept(request).await?;
        let guest = self.enter(&caller, &request.sandbox, &request.user).await?;
        Ok((guest, request.path))
    }
}

fn answer<T>(message: impl Into<T>) -> Answer<T> {
    Ok(Response::new(message.into()))
}

fn stream<T>(messages: impl Stream<Item = Result<T>> + Send + 'static) -> Answer<Answers<T>> {
    Ok(Response::new(messages.err_into().boxed()))
}

/// Converts by way of the view `V`, which REST shows too.
fn each<V, T: From<V>>(items: Vec<impl Into<V>>) -> Vec<T> {
    items.into_iter().map(|item| item.into().into()).collect()
}

#[tonic::async_trait]
impl Sandboxes for Api {
    type ExecStream = Answers<proto::ExecResponse>;
    type ReadFileStream = Answers<Chunk>;
    type ReadArchiveStream = Answers<Chunk>;

    async fn create(&self, request: Request<proto::CreateRequest>) -> Answer<proto::Sandbox> {
        let (caller, mut request) = self.accept(request).await?;
        let key = request.idempotency_key.take();
        answer(Api::create(self, &caller, request.into(), key).await?)
    }

    async fn get(&self, request: Request<proto::GetRequest>) -> Answer<proto::Sandbox> {
        let (caller, request) = self.accept(request).await?;
        let sandbox = self.scheduler.get(&caller, &request.sandbox).await;
        answer(views::Sandbox::from(sandbox.map_err(ApiError::from)?))
    }

    async fn list(&self, request: Request<proto::ListRequest>) -> Answer<proto::ListResponse> {
        let (caller, request) = self.accept(request).await?;
        let filter = SandboxFilter {
            template: request.template,
            metadata: request.metadata.into_iter().collect(),
            ..SandboxFilter::default()
        };
        let (limit, token) = (request.limit, request.cursor);
        let page = self
            .scheduler
            .list(&caller, filter, PageRequest { limit, token })
            .await;
        let page = page.map_err(ApiError::from)?;
        answer(proto::ListResponse {
            items: each::<views::Sandbox, _>(page.items),
            next_cursor: page.next,
        })
    }

    async fn set_timeout(
        &self,
        request: Request<proto::SetTimeoutRequest>,
    ) -> Answer<proto::Sandbox> {
        let (caller, request) = self.accept(request).await?;
        let timeout = timeout_from_seconds(request.timeout_seconds).map_err(ApiError::from)?;
        let sandbox = self
            .scheduler
            .set_timeout(&caller, &request.sandbox, timeout)
            .await;
        answer(views::Sandbox::from(sandbox.map_err(ApiError::from)?))
    }

    async fn kill(&self, request: Request<proto::KillRequest>) -> Answer<proto::KillResponse> {
        let (caller, request) = self.accept(request).await?;
        let killed = self.scheduler.kill(&caller, &request.sandbox).await;
        killed.map_err(ApiError::from)?;
        answer(proto::KillResponse {})
    }

    async fn pause(&self, request: Request<proto::PauseRequest>) -> Answer<proto::Sandbox> {
        let (
            caller,
            proto::PauseRequest {
                sandbox,
                files_only,
            },
        ) = self.accept(request).await?;
        let request = PauseSandbox { files_only };
        answer(self.pause_sandbox(&caller, &sandbox, request).await?)
    }

    async fn resume(&self, request: Request<proto::ResumeRequest>) -> Answer<proto::Sandbox> {
        let (
            caller,
            proto::ResumeRequest {
                sandbox,
                timeout_seconds,
                files_only,
            },
        ) = self.accept(request).await?;
        let request = ResumeSandbox {
            timeout_seconds,
            files_only,
        };
        answer(self.resume_sandbox(&caller, &sandbox, request).await?)
    }

    async fn fork(&self, request: Request<proto::ForkRequest>) -> Answer<proto::ForkResponse> {
        let (
            caller,
            proto::ForkRequest {
                sandbox,
                count,
                timeout_seconds,
            },
        ) = self.accept(request).await?;
        let request = ForkSandbox {
            count,
            timeout_seconds,
        };
        answer(self.fork_sandbox(&caller, &sandbox, request).await?)
    }

    async fn create_snapshot(
        &self,
        request: Request<proto::CreateSnapshotRequest>,
    ) -> Answer<proto::Snapshot> {
        let (
            caller,
            proto::CreateSnapshotRequest {
                sandbox,
                name,
                files_only,
            },
        ) = self.accept(request).await?;
        let request = CreateSnapshot { name, files_only };
        answer(self.snapshot_sandbox(&caller, &sandbox, request).await?)
    }

    async fn exec(
        &self,
        request: Request<Streaming<proto::ExecRequest>>,
    ) -> Answer<Self::ExecStream> {
        let (caller, requests) = self.accept(request).await?;
        stream(exec::run(self, &caller, requests).await?)
    }

    async fn list_processes(
        &self,
        request: Request<proto::ListProcessesRequest>,
    ) -> Answer<proto::ListProcessesResponse> {
        let (caller, request) = self.accept(request).await?;
        let guest = self.enter(&caller, &request.sandbox, "").await?;
        let items = each::<views::Process, _>(command::processes(&guest).await?);
        answer(proto::ListProcessesResponse { items })
    }

    async fn signal(
        &self,
        request: Request<proto::SignalRequest>,
    ) -> Answer<proto::SignalResponse> {
        let (caller, request) = self.accept(request).await?;
        let guest = self.enter(&caller, &request.sandbox, "").await?;
        command::signal(&guest, request.pid, request.signal).await?;
        answer(proto::SignalResponse {})
    }

    async fn read_file(&self, request: Request<PathRequest>) -> Answer<Answers<Chunk>> {
        let (guest, path) = self.accept_path(request).await?;
        stream(
            files::read(&guest, path)
                .await?
                .map_ok(|data| Chunk { data }),
        )
    }

    async fn write_file(
        &self,
        request: Request<Streaming<WriteRequest>>,
    ) -> Answer<proto::FileInfo> {
        let (caller, requests) = self.accept(request).await?;
        let (open, content) = upload::split(requests).await?;
        let guest = self.enter(&caller, &open.sandbox, &open.user).await?;
        answer(files::write(&guest, open.path, open.mode, content).await?)
    }

    async fn read_archive(&self, request: Request<PathRequest>) -> Answer<Answers<Chunk>> {
        let (guest, path) = self.accept_path(request).await?;
        stream(
            files::read_archive(&guest, path)
                .await?
                .map_ok(|data| Chunk { data }),
        )
    }

    async fn write_archive(
        &self,
        request: Request<Streaming<WriteRequest>>,
    ) -> Answer<proto::WriteArchiveResponse> {
        let (caller, requests) = self.accept(request).await?;
        let (open, archive) = upload::split(requests).await?;
        if open.mode.is_some() {
            return Err(ApiError::invalid("an archive carries its own modes").into());
        }
        let guest = self.enter(&caller, &open.sandbox, &open.user).await?;
        files::write_archive(&guest, open.path, archive).await?;
        answer(proto::WriteArchiveResponse {})
    }

    async fn stat(&self, request: Request<PathRequest>) -> Answer<proto::FileInfo> {
        let (guest, path) = self.accept_path(request).await?;
        answer(files::stat(&guest, path).await?)
    }

    async fn list_directory(
        &self,
        request: Request<PathRequest>,
    ) -> Answer<proto::ListDirectoryResponse> {
        let (guest, path) = self.accept_path(request).await?;
        let items = each::<views::FileInfo, _>(files::list(&guest, path).await?);
        answer(proto::ListDirectoryResponse { items })
    }

    async fn remove(&self, request: Request<PathRequest>) -> Answer<proto::RemoveResponse> {
        let (guest, path) = self.accept_path(request).await?;
        files::remove(&guest, path).await?;
        answer(proto::RemoveResponse {})
    }

    async fn list_ports(
        &self,
        request: Request<proto::ListPortsRequest>,
    ) -> Answer<proto::ListPortsResponse> {
        let (caller, request) = self.accept(request).await?;
        let items = each::<views::Port, _>(self.ports(&caller, &request.sandbox).await?);
        answer(proto::ListPortsResponse { items })
    }

    async fn logs(&self, request: Request<proto::LogsRequest>) -> Answer<proto::LogsResponse> {
        let (caller, request) = self.accept(request).await?;
        let lines = self
            .scheduler
            .logs(&caller, &request.sandbox, request.since_unix_ms)
            .await;
        let items = each::<views::LogLine, _>(lines.map_err(ApiError::from)?);
        answer(proto::LogsResponse { items })
    }

    async fn metrics(
        &self,
        request: Request<proto::MetricsRequest>,
    ) -> Answer<proto::MetricsResponse> {
        let (caller, request) = self.accept(request).await?;
        let metrics = self.scheduler.metrics(&caller, &request.sandbox).await;
        let items = each::<views::Sample, _>(metrics.map_err(ApiError::from)?.samples);
        answer(proto::MetricsResponse { items })
    }

    async fn list_pools(
        &self,
        request: Request<proto::ListPoolsRequest>,
    ) -> Answer<proto::ListPoolsResponse> {
        let (caller, _) = self.accept(request).await?;
        let pools = self.scheduler.pools(&caller).await;
        let items = each::<views::Pool, _>(pools.map_err(ApiError::from)?);
        answer(proto::ListPoolsResponse { items })
    }

    async fn set_pool(&self, request: Request<proto::SetPoolRequest>) -> Answer<proto::Pool> {
        let (caller, request) = self.accept(request).await?;
        let pool = self
            .scheduler
            .set_pool(&caller, &request.template, request.target)
            .await;
        answer(views::Pool::from(pool.map_err(ApiError::from)?))
    }
}
