//! What every request body gets: a bound on its silences, and a gentle end if it goes unread.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use axum::extract::Request;
use bytes::Bytes;
use http::{Version, header};
use http_body::{Body, Frame, SizeHint};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use tokio::runtime::Handle;
use tokio::time::{Sleep, sleep, timeout};

const MAX_SILENCE: Duration = Duration::from_secs(300);
const LINGER: Duration = Duration::from_secs(5);
/// A stream of RPC messages, such as a terminal's input, may rightly be silent for hours.
const STREAMING_TYPES: [&str; 2] = ["application/grpc", "application/connect+"];

pub(crate) fn bound(request: Request<Incoming>) -> Request {
    let content_type = request.headers().get(header::CONTENT_TYPE);
    let content_type = content_type.map_or(&[][..], |value| value.as_bytes());
    let streams = |prefix: &&str| content_type.starts_with(prefix.as_bytes());
    let may_be_silent = STREAMING_TYPES.iter().any(streams);
    let lingers = request.version() < Version::HTTP_2;
    request.map(|incoming| {
        axum::body::Body::new(Bounded {
            unread: Some(incoming),
            silence: None,
            may_be_silent,
            lingers,
        })
    })
}

struct Bounded {
    unread: Option<Incoming>,
    /// Runs only while somebody waits for the client, not while the client waits for us.
    silence: Option<Pin<Box<Sleep>>>,
    may_be_silent: bool,
    lingers: bool,
}

impl Body for Bounded {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        let Some(unread) = &mut self.unread else {
            return Poll::Ready(None);
        };
        if let Poll::Ready(frame) = Pin::new(unread).poll_frame(context) {
            self.silence = None;
            if frame.is_none() {
                self.unread = None;
            }
            return Poll::Ready(frame.map(|frame| frame.map_err(io::Error::other)));
        }
        if self.may_be_silent {
            return Poll::Pending;
        }
        let silence = (self.silence).get_or_insert_with(|| Box::pin(sleep(MAX_SILENCE)));
        ready!(silence.as_mut().poll(context));
        let message = format!("the client sent nothing for {MAX_SILENCE:?}");
        Poll::Ready(Some(Err(io::Error::new(io::ErrorKind::TimedOut, message))))
    }

    fn is_end_stream(&self) -> bool {
        self.unread.as_ref().is_none_or(Incoming::is_end_stream)
    }

    fn size_hint(&self) -> SizeHint {
        let unread = self.unread.as_ref();
        unread.map_or(SizeHint::with_exact(0), Incoming::size_hint)
    }
}

/// Closing a socket with unread bytes resets it, and the client would lose the error that we sent.
impl Drop for Bounded {
    fn drop(&mut self) {
        if self.lingers
            && !self.is_end_stream()
            && let Some(mut unread) = self.unread.take()
            && let Ok(runtime) = Handle::try_current()
        {
            let discard = async move { while let Some(Ok(_)) = unread.frame().await {} };
            runtime.spawn(async { timeout(LINGER, discard).await });
        }
    }
}
