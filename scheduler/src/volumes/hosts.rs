//! Calls about a volume, to whichever host holds it.
//!
//! Nothing here records who that is: it is the host of any running sandbox that mounts it, and
//! otherwise any host can tell from the lock on its image.

use std::time::Duration;

use berth_model::HostId;
use berth_model::volume::{Volume, VolumeId};
use berth_proto::host::volume_input::Input;
use berth_proto::host::volume_open::{Call, Destroy};
use berth_proto::host::volume_output::Output;
use berth_proto::host::{VolumeInput, VolumeOpen, VolumeOutput};
use futures::{StreamExt, stream};
use tokio::sync::mpsc;
use tokio::time::timeout;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Code, Status, Streaming};

use crate::carriers::Carrier;
use crate::fleet::{self, CALL_WAIT};
use crate::{Error, ErrorKind, Scheduler};

/// Long enough to format the largest volume, or to replay its journal.
const READY_WAIT: Duration = Duration::from_secs(120);
/// Hosts that are asked in one call, as the volume moves or they fail.
pub(super) const MAX_HOPS: usize = 4;
const QUEUED_INPUTS: usize = 4;

/// A call that a host has taken. Dropping it hangs up.
pub(super) struct Exchange {
    pub inputs: mpsc::Sender<Input>,
    pub outputs: Outputs,
}

pub(super) struct Outputs {
    stream: Streaming<VolumeOutput>,
    _carrier: Carrier,
}

pub(super) enum Reply {
    Taken(Box<Exchange>),
    HeldBy(HostId),
}

impl Outputs {
    /// Gives `None` only at the host's `end`.
    pub async fn next(&mut self) -> Result<Option<Output>, Error> {
        let message = self.stream.message().await.map_err(refusal)?;
        match message.and_then(|message| message.output) {
            Some(Output::End(_)) => Ok(None),
            Some(output) => Ok(Some(output)),
            None => Err(unavailable("the volume's host cut the call short")),
        }
    }
}

impl Scheduler {
    pub(super) async fn call_host(&self, host: HostId, open: VolumeOpen) -> Result<Reply, Error> {
        let (inputs, queue) = mpsc::channel(QUEUED_INPUTS);
        let all = stream::iter([Input::Open(open)]).chain(ReceiverStream::new(queue));
        let all = all.map(|input| VolumeInput { input: Some(input) });
        let _carrier = self.carrier(host).await?;
        let mut client = _carrier.client();
        let stream = fleet::within(CALL_WAIT, client.volume(all)).await?;
        let mut outputs = Outputs { stream, _carrier };
        let late = |_| unavailable("the volume's host did not answer in time");
        match timeout(READY_WAIT, outputs.next()).await.map_err(late)?? {
            Some(Output::HeldBy(holder)) => {
                Ok(Reply::HeldBy(holder.parse().map_err(Error::internal)?))
            }
            _ => Ok(Reply::Taken(Box::new(Exchange { inputs, outputs }))),
        }
    }

    pub(super) async fn call_holder(
        &self,
        volume: &Volume,
        path: &str,
        call: Call,
    ) -> Result<Exchange, Error> {
        let id = volume.id;
        let open = VolumeOpen {
            team: volume.team.to_string(),
            path: path.to_owned(),
            ..opening(id, call)
        };
        // Every replica starts with the same host, which therefore usually has the volume.
        let mut hosts = self.0.fleet.live_hosts();
        let draining = self.0.fleet.draining();
        hosts.sort_by_key(|host| (!draining.contains(host), host.0.as_u128() ^ id.0.as_u128()));
        // While its host agent restarts, a Firecracker sandbox holds no lock.
        if let Some(host) = self.store().volume_in_use_on(volume.team, id).await? {
            hosts = vec![host];
        }
        let mut failure = unavailable("no host is ready");
        for _ in 0..MAX_HOPS {
            let Some(host) = hosts.pop() else { break };
            match self.call_host(host, open.clone()).await {
                Ok(Reply::Taken(exchange)) => return Ok(*exchange),
                Ok(Reply::HeldBy(holder)) => {
                    failure = unavailable("the volume keeps moving between hosts");
                    hosts.push(holder);
                }
                Err(error) => failure = error,
            }
        }
        Err(failure)
    }

    /// Every host is asked, since to one that cannot see the image it looks deleted already.
    pub(super) async fn destroy_image(&self, id: VolumeId) -> Result<(), Error> {
        let hosts = self.0.fleet.live_hosts();
        if hosts.is_empty() {
            return Err(unavailable("no host is ready"));
        }
        for &host in &hosts {
            let destroy = opening(id, Call::Destroy(Destroy {}));
            if let Reply::HeldBy(holder) = self.call_host(host, destroy).await?
                && !hosts.contains(&holder)
            {
                return Err(unavailable("the volume's host is away"));
            }
        }
        Ok(())
    }

    /// Gives those of `hosts` that did not confirm it.
    pub(super) async fn destroy_remains(&self, id: VolumeId, hosts: Vec<HostId>) -> Vec<HostId> {
        let (live, mut unconfirmed) = (self.0.fleet.live_hosts(), Vec::new());
        for host in hosts {
            let destroy = self.call_host(host, opening(id, Call::Destroy(Destroy {})));
            if !(live.contains(&host) && matches!(destroy.await, Ok(Reply::Taken(_)))) {
                unconfirmed.push(host);
            }
        }
        unconfirmed
    }
}

pub(super) fn opening(id: VolumeId, call: Call) -> VolumeOpen {
    VolumeOpen {
        volume: id.to_string(),
        call: Some(call),
        ..VolumeOpen::default()
    }
}

pub(super) fn unavailable(cause: &str) -> Error {
    Error::new(ErrorKind::Unavailable, format!("{cause}; try again"))
}

fn refusal(status: Status) -> Error {
    match status.code() {
        Code::NotFound => Error::new(ErrorKind::NotFound, status.message()),
        Code::OutOfRange => Error::new(ErrorKind::DiskFull, status.message()),
        _ => status.into(),
    }
}
