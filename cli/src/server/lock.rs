//! The lock by which one `berth up` at a time runs an installation.
//!
//! It is a POSIX record lock: the kernel names its holder, frees it however the holder ends, and
//! passes it to no child, so sandboxes that outlive us do not keep it.

use std::fs::File;
use std::io::ErrorKind;
use std::path::Path;

use anyhow::{Context, Result};
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, fcntl};
use nix::libc;
use nix::unistd::Pid;

pub struct Lock {
    _file: File,
}

impl Lock {
    /// `None` if another process holds it.
    pub fn take(path: &Path) -> Result<Option<Self>> {
        let failed = || format!("cannot lock {}", path.display());
        let file = File::create(path).with_context(failed)?;
        match fcntl(&file, FcntlArg::F_SETLK(&whole_file()?)) {
            Ok(_) => Ok(Some(Self { _file: file })),
            Err(Errno::EAGAIN | Errno::EACCES) => Ok(None),
            Err(error) => Err(error).with_context(failed),
        }
    }

    /// Not for the holder itself, whose lock would end when this closes the file.
    pub fn holder(path: &Path) -> Result<Option<Pid>> {
        let failed = || format!("cannot read {}", path.display());
        let file = match File::open(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            opened => opened.with_context(failed)?,
        };
        let mut lock = whole_file()?;
        fcntl(&file, FcntlArg::F_GETLK(&mut lock)).with_context(failed)?;
        // A holder in another PID namespace shows as 0, which to `kill` means our own group.
        let held = i32::from(lock.l_type) != libc::F_UNLCK && lock.l_pid > 0;
        Ok(held.then(|| Pid::from_raw(lock.l_pid)))
    }
}

fn whole_file() -> Result<libc::flock> {
    Ok(libc::flock {
        l_type: libc::F_WRLCK.try_into()?,
        l_whence: libc::SEEK_SET.try_into()?,
        l_start: 0,
        l_len: 0,
        l_pid: 0,
    })
}
