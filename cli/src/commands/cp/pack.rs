//! A local directory as a stream of tar, made no faster than it is sent.

use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use bytes::Bytes;
use tokio::io::AsyncRead;
use tokio::sync::mpsc;
use tokio::task::{JoinHandle, spawn_blocking};
use tokio_util::io::StreamReader;

const CHUNK_BYTES: usize = 256 << 10;
const QUEUED_CHUNKS: usize = 4;

/// Gives the archive, and the task that says why it could not be made.
pub fn directory(path: PathBuf) -> (impl AsyncRead + Send, JoinHandle<io::Result<()>>) {
    let (sender, mut receiver) = mpsc::channel(QUEUED_CHUNKS);
    let packing = spawn_blocking(move || {
        let packed = pack(&path, Chunks(&sender));
        if packed.is_ok() || sender.is_closed() {
            return Ok(());
        }
        // The sandbox must not take a part for the whole.
        let _ = sender.blocking_send(Err(io::ErrorKind::Interrupted.into()));
        packed
    });
    let chunks = futures::stream::poll_fn(move |context| receiver.poll_recv(context));
    (StreamReader::new(chunks), packing)
}

fn pack(path: &Path, into: Chunks) -> io::Result<()> {
    let mut archive = tar::Builder::new(BufWriter::with_capacity(CHUNK_BYTES, into));
    // A link to something private outside the directory must stay a link.
    archive.follow_symlinks(false);
    archive.sparse(false);
    archive.append_dir_all("", path)?;
    archive.into_inner()?.flush()
}

struct Chunks<'a>(&'a mpsc::Sender<io::Result<Bytes>>);

impl Write for Chunks<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let sent = self.0.blocking_send(Ok(Bytes::copy_from_slice(bytes)));
        sent.map_err(|_| io::ErrorKind::BrokenPipe)?;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
