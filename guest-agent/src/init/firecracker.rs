//! Start-up as `/init` of a Linux initramfs.
//!
//! Linux never picks PID 1 when memory runs out, and the initramfs is never paged out, so the agent
//! needs no `oom_score_adj`, which its children would inherit.

use std::env::set_current_dir;
use std::fs::{self, File};
use std::path::Path;
use std::thread::sleep;
use std::time::{Duration, Instant};

use berth_proto::guest::ErrorCode;
use nix::errno::Errno;
use nix::kmod::{ModuleInitFlags, finit_module};
use nix::mount::{MsFlags, mount};
use nix::unistd::chroot;

use super::{NO_PRIVILEGES, NewRoot, SUDO_PROGRAM, make_dir, mount_new, network};
use crate::failure::{Context, Failure, Result};

const MODULES: &str = "/modules";
/// Those that only some templates load, in the initramfs and in the sandbox.
const OPTIONAL_MODULES: &str = "/optional-modules";
const OFFERED_MODULES: &str = "/run/berth/modules";
const IMAGE_DEVICE: &str = "/dev/vda";
const DISK_DEVICE: &str = "/dev/vdb";
const DEVICE_WAIT: Duration = Duration::from_secs(30);
const DEVICE_POLL: Duration = Duration::from_millis(2);
/// With any of these on, the upper layer alone would no longer describe the changes.
const OVERLAY_OPTIONS: &str = ",redirect_dir=off,metacopy=off,index=off";

pub fn enter_root() -> Result<()> {
    mount_new(
        "devtmpfs",
        "devtmpfs",
        Path::new("/dev"),
        MsFlags::MS_NOSUID,
        "",
    )?;
    load_modules()?;
    wait_for(IMAGE_DEVICE)?;
    wait_for(DISK_DEVICE)?;
    mount_new(
        IMAGE_DEVICE,
        "erofs",
        Path::new("/image"),
        MsFlags::MS_RDONLY,
        "",
    )?;
    mount_new(
        DISK_DEVICE,
        "ext4",
        Path::new("/disk"),
        MsFlags::MS_NOATIME,
        "",
    )?;

    let root = NewRoot::assemble("/image", "/disk", OVERLAY_OPTIONS)?;
    root.bind("/dev", "/dev", MsFlags::empty())?;
    root.mount(
        "devpts",
        "/dev/pts",
        MsFlags::MS_NOSUID,
        "gid=5,mode=620,ptmxmode=666",
    )?;
    root.mount("sysfs", "/sys", NO_PRIVILEGES, "")?;
    root.mount("cgroup2", "/sys/fs/cgroup", NO_PRIVILEGES, "")?;
    fs::copy("/init", root.at(SUDO_PROGRAM)).context("install sudo")?;
    offer_modules(&root.at(OFFERED_MODULES))?;

    // An initramfs cannot be pivoted away from; the new root is moved on top of it.
    set_current_dir(&root.0).context("enter the new root")?;
    mount(Some("."), "/", None::<&str>, MsFlags::MS_MOVE, None::<&str>)
        .and_then(|()| chroot("."))
        .context("move into the new root")?;
    set_current_dir("/").context("enter the new root")?;

    wait_for("/sys/class/net/eth0")?;
    network::configure()
}

fn load_modules() -> Result<()> {
    let folder = Path::new(MODULES);
    let order = fs::read_to_string(folder.join("order")).context("read the list of modules")?;
    for name in order.split_whitespace() {
        let path = folder.join(name);
        let module = File::open(&path).context(format_args!("open module {name}"))?;
        match finit_module(&module, c"", ModuleInitFlags::empty()) {
            // ENODEV comes from a module for a CPU feature that this machine lacks.
            Err(Errno::EEXIST | Errno::ENODEV) => {}
            loaded => loaded.context(format_args!("load module {name}"))?,
        }
        // Its file would take up the guest's memory for good.
        let _ = fs::remove_file(path);
    }
    Ok(())
}

/// A template cannot bring these itself, since it is the host that chooses the kernel.
fn offer_modules(folder: &Path) -> Result<()> {
    let action = "move the optional modules";
    make_dir(folder)?;
    for entry in fs::read_dir(OPTIONAL_MODULES).context(action)? {
        let entry = entry.context(action)?;
        fs::copy(entry.path(), folder.join(entry.file_name())).context(action)?;
    }
    fs::remove_dir_all(OPTIONAL_MODULES).context(action)
}

fn wait_for(device: &str) -> Result<()> {
    let began = Instant::now();
    while !Path::new(device).exists() {
        if began.elapsed() > DEVICE_WAIT {
            let message = format!("{device} did not appear; is its module in the initramfs?");
            return Err(Failure::new(ErrorCode::NotFound, message));
        }
        sleep(DEVICE_POLL);
    }
    Ok(())
}
