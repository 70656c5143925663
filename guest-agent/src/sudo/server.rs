//! PID 1's side of `sudo`: decides who may use it, and runs the command for as long as they wait.

use std::collections::HashMap;
use std::convert::Infallible;
use std::fs::{self, Permissions};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::pin::pin;
use std::process::ExitStatus;
use std::sync::Arc;
use std::time::Duration;

use berth_proto::guest::Claim;
use berth_proto::wire::{self, Reader};
use nix::sys::signal::{Signal, killpg};
use nix::sys::socket::{UnixCredentials, setsockopt, sockopt};
use nix::unistd::Pid;
use tokio::io::Interest;
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};

use super::{Order, Outcome, Relay, split_assignment};
use crate::accounts::Accounts;
use crate::agent::{Agent, default_user};
use crate::failure::{Context, Failure, Result};
use crate::init::SUDO_SOCKET;
use crate::process::{Family, Launch, Mark, Workdir};
use crate::server::ACCEPT_RETRY_PAUSE;
use crate::sys;

/// More callers wait until one of these has ended.
const MAX_CALLERS: usize = 512;
const ORDER_WAIT: Duration = Duration::from_secs(10);

pub async fn serve(agent: &Arc<Agent>) -> Result<Infallible> {
    let listener = UnixListener::bind(SUDO_SOCKET).context("listen for sudo")?;
    fs::set_permissions(SUDO_SOCKET, Permissions::from_mode(0o666)).context("listen for sudo")?;
    let callers = Arc::new(Semaphore::new(MAX_CALLERS));
    loop {
        let permit = callers.clone().acquire_owned().await;
        let Ok((mut stream, _)) = listener.accept().await else {
            sleep(ACCEPT_RETRY_PAUSE).await;
            continue;
        };
        let agent = agent.clone();
        tokio::spawn(async move {
            let (status, refusal) = match attend(&agent, &mut stream).await {
                Ok(status) => (status.into_raw(), None),
                Err(failure) => (0, Some(failure.message)),
            };
            let outcome = Outcome { status, refusal };
            let _ = timeout(ORDER_WAIT, wire::write(&mut stream, &outcome)).await;
            drop(permit);
        });
    }
}

async fn attend(agent: &Agent, stream: &mut UnixStream) -> Result<ExitStatus> {
    let greeting = timeout(ORDER_WAIT, greeting(stream)).await;
    let (descriptors, caller) = greeting
        .context("wait for the caller")?
        .context("identify the caller")?;
    authorize(caller.uid(), &agent.claim(), &Accounts::load())?;
    let mut reader = Reader::new(stream);
    let order = timeout(ORDER_WAIT, reader.read::<Order>()).await;
    let order = order
        .context("wait for the command")??
        .ok_or_else(Failure::hung_up)?;
    if order.argv.is_empty() {
        return Ok(ExitStatus::default());
    }
    let family = launch(agent, &order, descriptors, Pid::from_raw(caller.pid()))?;
    let mut status = pin!(agent.reaper.expect(family.leader));
    loop {
        let relay = tokio::select! {
            biased;
            status = &mut status => return Ok(status),
            relay = reader.read::<Relay>() => relay,
        };
        let Ok(Some(Relay { signal })) = relay else {
            family.kill();
            return Ok(status.await);
        };
        let _ = Signal::try_from(signal).and_then(|signal| killpg(family.leader, signal));
    }
}

/// The kernel vouches for the identity. Under gVisor `SO_PEERCRED` would give our own.
async fn greeting(stream: &UnixStream) -> io::Result<([OwnedFd; 4], UnixCredentials)> {
    setsockopt(stream, sockopt::PassCred, &true)?;
    let receive = || sys::receive_descriptors(stream.as_fd());
    let (descriptors, caller) = stream.async_io(Interest::READABLE, receive).await?;
    // For a message that came without an identity, the kernel makes one up with PID 0.
    match (
        descriptors.try_into(),
        caller.filter(|caller| caller.pid() > 0),
    ) {
        (Ok(descriptors), Some(caller)) => Ok((descriptors, caller)),
        _ => Err(io::Error::other("it sent no identity or no streams")),
    }
}

fn authorize(uid: u32, claim: &Claim, accounts: &Accounts) -> Result<()> {
    if claim.root_denied {
        return Err(Failure::denied("policy denies root in this sandbox"));
    }
    let caller = accounts.find(&uid.to_string())?;
    let is_default = accounts
        .find(default_user(claim))
        .is_ok_and(|user| user.uid == uid);
    let is_member = accounts
        .gid("sudo")
        .is_some_and(|gid| caller.groups.contains(&gid));
    if uid == 0 || is_default || is_member {
        return Ok(());
    }
    let name = caller.name;
    Err(Failure::denied(format!(
        "{name} may not use sudo; add that user to the group sudo"
    )))
}

/// Takes the descriptors, so that only the caller and the command keep its pipes open.
fn launch(agent: &Agent, order: &Order, descriptors: [OwnedFd; 4], caller: Pid) -> Result<Family> {
    let actor = agent.actor(&order.user)?;
    let trust = agent.trust.variables().into_iter();
    let mut env: HashMap<_, _> = trust
        .map(|(name, value)| (name.into(), value.into()))
        .collect();
    let assignments = order.env.iter().filter_map(|word| split_assignment(word));
    env.extend(assignments.map(|(name, value)| (name.to_vec(), value.to_vec())));
    let [stdio @ .., directory] = descriptors.each_ref().map(AsFd::as_fd);
    let home = Path::new(&actor.account.home);
    let launch = Launch {
        argv: &order.argv,
        env: &env,
        workdir: match order.at_home && home.is_dir() {
            true => Workdir::Path(home),
            false => Workdir::Open(directory),
        },
        account: &actor.account,
        claim: &actor.claim,
        stdio,
        takes_terminal: false,
        mark: Mark::branching_from(caller),
    };
    launch.spawn()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn allowed(uid: u32, default_user: &str, root_denied: bool) -> bool {
        let claim = Claim {
            default_user: default_user.into(),
            root_denied,
            ..Claim::default()
        };
        authorize(uid, &claim, &Accounts::sample()).is_ok()
    }

    #[test]
    fn only_root_the_default_user_and_the_group_may_use_it() {
        assert!(allowed(0, "user", false));
        assert!(allowed(1000, "root", false));
        assert!(allowed(1001, "other", false));
        assert!(!allowed(1001, "user", false));
        assert!(!allowed(4242, "", false));
    }

    #[test]
    fn nobody_may_when_root_is_denied() {
        assert!(!allowed(0, "user", true));
        assert!(!allowed(1000, "user", true));
    }
}
