//! All that commands print: JSON, tables and lines.
//!
//! Names, paths and logs come from sandboxes and from other users, so nothing printed here can
//! carry a control character to the terminal.

use std::fmt::{self, Write as _};
use std::io::{self, Write};

use anyhow::{Context, Result};
use serde::Serialize;

/// The reader of our output has gone, as `head` does. The command ends without a word.
#[derive(Debug)]
pub struct ClosedPipe;

impl ClosedPipe {
    /// What a shell shows for a program that SIGPIPE ended.
    pub const EXIT_STATUS: u8 = 141;
}

impl fmt::Display for ClosedPipe {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("the output was closed")
    }
}

impl std::error::Error for ClosedPipe {}

/// Prints as `--json` asks.
#[derive(Clone, Copy)]
pub struct Output {
    json: bool,
}

impl Output {
    pub fn new(json: bool) -> Self {
        Self { json }
    }

    pub fn is_json(self) -> bool {
        self.json
    }

    /// One value on one line: as JSON, or as `text`.
    pub fn item(self, value: &impl Serialize, text: impl AsRef<str>) -> Result<()> {
        match self.json {
            true => write_json(value),
            false => write_bytes(format!("{}\n", printable(text.as_ref())).as_bytes()),
        }
    }

    /// A list: as a bare JSON array, or as plain `lines`.
    pub fn lines(
        self,
        items: &[impl Serialize],
        lines: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Result<()> {
        match self.json {
            true => write_json(&items),
            false => lines.into_iter().try_for_each(|line| self.item(&(), line)),
        }
    }

    /// A list: as a bare JSON array, or as a table with a row of `cells` for each item.
    pub fn table<T: Serialize, const COLUMNS: usize>(
        self,
        items: &[T],
        headings: [&str; COLUMNS],
        cells: impl Fn(&T) -> [String; COLUMNS],
    ) -> Result<()> {
        match self.json {
            true => write_json(&items),
            false => write_bytes(align(headings, items.iter().map(cells)).as_bytes()),
        }
    }
}

/// Prints an error and its causes as one line.
pub fn report(error: &anyhow::Error) {
    note(&format!("{error:#}"));
}

/// Tells the user something on standard error, apart from the command's result.
pub fn note(text: &str) {
    // With standard error closed there is nobody left to tell.
    let _ = writeln!(io::stderr(), "berth: {}", printable(text));
}

/// Writes to standard output unchanged.
pub fn write_bytes(bytes: &[u8]) -> Result<()> {
    write_to(io::stdout().lock(), bytes)
}

pub fn write_to(mut stream: impl Write, bytes: &[u8]) -> Result<()> {
    match stream.write_all(bytes).and_then(|()| stream.flush()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Err(ClosedPipe.into()),
        written => written.context("cannot write the output"),
    }
}

/// Shows as text whatever a terminal would act on.
pub fn printable(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for character in text.chars() {
        match steers_terminal(character) {
            true => shown.extend(character.escape_default()),
            false => shown.push(character),
        }
    }
    shown
}

/// Control characters, and the marks that break a line or reorder the text around them.
fn steers_terminal(character: char) -> bool {
    character.is_control()
        || matches!(
            character,
            '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}'
        )
}

fn write_json(value: &impl Serialize) -> Result<()> {
    write_bytes(json_line(value)?.as_bytes())
}

fn json_line(value: &impl Serialize) -> Result<String> {
    let mut line = String::new();
    // JSON itself escapes only the first 32 control characters.
    for character in serde_json::to_string(value)?.chars() {
        match steers_terminal(character) {
            true => write!(line, "\\u{:04x}", u32::from(character))?,
            false => line.push(character),
        }
    }
    line.push('\n');
    Ok(line)
}

fn align<const COLUMNS: usize>(
    headings: [&str; COLUMNS],
    rows: impl Iterator<Item = [String; COLUMNS]>,
) -> String {
    let rows: Vec<[String; COLUMNS]> = std::iter::once(headings.map(String::from))
        .chain(rows.map(|row| row.map(|cell| printable(&cell))))
        .collect();
    let widths: [usize; COLUMNS] = std::array::from_fn(|column| {
        let lengths = rows.iter().map(|row| row[column].chars().count());
        lengths.max().unwrap_or(0)
    });
    let mut table = String::new();
    for row in &rows {
        for (cell, width) in row.iter().zip(widths) {
            table.push_str(cell);
            table.push_str(&" ".repeat(width - cell.chars().count() + 2));
        }
        table.truncate(table.trim_end_matches(' ').len());
        table.push('\n');
    }
    table
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOSTILE: &str = "é\x1b[2J\u{9b}\u{202e}\n";

    #[test]
    fn a_table_shows_escapes_as_text_and_stays_aligned() {
        let rows = [[HOSTILE, "1"], ["b", "2"]].map(|row| row.map(String::from));
        let expected = [
            r"NAME                        N",
            r"é\u{1b}[2J\u{9b}\u{202e}\n  1",
            r"b                           2",
        ];
        let table = align(["NAME", "N"], rows.into_iter());
        assert_eq!(table.lines().collect::<Vec<_>>(), expected);
    }

    #[test]
    fn json_keeps_its_meaning_without_any_control_character() {
        let line = json_line(&HOSTILE).unwrap();
        assert!(!line.trim_end().contains(steers_terminal));
        assert_eq!(serde_json::from_str::<String>(&line).unwrap(), HOSTILE);
    }
}
