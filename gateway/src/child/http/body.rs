//! The bodies that pass through the gateway. None is buffered here.

use std::convert::Infallible;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http::HeaderMap;
use http_body::{Body, Frame, SizeHint};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{Either, Full};
use hyper::body::Incoming;

use crate::child::mask::Masker;
use crate::child::sandbox::Grant;

/// As it streams from the guest, or as it was held.
pub type RequestBody = Either<Incoming, Full<Bytes>>;
/// The server's, or the gateway's own.
pub type ResponseBody = Either<Masked, UnsyncBoxBody<Bytes, Infallible>>;

/// A server's body with secrets masked. Its request stays subject to updates until it ends.
pub struct Masked {
    body: Incoming,
    masker: Masker,
    /// Waits for the bytes that the masker withheld.
    trailers: Option<HeaderMap>,
    ended: bool,
    _grant: Arc<Grant>,
}

impl Masked {
    pub fn new(body: Incoming, masker: Masker, grant: Arc<Grant>) -> Self {
        Self {
            body,
            masker,
            trailers: None,
            ended: false,
            _grant: grant,
        }
    }
}

impl Body for Masked {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, hyper::Error>>> {
        let this = self.get_mut();
        while !this.ended {
            let frame = ready!(Pin::new(&mut this.body).poll_frame(context)).transpose()?;
            let data = match frame.map(Frame::into_data) {
                Some(Ok(data)) => this.masker.feed(data),
                last => {
                    this.ended = true;
                    this.trailers = last.and_then(|frame| frame.err()?.into_trailers().ok());
                    this.masker.finish()
                }
            };
            if !data.is_empty() {
                return Poll::Ready(Some(Ok(Frame::data(data))));
            }
        }
        Poll::Ready(this.trailers.take().map(|mut trailers| {
            this.masker.headers(&mut trailers);
            Ok(Frame::trailers(trailers))
        }))
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream() && !self.masker.is_withholding() && self.trailers.is_none()
    }

    fn size_hint(&self) -> SizeHint {
        // hyper asks before the first frame, when nothing is withheld yet.
        self.body.size_hint()
    }
}
