//! The guest's resolver. A name that policy does not allow never leaves this process.

use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddrV4};
use std::sync::Arc;
use std::time::Duration;

use berth_model::policy::{AddressGuard, Host};
use hickory_proto::op::{Message, MessageType, OpCode, Query, ResponseCode};
use hickory_proto::rr::{DNSClass, RData, Record, RecordType};
use serde_json::json;
use tokio::net::{TcpStream, UdpSocket};
use tokio::sync::Semaphore;
use tokio::time::timeout;

use super::hop;
use super::http::mcp;
use super::names::is_stand_in;
use super::refusal::Refusal;
use super::resolver::{self, ANSWER_LIFETIME, LookupError, MAX_DATAGRAM_BYTES};
use super::sandbox::{Rules, Sandbox};
use crate::channel::{Call, Kind, Outcome};
use crate::lock;

const MAX_OPEN_QUERIES: usize = 64;
const MAX_RECALLED_NAMES: usize = 32;
const TCP_IDLE_WAIT: Duration = Duration::from_secs(10);

pub fn listen(sandbox: &Arc<Sandbox>, socket: std::net::UdpSocket) -> io::Result<()> {
    socket.set_nonblocking(true)?;
    let socket = Arc::new(UdpSocket::from_std(socket)?);
    sandbox.scope.spawn(serve_udp(sandbox.clone(), socket));
    Ok(())
}

async fn serve_udp(sandbox: Arc<Sandbox>, socket: Arc<UdpSocket>) {
    let open_queries = Arc::new(Semaphore::new(MAX_OPEN_QUERIES));
    let mut datagram = vec![0; MAX_DATAGRAM_BYTES];
    while let Ok(permit) = open_queries.clone().acquire_owned().await {
        let Ok((length, guest)) = socket.recv_from(&mut datagram).await else {
            continue;
        };
        let Some(query) = parse(&datagram[..length]) else {
            continue;
        };
        let (scope, sandbox, socket) = (&sandbox.scope, sandbox.clone(), socket.clone());
        scope.spawn(async move {
            let _permit = permit;
            let response = respond(&sandbox, &query).await;
            let mut bytes = response.to_vec().ok()?;
            if bytes.len() > query.max_payload().into() {
                bytes = response.truncate().to_vec().ok()?;
            }
            socket.send_to(&bytes, guest).await.ok()
        });
    }
}

pub async fn serve_tcp(sandbox: &Sandbox, guest: &mut TcpStream) -> io::Result<()> {
    while let Some(query) = parse(&timeout(TCP_IDLE_WAIT, resolver::read_framed(guest)).await??) {
        let response = respond(sandbox, &query)
            .await
            .to_vec()
            .map_err(io::Error::other)?;
        timeout(TCP_IDLE_WAIT, resolver::write_framed(guest, &response)).await??;
    }
    Ok(())
}

pub(super) fn parse(bytes: &[u8]) -> Option<Message> {
    let message = Message::from_vec(bytes).ok()?;
    (message.metadata.message_type == MessageType::Query).then_some(message)
}

pub(super) async fn respond(sandbox: &Sandbox, query: &Message) -> Message {
    let mut response = Message::response(query.metadata.id, query.metadata.op_code);
    response.metadata.recursion_desired = query.metadata.recursion_desired;
    response.metadata.recursion_available = true;
    let answers = match (query.metadata.op_code, query.queries.as_slice()) {
        (OpCode::Query, [question]) if question.query_class == DNSClass::IN => {
            response.add_query(question.clone());
            answer(sandbox, question).await
        }
        _ => Err(ResponseCode::NotImp),
    };
    match answers {
        Ok(records) => response.answers = records,
        Err(code) => response.metadata.response_code = code,
    }
    response
}

impl From<LookupError> for ResponseCode {
    fn from(error: LookupError) -> Self {
        match error {
            LookupError::NoSuchName => Self::NXDomain,
            LookupError::Unanswered => Self::ServFail,
        }
    }
}

async fn answer(sandbox: &Sandbox, question: &Query) -> Result<Vec<Record>, ResponseCode> {
    let kind = question.query_type;
    // Guests have no IPv6, and service records would have clients hide the name or try QUIC.
    if matches!(
        kind,
        RecordType::AAAA | RecordType::HTTPS | RecordType::SVCB
    ) {
        return Ok(Vec::new());
    }
    let asked = question.name.to_ascii();
    let Ok(host @ Host::Name(_)) = asked.parse() else {
        let refusal = Refusal::denied("it is not a host name, so it was not looked up");
        let detail = json!({"host": asked, "type": kind.to_string()});
        sandbox.record_refusal(Kind::Dns, detail, &refusal).await;
        return Err(ResponseCode::NXDomain);
    };
    let rules = sandbox.rules();
    let is_own = mcp::is_own(&host);
    let allowed = !is_own && rules.policy.may_look_up(&host);
    let detail = json!({"host": host, "type": kind.to_string()});
    if allowed {
        let recorded = sandbox.record(Kind::Dns, Outcome::Allowed, detail).await;
        recorded.map_err(|_| ResponseCode::ServFail)?;
    } else if !is_own {
        let refusal = Refusal::denied("policy does not allow this name, so it was not looked up");
        sandbox.record_refusal(Kind::Dns, detail, &refusal).await;
    }
    let public = match (kind, allowed) {
        (RecordType::A, true) => public_addresses(sandbox, &rules, &host).await?,
        (RecordType::A, false) => Vec::new(),
        (_, true) => return forward(sandbox, &rules, &host, kind).await,
        (_, false) => return Ok(Vec::new()),
    };
    let seconds = u32::try_from(ANSWER_LIFETIME.as_secs()).unwrap_or(0);
    let record = |address: Ipv4Addr| {
        Record::from_rdata(question.name.clone(), seconds, RData::A(address.into()))
    };
    Ok(give_out(sandbox, &host, public)
        .await
        .into_iter()
        .map(record)
        .collect())
}

/// The addresses of an allowed name that its guest may learn. None calls for a stand-in.
async fn public_addresses(
    sandbox: &Sandbox,
    rules: &Rules,
    host: &Host,
) -> Result<Vec<Ipv4Addr>, LookupError> {
    if resolves_elsewhere(sandbox, rules, host) {
        return Ok(Vec::new());
    }
    let public = |address| match address {
        IpAddr::V4(v4) if AddressGuard::default().check(address).is_ok() => Some(v4),
        _ => None,
    };
    match hop::resolve(sandbox, &rules.policy, host).await {
        Ok(addresses) => Ok(addresses.into_iter().filter_map(public).collect()),
        // Behind a proxy, the host may be unable to resolve outside names.
        Err(_) if sandbox.services.egress.upstream_proxy.is_some() => Ok(Vec::new()),
        Err(error) => Err(error),
    }
}

/// A guest that was forked or resumed still knows answers that were given to another attachment.
/// This finds the name again, if policy lists it for the port.
pub async fn recall(sandbox: &Sandbox, dialled: SocketAddrV4) {
    let address = *dialled.ip();
    if !lock(&sandbox.names).at(address).is_empty() {
        return;
    }
    let rules = sandbox.rules();
    let candidates: Vec<_> = rules
        .policy
        .names_granted_on(dialled.port())
        .take(MAX_RECALLED_NAMES)
        .collect();
    for host in candidates {
        let was_its_answer = match is_stand_in(address) {
            true => lock(&sandbox.names).stand_in(&host) == address,
            false => public_addresses(sandbox, &rules, &host)
                .await
                .is_ok_and(|public| public.contains(&address)),
        };
        if was_its_answer {
            give_out(sandbox, &host, vec![address]).await;
            return;
        }
    }
}

fn resolves_elsewhere(sandbox: &Sandbox, rules: &Rules, host: &Host) -> bool {
    let mut mapped = sandbox.services.egress.hosts.keys();
    rules.policy.egress_proxy().is_some() || mapped.any(|endpoint| endpoint.host == *host)
}

/// Notes the answer, with a stand-in if it is empty, and has the parent keep what is new.
async fn give_out(sandbox: &Sandbox, host: &Host, mut addresses: Vec<Ipv4Addr>) -> Vec<Ipv4Addr> {
    let new: Vec<_> = {
        let mut names = lock(&sandbox.names);
        if addresses.is_empty() {
            addresses.push(names.stand_in(host));
        }
        let new = addresses
            .iter()
            .filter(|address| names.note(**address, host));
        new.map(|address| (*address, host.clone())).collect()
    };
    if !new.is_empty() {
        // If this fails, the answer is still right until the next restart.
        let _ = sandbox.call::<()>(Call::Remember(new)).await;
    }
    addresses
}

/// Records other than addresses, such as the SRV and TXT that database drivers ask for.
async fn forward(
    sandbox: &Sandbox,
    rules: &Rules,
    host: &Host,
    kind: RecordType,
) -> Result<Vec<Record>, ResponseCode> {
    use RecordType::{CAA, CNAME, MX, NS, PTR, SOA, SRV, TXT};
    let known = matches!(kind, CAA | CNAME | MX | NS | PTR | SOA | SRV | TXT);
    if !known || resolves_elsewhere(sandbox, rules, host) {
        return Ok(Vec::new());
    }
    let mut servers = hop::dns_servers(sandbox, &rules.policy);
    if servers.is_empty() {
        servers = resolver::system_servers();
    }
    let mut records = resolver::ask(&host.to_string(), kind, &servers)
        .await?
        .answers;
    records.retain(|record| record.data.ip_addr().is_none());
    Ok(records)
}
