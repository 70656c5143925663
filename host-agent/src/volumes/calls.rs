//! The host's end of the `Volume` call.

use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::time::Duration;

use berth_model::limits::quoted;
use berth_model::volume::VolumeId;
use berth_proto::guest::{End, Ready};
use berth_proto::host::volume_input::Input;
use berth_proto::host::volume_open::Call;
use berth_proto::host::volume_output::Output;
use berth_proto::host::{VolumeInput, VolumeOpen, VolumeOutput};
use bytes::Bytes;
use cap_std::fs::Dir;
use tokio::runtime::Handle;
use tokio::sync::{Semaphore, mpsc};
use tokio::task::spawn_blocking;
use tokio::time::timeout;
use tonic::{Code, Status, Streaming};

use super::{CALLS_AT_ONCE_PER_TEAM, Held, Images, VolumeError, Volumes, content};
use crate::host::Host;
use crate::lock;

const QUEUED_OUTPUTS: usize = 4;
const TURN_WAIT: Duration = Duration::from_secs(60);
/// A transfer whose other end does nothing for this long gives up its thread.
const MAX_SILENCE: Duration = Duration::from_secs(300);

type Outputs = mpsc::Sender<Result<VolumeOutput, Status>>;

pub async fn answer(
    host: Arc<Host>,
    mut inputs: Streaming<VolumeInput>,
) -> Result<mpsc::Receiver<Result<VolumeOutput, Status>>, Status> {
    let malformed = || Status::invalid_argument("a volume call must open with a volume and a call");
    let Some(Input::Open(VolumeOpen {
        volume,
        team,
        path,
        call: Some(call),
    })) = inputs.message().await?.and_then(|first| first.input)
    else {
        return Err(malformed());
    };
    let id = volume.parse().map_err(|_| malformed())?;
    let (outputs, receiver) = mpsc::channel(QUEUED_OUTPUTS);
    tokio::spawn(async move {
        let last = match host.volumes.begin(id, &call).await {
            Err(VolumeError::HeldBy(holder)) => Ok(Output::HeldBy(holder.to_string())),
            Err(error) => Err(error.into()),
            Ok(held) => {
                send(&outputs, Ok(Output::Ready(Ready {}))).await;
                let peer = Peer {
                    inputs,
                    outputs: outputs.clone(),
                    runtime: Handle::current(),
                    images: host.volumes.images.clone(),
                };
                let outcome = match held {
                    Some(held) => host.volumes.serve(held, team, path, call, peer).await,
                    None => Ok(()),
                };
                outcome.map(|()| Output::End(End {}))
            }
        };
        send(&outputs, last).await;
    });
    Ok(receiver)
}

/// Gives whether the caller took it.
async fn send(outputs: &Outputs, output: Result<Output, Status>) -> bool {
    let output = output.map(|output| VolumeOutput {
        output: Some(output),
    });
    outputs.send_timeout(output, MAX_SILENCE).await.is_ok()
}

impl Volumes {
    /// Carries out a call on the image, or gives the mount for a call on the content.
    async fn begin(&self, id: VolumeId, call: &Call) -> Result<Option<Arc<Held>>, VolumeError> {
        match *call {
            Call::Format(format) => {
                self.on_images(move |images| images.format(id, format.size_mib))
                    .await?;
            }
            Call::Hold(_) => drop(self.hold(id).await?),
            Call::Release(_) => {
                self.let_go(|held, _| held == id).await;
                self.on_images(move |images| images.check_free(id)).await?;
            }
            Call::Destroy(_) => {
                self.let_go(|held, _| held == id).await;
                self.on_images(move |images| images.destroy(id)).await?;
            }
            _ => return self.hold(id).await.map(Some),
        }
        Ok(None)
    }

    async fn serve(
        &self,
        held: Arc<Held>,
        team: String,
        path: String,
        call: Call,
        mut peer: Peer,
    ) -> Result<(), Status> {
        let new = || Arc::new(Semaphore::new(CALLS_AT_ONCE_PER_TEAM));
        let team_calls = lock(&self.team_calls)
            .entry(team)
            .or_insert_with(new)
            .clone();
        let turns = async {
            let own = team_calls.acquire().await;
            (own, self.calls.acquire().await)
        };
        let busy = |_| Status::unavailable("too many calls on volumes are under way; try again");
        let _turns = timeout(TURN_WAIT, turns).await.map_err(busy)?;
        let work = spawn_blocking(move || {
            let root = held.mount.try_clone().map(Dir::from);
            root.and_then(|root| content::carry_out(&root, &path, call, &mut peer))
                .map_err(|error| explain(&path, &error))
        });
        let lost = |_| Status::internal("the volume call's task failed");
        work.await.map_err(lost)?
    }
}

fn explain(path: &str, error: &io::Error) -> Status {
    let (code, cause) = match error.kind() {
        ErrorKind::NotFound => (Code::NotFound, "was not found"),
        ErrorKind::AlreadyExists => (Code::AlreadyExists, "already exists"),
        ErrorKind::IsADirectory => (Code::AlreadyExists, "is a directory"),
        ErrorKind::NotADirectory => (Code::NotFound, "needs a directory where there is a file"),
        ErrorKind::DirectoryNotEmpty => (Code::AlreadyExists, "is still being written to"),
        // The host is root, so only cap-std refuses it anything.
        ErrorKind::PermissionDenied => (Code::PermissionDenied, "leads outside the volume"),
        ErrorKind::StorageFull | ErrorKind::FileTooLarge => {
            (Code::OutOfRange, "does not fit: the volume is full")
        }
        ErrorKind::QuotaExceeded => return Status::out_of_range(error.to_string()),
        kind => {
            let is_callers = matches!(kind, ErrorKind::InvalidInput | ErrorKind::InvalidFilename)
                || error.raw_os_error() == Some(libc::ELOOP);
            let code = match is_callers {
                true => Code::InvalidArgument,
                false => Code::Unavailable,
            };
            return Status::new(code, format!("{}: {error}", quoted(path)));
        }
    };
    Status::new(code, format!("{} {cause}", quoted(path)))
}

/// The caller, for code that blocks.
pub struct Peer {
    inputs: Streaming<VolumeInput>,
    outputs: Outputs,
    runtime: Handle,
    images: Arc<Images>,
}

impl Peer {
    pub fn send(&self, output: Output) -> io::Result<()> {
        match self.runtime.block_on(send(&self.outputs, Ok(output))) {
            true => Ok(()),
            false => Err(ErrorKind::BrokenPipe.into()),
        }
    }

    /// Gives `None` only at the caller's `end`, so that a cut upload is never taken for whole.
    pub fn receive(&mut self) -> io::Result<Option<Bytes>> {
        let next = async { timeout(MAX_SILENCE, self.inputs.message()).await };
        let input = self.runtime.block_on(next)?.map_err(io::Error::other)?;
        match input.and_then(|input| input.input) {
            Some(Input::Data(data)) => match self.images.check_room() {
                Ok(()) => Ok(Some(data)),
                Err(error) => Err(io::Error::new(ErrorKind::QuotaExceeded, error)),
            },
            Some(Input::End(_)) => Ok(None),
            _ => Err(ErrorKind::UnexpectedEof.into()),
        }
    }
}

impl io::Write for &Peer {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.send(Output::Data(Bytes::copy_from_slice(bytes)))?;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
