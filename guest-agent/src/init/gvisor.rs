//! Start-up under gVisor, which has already set up devices and addresses.

use std::env::set_current_dir;

use nix::mount::MsFlags;
use nix::unistd::pivot_root;

use super::{NewRoot, SUDO_PROGRAM, make_dir};
use crate::failure::{Context, Result};

const AGENT: &str = "/.berth/agent";
/// gVisor takes only a tmpfs as an overlay's upper layer.
const DISK: &str = "/.berth/disk";
pub const FIRST_ROOT: &str = "/run/berth/private/boot";

pub fn enter_root() -> Result<()> {
    let root = NewRoot::assemble("/", DISK, "")?;
    root.bind("/dev", "/dev", MsFlags::MS_REC)?;
    root.bind("/sys", "/sys", MsFlags::MS_REC)?;
    root.bind(AGENT, SUDO_PROGRAM, MsFlags::empty())?;
    make_dir(&root.at(FIRST_ROOT))?;
    // After a mere chroot, programs could not make user namespaces.
    pivot_root(&root.0, &root.at(FIRST_ROOT)).context("move into the new root")?;
    set_current_dir("/").context("enter the new root")
}
