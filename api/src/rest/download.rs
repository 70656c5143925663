//! Exports of any length, sent a page at a time.

use axum::body::Body;
use axum::response::{IntoResponse, Response};
use berth_scheduler::Error;
use futures::{StreamExt, stream};
use http::header::CONTENT_TYPE;

use crate::public::Result;

/// `read` gives the text at a cursor, and the next cursor if there is more.
pub async fn in_pages<Cursor, Reading>(
    content_type: &'static str,
    heading: &str,
    first: Cursor,
    read: impl Fn(Cursor) -> Reading + Send + 'static,
) -> Result<Response>
where
    Cursor: Send + 'static,
    Reading: Future<Output = Result<(String, Option<Cursor>), Error>> + Send + 'static,
{
    // Read ahead, so that a refusal gets a status and not a broken body.
    let (text, next) = read(first).await?;
    let rest = stream::try_unfold(next, move |cursor| {
        let reading = cursor.map(&read);
        async move {
            match reading {
                Some(reading) => reading.await.map(Some),
                None => Ok(None),
            }
        }
    });
    let pages = stream::iter([Ok(heading.to_owned() + &text)]).chain(rest);
    Ok(([(CONTENT_TYPE, content_type)], Body::from_stream(pages)).into_response())
}
