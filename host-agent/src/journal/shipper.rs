//! Moves the journal to the control plane. A segment is deleted only once all of it is there.

use std::path::Path;
use std::time::Duration;

use berth_proto::host::AuditEvent;
use berth_proto::wire::{Reader, WireError};
use prost::Message;
use tokio::io::{self, BufReader};

use super::Journal;

const MAX_BATCH_EVENTS: usize = 1000;
const MAX_BATCH_BYTES: usize = 1 << 20;
const RETRY_PAUSE: Duration = Duration::from_millis(500);

impl Journal {
    /// Never returns.
    pub async fn keep_shipping<F>(&self, send: impl Fn(Vec<AuditEvent>) -> F)
    where
        F: Future<Output = io::Result<()>>,
    {
        let mut failing = false;
        loop {
            match self.ship(&send).await {
                Ok(()) => {
                    failing = false;
                    self.to_ship.notified().await;
                }
                Err(error) => {
                    if !std::mem::replace(&mut failing, true) {
                        tracing::warn!(%error, "audit events wait in the host's journal");
                    }
                    tokio::time::sleep(RETRY_PAUSE).await;
                }
            }
        }
    }

    /// Ships all that was appended before the call.
    pub async fn ship<F>(&self, send: impl Fn(Vec<AuditEvent>) -> F) -> io::Result<()>
    where
        F: Future<Output = io::Result<()>>,
    {
        while let Some(segment) = self.oldest() {
            let outcome = async {
                ship_segment(&segment, &send).await?;
                tokio::fs::remove_file(&segment).await
            };
            match outcome.await {
                Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
                _ => self.release_oldest(),
            }
        }
        Ok(())
    }
}

async fn ship_segment<F>(path: &Path, send: impl Fn(Vec<AuditEvent>) -> F) -> io::Result<()>
where
    F: Future<Output = io::Result<()>>,
{
    let file = tokio::fs::File::open(path).await?;
    let mut reader = Reader::new(BufReader::with_capacity(MAX_BATCH_BYTES / 16, file));
    let (mut batch, mut bytes) = (Vec::new(), 0);
    loop {
        let event = match reader.read::<AuditEvent>().await {
            Ok(None) => break,
            Ok(Some(event)) if !event.id.is_empty() => event,
            Err(WireError::Io(error)) if error.kind() != io::ErrorKind::UnexpectedEof => {
                return Err(error);
            }
            // A full disk or a power cut tore the last write, or left zeros in its place.
            _ => {
                tracing::warn!(path = %path.display(), "the audit journal ends in a torn event");
                break;
            }
        };
        bytes += event.encoded_len();
        batch.push(event);
        if batch.len() == MAX_BATCH_EVENTS || bytes >= MAX_BATCH_BYTES {
            send(std::mem::take(&mut batch)).await?;
            bytes = 0;
        }
    }
    match batch.is_empty() {
        true => Ok(()),
        false => send(batch).await,
    }
}
