//! Rows as lines of a file. Guests choose much of their text, so no line can act on a spreadsheet
//! or a terminal.

use std::fmt::Write;

use chrono::SecondsFormat;
use serde::Deserialize;

use super::AuditRow;

/// What goes beyond 32,767 characters, Excel spills into a cell of its own.
const MAX_CELL_BYTES: usize = 32_000;
const FORMULA_STARTS: [char; 4] = ['=', '+', '-', '@'];

#[derive(Clone, Copy, Default, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Format {
    #[default]
    Jsonl,
    Csv,
}

impl Format {
    pub fn content_type(self) -> &'static str {
        match self {
            Self::Jsonl => "application/jsonl",
            Self::Csv => "text/csv",
        }
    }

    pub fn heading(self) -> &'static str {
        match self {
            Self::Jsonl => "",
            Self::Csv => "seq,time,kind,actor,sandbox,outcome,detail\r\n",
        }
    }

    pub fn line(self, row: &AuditRow) -> String {
        match self {
            Self::Jsonl => escape(&serde_json::json!(row).to_string()) + "\n",
            Self::Csv => {
                let texts = [
                    &row.time.to_rfc3339_opts(SecondsFormat::Micros, true),
                    &row.kind,
                    &row.actor,
                    row.sandbox.as_deref().unwrap_or_default(),
                    &row.outcome,
                    &row.detail.to_string(),
                ];
                format!("{},{}\r\n", row.seq, texts.map(cell).join(","))
            }
        }
    }
}

pub(crate) fn cell(text: &str) -> String {
    let mut text = escape(text);
    if text.len() > MAX_CELL_BYTES {
        text.truncate(MAX_CELL_BYTES);
        text.push_str("...[cut]");
    }
    let guard = if starts_formula(&text) { "'" } else { "" };
    format!("\"{guard}{}\"", text.replace('"', "\"\""))
}

fn starts_formula(text: &str) -> bool {
    text.trim_start_matches(' ').starts_with(FORMULA_STARTS)
}

/// Leaves printable ASCII, which reads the same in every encoding, and keeps the meaning of JSON.
fn escape(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for (index, character) in text.char_indices() {
        // Where cells are split at semicolons, quotes do not protect what follows one.
        let opens_formula = character == ';' && starts_formula(&text[index + 1..]);
        if matches!(character, ' '..='~') && !opens_formula {
            escaped.push(character);
            continue;
        }
        for unit in character.encode_utf16(&mut [0; 2]) {
            write!(escaped, "\\u{unit:04x}").ok();
        }
    }
    escaped
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn no_cell_is_a_formula_or_breaks_its_line() {
        for (text, expected) in [
            ("=1+1", r#""'=1+1""#),
            (" @SUM(A1)", r#""' @SUM(A1)""#),
            ("\t-2", r#""\u0009-2""#),
            ("a\r\n+b", r#""a\u000d\u000a+b""#),
            ("a; =b; c", r#""a\u003b =b; c""#),
            ("\",=1", r#"""",=1""#),
        ] {
            assert_eq!(cell(text), expected);
        }
        assert!(cell(&"é".repeat(MAX_CELL_BYTES)).len() < 32_767);
    }

    #[test]
    fn escaped_json_means_the_same() {
        let detail = json!({ "args": ["é😀\u{9b}\u{202e}", "x;=1", "\\;-"] });
        let escaped = escape(&detail.to_string());
        assert!(escaped.is_ascii());
        assert_eq!(serde_json::from_str::<Value>(&escaped).unwrap(), detail);
    }
}
