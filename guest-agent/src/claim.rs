//! Gives the sandbox its identity: key, name, time and entropy.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::PermissionsExt;
use std::sync::Arc;
use std::time::Duration;

use berth_proto::guest::Claim;
use nix::mount::{MsFlags, mount};
use nix::time::{ClockId, clock_settime};
use nix::unistd::sethostname;

use crate::agent::{Agent, Platform};
use crate::failure::{Context, Failure, Result};
use crate::init::PRIVILEGED;
use crate::sys;

/// Debian's address for a machine's own name. Its line in /etc/hosts is ours, the rest the user's.
const OWN_NAME_ADDRESS: &str = "127.0.1.1";
const VARIABLES_FILE: &str = "/run/berth/environment";

pub fn apply(agent: &Agent, claim: Claim) -> Result<()> {
    if claim.new_key.is_empty() {
        return Err(Failure::invalid("a claim needs a key"));
    }
    let previous = agent.claim();
    // gVisor takes time and randomness from the host, and ignores setuid bits.
    if agent.platform == Platform::Firecracker {
        set_clock(claim.unix_time_nanos)?;
        let device = File::open("/dev/urandom").context("open /dev/urandom")?;
        sys::reseed(device.as_fd(), &claim.entropy).context("reseed the kernel")?;
        if claim.root_denied != previous.root_denied {
            ignore_setuid(claim.root_denied)?;
        }
    }
    if claim.root_denied != previous.root_denied {
        let mode = if claim.root_denied { 0o700 } else { 0o755 };
        // Only what root did earlier can make this fail, and root could have kept its rights anyway.
        let _ = fs::set_permissions(PRIVILEGED, Permissions::from_mode(mode));
    }
    if claim.hostname != previous.hostname && !claim.hostname.is_empty() {
        sethostname(&claim.hostname).context("set the host name")?;
        // A sandbox whose disk is full must still resume.
        let _ = record_hostname(&claim.hostname);
    }
    // Nor may a guest that has filled this folder keep itself from being resumed.
    let _ = publish_variables(&claim);
    agent.claim.send_replace(Arc::new(claim));
    Ok(())
}

/// For programs that a snapshot brought along, whose own variables are the template's.
fn publish_variables(claim: &Claim) -> io::Result<()> {
    let entries = claim.env.iter();
    let entries = entries.flat_map(|(name, value)| [name, "=", value, "\0"]);
    let draft = format!("{VARIABLES_FILE}.new");
    fs::write(&draft, entries.collect::<String>())?;
    fs::rename(draft, VARIABLES_FILE)
}

fn set_clock(unix_nanos: i64) -> Result<()> {
    let Ok(nanos @ 1..) = u64::try_from(unix_nanos) else {
        return Ok(());
    };
    let now = Duration::from_nanos(nanos).into();
    clock_settime(ClockId::CLOCK_REALTIME, now).context("set the clock")
}

/// Binds the processes that a snapshot brought along, which started without `no_new_privs`.
fn ignore_setuid(ignore: bool) -> Result<()> {
    let mut flags = MsFlags::MS_REMOUNT | MsFlags::MS_BIND;
    flags.set(MsFlags::MS_NOSUID, ignore);
    mount(None::<&str>, "/", None::<&str>, flags, None::<&str>).context("remount the root")
}

pub fn record_hostname(name: &str) -> io::Result<()> {
    fs::write("/etc/hostname", format!("{name}\n"))?;
    let hosts = with_own_name(&fs::read_to_string("/etc/hosts")?, name);
    fs::write("/etc/hosts", hosts)
}

fn with_own_name(hosts: &str, name: &str) -> String {
    let is_ours = |line: &&str| line.split_whitespace().next() == Some(OWN_NAME_ADDRESS);
    let others = hosts.lines().filter(|line| !is_ours(line));
    let mut hosts: String = others.flat_map(|line| [line, "\n"]).collect();
    hosts.push_str(&format!("{OWN_NAME_ADDRESS}\t{name}\n"));
    hosts
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_new_name_keeps_the_users_own_hosts() {
        let hosts = "127.0.0.1 localhost\n127.0.1.1\told\n127.0.1.10 db";
        assert_eq!(
            with_own_name(hosts, "new"),
            "127.0.0.1 localhost\n127.0.1.10 db\n127.0.1.1\tnew\n"
        );
    }
}
