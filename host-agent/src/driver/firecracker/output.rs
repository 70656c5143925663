//! Follows what a VM prints, through a named pipe.
//!
//! A pipe bounds the output, and lets it be picked up again after the host agent restarts.
//! Firecracker drops what does not fit, so a guest can neither fill the disk nor stall.

use std::fs::{File, OpenOptions};
use std::io::{self, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use tokio::net::unix::pipe::Receiver;
use tokio_util::task::AbortOnDropHandle;

use crate::driver::MachineId;

const PIPE_BYTES: usize = 64 << 10;
const KEPT_BYTES: usize = 8 << 10;
/// With the pipe's size, this caps what a noisy guest costs the host agent.
const READ_PAUSE: Duration = Duration::from_millis(50);
/// A guest can provoke Firecracker's complaints, so each VM has a budget in our log.
const MAX_LOGGED_LINES: usize = 100;
const MAX_LINE_CHARACTERS: usize = 500;
const LAST_LINES: usize = 3;

/// Opens both ends at once, so that neither waits for the other or sees it close.
pub fn open_pipe(path: &Path) -> io::Result<File> {
    let mut options = OpenOptions::new();
    options.read(true).write(true);
    options.custom_flags(libc::O_NONBLOCK).open(path)
}

/// Makes text from a VM fit for one line of a log or an error.
pub fn printable(text: &str) -> String {
    let characters = text.trim().chars().take(MAX_LINE_CHARACTERS);
    characters
        .map(|character| {
            if character.is_control() {
                ' '
            } else {
                character
            }
        })
        .collect()
}

pub struct Output {
    pipe: Arc<Pipe>,
    _reader: AbortOnDropHandle<()>,
}

struct Pipe {
    file: File,
    /// Set if the lines belong in our own log.
    logged_as: Option<MachineId>,
    kept: Mutex<Kept>,
}

#[derive(Default)]
struct Kept {
    bytes: Vec<u8>,
    logged_lines: usize,
}

impl Output {
    pub fn follow(path: &Path, logged_as: Option<MachineId>) -> io::Result<Self> {
        let pipe = Arc::new(Pipe {
            file: open_pipe(path)?,
            logged_as,
            kept: Mutex::default(),
        });
        let followed = pipe.clone();
        let events = Receiver::from_file(pipe.file.try_clone()?)?;
        let reader = tokio::spawn(async move {
            while events.readable().await.is_ok() {
                tokio::time::sleep(READ_PAUSE).await;
                // One read empties the pipe, so the next turn waits for new output.
                let _ = events.try_io(|| {
                    drop(followed.drain());
                    Err::<(), _>(io::ErrorKind::WouldBlock.into())
                });
            }
        });
        let _reader = AbortOnDropHandle::new(reader);
        Ok(Self { pipe, _reader })
    }

    pub fn last_words(&self) -> String {
        last_words(&String::from_utf8_lossy(&self.pipe.drain().bytes))
    }
}

impl Drop for Output {
    fn drop(&mut self) {
        drop(self.pipe.drain());
    }
}

impl Pipe {
    fn drain(&self) -> MutexGuard<'_, Kept> {
        let mut kept = self.kept.lock().unwrap_or_else(PoisonError::into_inner);
        let mut buffer = vec![0; PIPE_BYTES];
        let length = (&self.file).read(&mut buffer).unwrap_or(0);
        let fresh = &buffer[..length];
        if let Some(machine) = &self.logged_as {
            let budget = MAX_LOGGED_LINES - kept.logged_lines;
            for line in String::from_utf8_lossy(fresh).lines().take(budget) {
                tracing::warn!(%machine, "Firecracker: {}", printable(line));
                kept.logged_lines += 1;
            }
        }
        let excess = (kept.bytes.len() + length).saturating_sub(KEPT_BYTES);
        kept.bytes = [&kept.bytes, fresh].concat()[excess..].to_vec();
        kept
    }
}

/// A kernel panic names its cause first and then prints pages of registers, which are left out.
fn last_words(text: &str) -> String {
    let mut lines: Vec<_> = text.lines().map(printable).collect();
    lines.retain(|line| !line.is_empty());
    if let Some(panic) = lines.iter().rposition(|line| line.contains("Kernel panic")) {
        lines.truncate(panic + 1);
    }
    lines[lines.len().saturating_sub(LAST_LINES)..].join(" | ")
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use nix::sys::stat::Mode;

    use super::*;

    #[test]
    fn a_panic_is_reported_by_its_cause() {
        let console = "a\r\nb\r\n\r\nno\x07disk\r\nKernel panic - not syncing\r\nRAX: 0\r\n";
        let words = "b | no disk | Kernel panic - not syncing";
        assert_eq!(last_words(console), words);
    }

    #[tokio::test]
    async fn only_the_end_of_a_flood_is_kept_or_logged() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("pipe");
        nix::unistd::mkfifo(&path, Mode::S_IRWXU).unwrap();
        let output = Output::follow(&path, Some(MachineId::random())).unwrap();
        let mut writer = open_pipe(&path).unwrap();
        for round in 0..20 {
            let lines = format!("round {round}\n").repeat(400);
            writer.write_all(lines.as_bytes()).unwrap();
            assert!(output.last_words().ends_with(&format!("round {round}")));
        }
        let kept = output.pipe.drain();
        assert_eq!(kept.bytes.len(), KEPT_BYTES);
        assert_eq!(kept.logged_lines, MAX_LOGGED_LINES);
    }
}
