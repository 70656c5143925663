//! Picks the kernel modules that a guest needs, in an order in which they load.

use std::collections::HashMap;
use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use super::unpack::decompress;
use crate::driver::{DriverError, IoContext};

/// Loaded at every boot.
pub const NEEDED: [&str; 7] = [
    "virtio_mmio",
    "virtio_blk",
    "virtio_net",
    "virtio_balloon",
    "erofs",
    "overlay",
    "nfsv3",
];

/// Left in the guest for a Docker daemon: its bridge, and the iptables rules that it writes.
pub const OPTIONAL: [&str; 10] = [
    "veth",
    "br_netfilter",
    "nf_conntrack_netlink",
    "nft_compat",
    "nft_chain_nat",
    "xt_addrtype",
    "xt_conntrack",
    "xt_MASQUERADE",
    "xt_nat",
    "xt_tcpudp",
];

pub struct Modules {
    pub needed: Vec<Module>,
    /// These may depend on the needed ones.
    pub optional: Vec<Module>,
}

pub struct Module {
    pub name: String,
    pub code: Vec<u8>,
}

/// `folder` is the package's `lib/modules/<release>`.
pub async fn collect(folder: &Path) -> Result<Modules, DriverError> {
    let needed = with_dependencies(folder, &NEEDED).await?;
    let mut optional = with_dependencies(folder, &OPTIONAL).await?;
    optional.retain(|module| needed.iter().all(|loaded| loaded.name != module.name));
    Ok(Modules { needed, optional })
}

/// The package's index is only made at installation, so each module is asked what it depends on.
async fn with_dependencies(folder: &Path, wanted: &[&str]) -> Result<Vec<Module>, DriverError> {
    let mut loadable = listed(folder, "modules.order").context("list the kernel's modules")?;
    let built_in = listed(folder, "modules.builtin").context("list the kernel's modules")?;
    let wanted = wanted.iter().rev().copied().map(String::from);
    let mut waiting: Vec<_> = wanted.filter(|name| !built_in.contains_key(name)).collect();
    let (mut ordered, mut opened) = (Vec::<Module>::new(), HashMap::new());
    while let Some(name) = waiting.pop() {
        if let Some(code) = opened.remove(&name) {
            ordered.push(Module { name, code });
        } else if !ordered.iter().any(|module| module.name == name) {
            let missing = || DriverError::Unusable(format!("the kernel has no module {name}"));
            let code = read(&loadable.remove(&name).ok_or_else(missing)?).await?;
            // It comes up again, and is then taken, after all that it depends on.
            waiting.push(name.clone());
            waiting.extend(dependencies(&code));
            opened.insert(name, code);
        }
    }
    Ok(ordered)
}

fn listed(folder: &Path, list: &str) -> io::Result<HashMap<String, PathBuf>> {
    let text = fs::read_to_string(folder.join(list))?;
    let entries = text.lines().filter_map(|path| {
        let name = path.rsplit('/').next()?.split('.').next()?;
        Some((name.replace('-', "_"), folder.join(path)))
    });
    Ok(entries.collect())
}

async fn read(path: &Path) -> Result<Vec<u8>, DriverError> {
    let file = ["ko", "ko.xz", "ko.zst"]
        .into_iter()
        .find_map(|extension| fs::read(path.with_extension(extension)).ok());
    let missing = || DriverError::Unusable(format!("{} is missing", path.display()));
    decompress(&file.ok_or_else(missing)?).await
}

fn dependencies(code: &[u8]) -> Vec<String> {
    let mut texts = code.split(|byte| *byte == 0);
    let list = texts.find_map(|text| text.strip_prefix(b"depends="));
    String::from_utf8_lossy(list.unwrap_or_default())
        .split_terminator(',')
        .map(|name| name.replace('-', "_"))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn each_module_comes_once_and_after_all_that_it_needs() {
        let folder = tempfile::tempdir().unwrap();
        let write = |name: &str, text: &str| fs::write(folder.path().join(name), text).unwrap();
        let modules = [
            ("virtio_mmio", "virtio,virtio-ring"),
            ("virtio_net", "virtio-ring,virtio"),
            ("virtio", "virtio-ring"),
            ("virtio-ring", ""),
            ("unwanted", ""),
        ];
        for (name, needs) in modules {
            write(
                &format!("{name}.ko"),
                &format!("\x7fELF\0depends={needs}\0"),
            );
        }
        let order = modules.map(|(name, _)| format!("{name}.ko\n"));
        write("modules.order", &order.concat());
        let built_in = "a/virtio_blk.ko\nb/virtio_balloon.ko\nerofs.ko\nnfsv3.ko\n";
        write("modules.builtin", built_in);
        let error = with_dependencies(folder.path(), &NEEDED)
            .await
            .err()
            .unwrap();
        assert_eq!(error.to_string(), "the kernel has no module overlay");

        write("modules.builtin", &format!("{built_in}overlay.ko\n"));
        let found = with_dependencies(folder.path(), &NEEDED).await.unwrap();
        let names: Vec<_> = found.iter().map(|module| module.name.as_str()).collect();
        assert_eq!(
            names,
            ["virtio_ring", "virtio", "virtio_mmio", "virtio_net"]
        );
    }
}
