//! A host's place in a fleet: joining it once, and renewing the certificate that it then gets.
//!
//! The key never leaves the host. It is saved before it is used, so a join whose answer was lost
//! can be repeated.

use std::fs::{self, File};
use std::io::{self, Write};
use std::net::SocketAddr;
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use berth_model::{HostId, JoinToken};
use berth_proto::host::membership_client::MembershipClient;
use berth_proto::host::{HostCertificate, JoinRequest};
use berth_proto::transport::{Credentials, Listener, Peer};
use rcgen::{KeyPair, PublicKeyData};
use serde::{Deserialize, Serialize};
use tokio::net::{TcpListener, UdpSocket};
use tokio::time::sleep;
use tonic::Code;

use crate::control::{Control, bounded};
use crate::{FleetLink, HostConfig, HostError, clock};

const FILE: &str = "membership.json";
const FORMAT: u32 = 1;
const LONGEST_RENEWAL_PAUSE: Duration = Duration::from_secs(3600);
const SHORTEST_RENEWAL_PAUSE: Duration = Duration::from_secs(1);

#[derive(Serialize, Deserialize)]
struct Saved {
    format: u32,
    key_pem: String,
    /// Both in DER, and empty until the host has joined.
    authority: Vec<u8>,
    certificate: Vec<u8>,
    expires_unix_ms: i64,
}

pub struct Membership {
    host: HostId,
    link: FleetLink,
    path: PathBuf,
    saved: Saved,
    credentials: Arc<Credentials>,
    pub control: Control,
}

impl Membership {
    /// Returns once a replica has accepted this host, however long none answers.
    pub async fn establish(config: &HostConfig, link: &FleetLink) -> Result<Self, HostError> {
        let path = config.state_dir.join(FILE);
        let saved = match fs::read(&path) {
            Ok(bytes) => serde_json::from_slice(&bytes)
                .ok()
                .filter(|saved: &Saved| saved.format == FORMAT),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Some(Saved {
                format: FORMAT,
                key_pem: KeyPair::generate()?.serialize_pem(),
                authority: Vec::new(),
                certificate: Vec::new(),
                expires_unix_ms: 0,
            }),
            Err(error) => return Err(error.into()),
        };
        let damaged = || {
            HostError::Membership(format!(
                "{} is damaged, or is from a newer Berth",
                path.display()
            ))
        };
        let mut saved = saved.ok_or_else(damaged)?;
        let mut refusal = match saved.certificate.is_empty() {
            true => "this host has not joined a fleet".to_owned(),
            false => "this host's certificate has expired".to_owned(),
        };
        if saved.expires_unix_ms > clock::unix_ms() {
            let mut member = Self::new(config.id, link, path.clone(), saved)?;
            match member
                .control
                .insist(|| member.control.renew(config.id))
                .await
            {
                Ok(issued) => return member.install(issued).map(|()| member),
                Err(status) if status.code() == Code::Unauthenticated => {
                    refusal = status.message().into()
                }
                Err(status) => return Err(status.into()),
            }
            saved = member.saved;
        }
        let Some(token) = link.join_token()? else {
            let advice = "give it a token from `berth hosts token`, with --join-token";
            return Err(HostError::Membership(format!("{refusal}; {advice}")));
        };
        saved = Saved {
            authority: token.authority.clone(),
            certificate: Vec::new(),
            expires_unix_ms: 0,
            ..saved
        };
        Self::new(config.id, link, path, saved)?.join(&token).await
    }

    fn new(host: HostId, link: &FleetLink, path: PathBuf, saved: Saved) -> Result<Self, HostError> {
        let key = KeyPair::from_pem(&saved.key_pem)?;
        let credentials = Credentials::new(&saved.authority, key.serialized_der())?;
        if !saved.certificate.is_empty() {
            credentials.set_certificate(&saved.certificate);
        }
        Ok(Self {
            control: Control::fleet(&link.servers, &credentials)?,
            link: link.clone(),
            host,
            path,
            saved,
            credentials,
        })
    }

    async fn join(mut self, token: &JoinToken) -> Result<Self, HostError> {
        self.save()?;
        let request = JoinRequest {
            host: self.host.to_string(),
            name: self.link.name()?,
            secret: token.secret.to_vec().into(),
            public_key: KeyPair::from_pem(&self.saved.key_pem)?
                .subject_public_key_info()
                .into(),
        };
        let control = &self.control;
        let ask = || async {
            bounded(MembershipClient::new(control.channel()).join(request.clone())).await
        };
        let issued = control.insist(ask).await?;
        self.install(issued)?;
        tracing::info!(host = %self.host, "joined the fleet");
        // The connections made so far showed no certificate.
        Self::new(self.host, &self.link, self.path, self.saved)
    }

    /// Gives where replicas reach the `Host` service, which nobody else can.
    pub async fn listen(&self) -> Result<(Listener, String), HostError> {
        let wanted = self.link.listen;
        let listener = TcpListener::bind(wanted).await;
        let listener = listener.map_err(|error| HostError::Listen(wanted, error))?;
        let address = match &self.link.advertise {
            Some(address) => address.clone(),
            None => self.own_address(listener.local_addr()?).await?.to_string(),
        };
        let welcome = |peer: &Peer| *peer == Peer::ControlPlane;
        Ok((
            Listener::tls(listener, &self.credentials, welcome)?,
            address,
        ))
    }

    /// Connecting a UDP socket sends nothing, and has the kernel choose the route.
    async fn own_address(&self, listening: SocketAddr) -> Result<SocketAddr, HostError> {
        if !listening.ip().is_unspecified() {
            return Ok(listening);
        }
        for server in &self.link.servers {
            let socket = UdpSocket::bind((listening.ip(), 0)).await?;
            if socket.connect(server).await.is_ok() {
                return Ok((socket.local_addr()?.ip(), listening.port()).into());
            }
        }
        Err(HostError::Membership(
            "cannot tell this host's address; give it with --advertise".into(),
        ))
    }

    /// Never returns. It renews early, so that an outage may last most of a certificate's life.
    pub async fn keep_renewed(mut self) {
        loop {
            let left_ms = u64::try_from(self.saved.expires_unix_ms - clock::unix_ms()).unwrap_or(0);
            let pause = Duration::from_millis(left_ms / 8);
            sleep(pause.clamp(SHORTEST_RENEWAL_PAUSE, LONGEST_RENEWAL_PAUSE)).await;
            let issued = self.control.renew(self.host).await.map_err(HostError::from);
            if let Err(error) = issued.and_then(|issued| self.install(issued)) {
                tracing::warn!(%error, "cannot renew this host's certificate");
            }
        }
    }

    fn install(&mut self, issued: HostCertificate) -> Result<(), HostError> {
        self.credentials.set_certificate(&issued.certificate);
        self.saved.certificate = issued.certificate.into();
        self.saved.expires_unix_ms = issued.expires_unix_ms;
        Ok(self.save()?)
    }

    fn save(&self) -> io::Result<()> {
        let draft = self.path.with_extension("new");
        let mut options = File::options();
        let mut file = options
            .write(true)
            .create(true)
            .truncate(true)
            .mode(0o600)
            .open(&draft)?;
        file.write_all(&serde_json::to_vec(&self.saved)?)?;
        file.sync_all()?;
        fs::rename(draft, &self.path)?;
        File::open(self.path.with_file_name("."))?.sync_all()
    }
}
