//! The pipes or the terminal between the agent and a process.

use std::fs::File;
use std::io::{self, ErrorKind::WouldBlock};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::{OpenOptionsExt, fchown};

use berth_proto::guest::{OutputStream, TerminalSize};
use bytes::Bytes;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::pty::{posix_openpt, ptsname_r, unlockpt};
use nix::sys::termios::{InputFlags, SetArg, tcgetattr, tcsetattr};
use nix::unistd::{pipe2, read};
use tokio::io::Interest;
use tokio::net::unix::pipe::{Receiver, Sender};

use crate::accounts::Account;
use crate::failure::{Context, Failure, Result};
use crate::sys;

const READ_BYTES: usize = 64 << 10;
const DEFAULT_SIZE: (u16, u16) = (80, 24);

/// The agent's end of a process's output.
pub struct Outlet(Receiver);

impl Outlet {
    pub fn new(fd: OwnedFd) -> io::Result<Self> {
        Receiver::from_owned_fd_unchecked(non_blocking(fd)?).map(Self)
    }

    /// Gives `None` once no writer is left. It may be cancelled without losing bytes.
    pub async fn read(&self) -> Option<Bytes> {
        loop {
            let ready = self.0.ready(Interest::READABLE).await.ok()?;
            match crate::ready::read_now(&self.0, || self.read_now()) {
                Ok(bytes) if !bytes.is_empty() => return Some(bytes),
                // Under gVisor a terminal that has hung up says so only by its readiness.
                Err(error) if error.kind() == WouldBlock && !ready.is_read_closed() => {}
                _ => return None,
            }
        }
    }

    pub fn read_now(&self) -> io::Result<Bytes> {
        let mut buffer = [0; READ_BYTES];
        let length = read(&self.0, &mut buffer)?;
        Ok(Bytes::copy_from_slice(&buffer[..length]))
    }
}

fn inlet(fd: OwnedFd) -> io::Result<Sender> {
    Sender::from_owned_fd_unchecked(non_blocking(fd)?)
}

fn non_blocking(fd: OwnedFd) -> io::Result<OwnedFd> {
    fcntl(&fd, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
    Ok(fd)
}

pub struct Terminal(OwnedFd);

impl Terminal {
    pub fn resize(&self, size: TerminalSize) -> Result<()> {
        let side = |cells: u32, default| match u16::try_from(cells) {
            Ok(0) => Ok(default),
            Ok(cells) => Ok(cells),
            Err(_) => Err(Failure::invalid(format!(
                "a terminal cannot be {cells} cells across"
            ))),
        };
        let (cols, rows) = (
            side(size.cols, DEFAULT_SIZE.0)?,
            side(size.rows, DEFAULT_SIZE.1)?,
        );
        sys::set_window_size(self.0.as_fd(), cols, rows).context("size the terminal")
    }
}

pub type Source = (OutputStream, Outlet);

pub struct Streams {
    /// The process's standard input, output and error.
    pub child: [OwnedFd; 3],
    pub input: Option<Sender>,
    pub terminal: Option<Terminal>,
    /// Each becomes an [`Outlet`] while the process is already starting.
    pub outputs: [Option<(OutputStream, OwnedFd)>; 2],
}

impl Streams {
    pub fn pipes(owner: &Account, with_input: bool) -> io::Result<Self> {
        let pipe = || -> io::Result<_> {
            let (reader, writer) = pipe2(OFlag::O_CLOEXEC)?;
            // Opening /dev/stdout opens the pipe anew, which only its owner may do.
            fchown(&reader, Some(owner.uid), Some(owner.gid))?;
            Ok((reader, writer))
        };
        let (stdin, input) = if with_input {
            let (reader, writer) = pipe()?;
            (reader, Some(inlet(writer)?))
        } else {
            (File::open("/dev/null")?.into(), None)
        };
        let ((output, stdout), (errors, stderr)) = (pipe()?, pipe()?);
        Ok(Self {
            child: [stdin, stdout, stderr],
            input,
            terminal: None,
            outputs: [
                Some((OutputStream::Stdout, output)),
                Some((OutputStream::Stderr, errors)),
            ],
        })
    }

    pub fn terminal(owner: &Account) -> io::Result<Self> {
        let master = posix_openpt(OFlag::O_RDWR | OFlag::O_NOCTTY | OFlag::O_CLOEXEC)?;
        unlockpt(&master)?;
        let mut options = File::options();
        options.read(true).write(true).custom_flags(libc::O_NOCTTY);
        let device = OwnedFd::from(options.open(ptsname_r(&master)?)?);
        fchown(&device, Some(owner.uid), None)?;
        let mut settings = tcgetattr(&device)?;
        settings.input_flags |= InputFlags::IUTF8;
        tcsetattr(&device, SetArg::TCSANOW, &settings)?;
        let master = OwnedFd::from(master);
        Ok(Self {
            child: [device.try_clone()?, device.try_clone()?, device],
            input: Some(inlet(master.try_clone()?)?),
            terminal: Some(Terminal(master.try_clone()?)),
            outputs: [Some((OutputStream::Terminal, master)), None],
        })
    }
}
