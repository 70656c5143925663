//! One VM's folder, and the jailed process that runs in it.
//!
//! The jail belongs to the VM's user, and a guest that took Firecracker over could put anything in
//! it. So every file that the host needs later has a name outside the jail, and the host opens
//! nothing inside it once the guest has run.

use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, chown};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use firecracker_rs_sdk::firecracker::FirecrackerOption;
use firecracker_rs_sdk::jailer::JailerOption;
use nix::sys::stat::Mode;
use nix::unistd::{Pid, mkfifo};

use super::api::SOCKET;
use super::output::open_pipe;
use super::runtime::{EXECUTABLE, Runtime};
use super::{files, users};
use crate::driver::{MachineId, ignore_missing};

/// Snapshots remember these, so they never change.
pub mod names {
    pub const KERNEL: &str = "kernel";
    pub const INITRAMFS: &str = "initramfs";
    pub const ROOT_IMAGE: &str = "root.erofs";
    // These six are also the files of a checkpoint.
    pub const DISK: &str = "disk.ext4";
    pub const MEMORY: &str = "memory";
    pub const STATE: &str = "state";
    pub const VERSION: &str = "firecracker-version";
    pub const WORKING_SET: &str = "working-set-v1";
    /// Absent if the VM was booted.
    pub const BASE: &str = "memory.base";
    // A memory file must not change while it is mapped, so a new snapshot has names of its own.
    pub const NEW_MEMORY: &str = "new-memory";
    pub const NEW_STATE: &str = "new-state";
}

/// Named pipes: what the guest prints, and what Firecracker and the jailer say.
pub const CONSOLE: &str = "console";
pub const LOG: &str = "log";
const USER: &str = "user";
const PROCESS: &str = "pid";

#[derive(Clone)]
pub struct Jail {
    id: MachineId,
    folder: PathBuf,
}

impl Jail {
    /// Names the jail, which need not exist.
    pub fn new(state_dir: &Path, id: &MachineId) -> Self {
        let folder = state_dir.join("vms").join(id.as_str());
        let id = id.clone();
        Self { id, folder }
    }

    pub fn id(&self) -> &MachineId {
        &self.id
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    pub fn outside(&self, name: &str) -> PathBuf {
        self.folder.join(name)
    }

    pub fn inside(&self, name: &str) -> PathBuf {
        let parts = [EXECUTABLE, self.id.as_str(), "root", name];
        self.folder.join(PathBuf::from_iter(parts))
    }

    /// Fails if the machine's ID is taken.
    pub fn reserve(&self) -> io::Result<()> {
        fs::create_dir_all(self.folder.parent().unwrap_or(&self.folder))?;
        DirBuilder::new().mode(0o700).create(&self.folder)
    }

    /// Makes the folders and pipes, and gives the VM's user ID.
    pub fn create(&self, first_user: u32) -> io::Result<u32> {
        fs::create_dir_all(self.inside(""))?;
        let user = users::claim(users::CLAIMS.as_ref(), first_user, &self.outside(USER))?;
        for pipe in [CONSOLE, LOG] {
            mkfifo(&self.outside(pipe), Mode::S_IRUSR | Mode::S_IWUSR)?;
        }
        self.hand_over(LOG)?;
        Ok(user)
    }

    /// Lets the VM use a file that was made outside, under the same name.
    pub fn hand_over(&self, name: &str) -> io::Result<()> {
        chown(self.outside(name), Some(self.user()?), None)?;
        fs::hard_link(self.outside(name), self.inside(name))
    }

    /// Gives the VM an empty file to write, which the host reads through the returned handle.
    pub fn lend_file(&self, name: &str) -> io::Result<File> {
        self.take_back(name)?;
        let file = files::create_private(&self.outside(name))?;
        self.hand_over(name)?;
        Ok(file)
    }

    pub fn take_back(&self, name: &str) -> io::Result<()> {
        ignore_missing(fs::remove_file(self.inside(name)))?;
        ignore_missing(fs::remove_file(self.outside(name)))
    }

    /// Fails until Firecracker has made its socket.
    pub fn expose_socket(&self) -> io::Result<()> {
        match self.outside(SOCKET).exists() {
            true => Ok(()),
            false => fs::hard_link(self.inside(SOCKET), self.outside(SOCKET)),
        }
    }

    /// The jailer becomes Firecracker without forking. It is given no cgroup, and so no cgroup
    /// version: the caller starts it inside one, under either version.
    pub fn command(&self, runtime: &Runtime, group: u32, namespace: &Path) -> io::Result<Command> {
        let mut firecracker = FirecrackerOption::new(&runtime.firecracker);
        firecracker.api_sock(SOCKET).log_path(Some(LOG));
        firecracker.level("Error");
        let (id, group, user) = (self.id.as_str(), group as usize, self.user()? as usize);
        let mut command = JailerOption::new(&runtime.jailer, &runtime.firecracker, id, group, user)
            .chroot_base_dir(Some(&self.folder))
            .netns(Some(namespace))
            .firecracker_option(Some(&firecracker))
            .build_cmd()
            .map_err(io::Error::other)?;
        command
            .env_clear()
            .stdin(Stdio::null())
            .stdout(open_pipe(&self.outside(CONSOLE))?)
            .stderr(open_pipe(&self.outside(LOG))?);
        Ok(command)
    }

    /// Only a VM that has been started in full is recorded, and so adopted.
    pub fn record_process(&self, process: Pid) -> io::Result<()> {
        fs::write(self.outside(PROCESS), process.to_string())
    }

    pub fn recorded_process(&self) -> Option<Pid> {
        let text = fs::read_to_string(self.outside(PROCESS)).ok()?;
        text.parse().ok().map(Pid::from_raw)
    }

    pub fn disk_bytes(&self) -> io::Result<u64> {
        Ok(fs::metadata(self.outside(names::DISK))?.blocks() * 512)
    }

    /// Repeatable. The VM's process must be gone, since its user ID is given up.
    pub fn remove(&self) -> io::Result<()> {
        users::release(users::CLAIMS.as_ref(), &self.outside(USER))?;
        let remove = || ignore_missing(fs::remove_dir_all(&self.folder));
        // A start that was cancelled may still add the one file that it was working on.
        remove().or_else(|_| remove())
    }

    fn user(&self) -> io::Result<u32> {
        users::recorded(&self.outside(USER)).ok_or_else(|| io::Error::other("the VM has no user"))
    }
}
