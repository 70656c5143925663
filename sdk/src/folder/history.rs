//! Packs a repository's history without its credentials.
//!
//! A clean history keeps its commit IDs. Any other is written again without them, since even the
//! hash of a short secret gives it away.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, BufWriter, Read, Seek, Write};
use std::path::Path;
use std::process::Stdio;

use berth_proto::changes::START_REF;

use super::credentials::{self, MAX_SCANNED_BYTES, Verdict};
use super::git::{self, Git};
use super::repository::{self, References};
use super::{CopyOptions, Local, SCRATCH};
use crate::Result;

/// Far above the marks that `git fast-export` gives to commits.
const FIRST_MARK: usize = 1_000_000_000;

pub(super) struct History<'a> {
    /// The user's working tree.
    pub folder: &'a Path,
    /// Its path from the top of what is copied.
    pub prefix: &'a Path,
    pub head: &'a str,
    pub options: &'a CopyOptions,
}

#[derive(Default)]
pub(super) struct Findings {
    /// The reason, and whether a redacted version was sent, by the path in this repository.
    pub files: BTreeMap<String, (&'static str, bool)>,
    pub in_messages: bool,
    pub rewritten: bool,
}

/// The paths, as `git fast-export` spells them, under which each blob occurs.
type Versions = BTreeMap<String, BTreeSet<Vec<u8>>>;
/// By blob and path: the mark of the blob that takes its place, if any does.
type Replacements = HashMap<(String, Vec<u8>), Option<usize>>;

impl History<'_> {
    /// Fills the empty repository `into`, by way of another at `scratch`.
    pub fn pack(&self, object_format: &str, scratch: &Path, into: &Path) -> Result<Findings> {
        let (git, branch) = (
            Git::ours(scratch),
            format!("refs/heads/{}", self.options.branch),
        );
        let is_shallow = self.borrow(object_format, scratch, &branch)?;
        let mut findings = self.clean(&git, is_shallow)?;
        findings.rewritten |= self.options.depth.is_some();

        let mut references = repository::references(&git)?;
        let head = references.get(&branch).cloned().unwrap_or_default();
        references.insert(START_REF.into(), head);
        repository::write_references(into, &references)?;
        let pack = into.join("objects/pack/pack");
        let pack = pack.to_string_lossy();
        // Searching for new deltas would cost more than sending the bytes.
        let arguments = [
            "pack-objects",
            "-q",
            "--all",
            "--window=0",
            "--delta-base-offset",
            &pack,
        ];
        git.run(&arguments, &[])?;
        Ok(findings)
    }

    /// Makes a repository that reads the user's objects. Says whether it is shallow.
    fn borrow(&self, object_format: &str, scratch: &Path, branch: &str) -> Result<bool> {
        let theirs = Git::inside(self.folder);
        let path_of = |name| {
            let path = theirs.text(&["rev-parse", "--git-path", name]);
            path.map(|path| self.folder.join(path))
        };
        repository::create(scratch, object_format, &self.options.branch, &[])?;
        let objects = git::quote(path_of("objects")?.as_os_str().as_encoded_bytes());
        fs::write(scratch.join("objects/info/alternates"), objects).local(SCRATCH)?;
        let mut references = match self.options.depth {
            Some(_) => References::new(),
            None => repository::references(&theirs)?,
        };
        let holds = |outer: &str, inner: &str| Path::new(inner).starts_with(outer);
        references.retain(|name, _| !holds(name, branch) && !holds(branch, name));
        references.insert(branch.to_owned(), self.head.to_owned());
        repository::write_references(scratch, &references)?;
        let shallow = path_of("shallow")?;
        if !shallow.exists() {
            return Ok(false);
        }
        fs::copy(shallow, scratch.join("shallow")).local(SCRATCH)?;
        Ok(true)
    }

    fn clean(&self, git: &Git, is_shallow: bool) -> Result<Findings> {
        let depth = self
            .options
            .depth
            .map(|depth| format!("--max-count={depth}"));
        let mut arguments = vec!["fast-export", "--all", "--no-data", "--reencode=no"];
        arguments.extend([
            "--signed-tags=strip",
            "--tag-of-filtered-object=drop",
            "--mark-tags",
        ]);
        arguments.extend(depth.as_deref());
        let exported = tempfile::tempfile().local(SCRATCH)?;
        let output = exported.try_clone().local(SCRATCH)?;
        git.spawn(&arguments, Stdio::null(), output.into())?
            .finish()?;

        let (mut findings, mut versions) = (Findings::default(), Versions::new());
        let note = |item: Item| {
            match item {
                Item::File { object, path, .. } => {
                    versions
                        .entry(object.to_owned())
                        .or_default()
                        .insert(path.to_vec());
                }
                Item::Message(text) => {
                    findings.in_messages |= credentials::redact(text, false).is_some();
                }
                Item::Other(_) => {}
            }
            Ok(())
        };
        read_export(&exported, note).local(SCRATCH)?;

        let mut stream = BufWriter::new(tempfile::tempfile().local(SCRATCH)?);
        let replacements = self.judge(git, &versions, &mut stream, &mut findings)?;
        findings.rewritten = findings.in_messages || !replacements.is_empty() || is_shallow;
        if findings.rewritten || depth.is_some() {
            let stream = rewrite(&exported, &replacements, stream).local(SCRATCH)?;
            let import = [
                "fast-import",
                "--quiet",
                "--force",
                "--date-format=raw-permissive",
            ];
            git.spawn(&import, stream.into(), Stdio::null())?.finish()?;
        }
        Ok(findings)
    }

    /// Writes the redacted blobs to `stream`, for `git fast-import`.
    fn judge(
        &self,
        git: &Git,
        versions: &Versions,
        stream: &mut impl Write,
        findings: &mut Findings,
    ) -> Result<Replacements> {
        let objects: String = versions
            .keys()
            .map(|object| format!("{object}\n"))
            .collect();
        let objects = git::file_of(objects.as_bytes())?.into();
        let mut reading = git.spawn(
            &["cat-file", "--batch", "--buffer"],
            objects,
            Stdio::piped(),
        )?;
        let stdout = reading.child.stdout.take();
        let mut blobs = BufReader::new(stdout.ok_or(io::ErrorKind::BrokenPipe).local("git")?);
        let mut replacements = Replacements::new();
        for (object, paths) in versions {
            let content = read_blob(&mut blobs).local("git cat-file")?;
            for spelled in paths {
                let path = String::from_utf8_lossy(spelled)
                    .trim_matches('"')
                    .to_owned();
                let key = || (object.clone(), spelled.clone());
                // A partial clone lacks it.
                let Some(content) = &content else {
                    replacements.insert(key(), None);
                    continue;
                };
                match self.options.judge(&self.prefix.join(&path), content) {
                    Verdict::Send => {}
                    Verdict::Withhold(why) => {
                        replacements.insert(key(), None);
                        findings.files.insert(path, (why, false));
                    }
                    Verdict::Redact(redacted) => {
                        let mark = FIRST_MARK + replacements.len();
                        writeln!(stream, "blob\nmark :{mark}").local(SCRATCH)?;
                        git::write_data(stream, &redacted).local(SCRATCH)?;
                        replacements.insert(key(), Some(mark));
                        findings.files.insert(path, (super::pack::REDACTED, true));
                    }
                }
            }
        }
        reading.finish().map(|()| replacements)
    }
}

/// `None` if git lacks it, and nothing for one that is too large to scan.
fn read_blob(blobs: &mut impl BufRead) -> io::Result<Option<Vec<u8>>> {
    let mut head = String::new();
    blobs.read_line(&mut head)?;
    let size = match head.trim_end().rsplit(' ').next() {
        Some("missing") => return Ok(None),
        size => size.unwrap_or_default().parse().map_err(io::Error::other)?,
    };
    let mut content = Vec::new();
    match size <= MAX_SCANNED_BYTES {
        true => drop(blobs.take(size).read_to_end(&mut content)?),
        false => drop(io::copy(&mut blobs.take(size), &mut io::sink())?),
    }
    blobs.read_exact(&mut [0])?;
    Ok(Some(content))
}

/// A part of what `git fast-export --no-data` writes.
enum Item<'a> {
    File {
        mode: &'a str,
        object: &'a str,
        path: &'a [u8],
    },
    /// Of a commit or a tag.
    Message(&'a [u8]),
    Other(&'a [u8]),
}

fn read_export(mut file: &File, mut each: impl FnMut(Item) -> io::Result<()>) -> io::Result<()> {
    file.rewind()?;
    let mut reader = BufReader::new(file);
    loop {
        let mut line = Vec::new();
        if reader.read_until(b'\n', &mut line)? == 0 {
            return Ok(());
        }
        let words = line
            .strip_suffix(b"\n")
            .unwrap_or(&line)
            .splitn(4, |&byte| byte == b' ');
        match words.collect::<Vec<_>>()[..] {
            [b"data", length] => {
                let length = ascii(length)?.parse().map_err(io::Error::other)?;
                let mut message = Vec::new();
                reader.by_ref().take(length).read_to_end(&mut message)?;
                each(Item::Message(&message))?;
            }
            [b"M", mode, object, path] if mode != b"160000" => {
                let (mode, object) = (ascii(mode)?, ascii(object)?);
                each(Item::File { mode, object, path })?;
            }
            _ => each(Item::Other(&line))?,
        }
    }
}

fn ascii(word: &[u8]) -> io::Result<&str> {
    str::from_utf8(word).map_err(io::Error::other)
}

fn rewrite(
    exported: &File,
    replacements: &Replacements,
    mut stream: BufWriter<File>,
) -> io::Result<File> {
    read_export(exported, |item| match item {
        Item::Other(line) => stream.write_all(line),
        Item::Message(text) => {
            let redacted = credentials::redact(text, false);
            let text = redacted.as_deref().unwrap_or(text);
            writeln!(stream, "data {}", text.len())?;
            stream.write_all(text)
        }
        Item::File { mode, object, path } => {
            let command = match replacements.get(&(object.to_owned(), path.to_vec())) {
                None => format!("M {mode} {object} "),
                Some(Some(mark)) => format!("M {mode} :{mark} "),
                Some(None) => "D ".to_owned(),
            };
            stream.write_all(&[command.as_bytes(), path, b"\n"].concat())
        }
    })?;
    let mut file = stream.into_inner()?;
    file.rewind()?;
    Ok(file)
}
