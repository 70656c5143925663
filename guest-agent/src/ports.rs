//! Lists the guest's listening ports and forwards connections to them.

use std::collections::BTreeSet;
use std::fs;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::pin::pin;
use std::time::Duration;

use berth_proto::guest::{Dial, End, ErrorCode, Port, Ready, frame::Body};
use berth_proto::wire::{AGENT_PORT, GUEST_ADDRESS};
use bytes::BytesMut;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::time::timeout;

use crate::call::{Call, Incoming, Outgoing};
use crate::failure::{Context, Failure, Result};

const DIAL_WAIT: Duration = Duration::from_secs(10);
const READ_BYTES: usize = 64 << 10;
/// Every address that a server in the guest can have bound.
const OWN_ADDRESSES: [IpAddr; 3] = [
    IpAddr::V4(Ipv4Addr::LOCALHOST),
    IpAddr::V6(Ipv6Addr::LOCALHOST),
    IpAddr::V4(GUEST_ADDRESS),
];

pub async fn dial(request: Dial, call: &mut Call) -> Result<()> {
    let port = dialable(request.port)?;
    let Ok(Some(mut stream)) = timeout(DIAL_WAIT, connect(port)).await else {
        let message = format!("nothing in the sandbox accepts connections on port {port}");
        return Err(Failure::new(ErrorCode::PortClosed, message));
    };
    stream.set_nodelay(true).context("set up the connection")?;
    call.outgoing.send(Body::Ready(Ready {})).await?;
    let (from_server, to_server) = stream.split();
    let mut answers = pin!(forward_answers(from_server, &mut call.outgoing));
    {
        let mut requests = pin!(forward_requests(&mut call.incoming, to_server));
        tokio::select! {
            outcome = &mut requests => outcome?,
            outcome = &mut answers => {
                outcome?;
                return requests.await;
            }
        }
    }
    tokio::select! {
        outcome = answers => outcome,
        failure = call.incoming.closed() => Err(failure),
    }
}

fn dialable(port: u32) -> Result<u16> {
    match u16::try_from(port) {
        Ok(AGENT_PORT) => Err(Failure::denied(format!("port {port} is reserved"))),
        Ok(port @ 1..) => Ok(port),
        _ => Err(Failure::invalid(format!("{port} is not a port number"))),
    }
}

async fn connect(port: u16) -> Option<TcpStream> {
    for address in OWN_ADDRESSES {
        // TCP connects a socket to itself if it happens to be given the very port that it dials.
        if let Ok(stream) = TcpStream::connect((address, port)).await
            && stream.local_addr().ok() != stream.peer_addr().ok()
        {
            return Some(stream);
        }
    }
    None
}

async fn forward_requests(incoming: &mut Incoming, mut server: WriteHalf<'_>) -> Result<()> {
    while let Some(bytes) = incoming.data().await? {
        // A server that has stopped reading may still have an answer on its way.
        if server.write_all(&bytes).await.is_err() {
            break;
        }
    }
    let _ = server.shutdown().await;
    Ok(())
}

async fn forward_answers(mut server: ReadHalf<'_>, outgoing: &mut Outgoing) -> Result<()> {
    let mut buffer = BytesMut::new();
    loop {
        buffer.reserve(READ_BYTES);
        if server
            .read_buf(&mut buffer)
            .await
            .context("read from the port")?
            == 0
        {
            return outgoing.send(Body::End(End {})).await;
        }
        outgoing.send(Body::Data(buffer.split().freeze())).await?;
    }
}

pub async fn list(call: &mut Call) -> Result<()> {
    let mut listeners = BTreeSet::new();
    for table in ["/proc/net/tcp", "/proc/net/tcp6"] {
        let table = fs::read_to_string(table).unwrap_or_default();
        listeners.extend(table.lines().filter_map(listener));
    }
    for (port, address) in listeners
        .into_iter()
        .filter(|(port, _)| *port != AGENT_PORT)
    {
        let (port, address) = (port.into(), address.to_string());
        call.outgoing
            .queue(Body::Port(Port { port, address }))
            .await?;
    }
    Ok(())
}

/// Parses a row of /proc/net/tcp, whose addresses are 32-bit words in the machine's byte order.
fn listener(row: &str) -> Option<(u16, IpAddr)> {
    const LISTENING: &str = "0A";
    let mut columns = row.split_whitespace();
    let (address, port) = columns.nth(1)?.split_once(':')?;
    if columns.nth(1)? != LISTENING {
        return None;
    }
    let mut octets = Vec::new();
    for start in (0..address.len()).step_by(8) {
        let word = u32::from_str_radix(address.get(start..start + 8)?, 16).ok()?;
        octets.extend(word.to_ne_bytes());
    }
    let address = match <[u8; 4]>::try_from(octets) {
        Ok(octets) => IpAddr::from(octets),
        Err(octets) => IpAddr::from(<[u8; 16]>::try_from(octets).ok()?),
    };
    Some((u16::from_str_radix(port, 16).ok()?, address))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_number_leads_to_the_agents_port() {
        let agent = u32::from(AGENT_PORT);
        assert_eq!(dialable(agent).unwrap_err().code, ErrorCode::Denied);
        assert_eq!(
            dialable(agent + 65536).unwrap_err().code,
            ErrorCode::Invalid
        );
        assert_eq!(dialable(0).unwrap_err().code, ErrorCode::Invalid);
        assert_eq!(dialable(8080).unwrap(), 8080);
    }

    #[test]
    fn only_listening_rows_count() {
        let v4 = "0: 0100007F:1F90 00000000:0000 0A 00000000:00000000";
        let v6 = "1: 00000000000000000000000001000000:0050 0:0 0A 0";
        assert_eq!(listener(v4), Some((8080, Ipv4Addr::LOCALHOST.into())));
        assert_eq!(listener(v6), Some((80, Ipv6Addr::LOCALHOST.into())));
        assert_eq!(listener(&v4.replace("0A", "01")), None);
        assert_eq!(listener("sl local_address rem_address st"), None);
    }
}
