//! Which files of a folder are not ignored, and which repositories lie in it.

use std::collections::{BTreeSet, HashMap};
use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use berth_proto::changes::is_reserved;

use super::git::Git;
use super::{repository, tree};
use crate::Result;

/// All paths are from the top of the folder.
#[derive(Default)]
pub(super) struct Listing {
    /// None lies behind a symlink. Some may have been deleted, and a submodule that is not checked
    /// out is here as an empty folder.
    pub files: Vec<PathBuf>,
    /// Submodules, linked worktrees and other repositories below the top.
    pub nested: Vec<PathBuf>,
    /// Folders that are git's own under another name, such as bare repositories, or another tool's.
    pub opaque: BTreeSet<PathBuf>,
    is_plain_folder: HashMap<PathBuf, bool>,
}

/// `scratch` is a path at which an empty repository may be made.
pub(super) fn list(top: &Path, scratch: &Path) -> Result<Listing> {
    let git = Git::inside(top);
    let is_in_repository = git.text(&["rev-parse", "--show-toplevel"]).is_ok();
    let is_ignored = || git.text(&["check-ignore", "--quiet", "."]).is_ok();
    let git = match repository::is_top(top) || (is_in_repository && !is_ignored()) {
        true => git,
        false => {
            repository::create(scratch, "sha1", "main", &[])?;
            git.with("--git-dir", scratch).with("--work-tree", top)
        }
    };
    let mut listing = Listing::default();
    listing.add(top, Path::new(""), &git)?;
    Ok(listing)
}

impl Listing {
    fn add(&mut self, top: &Path, prefix: &Path, git: &Git) -> Result<()> {
        let arguments = [
            "ls-files",
            "-z",
            "--cached",
            "--others",
            "--exclude-standard",
        ];
        let output = git.run(&arguments, &[])?;
        // A file in conflict is listed several times.
        let names = BTreeSet::from_iter(output.split(|&byte| byte == 0));
        for name in names
            .into_iter()
            .filter(|name| !matches!(*name, b"" | b"./"))
        {
            let name = name.strip_suffix(b"/").unwrap_or(name);
            let path = prefix.join(OsStr::from_bytes(name));
            if !path
                .parent()
                .is_some_and(|parent| self.may_enter(top, parent))
            {
                continue;
            }
            let full = top.join(&path);
            let is_folder = fs::symlink_metadata(&full).is_ok_and(|found| found.is_dir());
            if !is_folder || !repository::is_top(&full) {
                self.files.push(path);
            } else if self.may_enter(top, &path) {
                self.add(top, &path, &Git::inside(&full))?;
                self.nested.push(path);
            }
        }
        Ok(())
    }

    /// Git goes on listing the files of a folder that has become a symlink to somewhere else.
    fn may_enter(&mut self, top: &Path, folder: &Path) -> bool {
        let (Some(parent), Some(name)) = (folder.parent(), folder.file_name()) else {
            return true;
        };
        if let Some(&known) = self.is_plain_folder.get(folder) {
            return known;
        }
        let opened = self
            .may_enter(top, parent)
            .then(|| tree::open(&top.join(folder)).ok());
        let is_plain = opened.flatten().is_some_and(|opened| {
            let is_opaque = is_reserved(&name.to_string_lossy()) || tree::is_git_directory(&opened);
            if is_opaque {
                self.opaque.insert(folder.to_owned());
            }
            !is_opaque
        });
        self.is_plain_folder.insert(folder.to_owned(), is_plain);
        is_plain
    }
}
