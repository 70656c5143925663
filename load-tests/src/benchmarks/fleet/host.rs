//! A host that runs nothing, and deals with the control plane as a host agent does: it joins, and
//! over mutual TLS it reports every second and after each change, and ships audit events.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, SystemTime};

use anyhow::Result;
use berth_model::{HostId, JoinToken, Resources};
use berth_proto::host::control_client::ControlClient;
use berth_proto::host::host_server::HostServer;
use berth_proto::host::membership_client::MembershipClient;
use berth_proto::host::{
    AuditEvent, Capacity, EndCause, EndedSandbox, HostReport, JoinRequest, PoolLevel,
    RunningSandbox, SandboxRef, ShipAuditRequest, StartPath, StartRequest,
};
use berth_proto::transport::{self, Credentials, Listener, Peer};
use rcgen::{KeyPair, PublicKeyData};
use tokio::net::TcpListener;
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use tonic::Status;
use tonic::transport::Channel;
use uuid::Uuid;

use super::service::Service;

pub const REPORT_INTERVAL: Duration = Duration::from_secs(1);
const GATHER_DELAY: Duration = Duration::from_millis(100);
/// About what a real host takes to restore a sandbox into its pool.
const REFILL_TIME: Duration = Duration::from_millis(300);
/// From a start to the shipping of its first command's events.
const FIRST_COMMAND_TIME: Duration = Duration::from_millis(50);
const MAX_SANDBOXES: u32 = 1000;

pub struct SimulatedHost {
    pub id: HostId,
    /// The fields that are the same in every report.
    constant: HostReport,
    control: ControlClient<Channel>,
    changed: Notify,
    state: Mutex<State>,
}

#[derive(Default)]
pub struct State {
    pub running: HashMap<String, RunningSandbox>,
    /// Those that no report has held yet.
    ended: Vec<EndedSandbox>,
    /// As last ordered.
    pools: Vec<PoolLevel>,
    refills: u32,
    pub reports: u64,
    pub events_shipped: u64,
    /// The first call that failed.
    pub fault: Option<String>,
}

impl SimulatedHost {
    /// It serves from now until `stop`, and reports once it is told to.
    pub async fn join(server: &str, token: &str, stop: &CancellationToken) -> Result<Arc<Self>> {
        let (id, token, key) = (
            HostId::random(),
            token.parse::<JoinToken>()?,
            KeyPair::generate()?,
        );
        let name = format!("simulated-{id}");
        let credentials = Credentials::new(&token.authority, key.serialized_der())?;
        let dial = || transport::tls_channel(server, &credentials, &Peer::ControlPlane);
        let request = JoinRequest {
            host: id.to_string(),
            name: name.clone(),
            secret: token.secret.to_vec().into(),
            public_key: key.subject_public_key_info().into(),
        };
        let issued = MembershipClient::new(dial()?).join(request).await?;
        credentials.set_certificate(&issued.get_ref().certificate);

        let listener = TcpListener::bind("127.0.0.1:0").await?;
        let host = Arc::new(Self {
            id,
            constant: HostReport {
                host: id.to_string(),
                name,
                address: listener.local_addr()?.to_string(),
                isolation: "gvisor".into(),
                runtime_version: "simulated".into(),
                platform: "gvisor simulated".into(),
                templates: vec!["base".into()],
                ..HostReport::default()
            },
            control: ControlClient::new(dial()?),
            changed: Notify::new(),
            state: Mutex::default(),
        });
        let listener = Listener::tls(listener, &credentials, |peer| *peer == Peer::ControlPlane)?;
        let serving = transport::server()
            .add_service(HostServer::new(Service(host.clone())))
            .serve_with_incoming(listener.incoming());
        tokio::spawn(stop.clone().run_until_cancelled_owned(serving));
        Ok(host)
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Never returns.
    pub async fn keep_reporting(self: Arc<Self>, first_after: Duration) {
        sleep(first_after).await;
        loop {
            match self.control.clone().report(self.compose_report()).await {
                Ok(orders) => {
                    let (orders, mut state) = (orders.into_inner(), self.state());
                    state.reports += 1;
                    state.pools = orders.pools;
                    for unwanted in orders.kill {
                        state.end(unwanted);
                    }
                }
                Err(status) => self.note_fault("a report", &status),
            }
            if timeout(REPORT_INTERVAL, self.changed.notified())
                .await
                .is_ok()
            {
                sleep(GATHER_DELAY).await;
            }
        }
    }

    fn compose_report(&self) -> HostReport {
        let mut state = self.state();
        let each_mib = u64::from(Resources::default().memory_mib);
        let level = |pool: &PoolLevel| PoolLevel {
            origin: pool.origin.clone(),
            count: pool.count.saturating_sub(state.refills),
        };
        HostReport {
            capacity: Some(Capacity {
                max_sandboxes: MAX_SANDBOXES,
                memory_mib: each_mib * u64::from(MAX_SANDBOXES),
                memory_claimed_mib: each_mib * state.running.len() as u64,
            }),
            running: state.running.values().cloned().collect(),
            pools: state.pools.iter().map(level).collect(),
            ended: std::mem::take(&mut state.ended),
            ..self.constant.clone()
        }
    }

    /// Like a real start, it sets off two reports: one for the claim, and one for the refill.
    pub fn start(self: &Arc<Self>, request: StartRequest) -> StartPath {
        let id = request.sandbox.clone().unwrap_or_default().id;
        let running = RunningSandbox {
            sandbox: request.sandbox.clone(),
            deadline_unix_ms: request.deadline_unix_ms,
            rules_version: request.rules.as_ref().map_or(0, |rules| rules.version),
        };
        let mut state = self.state();
        state.running.insert(id, running);
        state.refills += 1;
        self.changed.notify_one();

        let host = self.clone();
        tokio::spawn(async move {
            sleep(REFILL_TIME).await;
            host.state().refills -= 1;
            host.changed.notify_one();
        });
        tokio::spawn(self.clone().ship_first_command(request));
        StartPath::Pool
    }

    pub fn kill(&self, sandbox: SandboxRef) {
        self.state().end(sandbox);
        self.changed.notify_one();
    }

    async fn ship_first_command(self: Arc<Self>, start: StartRequest) {
        sleep(FIRST_COMMAND_TIME).await;
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let events = [
            ("command.start", r#"{"argv":["bash","-l","-c","echo hi"]}"#),
            ("command.exit", r#"{"exit_code":0}"#),
        ]
        .map(|(kind, detail)| AuditEvent {
            id: Uuid::now_v7().to_string(),
            unix_micros: now.as_micros().try_into().unwrap_or_default(),
            team: start.team.clone(),
            sandbox: start.sandbox.clone().unwrap_or_default().id,
            kind: kind.into(),
            actor: "key:simulated".into(),
            outcome: "ok".into(),
            detail_json: detail.into(),
            grant: start.audit_grant.clone(),
        });
        let count = events.len() as u64;
        let request = ShipAuditRequest {
            host: self.id.to_string(),
            events: events.into(),
        };
        match self.control.clone().ship_audit(request).await {
            Ok(_) => self.state().events_shipped += count,
            Err(status) => self.note_fault("shipping audit events", &status),
        }
    }

    fn note_fault(&self, what: &str, status: &Status) {
        let fault = || format!("{what} failed: {status}");
        self.state().fault.get_or_insert_with(fault);
    }
}

impl State {
    fn end(&mut self, sandbox: SandboxRef) {
        if self.running.remove(&sandbox.id).is_some() {
            self.ended.push(EndedSandbox {
                sandbox: Some(sandbox),
                cause: EndCause::Killed.into(),
                reason: "it was killed".into(),
            });
        }
    }
}
