//! Starts a program with one `vfork` and one `exec`.
//!
//! `std` would `fork` in order to change user, and under gVisor a second address space costs more
//! than all else that the agent does for a command.
#![expect(unsafe_code, reason = "no safe wrapper for vfork")]

use std::collections::HashMap;
use std::convert::Infallible;
use std::ffi::{CString, c_char, c_int, c_void};
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::ptr;

use berth_proto::guest::Claim;
use nix::errno::Errno;
use nix::sys::signal::SigSet;
use nix::unistd::Pid;

use super::family::{Family, Mark};
use crate::accounts::Account;
use crate::failure::{Context, Failure, Result};

const CHILD_STACK_BYTES: usize = 32 << 10;

#[derive(Clone, Copy)]
pub enum Workdir<'a> {
    /// Entered with the user's rights.
    Path(&'a Path),
    /// Where the caller of `sudo` already is.
    Open(BorrowedFd<'a>),
}

pub struct Launch<'a> {
    /// The program, then its arguments.
    pub argv: &'a [Vec<u8>],
    pub env: &'a HashMap<Vec<u8>, Vec<u8>>,
    pub workdir: Workdir<'a>,
    pub account: &'a Account,
    pub claim: &'a Claim,
    pub stdio: [BorrowedFd<'a>; 3],
    /// Makes standard input the controlling terminal.
    pub takes_terminal: bool,
    pub mark: Mark,
}

#[derive(Clone, Copy)]
enum Step {
    Prepare,
    EnterWorkdir,
    Execute,
}

impl Launch<'_> {
    pub fn spawn(&self) -> Result<Family> {
        let mut outcome = self.attempt(self.argv)?;
        if let Err((Step::Execute, Errno::ENOEXEC)) = outcome {
            // As with `execvp`, a script without `#!` is the shell's to run.
            let shell = ["/bin/sh", "-c", r#"exec "$0" "$@""#].map(Vec::from);
            outcome = self.attempt(&[&shell, self.argv].concat())?;
        }
        let (leader, mark) = match outcome {
            Ok(leader) => (leader, self.mark),
            Err((step, errno)) => return Err(self.explain(step, errno)),
        };
        Ok(Family { leader, mark })
    }

    fn attempt(&self, argv: &[Vec<u8>]) -> Result<std::result::Result<Pid, (Step, Errno)>> {
        let program = argv.first().filter(|program| !program.is_empty());
        let program = program.ok_or_else(|| Failure::invalid("the command names no program"))?;
        let search_path = self.env.get(&b"PATH"[..]).map_or(&[][..], Vec::as_slice);
        let workdir = match self.workdir {
            Workdir::Path(path) => path.as_os_str().as_bytes(),
            Workdir::Open(_) => b".",
        };
        let mut child = Child {
            launch: self,
            candidates: CStrings::new(candidates(program, search_path))?,
            argv: CStrings::new(argv.iter().cloned())?,
            env: CStrings::new(assignments(self.env)?)?,
            workdir: c_string(workdir.into())?,
            no_signals: SigSet::empty(),
            failure: None,
        };
        let mut stack = MaybeUninit::<[u128; CHILD_STACK_BYTES / size_of::<u128>()]>::uninit();
        let flags = libc::CLONE_VM | libc::CLONE_VFORK | libc::SIGCHLD;
        // SAFETY: this thread sleeps until the child has called `exec` or exited, so `child` and
        // `stack` outlive their use and are not shared. The stack is aligned and grows down from
        // its end. Every signal is blocked and none has a handler.
        let pid = unsafe {
            let stack_end = stack.as_mut_ptr().add(1).cast();
            libc::clone(child_main, stack_end, flags, (&raw mut child).cast())
        };
        let pid = Pid::from_raw(Errno::result(pid).context("start a process")?);
        Ok(child.failure.map_or(Ok(pid), Err))
    }

    fn explain(&self, step: Step, errno: Errno) -> Failure {
        let program = String::from_utf8_lossy(self.argv.first().map_or(&[], Vec::as_slice));
        let cause = errno.desc().to_lowercase();
        match (step, errno, self.workdir) {
            (_, Errno::EAGAIN, _) => Failure::exhausted(format!(
                "cannot start {program}: the sandbox has reached its limit of processes"
            )),
            (_, Errno::ENOMEM, _) => Failure::exhausted(format!(
                "cannot start {program}: the sandbox is out of memory"
            )),
            (Step::EnterWorkdir, Errno::ENOENT, Workdir::Path(path)) => {
                Failure::invalid(format!("cwd '{}' does not exist", path.display()))
            }
            (Step::EnterWorkdir, _, Workdir::Path(path)) => {
                Failure::invalid(format!("cannot enter cwd '{}': {cause}", path.display()))
            }
            (Step::Execute, Errno::ENOENT, _) => {
                Failure::invalid(format!("{program}: command not found"))
            }
            _ => Failure::invalid(format!("cannot start {program}: {cause}")),
        }
    }
}

/// The files that the program's name may stand for, in order.
fn candidates(program: &[u8], search_path: &[u8]) -> Vec<Vec<u8>> {
    if program.contains(&b'/') {
        return vec![program.into()];
    }
    let folders = search_path.split(|byte| *byte == b':');
    folders
        .filter(|folder| !folder.is_empty())
        .map(|folder| [folder, b"/", program].concat())
        .collect()
}

fn assignments(env: &HashMap<Vec<u8>, Vec<u8>>) -> Result<Vec<Vec<u8>>> {
    let assignment = |(name, value): (&Vec<u8>, &Vec<u8>)| {
        if name.is_empty() || name.contains(&b'=') {
            let name = String::from_utf8_lossy(name);
            return Err(Failure::invalid(format!("{name:?} cannot name a variable")));
        }
        Ok([name, &b"="[..], value].concat())
    };
    env.iter().map(assignment).collect()
}

fn c_string(bytes: Vec<u8>) -> Result<CString> {
    CString::new(bytes)
        .map_err(|_| Failure::invalid("a command's arguments and variables cannot hold a NUL byte"))
}

/// Strings with the null-terminated array of pointers that `execve` takes.
struct CStrings {
    strings: Vec<CString>,
    pointers: Vec<*const c_char>,
}

impl CStrings {
    fn new(items: impl IntoIterator<Item = Vec<u8>>) -> Result<Self> {
        let strings: Vec<CString> = items.into_iter().map(c_string).collect::<Result<_>>()?;
        let pointers = strings.iter().map(|string| string.as_ptr());
        let pointers = pointers.chain([ptr::null()]).collect();
        Ok(Self { strings, pointers })
    }
}

/// All that the child needs, made beforehand: it shares the agent's memory, so it may neither
/// allocate nor lock, and it calls the kernel directly where glibc would involve other threads.
struct Child<'a> {
    launch: &'a Launch<'a>,
    candidates: CStrings,
    argv: CStrings,
    env: CStrings,
    workdir: CString,
    no_signals: SigSet,
    failure: Option<(Step, Errno)>,
}

extern "C" fn child_main(child: *mut c_void) -> c_int {
    // SAFETY: `attempt` passes its `Child`, and does not run while this does.
    let child = unsafe { &mut *child.cast::<Child>() };
    let Err(failure) = child.become_program();
    child.failure = Some(failure);
    127
}

impl Child<'_> {
    fn become_program(&self) -> std::result::Result<Infallible, (Step, Errno)> {
        self.take_descriptors()
            .and_then(|()| self.take_limits())
            .and_then(|()| self.take_identity())
            .map_err(|errno| (Step::Prepare, errno))?;
        if let Workdir::Path(_) = self.launch.workdir {
            nix::unistd::chdir(self.workdir.as_c_str())
                .map_err(|errno| (Step::EnterWorkdir, errno))?;
        }
        let _ = self.no_signals.thread_set_mask();
        let (argv, env) = (self.argv.pointers.as_ptr(), self.env.pointers.as_ptr());
        let mut reason = Errno::ENOENT;
        for candidate in &self.candidates.strings {
            // SAFETY: both arrays end with a null pointer, and their strings are alive.
            unsafe { libc::execve(candidate.as_ptr(), argv, env) };
            match Errno::last() {
                Errno::ENOENT | Errno::ENOTDIR => {}
                Errno::EACCES => reason = Errno::EACCES,
                errno => return Err((Step::Execute, errno)),
            }
        }
        Err((Step::Execute, reason))
    }

    fn take_descriptors(&self) -> nix::Result<()> {
        nix::unistd::setsid()?;
        for (source, target) in self.launch.stdio.iter().zip(0..) {
            // SAFETY: the child has its own table of descriptors. The agent keeps 0 to 2 open, so
            // no source is among the targets.
            Errno::result(unsafe { libc::dup2(source.as_raw_fd(), target) })?;
        }
        if self.launch.takes_terminal {
            // SAFETY: TIOCSCTTY takes a number.
            Errno::result(unsafe { libc::ioctl(0, libc::TIOCSCTTY, 0) })?;
        }
        match self.launch.workdir {
            Workdir::Open(folder) => nix::unistd::fchdir(folder),
            Workdir::Path(_) => Ok(()),
        }
    }

    fn take_limits(&self) -> nix::Result<()> {
        use nix::sys::resource::{RLIM_INFINITY, Resource, setrlimit};
        let Launch { claim, mark, .. } = self.launch;
        setrlimit(Resource::RLIMIT_RSS, mark.as_limit(), RLIM_INFINITY)?;
        if let most @ 1.. = claim.max_processes.into() {
            setrlimit(Resource::RLIMIT_NPROC, most, most)?;
        }
        if claim.root_denied {
            nix::sys::prctl::set_no_new_privs()?;
        }
        Ok(())
    }

    fn take_identity(&self) -> nix::Result<()> {
        let Account {
            uid,
            gid,
            ref groups,
            ..
        } = *self.launch.account;
        // SAFETY: the only pointer is to `groups`, which has the length given.
        unsafe {
            Errno::result(libc::syscall(
                libc::SYS_setgroups,
                groups.len(),
                groups.as_ptr(),
            ))?;
            Errno::result(libc::syscall(libc::SYS_setresgid, gid, gid, gid))?;
            Errno::result(libc::syscall(libc::SYS_setresuid, uid, uid, uid)).map(drop)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_bare_name_is_searched_for() {
        assert_eq!(candidates(b"ls", b"/a::/b"), [b"/a/ls", b"/b/ls"]);
        assert_eq!(candidates(b"./ls", b"/a"), [b"./ls"]);
    }

    #[test]
    fn a_name_cannot_smuggle_in_another_variable() {
        let env = |name: &str| HashMap::from([(name.into(), b"x=y".into())]);
        assert_eq!(assignments(&env("A")).unwrap(), [b"A=x=y"]);
        assert!(assignments(&env("PATH=/tmp:")).is_err());
        assert!(assignments(&env("")).is_err());
    }
}
