//! TLS for the public port, from certificate files that may be replaced at any time.
//!
//! Files that cannot be used, such as a pair that is half replaced, leave the last good one in force.

use std::path::{Path, PathBuf};
use std::sync::{Arc, PoisonError, RwLock};
use std::time::Duration;
use std::{fs, io};

use berth_telemetry::metrics::Gauge;
use rustls::ServerConfig;
use rustls::crypto::aws_lc_rs::default_provider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::{ClientHello, ResolvesServerCert};
use rustls::sign::CertifiedKey;
use tokio_rustls::TlsAcceptor;

const RELOAD_EVERY: Duration = Duration::from_secs(2);

static EXPIRY: Gauge<0> = Gauge::new(
    "tls_certificate_expiry_timestamp_seconds",
    "When the certificate of the public port expires",
    [],
);

#[derive(Debug, thiserror::Error)]
pub enum TlsError {
    #[error("cannot read {}: {}", .0.display(), .1)]
    Read(PathBuf, io::Error),
    #[error("{} holds no certificate in PEM form", .0.display())]
    NoCertificate(PathBuf),
    #[error("{} holds no unencrypted private key in PEM form", .0.display())]
    NoKey(PathBuf),
    #[error("{} is not the key of the first certificate in {}", .key.display(), .certificate.display())]
    Mismatch { certificate: PathBuf, key: PathBuf },
    #[error("the certificate or its key cannot be used: {0}")]
    Unusable(#[from] rustls::Error),
}

#[derive(Clone, Debug)]
pub struct Tls {
    config: Arc<ServerConfig>,
    files: Arc<Files>,
}

impl Tls {
    /// `certificate` holds the chain, the server's own first. Both may be the same file.
    pub fn load(certificate: &Path, key: &Path) -> Result<Self, TlsError> {
        let files = Arc::new(Files {
            current: RwLock::new(Arc::new(read(certificate, key)?)),
            certificate: certificate.to_owned(),
            key: key.to_owned(),
        });
        let mut config = ServerConfig::builder_with_provider(Arc::new(default_provider()))
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_cert_resolver(files.clone());
        config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
        let config = Arc::new(config);
        Ok(Self { config, files })
    }

    pub(crate) fn acceptor(&self) -> TlsAcceptor {
        self.config.clone().into()
    }

    /// Never returns. It compares contents, since renewals swap links and may keep a file's time.
    pub(crate) async fn keep_reloading(self) {
        let mut last_complaint = None;
        loop {
            let files = self.files.clone();
            let reloaded = tokio::task::spawn_blocking(move || files.reload()).await;
            let complaint = reloaded.ok().and_then(Result::err);
            let complaint = complaint.map(|error| error.to_string());
            if let Some(error) = &complaint
                && complaint != last_complaint
            {
                tracing::warn!(error, "keeping the last TLS certificate");
            }
            last_complaint = complaint;
            tokio::time::sleep(RELOAD_EVERY).await;
        }
    }
}

#[derive(Debug)]
struct Files {
    certificate: PathBuf,
    key: PathBuf,
    current: RwLock<Arc<CertifiedKey>>,
}

impl Files {
    fn reload(&self) -> Result<(), TlsError> {
        let found = read(&self.certificate, &self.key)?;
        let mut current = self.current.write().unwrap_or_else(PoisonError::into_inner);
        if found.cert != current.cert {
            *current = Arc::new(found);
            tracing::info!("serving a new TLS certificate");
        }
        Ok(())
    }
}

impl ResolvesServerCert for Files {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        let current = self.current.read().unwrap_or_else(PoisonError::into_inner);
        Some(current.clone())
    }
}

fn read(certificate: &Path, key: &Path) -> Result<CertifiedKey, TlsError> {
    let no_certificate = || TlsError::NoCertificate(certificate.to_owned());
    let chain: Result<Vec<_>, _> =
        CertificateDer::pem_slice_iter(&read_pem(certificate)?).collect();
    let chain = chain.map_err(|_| no_certificate())?;
    let own = x509_parser::parse_x509_certificate(chain.first().ok_or_else(no_certificate)?);
    let expiry = own.map_err(|_| no_certificate())?.1.validity().not_after;
    let secret = PrivateKeyDer::from_pem_slice(&read_pem(key)?);
    let secret = secret.map_err(|_| TlsError::NoKey(key.to_owned()))?;
    match CertifiedKey::from_der(chain, secret, &default_provider()) {
        Err(rustls::Error::InconsistentKeys(_)) => Err(TlsError::Mismatch {
            certificate: certificate.to_owned(),
            key: key.to_owned(),
        }),
        pair => {
            let pair = pair?;
            EXPIRY.set([], expiry.timestamp() as f64);
            Ok(pair)
        }
    }
}

fn read_pem(path: &Path) -> Result<Vec<u8>, TlsError> {
    let bytes = fs::read(path).map_err(|error| TlsError::Read(path.to_owned(), error))?;
    // A byte order mark would hide the first certificate, and leave its issuer in its place.
    let text = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes);
    Ok(text.to_vec())
}
