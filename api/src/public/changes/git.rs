//! Asks git in the guest what changed. Its answers are hostile, so each has a bound and a form.

use berth_proto::changes::{BASELINE, COPY, START_REF};
use berth_proto::guest::Start;
use bytes::{Buf, Bytes};
use futures::StreamExt;
use futures::stream::{self, BoxStream};
use tokio_util::task::AbortOnDropHandle;

use crate::guest::Guest;
use crate::public::command::{self, Event, Running};
use crate::public::{ApiError, ErrorCode, Result};

const MAX_FILES: usize = 50_000;
const MAX_COMMITS: usize = 1000;
const MAX_LISTING_BYTES: usize = 16 << 20;
/// A commit's message is the longest.
const MAX_FIELD_BYTES: usize = 64 << 10;
const MAX_STDERR_BYTES: usize = 512;
const ABSENT_MODE: &str = "000000";
const SUBMODULE_MODE: &str = "160000";

/// A file on one side of a change.
pub(super) struct Side {
    pub path: Vec<u8>,
    pub mode: String,
    pub object: String,
    /// `None` until it is read, and for a submodule or a file that does not fit the budget.
    pub content: Option<Vec<u8>>,
    pub size: u64,
}

impl Side {
    pub fn is_submodule(&self) -> bool {
        self.mode == SUBMODULE_MODE
    }
}

/// It has at least one side.
pub(super) struct Change {
    pub old: Option<Side>,
    pub new: Option<Side>,
}

impl Change {
    pub fn sides(&self) -> impl DoubleEndedIterator<Item = &Side> {
        self.old.iter().chain(&self.new)
    }
}

pub(super) struct Commit {
    pub author: String,
    pub email: String,
    pub unix_time: i64,
    pub message: String,
    pub changes: Vec<Change>,
}

#[derive(Default)]
pub(super) struct Listing {
    pub changes: Vec<Change>,
    pub commits: Vec<Commit>,
}

impl Listing {
    pub fn all(&self) -> impl Iterator<Item = &Change> {
        let committed = self.commits.iter().flat_map(|commit| &commit.changes);
        self.changes.iter().chain(committed)
    }

    fn sides_to_read(&mut self) -> impl Iterator<Item = &mut Side> {
        let commits = self.commits.iter_mut();
        let changes = self.changes.iter_mut();
        changes
            .chain(commits.flat_map(|commit| &mut commit.changes))
            .flat_map(|change| change.old.iter_mut().chain(&mut change.new))
            .filter(|side| !side.is_submodule())
    }
}

/// Runs `list.sh` with these arguments, and keeps the changes that are `chosen`.
pub(super) async fn list(
    guest: &Guest,
    arguments: &[&str],
    chosen: impl Fn(&Change) -> bool,
) -> Result<Listing> {
    let baseline = format!("../{BASELINE}");
    let argv = [&["bash", "-s", &baseline, START_REF], arguments].concat();
    let output = Output::of(guest, &argv, include_str!("list.sh").into()).await?;
    parse_listing(output, chosen).await
}

pub(super) async fn parse_listing(
    mut output: Output,
    chosen: impl Fn(&Change) -> bool,
) -> Result<Listing> {
    let (mut listing, mut files, mut bytes) = (Listing::default(), 0, 0);
    while let Some(head) = output.until(0).await? {
        if head == b"commit" {
            let commit = output.commit().await?;
            bytes += commit.author.len() + commit.email.len() + commit.message.len();
            listing.commits.push(commit);
        } else if let Some(change) = Some(output.change(&head).await?).filter(&chosen) {
            files += 1;
            bytes += change.sides().map(|side| side.path.len()).sum::<usize>();
            match listing.commits.last_mut() {
                Some(commit) => commit.changes.push(change),
                None => listing.changes.push(change),
            }
        }
        if files > MAX_FILES || listing.commits.len() > MAX_COMMITS || bytes > MAX_LISTING_BYTES {
            return Err(ApiError::invalid(format!(
                "there are over {MAX_FILES} changed files, {MAX_COMMITS} commits or {} MiB of \
                 names and messages; choose or exclude paths",
                MAX_LISTING_BYTES >> 20
            )));
        }
    }
    Ok(listing)
}

/// Fills in the contents that fit into `budget` bytes together.
pub(super) async fn read(guest: &Guest, listing: &mut Listing, budget: u64) -> Result<()> {
    let sides = listing.sides_to_read();
    let objects: String = sides.map(|side| format!("{}\n", side.object)).collect();
    if objects.is_empty() {
        return Ok(());
    }
    let repository = match listing.commits.is_empty() {
        true => format!("--git-dir=../{BASELINE}"),
        false => "--git-dir=.git".to_owned(),
    };
    let argv = ["git", &repository, "cat-file", "--batch", "--buffer"];
    let output = Output::of(guest, &argv, objects.into()).await?;
    parse_contents(output, listing, budget).await
}

pub(super) async fn parse_contents(
    mut output: Output,
    listing: &mut Listing,
    mut budget: u64,
) -> Result<()> {
    for side in listing.sides_to_read() {
        let head = output.until(b'\n').await?.ok_or_else(malformed)?;
        let head = String::from_utf8_lossy(&head);
        let size = head.split_once(" blob ").map(|(_, size)| size.parse());
        side.size = size.and_then(Result::ok).ok_or_else(malformed)?;
        let left = budget.checked_sub(side.size);
        side.content = output.exactly(side.size, left.is_some()).await?;
        budget = left.unwrap_or(budget);
        output.exactly(1, false).await?;
    }
    output.until(0).await.map(drop)
}

fn malformed() -> ApiError {
    let message = "git in the sandbox gave a malformed list of changes";
    ApiError::new(ErrorCode::GuestFailed, message)
}

/// The standard output of a command in the copy. It ends in an error if the command fails.
pub(super) struct Output {
    events: BoxStream<'static, Result<Event>>,
    unread: Bytes,
    stderr: Vec<u8>,
}

impl Output {
    pub fn new(events: BoxStream<'static, Result<Event>>) -> Self {
        Self {
            events,
            unread: Bytes::new(),
            stderr: Vec::new(),
        }
    }

    async fn of(guest: &Guest, argv: &[&str], stdin: Bytes) -> Result<Self> {
        let argv = argv.iter().map(|&word| word.to_owned()).collect();
        let start = Start {
            command: Some(command::command(argv, [], COPY.into())?),
            stdin: true,
            ..Start::default()
        };
        let (running, input) = Running::start(guest.clone(), start).await?;
        // If the call is over, its answers say why.
        let feeding = tokio::spawn(async move {
            input.data(stdin).await.ok();
            input.end().await.ok();
        });
        let state = (running, AbortOnDropHandle::new(feeding));
        let events = stream::unfold(state, |(mut running, feeding)| async move {
            Some((running.next().await, (running, feeding)))
        });
        Ok(Self::new(events.boxed()))
    }

    /// False at the end.
    async fn fill(&mut self) -> Result<bool> {
        while self.unread.is_empty() {
            let Some(event) = self.events.next().await else {
                return Ok(false);
            };
            match event? {
                Event::Stdout(bytes) => self.unread = bytes,
                Event::Stderr(bytes) => {
                    self.stderr.extend(bytes);
                    let excess = self.stderr.len().saturating_sub(MAX_STDERR_BYTES);
                    self.stderr.drain(..excess);
                }
                Event::Exit(status) if status.exit_code == 0 => return Ok(false),
                Event::Exit(_) => {
                    let said = String::from_utf8_lossy(self.stderr.trim_ascii());
                    let message = format!("git in the sandbox cannot list the changes: {said}");
                    return Err(ApiError::new(ErrorCode::GuestFailed, message));
                }
            }
        }
        Ok(true)
    }

    /// `None` at the end.
    async fn until(&mut self, delimiter: u8) -> Result<Option<Vec<u8>>> {
        let mut field = Vec::new();
        while self.fill().await? {
            let end = self.unread.iter().position(|&byte| byte == delimiter);
            field.extend(self.unread.split_to(end.unwrap_or(self.unread.len())));
            if field.len() > MAX_FIELD_BYTES {
                let kib = MAX_FIELD_BYTES >> 10;
                let message = format!("a commit's message or a path is over {kib} KiB");
                return Err(ApiError::invalid(message));
            }
            if end.is_some() {
                self.unread.advance(1);
                return Ok(Some(field));
            }
        }
        field.is_empty().then_some(None).ok_or_else(malformed)
    }

    async fn exactly(&mut self, mut length: u64, keep: bool) -> Result<Option<Vec<u8>>> {
        let mut kept = keep.then(Vec::new);
        while length > 0 {
            if !self.fill().await? {
                return Err(malformed());
            }
            let wanted = usize::try_from(length).unwrap_or(usize::MAX);
            let piece = self.unread.split_to(wanted.min(self.unread.len()));
            length -= piece.len() as u64;
            if let Some(kept) = &mut kept {
                kept.extend_from_slice(&piece);
            }
        }
        Ok(kept)
    }

    async fn field(&mut self) -> Result<Vec<u8>> {
        self.until(0).await?.ok_or_else(malformed)
    }

    async fn text(&mut self) -> Result<String> {
        Ok(String::from_utf8_lossy(&self.field().await?).into_owned())
    }

    async fn commit(&mut self) -> Result<Commit> {
        Ok(Commit {
            author: self.text().await?,
            email: self.text().await?,
            unix_time: self.text().await?.parse().map_err(|_| malformed())?,
            message: self.text().await?,
            changes: Vec::new(),
        })
    }

    /// `head` is `:OLD_MODE MODE OLD_OBJECT OBJECT STATUS`. One path follows, or two for a rename.
    async fn change(&mut self, head: &[u8]) -> Result<Change> {
        let head = String::from_utf8_lossy(head);
        let words: Vec<_> = head.trim_start_matches(':').split(' ').collect();
        let [old_mode, mode, old_object, object, status] = words[..] else {
            return Err(malformed());
        };
        let old_path = self.field().await?;
        let path = match status.starts_with('R') {
            true => self.field().await?,
            false => old_path.clone(),
        };
        let (old, new) = (
            side(old_path, old_mode, old_object)?,
            side(path, mode, object)?,
        );
        match old.is_some() || new.is_some() {
            true => Ok(Change { old, new }),
            false => Err(malformed()),
        }
    }
}

fn side(path: Vec<u8>, mode: &str, object: &str) -> Result<Option<Side>> {
    let is_hash = matches!(object.len(), 40 | 64) && object.bytes().all(|b| b.is_ascii_hexdigit());
    match mode {
        ABSENT_MODE => Ok(None),
        "100644" | "100755" | "120000" | SUBMODULE_MODE if is_hash => Ok(Some(Side {
            path,
            mode: mode.to_owned(),
            object: object.to_owned(),
            content: None,
            size: 0,
        })),
        _ => Err(malformed()),
    }
}
