//! Changes as callers see them. A patch and the ID are made here from the very bytes that an apply
//! hands out, so a guest cannot show one thing and deliver another.

use std::time::{Duration, Instant};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use berth_proto::changes::{file_refusal, link_refusal, path_refusal};
use chrono::{DateTime, Utc};
use serde::Serialize;
use sha2::{Digest, Sha256};
use similar::{ChangeTag, TextDiff};
use utoipa::ToSchema;

use super::git::{self, Listing, Side};
use super::runs_later;

const MAX_PATCHED_BYTES: u64 = 1 << 20;
/// For all files together. After it, patches are still right but longer than they need be.
const DIFF_WAIT: Duration = Duration::from_secs(10);
const ID_BYTES: usize = 20;
/// As far as git looks for a NUL.
const SNIFFED_BYTES: usize = 8000;

/// What changed in a sandbox's copy of a folder. All of it is the sandbox's word.
#[derive(Serialize, ToSchema)]
pub(crate) struct Changes {
    /// Differs whenever a path, a mode, a content or a commit does.
    pub id: String,
    /// Empty if commits were asked for.
    pub files: Vec<FileChange>,
    /// Oldest first, if they were asked for.
    pub commits: Vec<Commit>,
}

#[derive(Serialize, ToSchema)]
pub(crate) struct Commit {
    author: String,
    email: String,
    time: DateTime<Utc>,
    message: String,
    files: Vec<FileChange>,
}

#[derive(Serialize, ToSchema)]
pub(crate) struct FileChange {
    pub path: String,
    /// Where a renamed file was.
    pub old_path: Option<String>,
    /// `added`, `modified`, `deleted` or `renamed`.
    status: &'static str,
    old_mode: Option<String>,
    /// As in git: `100644`, `100755`, or `120000` for a symlink, whose content is its target.
    mode: Option<String>,
    /// Of the new content.
    size: u64,
    binary: bool,
    additions: usize,
    deletions: usize,
    /// Unified hunks, with whatever control characters the file has. Null if it is binary or large.
    patch: Option<String>,
    /// Why it may run on the user's machine without being asked to.
    runs_later: Option<&'static str>,
    /// Why it cannot be applied.
    pub refusal: Option<&'static str>,
    /// Base64, in the answer to an apply: the content that the change started from.
    #[serde(skip_serializing_if = "Option::is_none")]
    old_content: Option<String>,
    /// Base64, in the answer to an apply.
    #[serde(skip_serializing_if = "Option::is_none")]
    content: Option<String>,
}

impl Changes {
    pub(super) fn new(listing: Listing, with_contents: bool) -> Self {
        let (id, deadline) = (id(&listing), Instant::now() + DIFF_WAIT);
        let views = |changes: Vec<git::Change>| {
            let view = |change| FileChange::new(&change, with_contents, deadline);
            changes.into_iter().map(view).collect()
        };
        let commits = listing.commits.into_iter().map(|commit| Commit {
            author: commit.author,
            email: commit.email,
            time: DateTime::from_timestamp(commit.unix_time.clamp(0, u32::MAX.into()), 0)
                .unwrap_or_default(),
            message: commit.message,
            files: views(commit.changes),
        });
        Self {
            id,
            commits: commits.collect(),
            files: views(listing.changes),
        }
    }

    pub fn all(&self) -> impl Iterator<Item = &FileChange> {
        let committed = self.commits.iter().flat_map(|commit| &commit.files);
        self.files.iter().chain(committed)
    }
}

impl FileChange {
    fn new(change: &git::Change, with_contents: bool, deadline: Instant) -> Self {
        let (old, new) = (change.old.as_ref(), change.new.as_ref());
        let path_of = |side: &Side| String::from_utf8_lossy(&side.path).into_owned();
        let path = new.or(old).map(path_of).unwrap_or_default();
        let old_path = old.map(path_of).filter(|old_path| *old_path != path);
        let encoded = |side: Option<&Side>| {
            let content = side.filter(|_| with_contents)?.content.as_ref()?;
            Some(STANDARD.encode(content))
        };
        let is_binary = |side| {
            content(Some(side))
                .iter()
                .take(SNIFFED_BYTES)
                .any(|&b| b == 0)
        };
        let mut view = Self {
            status: match (old, new, &old_path) {
                (None, _, _) => "added",
                (_, None, _) => "deleted",
                (_, _, Some(_)) => "renamed",
                _ => "modified",
            },
            old_mode: old.map(|side| side.mode.clone()),
            mode: new.map(|side| side.mode.clone()),
            size: new.map_or(0, |side| side.size),
            binary: change.sides().any(is_binary),
            additions: 0,
            deletions: 0,
            patch: None,
            runs_later: new.and_then(|side| runs_later::reason(&path, side.mode == "100755")),
            refusal: refusal(change),
            old_content: encoded(old),
            content: encoded(new),
            path,
            old_path,
        };
        let is_small = |side: &Side| side.content.is_some() && side.size <= MAX_PATCHED_BYTES;
        if !view.binary && change.sides().all(is_small) {
            view.compare(content(old), content(new), deadline);
        }
        view
    }

    fn compare(&mut self, old: &[u8], new: &[u8], deadline: Instant) {
        let (old, new) = (as_text(old), as_text(new));
        let diff = TextDiff::configure()
            .deadline(deadline)
            .diff_lines(&*old, &*new);
        let count = |tag| {
            diff.iter_all_changes()
                .filter(|line| line.tag() == tag)
                .count()
        };
        self.additions = count(ChangeTag::Insert);
        self.deletions = count(ChangeTag::Delete);
        self.patch = Some(diff.unified_diff().to_string());
    }
}

/// A byte that is not UTF-8 becomes U+FFFD and its two hex digits, and a real U+FFFD is doubled.
/// So no two contents read alike, and a patch hides no change.
fn as_text(content: &[u8]) -> String {
    let mut text = String::with_capacity(content.len());
    for chunk in content.utf8_chunks() {
        text.push_str(&chunk.valid().replace('\u{fffd}', "\u{fffd}\u{fffd}"));
        let invalid = chunk.invalid().iter();
        text.extend(invalid.map(|byte| format!("\u{fffd}{byte:02x}")));
    }
    text
}

fn content(side: Option<&Side>) -> &[u8] {
    side.and_then(|side| side.content.as_deref())
        .unwrap_or_default()
}

fn refusal(change: &git::Change) -> Option<&'static str> {
    let of_side = |side: &Side| match str::from_utf8(&side.path) {
        Err(_) => Some("its name is not UTF-8"),
        Ok(_) if side.is_submodule() => Some("it is a submodule's commit"),
        Ok(_) if side.content.is_none() => Some("it is over the limit on the size of changes"),
        Ok(path) => path_refusal(path),
    };
    change.sides().find_map(of_side).or_else(|| {
        let new = change.new.as_ref()?;
        let path = String::from_utf8_lossy(&new.path);
        match new.mode.as_str() {
            "120000" => link_refusal(&path, content(Some(new))),
            _ => file_refusal(&path, content(Some(new))),
        }
    })
}

fn id(listing: &Listing) -> String {
    let mut hash = Sha256::new();
    let mut add = |field: &[u8]| {
        hash.update((field.len() as u64).to_be_bytes());
        hash.update(field);
    };
    add(&(listing.commits.len() as u64).to_be_bytes());
    for commit in &listing.commits {
        for text in [&commit.author, &commit.email, &commit.message] {
            add(text.as_bytes());
        }
        add(&commit.unix_time.to_be_bytes());
        add(&(commit.changes.len() as u64).to_be_bytes());
    }
    for side in listing.all().flat_map(|change| [&change.old, &change.new]) {
        add(side.as_ref().map_or(&[], |side| &side.path));
        add(side.as_ref().map_or(&[], |side| side.mode.as_bytes()));
        add(&[side
            .as_ref()
            .is_some_and(|side| side.content.is_some())
            .into()]);
        add(content(side.as_ref()));
    }
    let digest = hash.finalize();
    digest[..ID_BYTES]
        .iter()
        .map(|byte| format!("{byte:02x}"))
        .collect()
}
