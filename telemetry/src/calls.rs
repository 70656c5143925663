//! Carries a request's trace and ID over gRPC, from the control plane to a host.

use std::pin::Pin;
use std::task::{Context, Poll};

use http::{Request, Response};
use tower::{Layer, Service};

use crate::{RequestId, Span, SpanBody, span};

/// A channel whose calls say which request they are part of.
#[derive(Clone, Debug)]
pub struct Traced<C>(pub C);

impl<C: Service<Request<B>>, B> Service<Request<B>> for Traced<C> {
    type Response = C::Response;
    type Error = C::Error;
    type Future = C::Future;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), C::Error>> {
        self.0.poll_ready(context)
    }

    fn call(&mut self, mut request: Request<B>) -> C::Future {
        span::pass_on(request.headers_mut());
        self.0.call(request)
    }
}

/// Gives each call a span. It believes the caller's request ID, so it is for servers that only the
/// control plane can reach.
#[derive(Clone, Copy)]
pub struct TraceCalls;

impl<S> Layer<S> for TraceCalls {
    type Service = Serving<S>;

    fn layer(&self, service: S) -> Serving<S> {
        Serving(service)
    }
}

#[derive(Clone)]
pub struct Serving<S>(S);

impl<S, In, Out> Service<Request<In>> for Serving<S>
where
    S: Service<Request<In>, Response = Response<Out>, Future: Send + 'static>,
{
    type Response = Response<SpanBody<Out>>;
    type Error = S::Error;
    type Future = Pin<Box<dyn Future<Output = Result<Self::Response, S::Error>> + Send>>;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.0.poll_ready(context)
    }

    fn call(&mut self, request: Request<In>) -> Self::Future {
        let id = RequestId::sent_in(request.headers()).unwrap_or_else(RequestId::random);
        let span = Span::serve(request.headers(), id);
        span.rename(request.uri().path().trim_start_matches('/'));
        span.set("rpc.system", "grpc");
        let answer = span.over(self.0.call(request));
        Box::pin(async move {
            let response = answer.await?;
            // A call that succeeds has its status in the trailers.
            let status = response.headers().get("grpc-status");
            if let Some(code) = status.and_then(|code| code.to_str().ok()?.parse::<u8>().ok()) {
                span.fail(code);
            }
            Ok(response.map(|body| span.until_end_of(body)))
        })
    }
}
