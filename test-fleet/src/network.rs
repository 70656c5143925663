//! A bridge and the machines on it, each in a namespace of its own.
//!
//! None has a name or an uplink, so the machine's own network is untouched and they vanish with this
//! process. Bytes cross to the outside only through the relays here.

use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::os::fd::AsRawFd;
use std::path::PathBuf;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::Result;
use berth_host_agent::slot::Namespace;
use tokio::io::{AsyncRead, AsyncWrite, copy_bidirectional_with_sizes};
use tokio::net::{TcpListener, TcpSocket, TcpStream, UnixStream};
use tokio::task::JoinSet;
use tokio_util::task::AbortOnDropHandle;

use crate::process::run;

/// The bridge's own address, where the databases and the object store are.
pub const SERVICES: Ipv4Addr = Ipv4Addr::new(10, 77, 0, 1);
pub const BUFFER_BYTES: usize = 64 << 10;

/// Dropping it closes its port and its connections.
pub type Relay = AbortOnDropHandle<()>;

pub struct Network {
    pub switch: Arc<Namespace>,
}

pub struct Machine {
    pub address: Ipv4Addr,
    pub namespace: Arc<Namespace>,
}

fn ip(namespace: &Namespace, steps: &[&str]) -> Result<()> {
    for step in steps {
        run(Command::new("ip").args(step.split(' ')), namespace)?;
    }
    Ok(())
}

impl Network {
    pub fn new() -> Result<Self> {
        let switch = Arc::new(Namespace::new()?);
        let address = format!("address add {SERVICES}/24 dev br0");
        ip(
            &switch,
            &[
                "link set lo up",
                "link add br0 type bridge",
                &address,
                "link set br0 up",
            ],
        )?;
        Ok(Self { switch })
    }

    /// `number` is the last byte of its address.
    pub fn add(&self, number: u8) -> Result<Machine> {
        let [a, b, c, _] = SERVICES.octets();
        let (address, namespace) = (Ipv4Addr::new(a, b, c, number), Arc::new(Namespace::new()?));
        let path = format!("/proc/{}/fd/{}", std::process::id(), namespace.as_raw_fd());
        let cable = format!("link add name port{number} type veth peer name eth0 netns {path}");
        ip(
            &self.switch,
            &[&cable, &format!("link set port{number} master br0 up")],
        )?;
        let own = format!("address add {address}/24 dev eth0");
        ip(&namespace, &["link set lo up", &own, "link set eth0 up"])?;
        Ok(Machine { address, namespace })
    }

    /// Offers a Unix socket at a port of [`SERVICES`].
    pub fn offer_socket(&self, port: u16, path: PathBuf) -> Result<Relay> {
        Ok(relay(self.listen(port)?, move || {
            UnixStream::connect(path.clone())
        }))
    }

    /// Offers a port of the machine's loopback at a port of [`SERVICES`].
    pub fn offer_loopback(&self, port: u16, own_port: u16) -> Result<Relay> {
        let connect = move || async move {
            prompt(TcpStream::connect((Ipv4Addr::LOCALHOST, own_port)).await?)
        };
        Ok(relay(self.listen(port)?, connect))
    }

    /// Passes each connection to a port of the machine's loopback to the next target that takes it.
    pub async fn balance(
        &self,
        port: u16,
        targets: Vec<SocketAddr>,
    ) -> Result<(SocketAddr, Relay)> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port)).await?;

        let (switch, next) = (self.switch.clone(), AtomicUsize::new(0));
        let connect = move || {
            let (switch, mut targets) = (switch.clone(), targets.clone());
            let first = next.fetch_add(1, Ordering::Relaxed) % targets.len();
            targets.rotate_left(first);
            async move {
                for target in targets {
                    if let Ok(stream) = switch.within(TcpSocket::new_v4)?.connect(target).await {
                        return prompt(stream);
                    }
                }
                Err(io::ErrorKind::ConnectionRefused.into())
            }
        };
        Ok((listener.local_addr()?, relay(listener, connect)))
    }

    pub fn listen(&self, port: u16) -> io::Result<TcpListener> {
        let socket = self.switch.within(TcpSocket::new_v4)?;
        socket.bind((SERVICES, port).into())?;
        socket.listen(1024)
    }
}

impl Machine {
    /// Drops every packet to and from these addresses, in place of any earlier cut.
    pub fn cut_from(&self, others: &[Ipv4Addr]) -> Result<()> {
        let drops = |end: &str| -> String {
            let rules = others
                .iter()
                .map(|other| format!("ip {end} {other} drop; "));
            rules.collect()
        };
        self.filter(&drops("saddr"), &drops("daddr"))
    }

    /// Drops every packet to and from this port of other machines, in place of any earlier cut.
    pub fn cut_port(&self, port: u16) -> Result<()> {
        self.filter(
            &format!("tcp sport {port} drop;"),
            &format!("tcp dport {port} drop;"),
        )
    }

    fn filter(&self, incoming: &str, outgoing: &str) -> Result<()> {
        let rules = format!(
            "flush ruleset; table ip cut {{ \
                 chain in {{ type filter hook input priority 0; {incoming} }}; \
                 chain out {{ type filter hook postrouting priority 0; {outgoing} }}; }}"
        );
        run(Command::new("nft").arg(rules), &self.namespace).map(drop)
    }
}

pub fn prompt(stream: TcpStream) -> io::Result<TcpStream> {
    stream.set_nodelay(true).map(|()| stream)
}

fn relay<F, S>(listener: TcpListener, connect: impl Fn() -> F + Send + 'static) -> Relay
where
    F: Future<Output = io::Result<S>> + Send + 'static,
    S: AsyncRead + AsyncWrite + Unpin + Send,
{
    AbortOnDropHandle::new(tokio::spawn(async move {
        let mut connections = JoinSet::new();
        while let Ok((client, _)) = listener.accept().await {
            while connections.try_join_next().is_some() {}
            let server = connect();
            connections.spawn(async move {
                let (mut client, mut server) = (prompt(client)?, server.await?);
                copy_bidirectional_with_sizes(&mut client, &mut server, BUFFER_BYTES, BUFFER_BYTES)
                    .await
            });
        }
    }))
}
