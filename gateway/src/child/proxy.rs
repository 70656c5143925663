//! Tunnels through the company's proxy (HTTP `CONNECT` or SOCKS5) and a sandbox's own (SOCKS5).

use std::io::{self, Error};
use std::net::{IpAddr, SocketAddr};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use berth_model::policy::{EgressProxy, Endpoint, Host};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio_util::either::Either;

use super::hop::{self, Wire};
use super::sandbox::Sandbox;
use crate::UpstreamProxy;
use crate::config::ProxyProtocol;

const MAX_CONNECT_REPLY_BYTES: usize = 16 * 1024;

const SOCKS_VERSION: u8 = 5;
const SOCKS_NO_LOGIN: u8 = 0;
const SOCKS_PASSWORD_LOGIN: u8 = 2;
const SOCKS_LOGIN_VERSION: u8 = 1;
const SOCKS_CONNECT: u8 = 1;
const SOCKS_SUCCESS: u8 = 0;
const SOCKS_IPV4: u8 = 1;
const SOCKS_NAME: u8 = 3;
const SOCKS_IPV6: u8 = 4;

impl UpstreamProxy {
    pub(super) fn speaks_http(&self) -> bool {
        self.protocol != ProxyProtocol::Socks5
    }

    /// The value of `Proxy-Authorization`.
    pub(super) fn authorization(&self) -> Option<String> {
        let (user, password) = self.login.as_ref()?;
        Some(format!(
            "Basic {}",
            STANDARD.encode(format!("{user}:{password}"))
        ))
    }
}

/// The operator chose this proxy, so its address is not checked.
pub async fn to_company(sandbox: &Sandbox, proxy: &UpstreamProxy) -> io::Result<Wire> {
    let Endpoint { host, port } = &proxy.endpoint;
    let failed =
        |error: &dyn std::fmt::Display| Error::other(format!("the upstream proxy: {error}"));
    let addresses = hop::resolve_trusted(sandbox, host)
        .await
        .map_err(|error| failed(&error))?;
    let addresses: Vec<_> = addresses
        .into_iter()
        .map(|ip| SocketAddr::new(ip, *port))
        .collect();
    let stream = hop::connect(&addresses)
        .await
        .map_err(|error| failed(&error))?;
    Ok(match proxy.protocol {
        ProxyProtocol::Http | ProxyProtocol::Socks5 => Either::Left(stream),
        ProxyProtocol::Https => Either::Right(Box::new(
            sandbox.services.tls.to_proxy(stream, host, None).await?,
        )),
    })
}

pub async fn through_company(
    sandbox: &Sandbox,
    proxy: &UpstreamProxy,
    target: &Endpoint,
) -> io::Result<Wire> {
    let mut wire = to_company(sandbox, proxy).await?;
    if proxy.speaks_http() {
        http_connect(&mut wire, proxy.authorization(), target).await?;
    } else {
        let login = proxy
            .login
            .as_ref()
            .map(|(user, password)| (&**user, &**password));
        socks_connect(&mut wire, login, target).await?;
    }
    Ok(wire)
}

/// `wire` leads to the proxy.
pub async fn through_own(
    sandbox: &Sandbox,
    mut wire: Wire,
    proxy: &EgressProxy,
    target: &Endpoint,
) -> io::Result<Wire> {
    if let Some(tls) = proxy.tls.as_ref().filter(|tls| tls.enabled) {
        let name = match &tls.server_name {
            Some(name) => name.parse(),
            None => proxy.endpoint().map(|endpoint| endpoint.host),
        };
        let (name, roots) = (name.map_err(Error::other)?, tls.ca_cert.as_deref());
        wire = Either::Right(Box::new(
            sandbox.services.tls.to_proxy(wire, &name, roots).await?,
        ));
    }
    let password = proxy.password.as_deref().unwrap_or_default();
    let login = proxy.username.as_deref().map(|user| (user, password));
    socks_connect(&mut wire, login, target).await?;
    Ok(wire)
}

pub(super) async fn http_connect(
    wire: &mut Wire,
    authorization: Option<String>,
    target: &Endpoint,
) -> io::Result<()> {
    let login = authorization.map(|value| format!("Proxy-Authorization: {value}\r\n"));
    let login = login.unwrap_or_default();
    send(
        wire,
        format!("CONNECT {target} HTTP/1.1\r\nHost: {target}\r\n{login}\r\n").as_bytes(),
    )
    .await?;
    // Byte by byte, since what follows the reply belongs to the tunnel.
    let mut reply = Vec::new();
    while !reply.ends_with(b"\r\n\r\n") && reply.len() < MAX_CONNECT_REPLY_BYTES {
        reply.push(wire.read_u8().await?);
    }
    let status = String::from_utf8_lossy(&reply)
        .split(' ')
        .nth(1)
        .and_then(|s| s.get(..3)?.parse().ok());
    match status {
        Some(200..300u16) if reply.ends_with(b"\r\n\r\n") => Ok(()),
        Some(status) => Err(Error::other(format!(
            "the upstream proxy answered {status}"
        ))),
        None => Err(Error::other("the upstream proxy does not speak HTTP")),
    }
}

pub(super) async fn socks_connect(
    wire: &mut Wire,
    login: Option<(&str, &str)>,
    target: &Endpoint,
) -> io::Result<()> {
    let methods: &[u8] = match login {
        Some(_) => &[SOCKS_NO_LOGIN, SOCKS_PASSWORD_LOGIN],
        None => &[SOCKS_NO_LOGIN],
    };
    send(wire, &[vec![SOCKS_VERSION], counted(methods)?].concat()).await?;
    match (receive(wire).await?, login) {
        ([SOCKS_VERSION, SOCKS_NO_LOGIN], _) => {}
        ([SOCKS_VERSION, SOCKS_PASSWORD_LOGIN], Some((user, password))) => {
            let (user, password) = (counted(user.as_bytes())?, counted(password.as_bytes())?);
            send(wire, &[vec![SOCKS_LOGIN_VERSION], user, password].concat()).await?;
            if !matches!(receive(wire).await?, [_, SOCKS_SUCCESS]) {
                return Err(Error::other("the proxy refused the user name and password"));
            }
        }
        _ => {
            return Err(Error::other(
                "the proxy is not SOCKS5, or wants another kind of login",
            ));
        }
    }

    let (kind, address) = match &target.host {
        Host::Name(name) => (SOCKS_NAME, counted(name.as_bytes())?),
        Host::Address(IpAddr::V4(address)) => (SOCKS_IPV4, address.octets().into()),
        Host::Address(IpAddr::V6(address)) => (SOCKS_IPV6, address.octets().into()),
    };
    let header = [SOCKS_VERSION, SOCKS_CONNECT, 0, kind];
    send(
        wire,
        &[&header[..], &address, &target.port.to_be_bytes()].concat(),
    )
    .await?;
    let address_bytes = match receive(wire).await? {
        [_, SOCKS_SUCCESS, _, SOCKS_IPV4] => 4,
        [_, SOCKS_SUCCESS, _, SOCKS_IPV6] => 16,
        [_, SOCKS_SUCCESS, _, SOCKS_NAME] => wire.read_u8().await?.into(),
        [_, code, ..] => {
            return Err(Error::other(format!(
                "the proxy answered with SOCKS code {code}"
            )));
        }
    };
    wire.read_exact(&mut vec![0; address_bytes + size_of::<u16>()])
        .await
        .map(drop)
}

/// `bytes` behind their length.
fn counted(bytes: &[u8]) -> io::Result<Vec<u8>> {
    let length =
        u8::try_from(bytes.len()).map_err(|_| Error::other("a SOCKS field is too long"))?;
    Ok([&[length], bytes].concat())
}

async fn send(wire: &mut Wire, bytes: &[u8]) -> io::Result<()> {
    wire.write_all(bytes).await?;
    wire.flush().await
}

async fn receive<const N: usize>(wire: &mut Wire) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    wire.read_exact(&mut bytes).await?;
    Ok(bytes)
}
