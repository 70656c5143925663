//! Runs the user's git so that it starts no other program and fetches nothing.

use std::ffi::OsString;
use std::fs::File;
use std::io::{Read, Seek, Write};
use std::path::Path;
use std::process::{Child, Command, Stdio};

use super::{Local, SCRATCH};
use crate::{Error, Result};

const NO_PROGRAMS: [&str; 4] = [
    "core.hooksPath=/dev/null",
    "core.fsmonitor=false",
    "protocol.allow=never",
    "gc.auto=0",
];
/// Set when we are started from a hook or an alias, and meant for another repository.
const LOCATIONS: [&str; 7] = [
    "GIT_DIR",
    "GIT_WORK_TREE",
    "GIT_INDEX_FILE",
    "GIT_COMMON_DIR",
    "GIT_NAMESPACE",
    "GIT_OBJECT_DIRECTORY",
    "GIT_ALTERNATE_OBJECT_DIRECTORIES",
];

pub(super) struct Git {
    options: Vec<OsString>,
    reads_settings: bool,
}

impl Git {
    /// With the settings just as they are, so only for commands that print them.
    pub fn reading_settings(folder: &Path) -> Self {
        Self {
            options: vec!["-C".into(), folder.into()],
            reads_settings: true,
        }
    }

    /// In one of the user's folders.
    pub fn inside(folder: &Path) -> Self {
        let git = Self::reading_settings(folder);
        NO_PROGRAMS
            .into_iter()
            .fold(git, |git, setting| git.with("-c", setting))
    }

    /// In a repository that we made, where none of the user's settings count.
    pub fn ours(git_directory: &Path) -> Self {
        let git = Self {
            reads_settings: false,
            ..Self::inside(git_directory)
        };
        git.with("--git-dir", git_directory)
            .with("-c", "fastimport.unpackLimit=0")
            .with("-c", "core.compression=1")
            .with("-c", "core.ignoreCase=false")
            .with("-c", "core.quotePath=false")
    }

    pub fn with(mut self, option: &str, value: impl Into<OsString>) -> Self {
        self.options.extend([option.into(), value.into()]);
        self
    }

    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new("git");
        command
            .args(&self.options)
            .args(arguments)
            .stdin(Stdio::null());
        command
            .env("GIT_NO_LAZY_FETCH", "1")
            .env("GIT_OPTIONAL_LOCKS", "0");
        for name in LOCATIONS {
            command.env_remove(name);
        }
        if !self.reads_settings {
            command
                .env("GIT_CONFIG_GLOBAL", "/dev/null")
                .env("GIT_CONFIG_NOSYSTEM", "1");
            command
                .env_remove("GIT_CONFIG_COUNT")
                .env_remove("GIT_CONFIG_PARAMETERS");
        }
        command
    }

    pub fn spawn(&self, arguments: &[&str], input: Stdio, output: Stdio) -> Result<Running> {
        let stderr = tempfile::tempfile().local(SCRATCH)?;
        let mut command = self.command(arguments);
        command
            .stdin(input)
            .stdout(output)
            .stderr(stderr.try_clone().local(SCRATCH)?);
        Ok(Running {
            child: command
                .spawn()
                .local("cannot run git, which must be installed")?,
            name: arguments.first().copied().unwrap_or_default().to_owned(),
            stderr,
        })
    }

    pub fn run(&self, arguments: &[&str], input: &[u8]) -> Result<Vec<u8>> {
        let mut running = self.spawn(arguments, file_of(input)?.into(), Stdio::piped())?;
        let mut output = Vec::new();
        if let Some(mut stdout) = running.child.stdout.take() {
            stdout.read_to_end(&mut output).local("git's output")?;
        }
        running.finish().map(|()| output)
    }

    /// Without the line's end.
    pub fn text(&self, arguments: &[&str]) -> Result<String> {
        let output = self.run(arguments, &[])?;
        Ok(String::from_utf8_lossy(&output)
            .trim_end_matches('\n')
            .to_owned())
    }
}

/// Dropping it ends the command.
pub(super) struct Running {
    pub child: Child,
    name: String,
    stderr: File,
}

impl Running {
    pub fn finish(mut self) -> Result<()> {
        if self.child.wait().local("git")?.success() {
            return Ok(());
        }
        let mut said = Vec::new();
        self.stderr.rewind().local(SCRATCH)?;
        self.stderr.read_to_end(&mut said).local(SCRATCH)?;
        let said = String::from_utf8_lossy(&said);
        let cause = said.lines().find(|line| line.starts_with("fatal:"));
        let cause = cause.or(said.lines().next()).unwrap_or("no reason given");
        Err(Error::Local(format!("git {} failed: {cause}", self.name)))
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        // Both do nothing if it has ended.
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// Input that cannot block on output that is still unread.
pub(super) fn file_of(bytes: &[u8]) -> Result<File> {
    let mut file = tempfile::tempfile().local(SCRATCH)?;
    file.write_all(bytes)
        .and_then(|()| file.rewind())
        .local(SCRATCH)?;
    Ok(file)
}

/// A path or a value in the quotes that `git fast-import` and git's configuration read.
pub(super) fn quote(text: &[u8]) -> Vec<u8> {
    let mut quoted = vec![b'"'];
    for &byte in text {
        match byte {
            b'"' | b'\\' => quoted.extend([b'\\', byte]),
            b'\n' => quoted.extend(b"\\n"),
            _ => quoted.push(byte),
        }
    }
    quoted.push(b'"');
    quoted
}

/// The `data` command of `git fast-import`.
pub(super) fn write_data(stream: &mut impl Write, data: &[u8]) -> std::io::Result<()> {
    writeln!(stream, "data {}", data.len())?;
    stream.write_all(data)?;
    writeln!(stream)
}

/// Its command that sets a file, to be followed by the file's `data`.
pub(super) fn write_inline(
    stream: &mut impl Write,
    mode: &str,
    path: &[u8],
) -> std::io::Result<()> {
    stream.write_all(&[b"M ", mode.as_bytes(), b" inline ", &quote(path), b"\n"].concat())
}
