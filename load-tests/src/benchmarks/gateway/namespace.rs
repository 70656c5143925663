//! A listener inside a sandbox's network namespace, which its guest reaches without the gateway.

use std::fs::{self, File};
use std::net::TcpListener;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, anyhow, bail, ensure};
use berth_proto::wire::GATEWAY_ADDRESS;
use nix::sched::{CloneFlags, setns};

/// The installation must have exactly one sandbox. The firewall exception goes with its namespace.
pub fn listen(installation: &str) -> Result<TcpListener> {
    let namespace = File::open(only_namespace(installation)?)?;
    // On a thread that ends afterwards, so that nothing else is left inside.
    let inside = std::thread::spawn(move || {
        setns(namespace, CloneFlags::CLONE_NEWNET).context("cannot enter the namespace")?;
        let listener = TcpListener::bind((GATEWAY_ADDRESS, 0))?;
        let port = listener.local_addr()?.port();
        for chain in ["divert", "admit"] {
            let rule =
                format!("ip berth {chain} ip daddr {GATEWAY_ADDRESS} tcp dport {port} accept");
            let nft = Command::new("nft")
                .arg(format!("insert rule {rule}"))
                .output()?;
            ensure!(
                nft.status.success(),
                "nft: {}",
                String::from_utf8_lossy(&nft.stderr)
            );
        }
        Ok(listener)
    });
    inside
        .join()
        .map_err(|_| anyhow!("the thread in the namespace panicked"))?
}

fn only_namespace(installation: &str) -> Result<PathBuf> {
    let prefix = format!("berth-{installation}-");
    let mut ours = fs::read_dir("/run/netns")?
        .flatten()
        .filter(|entry| entry.file_name().to_string_lossy().starts_with(&prefix));
    match (ours.next(), ours.next()) {
        (Some(entry), None) => Ok(entry.path()),
        _ => bail!("expected exactly one namespace named {prefix}*"),
    }
}
