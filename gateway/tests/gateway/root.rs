//! Stands for the control plane's authority, which guests trust.

use berth_gateway::Intermediate;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};

pub struct Root(CertifiedIssuer<'static, KeyPair>);

impl Root {
    pub fn new() -> Self {
        let key = KeyPair::generate().unwrap();
        Self(CertifiedIssuer::self_signed(authority("root"), key).unwrap())
    }

    pub fn pem(&self) -> String {
        self.0.pem()
    }

    pub fn intermediate(&self) -> Intermediate {
        let key = KeyPair::generate().unwrap();
        let certificate = authority("gateway").signed_by(&key, &self.0).unwrap();
        Intermediate {
            certificate: certificate.der().to_vec(),
            key: key.serialize_der(),
            issued_unix_seconds: time::OffsetDateTime::now_utc().unix_timestamp(),
        }
    }
}

fn authority(name: &str) -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name.push(DnType::CommonName, name);
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    params
}
