//! Gathers the values that `secret import` stores. All are checked before the first is sent.

use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};

use super::dotenv;
use crate::commands::input;
use crate::output;

/// Names and values.
type Values = Vec<(String, String)>;

/// A source with a `.` or a `/` in it, or `-`, is a file, since no secret has such a name.
pub fn gather(sources: &[String]) -> Result<Values> {
    let is_file = |source: &&String| source.contains(['.', '/']) || *source == input::STDIN;
    let (files, names): (Vec<&String>, Vec<&String>) = sources.iter().partition(is_file);
    match files.as_slice() {
        [] => names
            .into_iter()
            .map(|name| from_environment(name))
            .collect(),
        [file] => {
            let (text, shown) = (
                input::read_text(Path::new(file))?,
                input::name(Path::new(file)),
            );
            from_file(&text, &names).context(shown)
        }
        _ => bail!("give one file at a time"),
    }
}

fn from_environment(name: &str) -> Result<(String, String)> {
    // The standard error would show the value.
    let value = std::env::var(name).ok().filter(|value| !value.is_empty());
    let value = value
        .with_context(|| format!("the variable {name} is not set; for a file, write ./{name}"))?;
    check(name, &value)?;
    Ok((name.to_owned(), value))
}

/// With no `names`, all that have a value.
fn from_file(text: &str, names: &[&String]) -> Result<Values> {
    let mut entries =
        dotenv::parse(text).map_err(|(line, problem)| anyhow!("line {line}: {problem}"))?;
    for name in names {
        let present = entries
            .iter()
            .any(|entry| entry.name.eq_ignore_ascii_case(name));
        ensure!(present, "there is no {name} in it");
    }
    if !names.is_empty() {
        entries.retain(|entry| {
            names
                .iter()
                .any(|name| entry.name.eq_ignore_ascii_case(name))
        });
    }
    let mut values = Vec::new();
    for dotenv::Entry { line, name, value } in entries {
        let value = value.map_err(|problem| anyhow!("line {line}: {name}: {problem}"))?;
        if value.is_empty() && names.is_empty() {
            output::note(&format!("line {line}: {name} is empty, and was left out"));
            continue;
        }
        check(&name, &value).with_context(|| format!("line {line}"))?;
        values.push((name, value));
    }
    ensure!(!values.is_empty(), "there are no values in it");
    Ok(values)
}

/// The faults that files commonly have. The server has the last word.
fn check(name: &str, value: &str) -> Result<()> {
    ensure!(
        !name.contains('.'),
        "{name} has a dot, which a secret's name cannot"
    );
    ensure!(!value.is_empty(), "{name} is empty");
    ensure!(
        !value.contains(['\n', '\r']),
        "{name} has several lines, so it cannot go into a header; name the ones to import"
    );
    Ok(())
}
