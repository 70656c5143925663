//! Keeps one child running, answers its calls, and replaces it when it dies or freezes.

use std::collections::HashMap;
use std::io;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::time::Duration;

use berth_model::SandboxId;
use serde_json::{Value, json};
use tokio::net::unix::OwnedWriteHalf;
use tokio::sync::{mpsc, watch};
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::{Instant, MissedTickBehavior, interval, interval_at, sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::process::{self, Process};
use super::{ChildLink, GatewayError, Outgoing, Shared};
use crate::channel::{self, Call, QUEUE_LENGTH, Receiver, Setup, ToChild, ToParent};
use crate::{EventError, GatewayConfig, lock};

const START_WAIT: Duration = Duration::from_secs(30);
const RESTART_PAUSE: Duration = Duration::from_millis(100);
const FAILED_START_PAUSE: Duration = Duration::from_secs(2);
const HEARTBEAT: Duration = Duration::from_secs(1);
/// Counted in beats and not in time, so that a parent that was itself stalled blames no child.
const MAX_MISSED_HEARTBEATS: u32 = 8;
/// Long enough for a host agent that has just started to adopt its sandboxes.
const SWEEP_PERIOD: Duration = Duration::from_secs(3600);
const MAX_OPEN_CALLS: usize = 64 * 1024;

pub struct Supervisor {
    config: GatewayConfig,
    setup: Setup,
    shared: Arc<Shared>,
}

struct Child {
    process: Process,
    receiver: Receiver,
    sender: OwnedWriteHalf,
}

/// The supervisor's ends of a [`ChildLink`], and the messages that precede its queue.
struct Wiring {
    backlog: Vec<Outgoing>,
    queue: mpsc::Receiver<Outgoing>,
    synced: watch::Sender<u64>,
    replace: CancellationToken,
}

impl Supervisor {
    pub fn new(config: GatewayConfig, shared: Arc<Shared>) -> Result<Self, GatewayError> {
        let setup = Setup {
            egress: config.egress.clone(),
            upstream_roots: process::upstream_roots(&config.egress.extra_roots)?,
            own_addresses: process::own_addresses()?,
            intermediate: config.authority.current(),
        };
        Ok(Self {
            config,
            setup,
            shared,
        })
    }

    /// Returns once the first child is ready.
    pub async fn start(mut self, stop: CancellationToken) -> Result<(), GatewayError> {
        let mut child = self.launch().await?;
        let mut wiring = self.wire(&child);
        tokio::spawn(stop.run_until_cancelled_owned(async move {
            loop {
                self.serve(child, wiring).await;
                child = self.relaunch().await;
                wiring = self.wire(&child);
            }
        }));
        Ok(())
    }

    async fn launch(&self) -> Result<Child, GatewayError> {
        let (process, socket) = Process::spawn(&self.config).await?;
        let (receiver, mut sender) = socket.into_split();
        let mut receiver = Receiver::new(receiver);
        let greeting = timeout(START_WAIT, async {
            channel::send(
                &mut sender,
                &ToChild::Setup(Box::new(self.setup.clone())),
                &[],
            )
            .await?;
            receiver.next().await
        });
        let Ok(Ok(ToParent::Ready { landlock })) = greeting.await else {
            return Err(io::Error::other("it ended or hung before it was ready").into());
        };
        if !landlock {
            if self.config.egress.require_landlock {
                return Err(GatewayError::NoLandlock);
            }
            tracing::warn!("no Landlock in this kernel: the gateway can read world-readable files");
        }
        Ok(Child {
            process,
            receiver,
            sender,
        })
    }

    async fn relaunch(&self) -> Child {
        sleep(RESTART_PAUSE).await;
        loop {
            match self.launch().await {
                Ok(child) => return child,
                Err(error) => tracing::error!(?error, "sandboxes have no network"),
            }
            sleep(FAILED_START_PAUSE).await;
        }
    }

    fn wire(&self, child: &Child) -> Wiring {
        let (orders, queue) = mpsc::channel(QUEUE_LENGTH);
        let synced = watch::Sender::new(0);
        let replace = CancellationToken::new();
        let mut table = lock(&self.shared.table);
        table.child = Some(ChildLink {
            process_id: child.process.id,
            queue: orders,
            synced: synced.subscribe(),
            replace: replace.clone(),
        });
        let attachments = table.sandboxes.iter();
        let backlog = attachments.map(|(id, attached)| self.shared.attach_message(id, attached));
        Wiring {
            backlog: backlog.collect(),
            queue,
            synced,
            replace,
        }
    }

    /// Returns when the child is dead.
    async fn serve(&mut self, child: Child, wiring: Wiring) {
        let Child {
            process,
            receiver,
            sender,
        } = child;
        let (shared, synced) = (self.shared.clone(), wiring.synced);
        // Apart from the orders, whose queue a busy guest must not be able to fill.
        let (replies, to_send) = mpsc::channel(QUEUE_LENGTH);
        let cause = tokio::select! {
            Err(error) = write(sender, wiring.backlog, wiring.queue, to_send) => error,
            Err(error) = answer(receiver, &shared, &replies, &synced) => error,
            error = self.tend(synced.subscribe()) => error,
            () = wiring.replace.cancelled() => io::Error::other("it has stopped reading"),
        };
        tracing::warn!(%cause, "replacing the gateway's process");
        process.end().await;
        lock(&self.shared.table).child = None;
    }

    /// Does what recurs, until the child misses too many heartbeats.
    async fn tend(&mut self, mut synced: watch::Receiver<u64>) -> io::Error {
        let mut heartbeats = interval(HEARTBEAT);
        heartbeats.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut sweeps = interval_at(Instant::now() + SWEEP_PERIOD, SWEEP_PERIOD);
        let mut missed = 0;
        while missed <= MAX_MISSED_HEARTBEATS {
            tokio::select! {
                _ = synced.changed() => missed = 0,
                _ = heartbeats.tick() => {
                    missed += 1;
                    drop(lock(&self.shared.table).sync());
                    self.take_up_renewal();
                }
                _ = sweeps.tick() => {
                    let Shared { answers, table, .. } = &*self.shared;
                    answers.sweep(|sandbox| lock(table).sandboxes.contains_key(sandbox));
                }
            }
        }
        io::Error::other("it is frozen")
    }

    fn take_up_renewal(&mut self) {
        let current = self.config.authority.current();
        if current.certificate != self.setup.intermediate.certificate {
            self.setup.intermediate = current.clone();
            lock(&self.shared.table).tell(ToChild::Renew(current), None);
        }
    }
}

async fn write(
    mut socket: OwnedWriteHalf,
    backlog: Vec<Outgoing>,
    mut queue: mpsc::Receiver<Outgoing>,
    mut replies: mpsc::Receiver<Outgoing>,
) -> io::Result<()> {
    let mut backlog = backlog.into_iter();
    loop {
        let (message, sockets) = match backlog.next() {
            Some(outgoing) => outgoing,
            None => tokio::select! {
                biased;
                order = queue.recv() => order.ok_or(io::ErrorKind::BrokenPipe)?,
                Some(reply) = replies.recv() => reply,
            },
        };
        let pairs = sockets
            .iter()
            .map(|both| [both.tcp.as_raw_fd(), both.dns.as_raw_fd()]);
        let descriptors: Vec<_> = pairs.flatten().collect();
        channel::send(&mut socket, &message, &descriptors).await?;
    }
}

/// Open calls end with this future, which withdraws the requests that a dead child held.
async fn answer(
    mut receiver: Receiver,
    shared: &Arc<Shared>,
    replies: &mpsc::Sender<Outgoing>,
    synced: &watch::Sender<u64>,
) -> io::Result<()> {
    let mut calls = JoinSet::new();
    let mut asks: HashMap<u64, AbortHandle> = HashMap::new();
    loop {
        let message = tokio::select! {
            Some(ended) = calls.join_next() => {
                if let Ok(id) = ended {
                    asks.remove(&id);
                }
                continue;
            }
            message = receiver.next(), if calls.len() < MAX_OPEN_CALLS => message?,
        };
        match message {
            ToParent::Ready { .. } => {}
            ToParent::Synced(reached) => drop(synced.send_replace(reached)),
            ToParent::Cancel(id) => asks.remove(&id).iter().for_each(AbortHandle::abort),
            ToParent::Call(id, sandbox, call) => {
                // Only a question can be withdrawn. A record is written even if its caller left.
                let is_ask = matches!(call, Call::Ask(_) | Call::Mcp { .. });
                let (shared, replies) = (shared.clone(), replies.clone());
                let task = calls.spawn(async move {
                    let result = perform(&shared, &sandbox, call).await;
                    let _ = replies.send((ToChild::Reply(id, result), None)).await;
                    id
                });
                asks.extend(is_ask.then_some((id, task)));
            }
        }
    }
}

async fn perform(shared: &Shared, sandbox: &SandboxId, call: Call) -> Result<Value, EventError> {
    if !lock(&shared.table).sandboxes.contains_key(sandbox) {
        return Err(EventError("the sandbox has ended".into()));
    }
    let events = &shared.events;
    Ok(match call {
        Call::Record(kind, outcome, detail) => {
            json!(
                events
                    .record(sandbox, kind.as_str(), outcome.as_str(), detail)
                    .await?
            )
        }
        Call::Ask(request) => json!(events.ask(sandbox, request).await?),
        Call::Mcp { server, json } => Value::String(events.mcp(sandbox, server, json).await?),
        Call::IdentityToken(name) => json!(events.identity_token(sandbox, &name).await?),
        Call::Remember(answers) => {
            if let Err(error) = shared.answers.append(sandbox, &answers) {
                tracing::warn!(%sandbox, %error, "a DNS answer will not survive a restart");
            }
            Value::Null
        }
    })
}
