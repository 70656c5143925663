//! What the server and its clients agree on about a copy of a user's folder: where it lies in the
//! sandbox, and which changes to it may never be applied. Both sides check the latter.

/// The copy, under the default user's home.
pub const COPY: &str = "work";
/// A bare repository under the same home, with the files as they were sent.
pub const BASELINE: &str = ".berth/baseline";
/// In the baseline, the commit of those files. In the copy, where the agent's commits begin.
pub const START_REF: &str = "refs/berth/start";
/// Where an apply keeps its files, at the top of the user's folder.
pub const STAGING: &str = ".berth-apply";

const MAX_PATH_BYTES: usize = 4095;
const MAX_NAME_BYTES: usize = 255;
/// With NTFS's short names for them.
const RESERVED_NAMES: [&str; 6] = [".git", "git~1", ".hg", "hg~1", ".svn", ".jj"];

/// Why no change may write or remove this path.
pub fn path_refusal(path: &str) -> Option<&'static str> {
    if path.contains(char::is_control) {
        return Some("its name holds a control character");
    }
    if path.len() > MAX_PATH_BYTES || path.split('/').any(|name| name.len() > MAX_NAME_BYTES) {
        return Some("its name is too long");
    }
    if names(path).any(|name| matches!(name, "" | "." | "..")) {
        return Some("it does not lie inside the folder");
    }
    names(path)
        .any(is_reserved)
        .then_some("it lies in .git, or in another folder that only tools write")
}

/// Why a symlink at `path` may not have this target.
pub fn link_refusal(path: &str, target: &[u8]) -> Option<&'static str> {
    let target = str::from_utf8(target).unwrap_or_default();
    if target.is_empty() || target.len() > MAX_PATH_BYTES || target.contains(char::is_control) {
        return Some("it is a symlink whose target is not a plain path");
    }
    if last_name(path) == "head" || last_name(path).starts_with(".git") {
        return Some("it is a symlink under a name that git reads");
    }
    let steps = || names(target).filter(|name| !matches!(*name, "" | "."));
    let climbed = steps().take_while(|name| *name == "..").count();
    // After a name, which may be another symlink, `..` could lead anywhere.
    let leaves = target.starts_with(['/', '\\'])
        || climbed > path.matches('/').count()
        || steps()
            .skip(climbed)
            .any(|name| name == ".." || is_reserved(name));
    leaves.then_some("it is a symlink that leads out of the folder or into .git")
}

/// Why a file at `path` may not have this content. Git takes a folder with such a `HEAD` for a
/// repository, and runs the programs that its `config` names.
pub fn file_refusal(path: &str, content: &[u8]) -> Option<&'static str> {
    let names_commit = |start: &[u8; 40]| start.iter().all(u8::is_ascii_hexdigit);
    let is_head = content.starts_with(b"ref:") || content.first_chunk().is_some_and(names_commit);
    (is_head && last_name(path) == "head").then_some("it would turn its folder into a repository")
}

/// Whether some filesystem would take this name for that of a tool's own folder.
pub fn is_reserved(name: &str) -> bool {
    let name = fold(name);
    name == STAGING || RESERVED_NAMES.contains(&name.as_str())
}

/// The name as the most lenient filesystem reads it.
pub fn fold(name: &str) -> String {
    const FULL_WIDTH_OFFSET: u32 = 0xfee0;
    let plain = |letter: char| match letter {
        // Filesystems that fold case skip these, and so does HFS+.
        '\u{ad}' | '\u{34f}' | '\u{61c}' | '\u{115f}' | '\u{1160}' | '\u{17b4}' | '\u{17b5}' => {
            None
        }
        '\u{180b}'..='\u{180f}' | '\u{200b}'..='\u{200f}' | '\u{202a}'..='\u{202e}' => None,
        '\u{2060}'..='\u{206f}' | '\u{3164}' | '\u{fe00}'..='\u{fe0f}' | '\u{feff}' => None,
        '\u{ffa0}' | '\u{fff0}'..='\u{fff8}' | '\u{1bca0}'..='\u{1bca3}' => None,
        '\u{1d173}'..='\u{1d17a}' | '\u{e0000}'..='\u{e0fff}' => None,
        '\u{ff01}'..='\u{ff5e}' => char::from_u32(u32::from(letter) - FULL_WIDTH_OFFSET),
        '\u{130}' | '\u{131}' => Some('i'),
        '\u{17f}' => Some('s'),
        _ => Some(letter),
    };
    let name: String = name.chars().filter_map(plain).collect();
    // NTFS drops a stream's name, and dots and spaces at the end.
    let name = name.split(':').next().unwrap_or_default();
    name.trim_end_matches(['.', ' ']).to_lowercase()
}

fn names(path: &str) -> impl Iterator<Item = &str> {
    path.split(['/', '\\'])
}

fn last_name(path: &str) -> String {
    fold(names(path).last().unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_spelling_leads_outside_or_into_git() {
        for path in [
            "",
            "/etc/passwd",
            "../x",
            "a/../../x",
            "a//b",
            "a\\..\\..\\x",
            ".git",
            "a/.GiT/config",
            ".git./config",
            ".git /config",
            ".git::$INDEX_ALLOCATION/config",
            "GIT~1/config",
            ".g\u{200c}it/config",
            ".g\u{131}t/config",
            "\u{ff0e}\u{ff47}it/config",
            "a\\.git\\config",
            ".hg/hgrc",
            ".Berth-Apply/old/x",
            "a\x1b[2J",
        ] {
            assert!(path_refusal(path).is_some(), "{path:?}");
        }
        for path in [".gitignore", ".github/x.yml", "é/a b", "a..b", "-rf", "a:b"] {
            assert_eq!(path_refusal(path), None, "{path:?}");
        }
    }

    #[test]
    fn a_symlink_stays_in_the_folder() {
        for target in ["", "/etc", "../..", "b/../..", "../.GIT/hooks", "./../../x"] {
            assert!(link_refusal("a/l", target.as_bytes()).is_some(), "{target}");
        }
        for target in ["b", "../b/c", "./b/", ".."] {
            assert_eq!(link_refusal("a/l", target.as_bytes()), None, "{target}");
        }
        assert!(link_refusal(".gitmodules", b"x").is_some());
    }

    #[test]
    fn no_folder_becomes_a_repository() {
        assert!(file_refusal("docs/head", b"ref: refs/heads/main\n").is_some());
        assert!(file_refusal("HEAD", &[b'a'; 40]).is_some());
        assert!(link_refusal("HEAD", b"refs/heads/main").is_some());
        assert_eq!(file_refusal("bin/head", b"#!/bin/sh\n"), None);
    }
}
