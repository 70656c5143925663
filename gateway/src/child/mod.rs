//! The confined process that carries the sandboxes' traffic.

pub(crate) mod confine;
mod connection;
mod credentials;
mod destination;
mod dns;
pub mod fuzz;
mod hop;
mod http;
mod limits;
mod mask;
mod names;
mod proxy;
mod refusal;
mod relay;
pub(crate) mod resolver;
mod restricted;
mod route;
mod sandbox;
pub(crate) mod seccomp;
mod sniff;
mod tls;
mod uplink;

use std::collections::HashMap;
use std::error::Error;
use std::io;
use std::os::fd::AsFd;
use std::process::ExitCode;
use std::sync::Arc;

use berth_model::SandboxId;
use berth_model::policy::AddressGuard;
use tokio::net::UnixStream;
use tokio::sync::Semaphore;

use self::relay::Pipes;
use self::resolver::Resolver;
use self::sandbox::Sandbox;
use self::tls::Tls;
use self::uplink::Uplink;
use crate::EgressConfig;
use crate::channel::{Receiver, Setup, ToChild, ToParent};

/// Bodies of held requests, for all sandboxes together.
const MAX_HELD_BYTES: usize = 1 << 30;

type Failure = Box<dyn Error + Send + Sync>;

/// What all sandboxes share.
struct Services {
    egress: EgressConfig,
    guard: AddressGuard,
    tls: Tls,
    resolver: Resolver,
    uplink: Uplink,
    pipes: Pipes,
    held_bytes: Arc<Semaphore>,
}

/// The child's `main`. Call it before any thread starts, as confinement is inherited by threads
/// and not applied to them. It talks to its parent through standard input.
pub fn run_child() -> ExitCode {
    match run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("berth gateway: {error}");
            ExitCode::FAILURE
        }
    }
}

fn run() -> Result<(), Failure> {
    let workers = std::thread::available_parallelism()?.get();
    let landlock = confine::confine()?;
    let socket = std::os::unix::net::UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    socket.set_nonblocking(true)?;
    let mut builder = tokio::runtime::Builder::new_multi_thread();
    let runtime = builder.worker_threads(workers).enable_all().build()?;
    confine::restrict_system_calls()?;
    // On a worker, so that a heartbeat is answered only while the workers turn.
    let outcome = runtime.block_on(runtime.spawn(obey(socket, landlock)));
    runtime.shutdown_background();
    match outcome? {
        Err(error) if is_hang_up(&error) => Ok(()),
        other => other,
    }
}

fn is_hang_up(error: &Failure) -> bool {
    use io::ErrorKind::{ConnectionReset, UnexpectedEof};
    let kind = error.downcast_ref::<io::Error>().map(io::Error::kind);
    matches!(kind, Some(UnexpectedEof | ConnectionReset))
}

async fn obey(socket: std::os::unix::net::UnixStream, landlock: bool) -> Result<(), Failure> {
    let (receiver, sender) = UnixStream::from_std(socket)?.into_split();
    let mut receiver = Receiver::new(receiver);
    let ToChild::Setup(setup) = receiver.next().await? else {
        return Err("the first message is not the set-up".into());
    };
    let services = Arc::new(Services::new(*setup, Uplink::start(sender))?);
    services.uplink.tell(ToParent::Ready { landlock }).await;

    let mut sandboxes: HashMap<SandboxId, Arc<Sandbox>> = HashMap::new();
    loop {
        match receiver.next().await? {
            ToChild::Setup(_) => return Err("the set-up came twice".into()),
            ToChild::Renew(intermediate) => services.tls.renew(&intermediate)?,
            ToChild::Attach(id, terms, answers) => {
                let (tcp, dns) = (receiver.descriptor()?, receiver.descriptor()?);
                let sandbox = Sandbox::new(id.clone(), services.clone(), *terms, answers);
                connection::listen(&sandbox, tcp.into())?;
                dns::listen(&sandbox, dns.into())?;
                sandboxes
                    .insert(id, sandbox)
                    .inspect(|earlier| earlier.close());
            }
            ToChild::Update(id, terms) => {
                if let Some(sandbox) = sandboxes.get(&id) {
                    sandbox.update(*terms);
                }
            }
            ToChild::ResetConnections(id) => {
                if let Some(sandbox) = sandboxes.get(&id) {
                    sandbox.reset_connections();
                }
            }
            ToChild::Detach(id) => drop(sandboxes.remove(&id).inspect(|ended| ended.close())),
            ToChild::Sync(number) => services.uplink.tell(ToParent::Synced(number)).await,
            ToChild::Reply(id, result) => services.uplink.deliver(id, result),
        }
    }
}

impl Services {
    fn new(setup: Setup, uplink: Uplink) -> Result<Self, Failure> {
        Ok(Self {
            guard: AddressGuard {
                opened: setup.egress.private_ranges_allowed.clone(),
                own: setup.own_addresses,
            },
            tls: Tls::new(&setup.upstream_roots, &setup.intermediate)?,
            resolver: Resolver::default(),
            egress: setup.egress,
            uplink,
            pipes: Pipes::default(),
            held_bytes: Arc::new(Semaphore::new(MAX_HELD_BYTES)),
        })
    }
}
