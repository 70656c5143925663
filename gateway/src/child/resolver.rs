//! Looks names up on the host: through the system's resolver, or at named servers.

use std::collections::HashMap;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use dns_lookup::LookupErrorKind;
use hickory_proto::op::{Message, MessageType, OpCode, Query, ResponseCode};
use hickory_proto::rr::{Name, RecordType};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpStream, UdpSocket};
use tokio::sync::Semaphore;
use tokio::time::{Instant, timeout};

use crate::lock;

pub const SETTINGS_FILE: &str = "/etc/resolv.conf";
pub const DNS_PORT: u16 = 53;
pub const MAX_DATAGRAM_BYTES: usize = 4096;
/// Also the time for which a guest is told to keep an answer.
pub const ANSWER_LIFETIME: Duration = Duration::from_secs(30);
const FAILURE_LIFETIME: Duration = Duration::from_secs(2);
const LOOKUP_WAIT: Duration = Duration::from_secs(8);
const SERVER_WAIT: Duration = Duration::from_secs(3);
const MAX_CACHED: usize = 16 * 1024;
const MAX_ADDRESSES: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum LookupError {
    #[error("there is no such name")]
    NoSuchName,
    #[error("the resolver gave no answer")]
    Unanswered,
}

type Lookup = Result<Vec<IpAddr>, LookupError>;
/// The servers are part of it, so that one sandbox's resolver cannot answer for another's.
type CacheKey = (String, Vec<SocketAddr>);

#[derive(Default)]
pub struct Resolver {
    cache: Mutex<HashMap<CacheKey, (Instant, Lookup)>>,
}

impl Resolver {
    /// IPv4 addresses come first. Without `servers`, the system's resolver is asked, on a thread
    /// that takes one of `threads`.
    pub async fn addresses(
        &self,
        name: &str,
        servers: &[SocketAddr],
        threads: &Arc<Semaphore>,
    ) -> Lookup {
        let key = (name.to_owned(), servers.to_vec());
        if let Some((expiry, cached)) = lock(&self.cache).get(&key)
            && *expiry > Instant::now()
        {
            return cached.clone();
        }
        let lookup = timeout(LOOKUP_WAIT, async {
            match servers {
                [] => ask_system(name, threads).await,
                _ => ask_for_addresses(name, servers).await,
            }
        });
        // A time-out may be this sandbox's own queue, so it is not cached for the others.
        let mut found = lookup.await.map_err(|_| LookupError::Unanswered)?;
        if let Ok(addresses) = &mut found {
            addresses.sort_by_key(IpAddr::is_ipv6);
            addresses.truncate(MAX_ADDRESSES);
        }
        let lifetime = if found.is_ok() {
            ANSWER_LIFETIME
        } else {
            FAILURE_LIFETIME
        };
        let mut cache = lock(&self.cache);
        if cache.len() >= MAX_CACHED {
            cache.clear();
        }
        cache.insert(key, (Instant::now() + lifetime, found.clone()));
        found
    }
}

async fn ask_system(name: &str, threads: &Arc<Semaphore>) -> Lookup {
    let permit = threads.clone().acquire_owned().await;
    let name = name.to_owned();
    let lookup = tokio::task::spawn_blocking(move || {
        let _permit = permit;
        match dns_lookup::lookup_host(&name) {
            Ok(addresses) => Ok(addresses.map(|address| address.to_canonical()).collect()),
            Err(error) => Err(match error.kind() {
                LookupErrorKind::NoName | LookupErrorKind::NoData => LookupError::NoSuchName,
                _ => LookupError::Unanswered,
            }),
        }
    });
    lookup.await.map_err(|_| LookupError::Unanswered)?
}

async fn ask_for_addresses(name: &str, servers: &[SocketAddr]) -> Lookup {
    for kind in [RecordType::A, RecordType::AAAA] {
        let answer = ask(name, kind, servers).await?;
        let addresses = answer
            .answers
            .iter()
            .filter_map(|record| record.data.ip_addr());
        let addresses: Vec<_> = addresses.map(|address| address.to_canonical()).collect();
        if !addresses.is_empty() {
            return Ok(addresses);
        }
    }
    Err(LookupError::NoSuchName)
}

/// The servers that the system's resolver uses, for records that it cannot ask for.
pub fn system_servers() -> Vec<SocketAddr> {
    let settings = std::fs::read_to_string(SETTINGS_FILE).unwrap_or_default();
    let server = |line: &str| {
        let address: IpAddr = line.strip_prefix("nameserver")?.trim().parse().ok()?;
        Some(SocketAddr::new(address, DNS_PORT))
    };
    settings.lines().filter_map(server).collect()
}

/// Builds a query of its own, so that nothing of the guest's leaves but the name and the type.
pub async fn ask(
    name: &str,
    kind: RecordType,
    servers: &[SocketAddr],
) -> Result<Message, LookupError> {
    let name = Name::from_ascii(format!("{name}.")).map_err(|_| LookupError::NoSuchName)?;
    let mut query = Message::new(rand::random(), MessageType::Query, OpCode::Query);
    query.metadata.recursion_desired = true;
    query.add_query(Query::query(name, kind));
    for server in servers {
        if let Ok(Ok(answer)) = timeout(SERVER_WAIT, exchange(&query, *server)).await {
            match answer.metadata.response_code {
                ResponseCode::NoError => return Ok(answer),
                ResponseCode::NXDomain => return Err(LookupError::NoSuchName),
                _ => {}
            }
        }
    }
    Err(LookupError::Unanswered)
}

async fn exchange(query: &Message, server: SocketAddr) -> io::Result<Message> {
    let question = query.to_vec().map_err(io::Error::other)?;
    let parse = |bytes: &[u8]| {
        let answer = Message::from_vec(bytes).map_err(io::Error::other)?;
        let matches = answer.metadata.id == query.metadata.id && answer.queries == query.queries;
        matches
            .then_some(answer)
            .ok_or(io::Error::from(io::ErrorKind::InvalidData))
    };
    let anywhere: IpAddr = match server {
        SocketAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
        SocketAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
    };
    let socket = UdpSocket::bind((anywhere, 0)).await?;
    socket.connect(server).await?;
    socket.send(&question).await?;
    let mut datagram = vec![0; MAX_DATAGRAM_BYTES];
    let length = socket.recv(&mut datagram).await?;
    let answer = parse(&datagram[..length])?;
    if !answer.metadata.truncation {
        return Ok(answer);
    }
    let mut stream = TcpStream::connect(server).await?;
    write_framed(&mut stream, &question).await?;
    parse(&read_framed(&mut stream).await?)
}

/// Over TCP, a DNS message follows its length.
pub async fn read_framed(stream: &mut (impl AsyncRead + Unpin)) -> io::Result<Vec<u8>> {
    let mut message = vec![0; stream.read_u16().await?.into()];
    stream.read_exact(&mut message).await?;
    Ok(message)
}

pub async fn write_framed(
    stream: &mut (impl AsyncWrite + Unpin),
    message: &[u8],
) -> io::Result<()> {
    let length = u16::try_from(message.len()).map_err(io::Error::other)?;
    stream
        .write_all(&[&length.to_be_bytes(), message].concat())
        .await
}
