//! The installation's two certificate authorities, whose keys never leave the control plane.
//!
//! One says who is a replica and who is which host. Guests trust the other, so that a sandbox still
//! trusts its gateway after it has moved.

use std::sync::Arc;
use std::time::Duration;

use berth_proto::host::{CertifyGatewayResponse, HostCertificate};
use berth_proto::transport::{Credentials, Peer};
use berth_store::{Store, Vault};
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa,
    Issuer, KeyPair, KeyUsagePurpose, PublicKeyData, SanType, SerialNumber, SubjectPublicKeyInfo,
};
use serde::{Deserialize, Serialize};
use time::OffsetDateTime;

use crate::{Error, FleetTerms};

const ROOT_LIFE: Duration = Duration::from_hours(20 * 365 * 24);
/// The gateway gives its leaves the same.
const GATEWAY_LIFE: Duration = Duration::from_hours(48);
/// A guest's or a host's clock may be behind.
const BACKDATING: Duration = Duration::from_hours(48);

pub(crate) struct Authorities {
    fleet: Authority,
    egress: Authority,
    life: Duration,
    own_key: KeyPair,
    pub own: Arc<Credentials>,
}

struct Authority {
    der: Vec<u8>,
    pem: String,
    issuer: Issuer<'static, KeyPair>,
}

#[derive(Serialize, Deserialize)]
struct StoredV1 {
    der: Vec<u8>,
    pem: String,
    key_pem: String,
}

impl From<rcgen::Error> for Error {
    fn from(error: rcgen::Error) -> Self {
        Self::internal(format!("make a certificate: {error}"))
    }
}

impl Authority {
    /// Makes it, unless some replica already has.
    async fn open(
        store: &Store,
        vault: &Vault,
        role: &str,
        levels_below: u8,
    ) -> Result<Self, Error> {
        let key = KeyPair::generate()?;
        let root = authority_params(role, levels_below, ROOT_LIFE).self_signed(&key)?;
        let fresh = StoredV1 {
            der: root.der().to_vec(),
            pem: root.pem(),
            key_pem: key.serialize_pem(),
        };
        let fresh = serde_json::to_vec(&fresh).map_err(Error::internal)?;
        let name = format!("{role} authority v1");
        let stored = store.installation_key(vault, &name, &fresh).await?;
        let StoredV1 { der, pem, key_pem } =
            serde_json::from_slice(&stored).map_err(Error::internal)?;
        let issuer = Issuer::from_ca_cert_pem(&pem, KeyPair::from_pem(&key_pem)?)?;
        Ok(Self { der, pem, issuer })
    }

    fn sign(
        &self,
        mut params: CertificateParams,
        key: &impl PublicKeyData,
    ) -> Result<Vec<u8>, Error> {
        params.use_authority_key_identifier_extension = true;
        Ok(params.signed_by(key, &self.issuer)?.der().to_vec())
    }
}

impl Authorities {
    pub(crate) async fn open(
        store: &Store,
        vault: &Vault,
        terms: Option<FleetTerms>,
    ) -> Result<Self, Error> {
        let fleet = Authority::open(store, vault, "fleet", 0).await?;
        let own_key = KeyPair::generate()?;
        let authorities = Self {
            own: Credentials::new(&fleet.der, own_key.serialized_der()).map_err(Error::internal)?,
            egress: Authority::open(store, vault, "egress", 1).await?,
            life: terms
                .map(|terms| terms.certificate_life)
                .unwrap_or_default(),
            fleet,
            own_key,
        };
        authorities.renew_own()?;
        Ok(authorities)
    }

    pub(super) fn fleet_der(&self) -> &[u8] {
        &self.fleet.der
    }

    pub(super) fn renew_own(&self) -> Result<(), Error> {
        let issued = self.certify(&Peer::ControlPlane, &self.own_key)?;
        self.own.set_certificate(&issued.certificate);
        Ok(())
    }

    pub(super) fn certify(
        &self,
        holder: &Peer,
        key: &impl PublicKeyData,
    ) -> Result<HostCertificate, Error> {
        let name = holder.name().unwrap_or_default();
        let mut params = params(name.clone(), self.life);
        params.subject_alt_names = vec![SanType::DnsName(name.try_into()?)];
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = vec![
            ExtendedKeyUsagePurpose::ClientAuth,
            ExtendedKeyUsagePurpose::ServerAuth,
        ];
        Ok(HostCertificate {
            expires_unix_ms: params.not_after.unix_timestamp() * 1000,
            certificate: self.fleet.sign(params, key)?.into(),
        })
    }

    pub(crate) fn certify_gateway(&self, key: &[u8]) -> Result<CertifyGatewayResponse, Error> {
        let params = authority_params("gateway", 0, GATEWAY_LIFE);
        Ok(CertifyGatewayResponse {
            issued_unix_seconds: (params.not_after - GATEWAY_LIFE).unix_timestamp(),
            certificate: self.egress.sign(params, &public_key(key)?)?.into(),
            root_pem: self.egress.pem.clone(),
        })
    }
}

pub(super) fn public_key(der: &[u8]) -> Result<SubjectPublicKeyInfo, Error> {
    SubjectPublicKeyInfo::from_der(der).map_err(|_| Error::invalid("the public key is malformed"))
}

fn params(common_name: String, life: Duration) -> CertificateParams {
    let (mut params, now) = (CertificateParams::default(), OffsetDateTime::now_utc());
    params.distinguished_name = DistinguishedName::new();
    params
        .distinguished_name
        .push(DnType::CommonName, common_name);
    // Browsers refuse two certificates that share an issuer and a serial number.
    params.serial_number = Some(SerialNumber::from_slice(&rand::random::<[u8; 16]>()));
    (params.not_before, params.not_after) = (now - BACKDATING, now + life);
    params
}

fn authority_params(role: &str, levels_below: u8, life: Duration) -> CertificateParams {
    let mut params = params(format!("Berth {role} {:08x}", rand::random::<u32>()), life);
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(levels_below));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
    params
}
