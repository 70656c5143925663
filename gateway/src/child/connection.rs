//! One TCP connection from a guest: passed through, opened, or refused.

use std::io;
use std::net::SocketAddrV4;
use std::sync::Arc;
use std::time::Duration;

use berth_model::policy::{Endpoint, Host};
use socket2::SockRef;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::{Instant, sleep, timeout};

use super::destination::Destination;
use super::refusal::Refusal;
use super::resolver::DNS_PORT;
use super::route::{Link, Route, Sight, too_many_connections};
use super::sandbox::{Rules, Sandbox, Scope};
use super::sniff::{Hello, Opening, sniff};
use super::{credentials, dns, http, relay};
use crate::channel::{Kind, Outcome};

const WEB_PORTS: [u16; 2] = [80, 443];
/// For the first bytes on a web port. Browsers connect ahead of need.
const WEB_WAIT: Duration = Duration::from_secs(60);
/// For the first bytes on another port, where raw TCP is refused.
const REFUSAL_WAIT: Duration = Duration::from_secs(3);
/// After this much silence, the server may be the one to speak first, so it is dialled.
const SERVER_FIRST_WAIT: Duration = Duration::from_millis(20);
/// For the rest of an opening that has begun, on a port other than the web's.
const OPENING_WAIT: Duration = Duration::from_millis(500);
const SSH: &str = "ssh";
const SSH_GREETING: &[u8] = b"SSH-";
const SSH_GREETING_WAIT: Duration = Duration::from_secs(5);
const ACCEPT_RETRY: Duration = Duration::from_millis(100);
/// A guest at its cap gets one audit row in this time, however often it tries.
const CAP_RECORD_PERIOD: Duration = Duration::from_secs(1);

pub fn listen(sandbox: &Arc<Sandbox>, listener: std::net::TcpListener) -> io::Result<()> {
    listener.set_nonblocking(true)?;
    sandbox
        .scope
        .spawn(accept(sandbox.clone(), TcpListener::from_std(listener)?));
    Ok(())
}

async fn accept(sandbox: Arc<Sandbox>, listener: TcpListener) {
    let mut next_cap_record = Instant::now();
    loop {
        let Ok((guest, _)) = listener.accept().await else {
            sleep(ACCEPT_RETRY).await;
            continue;
        };
        let Ok(connection) = Connection::new(&sandbox, &guest) else {
            continue;
        };
        let limit = sandbox.rules().policy.max_connections();
        let scope = connection.scope.clone();
        if let Some(counted) = sandbox.guest_connections.take(limit) {
            scope.clone().spawn(async move {
                // The guest learns of a broken connection from its own socket.
                let _ = connection.serve(guest).await;
                drop(counted);
                scope.end();
            });
        } else if Instant::now() >= next_cap_record {
            next_cap_record = Instant::now() + CAP_RECORD_PERIOD;
            let refusal = too_many_connections(limit);
            scope.spawn(async move {
                connection
                    .refuse(&connection.unnamed(), "tcp", &refusal)
                    .await
            });
        }
    }
}

pub struct Connection {
    pub sandbox: Arc<Sandbox>,
    pub scope: Scope,
    pub dialled: SocketAddrV4,
}

/// A link that was opened in case the server speaks first, and has carried nothing yet.
pub struct Early {
    route: Route,
    link: Link,
}

impl Early {
    pub fn if_it_serves(self, route: &Route) -> Option<Link> {
        self.route.leads_like(route).then_some(self.link)
    }
}

impl Connection {
    fn new(sandbox: &Arc<Sandbox>, guest: &TcpStream) -> io::Result<Self> {
        guest.set_nodelay(true)?;
        // Unless it ends in good order, the guest sees a reset and cannot mistake it for the end.
        reset_on_close(guest, true)?;
        let dialled = SockRef::from(guest).original_dst_v4()?.as_socket_ipv4();
        Ok(Self {
            sandbox: sandbox.clone(),
            scope: sandbox.scope_for_connection(),
            dialled: dialled.ok_or(io::ErrorKind::Unsupported)?,
        })
    }

    pub fn unnamed(&self) -> Destination {
        Destination::unnamed(&self.sandbox, &self.sandbox.rules(), self.dialled)
    }

    fn on_web_port(&self) -> bool {
        WEB_PORTS.contains(&self.dialled.port())
    }

    async fn serve(self, mut guest: TcpStream) -> io::Result<()> {
        if self.dialled.port() == DNS_PORT {
            let served = dns::serve_tcp(&self.sandbox, &mut guest).await;
            return reset_on_close(&guest, false).and(served);
        }
        // What comes to a web port states its name itself.
        if !self.on_web_port() {
            dns::recall(&self.sandbox, self.dialled).await;
        }
        let mut early = None;
        let mut patience = if self.on_web_port() {
            WEB_WAIT
        } else {
            OPENING_WAIT
        };
        if !self.on_web_port()
            && timeout(SERVER_FIRST_WAIT, guest.peek(&mut [0]))
                .await
                .is_err()
        {
            let destination = self.unnamed();
            match Route::plan(
                &self.sandbox,
                &self.sandbox.rules(),
                &destination,
                Sight::Unopened,
            )
            .await
            {
                Ok(route) => {
                    let Some(mut link) = self.open(&route, "tcp").await else {
                        return Ok(());
                    };
                    if let Some(greeting) = greeting_first(&guest, &mut link).await? {
                        guest.write_all(&greeting).await?;
                        return self.relay(guest, &[], link).await;
                    }
                    early = Some(Early { route, link });
                }
                Err(_) => patience = REFUSAL_WAIT,
            }
        }
        let mut seen = Vec::new();
        match sniff(&mut guest, &mut seen, patience).await? {
            Opening::Http1 => http::serve_plain(self, guest, seen, false, early).await,
            Opening::Http2 => http::serve_plain(self, guest, seen, true, early).await,
            Opening::Tls(hello) => self.serve_tls(guest, seen, hello, early).await,
            Opening::Other => self.serve_raw(guest, seen, early).await,
        }
    }

    async fn serve_raw(
        self,
        guest: TcpStream,
        seen: Vec<u8>,
        early: Option<Early>,
    ) -> io::Result<()> {
        let (rules, destination) = (self.sandbox.rules(), self.unnamed());
        // A server may read as HTTP or TLS what we do not, and find another host's name in it.
        let is_ssh = self.on_web_port() && seen.starts_with(SSH_GREETING);
        let could_hide_a_name = self.on_web_port() && !is_ssh;
        let protocol = if is_ssh { SSH } else { "tcp" };
        let condition = move |rules: &Rules| !could_hide_a_name || rules.policy.is_unrestricted();
        let planned = match Route::plan(&self.sandbox, &rules, &destination, Sight::Unopened).await
        {
            // A client that only checks the port, or never used its connection, dials nobody.
            Ok(_) if seen.is_empty() && self.on_web_port() => return Ok(()),
            Ok(_) if !condition(&rules) => Err(Refusal::denied(
                "ports 80 and 443 carry only HTTP, TLS and SSH",
            )),
            planned => planned,
        };
        match planned {
            Ok(route) => {
                self.pass_through(guest, &seen, &route, early, protocol, condition)
                    .await
            }
            Err(refusal) => self.refuse(&destination, "tcp", &refusal).await,
        }
    }

    async fn serve_tls(
        self,
        guest: TcpStream,
        seen: Vec<u8>,
        hello: Hello,
        early: Option<Early>,
    ) -> io::Result<()> {
        let (sandbox, rules) = (&self.sandbox, self.sandbox.rules());
        let Hello {
            server_name,
            offers_http,
        } = hello;
        let destination = match &server_name {
            Some(name) => Destination::named(sandbox, &rules, self.dialled, name).await,
            None => Ok(self.unnamed()),
        };
        // A credential cannot enter another protocol, so for its sake none is broken.
        let is_https = offers_http || self.on_web_port();
        let must_open = move |rules: &Rules, endpoint: &Endpoint| {
            rules.policy.opens_tls(endpoint) || is_https && credentials::any_for(rules, endpoint)
        };
        if let Ok(destination) = &destination
            && !must_open(&rules, &destination.endpoint)
        {
            let endpoint = destination.endpoint.clone();
            let condition = move |rules: &Rules| !must_open(rules, &endpoint);
            match Route::plan(sandbox, &rules, destination, Sight::Unopened).await {
                Ok(route) => {
                    return self
                        .pass_through(guest, &seen, &route, early, "tls", condition)
                        .await;
                }
                Err(refusal) if server_name.is_none() => {
                    return self.refuse(destination, "tls", &refusal).await;
                }
                // Opened, it is either safe to carry or can be told why it is not.
                Err(_) => {}
            }
        }
        let name = match (server_name, destination) {
            (Some(name), _) => name,
            (None, destination) => {
                let destination = destination.map_err(io::Error::other)?;
                let endpoint = &destination.endpoint;
                let decision = match endpoint.host {
                    Host::Name(_) => rules.policy.decide_unopened(endpoint),
                    Host::Address(_) => rules.policy.decide_connection(endpoint),
                };
                if let Err(refusal) = Refusal::if_denied(decision) {
                    return self.refuse(&destination, "tls", &refusal).await;
                }
                destination.endpoint.host
            }
        };
        http::serve_tls(self, guest, seen, name, early).await
    }

    async fn pass_through(
        &self,
        mut guest: TcpStream,
        seen: &[u8],
        route: &Route,
        early: Option<Early>,
        protocol: &str,
        condition: impl Fn(&Rules) -> bool + Send + Sync + 'static,
    ) -> io::Result<()> {
        let _grant = self
            .sandbox
            .grant(&self.scope, move |_, rules| condition(rules))
            .map_err(io::Error::other)?;
        let link = match early.and_then(|early| early.if_it_serves(route)) {
            Some(link) => Some(link),
            None => self.open(route, protocol).await,
        };
        let Some(mut link) = link else {
            return Ok(());
        };
        // A web server would take `SSH-2.0 / HTTP/1.1` for a request, so it must say SSH first.
        if protocol == SSH {
            let mut greeting = [0; SSH_GREETING.len()];
            let _ = timeout(SSH_GREETING_WAIT, link.wire.read_exact(&mut greeting)).await;
            if greeting != SSH_GREETING {
                let refusal = Refusal::denied("the server on this port does not speak SSH");
                return self.refuse(&route.destination, protocol, &refusal).await;
            }
            guest.write_all(&greeting).await?;
        }
        self.relay(guest, seen, link).await
    }

    /// Records the connection and dials it. A failure is recorded too.
    async fn open(&self, route: &Route, protocol: &str) -> Option<Link> {
        let detail = route.destination.detail(protocol);
        self.sandbox
            .record(Kind::Connect, Outcome::Allowed, detail.clone())
            .await
            .ok()?;
        match route.open(&self.sandbox, &self.scope).await {
            Ok(link) => Some(link),
            Err(refusal) => {
                self.sandbox
                    .record_refusal(Kind::Connect, detail, &refusal)
                    .await;
                None
            }
        }
    }

    async fn relay(&self, mut guest: TcpStream, seen: &[u8], link: Link) -> io::Result<()> {
        let Link {
            wire,
            lease: _lease,
        } = link;
        relay::relay(&self.sandbox, &mut guest, seen, wire).await?;
        reset_on_close(&guest, false)
    }

    async fn refuse(
        &self,
        destination: &Destination,
        protocol: &str,
        refusal: &Refusal,
    ) -> io::Result<()> {
        self.sandbox
            .record_refusal(Kind::Connect, destination.detail(protocol), refusal)
            .await;
        Ok(())
    }
}

pub fn reset_on_close(socket: &impl std::os::fd::AsFd, reset: bool) -> io::Result<()> {
    SockRef::from(socket).set_linger(reset.then_some(Duration::ZERO))
}

/// Waits for either side to speak. Returns the server's first bytes if it was the server.
async fn greeting_first(guest: &TcpStream, link: &mut Link) -> io::Result<Option<Vec<u8>>> {
    let (mut greeting, mut peeked) = (Vec::new(), [0]);
    tokio::select! {
        biased;
        spoke = guest.peek(&mut peeked) => spoke.map(|_| None),
        spoke = link.wire.read_buf(&mut greeting) => spoke.map(|_| Some(greeting)),
    }
}
