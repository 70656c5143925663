//! Turns the paths in calls into absolute ones.

use std::path::{Component, Path, PathBuf};

use crate::failure::{Failure, Result};

pub struct Paths {
    home: PathBuf,
    workdir: String,
}

impl Paths {
    pub fn new(home: &str, workdir: &str) -> Self {
        Self {
            home: Path::new("/").join(home),
            workdir: workdir.into(),
        }
    }

    pub fn resolve(&self, path: &str) -> Result<PathBuf> {
        let path = if path.is_empty() { &self.workdir } else { path };
        if path.contains('\0') {
            return Err(Failure::invalid("a path cannot hold a NUL byte"));
        }
        let path = match path.strip_prefix('~') {
            Some(rest) if rest.is_empty() || rest.starts_with('/') => rest.trim_start_matches('/'),
            _ => path,
        };
        Ok(normalize(&self.home.join(path)))
    }

    /// For calls that destroy what they name, where an unset variable must not cost the workdir.
    pub fn resolve_named(&self, path: &str) -> Result<PathBuf> {
        let resolved = self.resolve(path)?;
        if path.is_empty() || resolved.parent().is_none() {
            return Err(Failure::invalid(
                "name a path: not an empty one, and not the root",
            ));
        }
        Ok(resolved)
    }
}

/// Removes `.` and `..` by the text alone, as E2B does.
pub fn normalize(path: &Path) -> PathBuf {
    let mut normal = PathBuf::new();
    for component in path.components() {
        match component {
            Component::ParentDir => drop(normal.pop()),
            other => normal.push(other),
        }
    }
    normal
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn relative_paths_start_at_home_and_an_empty_one_is_the_workdir() {
        let paths = Paths::new("/home/user", "/code");
        for (given, expected) in [
            ("", "/code"),
            (".", "/home/user"),
            ("~", "/home/user"),
            ("~//a/", "/home/user/a"),
            ("~draft", "/home/user/~draft"),
            ("./a/../b", "/home/user/b"),
            ("../../../../etc", "/etc"),
            ("/tmp/./x", "/tmp/x"),
        ] {
            assert_eq!(
                paths.resolve(given).unwrap().as_os_str(),
                expected,
                "{given}"
            );
        }
        assert_eq!(
            Paths::new("/root", "").resolve("").unwrap().as_os_str(),
            "/root"
        );
        assert!(paths.resolve("a\0b").is_err());
    }

    #[test]
    fn neither_nothing_nor_the_root_can_be_removed() {
        let paths = Paths::new("/home/user", "");
        for path in ["", "/", "../..", "/tmp/.."] {
            assert!(paths.resolve_named(path).is_err(), "{path}");
        }
        assert!(paths.resolve_named("~").is_ok());
    }
}
