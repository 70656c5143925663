//! TLS to a port in a guest, for servers that speak nothing else.
//!
//! The certificate is not checked. The host has already chosen the peer, nobody is between them,
//! and a guest has only certificates that it made itself.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use futures::{StreamExt, future};
use rustls::client::Resumption;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{CryptoProvider, aws_lc_rs};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::{ClientConfig, DigitallySignedStruct, Error, SignatureScheme};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_rustls::TlsConnector;
use tokio_util::io::{ReaderStream, StreamReader};

const RECORD_BYTES: usize = 16 << 10;
const HANDSHAKE_WAIT: Duration = Duration::from_secs(30);

pub(super) struct GuestTls(TlsConnector);

impl GuestTls {
    pub fn new() -> Result<Self, Error> {
        let provider = Arc::new(aws_lc_rs::default_provider());
        let mut config = ClientConfig::builder_with_provider(Arc::clone(&provider))
            .with_safe_default_protocol_versions()?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(AnyCertificate(provider)))
            .with_no_client_auth();
        // Every guest has the same name, so one guest's ticket would be offered to the next.
        config.resumption = Resumption::disabled();
        Ok(Self(Arc::new(config).into()))
    }

    pub async fn connect<C: AsyncRead + AsyncWrite + Unpin>(
        &self,
        connection: C,
    ) -> io::Result<impl AsyncRead + AsyncWrite + Unpin + use<C>> {
        let name = ServerName::try_from("localhost").map_err(io::Error::other)?;
        let handshake = tokio::time::timeout(HANDSHAKE_WAIT, self.0.connect(name, connection));
        let (reader, writer) = tokio::io::split(handshake.await??);
        // Many servers close without TLS's own goodbye. A sandbox that dies is a different error.
        let reader = ReaderStream::with_capacity(reader, RECORD_BYTES).take_while(|read| {
            let error = read.as_ref().err().map(io::Error::kind);
            future::ready(error != Some(io::ErrorKind::UnexpectedEof))
        });
        Ok(tokio::io::join(StreamReader::new(reader), writer))
    }
}

#[derive(Debug)]
struct AnyCertificate(Arc<CryptoProvider>);

impl ServerCertVerifier for AnyCertificate {
    fn verify_server_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn verify_tls13_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.signature_verification_algorithms.supported_schemes()
    }
}
