//! What MCP servers send, and the rules on their tools.

use berth_model::mcp::check_tool_name;
use berth_model::policy::{Action, TeamPolicy};
use berth_scheduler::fuzz::{Events, Heard, challenge_parameter};
use bytes::Bytes;
use serde_json::value::RawValue;

use crate::input::{in_one_piece, pieces, text, texts};

/// Events are the same however the stream is cut, and what is passed on is one JSON value.
pub fn events(input: &[u8]) -> Option<()> {
    let events = read_events(in_one_piece(input));
    assert_eq!(read_events(pieces(input)), events);
    let responses = events.iter().filter_map(|event| {
        Some(match Heard::parse(event, "mine") {
            Heard::Answer(answer) => answer.into_response(&1.into()),
            Heard::Question(response) => response,
            Heard::Other => return None,
        })
    });
    let responses = Vec::from_iter(responses);
    for response in &responses {
        serde_json::from_str::<&RawValue>(response).expect("a response is JSON");
    }
    (!responses.is_empty()).then_some(())
}

fn read_events(pieces: Vec<Bytes>) -> Vec<Vec<u8>> {
    let (mut events, mut read) = (Events::default(), Vec::new());
    for piece in pieces {
        events.lines.feed(&piece);
        read.extend(std::iter::from_fn(|| events.take().ok()?));
    }
    read
}

/// A `WWW-Authenticate` header. A value is one that follows its name there.
pub fn challenge(input: &[u8]) -> Option<()> {
    let header = text(input)?;
    let value = challenge_parameter(header, "scope")?;
    let spellings = [format!("scope={value}"), format!("scope=\"{value}")];
    assert!(spellings.iter().any(|spelling| header.contains(spelling)));
    Some(())
}

/// A pattern in a `deny` rule, and a tool's name. The rule holds when a slow matcher says so.
pub fn tool_rule(input: &[u8]) -> Option<()> {
    let [pattern, tool] = texts(input)?;
    check_tool_name(tool).ok()?;
    // As a TOML string, whatever it holds.
    let written = toml::Value::from(pattern);
    let file = format!("[[mcp.rules]]\nserver = 's'\ntool = {written}\naction = 'deny'");
    let decision = TeamPolicy::parse(&file).ok()?.decide_tool("s", tool);
    assert_eq!(decision.action == Action::Deny, fits(pattern.trim(), tool));
    Some(())
}

/// Tracks every start of the name that the pattern so far can stand for.
fn fits(pattern: &str, name: &str) -> bool {
    let ends = pattern.bytes().fold(vec![0], |ends: Vec<usize>, wanted| {
        if wanted == b'*' {
            let earliest = ends.first().into_iter();
            return earliest.flat_map(|end| *end..=name.len()).collect();
        }
        let is_next = |end: &usize| {
            let next = name.as_bytes().get(*end);
            next.is_some_and(|byte| byte.eq_ignore_ascii_case(&wanted))
        };
        let continued = ends.into_iter().filter(is_next);
        continued.map(|end| end + 1).collect()
    });
    ends.contains(&name.len())
}
