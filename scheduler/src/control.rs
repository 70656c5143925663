//! The `Control` service, which host agents call.

use berth_model::placement::{HostFacts, HostLoad, PoolLevel};
use berth_model::{HostId, Resources, Sandbox};
use berth_proto::host::control_server::{Control, ControlServer};
use berth_proto::host::ledger_server::LedgerServer;
use berth_proto::host::{
    AskRequest, AskResponse, GetRulesRequest, HostOrders, HostReport, IdentityTokenRequest,
    IdentityTokenResponse, Rules, SandboxRef, ShipAuditRequest, ShipAuditResponse,
};
use tokio::net::UnixListener;
use tokio_stream::wrappers::UnixListenerStream;
use tonic::{Request, Response, Status};

use crate::snapshots::LedgerService;
use crate::{Error, Scheduler};

impl Scheduler {
    /// Runs until shutdown.
    pub async fn serve_control(&self, listener: UnixListener) -> Result<(), Error> {
        berth_proto::transport::server()
            .add_service(ControlServer::new(Service(self.clone())))
            .add_service(LedgerServer::new(LedgerService(self.clone())))
            .serve_with_incoming_shutdown(
                UnixListenerStream::new(listener),
                self.0.shutdown.cancelled(),
            )
            .await
            .map_err(Error::internal)
    }

    /// The sandbox that a host asks about, if that host is the one meant to run it.
    pub(crate) async fn held_by(
        &self,
        host: &str,
        reference: Option<SandboxRef>,
    ) -> Result<Sandbox, Error> {
        let (host, reference) = (host_id(host)?, reference.unwrap_or_default());
        let absent = || Error::no_sandbox(&reference.id);
        let id = reference.id.parse().map_err(|_| absent())?;
        let sandbox = self.store().sandbox_of_any_team(&id).await?;
        sandbox
            .filter(|held| held.host == host && held.lifecycle.permits(reference.generation))
            .ok_or_else(absent)
    }
}

struct Service(Scheduler);

type Answer<T> = Result<Response<T>, Status>;

#[tonic::async_trait]
impl Control for Service {
    async fn report(&self, request: Request<HostReport>) -> Answer<HostOrders> {
        let report = request.into_inner();
        let orders = self.0.operation(|scheduler| async move {
            let facts = facts(&report)?;
            let host = facts.id;
            scheduler.hear_host(facts, load(&report)).await?;
            scheduler.repair_rules(host, &report).await?;
            Ok(HostOrders {
                kill: scheduler.reconcile(host, &report).await?,
                pools: scheduler.pool_orders().await?,
            })
        });
        Ok(Response::new(orders.await?))
    }

    async fn get_rules(&self, request: Request<GetRulesRequest>) -> Answer<Rules> {
        let request = request.into_inner();
        let sandbox = self.0.held_by(&request.host, request.sandbox).await?;
        Ok(Response::new(self.0.rules_for(&sandbox).await?))
    }

    async fn ship_audit(&self, request: Request<ShipAuditRequest>) -> Answer<ShipAuditResponse> {
        self.0.take_events(request.into_inner().events).await?;
        Ok(Response::new(ShipAuditResponse {}))
    }

    async fn ask(&self, request: Request<AskRequest>) -> Answer<AskResponse> {
        let mut request = request.into_inner();
        let sandbox = self
            .0
            .held_by(&request.host, request.sandbox.take())
            .await?;
        Ok(Response::new(self.0.ask(sandbox, request).await?))
    }

    async fn identity_token(
        &self,
        request: Request<IdentityTokenRequest>,
    ) -> Answer<IdentityTokenResponse> {
        let request = request.into_inner();
        let sandbox = self.0.held_by(&request.host, request.sandbox).await?;
        let token = self.0.issue_identity_token(&sandbox, &request.name);
        Ok(Response::new(token.await?))
    }
}

fn host_id(text: &str) -> Result<HostId, Error> {
    text.parse::<HostId>()
        .map_err(|error| Error::invalid(error.to_string()))
}

fn facts(report: &HostReport) -> Result<HostFacts, Error> {
    Ok(HostFacts {
        id: host_id(&report.host)?,
        name: report.name.clone(),
        address: report.address.clone(),
        isolation: report.isolation.parse()?,
        runtime_version: report.runtime_version.clone(),
        templates: report.templates.clone(),
        registries: report.registries.clone(),
    })
}

fn load(report: &HostReport) -> HostLoad {
    let capacity = report.capacity.unwrap_or_default();
    let running = u32::try_from(report.running.len()).unwrap_or(u32::MAX);
    let pools = report.pools.iter().filter_map(|pool| {
        let origin = pool.origin.as_ref()?;
        let size = origin.resources?;
        Some(PoolLevel {
            template: origin.template.clone(),
            resources: Resources {
                cpus: size.cpus,
                memory_mib: size.memory_mib,
                disk_mib: size.disk_mib,
            },
            ready: pool.count,
        })
    });
    HostLoad {
        free_slots: capacity.max_sandboxes.saturating_sub(running),
        free_memory_mib: capacity
            .memory_mib
            .saturating_sub(capacity.memory_claimed_mib),
        pools: pools.collect(),
    }
}
