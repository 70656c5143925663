//! The host agent's handle on the gateway.
//!
//! The table here is the truth, and the child holds a copy. Every change and its message are made
//! under one lock, so a child that is being replaced cannot miss one.

mod answers;
pub(crate) mod process;
mod supervisor;

use std::collections::HashMap;
use std::io;
use std::net::{TcpListener, UdpSocket};
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use berth_model::SandboxId;
use berth_model::policy::SandboxPolicy;
use tokio::sync::{mpsc, watch};
use tokio_util::sync::{CancellationToken, DropGuard};

use self::answers::AnswerFiles;
use self::supervisor::Supervisor;
use crate::channel::{Terms, ToChild};
use crate::{Events, GatewayConfig, Secret, lock};

#[derive(Debug, thiserror::Error)]
pub enum GatewayError {
    #[error("egress.extra_roots: {0} {1}")]
    ExtraRoot(PathBuf, String),
    #[error("create the gateway's folder {0}")]
    StateDir(PathBuf, #[source] io::Error),
    #[error("start the gateway's process")]
    Start(#[from] io::Error),
    #[error("this kernel does not enforce Landlock, and egress.require_landlock is set")]
    NoLandlock,
    #[error("sandbox {0} is not attached to the gateway")]
    NotAttached(SandboxId),
}

/// Bound inside a sandbox's network namespace, where the guest's TCP and DNS are redirected to them.
#[derive(Debug)]
pub struct Sockets {
    pub tcp: TcpListener,
    pub dns: UdpSocket,
}

/// The child ends when the last clone is dropped.
#[derive(Clone)]
pub struct Gateway {
    shared: Arc<Shared>,
    _stop: Arc<DropGuard>,
}

struct Shared {
    table: Mutex<Table>,
    answers: AnswerFiles,
    events: Arc<dyn Events>,
}

#[derive(Default)]
struct Table {
    sandboxes: HashMap<SandboxId, Attachment>,
    /// Absent while the child is being replaced.
    child: Option<ChildLink>,
    last_sync: u64,
}

struct Attachment {
    sockets: Arc<Sockets>,
    terms: Terms,
}

type Outgoing = (ToChild, Option<Arc<Sockets>>);

struct ChildLink {
    process_id: u32,
    queue: mpsc::Sender<Outgoing>,
    /// Closes once the child has died.
    synced: watch::Receiver<u64>,
    replace: CancellationToken,
}

impl Table {
    fn tell(&self, message: ToChild, sockets: Option<Arc<Sockets>>) {
        // A child that cannot take a change must not go on under the old rules.
        if let Some(child) = &self.child
            && child.queue.try_send((message, sockets)).is_err()
        {
            child.replace.cancel();
        }
    }

    /// The future ends when the child has acted on all that it was told, or is dead.
    fn sync(&mut self) -> impl Future<Output = ()> + use<> {
        self.last_sync += 1;
        let wanted = self.last_sync;
        self.tell(ToChild::Sync(wanted), None);
        let synced = self.child.as_ref().map(|child| child.synced.clone());
        async move {
            if let Some(mut synced) = synced {
                let _ = synced.wait_for(|reached| *reached >= wanted).await;
            }
        }
    }
}

impl Shared {
    fn attach_message(&self, sandbox: &SandboxId, attachment: &Attachment) -> Outgoing {
        let terms = Box::new(attachment.terms.clone());
        let message = ToChild::Attach(sandbox.clone(), terms, self.answers.read(sandbox));
        (message, Some(attachment.sockets.clone()))
    }
}

impl Gateway {
    pub async fn start(
        config: GatewayConfig,
        events: Arc<dyn Events>,
    ) -> Result<Self, GatewayError> {
        let shared = Arc::new(Shared {
            table: Mutex::default(),
            answers: AnswerFiles::open(&config.state_dir)?,
            events,
        });
        let stop = CancellationToken::new();
        Supervisor::new(config, shared.clone())?
            .start(stop.clone())
            .await?;
        Ok(Self {
            shared,
            _stop: Arc::new(stop.drop_guard()),
        })
    }

    /// Does not wait for the child: until it has the sockets, the kernel queues what arrives.
    pub fn attach(
        &self,
        sandbox: &SandboxId,
        sockets: Sockets,
        policy: SandboxPolicy,
        secrets: Vec<Secret>,
    ) {
        let attachment = Attachment {
            sockets: Arc::new(sockets),
            terms: Terms { policy, secrets },
        };
        let (message, sockets) = self.shared.attach_message(sandbox, &attachment);
        let mut table = lock(&self.shared.table);
        table.tell(message, sockets);
        table.sandboxes.insert(sandbox.clone(), attachment);
    }

    /// When this returns, the old rules decide nothing more, and the connections that only they
    /// allowed carry nothing more.
    pub async fn update(
        &self,
        sandbox: &SandboxId,
        policy: SandboxPolicy,
        secrets: Vec<Secret>,
    ) -> Result<(), GatewayError> {
        let applied = {
            let mut table = lock(&self.shared.table);
            let attachment = table.sandboxes.get_mut(sandbox);
            let attachment =
                attachment.ok_or_else(|| GatewayError::NotAttached(sandbox.clone()))?;
            attachment.terms = Terms { policy, secrets };
            let message = ToChild::Update(sandbox.clone(), Box::new(attachment.terms.clone()));
            table.tell(message, None);
            table.sync()
        };
        applied.await;
        Ok(())
    }

    /// Resets every open connection of a sandbox. It stays attached, and can open new ones.
    pub async fn reset_connections(&self, sandbox: &SandboxId) {
        let applied = {
            let mut table = lock(&self.shared.table);
            table.tell(ToChild::ResetConnections(sandbox.clone()), None);
            table.sync()
        };
        applied.await;
    }

    /// Closes the sockets and connections of a sandbox that has ended. Repeatable.
    pub async fn detach(&self, sandbox: &SandboxId) {
        let applied = {
            let mut table = lock(&self.shared.table);
            table.sandboxes.remove(sandbox);
            table.tell(ToChild::Detach(sandbox.clone()), None);
            table.sync()
        };
        self.shared.answers.remove(sandbox);
        applied.await;
    }

    /// The child's process ID, unless it is being replaced.
    pub fn process_id(&self) -> Option<u32> {
        let table = lock(&self.shared.table);
        table.child.as_ref().map(|child| child.process_id)
    }
}
