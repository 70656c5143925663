//! A host agent's ties to its control plane, from before it can run anything until it stops.

use std::io;
use std::time::Duration;

use berth_gateway::{Authority, Intermediate};
use berth_model::HostId;
use berth_proto::host::CertifyGatewayRequest;
use berth_proto::transport::{self, Listener};
use rcgen::{KeyPair, PublicKeyData};
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;
use tonic::Status;

use crate::control::Control;
use crate::membership::Membership;
use crate::{ControlLink, HostConfig, HostError, clock};

const KEEP_ALIVE_EVERY: Duration = Duration::from_secs(1);
/// Early enough that a guest whose clock runs a day ahead still accepts the gateway's certificates.
const GATEWAY_RENEWAL_SECONDS: i64 = 12 * 3600;
const GATEWAY_CHECK_EVERY: Duration = Duration::from_secs(30);

pub struct Link {
    host: HostId,
    pub control: Control,
    pub name: String,
    /// The installation's root certificate, which every guest trusts.
    pub root_pem: String,
    pub authority: Authority,
    membership: Option<Membership>,
    /// A start may have to build an image, which takes longer than a lease.
    keep_alive: AbortOnDropHandle<()>,
}

impl Link {
    /// Waits for the control plane, however long that takes.
    pub async fn open(config: &HostConfig) -> Result<Self, HostError> {
        let (control, name, membership) = match &config.link {
            ControlLink::Local(address) => (Control::local(address)?, hostname()?, None),
            ControlLink::Fleet(link) => {
                let membership = Membership::establish(config, link).await?;
                (membership.control.clone(), link.name()?, Some(membership))
            }
        };
        let host = config.id;
        let (intermediate, root_pem) = control.insist(|| certify_gateway(&control, host)).await?;
        Ok(Self {
            keep_alive: AbortOnDropHandle::new(tokio::spawn(keep_alive(control.clone(), host))),
            authority: Authority::new(intermediate),
            host,
            control,
            name,
            root_pem,
            membership,
        })
    }

    /// Gives where the `Host` service is to listen, and the address to announce.
    pub async fn listen(&self, config: &HostConfig) -> Result<(Listener, String), HostError> {
        if let Some(membership) = &self.membership {
            return membership.listen().await;
        }
        let socket = config.run_dir.join("host.sock");
        Ok((
            transport::listen(&socket)?.into(),
            transport::unix_address(&socket),
        ))
    }

    /// Never returns. For once the host reports.
    pub async fn keep_renewed(self) {
        drop(self.keep_alive);
        let gateway = async {
            loop {
                sleep(GATEWAY_CHECK_EVERY).await;
                // By the wall clock, which also counts a suspended machine's time and may be set back.
                let age = clock::unix_ms() / 1000 - self.authority.current().issued_unix_seconds;
                if age.abs() < GATEWAY_RENEWAL_SECONDS {
                    continue;
                }
                match certify_gateway(&self.control, self.host).await {
                    Ok((intermediate, _)) => self.authority.replace(intermediate),
                    Err(error) => tracing::warn!(%error, "cannot renew the gateway's certificate"),
                }
            }
        };
        let own = async {
            if let Some(membership) = self.membership {
                membership.keep_renewed().await;
            }
        };
        tokio::join!(gateway, own);
    }
}

async fn certify_gateway(
    control: &Control,
    host: HostId,
) -> Result<(Intermediate, String), Status> {
    let key = KeyPair::generate().map_err(|error| Status::internal(error.to_string()))?;
    let request = CertifyGatewayRequest {
        host: host.to_string(),
        public_key: key.subject_public_key_info().into(),
    };
    let issued = control.certify_gateway(request).await?;
    let intermediate = Intermediate {
        certificate: issued.certificate.into(),
        key: key.serialize_der(),
        issued_unix_seconds: issued.issued_unix_seconds,
    };
    Ok((intermediate, issued.root_pem))
}

async fn keep_alive(control: Control, host: HostId) {
    loop {
        if control.keep_alive(host).await.is_err() {
            control.fail_over();
        }
        sleep(KEEP_ALIVE_EVERY).await;
    }
}

pub fn hostname() -> io::Result<String> {
    Ok(nix::unistd::gethostname()?.display().to_string())
}
