//! The intermediate certificate with which TLS is opened, and what its leaves have in common.
//!
//! The control plane signs it. The root's key never comes to a host, which could leak it.

use std::sync::{Arc, Mutex};

use rcgen::{CertificateParams, DistinguishedName, DnType, SerialNumber};
use serde::{Deserialize, Serialize};
use time::{Duration, OffsetDateTime};

use crate::lock;

const INTERMEDIATE_LIFETIME: Duration = Duration::hours(48);
/// A guest's clock may be behind the host's.
const BACKDATING: Duration = Duration::days(2);

/// Holds the current intermediate. A gateway takes up a new one within a second.
#[derive(Clone)]
pub struct Authority(Arc<Mutex<Intermediate>>);

/// Both in DER. It must be valid from two days before its issue to two days after.
#[derive(Clone, Serialize, Deserialize)]
pub struct Intermediate {
    pub certificate: Vec<u8>,
    pub key: Vec<u8>,
    pub issued_unix_seconds: i64,
}

impl Authority {
    pub fn new(intermediate: Intermediate) -> Self {
        Self(Arc::new(Mutex::new(intermediate)))
    }

    pub fn current(&self) -> Intermediate {
        lock(&self.0).clone()
    }

    pub fn replace(&self, intermediate: Intermediate) {
        *lock(&self.0) = intermediate;
    }
}

/// A leaf is valid as long as an intermediate issued at `issued`.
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
