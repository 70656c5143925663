//! Reads `.env` files. Where the tools that read them disagree, it asks instead of guessing.
//!
//! No error quotes a line, since that may hold a secret.

use std::fmt;

#[derive(Debug, PartialEq, Eq)]
pub struct Entry {
    pub line: usize,
    pub name: String,
    /// An unclear value matters only if this entry is wanted.
    pub value: Result<String, Problem>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Problem {
    NotAnAssignment,
    UnclosedQuote,
    TextAfterQuote,
    CurlyQuotes,
    Substitution,
    Repeated(usize),
}

impl fmt::Display for Problem {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NotAnAssignment => formatter.write_str("expected NAME=VALUE, or a # comment"),
            Self::UnclosedQuote => formatter.write_str("the quote is never closed"),
            Self::TextAfterQuote => formatter.write_str("there is text after the closing quote"),
            Self::CurlyQuotes => formatter.write_str("the value is in curly quotes; use plain ones"),
            Self::Substitution => formatter.write_str(
                "$ is not expanded here; write the value out, or put it in single quotes to keep the $",
            ),
            Self::Repeated(line) => write!(formatter, "line {line} gives this name another value"),
        }
    }
}

/// Fails with the number of the line from which on nothing can be trusted.
pub fn parse(text: &str) -> Result<Vec<Entry>, (usize, Problem)> {
    let text = text.replace("\r\n", "\n").replace('\r', "\n");
    let mut entries: Vec<Entry> = Vec::new();
    let mut rest = text.as_str();
    loop {
        rest =
            rest.trim_start_matches(|letter: char| letter.is_whitespace() || letter == '\u{feff}');
        if rest.is_empty() {
            return Ok(entries);
        }
        if rest.starts_with('#') {
            rest = split_line(rest).1;
            continue;
        }
        let line = text[..text.len() - rest.len()].matches('\n').count() + 1;
        let (name, after_name) = name(rest).ok_or((line, Problem::NotAnAssignment))?;
        let (value, after_value) = value(after_name).map_err(|problem| (line, problem))?;
        rest = after_value;
        // Secrets' names ignore case, so these two would be one.
        match entries
            .iter_mut()
            .find(|earlier| earlier.name.eq_ignore_ascii_case(name))
        {
            Some(earlier) if earlier.value == value => {}
            Some(earlier) => earlier.value = Err(Problem::Repeated(line)),
            None => entries.push(Entry {
                line,
                name: name.to_owned(),
                value,
            }),
        }
    }
}

fn split_line(text: &str) -> (&str, &str) {
    text.split_once('\n').unwrap_or((text, ""))
}

fn is_blank(letter: char) -> bool {
    letter.is_whitespace() && letter != '\n'
}

fn name(text: &str) -> Option<(&str, &str)> {
    let (name, rest) = text
        .split_once('=')
        .filter(|(name, _)| !name.contains('\n'))?;
    let name = name.trim();
    let exported = name
        .strip_prefix("export")
        .filter(|rest| rest.starts_with(is_blank));
    let name = exported.map_or(name, str::trim_start);
    let known = |letter: char| letter.is_ascii_alphanumeric() || "_-.".contains(letter);
    (!name.is_empty() && name.chars().all(known)).then_some((name, rest))
}

type Value = Result<String, Problem>;

fn value(text: &str) -> Result<(Value, &str), Problem> {
    let trimmed = text.trim_start_matches(is_blank);
    let Some(quote) = trimmed
        .chars()
        .next()
        .filter(|first| "'\"`".contains(*first))
    else {
        let (line, rest) = split_line(text);
        return Ok((unquoted(line), rest));
    };
    let (value, after) = quoted(&trimmed[1..], quote)?;
    let (tail, rest) = split_line(after);
    match without_comment(&format!(" {tail}")).is_empty() {
        true => Ok((value, rest)),
        false => Err(Problem::TextAfterQuote),
    }
}

/// As in a shell, a `#` within a word is part of it.
fn without_comment(line: &str) -> &str {
    let comment = line
        .match_indices('#')
        .find(|(at, _)| line[..*at].ends_with(is_blank));
    line[..comment.map_or(line.len(), |(at, _)| at)].trim()
}

fn unquoted(line: &str) -> Value {
    let value = without_comment(line);
    if value.starts_with(['‘', '“', '„']) {
        return Err(Problem::CurlyQuotes);
    }
    let substitutes = value.split('$').skip(1).any(starts_substitution);
    if substitutes {
        Err(Problem::Substitution)
    } else {
        Ok(value.to_owned())
    }
}

fn starts_substitution(after_dollar: &str) -> bool {
    after_dollar.starts_with(|next: char| next.is_ascii_alphabetic() || "{(_".contains(next))
}

/// Gives the value and what follows its closing quote. Only double quotes know escapes.
fn quoted(text: &str, quote: char) -> Result<(Value, &str), Problem> {
    let (mut value, mut substitutes) = (String::new(), quote == '`');
    let mut letters = text.chars();
    loop {
        match letters.next().ok_or(Problem::UnclosedQuote)? {
            letter if letter == quote => break,
            '\\' if quote == '"' => match letters.next().ok_or(Problem::UnclosedQuote)? {
                'n' => value.push('\n'),
                escaped @ ('"' | '\\' | '$') => value.push(escaped),
                other => value.extend(['\\', other]),
            },
            letter => {
                substitutes |=
                    letter == '$' && quote == '"' && starts_substitution(letters.as_str());
                value.push(letter);
            }
        }
    }
    let value = if substitutes {
        Err(Problem::Substitution)
    } else {
        Ok(value)
    };
    Ok((value, letters.as_str()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_usual_spelling_gives_the_same_value() {
        for text in [
            "KEY=a#b=c",
            "KEY=a#b=c\r\n",
            "# note\rKEY=a#b=c\r",
            "\n  export\tKEY = a#b=c \u{a0} # note\n",
            "KEY='a#b=c'# note",
            "KEY= \"a#b=c\"  \r\n\r\n",
            "KEY=a#b=c\n\u{feff}key=a#b=c",
        ] {
            let entries = parse(text).unwrap();
            let found: Vec<_> = entries
                .iter()
                .map(|entry| (&*entry.name, entry.value.as_deref()))
                .collect();
            assert_eq!(found, [("KEY", Ok("a#b=c"))], "{text:?}");
        }
    }

    #[test]
    fn quotes_decide_what_is_literal() {
        for (text, expected) in [
            (r"A='$HOME\n'", Ok(r"$HOME\n")),
            (r#"A="\$HOME \"x\" C:\dir""#, Ok(r#"$HOME "x" C:\dir"#)),
            ("A=\"one\ntwo\"", Ok("one\ntwo")),
            ("A=cost$5$", Ok("cost$5$")),
            ("A= # nothing yet", Ok("")),
            ("export=1", Ok("1")),
            ("A=${OTHER}", Err(Problem::Substitution)),
            ("A=\"$(cat key)\"", Err(Problem::Substitution)),
            ("A=“abc”", Err(Problem::CurlyQuotes)),
            ("A=1\na=2", Err(Problem::Repeated(2))),
        ] {
            let value = parse(text).unwrap().remove(0).value;
            assert_eq!(value, expected.map(String::from), "{text:?}");
        }
    }

    #[test]
    fn a_broken_line_is_named() {
        for (text, expected) in [
            ("A='x\ny'\r\n\r\nB: 1\nC=2", (4, Problem::NotAnAssignment)),
            ("A=1\nB=\"open\nC=2", (2, Problem::UnclosedQuote)),
            ("A='it's'", (1, Problem::TextAfterQuote)),
        ] {
            assert_eq!(parse(text), Err(expected), "{text:?}");
        }
    }
}
