//! The command allowlist. It is a speed bump and not a boundary: it sees only what a caller
//! starts, and an allowed program can start any other.

const SHELLS: [&str; 4] = ["bash", "sh", "dash", "zsh"];
/// Where a listed name may also be written with its folder.
const SYSTEM_FOLDERS: [&str; 5] = ["/bin", "/sbin", "/usr/bin", "/usr/sbin", "/usr/local/bin"];
/// Shell words that start no program.
const HARMLESS_BUILTINS: [&str; 5] = ["cd", "exit", "export", "false", "true"];

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum CommandRefused {
    #[error("{0:?} is not on the team's command allowlist")]
    Unlisted(String),
    #[error("the team's command allowlist cannot tell what a script with {0} would run")]
    Unreadable(&'static str),
}

pub(super) fn check(
    allowed: &[String],
    program: &str,
    arguments: &[String],
) -> Result<(), CommandRefused> {
    let name = match program.rsplit_once('/') {
        Some((folder, name)) if SYSTEM_FOLDERS.contains(&folder) => name,
        _ => program,
    };
    // E2B wraps every command as `bash -l -c SCRIPT`, so listing a shell must not allow them all.
    if let Some(script) = script_of(arguments).filter(|_| SHELLS.contains(&name)) {
        return split_commands(script)?.iter().try_for_each(|words| {
            let start = words.iter().position(|word| !is_assignment(word));
            match words[start.unwrap_or(words.len())..].split_first() {
                Some((program, _)) if HARMLESS_BUILTINS.contains(&program.as_str()) => Ok(()),
                Some((program, arguments)) => check(allowed, program, arguments),
                None => Ok(()),
            }
        });
    }
    if allowed
        .iter()
        .any(|entry| entry == name || entry == program)
    {
        return Ok(());
    }
    Err(CommandRefused::Unlisted(program.to_owned()))
}

fn script_of(arguments: &[String]) -> Option<&str> {
    let is_option = |word: &&String| word.starts_with('-');
    let options = arguments.iter().take_while(is_option);
    let takes_script = |option: &String| !option.starts_with("--") && option.contains('c');
    let script = arguments.get(options.clone().count())?;
    options.into_iter().any(takes_script).then_some(script)
}

fn is_assignment(word: &str) -> bool {
    word.split_once('=').is_some_and(|(name, _)| {
        name.starts_with(|c: char| c.is_ascii_alphabetic() || c == '_')
            && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
    })
}

/// The words of each simple command, without their quotes.
fn split_commands(script: &str) -> Result<Vec<Vec<String>>, CommandRefused> {
    let mut commands = Vec::new();
    let mut words = Vec::new();
    let mut word = String::new();
    let mut quote = None;
    let mut previous = ' ';
    let mut characters = script.chars().chain(['\n']).peekable();
    while let Some(character) = characters.next() {
        let next = characters.peek().copied();
        match (quote, character, next) {
            (Some(open), _, _) if open == character => quote = None,
            (Some('\''), _, _) => word.push(character),
            (_, '\\', _) => word.extend(characters.next().filter(|escaped| *escaped != '\n')),
            (_, '`', _) | (_, '$', Some('(')) => {
                return Err(CommandRefused::Unreadable("command substitution"));
            }
            (Some(_), _, _) => word.push(character),
            (None, '$', Some('\'')) => return Err(CommandRefused::Unreadable("$'...' quoting")),
            (None, '<', Some('<')) => return Err(CommandRefused::Unreadable("a here-document")),
            (None, '\'' | '"', _) => quote = Some(character),
            (None, '#', _) if word.is_empty() && !matches!(previous, '\'' | '"') => {
                while characters.next_if(|skipped| *skipped != '\n').is_some() {}
            }
            // Part of `2>&1` or `&>file`.
            (None, '&', _) if matches!(previous, '<' | '>') || next == Some('>') => {
                word.push(character)
            }
            (None, ' ' | '\t' | '\n' | ';' | '&' | '|' | '(' | ')', _) => {
                words.extend(Some(std::mem::take(&mut word)).filter(|word| !word.is_empty()));
                if !matches!(character, ' ' | '\t') {
                    commands.push(std::mem::take(&mut words));
                }
            }
            (None, _, _) => word.push(character),
        }
        previous = character;
    }
    if quote.is_some() || !word.is_empty() || !words.is_empty() {
        return Err(CommandRefused::Unreadable("an unfinished quote or line"));
    }
    Ok(commands)
}
