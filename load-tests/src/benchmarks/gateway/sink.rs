//! An HTTP server that answers every request with one large body, as cheaply as it can.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;

use anyhow::Result;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use rustls::{ServerConfig, ServerConnection, StreamOwned};
use socket2::SockRef;

use super::{MARK, MIB};

pub struct Certificates {
    pub root_pem: String,
    pub server: Arc<ServerConfig>,
}

impl Certificates {
    pub fn issue(hosts: &[&str]) -> Result<Self> {
        let mut root = CertificateParams::default();
        root.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        root.distinguished_name
            .push(DnType::CommonName, "Berth benchmark");
        let root = CertifiedIssuer::self_signed(root, KeyPair::generate()?)?;
        let key = KeyPair::generate()?;
        let hosts: Vec<_> = hosts.iter().map(|&host| host.to_owned()).collect();
        let leaf = CertificateParams::new(hosts)?.signed_by(&key, &root)?;
        let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
        let server = ServerConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(vec![leaf.der().clone()], key.into())?;
        Ok(Self {
            root_pem: root.pem(),
            server: Arc::new(server),
        })
    }
}

/// Serves until it is dropped.
pub struct Sink {
    pub address: SocketAddr,
    listener: TcpListener,
}

impl Sink {
    pub fn serve(listener: TcpListener, tls: Option<Arc<ServerConfig>>, mib: u32) -> Result<Self> {
        let accepting = listener.try_clone()?;
        std::thread::spawn(move || {
            while let Ok((stream, _)) = accepting.accept() {
                let tls = tls.clone();
                // A failure shows in the guest, as a short download.
                std::thread::spawn(move || connection(stream, tls, mib));
            }
        });
        let address = listener.local_addr()?;
        Ok(Self { address, listener })
    }
}

impl Drop for Sink {
    fn drop(&mut self) {
        // Wakes the accepting thread, whose socket would keep a namespace alive.
        let _ = SockRef::from(&self.listener).shutdown(Shutdown::Both);
    }
}

fn connection(stream: TcpStream, tls: Option<Arc<ServerConfig>>, mib: u32) -> Result<()> {
    match tls {
        Some(config) => answer(
            StreamOwned::new(ServerConnection::new(config)?, stream),
            mib,
        ),
        None => answer(stream, mib),
    }
}

fn answer(mut stream: impl Read + Write, mib: u32) -> Result<()> {
    let mut head = format!(
        "HTTP/1.1 200 OK\r\ncontent-length: {}\r\n",
        mib as usize * MIB
    );
    for line in BufReader::new(&mut stream).lines() {
        match line?.to_ascii_lowercase() {
            line if line.is_empty() => break,
            line if line.starts_with(MARK) => head += &format!("{line}\r\n"),
            _ => {}
        }
    }
    stream.write_all(format!("{head}connection: close\r\n\r\n").as_bytes())?;
    let block = vec![0; MIB];
    (0..mib).try_for_each(|_| stream.write_all(&block))?;
    Ok(stream.flush()?)
}
