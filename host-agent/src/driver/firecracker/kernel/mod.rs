//! The guest's kernel and initramfs, made from Debian's cloud kernel package into the shared cache.
//!
//! Each appears in the cache complete or not at all, and never changes afterwards.

mod initramfs;
mod modules;
mod unpack;

use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};

use tokio::process::Command;

use super::tool;
use crate::driver::{DriverError, IoContext, blocking, ignore_missing};
use crate::image;

/// The number goes up when the folder's layout changes.
const FOLDER: &str = "kernel-1";
const PACKAGE: &str = "linux-image-cloud-amd64";
const ELF_IMAGE: &str = "vmlinux";
/// These two are as the package has them.
const BOOT_IMAGE: &str = "vmlinuz";
const MODULES: &str = "modules";

pub struct BootFiles {
    pub kernel: PathBuf,
    pub initramfs: PathBuf,
}

impl BootFiles {
    pub async fn prepare(cache_dir: &Path, guest_agent: &Path) -> Result<Self, DriverError> {
        let folder = fetch(cache_dir).await?;
        let agent = tokio::fs::read(guest_agent).await;
        let agent = agent.context("read the guest agent")?;
        let choice = format!("{:?}", (modules::NEEDED, modules::OPTIONAL));
        let digest = blake3::hash(&[agent.as_slice(), choice.as_bytes()].concat());
        let initramfs = folder.join(format!("initramfs-{:.16}", digest.to_hex()));
        if !initramfs.exists() {
            let release = only_entry(&folder.join(MODULES), "").context("find the modules")?;
            let archive = initramfs::pack(&agent, &modules::collect(&release).await?);
            let written = archive.and_then(|archive| publish(&archive, &initramfs));
            written.context("write the initramfs")?;
        }
        let kernel = folder.join(ELF_IMAGE);
        Ok(Self { kernel, initramfs })
    }
}

pub fn is_cached(cache_dir: &Path) -> bool {
    cache_dir.join(FOLDER).exists()
}

/// Gives the kernel's folder in the cache, downloading the package first if need be.
pub async fn fetch(cache_dir: &Path) -> Result<PathBuf, DriverError> {
    let folder = std::path::absolute(cache_dir.join(FOLDER)).context("find the cache")?;
    if folder.exists() {
        return Ok(folder);
    }
    fs::create_dir_all(cache_dir).context("make the cache")?;
    let lock = folder.with_extension("lock");
    let locked = blocking(|| File::create(lock).and_then(|file| file.lock().map(|()| file))).await;
    let _lock = locked.context("lock the kernel's folder")?;
    if !folder.exists() {
        tracing::info!("fetching Debian's {PACKAGE} for guests, once");
        let scratch = folder.with_extension("partial");
        let clear = || async { ignore_missing(tokio::fs::remove_dir_all(&scratch).await) };
        clear().await.context("clear an earlier download")?;
        let made = download(&scratch, &folder).await;
        made.and(clear().await.context("clear the download"))?;
    }
    Ok(folder)
}

async fn download(scratch: &Path, folder: &Path) -> Result<(), DriverError> {
    let action = "fetch the guest kernel";
    let sources = image::debian_sources().await;
    let (sources, apt_options) = sources.map_err(io::Error::other).context(action)?;
    // The package's dependencies hold set-user-ID programs, so nobody else may enter.
    let private = DirBuilder::new().mode(0o700).create(scratch);
    private.context(action)?;
    fs::write(scratch.join("apt.conf"), apt_options).context(action)?;
    let mut command = Command::new("mmdebstrap");
    command.args(["--quiet", "--mode=root", "--variant=extract"]);
    command.arg("--keyring=/usr/share/keyrings/debian-archive-keyring.gpg");
    command.args(["--aptopt=./apt.conf", "--include", PACKAGE]);
    command.args([image::SUITE, "root"]).args(sources);
    tool::run(action, command.current_dir(scratch)).await?;

    let root = scratch.join("root");
    let vmlinuz = only_entry(&root.join("boot"), BOOT_IMAGE).and_then(fs::read);
    let vmlinuz = vmlinuz.context("read the kernel")?;
    let elf = unpack::elf_image(&vmlinuz).await?;
    let (staged, folder) = (scratch.join(FOLDER), folder.to_owned());
    let keep = move || {
        fs::create_dir(&staged)?;
        publish(&vmlinuz, &staged.join(BOOT_IMAGE))?;
        publish(&elf, &staged.join(ELF_IMAGE))?;
        fs::rename(root.join("lib/modules"), staged.join(MODULES))?;
        nix::unistd::syncfs(File::open(&staged)?)?;
        fs::rename(staged, folder)
    };
    blocking(keep).await.context("keep the kernel")
}

fn only_entry(folder: &Path, prefix: &str) -> io::Result<PathBuf> {
    fs::read_dir(folder)?
        .flatten()
        .find(|entry| entry.file_name().to_string_lossy().starts_with(prefix))
        .map(|entry| entry.path())
        .ok_or_else(|| io::Error::other(format!("{} has no {prefix}*", folder.display())))
}

/// VMs read the file under user IDs of their own.
fn publish(content: &[u8], path: &Path) -> io::Result<()> {
    let mut file = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(path))?;
    file.write_all(content)?;
    file.as_file()
        .set_permissions(Permissions::from_mode(0o444))?;
    file.as_file().sync_all()?;
    Ok(file.persist(path).map(drop)?)
}
