//! A gateway with one sandbox, the outside world, and the host agent's part.

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use async_trait::async_trait;
use berth_gateway::{
    Answer, Authority, EgressConfig, EventError, Events, Gateway, GatewayConfig, HeldRequest,
    IdentityToken, Secret, Verdict,
};
use berth_model::SandboxId;
use berth_model::policy::{SandboxPolicy, TeamPolicy};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::io::AsyncWriteExt;
use tokio::net::TcpListener;
use tokio::sync::oneshot;

use crate::mock::Mock;
use crate::network::{NameServer, Namespaces};
use crate::root::Root;

pub const PATIENCE: Duration = Duration::from_secs(60);
pub const API: Ipv4Addr = Ipv4Addr::new(203, 0, 113, 1);
pub const OTHER: Ipv4Addr = Ipv4Addr::new(203, 0, 113, 2);
pub const INTERNAL: Ipv4Addr = Ipv4Addr::new(127, 0, 0, 9);
/// Greets and then echoes, at every address.
pub const GREETER_PORT: u16 = 2222;
pub const GREETING: &[u8] = b"hello\n";
const NAMES: &[(&str, Ipv4Addr)] = &[
    ("api.test", API),
    ("alias.test", API),
    ("neighbour.test", API),
    ("other.test", OTHER),
    ("internal.test", INTERNAL),
    ("db.internal.test", INTERNAL),
];

/// The operator's settings, the team's file and the sandbox's own request.
#[derive(Clone, Default)]
pub struct Terms {
    pub operator: &'static str,
    pub team: String,
    pub request: Option<Value>,
    pub secrets: Vec<Secret>,
}

/// Terms whose team file is `lines` under `[egress]`.
pub fn egress(lines: &str) -> Terms {
    Terms {
        team: format!("[egress]\n{lines}"),
        ..Terms::default()
    }
}

impl Terms {
    pub fn requesting(self, request: Value) -> Self {
        Self {
            request: Some(request),
            ..self
        }
    }

    fn policy(&self) -> SandboxPolicy {
        let request = serde_json::from_value(self.request.clone().unwrap_or(json!({}))).unwrap();
        TeamPolicy::parse(&self.team)
            .unwrap()
            .for_sandbox(&request, &[])
    }
}

pub struct Rig {
    pub namespaces: Namespaces,
    pub names: NameServer,
    /// `api.test` and `neighbour.test`. It speaks HTTP/2.
    pub api: Mock,
    /// `other.test`. Over TLS it speaks only HTTP/1.1.
    pub other: Mock,
    pub host: Arc<Host>,
    pub sandbox: SandboxId,
    pub folder: TempDir,
    pub root: Root,
    gateway: Option<Gateway>,
    terms: Terms,
}

impl Rig {
    pub async fn start(terms: Terms) -> Self {
        let namespaces = Namespaces::enter();
        let at = |address, port| SocketAddr::from((address, port));
        let (both, old) = (["h2", "http/1.1"], ["http/1.1"]);
        start_greeter().await;
        let mut rig = Self {
            namespaces,
            names: NameServer::start(at(Ipv4Addr::UNSPECIFIED, 53), NAMES).await,
            api: Mock::start_at(
                &["api.test", "neighbour.test"],
                at(API, 443),
                at(API, 80),
                &both,
            )
            .await,
            other: Mock::start_at(&["other.test"], at(OTHER, 443), at(OTHER, 80), &old).await,
            host: Arc::default(),
            sandbox: SandboxId::random(),
            folder: TempDir::new().unwrap(),
            root: Root::new(),
            gateway: None,
            terms,
        };
        rig.start_gateway().await;
        rig
    }

    pub fn config(&self) -> GatewayConfig {
        let mut egress: EgressConfig = toml::from_str(self.terms.operator).unwrap();
        egress.extra_roots = [&self.api, &self.other]
            .map(|mock| mock.root.path().into())
            .into();
        GatewayConfig {
            egress,
            authority: Authority::new(self.root.intermediate()),
            state_dir: self.folder.path().into(),
            program: env!("CARGO_BIN_EXE_berth-gateway-child").into(),
            arguments: Vec::new(),
        }
    }

    /// As a host agent does when it starts, with the sandbox already running.
    pub async fn start_gateway(&mut self) {
        let gateway = Gateway::start(self.config(), self.host.clone())
            .await
            .unwrap();
        let sockets = eventually("the sockets are free", || self.namespaces.sockets()).await;
        gateway.attach(
            &self.sandbox,
            sockets,
            self.terms.policy(),
            self.terms.secrets.clone(),
        );
        self.gateway = Some(gateway);
    }

    pub fn stop_gateway(&mut self) {
        self.gateway = None;
    }

    pub fn gateway(&self) -> &Gateway {
        self.gateway.as_ref().unwrap()
    }

    pub async fn update(&self, terms: Terms) {
        self.gateway()
            .update(&self.sandbox, terms.policy(), terms.secrets)
            .await
            .unwrap();
    }
}

async fn start_greeter() {
    let listener = TcpListener::bind((Ipv4Addr::UNSPECIFIED, GREETER_PORT))
        .await
        .unwrap();
    tokio::spawn(async move {
        while let Ok((mut stream, _)) = listener.accept().await {
            tokio::spawn(async move {
                let (mut reader, mut writer) = stream.split();
                writer.write_all(GREETING).await?;
                tokio::io::copy(&mut reader, &mut writer).await
            });
        }
    });
}

pub async fn eventually<T>(what: &str, mut check: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + PATIENCE;
    loop {
        if let Some(found) = check() {
            return found;
        }
        assert!(Instant::now() < deadline, "timed out until {what}");
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}

/// Stands for the host agent and the control plane behind it.
#[derive(Default)]
pub struct Host {
    pub rows: Mutex<Vec<(String, Value)>>,
    pub journal_is_full: AtomicBool,
    pub tokens_issued: AtomicUsize,
    pub questions: Mutex<Vec<(HeldRequest, oneshot::Sender<Verdict>)>>,
}

impl Host {
    /// The detail of the latest row with this kind and outcome, such as `egress.dns denied`.
    pub async fn row(&self, label: &str) -> Value {
        eventually(label, || {
            let rows = self.rows.lock().unwrap();
            Some(rows.iter().rfind(|(own, _)| own == label)?.1.clone())
        })
        .await
    }

    pub async fn question(&self) -> (HeldRequest, oneshot::Sender<Verdict>) {
        eventually("a request is held", || self.questions.lock().unwrap().pop()).await
    }
}

#[async_trait]
impl Events for Host {
    async fn record(
        &self,
        _: &SandboxId,
        kind: &'static str,
        outcome: &'static str,
        detail: Value,
    ) -> Result<(), EventError> {
        if self.journal_is_full.load(Ordering::SeqCst) {
            return Err(EventError("the journal is full".into()));
        }
        self.rows
            .lock()
            .unwrap()
            .push((format!("{kind} {outcome}"), detail));
        Ok(())
    }

    async fn ask(&self, _: &SandboxId, request: HeldRequest) -> Result<Answer, EventError> {
        let (decide, decision) = oneshot::channel();
        self.questions.lock().unwrap().push((request, decide));
        let verdict = decision
            .await
            .map_err(|_| EventError("the control plane is down".into()))?;
        Ok(Answer {
            approval: "a1".into(),
            verdict,
        })
    }

    async fn mcp(&self, _: &SandboxId, _: String, _: String) -> Result<String, EventError> {
        Err(EventError("this host has no control plane".into()))
    }

    async fn identity_token(&self, _: &SandboxId, name: &str) -> Result<IdentityToken, EventError> {
        self.tokens_issued.fetch_add(1, Ordering::SeqCst);
        Ok(IdentityToken {
            token: format!("token-for-{name}"),
            expires_unix_ms: 4_000_000_000_000,
        })
    }
}
