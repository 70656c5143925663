//! E2B's filesystem service: all but the contents of files.

#![expect(refining_impl_trait, reason = "the generated trait hides plain types")]

use berth_proto::guest::frame::Body;
use berth_proto::guest::request::Call;
use berth_proto::guest::{self, FileChange, FileKind};
use buffa_types::google::protobuf::Timestamp;
use chrono::DateTime;
use connectrpc::{RequestContext, Response, ServiceRequest, ServiceResult, ServiceStream};

use super::messages::filesystem::watch_response::Kind;
use super::messages::filesystem::{
    Empty, Entry, EntryResponse, Event, EventType, FileType, Filesystem, ListDirRequest,
    ListDirResponse, MoveRequest, PathRequest, WatchRequest, WatchResponse, Watcher, WatcherEvents,
};
use super::rpc;
use crate::guest::GuestError;

pub(super) struct FilesystemService;

impl Filesystem for FilesystemService {
    async fn stat(
        &self,
        context: RequestContext,
        request: ServiceRequest<'_, PathRequest>,
    ) -> ServiceResult<EntryResponse> {
        let path = request.path.to_owned();
        describe(&context, Call::Stat(guest::Stat { path })).await
    }

    async fn make_dir(
        &self,
        context: RequestContext,
        request: ServiceRequest<'_, PathRequest>,
    ) -> ServiceResult<EntryResponse> {
        let path = request.path.to_owned();
        describe(&context, Call::MakeDir(guest::MakeDir { path })).await
    }

    async fn r#move(
        &self,
        context: RequestContext,
        request: ServiceRequest<'_, MoveRequest>,
    ) -> ServiceResult<EntryResponse> {
        let call = Call::Move(guest::Move {
            source: request.source.to_owned(),
            destination: request.destination.to_owned(),
        });
        describe(&context, call).await
    }

    async fn remove(
        &self,
        context: RequestContext,
        request: ServiceRequest<'_, PathRequest>,
    ) -> ServiceResult<Empty> {
        let path = request.path.to_owned();
        let call = Call::Remove(guest::Remove { path });
        rpc::guest(&context)?.done(call).await?;
        Response::ok(Empty {})
    }

    async fn list_dir(
        &self,
        context: RequestContext,
        request: ServiceRequest<'_, ListDirRequest>,
    ) -> ServiceResult<ListDirResponse> {
        let (path, depth) = (request.path.to_owned(), request.depth);
        let call = Call::ListDir(guest::ListDir { path, depth });
        let entries = rpc::guest(&context)?.entries(call).await?;
        let entries = entries.into_iter().map(Entry::from).collect();
        Response::ok(ListDirResponse { entries })
    }

    async fn watch_dir(
        &self,
        context: RequestContext,
        request: ServiceRequest<'_, WatchRequest>,
    ) -> ServiceResult<ServiceStream<WatchResponse>> {
        let call = watch(request.to_owned_message());
        let mut answers = rpc::guest(&context)?.ask(call).await?;
        answers.ready().await?;
        let respond = |kind| WatchResponse { kind: Some(kind) };
        let translate = move |body| match body {
            Body::FileEvent(event) => Ok(respond(Kind::Filesystem(Box::new(event.into())))),
            _ => Err(GuestError::Unexpected.into()),
        };
        let started = respond(Kind::Start(Box::default()));
        let keepalive = respond(Kind::Keepalive(Box::default()));
        rpc::relay(&context, answers, started, keepalive, translate)
    }

    async fn create_watcher(
        &self,
        context: RequestContext,
        request: ServiceRequest<'_, WatchRequest>,
    ) -> ServiceResult<Watcher> {
        let call = watch(request.to_owned_message());
        let watcher_id = rpc::guest(&context)?.create_watcher(call).await?;
        Response::ok(Watcher { watcher_id })
    }

    async fn get_watcher_events(
        &self,
        context: RequestContext,
        request: ServiceRequest<'_, Watcher>,
    ) -> ServiceResult<WatcherEvents> {
        let guest = rpc::guest(&context)?;
        let events = guest.watcher_events(request.watcher_id).await?;
        let events = events.into_iter().map(Event::from).collect();
        Response::ok(WatcherEvents { events })
    }

    async fn remove_watcher(
        &self,
        context: RequestContext,
        request: ServiceRequest<'_, Watcher>,
    ) -> ServiceResult<Empty> {
        let guest = rpc::guest(&context)?;
        guest.remove_watcher(request.watcher_id).await?;
        Response::ok(Empty {})
    }
}

async fn describe(context: &RequestContext, call: Call) -> ServiceResult<EntryResponse> {
    let entry = Entry::from(rpc::guest(context)?.entry(call).await?).into();
    Response::ok(EntryResponse { entry })
}

fn watch(request: WatchRequest) -> Call {
    Call::Watch(guest::Watch {
        path: request.path,
        recursive: request.recursive,
        include_entry: request.include_entry,
        allow_network_mounts: request.allow_network_mounts,
    })
}

impl From<guest::Entry> for Entry {
    fn from(entry: guest::Entry) -> Self {
        let is_symlink = entry.symlink_target.is_some();
        let kind = match entry.kind() {
            FileKind::File => FileType::FILE_TYPE_FILE,
            FileKind::Directory => FileType::FILE_TYPE_DIRECTORY,
            FileKind::Other if is_symlink => FileType::FILE_TYPE_SYMLINK,
            FileKind::Other => FileType::FILE_TYPE_UNSPECIFIED,
        };
        let modified = DateTime::from_timestamp_nanos(entry.modified_unix_nanos);
        let nanos = modified.timestamp_subsec_nanos().cast_signed();
        Self {
            name: entry.name,
            r#type: kind.into(),
            path: entry.path,
            size: entry.size.try_into().unwrap_or(i64::MAX),
            mode: entry.mode,
            permissions: entry.permissions,
            owner: entry.owner,
            group: entry.group,
            modified_time: Timestamp::from_unix(modified.timestamp(), nanos).into(),
            symlink_target: entry.symlink_target,
            metadata: entry.metadata.into_iter().collect(),
        }
    }
}

impl From<guest::FileEvent> for Event {
    fn from(event: guest::FileEvent) -> Self {
        let kind = match event.change() {
            FileChange::Create => EventType::EVENT_TYPE_CREATE,
            FileChange::Write => EventType::EVENT_TYPE_WRITE,
            FileChange::Remove => EventType::EVENT_TYPE_REMOVE,
            FileChange::Rename => EventType::EVENT_TYPE_RENAME,
            FileChange::Chmod => EventType::EVENT_TYPE_CHMOD,
        };
        Self {
            name: event.name,
            r#type: kind.into(),
            entry: event.entry.map(Entry::from).into(),
        }
    }
}
