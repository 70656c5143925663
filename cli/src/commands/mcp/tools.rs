//! The tools of `mcp serve`. A model reads what they give, so all of it is kept short.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use berth_sdk::{Client, Command, Event, Filter, Input, NewSandbox, Sandbox};
use rmcp::model::{JsonObject, Tool, ToolAnnotations};
use rmcp::schemars::{self, JsonSchema};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::io::{self, AsyncReadExt};

use crate::commands::template::create_once_built;

/// Its value is whoever ran `mcp serve`.
const LABEL: &str = "berth.mcp.serve";
/// Of each stream of a command, its start and its end each get this much.
const KEPT_OUTPUT_BYTES: usize = 16 << 10;
const MAX_READ_BYTES: usize = 64 << 10;
const MAX_LISTED: usize = 200;
const DEFAULT_COMMAND_SECONDS: u64 = 60;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Create {
    /// What to start from. The default has Debian, Python, Node, git and a compiler.
    template: Option<String>,
    /// How long it lives.
    timeout_seconds: Option<u64>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Nothing {}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct InSandbox {
    /// The sandbox's ID.
    sandbox: String,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Exec {
    /// The sandbox's ID.
    sandbox: String,
    /// A script for bash.
    command: String,
    /// The directory to start in.
    cwd: Option<String>,
    /// Then it is killed. The default is 60, or no limit in the background.
    timeout_seconds: Option<u64>,
    /// Leave it running, and discard its output.
    #[serde(default)]
    background: bool,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct AtPath {
    /// The sandbox's ID.
    sandbox: String,
    /// A relative path starts at the user's home.
    path: String,
    /// Where to go on, from the `next_offset` of an earlier answer.
    #[serde(default)]
    offset: usize,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Write {
    /// The sandbox's ID.
    sandbox: String,
    /// A relative path starts at the user's home.
    path: String,
    content: String,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Lifetime {
    /// The sandbox's ID.
    sandbox: String,
    /// From now.
    timeout_seconds: u64,
}

pub fn describe() -> Vec<Tool> {
    fn tool<T: JsonSchema + 'static>(name: &'static str, description: &'static str) -> Tool {
        Tool::new(name, description, JsonObject::new()).with_input_schema::<T>()
    }
    let reading = |tool: Tool| tool.annotate(ToolAnnotations::new().read_only(true));
    vec![
        tool::<Create>("create_sandbox", "Create a sandbox, and give its ID."),
        reading(tool::<Nothing>(
            "list_sandboxes",
            "List the sandboxes that you can use.",
        )),
        tool::<Exec>("exec", "Run a shell command. Long output loses its middle."),
        reading(tool::<AtPath>(
            "read_file",
            "Read up to 64 KiB of a text file.",
        )),
        tool::<Write>(
            "write_file",
            "Write a text file, making missing directories.",
        ),
        reading(tool::<AtPath>(
            "list_files",
            "List up to 200 entries of a directory.",
        )),
        reading(tool::<InSandbox>(
            "list_ports",
            "List the ports that programs listen on.",
        )),
        tool::<Lifetime>("set_timeout", "Change how long a sandbox lives."),
        tool::<InSandbox>("kill_sandbox", "End a sandbox, and discard its files."),
    ]
}

pub struct Tools {
    client: Client,
    defaults: NewSandbox,
    /// The sandboxes that the client may use.
    own: Filter,
}

impl Tools {
    pub async fn new(
        client: &Client,
        mut defaults: NewSandbox,
        all_sandboxes: bool,
    ) -> Result<Self> {
        let actor = client.me().await?.actor;
        defaults.metadata.insert(LABEL.to_owned(), actor);
        let mut own = Filter::default();
        if !all_sandboxes {
            own.metadata.clone_from(&defaults.metadata);
        }
        Ok(Self {
            client: client.clone(),
            defaults,
            own,
        })
    }

    pub async fn call(&self, name: &str, arguments: JsonObject) -> Result<Value> {
        match name {
            "create_sandbox" => self.create(parse(arguments)?).await,
            "list_sandboxes" => {
                let Nothing {} = parse(arguments)?;
                let sandboxes = self.client.list(&self.own).await?;
                Ok(listing("sandboxes", sandboxes.iter().map(summary), 0))
            }
            "exec" => self.exec(parse(arguments)?).await,
            "read_file" => self.read(parse(arguments)?).await,
            "write_file" => {
                let Write {
                    sandbox,
                    path,
                    content,
                } = parse(arguments)?;
                let file = self.sandbox(&sandbox).await?.write(&path, content).await?;
                Ok(json!({ "path": file.path, "size": file.size }))
            }
            "list_files" => {
                let AtPath {
                    sandbox,
                    path,
                    offset,
                } = parse(arguments)?;
                let files = self.sandbox(&sandbox).await?.list_directory(&path).await?;
                let files = (files.into_iter())
                    .map(|file| json!({ "name": file.name, "kind": file.kind, "size": file.size }));
                Ok(listing("files", files, offset))
            }
            "list_ports" => {
                let InSandbox { sandbox } = parse(arguments)?;
                let ports = self.sandbox(&sandbox).await?.ports().await?;
                Ok(listing("ports", ports.iter().map(|port| json!(port)), 0))
            }
            "set_timeout" => {
                let Lifetime {
                    sandbox,
                    timeout_seconds,
                } = parse(arguments)?;
                let timeout = Duration::from_secs(timeout_seconds);
                let info = self.sandbox(&sandbox).await?.set_timeout(timeout).await?;
                Ok(json!({ "id": info.id, "expires_at": info.expires_at }))
            }
            "kill_sandbox" => {
                let InSandbox { sandbox } = parse(arguments)?;
                self.sandbox(&sandbox).await?.kill().await?;
                Ok(json!({ "id": sandbox, "state": "ended" }))
            }
            _ => bail!("there is no tool {name:?}"),
        }
    }

    async fn sandbox(&self, id: &str) -> Result<Sandbox> {
        let sandbox = self.client.get(id).await?;
        let (labels, mut wanted) = (&sandbox.info().metadata, self.own.metadata.iter());
        ensure!(
            wanted.all(|(key, value)| labels.get(key) == Some(value)),
            "that sandbox was not made here; `berth mcp serve --all-sandboxes` would allow it"
        );
        Ok(sandbox)
    }

    async fn create(&self, request: Create) -> Result<Value> {
        let mut new = self.defaults.clone();
        new.template = request.template.or(new.template);
        new.timeout_seconds = request.timeout_seconds.or(new.timeout_seconds);
        Ok(summary(&create_once_built(&self.client, &new).await?))
    }

    async fn exec(&self, request: Exec) -> Result<Value> {
        let sandbox = self.sandbox(&request.sandbox).await?;
        let mut command = Command::shell(request.command);
        if let Some(directory) = request.cwd {
            command = command.cwd(directory);
        }
        let default = (!request.background).then_some(DEFAULT_COMMAND_SECONDS);
        if let Some(seconds) = request.timeout_seconds.or(default) {
            command = command.timeout(Duration::from_secs(seconds));
        }
        if request.background {
            return Ok(json!({ "pid": sandbox.start(command).await?.pid }));
        }
        let mut process = sandbox.spawn(command, Input::None).await?;
        let (mut stdout, mut stderr) = (Excerpt::default(), Excerpt::default());
        let mut result = loop {
            match process.next().await? {
                Event::Stdout(bytes) => stdout.push(&bytes),
                Event::Stderr(bytes) => stderr.push(&bytes),
                Event::Exit(status) => break json!(status),
            }
        };
        result["stdout"] = stdout.into_text().into();
        result["stderr"] = stderr.into_text().into();
        Ok(result)
    }

    async fn read(
        &self,
        AtPath {
            sandbox,
            path,
            offset,
        }: AtPath,
    ) -> Result<Value> {
        let mut file = self.sandbox(&sandbox).await?.download(&path).await?;
        io::copy(&mut (&mut file).take(offset as u64), &mut io::sink()).await?;
        let (mut bytes, mut file) = (Vec::new(), file.take(MAX_READ_BYTES as u64 + 1));
        file.read_to_end(&mut bytes).await?;
        let goes_on = bytes.len() > MAX_READ_BYTES;
        bytes.truncate(MAX_READ_BYTES);
        match str::from_utf8(&bytes) {
            Ok(_) => {}
            // The limit fell within a character.
            Err(error) if goes_on && error.error_len().is_none() => {
                bytes.truncate(error.valid_up_to())
            }
            Err(_) => bail!("it is not UTF-8 text; use `exec`, as with `base64`"),
        }
        let next_offset = goes_on.then_some(offset.saturating_add(bytes.len()));
        Ok(json!({ "content": String::from_utf8(bytes)?, "next_offset": next_offset }))
    }
}

fn parse<T: DeserializeOwned>(arguments: JsonObject) -> Result<T> {
    serde_json::from_value(arguments.into()).context("the arguments are wrong")
}

fn summary(sandbox: &Sandbox) -> Value {
    let info = sandbox.info();
    json!({ "id": info.id, "template": info.template_label(), "state": info.state, "expires_at": info.expires_at })
}

fn listing(name: &str, items: impl ExactSizeIterator<Item = Value>, offset: usize) -> Value {
    let (total, end) = (items.len(), offset.saturating_add(MAX_LISTED));
    let shown = Vec::from_iter(items.skip(offset).take(MAX_LISTED));
    json!({ name: shown, "total": total, "next_offset": (end < total).then_some(end) })
}

/// The start and the end of output of any length.
#[derive(Default)]
struct Excerpt {
    kept: Vec<u8>,
    left_out: usize,
}

impl Excerpt {
    fn push(&mut self, bytes: &[u8]) {
        self.kept.extend_from_slice(bytes);
        let excess = self.kept.len().saturating_sub(2 * KEPT_OUTPUT_BYTES);
        if excess > 0 {
            self.kept
                .drain(KEPT_OUTPUT_BYTES..KEPT_OUTPUT_BYTES + excess);
            self.left_out += excess;
        }
    }

    fn into_text(mut self) -> String {
        if self.left_out > 0 {
            let note = format!("\n[{} bytes are left out here]\n", self.left_out);
            self.kept
                .splice(KEPT_OUTPUT_BYTES..KEPT_OUTPUT_BYTES, note.bytes());
        }
        String::from_utf8_lossy(&self.kept).into_owned()
    }
}
