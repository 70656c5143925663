//! What a build is to do, whether a Dockerfile or a client's own steps said it.

use berth_model::{Isolation, limits};

use super::Word;
use crate::Error;

const MAX_STEPS: usize = 512;
/// In one `ENV` or `ARG`.
pub(super) const MAX_ASSIGNMENTS: usize = 256;
const MAX_BASE_BYTES: usize = 512;

pub struct Recipe {
    pub base: Base,
    /// For the base image's registry. It is never stored.
    pub login: Option<Login>,
    pub dialect: Dialect,
    pub steps: Vec<Step>,
    /// A program and its arguments. It is still running in every sandbox of the template.
    pub start: Option<Vec<String>>,
    /// Run until it succeeds, before the template is captured.
    pub ready: Option<Vec<String>>,
    /// Runs every step, cached or not.
    pub force: bool,
    /// For the build, for the template's sandboxes, and for templates that are built upon it.
    pub min_isolation: Option<Isolation>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Base {
    Template(String),
    Image(String),
    /// The team's template of that name, if there is one.
    TemplateOrImage(String),
}

#[derive(Clone, Default)]
pub struct Login {
    pub username: String,
    pub password: String,
}

/// Who runs a step, and where, until the recipe says.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dialect {
    /// As the image says, or else root, in `/`.
    Dockerfile,
    /// The default user, at home. Naming a user that does not exist makes it.
    Steps,
}

#[derive(Clone, Debug)]
pub struct Step {
    /// As the log shows it.
    pub text: String,
    /// In the Dockerfile.
    pub line: Option<usize>,
    pub action: Action,
    /// Runs this step and those after it, cached or not.
    pub force: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Action {
    Run {
        argv: Vec<String>,
        user: Option<String>,
    },
    Copy(Transfer),
    Env(Vec<(String, Word)>),
    /// Variables for the build alone.
    Arg(Vec<(String, Word)>),
    Workdir(Word),
    User(Word),
    /// Means nothing to a sandbox, and the log says so.
    Nothing,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Transfer {
    /// The digest of the uploaded archive.
    pub archive: Option<String>,
    pub sources: Vec<Source>,
    pub destination: Word,
    /// `None` means the step's user.
    pub owner: Option<Word>,
    /// In octal.
    pub mode: Option<Word>,
    /// For `ADD`, with which Docker would unpack them.
    pub refuses_archives: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Source {
    /// A path or a wildcard, read as Docker reads it.
    Pattern(Word),
    /// The whole archive, which its uploader filled with what this pattern matched.
    Matched(String),
    Inline {
        name: String,
        content: Word,
    },
}

impl Base {
    pub fn name(&self) -> &str {
        let (Self::Template(name) | Self::Image(name) | Self::TemplateOrImage(name)) = self;
        name
    }
}

impl Recipe {
    /// Runs a command as E2B's clients do.
    pub fn login_shell(command: String) -> Vec<String> {
        vec!["/bin/bash".into(), "-l".into(), "-c".into(), command]
    }

    pub(super) fn check(&self) -> Result<(), Error> {
        limits::check_label("the base's name", self.base.name(), MAX_BASE_BYTES)?;
        for step in &self.steps {
            if let Action::Env(pairs) | Action::Arg(pairs) = &step.action {
                limits::check_count("a step's variables", pairs.len(), MAX_ASSIGNMENTS)?;
            }
        }
        Ok(limits::check_count("steps", self.steps.len(), MAX_STEPS)?)
    }
}
