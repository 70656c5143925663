//! Turns what the driver boots into the system that commands see.
//!
//! With either driver the root ends up as an overlay of the template's image and the writable disk,
//! whose upper layer therefore holds exactly the sandbox's changes.

mod firecracker;
mod gvisor;
mod network;

use std::fs::{self, DirBuilder, Permissions};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use berth_proto::wire::GATEWAY_ADDRESS;
use nix::mount::{MsFlags, mount};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::SigSet;
use nix::sys::stat::{Mode, umask};

pub use self::gvisor::FIRST_ROOT as GVISOR_FIRST_ROOT;
use crate::agent::Platform;
use crate::failure::{Context, Result};
use crate::sys;

/// A small filesystem of the agent's own, so that a full disk does not stop `sudo`.
const RUNTIME: &str = "/run/berth";
/// Closed to all but root.
const PRIVATE: &str = "/run/berth/private";
/// For the sockets of services that give root. It is closed while policy denies root.
pub const PRIVILEGED: &str = "/run/berth/privileged";
pub const DISK: &str = "/run/berth/private/disk";
pub const UPPER_LAYER: &str = "/run/berth/private/disk/upper";
const SUDO_PROGRAM: &str = "/run/berth/sudo";
pub const SUDO_SOCKET: &str = "/run/berth/sudo.sock";
/// What init mounts in the root: no part of the sandbox's files.
pub const MOUNT_POINTS: [&str; 4] = ["/dev", "/proc", "/sys", RUNTIME];

const OPEN_FILES: u64 = 16_384;
const MOST_OPEN_FILES: u64 = 1_048_576;
const NO_PRIVILEGES: MsFlags = MsFlags::MS_NOSUID.union(MsFlags::MS_NODEV);

pub fn prepare(platform: Platform) -> Result<()> {
    prepare_process()?;
    match platform {
        Platform::Gvisor => gvisor::enter_root()?,
        Platform::Firecracker => firecracker::enter_root()?,
    }
    furnish_root()
}

fn prepare_process() -> Result<()> {
    // With every signal blocked none can disturb PID 1, and a child has only its mask to clear.
    SigSet::all().thread_block().context("block signals")?;
    sys::reset_signal_actions();
    sys::share_one_heap();
    nix::sys::prctl::set_dumpable(false).context("hide the agent's memory")?;
    umask(Mode::from_bits_truncate(0o022));
    let files = Resource::RLIMIT_NOFILE;
    setrlimit(files, OPEN_FILES, MOST_OPEN_FILES)
        .or_else(|_| {
            let (_, most) = getrlimit(files)?;
            setrlimit(files, OPEN_FILES.min(most), most)
        })
        .context("raise the limit on open files")
}

/// The sandbox's root while it is still mounted somewhere below the first one.
struct NewRoot(PathBuf);

impl NewRoot {
    /// Mounts the overlay, and in it the filesystems that are the same for both drivers.
    fn assemble(image: &str, disk: &str, overlay_options: &str) -> Result<Self> {
        for folder in ["upper", "work"] {
            make_dir(&Path::new(disk).join(folder))?;
        }
        let root = Self(Path::new(disk).join("root"));
        let layers = format!("lowerdir={image},upperdir={disk}/upper,workdir={disk}/work");
        mount_new(
            "overlay",
            "overlay",
            &root.0,
            MsFlags::empty(),
            &(layers + overlay_options),
        )?;
        root.mount("proc", "/proc", NO_PRIVILEGES, "")?;
        root.mount("tmpfs", RUNTIME, NO_PRIVILEGES, "mode=755,size=16m")?;
        let private = DirBuilder::new().mode(0o700).create(root.at(PRIVATE));
        private.context(format_args!("make {PRIVATE}"))?;
        make_dir(&root.at(PRIVILEGED))?;
        root.bind(disk, DISK, MsFlags::empty())?;
        Ok(root)
    }

    fn at(&self, path: &str) -> PathBuf {
        self.0.join(path.trim_start_matches('/'))
    }

    fn mount(&self, kind: &str, target: &str, flags: MsFlags, options: &str) -> Result<()> {
        mount_new(kind, kind, &self.at(target), flags, options)
    }

    fn bind(&self, source: &str, target: &str, flags: MsFlags) -> Result<()> {
        let (path, flags) = (self.at(target), flags | MsFlags::MS_BIND);
        match Path::new(source).is_dir() {
            true => make_dir(&path)?,
            false => fs::write(&path, "").context(format_args!("make {target}"))?,
        }
        mount(Some(source), &path, None::<&str>, flags, None::<&str>)
            .context(format_args!("bind {source} to {target}"))
    }
}

fn mount_new(source: &str, kind: &str, target: &Path, flags: MsFlags, options: &str) -> Result<()> {
    make_dir(target)?;
    mount(Some(source), target, Some(kind), flags, Some(options))
        .context(format_args!("mount {source} on {}", target.display()))
}

fn make_dir(path: &Path) -> Result<()> {
    fs::create_dir_all(path).context(format_args!("make {}", path.display()))
}

fn furnish_root() -> Result<()> {
    mount_new(
        "shm",
        "tmpfs",
        Path::new("/dev/shm"),
        NO_PRIVILEGES,
        "mode=1777",
    )?;
    for (link, target) in [
        ("/dev/fd", "/proc/self/fd"),
        ("/dev/stdin", "/proc/self/fd/0"),
        ("/dev/stdout", "/proc/self/fd/1"),
        ("/dev/stderr", "/proc/self/fd/2"),
    ] {
        link_if_absent(link, target)?;
    }
    // A disk that an earlier boot has filled must not keep the sandbox from starting.
    if let Err(failure) = furnish_disk() {
        eprintln!("berth-guest-agent: {failure}");
    }
    Ok(())
}

fn furnish_disk() -> Result<()> {
    for folder in ["/etc", "/tmp", "/usr/bin", "/usr/local/bin"] {
        make_dir(Path::new(folder))?;
    }
    fs::set_permissions("/tmp", Permissions::from_mode(0o1777)).context("open /tmp to all")?;
    // The first comes earlier on PATH than an image's own sudo.
    link_if_absent("/usr/local/bin/sudo", SUDO_PROGRAM)?;
    link_if_absent("/usr/bin/sudo", SUDO_PROGRAM)?;
    write_anew(
        "/etc/resolv.conf",
        &format!("nameserver {GATEWAY_ADDRESS}\n"),
    )?;
    write_anew("/etc/hostname", "")?;
    // A disk that is booted again keeps the names that its user has added.
    if !Path::new(UPPER_LAYER).join("etc/hosts").exists() {
        write_anew(
            "/etc/hosts",
            "127.0.0.1\tlocalhost\n::1\tip6-localhost ip6-loopback\n",
        )?;
    }
    Ok(())
}

fn link_if_absent(link: &str, target: &str) -> Result<()> {
    if fs::symlink_metadata(link).is_ok() {
        return Ok(());
    }
    symlink(target, link).context(format_args!("link {link}"))
}

/// Images often have a dangling link in the file's place.
fn write_anew(path: &str, content: &str) -> Result<()> {
    let _ = fs::remove_file(path);
    fs::write(path, content).context(format_args!("write {path}"))
}
