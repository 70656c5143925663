//! Which sandbox and port a request is for, told by its host name or by E2B's routing headers.

use berth_model::SandboxId;
use http::{HeaderName, Request, header};

pub(crate) const SANDBOX_HEADER: HeaderName = HeaderName::from_static("e2b-sandbox-id");
pub(crate) const PORT_HEADER: HeaderName = HeaderName::from_static("e2b-sandbox-port");

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Target {
    pub sandbox: SandboxId,
    pub port: u16,
    /// The request came to a name under the sandbox domain, which browsers keep apart from ours.
    pub own_origin: bool,
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum TargetError {
    BadPort,
    /// Routing headers were used although sandboxes have origins of their own.
    SharedOrigin,
    /// No sandbox can have this ID.
    NoSuchSandbox(String),
}

impl Target {
    /// The host name comes first, so that no header brings one sandbox into another's origin.
    pub fn of<B>(request: &Request<B>, domain: Option<&str>) -> Result<Option<Self>, TargetError> {
        if let Some(target) = host(request).and_then(|host| Self::named_by(host, domain)) {
            return target.map(Some);
        }
        let Some(id) = request.headers().get(SANDBOX_HEADER) else {
            return Ok(None);
        };
        if domain.is_some() {
            return Err(TargetError::SharedOrigin);
        }
        let id = String::from_utf8_lossy(id.as_bytes());
        let unknown = |_| TargetError::NoSuchSandbox(id.to_string());
        let port = request.headers().get(PORT_HEADER);
        let port = port.and_then(|port| parse_port(port.to_str().ok()?));
        Ok(Some(Self {
            sandbox: id.parse().map_err(unknown)?,
            port: port.ok_or(TargetError::BadPort)?,
            own_origin: false,
        }))
    }

    /// Without a configured domain any name of the right form routes, but none is trusted to be
    /// apart from the control plane's.
    fn named_by(host: &str, domain: Option<&str>) -> Option<Result<Self, TargetError>> {
        let host = bare_name(host);
        let (label, parent) = host.split_once('.')?;
        let (port, id) = label.split_once('-')?;
        if domain.is_some_and(|domain| bare_name(domain) != parent) {
            return None;
        }
        let (port, own_origin) = (parse_port(port)?, domain.is_some());
        match id.parse() {
            Ok(sandbox) => Some(Ok(Self {
                sandbox,
                port,
                own_origin,
            })),
            // A mistyped link to a sandbox must not show the console.
            Err(_) => own_origin.then(|| Err(TargetError::NoSuchSandbox(id.to_owned()))),
        }
    }
}

/// The authority that the client asked for, in either version of HTTP.
pub(crate) fn host<B>(request: &Request<B>) -> Option<&str> {
    match request.uri().authority() {
        Some(authority) => Some(authority.as_str()),
        None => request.headers().get(header::HOST)?.to_str().ok(),
    }
}

fn bare_name(host: &str) -> String {
    let name = host.split_once(':').map_or(host, |(name, _port)| name);
    name.trim_end_matches('.').to_ascii_lowercase()
}

fn parse_port(text: &str) -> Option<u16> {
    text.parse().ok().filter(|&port| port != 0)
}

#[cfg(test)]
mod tests {
    use super::*;

    const ID: &str = "abcdefghij0123456789";

    fn target(
        headers: &[(&str, &str)],
        domain: Option<&str>,
    ) -> Result<Option<(u16, bool)>, TargetError> {
        let mut request = Request::builder();
        for (name, value) in headers {
            request = request.header(*name, *value);
        }
        let target = Target::of(&request.body(()).unwrap(), domain)?;
        assert!(target.iter().all(|target| target.sandbox.as_str() == ID));
        Ok(target.map(|target| (target.port, target.own_origin)))
    }

    #[test]
    fn only_a_name_under_the_configured_domain_is_an_origin_of_its_own() {
        let host = format!("8000-{ID}.Sbx.Example.test.:7070");
        let headers = [("host", host.as_str())];
        let own = target(&headers, Some("sbx.example.test:7070"));
        assert_eq!(own, Ok(Some((8000, true))));
        assert_eq!(target(&headers, None), Ok(Some((8000, false))));
        assert_eq!(target(&headers, Some("example.test")), Ok(None));
    }

    #[test]
    fn headers_route_only_without_a_domain_and_never_override_a_name() {
        let routing = [("e2b-sandbox-id", ID), ("e2b-sandbox-port", "81")];
        assert_eq!(target(&routing, None), Ok(Some((81, false))));
        assert_eq!(
            target(&routing, Some("sbx.test")),
            Err(TargetError::SharedOrigin)
        );

        let host = format!("80-{ID}.sbx.test");
        let both = [routing[0], routing[1], ("host", &host)];
        assert_eq!(target(&both, Some("sbx.test")), Ok(Some((80, true))));
    }

    #[test]
    fn ordinary_names_reach_the_control_plane() {
        for host in ["127.0.0.1:7070", "[::1]:7070", "10-0-0-1.example.test"] {
            assert_eq!(target(&[("host", host)], None), Ok(None));
        }
    }

    #[test]
    fn bad_routing_headers_are_errors() {
        for port in ["0", "65536", "-1", "http", ""] {
            let headers = [("e2b-sandbox-id", ID), ("e2b-sandbox-port", port)];
            assert_eq!(target(&headers, None), Err(TargetError::BadPort));
        }
        let unknown = target(&[("e2b-sandbox-id", "nope")], None);
        assert_eq!(unknown, Err(TargetError::NoSuchSandbox("nope".into())));
    }
}
