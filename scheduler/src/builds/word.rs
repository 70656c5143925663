//! Text with variables in it, read as Docker reads it. It is expanded only when its step is reached,
//! since the base sets variables too.

use std::iter::Peekable;
use std::str::Chars;

use berth_model::Pairs;

const MAX_NESTING: usize = 16;
const MAX_EXPANDED_BYTES: usize = 1 << 20;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Word(Vec<Piece>);

#[derive(Clone, Debug, PartialEq, Eq)]
enum Piece {
    Text(String),
    Variable(String, Option<Modifier>),
}

/// The `:-word` of `${NAME:-word}`.
#[derive(Clone, Debug, PartialEq, Eq)]
struct Modifier {
    empty_is_unset: bool,
    sign: char,
    word: Word,
}

impl Word {
    pub fn literal(text: impl Into<String>) -> Self {
        Self(vec![Piece::Text(text.into())])
    }

    /// Text in which variables count, and quotes are characters like any other.
    pub fn interpolated(text: &str) -> Result<Self, String> {
        Lexer::new(text, '\\', false).word(None, 0)
    }

    pub(super) fn parse(text: &str, escape: char) -> Result<Self, String> {
        Lexer::new(text, escape, true).word(None, 0)
    }

    pub(crate) fn expand(&self, variables: &Pairs) -> Result<String, String> {
        let mut text = String::new();
        for piece in &self.0 {
            match piece {
                Piece::Text(part) => text.push_str(part),
                Piece::Variable(name, None) => text.extend(variables.get(name).cloned()),
                Piece::Variable(name, Some(modifier)) => {
                    text.push_str(&modifier.apply(name, variables)?);
                }
            }
            if text.len() > MAX_EXPANDED_BYTES {
                return Err(format!("a value is over {MAX_EXPANDED_BYTES} bytes long"));
            }
        }
        Ok(text)
    }

    fn push(&mut self, character: char) {
        match self.0.last_mut() {
            Some(Piece::Text(text)) => text.push(character),
            _ => self.0.push(Piece::Text(character.into())),
        }
    }
}

impl Modifier {
    fn apply(&self, name: &str, variables: &Pairs) -> Result<String, String> {
        let value = variables.get(name);
        let value = value.filter(|value| !(self.empty_is_unset && value.is_empty()));
        match (self.sign, value) {
            ('-', None) | ('+', Some(_)) => self.word.expand(variables),
            ('?', None) => Err(format!(
                "{name} is not set: {}",
                self.word.expand(variables)?
            )),
            (_, value) => Ok(value.cloned().unwrap_or_default()),
        }
    }
}

struct Lexer<'a> {
    rest: Peekable<Chars<'a>>,
    escape: char,
    has_quotes: bool,
}

impl<'a> Lexer<'a> {
    fn new(text: &'a str, escape: char, has_quotes: bool) -> Self {
        Self {
            rest: text.chars().peekable(),
            escape,
            has_quotes,
        }
    }

    fn word(&mut self, closer: Option<char>, depth: usize) -> Result<Word, String> {
        if depth > MAX_NESTING {
            return Err(format!("variables are nested over {MAX_NESTING} deep"));
        }
        let (mut word, mut quote) = (Word::default(), None);
        while let Some(character) = self.rest.next() {
            match (character, quote) {
                _ if Some(character) == quote => quote = None,
                (_, Some('\'')) => word.push(character),
                (_, None) if Some(character) == closer => return Ok(word),
                ('\'' | '"', None) if self.has_quotes => quote = Some(character),
                ('$', _) => self.variable(&mut word, depth)?,
                _ if character == self.escape => {
                    let escapes_all = self.has_quotes && quote.is_none();
                    let special = [Some('$'), Some(character), quote];
                    let escapes = |next: &char| escapes_all || special.contains(&Some(*next));
                    word.push(self.rest.next_if(escapes).unwrap_or(character));
                }
                _ => word.push(character),
            }
        }
        match quote.or(closer) {
            Some(missing) => Err(format!("a closing {missing} is missing")),
            None => Ok(word),
        }
    }

    fn variable(&mut self, word: &mut Word, depth: usize) -> Result<(), String> {
        let braced = self.rest.next_if_eq(&'{').is_some();
        let in_name = |next: &char| next.is_alphanumeric() || *next == '_';
        let name: String = std::iter::from_fn(|| self.rest.next_if(in_name)).collect();
        if !braced {
            match name.is_empty() {
                true => word.push('$'),
                false => word.0.push(Piece::Variable(name, None)),
            }
            return Ok(());
        }
        let empty_is_unset = self.rest.next_if_eq(&':').is_some();
        let modifier = match self.rest.next() {
            Some('}') if !empty_is_unset => None,
            Some(sign @ ('-' | '+' | '?')) => Some(Modifier {
                empty_is_unset,
                sign,
                word: self.word(Some('}'), depth + 1)?,
            }),
            Some(other) => return Err(format!("{other:?} after ${{{name} is not supported")),
            None => return Err("a closing } is missing".into()),
        };
        word.0.push(Piece::Variable(name, modifier));
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn variables() -> Pairs {
        Pairs::from([("A".into(), "x y".into()), ("EMPTY".into(), String::new())])
    }

    #[test]
    fn quotes_escapes_and_modifiers_are_read_as_docker_reads_them() {
        for (text, expected) in [
            ("$A/${A}b$NONE.", "x y/x yb."),
            (r#"'$A'"$A \" \n"\$A\ b"#, r#"$Ax y " \n$A b"#),
            ("${EMPTY:-d}|${EMPTY-d}|${NONE-${A}}", "d||x y"),
            ("${A:+set}|${EMPTY:+set}|${EMPTY+set}", "set||set"),
            ("5$ $(date)", "5$ $(date)"),
        ] {
            let word = Word::parse(text, '\\').unwrap();
            assert_eq!(word.expand(&variables()).unwrap(), expected);
        }
        let text = Word::interpolated(r#"it's "$A" \$A \n"#).unwrap();
        assert_eq!(text.expand(&variables()).unwrap(), r#"it's "x y" $A \n"#);
    }

    #[test]
    fn what_cannot_be_read_is_named() {
        for (text, cause) in [
            ("'open", "closing '"),
            ("${A", "closing }"),
            ("${A#x}", "'#' after ${A"),
            (&"${A:-".repeat(99), "nested"),
        ] {
            assert!(Word::parse(text, '\\').unwrap_err().contains(cause));
        }
        let required = Word::parse("${NONE:?give it}", '\\').unwrap();
        let error = required.expand(&variables()).unwrap_err();
        assert_eq!(error, "NONE is not set: give it");
    }
}
