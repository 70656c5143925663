//! JSON-RPC as MCP uses it. What a server answers stays text, since a tree of it could be many
//! times larger.

use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};

/// The protocol's revisions that begin with `initialize`, the newest first.
pub const VERSIONS: [&str; 4] = ["2025-11-25", "2025-06-18", "2025-03-26", "2024-11-05"];
pub const INVALID_REQUEST: i32 = -32600;
pub const METHOD_NOT_FOUND: i32 = -32601;
pub const SERVER_ERROR: i32 = -32000;

/// In JSON that is parsed, where three bytes of text can take hundreds of memory.
pub const MAX_VALUES: usize = 20_000;

/// What a response holds beside its ID.
#[derive(Debug)]
pub enum Answer {
    Result(Box<RawValue>),
    Error(Box<RawValue>),
}

impl Answer {
    pub fn result(result: &Value) -> Self {
        Self::Result(raw(result))
    }

    pub fn error(code: i32, message: &str) -> Self {
        Self::Error(raw(&json!({ "code": code, "message": message })))
    }

    /// For a request of the other side's that has no more to it than its method.
    pub fn to_trivial(method: &str) -> Self {
        match method {
            "ping" => Self::result(&json!({})),
            _ => Self::error(METHOD_NOT_FOUND, "Berth carries only tools"),
        }
    }

    pub fn json(&self) -> &str {
        let (Self::Result(raw) | Self::Error(raw)) = self;
        raw.get()
    }

    pub fn is_failure(&self) -> bool {
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Flag {
            is_error: bool,
        }
        let flag = serde_json::from_str::<Flag>(self.json());
        matches!(self, Self::Error(_)) || flag.is_ok_and(|flag| flag.is_error)
    }

    pub fn into_response(self, id: &Value) -> String {
        let member = match self {
            Self::Result(_) => "result",
            Self::Error(_) => "error",
        };
        let json = self.json();
        format!(r#"{{"jsonrpc":"2.0","id":{id},"{member}":{json}}}"#)
    }
}

fn raw(value: &Value) -> Box<RawValue> {
    serde_json::value::to_raw_value(value).unwrap_or_default()
}

pub fn read_id(id: &RawValue) -> Option<Value> {
    const MAX_ID_BYTES: usize = 256;
    let short = Some(id.get()).filter(|id| id.len() <= MAX_ID_BYTES)?;
    serde_json::from_str(short).ok()
}

/// A message from a server.
#[derive(Debug)]
pub enum Heard {
    Answer(Answer),
    /// It asked something, and this is the response that it is owed.
    Question(String),
    /// A notification, the answer to an earlier request, or no message at all.
    Other,
}

#[derive(Deserialize)]
struct Message<'a> {
    #[serde(borrow)]
    id: Option<&'a RawValue>,
    method: Option<String>,
    result: Option<Box<RawValue>>,
    error: Option<Box<RawValue>>,
}

impl Heard {
    pub fn parse(json: &[u8], awaited: &str) -> Self {
        let Ok(message) = serde_json::from_slice::<Message>(json) else {
            return Self::Other;
        };
        let Some(id) = message.id.and_then(read_id) else {
            return Self::Other;
        };
        match (message.method, message.result, message.error) {
            (Some(method), ..) => Self::Question(Answer::to_trivial(&method).into_response(&id)),
            _ if id != awaited => Self::Other,
            (_, _, Some(error)) => Self::Answer(Answer::Error(error)),
            (_, Some(result), _) => Self::Answer(Answer::Result(result)),
            _ => Self::Other,
        }
    }
}

/// A message to a server.
pub struct Request {
    /// Random, so that no answer to an abandoned request, of any replica, can pass for this one's.
    pub id: String,
    pub json: String,
}

impl Request {
    pub fn new(method: &str, params: &Value) -> Self {
        let id = uuid::Uuid::new_v4().to_string();
        let json = json!({ "jsonrpc": "2.0", "id": id, "method": method, "params": params });
        let json = json.to_string();
        Self { id, json }
    }

    pub fn initialize() -> Self {
        let params = json!({
            "protocolVersion": VERSIONS[0],
            "capabilities": {},
            "clientInfo": implementation(),
        });
        Self::new("initialize", &params)
    }
}

pub fn notification(method: &str, params: &Value) -> String {
    json!({ "jsonrpc": "2.0", "method": method, "params": params }).to_string()
}

pub fn implementation() -> Value {
    json!({ "name": "berth", "version": env!("CARGO_PKG_VERSION") })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_awaited_answer_is_taken_and_a_server_cannot_ask_for_a_model() {
        let hear = |json: &str| Heard::parse(json.as_bytes(), "mine");
        let Heard::Answer(answer) = hear(r#"{"id":"mine","result":{"isError":true}}"#) else {
            panic!("the answer was missed");
        };
        assert!(answer.is_failure());
        let Heard::Question(response) = hear(r#"{"id":"mine","method":"sampling/createMessage"}"#)
        else {
            panic!("the question was missed");
        };
        assert!(response.contains("-32601"), "{response}");
        for other in [
            r#"{"id":"earlier","result":{}}"#,
            r#"{"method":"notifications/message"}"#,
            r#"{"id":"mine"}"#,
            "Listening on stdio",
        ] {
            assert!(matches!(hear(other), Heard::Other), "{other}");
        }
    }
}
