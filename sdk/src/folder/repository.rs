//! The repositories that go into a sandbox. Each is made from nothing, so that no hook, setting,
//! stash, log or unreachable object of the user's is in it.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use super::git::{Git, quote};
use super::{Local, SCRATCH, credentials};
use crate::Result;

/// Objects by the full names of their references.
pub(super) type References = BTreeMap<String, String>;

pub(super) fn is_top(folder: &Path) -> bool {
    let git = folder.join(".git");
    git.is_file() || git.join("HEAD").exists()
}

/// `None` unless this is the top of a repository that has a commit.
pub(super) fn head(folder: &Path) -> Result<Option<String>> {
    if !is_top(folder) {
        return Ok(None);
    }
    let git = Git::inside(folder);
    // A repository that git refuses must not pass for a plain folder, which ignores less.
    git.text(&["rev-parse", "--git-dir"])?;
    Ok(git
        .text(&["rev-parse", "--quiet", "--verify", "HEAD^{commit}"])
        .ok())
}

/// Makes an empty repository, with `settings` at the end of its configuration.
pub(super) fn create(
    path: &Path,
    object_format: &str,
    branch: &str,
    settings: &[u8],
) -> Result<()> {
    for folder in [
        "objects/pack",
        "objects/info",
        "refs/heads",
        "hooks",
        "info",
    ] {
        fs::create_dir_all(path.join(folder)).local(SCRATCH)?;
    }
    let format = match object_format {
        "sha1" => "0".to_owned(),
        other => format!("1\n[extensions]\n\tobjectformat = {other}"),
    };
    let core = format!("[core]\n\tbare = false\n\trepositoryformatversion = {format}\n");
    fs::write(path.join("config"), [core.as_bytes(), settings].concat()).local(SCRATCH)?;
    fs::write(path.join("HEAD"), format!("ref: refs/heads/{branch}\n")).local(SCRATCH)
}

pub(super) fn write_references(path: &Path, references: &References) -> Result<()> {
    let line = |(name, object)| format!("{object} {name}\n");
    let lines: String = references.iter().map(line).collect();
    fs::write(path.join("packed-refs"), lines).local(SCRATCH)
}

/// The branches, and the tags that lead to commits.
pub(super) fn references(git: &Git) -> Result<References> {
    let format = "--format=%(refname) %(objectname) %(objecttype):%(*objecttype)";
    let listed = git.text(&["for-each-ref", format, "refs/heads", "refs/tags"])?;
    let parse = |line: &str| match line.split(' ').collect::<Vec<_>>()[..] {
        [name, object, "commit:" | "tag:commit"] => Some((name.to_owned(), object.to_owned())),
        _ => None,
    };
    Ok(listed.lines().filter_map(parse).collect())
}

/// What a copy keeps of the user's settings: who they are, and where their remotes are.
#[derive(Default)]
pub(super) struct Settings {
    pub text: Vec<u8>,
    /// The remotes whose addresses may have held a credential.
    pub cleaned_remotes: Vec<String>,
}

pub(super) fn settings(folder: &Path) -> Settings {
    let git = Git::reading_settings(folder);
    let mut settings = Settings::default();
    let mut set = |section: &[u8], key: &str, value: &str| {
        let value = quote(value.as_bytes());
        let parts: [&[u8]; 7] = [
            b"[",
            section,
            b"]\n\t",
            key.as_bytes(),
            b" = ",
            &value,
            b"\n",
        ];
        settings.text.extend(parts.concat());
    };
    for (key, fallback) in [("name", "Berth agent"), ("email", "agent@berth.invalid")] {
        let value = git.text(&["config", &format!("user.{key}")]);
        set(b"user", key, value.as_deref().unwrap_or(fallback));
    }
    let remotes =
        is_top(folder).then(|| git.text(&["config", "-z", "--get-regexp", r"^remote\..*\.url$"]));
    let remotes = remotes.and_then(Result::ok).unwrap_or_default();
    for (key, address) in remotes
        .split('\0')
        .filter_map(|entry| entry.split_once('\n'))
    {
        let name = &key["remote.".len()..key.len() - ".url".len()];
        // Git also files a remote under its address.
        let is_name = !name.contains([':', '@']);
        let public = credentials::public_url(address).filter(|_| is_name);
        if let Some(public) = &public {
            let section = [b"remote ", &*quote(name.as_bytes())].concat();
            set(&section, "url", public);
            set(
                &section,
                "fetch",
                &format!("+refs/heads/*:refs/remotes/{name}/*"),
            );
        }
        if is_name && public.as_deref() != Some(address) && address.contains(['@', '?']) {
            settings.cleaned_remotes.push(name.to_owned());
        }
    }
    settings
}
