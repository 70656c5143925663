//! Trees as tar streams: a user's directories, and the sandbox's changes to its image.

mod pack;
mod records;
mod sparse;
#[cfg(test)]
mod tests;
mod unpack;

use std::io::{self, BufWriter, Write};
use std::path::Path;
use std::thread;

use berth_proto::guest::frame::Body;
use berth_proto::guest::{ReadArchive, WriteArchive};
use berth_proto::wire::CHUNK_BYTES;
use bytes::Bytes;

use self::pack::pack;
use self::unpack::unpack;
use crate::accounts::Account;
use crate::agent::{Actor, Agent};
use crate::call::BlockingCall;
use crate::claim::record_hostname;
use crate::failure::{Context, Result};
use crate::files::{make_dirs, require_dir};
use crate::init::{MOUNT_POINTS, UPPER_LAYER};

/// What an archive stands for, and so what it carries besides content, modes, times and links.
#[derive(Clone, Copy)]
enum Purpose<'a> {
    /// Files that pass to or from a user, and belong to that user once unpacked.
    Transfer(&'a Account),
    /// A faithful copy: owners, extended attributes and devices too.
    Copy,
    /// An overlay's upper layer: a copy, and deletions as well.
    Changes,
}

impl Purpose<'_> {
    fn is_faithful(self) -> bool {
        !matches!(self, Self::Transfer(_))
    }

    fn is_changes(self) -> bool {
        matches!(self, Self::Changes)
    }
}

/// An error that keeps its cause's number, and says at which file it arose.
#[derive(Debug)]
struct Fault {
    name: String,
    cause: io::Error,
}

impl Fault {
    fn at(name: &Path) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self {
            name: format!("'{}'", name.display()),
            cause,
        }
    }
}

impl From<io::Error> for Fault {
    fn from(cause: io::Error) -> Self {
        let name = "the archive".into();
        Self { name, cause }
    }
}

fn report(outcome: std::result::Result<(), Fault>, verb: &str) -> Result<()> {
    outcome.or_else(|fault| Err(fault.cause).context(format_args!("{verb} {}", fault.name)))
}

/// The places where the agent has mounted something, by their names in a layer.
fn mount_points() -> impl Iterator<Item = &'static Path> {
    MOUNT_POINTS
        .iter()
        .map(|path| Path::new(path.trim_start_matches('/')))
}

pub fn read(actor: &Actor, request: ReadArchive, call: &mut BlockingCall) -> Result<()> {
    let dir = actor.paths.resolve(&request.path)?;
    require_dir(&dir)?;
    send(&dir, Purpose::Transfer(&actor.account), call)
}

pub fn write(actor: &Actor, request: WriteArchive, call: &mut BlockingCall) -> Result<()> {
    let dir = actor.paths.resolve(&request.path)?;
    make_dirs(&dir, &actor.account)?;
    report(
        unpack(call, &dir, Purpose::Transfer(&actor.account)),
        "unpack",
    )
}

pub fn export_changes(call: &mut BlockingCall) -> Result<()> {
    send(Path::new(UPPER_LAYER), Purpose::Changes, Lively(call))
}

pub fn import_changes(agent: &Agent, call: &mut BlockingCall) -> Result<()> {
    report(unpack(call, Path::new("/"), Purpose::Changes), "import")?;
    // The files name the sandbox that they came from, and the root that it trusted.
    let hostname = &agent.claim().hostname;
    if !hostname.is_empty() {
        let _ = record_hostname(hostname);
    }
    agent.trust.reinstall()
}

/// Sends an empty frame at each flush, which tells the host that the export is still under way.
struct Lively<'a>(&'a mut BlockingCall);

impl Write for Lively<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        let sign = self.0.queue(Body::Data(Bytes::new()));
        sign.map_err(io::Error::other)?;
        self.0.flush()
    }
}

fn send(dir: &Path, purpose: Purpose, call: impl Write) -> Result<()> {
    let mut frames = BufWriter::with_capacity(CHUNK_BYTES, call);
    report(pack(dir, Path::new(""), purpose, &mut frames), "pack")?;
    frames.flush().context("send the archive")
}

/// Copies a file or a tree to a path that does not exist yet.
pub fn copy(actor: &Actor, source: &Path, destination: &Path) -> io::Result<()> {
    let purpose = match actor.claim.root_denied {
        true => Purpose::Transfer(&actor.account),
        false => Purpose::Copy,
    };
    let parent = destination.parent().unwrap_or(destination);
    let name = Path::new(destination.file_name().unwrap_or_default());
    let (reader, writer) = io::pipe()?;
    thread::scope(|scope| {
        // A new thread has the rights of the one that starts it.
        let packing = move || pack(source, name, purpose, writer);
        let packer = thread::Builder::new().spawn_scoped(scope, packing)?;
        let unpacked = unpack(reader, parent, purpose);
        let packed = packer
            .join()
            .map_err(|_| io::Error::other("packing failed"))?;
        match packed {
            Err(fault) if fault.cause.kind() != io::ErrorKind::BrokenPipe => Err(fault.cause),
            _ => unpacked.map_err(|fault| fault.cause),
        }
    })
}
