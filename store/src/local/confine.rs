//! How a server's process leaves root behind and still reaches its folders.
//!
//! The data folder may lie where the server's user cannot go, such as under `/root`. So the process
//! gets a mount namespace in which its folders also appear under [`VIEW`]. That way the real paths
//! stay closed to every user but root.

use std::ffi::CString;
use std::fs::{self, Permissions};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use nix::errno::Errno;
use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, unshare};
use nix::sys::prctl;
use nix::sys::signal::Signal;
use nix::unistd::{self, Gid, Uid, User};

use super::LocalError;

/// Empty mount points, shared by all servers since each mounts in its own namespace.
const VIEW: &str = "/run/berth-private";

pub struct Confinement {
    /// `None` when we are not root, and the server runs as we do.
    account: Option<(Uid, Gid)>,
    binds: Vec<(CString, CString)>,
}

impl Confinement {
    pub fn as_user(name: &'static str) -> Result<Self, LocalError> {
        let account = if unistd::geteuid().is_root() {
            let user = User::from_name(name).ok().flatten();
            let user = user.ok_or(LocalError::MissingUser(name))?;
            Some((user.uid, user.gid))
        } else {
            None
        };
        let binds = Vec::new();
        Ok(Self { account, binds })
    }

    /// Gives `dir` to the server, and returns the path by which the server knows it.
    pub fn share(&mut self, dir: &Path, name: &str) -> Result<PathBuf, LocalError> {
        self.try_share(dir, name)
            .map_err(LocalError::io("prepare", dir))
    }

    fn try_share(&mut self, dir: &Path, name: &str) -> io::Result<PathBuf> {
        make_dir(dir, 0o700)?;
        let Some((uid, gid)) = self.account else {
            return std::path::absolute(dir);
        };
        // A folder restored from a backup may belong to someone else throughout.
        if std::os::unix::fs::MetadataExt::uid(&fs::metadata(dir)?) != uid.as_raw() {
            chown_tree(dir, uid, gid)?;
        }
        let view = Path::new(VIEW).join(name);
        make_dir(Path::new(VIEW), 0o755)?;
        make_dir(&view, 0o755)?;
        let source = c_path(&std::path::absolute(dir)?)?;
        self.binds.push((source, c_path(&view)?));
        Ok(view)
    }

    /// Makes `command` run confined, and get `farewell` when the thread that spawns it ends.
    #[expect(unsafe_code, reason = "only pre_exec can act between fork and exec")]
    pub fn apply(self, command: &mut Command, farewell: Signal) {
        let parent = unistd::getpid();
        let enter = move || {
            self.drop_privileges()?;
            // Changing user clears this setting, so it comes second.
            prctl::set_pdeathsig(farewell)?;
            if unistd::getppid() != parent {
                return Err(Errno::ESRCH.into());
            }
            Ok(())
        };
        // SAFETY: the closure makes system calls on values built before the fork. It neither
        // allocates nor takes a lock.
        unsafe { command.pre_exec(enter) };
    }

    fn drop_privileges(&self) -> nix::Result<()> {
        const NONE: Option<&str> = None;
        let Some((uid, gid)) = self.account else {
            return Ok(());
        };
        unshare(CloneFlags::CLONE_NEWNS | CloneFlags::CLONE_NEWIPC)?;
        mount(NONE, c"/", NONE, MsFlags::MS_REC | MsFlags::MS_SLAVE, NONE)?;
        for (dir, view) in &self.binds {
            let (dir, view) = (dir.as_c_str(), view.as_c_str());
            mount(Some(dir), view, NONE, MsFlags::MS_BIND, NONE)?;
        }
        unistd::setgroups(&[])?;
        unistd::setgid(gid)?;
        unistd::setuid(uid)?;
        prctl::set_no_new_privs()
    }
}

pub fn make_dir(dir: &Path, mode: u32) -> io::Result<()> {
    fs::create_dir_all(dir)?;
    fs::set_permissions(dir, Permissions::from_mode(mode))
}

fn chown_tree(path: &Path, uid: Uid, gid: Gid) -> io::Result<()> {
    if fs::symlink_metadata(path)?.is_dir() {
        for entry in fs::read_dir(path)? {
            chown_tree(&entry?.path(), uid, gid)?;
        }
    }
    std::os::unix::fs::lchown(path, Some(uid.as_raw()), Some(gid.as_raw()))
}

fn c_path(path: &Path) -> io::Result<CString> {
    Ok(CString::new(path.as_os_str().as_bytes())?)
}
