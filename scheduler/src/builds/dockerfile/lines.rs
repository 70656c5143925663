//! Cuts a Dockerfile into instructions, each with its continued lines joined and its here-documents.

use berth_model::limits::quoted;

pub struct Instruction {
    pub line: usize,
    /// In upper case.
    pub keyword: String,
    pub arguments: String,
    pub documents: Vec<Document>,
}

pub struct Document {
    pub name: String,
    /// Whether its name was without quotes, so that variables count in it.
    pub expands: bool,
    pub content: String,
}

/// Gives the escape character too. An error comes with its line.
pub fn split(text: &str) -> Result<(Vec<Instruction>, char), (usize, String)> {
    let text = text.trim_start_matches('\u{feff}');
    let escape = escape_character(text)?;
    let mut lines = (1..).zip(text.lines());
    let is_code =
        |(_, text): &(usize, &str)| !matches!(text.trim().chars().next(), None | Some('#'));
    let mut instructions = Vec::new();
    while let Some((line, mut part)) = lines.find(is_code) {
        let mut joined = String::new();
        while let Some(continued) = part.trim_end().strip_suffix(escape) {
            joined.push_str(continued);
            part = lines.find(is_code).map_or("", |(_, next)| next);
        }
        joined.push_str(part);
        let (keyword, arguments) = first_word(joined.trim());
        let keyword = keyword.to_ascii_uppercase();
        let mut documents = Vec::new();
        if matches!(keyword.as_str(), "RUN" | "COPY" | "ADD") {
            for marker in markers(arguments) {
                let rest = lines.by_ref().map(|(_, text)| text);
                documents.push(read_document(marker, rest).map_err(|cause| (line, cause))?);
            }
        }
        instructions.push(Instruction {
            line,
            keyword,
            arguments: arguments.to_owned(),
            documents,
        });
    }
    Ok((instructions, escape))
}

/// Directives are comments of the form `# name=value` that come before all else.
fn escape_character(text: &str) -> Result<char, (usize, String)> {
    let directives = text
        .lines()
        .map_while(|line| line.trim().strip_prefix('#')?.split_once('='));
    let mut escapes = (1..)
        .zip(directives)
        .filter(|(_, (name, _))| name.trim().eq_ignore_ascii_case("escape"));
    match escapes
        .next()
        .map(|(line, (_, value))| (line, value.trim()))
    {
        None | Some((_, "\\")) => Ok('\\'),
        Some((_, "`")) => Ok('`'),
        Some((line, _)) => Err((line, "the escape character must be \\ or `".into())),
    }
}

pub fn first_word(text: &str) -> (&str, &str) {
    let (word, rest) = text.split_once(char::is_whitespace).unwrap_or((text, ""));
    (word, rest.trim_start())
}

/// Cuts at the spaces that are neither quoted nor escaped, and changes nothing else.
pub fn words(text: &str, escape: char) -> Vec<&str> {
    let (mut quote, mut escaped) = (None, false);
    let separates = |character: char| {
        match (character, quote) {
            _ if std::mem::take(&mut escaped) => {}
            _ if Some(character) == quote => quote = None,
            _ if character == escape && quote != Some('\'') => escaped = true,
            ('\'' | '"', None) => quote = Some(character),
            (_, None) => return character.is_whitespace(),
            _ => {}
        }
        false
    };
    let words = text.split(separates);
    words.filter(|word| !word.is_empty()).collect()
}

/// What follows each `<<`.
fn markers(arguments: &str) -> Vec<&str> {
    let mut words = words(arguments, '\\').into_iter().peekable();
    let mut markers = Vec::new();
    while let Some(word) = words.next() {
        let word = word.trim_start_matches(|digit: char| digit.is_ascii_digit());
        // A number after the space would be a shift in the shell's arithmetic.
        let is_name =
            |next: &&str| next.starts_with(|c: char| c.is_uppercase() || "'\"".contains(c));
        match word.strip_prefix("<<") {
            Some("") => markers.extend(words.next_if(is_name)),
            Some(marker) if !marker.contains('<') => markers.push(marker),
            _ => {}
        }
    }
    markers
}

fn read_document<'a>(
    marker: &str,
    lines: impl Iterator<Item = &'a str>,
) -> Result<Document, String> {
    let (indent, written): (&[char], _) = match marker.strip_prefix('-') {
        Some(written) => (&['\t'], written),
        None => (&[], marker),
    };
    let name = written.replace(['\'', '"', '\\'], "");
    let mut content = String::new();
    for line in lines.map(|line| line.trim_start_matches(indent)) {
        if line == name {
            return Ok(Document {
                expands: name == written,
                name,
                content,
            });
        }
        content.extend([line, "\n"]);
    }
    let name = quoted(&name);
    Err(format!("no line {name} ends the here-document"))
}
