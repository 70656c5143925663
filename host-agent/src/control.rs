//! Calls to the control plane, each with a limit on its wait.

use std::io;
use std::time::Duration;

use berth_proto::host::control_client::ControlClient;
use berth_proto::host::{
    AskRequest, AskResponse, GetRulesRequest, HostOrders, HostReport, IdentityTokenRequest,
    IdentityTokenResponse, Rules, ShipAuditRequest,
};
use berth_proto::transport;
use tonic::transport::Channel;
use tonic::{Response, Status};

const WAIT: Duration = Duration::from_secs(20);

#[derive(Clone)]
pub struct Control(ControlClient<Channel>);

impl Control {
    pub fn new(address: &str) -> io::Result<Self> {
        transport::channel(address)
            .map(ControlClient::new)
            .map(Self)
    }

    pub async fn report(&self, report: HostReport) -> Result<HostOrders, Status> {
        bounded(self.0.clone().report(report)).await
    }

    pub async fn ship_audit(&self, request: ShipAuditRequest) -> Result<(), Status> {
        bounded(self.0.clone().ship_audit(request)).await.map(drop)
    }

    pub async fn get_rules(&self, request: GetRulesRequest) -> Result<Rules, Status> {
        bounded(self.0.clone().get_rules(request)).await
    }

    pub async fn identity_token(
        &self,
        request: IdentityTokenRequest,
    ) -> Result<IdentityTokenResponse, Status> {
        bounded(self.0.clone().identity_token(request)).await
    }

    /// Waits for a person. The gateway gives up at the policy's time-out for approvals.
    pub async fn ask(&self, request: AskRequest) -> Result<AskResponse, Status> {
        self.0.clone().ask(request).await.map(Response::into_inner)
    }
}

pub async fn bounded<T>(
    call: impl Future<Output = Result<Response<T>, Status>>,
) -> Result<T, Status> {
    let late = |_| Status::unavailable("the control plane did not answer in time");
    let response = tokio::time::timeout(WAIT, call).await.map_err(late)??;
    Ok(response.into_inner())
}
