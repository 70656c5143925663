//! The request stream of `WriteFile` and `WriteArchive`.

use std::io;
use std::time::Duration;

use berth_proto::public::write_request::Message;
use berth_proto::public::{WriteOpen, WriteRequest};
use bytes::Bytes;
use futures::{Stream, stream};
use tonic::Streaming;

use super::{FIRST_MESSAGE_WAIT, message_within};
use crate::public::{ApiError, Result};

const MAX_SILENCE: Duration = Duration::from_secs(300);

/// A cancelled stream looks like one that has ended, so only `finish` makes the content whole.
pub(super) async fn split(
    mut requests: Streaming<WriteRequest>,
) -> Result<(WriteOpen, impl Stream<Item = io::Result<Bytes>>)> {
    let first = message_within(FIRST_MESSAGE_WAIT, &mut requests).await?;
    let Some(Message::Open(open)) = first.and_then(|request| request.message) else {
        return Err(ApiError::invalid("the first message must be `open`"));
    };
    let content = stream::try_unfold(requests, |mut requests| async move {
        let request = message_within(MAX_SILENCE, &mut requests).await;
        match request
            .map_err(io::Error::other)?
            .and_then(|request| request.message)
        {
            Some(Message::Data(bytes)) => Ok(Some((bytes, requests))),
            Some(Message::Finish(_)) => Ok(None),
            _ => Err(io::Error::other("expected `data` or `finish`")),
        }
    });
    Ok((open, content))
}
