//! What the guest agent must do under every driver's kernel.

mod changes;
mod commands;
mod files;
mod ports;
mod privileges;
mod terminals;
mod trust;

use berth_host_agent::guest::{Connection, GuestError};
use berth_proto::guest::{
    Claim, Command, ErrorCode, Exit, Frame, Request, Selector, Signal, Start, frame::Body,
    request::Call, selector::By,
};
use berth_proto::wire::CHUNK_BYTES;
use tokio::time::timeout;

use crate::harness::{Sandbox, eventually, patience};

fn bash(script: &str) -> Start {
    Start {
        command: Some(Command {
            program: "bash".into(),
            args: vec!["-c".into(), script.into()],
            ..Command::default()
        }),
        ..Start::default()
    }
}

fn by_pid(pid: u32) -> Option<Selector> {
    let by = Some(By::Pid(pid));
    Some(Selector { by })
}

fn signal(pid: u32, signal: i32) -> Call {
    let process = by_pid(pid);
    Call::Signal(Signal { process, signal })
}

fn as_user(user: &str, call: Call) -> Request {
    let (user, call) = (user.into(), Some(call));
    Request { user, call }
}

#[track_caller]
fn refusal<T: std::fmt::Debug>(outcome: Result<T, GuestError>) -> ErrorCode {
    match outcome {
        Err(GuestError::Refused { code, .. }) => code,
        other => panic!("expected a refusal, got {other:?}"),
    }
}

async fn next(call: &mut Connection) -> Result<Option<Body>, GuestError> {
    let frame = timeout(patience(), call.next()).await;
    frame.expect("the guest went silent")
}

async fn ask(sandbox: &Sandbox, request: impl Into<Request>) -> Result<Vec<Body>, GuestError> {
    sandbox.guest().call(request).await
}

async fn upload(
    sandbox: &Sandbox,
    request: impl Into<Request>,
    data: &[u8],
) -> Result<Vec<Body>, GuestError> {
    let mut call = sandbox.guest().open(request).await?;
    for chunk in data.chunks(CHUNK_BYTES) {
        call.send(&Frame::data(chunk.to_vec())).await?;
    }
    call.send(&Frame::end()).await?;
    let mut answers = Vec::new();
    while let Some(body) = next(&mut call).await? {
        answers.push(body);
    }
    Ok(answers)
}

async fn download(sandbox: &Sandbox, request: impl Into<Request>) -> Result<Vec<u8>, GuestError> {
    let (mut call, mut data) = (sandbox.guest().open(request).await?, Vec::new());
    while let Some(body) = next(&mut call).await? {
        if let Body::Data(bytes) = body {
            data.extend_from_slice(&bytes);
        }
    }
    Ok(data)
}

/// Changes the sandbox's settings and keeps its key.
async fn configure(sandbox: &Sandbox, claim: Claim) {
    let claim = Claim {
        default_user: "user".into(),
        ..claim
    };
    let mut guest = sandbox.guest();
    guest.claim(guest.key.clone(), claim).await.unwrap();
}

/// Waits until so many processes named `sleep` exist, zombies included.
async fn sleepers_number(sandbox: &Sandbox, count: usize) {
    let holds = async || sandbox.sh("pgrep -cx sleep; true").await == count.to_string();
    eventually(&format!("{count} processes sleep"), holds).await;
}

/// An open Start or Attach.
struct Running {
    pid: u32,
    call: Connection,
    output: Vec<u8>,
}

impl Running {
    async fn start(sandbox: &Sandbox, start: Start) -> Self {
        Self::open(sandbox, Call::Start(start)).await
    }

    async fn attach(sandbox: &Sandbox, pid: u32) -> Self {
        let process = by_pid(pid);
        Self::open(
            sandbox,
            Call::Attach(berth_proto::guest::Attach { process }),
        )
        .await
    }

    async fn open(sandbox: &Sandbox, request: Call) -> Self {
        let mut call = sandbox.guest().open(request).await.unwrap();
        let Some(Body::Started(started)) = next(&mut call).await.unwrap() else {
            panic!("the first frame is not `started`");
        };
        let (pid, output) = (started.pid, Vec::new());
        Self { pid, call, output }
    }

    async fn type_in(&mut self, text: &str) {
        self.call.send(&Frame::data(text.to_owned())).await.unwrap();
    }

    /// Reads until the text has appeared, and forgets the output up to its end.
    async fn expect(&mut self, text: &str) {
        loop {
            let mut windows = self.output.windows(text.len());
            if let Some(start) = windows.position(|window| window == text.as_bytes()) {
                self.output.drain(..start + text.len());
                return;
            }
            match timeout(patience(), self.call.next()).await {
                Ok(Ok(Some(Body::Output(piece)))) => self.output.extend_from_slice(&piece.data),
                other => {
                    let seen = String::from_utf8_lossy(&self.output);
                    panic!("wanted {text:?}, saw {seen:?} and then {other:?}");
                }
            }
        }
    }

    async fn finish(mut self) -> Result<(Vec<u8>, Exit), GuestError> {
        loop {
            match next(&mut self.call).await? {
                Some(Body::Output(piece)) => self.output.extend_from_slice(&piece.data),
                Some(Body::Exit(exit)) => {
                    assert_eq!(next(&mut self.call).await?, None);
                    return Ok((self.output, exit));
                }
                other => panic!("expected output or exit, got {other:?}"),
            }
        }
    }

    async fn exit(self) -> Exit {
        self.finish().await.unwrap().1
    }

    async fn text(self) -> String {
        String::from_utf8(self.finish().await.unwrap().0).unwrap()
    }
}
