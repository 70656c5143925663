//! Building a template: ask, upload for each `COPY`, start, and poll.

use axum::Json;
use axum::extract::{Request, State};
use berth_model::Resources;
use berth_model::limits::quoted;
use berth_scheduler::Scheduler;
use berth_scheduler::builds::{
    Action, Base, BuildLevel, BuildLine, BuildStatus, Dialect, Login, NewBuild, Recipe, Source,
    Step, Transfer, Uploader, Word,
};
use chrono::{DateTime, Utc};
use http::{HeaderMap, StatusCode, Uri, header};
use http_body::Body as _;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::e2b::ApiError;
use crate::e2b::extract::{Key, Names, Payload, Query};

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct BuildRequest {
    name: Option<String>,
    /// What older clients call the name.
    alias: Option<String>,
    tags: Option<Vec<String>>,
    cpu_count: Option<u32>,
    #[serde(rename = "memoryMB")]
    memory_mib: Option<u32>,
    /// Added to the usual disk, of which the steps take their part.
    min_free_disk_mb: Option<u32>,
}

pub(super) async fn request(
    State(scheduler): State<Scheduler>,
    Key(caller): Key,
    Payload(request): Payload<BuildRequest>,
) -> Result<(StatusCode, Json<Value>), ApiError> {
    let name = request.name.or(request.alias);
    let new = NewBuild {
        name: name.ok_or_else(|| ApiError::invalid("the template needs a name"))?,
        tags: request.tags.unwrap_or_default(),
        cpus: request.cpu_count,
        memory_mib: request.memory_mib,
        disk_mib: (request.min_free_disk_mb)
            .map(|free| free.saturating_add(Resources::default().disk_mib)),
    };
    let build = scheduler.request_build(&caller, new).await?;
    let answer = json!({
        "templateID": build.template_id,
        "buildID": build.id,
        "public": false,
        "names": [build.name],
        "aliases": [build.name],
        "tags": build.tags,
    });
    Ok((StatusCode::ACCEPTED, Json(answer)))
}

/// Clients send no key with the upload, so its address carries a ticket.
pub(super) async fn upload_address(
    State(scheduler): State<Scheduler>,
    Key(caller): Key,
    Names(_template, digest): Names,
    uri: Uri,
    headers: HeaderMap,
) -> Result<(StatusCode, Json<Value>), ApiError> {
    let present = scheduler.has_upload(&caller, &digest).await?;
    let text = |name: &str| headers.get(name)?.to_str().ok();
    let host = text(header::HOST.as_str()).or(uri.authority().map(|host| host.as_str()));
    let host = host.ok_or_else(|| ApiError::invalid("the Host header is missing"))?;
    let scheme = match text("x-forwarded-proto").or(uri.scheme_str()) {
        Some("https") => "https",
        // An HTTP/1.1 request does not say that it came over TLS.
        None if scheduler.public_url().starts_with("https:") => "https",
        _ => "http",
    };
    let ticket = scheduler.upload_ticket(&caller, &digest).await?;
    let url = format!("{scheme}://{host}{}?ticket={ticket}", uri.path());
    let answer = json!({ "present": present, "url": url });
    Ok((StatusCode::CREATED, Json(answer)))
}

#[derive(Deserialize)]
pub(super) struct Ticket {
    #[serde(default)]
    ticket: String,
}

pub(super) async fn upload(
    State(scheduler): State<Scheduler>,
    Names(_template, digest): Names,
    Query(Ticket { ticket }): Query<Ticket>,
    request: Request,
) -> Result<StatusCode, ApiError> {
    let body = request.into_body();
    let (length, content) = (body.size_hint().exact(), body.into_data_stream());
    scheduler
        .upload(Uploader::Ticket(&ticket), &digest, length, content)
        .await?;
    Ok(StatusCode::OK)
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct StartRequest {
    from_image: Option<String>,
    from_template: Option<String>,
    from_image_registry: Option<Account>,
    force: Option<bool>,
    steps: Option<Vec<SentStep>>,
    start_cmd: Option<String>,
    ready_cmd: Option<String>,
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "lowercase")]
enum Account {
    Registry {
        username: String,
        password: String,
    },
    Gcp {
        #[serde(rename = "serviceAccountJson")]
        account: String,
    },
    Aws {},
}

impl TryFrom<Account> for Login {
    type Error = ApiError;

    fn try_from(account: Account) -> Result<Self, ApiError> {
        let (username, password) = match account {
            Account::Registry { username, password } => (username, password),
            Account::Gcp { account } => ("_json_key".into(), account),
            Account::Aws {} => {
                return Err(ApiError::unsupported(
                    "AWS keys for a registry; log in as AWS, with the password that \
                     `aws ecr get-login-password` prints",
                ));
            }
        };
        Ok(Self { username, password })
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct SentStep {
    #[serde(rename = "type")]
    kind: String,
    #[serde(default)]
    args: Vec<String>,
    force: Option<bool>,
    files_hash: Option<String>,
}

impl SentStep {
    fn read(self) -> Result<Step, String> {
        let optional = |place: usize| self.args.get(place).filter(|text| !text.is_empty());
        let action = match (self.kind.to_ascii_uppercase().as_str(), &self.args[..]) {
            ("RUN", [command, ..]) => Action::Run {
                argv: Recipe::login_shell(command.clone()),
                user: optional(1).cloned(),
            },
            ("COPY" | "ADD", [source, destination, ..]) => Action::Copy(Transfer {
                archive: Some(self.files_hash.clone().ok_or("it has no filesHash")?),
                sources: vec![Source::Matched(source.clone())],
                destination: Word::literal(destination),
                owner: optional(2).map(Word::literal),
                mode: optional(3).map(Word::literal),
                refuses_archives: false,
            }),
            ("ENV", texts) => Action::Env(pairs(texts)?),
            ("ARG", texts) => Action::Arg(pairs(texts)?),
            ("WORKDIR", [path]) => Action::Workdir(Word::literal(path)),
            ("USER", [name]) => Action::User(Word::literal(name)),
            (kind, texts) => {
                let (kind, count) = (quoted(kind), texts.len());
                return Err(format!("{kind} with {count} arguments is not supported"));
            }
        };
        Ok(Step {
            text: format!("{} {}", self.kind, self.args.join(" ").trim_end()),
            line: None,
            action,
            force: self.force.unwrap_or(false),
        })
    }
}

fn pairs(texts: &[String]) -> Result<Vec<(String, Word)>, String> {
    let pair = |pair: &[String]| match pair {
        [name, value] => Ok((name.clone(), Word::interpolated(value)?)),
        _ => Err("a variable has no value".to_owned()),
    };
    texts.chunks(2).map(pair).collect()
}

pub(super) async fn start(
    State(scheduler): State<Scheduler>,
    Key(caller): Key,
    Names(_template, build): Names,
    Payload(request): Payload<StartRequest>,
) -> Result<(StatusCode, Json<Value>), ApiError> {
    let given = |text: Option<String>| text.filter(|text| !text.is_empty());
    let base = match (given(request.from_image), given(request.from_template)) {
        (Some(image), None) => Base::Image(image),
        (None, Some(template)) => Base::Template(template),
        _ => return Err(ApiError::invalid("give either fromImage or fromTemplate")),
    };
    let read = |(number, step): (usize, SentStep)| {
        let invalid = |cause| ApiError::invalid(format!("step {number}: {cause}"));
        step.read().map_err(invalid)
    };
    let steps = (1..).zip(request.steps.unwrap_or_default()).map(read);
    let recipe = Recipe {
        base,
        login: (request.from_image_registry.map(Login::try_from)).transpose()?,
        dialect: Dialect::Steps,
        steps: steps.collect::<Result<_, _>>()?,
        start: given(request.start_cmd).map(Recipe::login_shell),
        ready: given(request.ready_cmd).map(Recipe::login_shell),
        force: request.force.unwrap_or(false),
        min_isolation: None,
    };
    scheduler.start_build(&caller, &build, recipe).await?;
    Ok((StatusCode::ACCEPTED, Json(json!({}))))
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct LogRange {
    logs_offset: Option<u32>,
    limit: Option<u32>,
}

#[derive(Serialize)]
struct LogEntry {
    timestamp: DateTime<Utc>,
    level: BuildLevel,
    message: String,
    step: String,
}

impl From<BuildLine> for LogEntry {
    fn from(line: BuildLine) -> Self {
        Self {
            timestamp: line.time,
            level: line.level,
            message: line.message,
            step: line.step,
        }
    }
}

pub(super) async fn status(
    State(scheduler): State<Scheduler>,
    Key(caller): Key,
    Names(_template, build): Names,
    Query(range): Query<LogRange>,
) -> Result<Json<Value>, ApiError> {
    let build = scheduler.build(&caller, &build).await?;
    let first = range.logs_offset.unwrap_or(0);
    let lines = scheduler.build_log(&build, first, range.limit).await?;
    let mut answer = json!({
        "templateID": build.template_id,
        "buildID": build.id,
        "status": build.status,
        "logs": [],
        "logEntries": Vec::from_iter(lines.into_iter().map(LogEntry::from)),
    });
    if build.status == BuildStatus::Error {
        let step = build.failed_step.as_deref().unwrap_or("finalize");
        answer["reason"] = json!({ "message": build.failure, "step": step });
    }
    Ok(Json(answer))
}
