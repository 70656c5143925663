//! The `Control` service, which host agents call.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use berth_model::placement::{HostFacts, HostLoad, PoolLevel};
use berth_model::{HostId, Resources, Sandbox, limits};
use berth_proto::host::control_server::{Control, ControlServer};
use berth_proto::host::ledger_server::LedgerServer;
use berth_proto::host::membership_server::MembershipServer;
use berth_proto::host::{
    self as proto, AskRequest, AskResponse, CertifyGatewayRequest, CertifyGatewayResponse,
    GetRulesRequest, HostCertificate, HostOrders, HostReport, HostRequest, IdentityTokenRequest,
    IdentityTokenResponse, KeepAliveResponse, McpRequest, McpResponse, Rules, SandboxRef,
    ShipAuditRequest, ShipAuditResponse,
};
use berth_proto::transport::{self, Listener, Peer};
use tokio::net::TcpListener;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tonic::{Request, Response, Status};

use crate::hosts::MembershipService;
use crate::snapshots::LedgerService;
use crate::{Error, ErrorKind, Scheduler, lock};

pub(crate) const MAX_HOST_NAME_BYTES: usize = 255;
/// Every host asks every second, and all get the same.
pub(crate) const POOL_ORDERS_CACHE_TIME: Duration = Duration::from_millis(500);
const MAX_JOIN_BYTES: usize = 4 << 10;
const MAX_CACHED_SNAPSHOTS: usize = 64;
/// Every replica reads every host's facts again and again.
const MAX_FACTS_BYTES: usize = 16 << 10;
const REPORTS_AT_ONCE: usize = 4;

/// The reports that are being answered, for each host.
#[derive(Default)]
pub(crate) struct Reports(Mutex<HashMap<HostId, Arc<Semaphore>>>);

impl Reports {
    fn enter(&self, host: HostId) -> Result<OwnedSemaphorePermit, Error> {
        let fresh = || Arc::new(Semaphore::new(REPORTS_AT_ONCE));
        let places = lock(&self.0).entry(host).or_insert_with(fresh).clone();
        let busy = |_| {
            Error::new(
                ErrorKind::Unavailable,
                "earlier reports are still being answered",
            )
        };
        places.try_acquire_owned().map_err(busy)
    }
}

impl Scheduler {
    /// Takes hosts that have joined or are joining, under this replica's certificate.
    pub fn fleet_listener(&self, listener: TcpListener) -> Result<Listener, Error> {
        let welcome = |peer: &Peer| matches!(peer, Peer::Host(_) | Peer::Anonymous);
        Listener::tls(listener, &self.0.authorities.own, welcome).map_err(Error::internal)
    }

    /// Runs until shutdown.
    pub async fn serve_control(&self, listener: impl Into<Listener>) -> Result<(), Error> {
        let scheduler = self.clone();
        let members_only = move |request: Request<()>| {
            scheduler.check_member(request.extensions().get())?;
            Ok::<_, Status>(request)
        };
        let joining = MembershipServer::new(MembershipService(self.clone()));
        transport::server()
            .add_service(joining.max_decoding_message_size(MAX_JOIN_BYTES))
            .add_service(ControlServer::with_interceptor(
                Service(self.clone()),
                members_only.clone(),
            ))
            .add_service(LedgerServer::with_interceptor(
                LedgerService(self.clone()),
                members_only,
            ))
            .serve_with_incoming_shutdown(listener.into().incoming(), self.0.shutdown.cancelled())
            .await
            .map_err(Error::internal)
    }

    fn check_member(&self, peer: Option<&Peer>) -> Result<(), Error> {
        match peer {
            Some(Peer::Local) => Ok(()),
            Some(Peer::Host(id)) => self.0.fleet.refuse_if_removed(host_id(id)?),
            _ => Err(Error::new(
                ErrorKind::Unauthenticated,
                "this call needs a host's certificate",
            )),
        }
    }

    async fn answer_report(
        &self,
        host: HostId,
        report: HostReport,
        is_local: bool,
    ) -> Result<HostOrders, Error> {
        let facts = facts(host, &report, is_local)?;
        // Before any row is read, so that the answer covers a pause that is just being recorded.
        self.abandon_pauses(host, &report.abandoned_pauses).await?;
        let contact = self.hear_host(facts, load(&report), is_local).await?;
        let lease = self.0.config.fleet.map(|terms| terms.lease.as_millis());
        Ok(HostOrders {
            kill: self.reconcile(host, &report, &contact).await?,
            pools: match contact.standing.draining {
                true => Vec::new(),
                false => self.recent_pool_orders().await?,
            },
            lease_ms: lease.unwrap_or(0).try_into().map_err(Error::internal)?,
        })
    }

    async fn recent_pool_orders(&self) -> Result<Vec<proto::PoolLevel>, Error> {
        let (recent, is_fleet) = (&self.0.pool_orders, self.0.config.fleet.is_some());
        if let Some(orders) = recent.get(&()).filter(|_| is_fleet) {
            return Ok(orders);
        }
        let (ticket, orders) = (recent.ticket(), self.pool_orders().await?);
        recent.insert(ticket, (), orders.clone());
        Ok(orders)
    }

    /// The sandbox that a host asks about, if that host is the one meant to run it.
    pub(crate) async fn held_by(
        &self,
        host: HostId,
        reference: Option<SandboxRef>,
    ) -> Result<Sandbox, Error> {
        let reference = reference.unwrap_or_default();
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
        let host = calling_host(&request, &request.get_ref().host)?;
        let (is_local, report) = (is_local(&request), request.into_inner());
        // Not as an operation: tenants can fill those, and every lease hangs on reports.
        let (scheduler, place) = (self.0.clone(), self.0.0.reports.enter(host)?);
        let orders = tokio::spawn(async move {
            let _place = place;
            scheduler.answer_report(host, report, is_local).await
        });
        Ok(Response::new(orders.await.map_err(Error::internal)??))
    }

    async fn get_rules(&self, request: Request<GetRulesRequest>) -> Answer<Rules> {
        let host = calling_host(&request, &request.get_ref().host)?;
        let request = request.into_inner();
        let sandbox = self.0.held_by(host, request.sandbox).await?;
        Ok(Response::new(self.0.rules_for(&sandbox).await?))
    }

    async fn ship_audit(&self, request: Request<ShipAuditRequest>) -> Answer<ShipAuditResponse> {
        let host = calling_host(&request, &request.get_ref().host)?;
        let (is_local, mut events) = (is_local(&request), request.into_inner().events);
        // Refusing the batch would only have the host send it again, for ever.
        events.retain(|event| {
            let granted = is_local || self.0.0.keys.grants_audit(host, event);
            if !granted {
                tracing::error!(%host, "a host shipped an audit event for a sandbox that it never had");
            }
            granted
        });
        self.0.take_events(events).await?;
        Ok(Response::new(ShipAuditResponse {}))
    }

    async fn ask(&self, request: Request<AskRequest>) -> Answer<AskResponse> {
        let host = calling_host(&request, &request.get_ref().host)?;
        let mut request = request.into_inner();
        let sandbox = self.0.held_by(host, request.sandbox.take()).await?;
        Ok(Response::new(self.0.ask(sandbox, request).await?))
    }

    async fn mcp(&self, request: Request<McpRequest>) -> Answer<McpResponse> {
        let host = calling_host(&request, &request.get_ref().host)?;
        let request = request.into_inner();
        let sandbox = self.0.held_by(host, request.sandbox).await?;
        let json = self
            .0
            .mcp_from_guest(sandbox, request.server, &request.json);
        Ok(Response::new(McpResponse { json: json.await }))
    }

    async fn identity_token(
        &self,
        request: Request<IdentityTokenRequest>,
    ) -> Answer<IdentityTokenResponse> {
        let host = calling_host(&request, &request.get_ref().host)?;
        let request = request.into_inner();
        let sandbox = self.0.held_by(host, request.sandbox).await?;
        let token = self.0.issue_identity_token(&sandbox, &request.name);
        Ok(Response::new(token.await?))
    }

    async fn certify_gateway(
        &self,
        request: Request<CertifyGatewayRequest>,
    ) -> Answer<CertifyGatewayResponse> {
        calling_host(&request, &request.get_ref().host)?;
        let authorities = &self.0.0.authorities;
        Ok(Response::new(
            authorities.certify_gateway(&request.get_ref().public_key)?,
        ))
    }

    async fn renew(&self, request: Request<HostRequest>) -> Answer<HostCertificate> {
        let host = calling_host(&request, &request.get_ref().host)?;
        Ok(Response::new(self.0.renew_certificate(host).await?))
    }

    async fn keep_alive(&self, request: Request<HostRequest>) -> Answer<KeepAliveResponse> {
        let host = calling_host(&request, &request.get_ref().host)?;
        self.0.keep_host_alive(host).await?;
        Ok(Response::new(KeepAliveResponse {}))
    }
}

/// The host that a request says it is from, if its certificate says so too.
pub(crate) fn calling_host<T>(request: &Request<T>, claimed: &str) -> Result<HostId, Error> {
    match request.extensions().get() {
        Some(Peer::Local) => host_id(claimed),
        Some(Peer::Host(certified)) if certified == claimed => host_id(claimed),
        _ => Err(Error::new(
            ErrorKind::Denied,
            "a host can speak only for itself",
        )),
    }
}

fn is_local<T>(request: &Request<T>) -> bool {
    request.extensions().get() == Some(&Peer::Local)
}

pub(crate) fn host_id(text: &str) -> Result<HostId, Error> {
    text.parse::<HostId>()
        .map_err(|error| Error::invalid(error.to_string()))
}

fn facts(id: HostId, report: &HostReport, is_local: bool) -> Result<HostFacts, Error> {
    limits::check_text("the host's name", &report.name, MAX_HOST_NAME_BYTES)?;
    let texts = [&report.address, &report.runtime_version, &report.platform].into_iter();
    let texts = texts.chain(&report.templates).chain(&report.registries);
    if texts
        .map(|text| size_of::<String>() + text.len())
        .sum::<usize>()
        > MAX_FACTS_BYTES
    {
        let message =
            format!("the host's registries and other facts exceed {MAX_FACTS_BYTES} bytes");
        return Err(Error::invalid(message));
    }
    // A host elsewhere must not point a replica at a socket on the replica's own machine.
    if !is_local {
        transport::check_address(&report.address)
            .map_err(|error| Error::invalid(error.to_string()))?;
    }
    let capacity = report.capacity.unwrap_or_default();
    Ok(HostFacts {
        id,
        name: report.name.clone(),
        address: report.address.clone(),
        isolation: report.isolation.parse()?,
        runtime_version: report.runtime_version.clone(),
        templates: report.templates.clone(),
        registries: report.registries.clone(),
        platform: report.platform.clone(),
        max_sandboxes: capacity.max_sandboxes,
        memory_mib: capacity.memory_mib,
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
        cached: report
            .cached
            .iter()
            .take(MAX_CACHED_SNAPSHOTS)
            .cloned()
            .collect(),
    }
}
