//! Makes one call to any front end, and gives its outcome as an HTTP status.

use std::collections::BTreeMap;

use http_body_util::BodyExt;
use tonic::Code;

use super::routes::{ENVD, GRPC};
use super::world::World;

pub type Header = (&'static str, String);

pub struct Answer {
    pub status: u16,
    pub body: String,
}

impl World {
    pub async fn call(&self, method: &str, target: &str, body: &str, headers: &[Header]) -> Answer {
        let path = target.trim_start_matches(ENVD);
        let url = format!("{}{path}", self.server.url());
        let mut request = match method {
            GRPC => (self.http2.post(url).body(frame(body)))
                .header("content-type", "application/grpc")
                .header("te", "trailers"),
            _ => (self.http.request(method.parse().unwrap(), url)).body(body.to_owned()),
        };
        if path != target {
            request = request.header("e2b-sandbox-id", &self.objects["sandbox"]);
            request = request.header("e2b-sandbox-port", "49983");
        }
        for (name, value) in headers {
            request = request.header(*name, value);
        }
        let response = http::Response::from(request.send().await.unwrap());
        let (mut head, body) = response.into_parts();
        let body = body.collect().await.unwrap();
        head.headers
            .extend(body.trailers().cloned().unwrap_or_default());
        let mut body = String::from_utf8_lossy(&body.to_bytes()).into_owned();
        let mut status = head.status.as_u16();
        if method == GRPC {
            let outcome = tonic::Status::from_header_map(&head.headers).unwrap();
            body.push_str(outcome.message());
            status = match outcome.code() {
                Code::Ok => 200,
                Code::Unauthenticated => 401,
                Code::PermissionDenied => 403,
                Code::NotFound => 404,
                _ => 400,
            };
        }
        Answer { status, body }
    }
}

/// One gRPC message from a rule's `FIELD=VALUE` pairs.
fn frame(pairs: &str) -> Vec<u8> {
    let pairs = pairs
        .split_whitespace()
        .map(|pair| pair.split_once('=').unwrap());
    let message = encode(pairs.collect());
    let length = u32::try_from(message.len()).unwrap().to_be_bytes();
    [&[0], &length[..], &message].concat()
}

/// Protobuf, for numbers and lengths that fit in a byte's seven bits.
fn encode(pairs: Vec<(&str, &str)>) -> Vec<u8> {
    let tag = |field: &str, wire_type: u8| (field.parse::<u8>().unwrap() << 3) | wire_type;
    let delimited = |field, bytes: &[u8]| {
        let length = i8::try_from(bytes.len()).unwrap().cast_unsigned();
        [&[tag(field, 2), length], bytes].concat()
    };
    let (mut message, mut nested) = (Vec::new(), BTreeMap::<_, Vec<_>>::new());
    for (field, value) in pairs {
        match (field.split_once('.'), value.parse::<i8>()) {
            (Some((outer, inner)), _) => nested.entry(outer).or_default().push((inner, value)),
            (None, Ok(number)) => message.extend([tag(field, 0), number.cast_unsigned()]),
            (None, Err(_)) => message.extend(delimited(field, value.as_bytes())),
        }
    }
    for (field, pairs) in nested {
        message.extend(delimited(field, &encode(pairs)));
    }
    message
}
