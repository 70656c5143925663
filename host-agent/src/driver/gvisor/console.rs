//! A machine's standard streams. They are files in memory that cannot grow, so its output is
//! bounded and needs no reader. `runsc` also hands them to `nobody`, which rules out real files.

use std::fs::{self, File};
use std::io::{self, Read, Seek};
use std::os::unix::fs::FileExt;
use std::path::Path;

use nix::fcntl::{FcntlArg, SealFlag, fcntl};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::unistd::Pid;

use crate::driver::{DriverError, IoContext};

const NAME: &str = "berth-console";
const CAPACITY_BYTES: usize = 64 << 10;
const LINES_QUOTED: usize = 3;
const CHARACTERS_QUOTED: usize = 400;

pub struct Console(File);

impl Console {
    pub fn new() -> Result<Self, DriverError> {
        let file = sealed(NAME, |file| file.set_len(CAPACITY_BYTES as u64));
        file.map(Self).context("make the sandbox's console")
    }

    /// Finds the console of a machine that an earlier host agent started.
    pub fn held_by(sentry: Pid) -> Option<Self> {
        let wanted = format!("/memfd:{NAME} (deleted)");
        let descriptors = fs::read_dir(format!("/proc/{sentry}/fd")).ok()?;
        let mut paths = descriptors.flatten().map(|entry| entry.path());
        let path =
            paths.find(|path| fs::read_link(path).is_ok_and(|to| to == Path::new(&wanted)))?;
        File::open(path).ok().map(Self)
    }

    pub fn writer(&self) -> io::Result<File> {
        self.0.try_clone()
    }

    pub fn first_line(&self) -> String {
        start_of(&self.0).into_iter().next().unwrap_or_default()
    }

    /// The start of the sentry's crash report if there is one, else the end of the output.
    pub fn last_words(&self, crash_log: &Path) -> String {
        let mut lines = File::open(crash_log).map_or_else(|_| Vec::new(), |log| start_of(&log));
        lines.truncate(LINES_QUOTED);
        if lines.is_empty() {
            lines = start_of(&self.0);
            lines.drain(..lines.len().saturating_sub(LINES_QUOTED));
        }
        lines.join("; ")
    }
}

fn start_of(file: &File) -> Vec<String> {
    let mut bytes = vec![0; CAPACITY_BYTES];
    let length = file.read_at(&mut bytes, 0).unwrap_or(0);
    printable_lines(&bytes[..length])
}

/// A standard input that holds `content`.
pub fn input(mut content: impl Read) -> io::Result<File> {
    sealed("berth-input", |file| {
        io::copy(&mut content, file)?;
        file.rewind()
    })
}

fn sealed(name: &str, fill: impl FnOnce(&mut File) -> io::Result<()>) -> io::Result<File> {
    let flags = MFdFlags::MFD_CLOEXEC | MFdFlags::MFD_ALLOW_SEALING;
    let mut file = File::from(memfd_create(name, flags)?);
    fill(&mut file)?;
    fcntl(&file, FcntlArg::F_ADD_SEALS(SealFlag::F_SEAL_GROW))?;
    Ok(file)
}

/// The guest writes this text, and it ends up in logs and terminals.
fn printable_lines(bytes: &[u8]) -> Vec<String> {
    let printable = |line: &str| {
        let characters = line.chars().filter(|character| !character.is_control());
        characters.take(CHARACTERS_QUOTED).collect::<String>()
    };
    let text = String::from_utf8_lossy(bytes);
    let lines = text.lines().map(printable);
    lines.filter(|line| !line.trim().is_empty()).collect()
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[test]
    fn output_beyond_the_capacity_is_refused() {
        let mut writer = Console::new().unwrap().writer().unwrap();
        writer.write_all(&[b'x'; CAPACITY_BYTES]).unwrap();
        writer.write_all(b"x").unwrap_err();
    }

    #[test]
    fn last_words_are_the_last_lines_unless_the_sentry_crashed() {
        let console = Console::new().unwrap();
        let mut crash_log = tempfile::NamedTempFile::new().unwrap();
        let output = b"one\ntwo\n\nthree\x1b\x07\nfour\n";
        console.writer().unwrap().write_all(output).unwrap();
        assert_eq!(console.last_words(crash_log.path()), "two; three; four");

        crash_log.write_all(b"panic: why\n\na\nb\nc\n").unwrap();
        assert_eq!(console.last_words(crash_log.path()), "panic: why; a; b");
    }
}
