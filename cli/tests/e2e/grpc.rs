//! Our gRPC API, through generated clients and the SDK's streamed commands.

use berth_proto::public::exec_request::Message as ExecMessage;
use berth_proto::public::exec_response::Event as ExecEvent;
use berth_proto::public::sandboxes_client::SandboxesClient;
use berth_proto::public::write_request::Message as WriteMessage;
use berth_proto::public::{self as proto, ERROR_CODE_KEY};
use berth_sdk::{Command, Event, Input, Process, TerminalSize};
use futures::{Stream, StreamExt, TryStreamExt, stream};
use tonic::transport::Channel;
use tonic::{Code, Request, Status};
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::health_client::HealthClient;
use tonic_reflection::pb::v1::ServerReflectionRequest;
use tonic_reflection::pb::v1::server_reflection_client::ServerReflectionClient;
use tonic_reflection::pb::v1::server_reflection_request::MessageRequest;
use tonic_reflection::pb::v1::server_reflection_response::MessageResponse;

use crate::harness::{Berth, PATIENCE, eventually};
use crate::rest::{await_processes, new_sandbox};

pub fn channel(berth: &Berth) -> Channel {
    Channel::from_shared(berth.url().to_owned())
        .unwrap()
        .connect_lazy()
}

pub fn signed<T>(berth: &Berth, message: T) -> Request<T> {
    let mut request = Request::new(message);
    let bearer = format!("Bearer {}", berth.program_key());
    request
        .metadata_mut()
        .insert("authorization", bearer.parse().unwrap());
    request
}

fn assert_refused<T>(outcome: Result<T, Status>, status: Code, code: &str, cause: &str) {
    let error = outcome.err().expect("the call was taken");
    assert_eq!(error.code(), status, "{error}");
    assert_eq!(error.metadata().get(ERROR_CODE_KEY).unwrap(), code);
    assert!(error.message().contains(cause), "{error}");
}

fn exec_requests(messages: Vec<ExecMessage>) -> impl Stream<Item = proto::ExecRequest> {
    stream::iter(messages)
        .map(Some)
        .map(|message| proto::ExecRequest { message })
}

fn write_requests(messages: Vec<WriteMessage>) -> impl Stream<Item = proto::WriteRequest> {
    stream::iter(messages)
        .map(Some)
        .map(|message| proto::WriteRequest { message })
}

fn start(sandbox: &str, argv: &[&str]) -> proto::ExecStart {
    proto::ExecStart {
        sandbox: sandbox.into(),
        argv: argv.iter().map(|&argument| argument.into()).collect(),
        ..proto::ExecStart::default()
    }
}

async fn exec(berth: &Berth, messages: Vec<ExecMessage>) -> Result<Vec<ExecEvent>, Status> {
    let mut client = SandboxesClient::new(channel(berth));
    let responses = client.exec(signed(berth, exec_requests(messages))).await?;
    responses
        .into_inner()
        .map_ok(|response| response.event.unwrap())
        .try_collect()
        .await
}

#[tokio::test]
async fn health_and_reflection_need_no_token() {
    let berth = Berth::shared().await;
    let mut health = HealthClient::new(channel(berth));
    for service in ["", "berth.v1.Sandboxes"] {
        eventually("SERVING", async || {
            let answer = health
                .check(HealthCheckRequest {
                    service: service.into(),
                })
                .await;
            (answer.ok()?.get_ref().status() == ServingStatus::Serving).then_some(())
        })
        .await;
    }
    let request = ServerReflectionRequest {
        host: String::new(),
        message_request: Some(MessageRequest::ListServices(String::new())),
    };
    let mut reflection = ServerReflectionClient::new(channel(berth));
    let answers = reflection
        .server_reflection_info(stream::iter([request]))
        .await;
    let answer = answers
        .unwrap()
        .into_inner()
        .message()
        .await
        .unwrap()
        .unwrap();
    let Some(MessageResponse::ListServicesResponse(list)) = answer.message_response else {
        panic!("{answer:?}");
    };
    let names = list.service.iter().map(|service| service.name.as_str());
    let ours: Vec<_> = names.filter(|name| name.starts_with("berth.")).collect();
    assert_eq!(ours, ["berth.v1.Sandboxes"]);
}

#[tokio::test]
async fn a_sandbox_lives_and_ends_over_grpc() {
    let berth = Berth::shared().await;
    let mut client = SandboxesClient::new(channel(berth));
    let new = proto::CreateRequest {
        name: Some("grpc-life".into()),
        metadata: [("test".into(), "grpc-life".into())].into(),
        idempotency_key: Some("grpc-life".into()),
        ..proto::CreateRequest::default()
    };
    let made = client
        .create(signed(berth, new.clone()))
        .await
        .unwrap()
        .into_inner();
    assert_eq!(
        client
            .create(signed(berth, new.clone()))
            .await
            .unwrap()
            .get_ref()
            .id,
        made.id
    );
    assert!(made.started_from.is_some() && !made.isolation.is_empty());
    let sandbox = || String::from("grpc-life");

    let list = proto::ListRequest {
        metadata: new.metadata,
        ..proto::ListRequest::default()
    };
    let listed = client.list(signed(berth, list)).await.unwrap().into_inner();
    assert_eq!(listed.items, std::slice::from_ref(&made));
    let longer = proto::SetTimeoutRequest {
        sandbox: sandbox(),
        timeout_seconds: 3600,
    };
    let extended = client.set_timeout(signed(berth, longer)).await.unwrap();
    assert!(extended.get_ref().expires_unix_ms > made.expires_unix_ms);
    let logs = proto::LogsRequest {
        sandbox: sandbox(),
        since_unix_ms: 0,
    };
    assert!(
        !client
            .logs(signed(berth, logs))
            .await
            .unwrap()
            .get_ref()
            .items
            .is_empty()
    );
    let metrics = client
        .metrics(signed(berth, proto::MetricsRequest { sandbox: sandbox() }))
        .await;
    assert!(metrics.unwrap().get_ref().items[0].unix_ms > 0);
    let pools = client
        .list_pools(signed(berth, proto::ListPoolsRequest {}))
        .await;
    assert!(
        pools
            .unwrap()
            .get_ref()
            .items
            .iter()
            .any(|pool| pool.template == "base")
    );

    client
        .kill(signed(berth, proto::KillRequest { sandbox: sandbox() }))
        .await
        .unwrap();
    let gone = client
        .get(signed(berth, proto::GetRequest { sandbox: made.id }))
        .await;
    assert_refused(gone, Code::NotFound, "sandbox_ended", "killed");
}

#[tokio::test]
async fn bad_calls_name_their_cause() {
    let berth = Berth::shared().await;
    let mut client = SandboxesClient::new(channel(berth));
    let new = proto::CreateRequest::default;
    assert_refused(
        client.create(new()).await,
        Code::Unauthenticated,
        "unauthenticated",
        "Bearer",
    );
    let unknown = proto::CreateRequest {
        template: Some("nope".into()),
        ..new()
    };
    assert_refused(
        client.create(signed(berth, unknown)).await,
        Code::NotFound,
        "not_found",
        "nope",
    );
    let negative = proto::CreateRequest {
        timeout_seconds: Some(-1),
        ..new()
    };
    let refused = client.create(signed(berth, negative)).await;
    assert_refused(
        refused,
        Code::InvalidArgument,
        "invalid_request",
        "negative",
    );
    let network = Some(proto::Network {
        allow_out: vec!["not a host".into()],
        ..Default::default()
    });
    let refused = client
        .create(signed(berth, proto::CreateRequest { network, ..new() }))
        .await;
    assert_refused(
        refused,
        Code::InvalidArgument,
        "invalid_request",
        "not a host",
    );
    let oversized = proto::CreateRequest {
        name: Some("x".repeat(3 << 20)),
        ..new()
    };
    let error = client.create(signed(berth, oversized)).await.unwrap_err();
    assert!(
        error.code() == Code::OutOfRange && error.message().contains("too large"),
        "{error}"
    );

    let sandbox = new_sandbox(berth).await;
    let sleep = || ExecMessage::Start(start(sandbox.id(), &["sleep", "300"]));
    for (messages, cause) in [
        (vec![], "must be `start`"),
        (vec![ExecMessage::Signal(9)], "must be `start`"),
        (vec![sleep(), sleep()], "twice"),
        (vec![sleep(), ExecMessage::Input("x".into())], "input"),
        (vec![sleep(), ExecMessage::Signal(-1)], "signal"),
        (
            vec![sleep(), ExecMessage::Resize(proto::TerminalSize::default())],
            "width",
        ),
    ] {
        assert_refused(
            exec(berth, messages).await,
            Code::InvalidArgument,
            "invalid_request",
            cause,
        );
    }
    await_processes(&sandbox, 0).await;
    sandbox.kill().await.unwrap();
}

#[tokio::test]
async fn exec_takes_input_and_signals_and_may_outlive_its_call() {
    let berth = Berth::shared().await;
    let sandbox = new_sandbox(berth).await;
    let cat = proto::ExecStart {
        stdin: true,
        ..start(sandbox.id(), &["cat"])
    };
    let events = exec(
        berth,
        vec![ExecMessage::Start(cat), ExecMessage::Input("hi".into())],
    )
    .await;
    let expected = [
        ExecEvent::Stdout("hi".into()),
        ExecEvent::Exit(proto::ExitStatus::default()),
    ];
    assert_eq!(events.unwrap()[1..], expected);

    let sleep = start(sandbox.id(), &["sleep", "300"]);
    let events = exec(
        berth,
        vec![ExecMessage::Start(sleep.clone()), ExecMessage::Signal(15)],
    )
    .await;
    let terminated = proto::ExitStatus {
        exit_code: 143,
        signal: Some(15),
        ..Default::default()
    };
    assert_eq!(events.unwrap()[1..], [ExecEvent::Exit(terminated)]);

    let mut client = SandboxesClient::new(channel(berth));
    let kept = proto::ExecStart {
        keep_running: true,
        ..sleep
    };
    drop(
        client
            .exec(signed(berth, exec_requests(vec![ExecMessage::Start(kept)])))
            .await
            .unwrap(),
    );
    let dropped = sandbox
        .spawn(Command::new("sleep").arg("301"), Input::Pipe)
        .await
        .unwrap();
    let _outlives_the_process = dropped.input();
    drop(dropped);
    await_processes(&sandbox, 1).await;
    let list = proto::ListProcessesRequest {
        sandbox: sandbox.id().into(),
    };
    let left = client
        .list_processes(signed(berth, list))
        .await
        .unwrap()
        .into_inner()
        .items
        .remove(0);
    assert_eq!(left.argv, ["sleep", "300"]);
    let kill = proto::SignalRequest {
        sandbox: sandbox.id().into(),
        pid: left.pid,
        signal: 9,
    };
    client.signal(signed(berth, kill)).await.unwrap();
    await_processes(&sandbox, 0).await;
    sandbox.kill().await.unwrap();
}

async fn read_until(process: &mut Process, wanted: &str) {
    let mut seen = String::new();
    while !seen.contains(wanted) {
        match tokio::time::timeout(PATIENCE, process.next()).await {
            Ok(Ok(Event::Stdout(bytes))) => seen.push_str(&String::from_utf8_lossy(&bytes)),
            other => panic!("{other:?} before {wanted:?} in {seen:?}"),
        }
    }
}

#[tokio::test]
async fn a_terminal_is_resized_and_ends_with_its_sandbox() {
    let sandbox = new_sandbox(Berth::shared().await).await;
    let terminal = Input::Terminal(TerminalSize { cols: 91, rows: 17 });
    let mut shell = sandbox.spawn(Command::new("sh"), terminal).await.unwrap();
    let input = shell.input();
    input.write("stty size\n").await.unwrap();
    read_until(&mut shell, "17 91").await;
    input
        .resize(TerminalSize {
            cols: 133,
            rows: 44,
        })
        .await
        .unwrap();
    input.write("stty size\n").await.unwrap();
    read_until(&mut shell, "44 133").await;

    sandbox.kill().await.unwrap();
    let error = shell.wait().await.unwrap_err();
    assert_eq!(error.code(), Some("sandbox_ended"), "{error}");
}

#[tokio::test]
async fn files_and_archives_stream_both_ways() {
    let berth = Berth::shared().await;
    let sandbox = new_sandbox(berth).await;
    let mut client = SandboxesClient::new(channel(berth));
    let at = |path: &str| {
        let (sandbox, path, user) = (sandbox.id().into(), path.into(), String::new());
        signed(
            berth,
            proto::PathRequest {
                sandbox,
                path,
                user,
            },
        )
    };
    let upload = |path: &str, data: Vec<bytes::Bytes>, is_finished: bool| {
        let (sandbox, path) = (sandbox.id().into(), path.into());
        let open = proto::WriteOpen {
            sandbox,
            path,
            ..proto::WriteOpen::default()
        };
        let messages = std::iter::once(WriteMessage::Open(open))
            .chain(data.into_iter().map(WriteMessage::Data))
            .chain(is_finished.then_some(WriteMessage::Finish(proto::WriteFinish {})));
        signed(berth, write_requests(messages.collect()))
    };
    let gather = async |chunks: tonic::Response<tonic::Streaming<proto::Chunk>>| -> Vec<_> {
        chunks
            .into_inner()
            .map_ok(|chunk| chunk.data)
            .try_collect()
            .await
            .unwrap()
    };
    let content: Vec<bytes::Bytes> = (0..5).map(|byte| vec![byte; 1 << 20].into()).collect();

    let info = client
        .write_file(upload("in/file", content.clone(), true))
        .await
        .unwrap();
    assert_eq!(info.get_ref().size, 5 << 20);
    let archive = gather(client.read_archive(at("in")).await.unwrap()).await;
    client
        .write_archive(upload("out", archive, true))
        .await
        .unwrap();
    let copy = gather(client.read_file(at("out/file")).await.unwrap()).await;
    assert!(copy.concat() == content.concat());
    assert_eq!(
        client
            .list_directory(at("out"))
            .await
            .unwrap()
            .get_ref()
            .items[0]
            .name,
        "file"
    );

    let cut = client.write_file(upload("cut", content, false)).await;
    assert_refused(cut, Code::InvalidArgument, "invalid_request", "`finish`");
    client.remove(at("out")).await.unwrap();
    assert_refused(
        client.stat(at("out")).await,
        Code::NotFound,
        "not_found",
        "out",
    );
    sandbox.kill().await.unwrap();
}
