//! Reads a Dockerfile as a recipe. Whatever a build could not honour is refused with its line.

mod lines;
#[cfg(test)]
mod tests;

use std::collections::HashSet;

use berth_model::Pairs;
use berth_model::limits::{check_count, check_variables, quoted};

use self::lines::{Document, Instruction, first_word, words};
use super::recipe::MAX_ASSIGNMENTS;
use super::uploads::check_digest;
use super::{Action, Base, Dialect, Recipe, Source, Step, Transfer, Word};
use crate::Error;

/// Runs its argument as a script with a `#!` line.
const SCRIPT_RUNNER: &str = r#"f=$(mktemp) && printf %s "$1" > "$f" && chmod +x "$f" && "$f"
status=$?; rm -f "$f"; exit $status"#;

/// These keep a short file from making a huge recipe, as each `RUN` holds a copy of the shell and
/// each `ARG` one of its value.
const MAX_INSTRUCTIONS: usize = 1024;
const MAX_SHELL_BYTES: usize = 4096;

/// A cause, without its line.
type Read<T> = Result<T, String>;

impl Recipe {
    /// `context` is the digest of the uploaded folder, and `arguments` are values for `ARG`.
    pub fn from_dockerfile(
        text: &str,
        context: Option<&str>,
        arguments: &Pairs,
    ) -> Result<Self, Error> {
        let at = |(line, cause)| Error::invalid(format!("Dockerfile line {line}: {cause}"));
        let (instructions, escape) = lines::split(text).map_err(at)?;
        check_count("the Dockerfile", instructions.len(), MAX_INSTRUCTIONS)?;
        check_variables(arguments)?;
        context.map(check_digest).transpose()?;
        let mut reader = Reader {
            escape,
            context,
            arguments,
            global: platform_arguments(),
            shell: vec!["/bin/sh".into(), "-c".into()],
            base: None,
            steps: Vec::new(),
            entrypoint: Vec::new(),
            command: Vec::new(),
            health_check: None,
        };
        for instruction in &instructions {
            let read = reader.read(instruction);
            read.map_err(|cause| at((instruction.line, cause)))?;
        }
        let no_base = || Error::invalid("the Dockerfile has no FROM");
        let start = [reader.entrypoint, reader.command].concat();
        Ok(Self {
            base: reader.base.ok_or_else(no_base)?,
            login: None,
            dialect: Dialect::Dockerfile,
            steps: reader.steps,
            start: Some(start).filter(|argv| !argv.is_empty()),
            ready: reader.health_check,
            force: false,
            min_isolation: None,
        })
    }
}

fn platform_arguments() -> Pairs {
    let architecture = match std::env::consts::ARCH {
        "x86_64" => "amd64",
        "aarch64" => "arm64",
        other => other,
    };
    let mut arguments = Pairs::new();
    for side in ["BUILD", "TARGET"] {
        arguments.insert(format!("{side}OS"), "linux".into());
        arguments.insert(format!("{side}ARCH"), architecture.into());
        arguments.insert(format!("{side}PLATFORM"), format!("linux/{architecture}"));
    }
    arguments
}

struct Reader<'a> {
    escape: char,
    context: Option<&'a str>,
    arguments: &'a Pairs,
    /// Those before `FROM`.
    global: Pairs,
    shell: Vec<String>,
    base: Option<Base>,
    steps: Vec<Step>,
    entrypoint: Vec<String>,
    command: Vec<String>,
    health_check: Option<Vec<String>>,
}

impl Reader<'_> {
    fn read(&mut self, instruction: &Instruction) -> Read<()> {
        let (keyword, text) = (instruction.keyword.as_str(), instruction.arguments.as_str());
        let action = match keyword {
            "FROM" => return self.set_base(text),
            "ARG" if self.base.is_none() => {
                for (name, value) in self.declared(text)? {
                    self.global.insert(name, value.expand(&self.global)?);
                    check_variables(&self.global).map_err(|error| error.to_string())?;
                }
                return Ok(());
            }
            _ if self.base.is_none() => {
                return Err(format!("{} comes before FROM", quoted(keyword)));
            }
            _ if text.is_empty() => return Err(format!("{} needs an argument", quoted(keyword))),
            "ARG" => Action::Arg(self.declared(text)?),
            "ENV" => Action::Env(self.assignments(text)?),
            "WORKDIR" => Action::Workdir(self.word(text)?),
            "USER" => Action::User(self.word(text)?),
            "RUN" => self.run(text, &instruction.documents)?,
            "COPY" | "ADD" => Action::Copy(self.transfer(instruction)?),
            "LABEL" | "MAINTAINER" | "EXPOSE" | "VOLUME" | "STOPSIGNAL" => Action::Nothing,
            _ => return self.configure(keyword, text),
        };
        self.steps.push(Step {
            text: format!("{keyword} {text}"),
            line: Some(instruction.line),
            action,
            force: false,
        });
        Ok(())
    }

    /// Takes an instruction that is no step.
    fn configure(&mut self, keyword: &str, text: &str) -> Read<()> {
        match keyword {
            "CMD" => self.command = self.argv(text),
            "ENTRYPOINT" => self.entrypoint = self.argv(text),
            "SHELL" if text.len() > MAX_SHELL_BYTES => {
                return Err(format!("SHELL is over {MAX_SHELL_BYTES} bytes long"));
            }
            "SHELL" => {
                let shell = json_list(text).filter(|shell| !shell.is_empty());
                self.shell = shell.ok_or(r#"write it as SHELL ["/bin/bash", "-c"]"#)?;
            }
            "HEALTHCHECK" => {
                let (kind, command) = first_word(flags(text).1);
                self.health_check = match kind.to_ascii_uppercase().as_str() {
                    "NONE" => None,
                    "CMD" => Some(self.argv(command)),
                    _ => return Err("HEALTHCHECK takes CMD or NONE".into()),
                };
            }
            _ => return Err(format!("{} is not supported", quoted(keyword))),
        }
        Ok(())
    }

    fn set_base(&mut self, text: &str) -> Read<()> {
        if self.base.is_some() {
            return Err("a second FROM (a multi-stage build) is not supported".into());
        }
        let (flags, text) = flags(text);
        for (name, value) in flags {
            let value = self.word(value)?.expand(&self.global)?;
            if name != "platform" || platform_arguments().get("TARGETPLATFORM") != Some(&value) {
                return Err(format!("FROM --{name}={value} is not supported"));
            }
        }
        let name = match words(text, self.escape)[..] {
            [name] => name,
            [name, keyword, _] if keyword.eq_ignore_ascii_case("as") => name,
            _ => return Err("write it as FROM NAME or FROM NAME AS STAGE".into()),
        };
        let name = self.word(name)?.expand(&self.global)?;
        match name.as_str() {
            "" => return Err("the name after FROM is empty".into()),
            "scratch" => {
                return Err("FROM scratch is not supported: a sandbox needs a shell".into());
            }
            _ => self.base = Some(Base::TemplateOrImage(name)),
        }
        Ok(())
    }

    fn word(&self, text: &str) -> Read<Word> {
        Word::parse(text, self.escape)
    }

    /// The arguments that get a value: from the caller, their default, or an `ARG` before `FROM`.
    fn declared(&self, text: &str) -> Read<Vec<(String, Word)>> {
        let (words, mut names) = (words(text, self.escape), HashSet::new());
        check_count("ARG", words.len(), MAX_ASSIGNMENTS).map_err(|error| error.to_string())?;
        let mut values = Vec::new();
        for word in words {
            let (name, default) = word.split_once('=').unzip();
            let name = name.unwrap_or(word);
            if !names.insert(name) {
                return Err(format!("ARG names {} twice", quoted(name)));
            }
            let value = match (self.arguments.get(name), default) {
                (Some(given), _) => Some(Word::literal(given)),
                (None, Some(default)) => Some(self.word(default)?),
                (None, None) => self.global.get(name).map(Word::literal),
            };
            values.extend(value.map(|value| (name.to_owned(), value)));
        }
        Ok(values)
    }

    fn assignments(&self, text: &str) -> Read<Vec<(String, Word)>> {
        let (first, rest) = first_word(text);
        if !first.contains('=') && !rest.is_empty() {
            return Ok(vec![(first.to_owned(), self.word(rest)?)]);
        }
        let assignment = |word: &str| match word.split_once('=') {
            Some((name, value)) => Ok((name.replace(['"', '\''], ""), self.word(value)?)),
            None => Err(format!("{} is not of the form NAME=VALUE", quoted(word))),
        };
        let words = words(text, self.escape);
        words.into_iter().map(assignment).collect()
    }

    fn argv(&self, text: &str) -> Vec<String> {
        json_list(text).unwrap_or_else(|| self.in_shell(text))
    }

    fn in_shell(&self, script: &str) -> Vec<String> {
        [&self.shell[..], &[script.to_owned()]].concat()
    }

    fn run(&self, text: &str, documents: &[Document]) -> Read<Action> {
        let (flags, text) = flags(text);
        if let Some((name, _)) = flags.first() {
            return Err(format!("RUN --{name} is not supported"));
        }
        let is_all = words(text.trim_start_matches('<'), self.escape).len() == 1;
        let argv = match documents {
            [] => self.argv(text),
            [script] if is_all && script.content.starts_with("#!") => {
                let argv = ["/bin/sh", "-c", SCRIPT_RUNNER, "sh", &script.content];
                argv.map(String::from).into()
            }
            [script] if is_all => self.in_shell(&script.content),
            _ => {
                let mut script = format!("{text}\n");
                for document in documents {
                    script.push_str(&format!("{}{}\n", document.content, document.name));
                }
                self.in_shell(&script)
            }
        };
        Ok(Action::Run { argv, user: None })
    }

    fn transfer(&self, instruction: &Instruction) -> Read<Transfer> {
        let keyword = &instruction.keyword;
        let (flags, text) = flags(&instruction.arguments);
        let (mut owner, mut mode) = (Word::literal("root"), None);
        for (name, value) in flags {
            match name {
                "chown" => owner = self.word(value)?,
                "chmod" => mode = Some(self.word(value)?),
                // It changes how Docker caches, not what is built.
                "link" => {}
                _ => return Err(format!("{keyword} --{name} is not supported")),
            }
        }
        let mut paths = json_list(text).unwrap_or_else(|| {
            let words = words(text, self.escape).into_iter();
            words.map(String::from).collect()
        });
        let destination = paths.pop().filter(|_| !paths.is_empty());
        let destination =
            destination.ok_or(format!("{keyword} needs a source and a destination"))?;
        let mut documents = instruction.documents.iter();
        let mut sources = Vec::new();
        for path in &paths {
            if keyword == "ADD" && (path.contains("://") || path.starts_with("git@")) {
                return Err("ADD of an address is not supported; fetch it with RUN".into());
            }
            sources.push(match path.starts_with("<<").then(|| documents.next()) {
                Some(Some(document)) => inline(document)?,
                _ => Source::Pattern(self.word(path)?),
            });
        }
        Ok(Transfer {
            archive: self.context.map(String::from),
            sources,
            destination: self.word(&destination)?,
            owner: Some(owner),
            mode,
            refuses_archives: keyword == "ADD",
        })
    }
}

fn inline(document: &Document) -> Read<Source> {
    let content = match document.expands {
        true => Word::interpolated(&document.content)?,
        false => Word::literal(&document.content),
    };
    let name = document.name.clone();
    Ok(Source::Inline { name, content })
}

fn json_list(text: &str) -> Option<Vec<String>> {
    serde_json::from_str(text).ok()
}

/// The leading `--name=value` words, and the rest.
fn flags(mut text: &str) -> (Vec<(&str, &str)>, &str) {
    let mut flags = Vec::new();
    while let Some(rest) = text.strip_prefix("--") {
        let (flag, rest) = first_word(rest);
        flags.push(flag.split_once('=').unwrap_or((flag, "")));
        text = rest;
    }
    (flags, text)
}
