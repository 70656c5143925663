//! Which of an upload's entries a `COPY` takes, and the names that they get.

use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use berth_model::Pairs;
use berth_model::limits::quoted;
use glob::{MatchOptions, Pattern};

use super::archive::{Content, Entries, Entry, MAX_UNPACKED_BYTES};
use super::{Source, Transfer};

const MAX_SOURCES: usize = 256;
/// For one `COPY`. Links and wildcards can lead to the same entry many times.
const MAX_ENTRIES_VISITED: usize = 2_000_000;
const MAX_LINKS_FOLLOWED: usize = 16;
const INLINE_MODE: u32 = 0o644;
const ARCHIVE_ENDINGS: [&str; 8] = [
    ".tar", ".tgz", ".tbz2", ".txz", ".tar.gz", ".tar.bz2", ".tar.xz", ".tar.zst",
];
const WITHIN_ONE_NAME: MatchOptions = MatchOptions {
    case_sensitive: true,
    require_literal_separator: true,
    require_literal_leading_dot: false,
};

#[derive(Default)]
pub struct Selection {
    /// By their names below the destination.
    pub entries: Entries,
    /// The files that were named themselves, rather than found in a folder.
    named: Vec<PathBuf>,
    has_folder: bool,
    visited: usize,
}

impl Selection {
    pub fn of(transfer: &Transfer, upload: &Entries, variables: &Pairs) -> Result<Self, String> {
        if transfer.sources.len() > MAX_SOURCES {
            return Err(format!("it has over {MAX_SOURCES} sources"));
        }
        let mut selection = Self::default();
        for source in &transfer.sources {
            match source {
                Source::Pattern(word) => selection.add_pattern(upload, &word.expand(variables)?)?,
                Source::Matched(pattern) => selection.add_matched(upload, pattern)?,
                Source::Inline { name, content } => {
                    let entry = Entry {
                        mode: INLINE_MODE,
                        modified: 0,
                        content: Content::Inline(content.expand(variables)?.into()),
                    };
                    selection.add_file(Path::new(name), &entry);
                }
            }
        }
        if let Some(mode) = &transfer.mode {
            let mode = parse_mode(&mode.expand(variables)?)?;
            let entries = selection.entries.values_mut();
            entries.for_each(|entry| entry.mode = mode);
        }
        selection.check(transfer.refuses_archives)?;
        Ok(selection)
    }

    /// Whether the destination may be a new name for it.
    pub fn is_one_file(&self) -> bool {
        !self.has_folder && self.entries.len() == 1
    }

    /// Times are left out, as Docker leaves them out of its cache's keys.
    pub fn digest(&self) -> String {
        let mut hasher = blake3::Hasher::new();
        hasher.update(&[u8::from(self.is_one_file())]);
        for (name, entry) in &self.entries {
            let (kind, hash) = match &entry.content {
                Content::Directory => (b'd', blake3::hash(b"")),
                Content::Symlink(target) => (b'l', blake3::hash(target.as_os_str().as_bytes())),
                Content::Inline(bytes) => (b'f', blake3::hash(bytes)),
                Content::Stored { hash, .. } => (b'f', *hash),
            };
            hasher.update(blake3::hash(name.as_os_str().as_bytes()).as_bytes());
            hasher.update(&[kind]).update(&entry.mode.to_le_bytes());
            hasher.update(hash.as_bytes());
        }
        hasher.finalize().to_string()
    }

    fn check(&self, refuses_archives: bool) -> Result<(), String> {
        if self.entries.values().map(Entry::size).sum::<u64>() > MAX_UNPACKED_BYTES {
            return Err(format!("it copies over {} MiB", MAX_UNPACKED_BYTES >> 20));
        }
        let mut names = self.named.iter().map(|name| name.to_string_lossy());
        match names.find(|name| ARCHIVE_ENDINGS.iter().any(|ending| name.ends_with(ending))) {
            Some(name) if refuses_archives => Err(format!(
                "ADD of the archive {} is not supported; COPY it and RUN tar",
                quoted(&name)
            )),
            _ => Ok(()),
        }
    }

    fn add_pattern(&mut self, upload: &Entries, text: &str) -> Result<(), String> {
        let path = cleaned(Path::new(text));
        if !is_wildcard(text) || upload.contains_key(&path) {
            return self.add_followed(upload, &path);
        }
        let pattern = Pattern::new(&path.to_string_lossy().replace("[^", "[!"));
        let pattern = pattern.map_err(|error| format!("{}: {}", quoted(text), error.msg))?;
        self.visit(upload.len())?;
        let matches = |name: &&PathBuf| pattern.matches_path_with(name, WITHIN_ONE_NAME);
        let mut matched = upload.keys().filter(matches);
        matched.try_for_each(|name| self.add_followed(upload, name))
    }

    /// A link that is itself a source stands for its target, within the upload.
    fn add_followed(&mut self, upload: &Entries, name: &Path) -> Result<(), String> {
        let mut path = name.to_owned();
        for _ in 0..MAX_LINKS_FOLLOWED {
            match upload.get(&path).map(|entry| &entry.content) {
                Some(Content::Symlink(target)) => path = cleaned(&path.with_file_name(target)),
                _ => break,
            }
        }
        self.add(upload, &path, name)
    }

    fn add_matched(&mut self, upload: &Entries, text: &str) -> Result<(), String> {
        let path = cleaned(Path::new(text));
        if upload.contains_key(&path) {
            return self.add(upload, &path, &path);
        }
        let is_plain = |part: &&std::ffi::OsStr| {
            let part = part.to_string_lossy();
            !is_wildcard(&part) && !part.contains('{')
        };
        let folder: PathBuf = path.iter().take_while(is_plain).collect();
        self.add(upload, &folder, &path)?;
        self.has_folder = folder == path || self.entries.values().any(Entry::is_directory);
        Ok(())
    }

    /// Adds a file under the last part of `name`, or else what a folder holds.
    fn add(&mut self, upload: &Entries, path: &Path, name: &Path) -> Result<(), String> {
        let entry = upload.get(path);
        if let Some(file) = entry.filter(|entry| !entry.is_directory()) {
            self.add_file(name, file);
            return Ok(());
        }
        let held = below(upload, path);
        self.visit(held.len())?;
        if held.is_empty() && entry.is_none() && !path.as_os_str().is_empty() {
            let name = quoted(&name.to_string_lossy());
            return Err(format!(
                "{name} is not among the build's files, or is ignored"
            ));
        }
        self.has_folder = true;
        self.entries.extend(held);
        Ok(())
    }

    fn visit(&mut self, entries: usize) -> Result<(), String> {
        self.visited += entries;
        match self.visited > MAX_ENTRIES_VISITED {
            true => Err(format!(
                "it has to look at over {MAX_ENTRIES_VISITED} files"
            )),
            false => Ok(()),
        }
    }

    fn add_file(&mut self, path: &Path, entry: &Entry) {
        let name = PathBuf::from(path.file_name().unwrap_or_default());
        self.entries.insert(name.clone(), entry.clone());
        self.named.push(name);
    }
}

/// What a folder holds, by the names below it.
pub fn below(entries: &Entries, folder: &Path) -> Entries {
    let from_folder = entries.range(folder.to_owned()..);
    from_folder
        .map_while(|(name, entry)| Some((name.strip_prefix(folder).ok()?, entry)))
        .filter(|(name, _)| !name.as_os_str().is_empty())
        .map(|(name, entry)| (name.to_owned(), entry.clone()))
        .collect()
}

fn is_wildcard(text: &str) -> bool {
    text.contains(['*', '?', '['])
}

/// Relative, and with no way above its start.
pub fn cleaned(path: &Path) -> PathBuf {
    let mut cleaned = PathBuf::new();
    for component in path.components() {
        match component {
            Component::Normal(part) => cleaned.push(part),
            Component::ParentDir => drop(cleaned.pop()),
            _ => {}
        }
    }
    cleaned
}

fn parse_mode(text: &str) -> Result<u32, String> {
    let mode = u32::from_str_radix(text, 8).ok();
    mode.filter(|mode| *mode <= 0o777)
        .ok_or_else(|| format!("the mode {} is not an octal number up to 777", quoted(text)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_selection_cannot_visit_entries_without_end() {
        let entry = |content| Entry {
            mode: 0,
            modified: 0,
            content,
        };
        let folders =
            (0..10).map(|number| (format!("d/{number}").into(), entry(Content::Directory)));
        let (upload, mut selection) = (Entries::from_iter(folders), Selection::default());
        selection.add_pattern(&upload, "d").unwrap();
        selection.visited = MAX_ENTRIES_VISITED - 9;
        for source in ["d", "*/x"] {
            let error = selection.add_pattern(&upload, source).unwrap_err();
            assert!(error.contains("look at over"), "{error}");
        }
    }
}
