//! What every server process does: listen, and stop when asked.

use std::io::ErrorKind;
use std::net::{Ipv4Addr, SocketAddr};

use anyhow::{Context, Result, anyhow};
use berth_host_agent::IsolationChoice;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tokio::net::{TcpListener, TcpSocket};
use tokio::signal::unix::{Signal, SignalKind, signal};

const LISTEN_BACKLOG: u32 = 4096;

pub fn isolation_parser() -> impl TypedValueParser<Value = IsolationChoice> {
    PossibleValuesParser::new(["auto", "firecracker", "gvisor"])
        .try_map(|word| serde_json::from_value(word.into()))
}

/// What becomes of the running sandboxes when `berth up` stops.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Sandboxes {
    Pause,
    /// For the next start to adopt, or for `berth down` to end.
    Leave,
}

pub struct StopRequests {
    interrupt: Signal,
    terminate: Signal,
    quit: Signal,
}

impl StopRequests {
    pub fn listen() -> Result<Self> {
        Ok(Self {
            interrupt: signal(SignalKind::interrupt())?,
            terminate: signal(SignalKind::terminate())?,
            quit: signal(SignalKind::quit())?,
        })
    }

    pub async fn next(&mut self) -> Sandboxes {
        tokio::select! {
            _ = self.interrupt.recv() => Sandboxes::Pause,
            _ = self.terminate.recv() => Sandboxes::Pause,
            _ = self.quit.recv() => Sandboxes::Leave,
        }
    }
}

/// `flag` is the one that chooses the address.
pub fn listen(address: SocketAddr, flag: &str) -> Result<TcpListener> {
    let bind = || {
        let socket = match address {
            SocketAddr::V4(_) => TcpSocket::new_v4(),
            SocketAddr::V6(_) => TcpSocket::new_v6(),
        }?;
        socket.set_reuseaddr(true)?;
        socket.bind(address)?;
        socket.listen(LISTEN_BACKLOG)
    };
    bind().map_err(|error| match error.kind() {
        ErrorKind::AddrInUse => {
            anyhow!("{address} is in use; stop what listens there, or choose another with {flag}")
        }
        _ => anyhow!("cannot listen on {address}: {error}; choose another address with {flag}"),
    })
}

/// The address at which programs on this machine reach a listener.
pub fn dialable(mut address: SocketAddr) -> SocketAddr {
    if address.ip().is_unspecified() {
        address.set_ip(Ipv4Addr::LOCALHOST.into());
    }
    address
}

/// Each sandbox and each client takes several descriptors, and the usual soft limit is 1024.
pub fn raise_descriptor_limit() -> Result<()> {
    let (_, hard) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, hard, hard).context("cannot raise the descriptor limit")
}
