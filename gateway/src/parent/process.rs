//! Starting and ending the child process, and gathering what it may not read for itself.

use std::io;
use std::net::IpAddr;
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::mpsc;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use rustls::RootCertStore;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use tokio::net::UnixStream;
use tokio::sync::oneshot;

use super::GatewayError;
use crate::GatewayConfig;
use crate::channel::USER_VARIABLE;

/// Dropping it kills the child.
pub struct Process {
    pub id: u32,
    alive: mpsc::SyncSender<()>,
    reaped: oneshot::Receiver<()>,
}

impl Process {
    pub async fn spawn(config: &GatewayConfig) -> io::Result<(Self, UnixStream)> {
        let (ours, theirs) = UnixStream::pair()?;
        let mut command = Command::new(&config.program);
        command
            .arg0("berth")
            .args(&config.arguments)
            .env_clear()
            .env(USER_VARIABLE, config.egress.user_id.to_string())
            .current_dir("/")
            .stdin(OwnedFd::from(theirs.into_std()?))
            .stdout(Stdio::null())
            // Ctrl-C is the parent's to handle.
            .process_group(0);

        let (report_start, started) = oneshot::channel();
        let (report_end, reaped) = oneshot::channel();
        let (alive, dropped) = mpsc::sync_channel(0);
        // The kernel kills the child when the thread that started it ends, and a runtime's threads
        // come and go.
        let keeper = std::thread::Builder::new().name("gateway-keeper".into());
        keeper.spawn(move || {
            let spawned = command.spawn();
            drop(command);
            match spawned {
                Err(error) => drop(report_start.send(Err(error))),
                Ok(mut child) => {
                    let _ = report_start.send(Ok(child.id()));
                    let _ = dropped.recv();
                    let _ = child.kill();
                    let _ = child.wait();
                    let _ = report_end.send(());
                }
            }
        })?;
        let id = started.await.map_err(io::Error::other)??;
        Ok((Self { id, alive, reaped }, ours))
    }

    pub async fn end(self) {
        drop(self.alive);
        let _ = self.reaped.await;
    }
}

/// The same as [`trusted_roots`], as base64.
pub fn upstream_roots(extra: &[PathBuf]) -> Result<Vec<String>, GatewayError> {
    let roots = trusted_roots(extra)?;
    Ok(roots.iter().map(|root| STANDARD.encode(root)).collect())
}

/// The host's own roots and the operator's.
pub fn trusted_roots(extra: &[PathBuf]) -> Result<Vec<CertificateDer<'static>>, GatewayError> {
    let mut roots = rustls_native_certs::load_native_certs().certs;
    for path in extra {
        let refuse = |problem: String| GatewayError::ExtraRoot(path.clone(), problem);
        let certificates: Vec<_> = CertificateDer::pem_file_iter(path)
            .and_then(Iterator::collect)
            .map_err(|error| refuse(format!("cannot be read: {error}")))?;
        let (usable, _) = RootCertStore::empty().add_parsable_certificates(certificates.clone());
        if usable == 0 {
            return Err(refuse("holds no PEM certificate".into()));
        }
        roots.extend(certificates);
    }
    Ok(roots)
}

pub fn own_addresses() -> io::Result<Vec<IpAddr>> {
    let addresses = nix::ifaddrs::getifaddrs()?.filter_map(|interface| {
        let address = interface.address?;
        let v4 = address.as_sockaddr_in().map(|address| address.ip().into());
        v4.or(address.as_sockaddr_in6().map(|address| address.ip().into()))
    });
    Ok(addresses.collect())
}
