//! A copy of each Firecracker release that this machine has run.
//!
//! A snapshot restores only under the release and the host kernel that wrote it, so VMs run from
//! these copies, and an upgrade in place strands no snapshot.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use super::runtime::{EXECUTABLE, Runtime, Version};

pub struct Releases {
    folder: PathBuf,
    /// Ends every label that is valid on this host.
    host_suffix: String,
}

impl Releases {
    pub fn new(cache_dir: &Path, host_kernel: &str) -> Self {
        Self {
            folder: cache_dir.join("firecracker"),
            host_suffix: format!("+linux-{host_kernel}"),
        }
    }

    /// Gives the label that snapshots name this release by, such as `1.16.1+linux-6.1.0-9-amd64`.
    pub fn keep(&self, installed: &Runtime) -> io::Result<String> {
        let kept = self.paths_of(installed.version);
        copy_if_changed(&installed.jailer, &kept.jailer)?;
        copy_if_changed(&installed.firecracker, &kept.firecracker)?;
        Ok(format!("{}{}", installed.version, self.host_suffix))
    }

    pub fn find(&self, label: &str) -> Option<Runtime> {
        let version = Version::from_numbers(label.strip_suffix(&self.host_suffix)?)?;
        Some(self.paths_of(version)).filter(|kept| kept.firecracker.is_file())
    }

    fn paths_of(&self, version: Version) -> Runtime {
        let folder = self.folder.join(version.to_string());
        Runtime {
            firecracker: folder.join(EXECUTABLE),
            jailer: folder.join("jailer"),
            version,
        }
    }
}

/// The version alone would not tell an official build from the local one that it replaces.
fn copy_if_changed(source: &Path, target: &Path) -> io::Result<()> {
    let content = fs::read(source)?;
    if fs::read(target).is_ok_and(|kept| kept == content) {
        return Ok(());
    }
    let folder = target.parent().unwrap_or(target);
    fs::create_dir_all(folder)?;
    let partial = tempfile::NamedTempFile::new_in(folder)?.into_temp_path();
    fs::write(&partial, content)?;
    fs::set_permissions(&partial, Permissions::from_mode(0o755))?;
    Ok(partial.persist(target)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_snapshot_finds_its_release_after_an_upgrade_but_not_on_another_kernel() {
        let cache = tempfile::tempdir().unwrap();
        let releases = Releases::new(cache.path(), "6.1");
        let install = |version: &str, content: &str| {
            let binary = cache.path().join("installed");
            fs::write(&binary, content).unwrap();
            let installed = Runtime {
                firecracker: binary.clone(),
                jailer: binary,
                version: Version::from_numbers(version).unwrap(),
            };
            releases.keep(&installed).unwrap()
        };
        let content = |label: &str| fs::read(releases.find(label).unwrap().firecracker).unwrap();

        let old = install("1.15.0", "old");
        install("1.16.1", "local");
        let new = install("1.16.1", "official");
        assert_eq!(old, "1.15.0+linux-6.1");
        assert_eq!(content(&old), b"old");
        assert_eq!(content(&new), b"official");
        for label in ["1.14.0+linux-6.1", "1.15.0+linux-6.12", "../..+linux-6.1"] {
            assert!(releases.find(label).is_none(), "{label}");
        }
    }
}
