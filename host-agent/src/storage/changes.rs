//! Moves a guest's changed files out of it and into another. The host never unpacks them.

use std::io::SeekFrom;
use std::path::Path;
use std::time::Duration;

use berth_proto::guest::{ExportChanges, Frame, ImportChanges, frame::Body, request::Call};
use berth_proto::wire::CHUNK_BYTES;
use berth_snapshotter::is_zeros;
use bytes::BytesMut;
use tokio::fs::File;
use tokio::io::{AsyncReadExt, AsyncSeekExt, AsyncWriteExt};
use tokio::time::{Instant, timeout_at};

use crate::guest::GuestError;
use crate::machines::{Instance, MachineError};

/// Beyond the usual patience, a guest earns this much time for each byte: a MiB a second.
const TIME_PER_BYTE: Duration = Duration::from_micros(1);
/// While a guest searches sparse files for data, it sends empty frames. They count for this long.
const SEARCH_TIME: Duration = Duration::from_secs(600);

/// The time that a transfer has left, so that a guest cannot hold the host by trickling.
struct Allowance {
    patience: Duration,
    deadline: Instant,
}

impl Allowance {
    fn new(patience: Duration) -> Self {
        let deadline = Instant::now() + patience;
        Self { patience, deadline }
    }

    fn earn(&mut self, bytes: usize) {
        self.deadline += TIME_PER_BYTE * u32::try_from(bytes).unwrap_or(u32::MAX);
    }

    fn renew(&mut self) {
        self.deadline = self.deadline.max(Instant::now() + self.patience);
    }

    async fn wait<T>(
        &self,
        step: impl Future<Output = Result<T, GuestError>>,
    ) -> Result<T, GuestError> {
        let late = |_| GuestError::Silent(self.patience);
        timeout_at(self.deadline, step).await.map_err(late)?
    }
}

pub async fn export(instance: &Instance, into: &Path) -> Result<(), MachineError> {
    // Headers make an archive of small files larger than the disk that holds them.
    let max_bytes = instance.spec.resources.disk_bytes() * 2;
    let mut file = File::create_new(into).await?;
    let mut connection = instance
        .guest()
        .open(Call::ExportChanges(ExportChanges {}))
        .await?;
    let (mut allowance, mut bytes) = (Allowance::new(instance.patience), 0);
    let search_ends = Instant::now() + SEARCH_TIME;
    while let Some(body) = allowance.wait(connection.next()).await? {
        if let Body::Data(data) = body {
            bytes += data.len() as u64;
            if bytes > max_bytes {
                return Err(MachineError::TooManyChanges(max_bytes >> 20));
            }
            allowance.earn(data.len());
            if data.is_empty() && Instant::now() < search_ends {
                allowance.renew();
            }
            // Holes that a guest does send cost it no disk, so they must cost the host none.
            if is_zeros(&data) {
                file.seek(SeekFrom::Start(bytes)).await?;
            } else {
                file.write_all(&data).await?;
            }
        }
    }
    file.flush().await?;
    Ok(file.set_len(bytes).await?)
}

pub async fn import(instance: &Instance, archive: &Path) -> Result<(), MachineError> {
    let mut file = File::open(archive).await?;
    let mut connection = instance
        .guest()
        .open(Call::ImportChanges(ImportChanges {}))
        .await?;
    let mut allowance = Allowance::new(instance.patience);
    loop {
        let mut data = BytesMut::with_capacity(CHUNK_BYTES);
        let length = file.read_buf(&mut data).await?;
        allowance.earn(length);
        let frame = if length == 0 {
            Frame::end()
        } else {
            Frame::data(data)
        };
        // If the guest has stopped reading, its answer says why.
        if allowance.wait(connection.send(&frame)).await.is_err() || length == 0 {
            allowance.wait(connection.next()).await?;
            return Ok(());
        }
    }
}
