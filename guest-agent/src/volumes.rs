//! Puts the sandbox's volumes where it asked for them.
//!
//! The host decides what each one allows, so nothing here guards anything.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Mutex;

use berth_proto::guest::MountVolumes;
use berth_proto::wire::{GATEWAY_ADDRESS, GATEWAY_NFS_PORT, GVISOR_VOLUMES_DIR};
use nix::mount::{MsFlags, mount};

use crate::agent::{Platform, lock};
use crate::failure::{Context, Failure, Result};
use crate::init::GVISOR_FIRST_ROOT;

/// `hard` waits out a restart of the server, and a resume. There is no lock manager. What another
/// sandbox writes shows within a second, and at once in a file that is opened anew.
const NFS_OPTIONS: &str = "vers=3,proto=tcp,mountproto=tcp,sec=sys,hard,timeo=600,nolock,noacl,\
                           actimeo=1,lookupcache=positive";

/// By their places in the list, which a sandbox's memory never outlives.
static MOUNTED: Mutex<BTreeSet<usize>> = Mutex::new(BTreeSet::new());

pub fn mount_all(platform: Platform, request: &MountVolumes) -> Result<()> {
    for (index, volume) in request.volumes.iter().enumerate() {
        let path = Path::new(&volume.path);
        let action = format!("mount a volume on {}", volume.path);
        fs::create_dir_all(path).context(&action)?;
        if is_mount_point(path).context(&action)? {
            // A guest that was restored has it still.
            if lock(&MOUNTED).contains(&index) {
                continue;
            }
            return Err(Failure::invalid(format!(
                "{action}: something else is mounted there"
            )));
        }
        match platform {
            Platform::Gvisor => bind(index, path),
            Platform::Firecracker => mount_nfs(index, path, volume.read_only),
        }
        .context(&action)?;
        lock(&MOUNTED).insert(index);
    }
    Ok(())
}

fn is_mount_point(path: &Path) -> std::io::Result<bool> {
    Ok(path.metadata()?.dev() != path.join("..").metadata()?.dev())
}

fn bind(index: usize, path: &Path) -> nix::Result<()> {
    let source = format!("{GVISOR_FIRST_ROOT}{GVISOR_VOLUMES_DIR}/{index}");
    let flags = MsFlags::MS_BIND;
    mount(Some(&*source), path, None::<&str>, flags, None::<&str>)
}

fn mount_nfs(index: usize, path: &Path, read_only: bool) -> nix::Result<()> {
    let (address, port) = (GATEWAY_ADDRESS, GATEWAY_NFS_PORT);
    let source = format!("{address}:/{index}");
    let options = format!("addr={address},port={port},mountport={port},{NFS_OPTIONS}");
    let mut flags = MsFlags::MS_NOSUID | MsFlags::MS_NODEV;
    flags.set(MsFlags::MS_RDONLY, read_only);
    mount(Some(&*source), path, Some("nfs"), flags, Some(&*options))
}
