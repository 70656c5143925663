//! Certificates as identities. One authority signs them all, and the name in each says what its
//! holder is. The names are never looked up.

use std::io;
use std::sync::{Arc, PoisonError, RwLock};

use tokio_rustls::rustls::client::{ResolvesClientCert, Resumption};
use tokio_rustls::rustls::crypto::{CryptoProvider, aws_lc_rs};
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer};
use tokio_rustls::rustls::server::{ClientHello, ResolvesServerCert, WebPkiClientVerifier};
use tokio_rustls::rustls::sign::{CertifiedKey, SigningKey};
use tokio_rustls::rustls::version::TLS13;
use tokio_rustls::rustls::{ClientConfig, RootCertStore, ServerConfig, SignatureScheme};
use tokio_rustls::{TlsAcceptor, TlsConnector};
use x509_parser::extensions::GeneralName;

const CONTROL_PLANE_NAME: &str = "control.berth.invalid";
const HOST_SUFFIX: &str = ".host.berth.invalid";

/// Who is at the other end of a connection. Every request carries one as an extension.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Peer {
    /// Through a socket that only root can open.
    Local,
    Anonymous,
    ControlPlane,
    Host(String),
}

impl Peer {
    /// The name in its certificate, if it is of a kind that has one.
    pub fn name(&self) -> Option<String> {
        match self {
            Self::Local | Self::Anonymous => None,
            Self::ControlPlane => Some(CONTROL_PLANE_NAME.to_owned()),
            Self::Host(id) => Some(format!("{id}{HOST_SUFFIX}")),
        }
    }

    /// For a certificate that has been verified.
    pub(super) fn named_by(certificate: &[u8]) -> Option<Self> {
        let (_, certificate) = x509_parser::parse_x509_certificate(certificate).ok()?;
        let names = certificate.subject_alternative_name().ok()??;
        match names.value.general_names[..] {
            [GeneralName::DNSName(CONTROL_PLANE_NAME)] => Some(Self::ControlPlane),
            [GeneralName::DNSName(name)] => {
                Some(Self::Host(name.strip_suffix(HOST_SUFFIX)?.into()))
            }
            _ => None,
        }
    }
}

/// Whom a process trusts, and what it shows. New connections use the latest certificate.
#[derive(Debug)]
pub struct Credentials {
    provider: Arc<CryptoProvider>,
    authority: Arc<RootCertStore>,
    key: Arc<dyn SigningKey>,
    current: RwLock<Option<Arc<CertifiedKey>>>,
}

impl Credentials {
    /// Both in DER, the key as PKCS #8. Its connections are anonymous until it has a certificate.
    pub fn new(authority: &[u8], key: &[u8]) -> io::Result<Arc<Self>> {
        let provider = Arc::new(aws_lc_rs::default_provider());
        let mut roots = RootCertStore::empty();
        roots.add(authority.into()).map_err(io::Error::other)?;
        let key = PrivatePkcs8KeyDer::from(key.to_vec());
        let key = provider.key_provider.load_private_key(key.into());
        Ok(Arc::new(Self {
            key: key.map_err(io::Error::other)?,
            provider,
            authority: Arc::new(roots),
            current: RwLock::default(),
        }))
    }

    pub fn set_certificate(&self, der: &[u8]) {
        let chain = vec![CertificateDer::from(der.to_vec())];
        let certified = Arc::new(CertifiedKey::new(chain, self.key.clone()));
        *self.current.write().unwrap_or_else(PoisonError::into_inner) = Some(certified);
    }

    fn current(&self) -> Option<Arc<CertifiedKey>> {
        self.current
            .read()
            .unwrap_or_else(PoisonError::into_inner)
            .clone()
    }

    pub(super) fn connector(self: &Arc<Self>) -> io::Result<TlsConnector> {
        let mut config = ClientConfig::builder_with_provider(self.provider.clone())
            .with_protocol_versions(&[&TLS13])
            .map_err(io::Error::other)?
            .with_root_certificates(self.authority.clone())
            .with_client_cert_resolver(self.clone());
        config.resumption = Resumption::disabled();
        Ok(Arc::new(config).into())
    }

    pub(super) fn acceptor(self: &Arc<Self>) -> io::Result<TlsAcceptor> {
        let (authority, provider) = (self.authority.clone(), self.provider.clone());
        let clients = WebPkiClientVerifier::builder_with_provider(authority, provider.clone());
        let clients = clients.allow_unauthenticated().build();
        let mut config = ServerConfig::builder_with_provider(provider)
            .with_protocol_versions(&[&TLS13])
            .map_err(io::Error::other)?
            .with_client_cert_verifier(clients.map_err(io::Error::other)?)
            .with_cert_resolver(self.clone());
        // A resumed session would outlast the certificate that began it.
        config.send_tls13_tickets = 0;
        Ok(Arc::new(config).into())
    }
}

impl ResolvesServerCert for Credentials {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        self.current()
    }
}

impl ResolvesClientCert for Credentials {
    fn resolve(&self, _: &[&[u8]], _: &[SignatureScheme]) -> Option<Arc<CertifiedKey>> {
        self.current()
    }

    fn has_certs(&self) -> bool {
        self.current().is_some()
    }
}
