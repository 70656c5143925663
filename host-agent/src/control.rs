//! Calls to the control plane, each with a limit on its wait. They go to one replica until it fails.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use berth_model::{HostId, mcp};
use berth_proto::host::control_client::ControlClient;
use berth_proto::host::{
    AskRequest, AskResponse, CertifyGatewayRequest, CertifyGatewayResponse, GetRulesRequest,
    HostCertificate, HostOrders, HostReport, HostRequest, IdentityTokenRequest,
    IdentityTokenResponse, McpRequest, McpResponse, Rules, ShipAuditRequest,
};
use berth_proto::transport::{self, Credentials, Peer};
use tonic::transport::Channel;
use tonic::{Code, Response, Status};

const WAIT: Duration = Duration::from_secs(20);
const RETRY_PAUSE: Duration = Duration::from_millis(500);
/// Of the failures in a row, this often one is logged.
const LOG_EVERY: usize = 60;

#[derive(Clone)]
pub struct Control {
    replicas: Arc<[Channel]>,
    current: Arc<AtomicUsize>,
}

impl Control {
    pub fn local(address: &str) -> io::Result<Self> {
        Ok(Self {
            replicas: [transport::channel(address)?].into(),
            current: Arc::default(),
        })
    }

    pub fn fleet(servers: &[String], credentials: &Arc<Credentials>) -> io::Result<Self> {
        let dial =
            |server: &String| transport::tls_channel(server, credentials, &Peer::ControlPlane);
        Ok(Self {
            replicas: servers.iter().map(dial).collect::<io::Result<_>>()?,
            // At random, which spreads a fleet's hosts over its replicas.
            current: Arc::new(AtomicUsize::new(rand::random::<u16>().into())),
        })
    }

    /// For one call. Ask again for the next, which may go to another replica.
    pub fn channel(&self) -> Channel {
        self.replicas[self.current.load(Ordering::Relaxed) % self.replicas.len()].clone()
    }

    pub fn fail_over(&self) {
        self.current.fetch_add(1, Ordering::Relaxed);
    }

    /// Tries one replica after another, until one grants the call or refuses it for good.
    pub async fn insist<T, F>(&self, call: impl Fn() -> F) -> Result<T, Status>
    where
        F: Future<Output = Result<T, Status>>,
    {
        const FINAL: [Code; 3] = [
            Code::PermissionDenied,
            Code::Unauthenticated,
            Code::InvalidArgument,
        ];
        let mut failures = 0;
        loop {
            match call().await {
                Err(status) if FINAL.contains(&status.code()) => return Err(status),
                Err(status) if failures % LOG_EVERY == 0 => {
                    tracing::warn!(cause = cause(&status), "waiting for the control plane");
                }
                Err(_) => {}
                done => return done,
            }
            failures += 1;
            self.fail_over();
            tokio::time::sleep(RETRY_PAUSE).await;
        }
    }

    fn client(&self) -> ControlClient<Channel> {
        ControlClient::new(self.channel())
    }

    pub async fn renew(&self, host: HostId) -> Result<HostCertificate, Status> {
        let host = host.to_string();
        bounded(self.client().renew(HostRequest { host })).await
    }

    pub async fn keep_alive(&self, host: HostId) -> Result<(), Status> {
        let host = host.to_string();
        bounded(self.client().keep_alive(HostRequest { host }))
            .await
            .map(drop)
    }

    pub async fn certify_gateway(
        &self,
        request: CertifyGatewayRequest,
    ) -> Result<CertifyGatewayResponse, Status> {
        bounded(self.client().certify_gateway(request)).await
    }

    pub async fn report(&self, report: HostReport) -> Result<HostOrders, Status> {
        bounded(self.client().report(report)).await
    }

    pub async fn ship_audit(&self, request: ShipAuditRequest) -> Result<(), Status> {
        bounded(self.client().ship_audit(request)).await.map(drop)
    }

    pub async fn get_rules(&self, request: GetRulesRequest) -> Result<Rules, Status> {
        bounded(self.client().get_rules(request)).await
    }

    pub async fn identity_token(
        &self,
        request: IdentityTokenRequest,
    ) -> Result<IdentityTokenResponse, Status> {
        bounded(self.client().identity_token(request)).await
    }

    /// Waits for a person. The gateway gives up at the policy's time-out for approvals.
    pub async fn ask(&self, request: AskRequest) -> Result<AskResponse, Status> {
        self.client().ask(request).await.map(Response::into_inner)
    }

    /// Waits for a person and a server. The gateway gives up when both have had their time.
    pub async fn mcp(&self, request: McpRequest) -> Result<McpResponse, Status> {
        // The response repeats the request's ID around the server's answer.
        let most = mcp::MAX_ANSWER_BYTES + mcp::MAX_REQUEST_BYTES;
        let mut client = self.client().max_decoding_message_size(most);
        client.mcp(request).await.map(Response::into_inner)
    }
}

/// What lies at the bottom of a failed call, such as a certificate that was not accepted.
pub fn cause(status: &Status) -> String {
    let causes = std::iter::successors(std::error::Error::source(status), |error| error.source());
    causes
        .last()
        .map_or_else(|| status.message().into(), ToString::to_string)
}

pub async fn bounded<T>(
    call: impl Future<Output = Result<Response<T>, Status>>,
) -> Result<T, Status> {
    let late = |_| Status::unavailable("the control plane did not answer in time");
    let response = tokio::time::timeout(WAIT, call).await.map_err(late)??;
    Ok(response.into_inner())
}
