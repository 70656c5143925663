//! A folder as a tar, less what its `.dockerignore` names.

use std::fs::{self, File};
use std::io::{self, BufWriter, Seek, Write};
use std::path::Path;

use anyhow::{Context, Result, anyhow};
use glob::{MatchOptions, Pattern};

const IGNORE_FILE: &str = ".dockerignore";
const WITHIN_ONE_NAME: MatchOptions = MatchOptions {
    case_sensitive: true,
    require_literal_separator: true,
    require_literal_leading_dot: false,
};

pub struct Packed {
    /// Has no name, and is ready to be read.
    pub file: File,
    pub digest: String,
}

pub fn pack(folder: &Path) -> Result<Packed> {
    let ignore_file = folder.join(IGNORE_FILE);
    let rules = match fs::read_to_string(&ignore_file) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => String::new(),
        read => read.with_context(|| format!("cannot read {}", ignore_file.display()))?,
    };
    let mut file = tempfile::tempfile().context("cannot make a temporary file")?;
    let mut archive = tar::Builder::new(BufWriter::new(&file));
    // A link to something private outside the folder must stay a link.
    archive.follow_symlinks(false);
    archive.sparse(false);
    let ignored = Ignored::parse(&rules)?;
    add(&mut archive, folder, Path::new(""), &ignored)?;
    archive.into_inner()?.flush()?;
    file.rewind()?;
    let digest = blake3::Hasher::new().update_reader(&file)?.finalize();
    file.rewind()?;
    let digest = digest.to_string();
    Ok(Packed { file, digest })
}

/// In order, so that the same files give the same digest.
fn add(
    archive: &mut tar::Builder<impl Write>,
    folder: &Path,
    name: &Path,
    ignored: &Ignored,
) -> Result<()> {
    let children = fs::read_dir(folder).and_then(Iterator::collect::<io::Result<Vec<_>>>);
    let mut children = children.with_context(|| format!("cannot read {}", folder.display()))?;
    children.sort_by_key(fs::DirEntry::file_name);
    for child in children {
        let (path, name, kind) = (
            child.path(),
            name.join(child.file_name()),
            child.file_type()?,
        );
        let wanted = !ignored.covers(&name);
        if wanted && (kind.is_file() || kind.is_dir() || kind.is_symlink()) {
            let added = archive.append_path_with_name(&path, &name);
            added.with_context(|| format!("cannot read {}", path.display()))?;
        }
        if kind.is_dir() && (wanted || ignored.has_exceptions()) {
            add(archive, &path, &name, ignored)?;
        }
    }
    Ok(())
}

/// Patterns, each with whether it is an exception. The last that matches counts.
struct Ignored(Vec<(Pattern, bool)>);

impl Ignored {
    fn parse(text: &str) -> Result<Self> {
        let mut rules = Vec::new();
        for (number, line) in (1..).zip(text.trim_start_matches('\u{feff}').lines()) {
            let line = line.trim();
            if line.is_empty() || line.starts_with('#') {
                continue;
            }
            let parts = line.trim_start_matches('!').trim_start().split('/');
            let parts = parts.filter(|part| !matches!(*part, "" | "."));
            let pattern = Pattern::new(&Vec::from_iter(parts.map(to_glob)).join("/"));
            let bad =
                |error: glob::PatternError| anyhow!("{IGNORE_FILE} line {number}: {}", error.msg);
            rules.push((pattern.map_err(bad)?, line.starts_with('!')));
        }
        Ok(Self(rules))
    }

    fn covers(&self, name: &Path) -> bool {
        let matches = |pattern: &Pattern| {
            let mut folders = name.ancestors().filter(|path| !path.as_os_str().is_empty());
            folders.any(|path| pattern.matches_path_with(path, WITHIN_ONE_NAME))
        };
        let last = self.0.iter().rfind(|(pattern, _)| matches(pattern));
        last.is_some_and(|(_, is_exception)| !is_exception)
    }

    fn has_exceptions(&self) -> bool {
        self.0.iter().any(|(_, is_exception)| *is_exception)
    }
}

/// One name of a pattern, from Docker's dialect into the library's.
fn to_glob(part: &str) -> String {
    let (mut glob, mut characters) = (String::new(), part.chars());
    while let Some(character) = characters.next() {
        match (character == '\\').then(|| characters.next()).flatten() {
            Some(escaped) => glob.push_str(&Pattern::escape(&escaped.to_string())),
            None => glob.push(character),
        }
    }
    match glob.strip_prefix("**") {
        Some(rest) if !rest.is_empty() => format!("**/*{rest}"),
        _ => glob,
    }
    .replace("[^", "[!")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn patterns_are_read_as_docker_reads_them() {
        let rules =
            "\u{feff}# note\r\n/build/\r\n*.md\r\n!README.md\r\n**/*.pyc\r\n**.log\r\n\\[a]\r\n";
        let ignored = Ignored::parse(rules).unwrap();
        for name in [
            "build",
            "build/a/b",
            "x.md",
            "a.pyc",
            "a/b/c.pyc",
            "a/b.log",
            "[a]",
        ] {
            assert!(ignored.covers(Path::new(name)), "{name}");
        }
        for name in ["a/build", "a/x.md", "README.md", "# note", "a"] {
            assert!(!ignored.covers(Path::new(name)), "{name}");
        }
        let error = Ignored::parse("a\n[b").err().unwrap().to_string();
        assert!(error.contains("line 2"), "{error}");
    }
}
