//! Writes what came from a sandbox to the local disk.
//!
//! The sandbox chose every name, mode and length. Nothing is written outside the target or through
//! a symlink, no symlink that leads out is made, and a file is replaced only by a whole one.

use std::cell::Cell;
use std::ffi::OsStr;
use std::io::{self, BufWriter, Read, Write};
use std::path::{Component, Path};

use anyhow::{Context, Result, anyhow, bail, ensure};
use cap_std::ambient_authority;
use cap_std::fs::{Dir, OpenOptions, OpenOptionsExt};
use tar::{Entry, EntryType};

/// Without setuid, setgid and sticky.
pub const PERMISSION_BITS: u32 = 0o777;
/// The tar library holds long names and extended headers in memory.
const MAX_HEADER_BYTES: u64 = 1 << 20;
const MAX_SKIPS_NAMED: usize = 20;
const BUFFER_BYTES: usize = 256 << 10;

/// Saves one file under a name that the user chose.
pub fn save_file(path: &Path, mode: u32, content: impl Read) -> Result<()> {
    let (directory, name) = split(path)?;
    // Renaming over /dev/null would do lasting harm.
    if let Ok(existing) = directory.symlink_metadata(name) {
        ensure!(
            existing.is_file(),
            "it is not a regular file; give another name"
        );
    }
    write_file(&directory, name, mode, None, content)
}

fn split(path: &Path) -> Result<(Dir, &OsStr)> {
    let name = path.file_name().context("it has no name of its own")?;
    let parent = path.parent().filter(|parent| parent != &Path::new(""));
    Ok((Target::open(parent.unwrap_or(Path::new(".")))?.root, name))
}

/// The directory that an archive is unpacked into.
pub struct Target {
    root: Dir,
}

impl Target {
    /// The directory that the user named, wherever that name leads.
    pub fn open(path: &Path) -> Result<Self> {
        std::fs::create_dir_all(path)?;
        let root = Dir::open_ambient_dir(path, ambient_authority())?;
        Ok(Self { root })
    }

    /// A directory whose last name may be an earlier copy's, and so must not be a symlink.
    pub fn make(path: &Path) -> Result<Self> {
        let (parent, name) = split(path)?;
        enter(&parent, name).map(|root| Self { root })
    }

    /// Returns a line for each thing that was left out.
    pub fn unpack(&self, archive: impl Read) -> Result<Vec<String>> {
        let allowance = Cell::new(MAX_HEADER_BYTES);
        let mut archive = tar::Archive::new(Rationed(archive, &allowance));
        let (mut notes, mut skipped) = (Vec::new(), 0);
        for entry in archive.entries()? {
            let mut entry = entry?;
            let path = entry.path()?.into_owned();
            allowance.set(u64::MAX);
            let placed = self.place(&path, &mut entry);
            allowance.set(MAX_HEADER_BYTES);
            if let Placed::Skipped(reason) = placed.with_context(|| path.display().to_string())? {
                skipped += 1;
                if skipped <= MAX_SKIPS_NAMED {
                    notes.push(format!("skipped {}: {reason}", path.display()));
                }
            }
        }
        if skipped > MAX_SKIPS_NAMED {
            notes.push(format!("skipped {} more", skipped - MAX_SKIPS_NAMED));
        }
        // Only the end of the stream says whether the sandbox could read everything.
        io::copy(&mut archive.into_inner(), &mut io::sink())?;
        Ok(notes)
    }

    fn place(&self, path: &Path, entry: &mut Entry<impl Read>) -> Result<Placed> {
        let names = plain_names(path)?;
        let Some((name, parents)) = names.split_last() else {
            return Ok(Placed::Done);
        };
        let directory = self.descend(parents)?;
        let link = entry.link_name()?.unwrap_or_default().into_owned();
        match entry.header().entry_type() {
            EntryType::Directory => drop(enter(&directory, name)?),
            EntryType::Regular => {
                let (mode, size) = (entry.header().mode()?, entry.size());
                write_file(&directory, name, mode, Some(size), entry)?;
            }
            EntryType::Symlink if stays_inside(&link, parents.len()) => {
                replace(&directory, name, |new| Ok(directory.symlink(&link, new)?))?;
            }
            EntryType::Symlink => return Ok(Placed::Skipped("a symlink that leads outside")),
            EntryType::Link => self.hard_link(&link, &directory, name)?,
            _ => return Ok(Placed::Skipped("not a file, a directory or a link")),
        }
        Ok(Placed::Done)
    }

    fn hard_link(&self, original: &Path, directory: &Dir, name: &OsStr) -> Result<()> {
        let names = plain_names(original)?;
        let (original, parents) = names.split_last().context("it links to nothing")?;
        let source = self.descend(parents)?;
        // A second name for a symlink could sit at a depth from which it leads outside.
        let is_file = source.symlink_metadata(original)?.is_file();
        ensure!(is_file, "it is a hard link to something that is not a file");
        replace(directory, name, |new| {
            Ok(source.hard_link(original, directory, new)?)
        })
    }

    fn descend(&self, names: &[&OsStr]) -> Result<Dir> {
        let root = self.root.try_clone()?;
        names
            .iter()
            .try_fold(root, |parent, name| enter(&parent, name))
    }
}

enum Placed {
    Done,
    Skipped(&'static str),
}

fn plain_names(path: &Path) -> Result<Vec<&OsStr>> {
    let parts = path.components().filter(|part| *part != Component::CurDir);
    let names = parts.map(|part| match part {
        Component::Normal(name) => Ok(name),
        _ => Err(anyhow!(
            "the sandbox sent a path that leads outside the target"
        )),
    });
    names.collect()
}

/// Allows `..` only at the start, since after a name, which may be a symlink, it could go anywhere.
fn stays_inside(link: &Path, depth: usize) -> bool {
    let parts = || link.components().filter(|part| *part != Component::CurDir);
    let climbs = parts()
        .take_while(|part| *part == Component::ParentDir)
        .count();
    climbs <= depth
        && parts()
            .skip(climbs)
            .all(|part| matches!(part, Component::Normal(_)))
}

/// Opens a real directory, making it if it is missing.
fn enter(parent: &Dir, name: &OsStr) -> Result<Dir> {
    match parent.symlink_metadata(name) {
        Ok(existing) if existing.is_dir() => {}
        Ok(_) => bail!(
            "{} is a symlink or a file, not a directory; move it away",
            name.display()
        ),
        Err(_) => parent.create_dir(name)?,
    }
    Ok(parent.open_dir(name)?)
}

fn write_file(
    directory: &Dir,
    name: &OsStr,
    mode: u32,
    size: Option<u64>,
    mut content: impl Read,
) -> Result<()> {
    replace(directory, name, |new| {
        let mut options = OpenOptions::new();
        options
            .write(true)
            .create_new(true)
            .mode(mode & PERMISSION_BITS);
        let mut file = BufWriter::with_capacity(BUFFER_BYTES, directory.open_with(new, &options)?);
        let written = io::copy(&mut content, &mut file)?;
        ensure!(size.is_none_or(|size| size == written), "it was cut short");
        Ok(file.flush()?)
    })
}

/// Makes something under a passing name and renames it, which replaces a symlink unfollowed.
fn replace(directory: &Dir, name: &OsStr, make: impl FnOnce(&str) -> Result<()>) -> Result<()> {
    let passing = format!(".berth-partial-{}", std::process::id());
    let made = make(&passing).and_then(|()| Ok(directory.rename(&passing, directory, name)?));
    // Also after a success: renaming a hard link onto its own file leaves both names.
    let _ = directory.remove_file(&passing);
    made
}

/// Fails once it has given as many bytes as the shared allowance held.
struct Rationed<'a, R>(R, &'a Cell<u64>);

impl<R: Read> Read for Rationed<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.0.read(buffer)?;
        let left = self.1.get().checked_sub(length as u64);
        let left = left.ok_or_else(|| io::Error::other("the sandbox sent an oversized header"))?;
        self.1.set(left);
        Ok(length)
    }
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::{PermissionsExt, symlink};
    use std::path::PathBuf;

    use tar::EntryType::{Char, GNULongName, Link, Regular, Symlink};

    use super::*;

    /// Each entry is a kind, a name, and a file's content or a link's target.
    fn archive(entries: &[(EntryType, &str, &str)]) -> Vec<u8> {
        let mut builder = tar::Builder::new(Vec::new());
        for &(kind, name, text) in entries {
            let mut header = tar::Header::new_gnu();
            // The library's own setter refuses the names under test.
            header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
            header.set_entry_type(kind);
            header.set_mode(0o6755);
            let is_link = matches!(kind, Link | Symlink);
            if is_link {
                header.set_link_name_literal(text).unwrap();
            }
            let content = if is_link { "" } else { text };
            header.set_size(content.len() as u64);
            header.set_cksum();
            builder.append(&header, content.as_bytes()).unwrap();
        }
        builder.into_inner().unwrap()
    }

    struct Scene {
        _folder: tempfile::TempDir,
        target: PathBuf,
        outside: PathBuf,
    }

    impl Scene {
        fn new() -> Self {
            let folder = tempfile::tempdir().unwrap();
            let [target, outside] = ["target", "outside"].map(|name| folder.path().join(name));
            fs::create_dir(&target).unwrap();
            fs::create_dir(&outside).unwrap();
            fs::write(outside.join("file"), "mine").unwrap();
            Self {
                _folder: folder,
                target,
                outside,
            }
        }

        fn unpack(&self, archive: &[u8]) -> Result<Vec<String>> {
            let outcome = Target::make(&self.target).unwrap().unpack(archive);
            assert_eq!(fs::read_dir(&self.outside).unwrap().count(), 1);
            assert_eq!(
                fs::read_to_string(self.outside.join("file")).unwrap(),
                "mine"
            );
            outcome
        }
    }

    #[test]
    fn files_and_links_inside_arrive_without_setuid() {
        let scene = Scene::new();
        let entries = [
            (Regular, "./a/f", "x"),
            (Symlink, "b/s", "../a/f"),
            (Link, "h", "a/f"),
        ];
        assert_eq!(scene.unpack(&archive(&entries)).unwrap(), [""; 0]);
        for name in ["a/f", "b/s", "h"] {
            let path = scene.target.join(name);
            assert_eq!(fs::read_to_string(&path).unwrap(), "x");
            assert_eq!(
                path.metadata().unwrap().permissions().mode() & 0o7700,
                0o700
            );
        }
    }

    #[test]
    fn names_that_lead_outside_are_refused() {
        let scene = Scene::new();
        let absolute = scene.outside.join("new");
        for entry in [
            (Regular, "../outside/file", "x"),
            (Regular, absolute.to_str().unwrap(), "x"),
            (Link, "h", "../outside/file"),
        ] {
            let error = scene.unpack(&archive(&[entry])).unwrap_err();
            assert!(format!("{error:#}").contains("leads outside"), "{error:#}");
        }
    }

    #[test]
    fn symlinks_that_lead_outside_and_devices_are_skipped() {
        let scene = Scene::new();
        let entries = [
            (Symlink, "here", "."),
            (Symlink, "a", "here/../outside"),
            (Symlink, "b", "../outside"),
            (Symlink, "c", scene.outside.to_str().unwrap()),
            (Char, "d", ""),
        ];
        assert_eq!(scene.unpack(&archive(&entries)).unwrap().len(), 4);
        assert_eq!(fs::read_dir(&scene.target).unwrap().count(), 1);
    }

    #[test]
    fn nothing_is_written_through_a_symlink() {
        let scene = Scene::new();
        symlink(&scene.outside, scene.target.join("folder")).unwrap();
        symlink(scene.outside.join("file"), scene.target.join("file")).unwrap();
        assert!(Target::make(&scene.target.join("folder")).is_err());
        assert!(save_file(&scene.target.join("file"), 0o644, &b"x"[..]).is_err());
        for entries in [
            &[(Regular, "folder/file", "x")][..],
            &[(Symlink, "inner", "."), (Regular, "inner/new", "x")],
            &[(Symlink, "a/up", ".."), (Link, "up", "a/up")],
        ] {
            assert!(scene.unpack(&archive(entries)).is_err(), "{entries:?}");
        }
        scene.unpack(&archive(&[(Regular, "file", "x")])).unwrap();
        assert!(!scene.target.join("file").is_symlink());
    }

    #[test]
    fn a_cut_file_leaves_the_old_one() {
        let scene = Scene::new();
        fs::write(scene.target.join("f"), "old").unwrap();
        let whole = archive(&[(Regular, "f", "new content")]);
        assert!(scene.unpack(&whole[..515]).is_err());
        assert_eq!(fs::read_to_string(scene.target.join("f")).unwrap(), "old");
        assert_eq!(fs::read_dir(&scene.target).unwrap().count(), 1);
    }

    #[test]
    fn an_endless_name_is_not_held_in_memory() {
        let name = "n".repeat(2 << 20);
        let entries = [
            (GNULongName, "././@LongLink", name.as_str()),
            (Regular, "f", ""),
        ];
        let error = Scene::new().unpack(&archive(&entries)).unwrap_err();
        assert!(error.to_string().contains("oversized header"), "{error}");
    }
}
