//! The pipes or the terminal between the agent and a process.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::{OpenOptionsExt, fchown};
use std::sync::Arc;

use berth_proto::guest::{OutputStream, TerminalSize};
use bytes::Bytes;
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::pty::{posix_openpt, ptsname_r, unlockpt};
use nix::sys::termios::{InputFlags, SetArg, tcgetattr, tcsetattr};
use nix::unistd::{pipe2, read, write};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use crate::accounts::Account;
use crate::failure::{Context, Failure, Result};
use crate::sys;

const READ_BYTES: usize = 64 << 10;
const DEFAULT_SIZE: (u16, u16) = (80, 24);

/// The agent's end of a pipe or terminal.
pub struct Endpoint(AsyncFd<OwnedFd>);

impl Endpoint {
    fn new(fd: OwnedFd, interest: Interest) -> io::Result<Arc<Self>> {
        fcntl(&fd, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
        Ok(Arc::new(Self(sys::register(fd, interest)?)))
    }

    /// Gives `None` once no writer is left. It may be cancelled without losing bytes.
    pub async fn read(&self) -> Option<Bytes> {
        loop {
            let mut ready = self.0.readable().await.ok()?;
            match self.read_now() {
                Ok(bytes) if !bytes.is_empty() => return Some(bytes),
                // Under gVisor a terminal that has hung up says so only by its readiness.
                Err(Errno::EAGAIN) if !ready.ready().is_read_closed() => ready.clear_ready(),
                _ => return None,
            }
        }
    }

    pub fn read_now(&self) -> nix::Result<Bytes> {
        let mut buffer = [0; READ_BYTES];
        let length = read(&self.0, &mut buffer)?;
        Ok(Bytes::copy_from_slice(&buffer[..length]))
    }

    pub async fn write_all(&self, mut bytes: &[u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            let mut ready = self.0.writable().await?;
            match write(&self.0, bytes) {
                Ok(written) => bytes = &bytes[written..],
                Err(Errno::EAGAIN) if ready.ready().is_write_closed() => Err(Errno::EPIPE)?,
                Err(Errno::EAGAIN) => ready.clear_ready(),
                Err(errno) => Err(errno)?,
            }
        }
        Ok(())
    }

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

pub type Source = (OutputStream, Arc<Endpoint>);

pub struct Streams {
    /// The process's standard input, output and error.
    pub child: [OwnedFd; 3],
    pub input: Option<Arc<Endpoint>>,
    pub outputs: [Option<Source>; 2],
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
            (reader, Some(Endpoint::new(writer, Interest::WRITABLE)?))
        } else {
            (File::open("/dev/null")?.into(), None)
        };
        let ((output, stdout), (errors, stderr)) = (pipe()?, pipe()?);
        Ok(Self {
            child: [stdin, stdout, stderr],
            input,
            outputs: [
                Some((
                    OutputStream::Stdout,
                    Endpoint::new(output, Interest::READABLE)?,
                )),
                Some((
                    OutputStream::Stderr,
                    Endpoint::new(errors, Interest::READABLE)?,
                )),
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
        let master = Endpoint::new(master.into(), Interest::READABLE | Interest::WRITABLE)?;
        Ok(Self {
            child: [device.try_clone()?, device.try_clone()?, device],
            input: Some(master.clone()),
            outputs: [Some((OutputStream::Terminal, master)), None],
        })
    }
}
