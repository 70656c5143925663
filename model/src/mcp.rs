//! The MCP servers that a team has registered, and the limits on what passes to and from them.

use std::time::Duration;

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::limits::{self, LimitError, check_count, check_label, check_text, quoted, require};
use crate::policy::{HeaderTemplate, NetworkRequest, Piece, header_may_hold_secret};
use crate::volume::MountRequest;
use crate::{Access, Pairs};

/// The name at which a guest's gateway answers for its servers.
pub const GUEST_HOST: &str = "mcp.berth.internal";
pub const MAX_NAME_BYTES: usize = 32;
pub const MAX_TOOL_NAME_BYTES: usize = 128;
pub const MAX_PER_TEAM: u32 = 100;
pub const MAX_PER_SANDBOX: usize = 16;
pub const MAX_REQUEST_BYTES: usize = 1 << 20;
pub const MAX_ANSWER_BYTES: usize = 8 << 20;
/// For a server to be free, to start and to answer, each.
pub const SERVER_WAIT: Duration = Duration::from_secs(300);
const MAX_COMMAND_BYTES: usize = 64 << 10;
const MAX_HEADERS: usize = 16;
const MAX_HEADER_BYTES: usize = 1024;
/// Berth sets these itself.
const PROTOCOL_HEADERS: [&str; 4] = [
    "accept",
    "content-type",
    "mcp-protocol-version",
    "mcp-session-id",
];

crate::uuid_id!(ServerId, "MCP server");

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Server {
    /// Changes when a name is registered again.
    pub id: ServerId,
    /// In lower case.
    pub name: String,
    pub transport: Transport,
    /// The person whose OAuth grant it is used with.
    pub authorized_by: Option<String>,
    /// `None` for a built-in server.
    pub created_at: Option<DateTime<Utc>>,
}

/// Stored as JSON, so a new field needs a default.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Transport {
    Stdio(Program),
    Remote(Remote),
}

/// Each sandbox that calls it gets a run of its own, so that no two can talk through it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Program {
    pub command: Vec<String>,
    pub env: Pairs,
    /// Runs in the sandbox that calls it, and not in one of its own.
    pub in_caller: bool,
    /// `None` means `base`. With `in_caller`, only an inspection starts from it.
    pub template: Option<String>,
    /// All that its sandbox may reach.
    pub allow_out: Vec<String>,
    pub secrets: Vec<String>,
    pub volumes: Vec<MountRequest>,
    pub memory_mib: Option<u32>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Remote {
    pub url: String,
    /// Values may name secrets, as header rules do.
    pub headers: Pairs,
}

impl Server {
    /// Every team has these, unless it registers the same name.
    pub fn built_in() -> [Self; 1] {
        let browser = Program {
            command: vec!["mcp-browser".to_owned()],
            in_caller: true,
            template: Some("desktop".to_owned()),
            ..Program::default()
        };
        [Self {
            id: ServerId(Uuid::from_u128(1)),
            name: "browser".to_owned(),
            transport: Transport::Stdio(browser),
            authorized_by: None,
            created_at: None,
        }]
    }
}

impl Program {
    /// What its own sandbox asks for.
    pub fn access(&self) -> Access {
        Access {
            network: NetworkRequest {
                allow_internet_access: Some(false),
                allow_out: self.allow_out.clone(),
                ..NetworkRequest::default()
            },
            secrets: self.secrets.clone(),
            ..Access::default()
        }
    }

    pub fn check(&self) -> Result<(), LimitError> {
        let program = self.command.first().map_or("", String::as_str);
        check_label("the server's program", program, MAX_COMMAND_BYTES)?;
        let command = self.command.join(" ");
        check_text("the server's command", &command, MAX_COMMAND_BYTES)?;
        limits::check_variables(&self.env)?;
        if let Some(template) = &self.template {
            check_label("the template", template, limits::MAX_TEMPLATE_NAME_BYTES)?;
        }
        if let Some(memory) = self.memory_mib {
            limits::check_range("the memory in MiB", memory, limits::MEMORY_MIB)?;
        }
        let asks_for_nothing = self.allow_out.is_empty()
            && self.secrets.is_empty()
            && self.volumes.is_empty()
            && self.memory_mib.is_none();
        require(
            !self.in_caller || asks_for_nothing,
            "a server that runs in its caller's sandbox",
            "has no hosts, secrets, volumes or memory of its own",
        )
    }
}

impl Remote {
    /// The URL is for whoever dials it to judge.
    pub fn check(&self) -> Result<(), LimitError> {
        check_count("the list of headers", self.headers.len(), MAX_HEADERS)?;
        for (name, value) in &self.headers {
            let (what, name) = (format!("the header {}", quoted(name)), name.to_lowercase());
            check_label(&what, &name, MAX_HEADER_BYTES)?;
            check_text(&what, value, MAX_HEADER_BYTES)?;
            let is_free = header_may_hold_secret(&name) && !PROTOCOL_HEADERS.contains(&&*name);
            require(is_free, &what, "cannot be set")?;
            let template = HeaderTemplate(value.clone());
            let pieces = template.pieces().unwrap_or_default();
            let is_token = |piece: &Piece| matches!(piece, Piece::IdentityToken(_));
            require(
                !pieces.is_empty() && !pieces.iter().any(is_token),
                &what,
                "may refer only to secrets, as ${e2b.secrets.NAME}",
            )?;
            let is_secret = |piece: &Piece| matches!(piece, Piece::Secret(_));
            require(
                name != "authorization" || pieces.iter().any(is_secret),
                &what,
                "would show its credential to the whole team; store that as a secret, and write \
                 ${e2b.secrets.NAME}",
            )?;
        }
        Ok(())
    }
}

/// Gives the name in lower case.
pub fn check_name(name: &str) -> Result<String, LimitError> {
    let what = format!("the MCP server's name {}", quoted(name));
    check_label(&what, name, MAX_NAME_BYTES)?;
    let allowed = |letter: char| letter.is_ascii_alphanumeric() || "_-".contains(letter);
    require(
        name.starts_with(|first: char| first.is_ascii_alphanumeric()) && name.chars().all(allowed),
        &what,
        "must start with a letter or digit and hold only ASCII letters, digits, '_' and '-'",
    )?;
    Ok(name.to_ascii_lowercase())
}

/// A server might trim or normalise any other name into one that a rule forbids.
pub fn check_tool_name(name: &str) -> Result<(), LimitError> {
    let what = format!("the tool's name {}", quoted(name));
    check_label(&what, name, MAX_TOOL_NAME_BYTES)?;
    let rule = "must hold only ASCII letters, digits, '_', '-', '.' and '/'";
    require(name.chars().all(is_tool_letter), &what, rule)
}

pub(crate) fn is_tool_letter(letter: char) -> bool {
    letter.is_ascii_alphanumeric() || "_-./".contains(letter)
}

/// A tool's name where several servers answer as one. E2B's gateway spells it so.
pub fn qualify(server: &str, tool: &str) -> String {
    format!("{server}-{tool}")
}

/// Reads what [`qualify`] wrote. Of the servers that fit, the one with the longest name is meant.
pub fn unqualify<'a>(servers: &'a [String], name: &'a str) -> Option<(&'a str, &'a str)> {
    let split = |server: &'a String| {
        let tool = name.strip_prefix(server.as_str())?.strip_prefix('-')?;
        Some((server.as_str(), tool))
    };
    let fitting = servers.iter().filter_map(split);
    fitting.max_by_key(|(server, _)| server.len())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_qualified_name_belongs_to_the_longest_server_that_fits() {
        let servers = ["git".to_owned(), "git-lab".to_owned()];
        let owner = |name| unqualify(&servers, name);
        assert_eq!(owner("git-git_log"), Some(("git", "git_log")));
        assert_eq!(owner("git-lab-issues"), Some(("git-lab", "issues")));
        assert_eq!(owner("github-issues"), None);
    }

    #[test]
    fn a_tool_cannot_be_named_in_a_second_way() {
        assert!(check_tool_name("repo/read_file.v2").is_ok());
        for name in ["", "write_file ", "write_file\0", "ｗrite_file", "a\nb"] {
            assert!(check_tool_name(name).is_err(), "{name:?}");
        }
    }

    #[test]
    fn a_header_names_its_credential_and_leaves_the_protocol_alone() {
        let check = |name: &str, value: &str| {
            let headers = [(name.to_owned(), value.to_owned())].into();
            let url = String::new();
            Remote { url, headers }.check()
        };
        assert_eq!(check("Authorization", "Bearer ${e2b.secrets.KEY}"), Ok(()));
        assert_eq!(check("X-Region", "eu"), Ok(()));
        for (name, value) in [
            ("Authorization", "Bearer hunter2"),
            ("Host", "other"),
            ("Mcp-Session-Id", "a"),
            ("X-Key", "${e2b.secrets.KEY"),
            ("X-Key", "${e2b.identity.tokens.a}"),
        ] {
            let refusal = check(name, value).unwrap_err().to_string();
            assert!(!refusal.contains("hunter2"), "{refusal}");
        }
    }
}
