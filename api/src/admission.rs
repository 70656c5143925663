//! Letting a caller in, and ending their call if their credential ends before it does.
//!
//! Every front end admits its callers here, so no route has to think of revocation.

use std::cell::Cell;
use std::io;
use std::pin::Pin;
use std::task::{Context, Poll};

use axum::body::Body;
use axum::extract::{Request, State};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use berth_model::Caller;
use berth_scheduler::{Error, Scheduler};
use bytes::Bytes;
use futures::FutureExt;
use futures::future::{BoxFuture, Shared};
use http::header::CONTENT_TYPE;
use http::{HeaderMap, HeaderName};
use http_body::{Frame, SizeHint};
use tokio::sync::oneshot;

use crate::public::{ApiError, ErrorCode};

const TEAM_HEADER: HeaderName = HeaderName::from_static("berth-team");

tokio::task_local! {
    /// Takes the caller of the request that this task serves.
    static WATCHER: Cell<Option<oneshot::Sender<Caller>>>;
}

type Withdrawn = Shared<BoxFuture<'static, ()>>;

/// The team that the caller chose, if any.
pub(crate) fn chosen_team(headers: &HeaderMap) -> Option<String> {
    let name = headers.get(TEAM_HEADER)?.as_bytes();
    Some(String::from_utf8_lossy(name).into_owned())
}

/// Admits the holder of a key or a person's token.
pub(crate) async fn admit_token(
    scheduler: &Scheduler,
    token: &str,
    headers: &HeaderMap,
) -> Result<Caller, Error> {
    let team = chosen_team(headers);
    admit(
        scheduler,
        scheduler.authenticate_in(token, team.as_deref()).await?,
    )
    .await
}

pub(crate) async fn admit(scheduler: &Scheduler, caller: Caller) -> Result<Caller, Error> {
    scheduler.throttle(&caller).await?;
    if let Ok(Some(watcher)) = WATCHER.try_with(Cell::take) {
        watcher.send(caller.clone()).ok();
    }
    Ok(caller)
}

/// Serves a request for as long as whoever its route admits keeps their rights. An upgraded
/// connection outlives this, and must await [`Scheduler::withdrawn`] itself.
pub(crate) async fn watch(
    State(scheduler): State<Scheduler>,
    request: Request,
    next: Next,
) -> Response {
    let (watcher, admitted) = oneshot::channel();
    let withdrawn = async move {
        match admitted.await {
            Ok(caller) => scheduler.withdrawn(&caller).await,
            Err(_) => std::future::pending().await,
        }
    };
    let withdrawn = withdrawn.boxed().shared();
    // A client that stops reading can still type, so what it sends is cut off too.
    let request = request.map(|body| Watched::body(body, withdrawn.clone(), false));
    let response = tokio::select! {
        biased;
        response = WATCHER.scope(Cell::new(Some(watcher)), next.run(request)) => response,
        () = withdrawn.clone() => return refusal().into_response(),
    };
    let content_type = response.headers().get(CONTENT_TYPE);
    let is_grpc = content_type.is_some_and(|kind| kind.as_bytes().starts_with(b"application/grpc"));
    response.map(|body| Watched::body(body, withdrawn, is_grpc))
}

pub(crate) fn refusal() -> ApiError {
    let message = "the credential was revoked, expired or lost a permission during the call";
    ApiError::new(ErrorCode::Unauthenticated, message)
}

struct Watched {
    /// `None` once it has been cut off.
    rest: Option<Body>,
    withdrawn: Withdrawn,
    /// gRPC can say why a stream ends. Plain HTTP can only break off.
    ends_with_status: bool,
}

impl Watched {
    fn body(body: Body, withdrawn: Withdrawn, ends_with_status: bool) -> Body {
        Body::new(Self {
            rest: Some(body),
            withdrawn,
            ends_with_status,
        })
    }
}

impl http_body::Body for Watched {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, axum::Error>>> {
        let this = self.get_mut();
        let Some(rest) = &mut this.rest else {
            return Poll::Ready(None);
        };
        if this.withdrawn.poll_unpin(context).is_pending() {
            return Pin::new(rest).poll_frame(context);
        }
        this.rest = None;
        let mut trailers = HeaderMap::new();
        let status = tonic::Status::from(refusal());
        if this.ends_with_status && status.add_header(&mut trailers).is_ok() {
            return Poll::Ready(Some(Ok(Frame::trailers(trailers))));
        }
        Poll::Ready(Some(Err(axum::Error::new(io::Error::other(refusal())))))
    }

    fn is_end_stream(&self) -> bool {
        self.rest.as_ref().is_none_or(Body::is_end_stream)
    }

    fn size_hint(&self) -> SizeHint {
        (self.rest.as_ref()).map_or(SizeHint::with_exact(0), Body::size_hint)
    }
}
