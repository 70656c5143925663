//! Writes a copy of a folder as one archive: its files, a repository for each of its own, and the
//! baseline against which changes are later found.
//!
//! All that git has to do is done here, since work on many small files is slow in a guest.

use std::collections::{BTreeMap, HashMap};
use std::fs::{self, File, Metadata};
use std::io::{self, BufWriter, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::process::Stdio;

use berth_proto::changes::{BASELINE, COPY, START_REF};
use nix::fcntl::OFlag;
use tar::{EntryType, Header};

use super::credentials::{MAX_SCANNED_BYTES, Verdict};
use super::git::{self, Git};
use super::history::History;
use super::{Copied, CopyOptions, Folder, Local, SCRATCH, Withheld, listing, repository};
use crate::{Error, Mode, Result};

pub(super) const REDACTED: &str = "token, password or key";
const BUFFER_BYTES: usize = 256 << 10;
/// So that the baseline compares bytes, whatever the folder's own attributes ask for.
const NO_CONVERSIONS: &str = "* -text -ident -filter -working-tree-encoding\n";

pub(super) fn pack(folder: &Folder, options: &CopyOptions, into: impl Write) -> Result<Copied> {
    let scratch = tempfile::Builder::new()
        .prefix("berth-copy-")
        .tempdir()
        .local(SCRATCH)?;
    let reference = format!("refs/heads/{}", options.branch);
    let checked = Git::inside(scratch.path()).text(&["check-ref-format", &reference]);
    if let Err(cause) = checked {
        return Err(Error::Invalid(format!(
            "cannot name a branch {:?}: {cause}",
            options.branch
        )));
    }
    let listing = listing::list(&folder.path, &scratch.path().join("listing"))?;
    let mut packer = Packer {
        top: &folder.path,
        options,
        scratch: scratch.path(),
        home: scratch.path().join("home"),
        archive: tar::Builder::new(BufWriter::with_capacity(BUFFER_BYTES, into)),
        withheld: BTreeMap::new(),
        copied: Copied::default(),
    };
    let baseline = packer.home.join(BASELINE);
    repository::create(&baseline, "sha1", "main", &[])?;
    fs::write(baseline.join("info/attributes"), NO_CONVERSIONS).local(SCRATCH)?;
    packer.add_repository(Path::new(""), folder.head())?;
    for nested in &listing.nested {
        // One without a commit is sent as a plain folder.
        if let Some(head) = repository::head(&folder.path.join(nested))? {
            packer.add_repository(nested, Some(&head))?;
        }
    }
    for path in &listing.opaque {
        packer.withhold(path, "a repository that cannot be checked", false, false);
    }
    packer.add_files(&listing.files)?;
    if folder.head.is_none() {
        packer.start_history_at_baseline()?;
    }
    packer.finish()
}

struct Packer<'a, W: Write> {
    top: &'a Path,
    options: &'a CopyOptions,
    scratch: &'a Path,
    /// The repositories, laid out as in the sandbox.
    home: PathBuf,
    archive: tar::Builder<BufWriter<W>>,
    withheld: BTreeMap<String, Withheld>,
    copied: Copied,
}

impl<W: Write> Packer<'_, W> {
    fn withhold(&mut self, path: &Path, reason: &str, redacted: bool, only_in_history: bool) {
        let withheld = Withheld {
            path: path.to_string_lossy().into_owned(),
            reason: reason.to_owned(),
            redacted,
            only_in_history,
        };
        self.withheld.insert(withheld.path.clone(), withheld);
    }

    fn add_repository(&mut self, prefix: &Path, head: Option<&str>) -> Result<()> {
        let (folder, into) = (
            self.top.join(prefix),
            self.home.join(COPY).join(prefix).join(".git"),
        );
        let object_format = match head {
            Some(head) if head.len() == 64 => "sha256",
            _ => "sha1",
        };
        let settings = repository::settings(&folder);
        repository::create(&into, object_format, &self.options.branch, &settings.text)?;
        if !settings.cleaned_remotes.is_empty() {
            let reason = format!(
                "login in the URL of {}",
                settings.cleaned_remotes.join(", ")
            );
            self.withhold(&prefix.join(".git/config"), &reason, true, false);
        }
        let Some(head) = head else { return Ok(()) };

        let history = History {
            folder: &folder,
            prefix,
            head,
            options: self.options,
        };
        let borrower = tempfile::tempdir_in(self.scratch).local(SCRATCH)?;
        let findings = history.pack(object_format, borrower.path(), &into)?;
        self.copied.history_rewritten |= findings.rewritten;
        for (path, (reason, redacted)) in findings.files {
            self.withhold(&prefix.join(path), reason, redacted, true);
        }
        if findings.in_messages {
            self.withhold(
                &prefix.join(".git"),
                "token in a commit's or tag's message",
                true,
                true,
            );
        }
        Git::ours(&into).run(&["read-tree", "HEAD"], &[])?;
        match object_format {
            // So that the baseline stores only the files that were not committed.
            "sha1" => share_packs(&into, &self.home.join(BASELINE)).local(SCRATCH),
            _ => Ok(()),
        }
    }

    /// Each file is read once, for the archive and the baseline alike, so the two cannot differ.
    fn add_files(&mut self, paths: &[PathBuf]) -> Result<()> {
        let git = Git::ours(&self.home.join(BASELINE));
        let mut import = git.spawn(&["fast-import", "--quiet"], Stdio::piped(), Stdio::null())?;
        let stdin = import
            .child
            .stdin
            .take()
            .ok_or(io::ErrorKind::BrokenPipe)
            .local("git")?;
        let mut baseline = BufWriter::with_capacity(BUFFER_BYTES, stdin);
        let now = chrono::Utc::now().timestamp();
        writeln!(
            baseline,
            "commit {START_REF}\ncommitter Berth <agent@berth.invalid> {now} +0000"
        )
        .and_then(|()| git::write_data(&mut baseline, b"The folder as it was copied\n"))
        .local("git")?;
        for path in paths {
            match self.add_file(path, &mut baseline) {
                // Git lists a deleted file until that is committed.
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                added => added.local(format_args!("cannot copy {}", path.display()))?,
            }
        }
        baseline.flush().local("git")?;
        drop(baseline);
        import.finish()
    }

    fn add_file(&mut self, path: &Path, baseline: &mut impl Write) -> io::Result<()> {
        let (source, name) = (self.top.join(path), Path::new(COPY).join(path));
        let found = fs::symlink_metadata(&source)?;
        let (mut header, path_bytes) = (header_of(&found), path.as_os_str().as_bytes());
        if found.is_symlink() {
            let target = fs::read_link(&source)?;
            git::write_inline(baseline, Mode::Symlink.octal(), path_bytes)?;
            git::write_data(baseline, target.as_os_str().as_bytes())?;
            self.copied.files += 1;
            return self.add_link(header, EntryType::Symlink, &name, &target);
        }
        if found.is_dir() {
            header.set_entry_type(EntryType::Directory);
            return self.archive.append_data(&mut header, name, io::empty());
        }
        if !found.is_file() {
            return Ok(());
        }
        let flags = OFlag::O_NOFOLLOW | OFlag::O_NONBLOCK;
        let mut file = File::options()
            .read(true)
            .custom_flags(flags.bits())
            .open(&source)?;
        let (is_scanned, mut content) = (found.len() <= MAX_SCANNED_BYTES, Vec::new());
        if is_scanned {
            file.read_to_end(&mut content)?;
        }
        match self.options.judge(path, &content) {
            Verdict::Send => {}
            Verdict::Redact(redacted) => {
                self.withhold(path, REDACTED, true, false);
                content = redacted;
            }
            Verdict::Withhold(why) => {
                self.withhold(path, why, false, false);
                return Ok(());
            }
        }
        self.copied.files += 1;
        let mode = if found.mode() & 0o100 == 0 {
            Mode::File
        } else {
            Mode::Executable
        };
        git::write_inline(baseline, mode.octal(), path_bytes)?;
        if is_scanned {
            git::write_data(baseline, &content)?;
            header.set_size(content.len() as u64);
            return self
                .archive
                .append_data(&mut header, name, content.as_slice());
        }
        writeln!(baseline, "data {}", found.len())?;
        header.set_size(found.len());
        let mut both = Tee(file.take(found.len()), baseline);
        self.archive.append_data(&mut header, name, &mut both)?;
        match both.0.limit() {
            0 => Ok(()),
            _ => Err(io::Error::other("it shrank while it was read")),
        }
    }

    fn add_link(
        &mut self,
        mut header: Header,
        kind: EntryType,
        name: &Path,
        target: &Path,
    ) -> io::Result<()> {
        header.set_entry_type(kind);
        // Otherwise a short target is tidied, and would show as changed.
        match header.set_link_name_literal(target.as_os_str().as_bytes()) {
            Ok(()) => self.archive.append_data(&mut header, name, io::empty()),
            Err(_) => self.archive.append_link(&mut header, name, target),
        }
    }

    /// A folder without a history gets one of a single commit, since agents expect a repository.
    fn start_history_at_baseline(&self) -> Result<()> {
        let (baseline, copy) = (self.home.join(BASELINE), self.home.join(COPY).join(".git"));
        share_packs(&baseline, &copy).local(SCRATCH)?;
        let start = Git::ours(&baseline).text(&["rev-parse", START_REF])?;
        let names = [
            START_REF.to_owned(),
            format!("refs/heads/{}", self.options.branch),
        ];
        repository::write_references(&copy, &names.map(|name| (name, start.clone())).into())?;
        Git::ours(&copy).run(&["read-tree", "HEAD"], &[]).map(drop)
    }

    fn finish(mut self) -> Result<Copied> {
        self.add_scratch(Path::new(""), &mut HashMap::new())
            .and_then(|()| self.archive.into_inner()?.flush())
            .local("cannot send the history")?;
        self.copied.withheld = self.withheld.into_values().collect();
        Ok(self.copied)
    }

    /// A pack that two repositories share is sent once, and each keeps it if the other is deleted.
    fn add_scratch(&mut self, folder: &Path, sent: &mut HashMap<u64, PathBuf>) -> io::Result<()> {
        for entry in fs::read_dir(self.home.join(folder))? {
            let entry = entry?;
            let (name, found) = (folder.join(entry.file_name()), entry.metadata()?);
            let mut header = header_of(&found);
            if found.is_dir() {
                header.set_entry_type(EntryType::Directory);
                self.archive.append_data(&mut header, &name, io::empty())?;
                self.add_scratch(&name, sent)?;
            } else if let Some(first) = sent.get(&found.ino()) {
                self.add_link(header, EntryType::Link, &name, first)?;
            } else {
                header.set_size(found.len());
                self.archive
                    .append_data(&mut header, &name, File::open(entry.path())?)?;
                sent.insert(found.ino(), name);
            }
        }
        Ok(())
    }
}

fn header_of(found: &Metadata) -> Header {
    let mut header = Header::new_gnu();
    header.set_entry_type(EntryType::Regular);
    header.set_mode(found.mode() & 0o777 | 0o600);
    header.set_mtime(found.mtime().try_into().unwrap_or(0));
    header.set_size(0);
    header.set_uid(0);
    header.set_gid(0);
    header
}

fn share_packs(from: &Path, to: &Path) -> io::Result<()> {
    for pack in fs::read_dir(from.join("objects/pack"))? {
        let pack = pack?;
        let link = to.join("objects/pack").join(pack.file_name());
        if !link.exists() {
            fs::hard_link(pack.path(), link)?;
        }
    }
    Ok(())
}

/// Writes whatever is read from it.
struct Tee<R, W>(R, W);

impl<R: Read, W: Write> Read for Tee<R, W> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.0.read(buffer)?;
        self.1.write_all(&buffer[..length]).map(|()| length)
    }
}
