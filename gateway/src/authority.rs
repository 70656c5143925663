//! The certificates with which TLS is opened: a root, an intermediate and leaves.
//!
//! The root's key never enters the child, which could leak it.

use std::fs::{self, DirBuilder, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, IsCa, Issuer, KeyPair,
    KeyUsagePurpose, SerialNumber,
};
use serde::{Deserialize, Serialize};
use time::{Duration, OffsetDateTime};

/// The certificate and then its key, in one file so that neither can exist without the other.
const ROOT_FILE: &str = "root.pem";
const CERTIFICATE_END: &str = "-----END CERTIFICATE-----\n";
const ROOT_LIFETIME: Duration = Duration::days(20 * 365);
const INTERMEDIATE_LIFETIME: Duration = Duration::hours(48);
/// Early enough that a guest whose clock runs a day ahead still accepts the certificates.
const INTERMEDIATE_RENEWAL: Duration = Duration::hours(12);
/// A guest's clock may be behind the host's.
const BACKDATING: Duration = Duration::days(2);

#[derive(Debug, thiserror::Error)]
pub enum AuthorityError {
    #[error("read or create the root certificate {0}")]
    File(PathBuf, #[source] io::Error),
    #[error("{0} does not hold a certificate and its key; restore it from a backup")]
    Damaged(PathBuf),
    #[error("make a certificate")]
    Certificate(#[from] rcgen::Error),
}

/// The installation's root, which guests trust.
#[derive(Clone)]
pub struct Authority {
    root_pem: String,
    issuer: Arc<Issuer<'static, KeyPair>>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Intermediate {
    pub certificate: Vec<u8>,
    pub key: Vec<u8>,
    pub issued_unix_seconds: i64,
}

impl Authority {
    pub fn load_or_create(folder: &Path) -> Result<Self, AuthorityError> {
        let path = folder.join(ROOT_FILE);
        let failed = |error| AuthorityError::File(path.clone(), error);
        if !path.try_exists().map_err(failed)? {
            let key = KeyPair::generate()?;
            let now = OffsetDateTime::now_utc();
            let mut root = authority_params("root", 1, now);
            root.not_after = now + ROOT_LIFETIME;
            let pem = root.self_signed(&key)?.pem() + &key.serialize_pem();
            write_new(folder, &path, &pem).map_err(failed)?;
        }
        let pem = fs::read_to_string(&path).map_err(failed)?;
        Self::parse(&pem).ok_or(AuthorityError::Damaged(path))
    }

    fn parse(pem: &str) -> Option<Self> {
        let (certificate, key) = pem.split_at(pem.find(CERTIFICATE_END)? + CERTIFICATE_END.len());
        let issuer = Issuer::from_ca_cert_pem(certificate, KeyPair::from_pem(key).ok()?).ok()?;
        Some(Self {
            root_pem: certificate.to_owned(),
            issuer: Arc::new(issuer),
        })
    }

    /// The certificate alone.
    pub fn root_pem(&self) -> &str {
        &self.root_pem
    }

    pub(crate) fn issue(&self, now: OffsetDateTime) -> Result<Intermediate, AuthorityError> {
        let key = KeyPair::generate()?;
        let mut params = authority_params("gateway", 0, now);
        params.use_authority_key_identifier_extension = true;
        Ok(Intermediate {
            certificate: params.signed_by(&key, &self.issuer)?.der().to_vec(),
            key: key.serialize_der(),
            issued_unix_seconds: now.unix_timestamp(),
        })
    }
}

impl Intermediate {
    /// By the wall clock, which also counts a suspended machine's time and may be set back.
    pub fn is_due(&self, now: OffsetDateTime) -> bool {
        let age = now.unix_timestamp() - self.issued_unix_seconds;
        age.abs() >= INTERMEDIATE_RENEWAL.whole_seconds()
    }
}

/// What every certificate shares. It is valid as long as an intermediate issued at `issued`.
pub(crate) fn base_params(common_name: String, issued: OffsetDateTime) -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name = DistinguishedName::new();
    params
        .distinguished_name
        .push(DnType::CommonName, common_name);
    // Browsers refuse two certificates that share an issuer and a serial number.
    params.serial_number = Some(SerialNumber::from_slice(&rand::random::<[u8; 16]>()));
    params.not_before = issued - BACKDATING;
    params.not_after = issued + INTERMEDIATE_LIFETIME;
    params
}

fn authority_params(role: &str, levels_below: u8, now: OffsetDateTime) -> CertificateParams {
    let mut params = base_params(format!("Berth {role} {:08x}", rand::random::<u32>()), now);
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(levels_below));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
    params
}

fn write_new(folder: &Path, path: &Path, pem: &str) -> io::Result<()> {
    DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(folder)?;
    let draft = path.with_extension("new");
    let mut options = OpenOptions::new();
    let mut file = options
        .write(true)
        .create(true)
        .truncate(true)
        .mode(0o600)
        .open(&draft)?;
    file.write_all(pem.as_bytes())?;
    file.sync_all()?;
    fs::rename(draft, path)
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    #[test]
    fn the_root_is_made_once_and_its_key_stays_private() {
        let folder = tempfile::tempdir().unwrap();
        let first = Authority::load_or_create(folder.path()).unwrap();
        let again = Authority::load_or_create(folder.path()).unwrap();
        assert_eq!(first.root_pem(), again.root_pem());
        assert!(!first.root_pem().contains("KEY"));
        let mode = fs::metadata(folder.path().join(ROOT_FILE))
            .unwrap()
            .permissions()
            .mode();
        assert_eq!(mode & 0o777, 0o600);
    }

    #[test]
    fn a_damaged_root_is_an_error_and_is_not_replaced() {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join(ROOT_FILE), "cut").unwrap();
        let loaded = Authority::load_or_create(folder.path());
        assert!(matches!(loaded, Err(AuthorityError::Damaged(_))));
        assert_eq!(fs::read(folder.path().join(ROOT_FILE)).unwrap(), b"cut");
    }

    #[test]
    fn an_intermediate_is_renewed_long_before_it_expires() {
        let folder = tempfile::tempdir().unwrap();
        let now = OffsetDateTime::now_utc();
        let intermediate = Authority::load_or_create(folder.path())
            .unwrap()
            .issue(now)
            .unwrap();
        assert!(!intermediate.is_due(now + Duration::HOUR));
        assert!(intermediate.is_due(now + INTERMEDIATE_LIFETIME / 2));
        assert!(intermediate.is_due(now - BACKDATING / 2));
    }
}
