//! Accepts the host's calls and hands each to its handler.
//!
//! Nothing is done for a connection unless it comes from the gateway's address and shows the key.

use std::convert::Infallible;
use std::net::Ipv4Addr;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::mpsc::sync_channel;
use std::thread;
use std::time::Duration;

use berth_proto::guest::{
    Environment, ErrorCode, Hello, Request, frame::Body, request::Call as Kind,
};
use berth_proto::wire::{self, Reader};
use subtle::ConstantTimeEq;
use tokio::net::TcpSocket;
use tokio::net::unix::pipe::Receiver;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot};
use tokio::time::{sleep, timeout};

use crate::agent::Agent;
use crate::call::{BlockingCall, Call, Incoming, Outgoing, Revocation};
use crate::failure::{Context, Failure, Result};
use crate::socket::Socket;
use crate::{archive, claim, files, ports, process, ready, sys, usage, volumes};

/// Connections that have yet to show the key. More wait in the kernel's backlog.
const MAX_STRANGERS: usize = 64;
const BACKLOG: u32 = 1024;
const HELLO_WAIT: Duration = Duration::from_secs(10);
const MAX_CALLS: usize = 2048;
/// Removing a tree recurses once per level, and only the limit on open files stops it.
const THREAD_STACK_BYTES: usize = 16 << 20;
/// Accepting fails while memory or descriptors are short, which passes.
pub const ACCEPT_RETRY_PAUSE: Duration = Duration::from_millis(50);

pub async fn serve(agent: &Arc<Agent>) -> Result<Infallible> {
    let listener = listen().context("listen for the host")?;
    let strangers = Arc::new(Semaphore::new(MAX_STRANGERS));
    let calls = Arc::new(Semaphore::new(MAX_CALLS));
    loop {
        let stranger = strangers.clone().acquire_owned().await;
        let accept = || Ok(sys::accept(listener.as_fd())?);
        match (stranger, ready::when_readable(&listener, accept).await) {
            (Ok(stranger), Ok((connection, peer))) => {
                if peer == wire::GATEWAY_ADDRESS
                    && let Ok(socket) = Socket::new(connection)
                {
                    tokio::spawn(answer(agent.clone(), socket, stranger, calls.clone()));
                }
                // This call goes ahead of the look for another.
                tokio::task::yield_now().await;
            }
            _ => sleep(ACCEPT_RETRY_PAUSE).await,
        }
    }
}

/// Not as tokio's listener, which would register each connection.
fn listen() -> std::io::Result<Receiver> {
    let socket = TcpSocket::new_v4()?;
    socket.bind((Ipv4Addr::UNSPECIFIED, wire::AGENT_PORT).into())?;
    Receiver::from_owned_fd_unchecked(socket.listen(BACKLOG)?.into_std()?.into())
}

async fn answer(
    agent: Arc<Agent>,
    socket: Socket,
    stranger: OwnedSemaphorePermit,
    calls: Arc<Semaphore>,
) {
    let mut reader = Reader::new(socket.clone());
    let Ok(Ok(Some(hello))) = timeout(HELLO_WAIT, reader.read::<Hello>()).await else {
        return;
    };
    let call = Call {
        incoming: Incoming(reader),
        outgoing: Outgoing::new(socket),
    };
    if !is_admitted(&hello, &agent.claim().new_key) {
        let refusal = Failure::new(ErrorCode::WrongKey, "wrong key for this sandbox");
        return call.finish(Err(refusal)).await;
    }
    drop(stranger);
    match hello.request.unwrap_or_default() {
        // These two must work however busy the sandbox is.
        Request {
            call: Some(Kind::Ping(_)),
            ..
        } => call.finish(Ok(())).await,
        Request {
            call: Some(Kind::Claim(claim)),
            ..
        } => {
            call.finish(claim::apply(&agent, claim)).await;
        }
        request => match calls.try_acquire() {
            Ok(_permit) => dispatch(agent, request, call).await,
            Err(_) => {
                let message = format!("the sandbox already has {MAX_CALLS} calls open");
                call.finish(Err(Failure::exhausted(message))).await;
            }
        },
    }
}

fn is_admitted(hello: &Hello, key: &[u8]) -> bool {
    let is_key = |shown: &[u8]| !key.is_empty() && bool::from(shown.ct_eq(key));
    match hello
        .request
        .as_ref()
        .and_then(|request| request.call.as_ref())
    {
        Some(Kind::Ping(_) | Kind::Claim(_)) if key.is_empty() => true,
        // A host that lost the answer repeats its Claim under the old key.
        Some(Kind::Claim(claim)) => is_key(&hello.key) || is_key(&claim.new_key),
        _ => is_key(&hello.key),
    }
}

async fn dispatch(agent: Arc<Agent>, request: Request, mut call: Call) {
    let mut revocation = Revocation::new(agent.claim.subscribe());
    let Request { user, call: kind } = request;
    let outcome = match kind {
        Some(kind) if blocks(&kind) => {
            let blocking = BlockingCall::new(call, revocation.clone());
            let work = move |call: &mut BlockingCall| handle_blocking(&agent, &user, kind, call);
            let Some(returned) = on_own_thread(blocking, work).await else {
                return;
            };
            call = returned.0.into_inner();
            returned.1
        }
        Some(kind) => {
            revocation
                .guard(handle(&agent, &user, kind, &mut call))
                .await
        }
        None => Err(unsupported()),
    };
    // A revoked call may have been cut inside a frame, so it is closed without another word.
    let _ = revocation
        .guard(async {
            call.finish(outcome).await;
            Ok(())
        })
        .await;
}

/// Whether the call waits on files, which would hold up every other call on the main thread.
fn blocks(kind: &Kind) -> bool {
    use Kind::*;
    matches!(
        kind,
        Trust(_) | Sync(_) | ExportChanges(_) | ImportChanges(_) | MountVolumes(_)
    ) || matches!(
        kind,
        ReadFile(_) | WriteFile(_) | ReadArchive(_) | WriteArchive(_)
    ) || matches!(
        kind,
        Stat(_) | ListDir(_) | MakeDir(_) | Move(_) | Remove(_) | Watch(_)
    )
}

/// The thread serves only this call, so the work may give up its rights for good.
async fn on_own_thread(
    call: BlockingCall,
    work: impl FnOnce(&mut BlockingCall) -> Result<()> + Send + 'static,
) -> Option<(BlockingCall, Result<()>)> {
    // The call follows once the thread exists, so that a failure to start can still be answered.
    let (hand_over, handed) = sync_channel::<BlockingCall>(1);
    let (hand_back, returned) = oneshot::channel();
    let thread = thread::Builder::new().stack_size(THREAD_STACK_BYTES);
    let started = thread.spawn(move || {
        if let Ok(mut call) = handed.recv() {
            let outcome = work(&mut call);
            let _ = hand_back.send((call, outcome));
        }
    });
    if let Err(failure) = started.context("start a thread for the call") {
        return Some((call, Err(failure)));
    }
    hand_over.send(call).ok()?;
    returned.await.ok()
}

async fn handle(agent: &Arc<Agent>, user: &str, kind: Kind, call: &mut Call) -> Result<()> {
    if !user.is_empty() && !matches!(kind, Kind::Start(_)) {
        // Even where the user makes no difference, an unknown or denied one is refused.
        agent.actor(user)?;
    }
    match kind {
        Kind::Start(request) => process::start(agent, user, request, call).await,
        Kind::Attach(request) => process::attach(agent, request, call).await,
        Kind::ListProcesses(_) => process::list(agent, call).await,
        Kind::SendInput(request) => process::send_input(agent, request, call).await,
        Kind::CloseInput(request) => process::close_input(agent, request).await,
        Kind::Resize(request) => process::resize(agent, request),
        Kind::Signal(request) => process::signal(agent, request).await,
        Kind::Dial(request) => ports::dial(request, call).await,
        Kind::ListPorts(_) => ports::list(call).await,
        Kind::GetUsage(_) => call.outgoing.queue(Body::Usage(usage::measure()?)).await,
        Kind::GetEnvironment(_) => {
            let env = agent.claim().env.clone();
            call.outgoing
                .queue(Body::Environment(Environment { env }))
                .await
        }
        _ => Err(unsupported()),
    }
}

fn handle_blocking(agent: &Agent, user: &str, kind: Kind, call: &mut BlockingCall) -> Result<()> {
    let actor = || files::act_as(agent, user);
    match kind {
        Kind::Trust(request) => agent.trust.install(&request.certificate_pem),
        Kind::Sync(_) => {
            nix::unistd::sync();
            Ok(())
        }
        Kind::ExportChanges(_) => archive::export_changes(call),
        Kind::ImportChanges(_) => archive::import_changes(agent, call),
        Kind::MountVolumes(request) => volumes::mount_all(agent.platform, &request),
        Kind::ReadFile(request) => files::read(&actor()?, request, call),
        Kind::WriteFile(request) => files::write(&actor()?, request, call),
        Kind::Stat(request) => files::stat(&actor()?, request, call),
        Kind::ListDir(request) => files::list(&actor()?, request, call),
        Kind::MakeDir(request) => files::make_dir(&actor()?, request, call),
        Kind::Move(request) => files::rename(&actor()?, request, call),
        Kind::Remove(request) => files::remove(&actor()?, request),
        Kind::Watch(request) => files::watch(&actor()?, request, call),
        Kind::ReadArchive(request) => archive::read(&actor()?, request, call),
        Kind::WriteArchive(request) => archive::write(&actor()?, request, call),
        _ => Err(unsupported()),
    }
}

fn unsupported() -> Failure {
    let message = "this sandbox's agent is older than the call; create a new sandbox";
    Failure::new(ErrorCode::Unsupported, message)
}

#[cfg(test)]
mod tests {
    use berth_proto::guest::{Claim, Ping, Start};

    use super::*;

    fn hello(key: &'static str, kind: Kind) -> Hello {
        Hello {
            version: wire::VERSION,
            key: key.into(),
            request: Some(kind.into()),
        }
    }

    fn claim(new_key: &'static str) -> Kind {
        Kind::Claim(Claim {
            new_key: new_key.into(),
            ..Claim::default()
        })
    }

    #[test]
    fn a_fresh_agent_takes_only_ping_and_claim() {
        assert!(is_admitted(&hello("", Kind::Ping(Ping {})), b""));
        assert!(is_admitted(&hello("", claim("new")), b""));
        assert!(!is_admitted(&hello("", Kind::Start(Start::default())), b""));
    }

    #[test]
    fn a_claimed_agent_wants_its_whole_key() {
        for (shown, admitted) in [("key", true), ("", false), ("ke", false), ("keys", false)] {
            for kind in [
                Kind::Ping(Ping {}),
                Kind::Start(Start::default()),
                claim("next"),
            ] {
                assert_eq!(is_admitted(&hello(shown, kind), b"key"), admitted);
            }
        }
    }

    #[test]
    fn a_claim_may_be_repeated_under_the_old_key() {
        assert!(is_admitted(&hello("old", claim("key")), b"key"));
    }
}
