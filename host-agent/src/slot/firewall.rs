//! The rules in a slot: TCP and DNS go to the gateway, NFS to the volumes' server, and all else is
//! refused at once.

use std::io;
use std::process::Stdio;

use berth_proto::wire::{GATEWAY_ADDRESS, GATEWAY_DNS_PORT, GATEWAY_NFS_PORT, GATEWAY_TCP_PORT};
use tokio::io::AsyncWriteExt;
use tokio::process::Command;

use super::namespace::Namespace;
use crate::driver::{DriverError, IoContext};

const ACTION: &str = "load the sandbox's firewall rules";

/// The refusal comes before routing, which would drop a packet for elsewhere without a word.
fn rules() -> String {
    format!(
        "table ip berth {{
            chain divert {{
                type nat hook prerouting priority dstnat
                ip daddr {GATEWAY_ADDRESS} tcp dport {GATEWAY_NFS_PORT} accept
                meta l4proto tcp redirect to :{GATEWAY_TCP_PORT}
                udp dport 53 redirect to :{GATEWAY_DNS_PORT}
            }}
            chain admit {{
                type filter hook prerouting priority filter; policy drop
                iif lo accept
                ct state established,related accept
                ct state invalid drop
                ip daddr {GATEWAY_ADDRESS} tcp dport {GATEWAY_TCP_PORT} accept
                ip daddr {GATEWAY_ADDRESS} tcp dport {GATEWAY_NFS_PORT} accept
                ip daddr {GATEWAY_ADDRESS} udp dport {GATEWAY_DNS_PORT} accept
                reject
            }}
        }}\n"
    )
}

pub async fn install(namespace: &Namespace) -> Result<(), DriverError> {
    let mut command = Command::new("nft");
    command.args(["--file", "-"]).process_group(0);
    command.stdin(Stdio::piped()).stdout(Stdio::null());
    command.stderr(Stdio::piped()).kill_on_drop(true);
    let mut nft = match namespace.within(|| command.spawn()) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            let fix = "nft is not installed; run: apt-get install nftables";
            return Err(DriverError::Unusable(fix.into()));
        }
        spawned => spawned.context(ACTION)?,
    };
    if let Some(mut input) = nft.stdin.take() {
        input.write_all(rules().as_bytes()).await.context(ACTION)?;
    }
    let output = nft.wait_with_output().await.context(ACTION)?;
    if output.status.success() {
        return Ok(());
    }
    let words = String::from_utf8_lossy(&output.stderr);
    Err(DriverError::Runtime {
        action: ACTION,
        message: format!("nft ended with {}: {}", output.status, words.trim()),
    })
}
