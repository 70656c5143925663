//! TLS on both sides of an opened connection. Upstream certificates are always verified.

use std::collections::HashMap;
use std::io;
use std::sync::{Arc, Mutex};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use berth_model::policy::Host;
use rcgen::{ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair, KeyUsagePurpose, SanType};
use rustls::crypto::{CryptoProvider, aws_lc_rs};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer, ServerName};
use rustls::server::NoServerSessionStorage;
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use time::OffsetDateTime;
use tokio_rustls::{TlsAcceptor, TlsConnector, client};

use super::Failure;
use super::hop::Stream;
use crate::authority::{Intermediate, base_params};
use crate::lock;

pub const HTTP_2: &[u8] = b"h2";
pub const HTTP_1: &[u8] = b"http/1.1";
const HTTP_1_0: &[u8] = b"http/1.0";
const MAX_CACHED_LEAVES: usize = 1024;
const MAX_COMMON_NAME_BYTES: usize = 64;

pub struct Tls {
    roots: Arc<RootCertStore>,
    signer: Mutex<Arc<Signer>>,
}

struct Signer {
    certificate: CertificateDer<'static>,
    issuer: Issuer<'static, KeyPair>,
    issued: OffsetDateTime,
    leaf_key: KeyPair,
    leaves: Mutex<HashMap<Host, Arc<ServerConfig>>>,
}

impl Tls {
    pub fn new(upstream_roots: &[String], intermediate: &Intermediate) -> Result<Self, Failure> {
        let decoded = upstream_roots
            .iter()
            .filter_map(|root| STANDARD.decode(root).ok());
        Ok(Self {
            roots: root_store(decoded.map(CertificateDer::from)),
            signer: Mutex::new(Arc::new(Signer::new(intermediate)?)),
        })
    }

    pub fn renew(&self, intermediate: &Intermediate) -> Result<(), Failure> {
        *lock(&self.signer) = Arc::new(Signer::new(intermediate)?);
        Ok(())
    }

    /// Answers a guest as `host`.
    pub fn acceptor(&self, host: &Host) -> Result<TlsAcceptor, Failure> {
        let signer = lock(&self.signer).clone();
        if let Some(cached) = lock(&signer.leaves).get(host) {
            return Ok(cached.clone().into());
        }
        let config = Arc::new(signer.sign(host)?);
        let mut leaves = lock(&signer.leaves);
        if leaves.len() >= MAX_CACHED_LEAVES {
            leaves.clear();
        }
        leaves.insert(host.clone(), config.clone());
        Ok(config.into())
    }

    pub async fn to_server<S: Stream>(
        &self,
        stream: S,
        host: &Host,
        protocols: &[&[u8]],
    ) -> io::Result<client::TlsStream<S>> {
        connect(stream, host, self.roots.clone(), protocols).await
    }

    /// `roots_pem` replaces the host's roots.
    pub async fn to_proxy<S: Stream>(
        &self,
        stream: S,
        host: &Host,
        roots_pem: Option<&str>,
    ) -> io::Result<client::TlsStream<S>> {
        let roots = match roots_pem {
            Some(pem) => root_store(CertificateDer::pem_slice_iter(pem.as_bytes()).flatten()),
            None => self.roots.clone(),
        };
        connect(stream, host, roots, &[]).await
    }
}

fn provider() -> Arc<CryptoProvider> {
    Arc::new(aws_lc_rs::default_provider())
}

fn root_store<'a>(roots: impl Iterator<Item = CertificateDer<'a>>) -> Arc<RootCertStore> {
    let mut store = RootCertStore::empty();
    store.add_parsable_certificates(roots);
    Arc::new(store)
}

/// Resumes no session: a shared ticket would tell a server that two tenants are neighbours.
async fn connect<S: Stream>(
    stream: S,
    host: &Host,
    roots: Arc<RootCertStore>,
    protocols: &[&[u8]],
) -> io::Result<client::TlsStream<S>> {
    let mut config = ClientConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()
        .map_err(io::Error::other)?
        .with_root_certificates(roots)
        .with_no_client_auth();
    config.alpn_protocols = protocols.iter().map(|protocol| protocol.to_vec()).collect();
    config.resumption = rustls::client::Resumption::disabled();
    let name = match host {
        Host::Name(name) => ServerName::try_from(name.clone()).map_err(io::Error::other)?,
        Host::Address(address) => ServerName::from(*address),
    };
    TlsConnector::from(Arc::new(config))
        .connect(name, stream)
        .await
}

impl Signer {
    fn new(intermediate: &Intermediate) -> Result<Self, Failure> {
        let certificate = CertificateDer::from(intermediate.certificate.clone());
        let key = KeyPair::try_from(intermediate.key.as_slice())?;
        Ok(Self {
            issuer: Issuer::from_ca_cert_der(&certificate, key)?,
            certificate,
            issued: OffsetDateTime::from_unix_timestamp(intermediate.issued_unix_seconds)?,
            leaf_key: KeyPair::generate()?,
            leaves: Mutex::default(),
        })
    }

    fn sign(&self, host: &Host) -> Result<ServerConfig, Failure> {
        let mut common_name = host.to_string();
        common_name.truncate(MAX_COMMON_NAME_BYTES);
        let mut leaf = base_params(common_name, self.issued);
        leaf.subject_alt_names = vec![match host {
            Host::Name(name) => SanType::DnsName(name.as_str().try_into()?),
            Host::Address(address) => SanType::IpAddress(*address),
        }];
        // Python verifies strictly from 3.13 on, and wants all of these.
        leaf.is_ca = IsCa::ExplicitNoCa;
        leaf.use_authority_key_identifier_extension = true;
        leaf.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        leaf.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        let leaf = leaf.signed_by(&self.leaf_key, &self.issuer)?;

        let chain = vec![leaf.der().clone(), self.certificate.clone()];
        let key = PrivatePkcs8KeyDer::from(self.leaf_key.serialize_der());
        let builder = ServerConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth();
        let mut config = builder.with_single_cert(chain, key.into())?;
        config.alpn_protocols = [HTTP_2, HTTP_1, HTTP_1_0].map(<[u8]>::to_vec).into();
        config.session_storage = Arc::new(NoServerSessionStorage {});
        config.send_tls13_tickets = 0;
        Ok(config)
    }
}
