//! Calls into a guest, relayed by its host.

use std::pin::Pin;
use std::task::{Context, Poll};

use berth_model::SandboxId;
use berth_proto::guest::{Frame, Request, request::Call};
use berth_proto::host::{GuestInput, GuestOpen, guest_input::Input};
use futures::stream::{self, BoxStream};
use futures::{Stream, StreamExt, TryStreamExt};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::carriers::Carrier;
use crate::fleet::{self, CALL_WAIT};
use crate::tally::Counted;
use crate::{Error, ErrorKind, Route, Scheduler};

/// Frames that wait for the host before a sender has to.
const QUEUED_FRAMES: usize = 4;
/// A host has the same limit, but forgets a call once it has sent all of it, read or not.
const MAX_OPEN_CALLS: usize = 512;

/// Anybody can connect to a public port, so those connections cannot take the owner's places.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct Holder {
    sandbox: SandboxId,
    is_tunnel: bool,
}

/// An open call. Take it apart to send and receive at once.
pub struct GuestCall {
    pub sender: GuestSender,
    pub frames: GuestFrames,
}

/// Dropping it tells the guest nothing: send `Frame::end()` for that.
#[derive(Clone)]
pub struct GuestSender(mpsc::Sender<Frame>);

impl GuestSender {
    /// Waits while the guest is behind. Fails once the call is over, and the frames say why.
    pub async fn send(&self, frame: Frame) -> Result<(), Error> {
        let over = |_| Error::new(ErrorKind::Unavailable, "the call into the sandbox is over");
        self.0.send(frame).await.map_err(over)
    }
}

/// The guest's frames as it sent them, `end` and `error` included. Dropping it ends the call.
pub struct GuestFrames {
    frames: BoxStream<'static, Result<Frame, Error>>,
    _hang_up: DropGuard,
    _place: Counted<Holder>,
    _carrier: Carrier,
}

impl Stream for GuestFrames {
    type Item = Result<Frame, Error>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.frames.poll_next_unpin(context)
    }
}

impl Scheduler {
    pub async fn guest(
        &self,
        route: &Route,
        actor: &str,
        request: Request,
    ) -> Result<GuestCall, Error> {
        self.along(route, |route| {
            self.open_guest(route, actor, request.clone())
        })
        .await
    }

    fn take_place(&self, route: &Route, request: &Request) -> Result<Counted<Holder>, Error> {
        let is_tunnel = matches!(request.call, Some(Call::Dial(_)));
        let sandbox = route.sandbox.clone();
        let holder = Holder { sandbox, is_tunnel };
        let place = (self.0.guest_calls).add_if(holder, |own, _| own < MAX_OPEN_CALLS);
        place.ok_or_else(|| {
            let what = match is_tunnel {
                true => "connections to its ports",
                false => "calls",
            };
            let message = format!("the sandbox already has {MAX_OPEN_CALLS} open {what}");
            Error::new(ErrorKind::Unavailable, message)
        })
    }

    async fn open_guest(
        &self,
        route: Route,
        actor: &str,
        request: Request,
    ) -> Result<GuestCall, Error> {
        let _place = self.take_place(&route, &request)?;
        let open = Input::Open(GuestOpen {
            sandbox: Some(fleet::reference(&route.sandbox, route.generation)),
            actor: actor.to_owned(),
            request: Some(request),
        });
        let (sender, queue) = mpsc::channel(QUEUED_FRAMES);
        let hung_up = CancellationToken::new();
        let _hang_up = hung_up.clone().drop_guard();
        let input = stream::iter([open])
            .chain(ReceiverStream::new(queue).map(Input::Frame))
            .chain(stream::pending())
            .take_until(hung_up.cancelled_owned())
            .map(|input| GuestInput { input: Some(input) });

        let _carrier = self.carrier(route.host).await?;
        let mut host = _carrier.client();
        let answer = fleet::within(CALL_WAIT, host.guest(input)).await?;
        let scheduler = self.clone();
        let frames = answer.or_else(move |status| {
            let (scheduler, route) = (scheduler.clone(), route.clone());
            async move {
                let moved = "the sandbox was moved during this call; its processes run on";
                let followed = scheduler.follow(&route, status.into()).await;
                Err(followed
                    .err()
                    .unwrap_or_else(|| Error::new(ErrorKind::Unavailable, moved)))
            }
        });
        Ok(GuestCall {
            sender: GuestSender(sender),
            frames: GuestFrames {
                frames: frames.fuse().boxed(),
                _hang_up,
                _place,
                _carrier,
            },
        })
    }
}
