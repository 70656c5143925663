//! What the audit trail keeps of a tool call.

use std::time::Instant;

use serde_json::{Value, json};

use super::rpc::Answer;
use super::start_of;
use crate::Error;

/// Longer arguments are recorded in short, with a hash of the whole.
const WHOLE_ARGUMENT_BYTES: usize = 4 << 10;
const SHORTENED_VALUE_BYTES: usize = 512;
const SHORTENED_ARGUMENT_BYTES: usize = 16 << 10;
const RECORDED_REASON_BYTES: usize = 2 << 10;

/// The start of a call's detail. Values are cut one by one, so that a long one hides no other.
pub fn record_of(arguments: &Value) -> Value {
    let whole = arguments.to_string();
    if whole.len() <= WHOLE_ARGUMENT_BYTES {
        return json!({ "arguments": whole });
    }
    let mut fields = Vec::new();
    for (name, value) in arguments.as_object().into_iter().flatten() {
        let (name, value) = (json!(name).to_string(), value.to_string());
        fields.push(format!("{}:{}", shortened(&name), shortened(&value)));
    }
    // The short ones first, since they are what says which file or which account.
    fields.sort_by_key(String::len);
    let short = format!("{{{}}}", fields.join(","));
    json!({
        "arguments": start_of(&short, SHORTENED_ARGUMENT_BYTES),
        "argument_bytes": whole.len(),
        "argument_blake3": blake3::hash(whole.as_bytes()).to_string(),
    })
}

fn shortened(text: &str) -> String {
    match start_of(text, SHORTENED_VALUE_BYTES) {
        start if start.len() < text.len() => format!("{start}…"),
        whole => whole.to_owned(),
    }
}

/// The outcome and the detail of a call's result.
pub fn conclude(
    mut detail: Value,
    began: Instant,
    answer: &Result<Answer, Error>,
) -> (&'static str, Value) {
    detail["milliseconds"] = json!(began.elapsed().as_millis());
    let (field, value) = match answer {
        Ok(answer) => ("bytes", json!(answer.json().len())),
        Err(error) => (
            "reason",
            json!(start_of(&error.message, RECORDED_REASON_BYTES)),
        ),
    };
    detail[field] = value;
    let has_worked = answer.as_ref().is_ok_and(|answer| !answer.is_failure());
    (if has_worked { "ok" } else { "failed" }, detail)
}
