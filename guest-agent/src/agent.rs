//! The state that all calls share.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use berth_proto::guest::Claim;
use tokio::sync::watch;

use crate::accounts::{Account, Accounts};
use crate::failure::{Failure, Result};
use crate::files::Paths;
use crate::process::{Reaper, Table};
use crate::trust::Trust;

pub const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

#[derive(Clone, Copy, PartialEq)]
pub enum Platform {
    Gvisor,
    Firecracker,
}

pub struct Agent {
    pub platform: Platform,
    /// The last Claim. Open calls watch it, and close when its key changes.
    pub claim: watch::Sender<Arc<Claim>>,
    pub trust: Trust,
    pub processes: Table,
    pub reaper: Reaper,
}

impl Agent {
    pub fn new(platform: Platform) -> Self {
        Self {
            platform,
            claim: watch::Sender::default(),
            trust: Trust::default(),
            processes: Table::default(),
            reaper: Reaper::default(),
        }
    }

    pub fn claim(&self) -> Arc<Claim> {
        self.claim.borrow().clone()
    }

    /// Finds whom a call acts for. An empty name is the default user.
    pub fn actor(&self, user: &str) -> Result<Actor> {
        let (claim, accounts) = (self.claim(), Accounts::load());
        let account = accounts.find(if user.is_empty() {
            default_user(&claim)
        } else {
            user
        })?;
        if claim.root_denied && account.uid == 0 {
            return Err(Failure::denied("policy denies root in this sandbox"));
        }
        let paths = Paths::new(&account.home, &claim.default_workdir);
        Ok(Actor {
            account,
            accounts,
            paths,
            claim,
        })
    }

    /// A command's variables, before its own are added.
    pub fn environment(&self, actor: &Actor) -> HashMap<String, String> {
        let mut env = self.trust.variables();
        env.insert("PATH".into(), DEFAULT_PATH.into());
        env.extend(actor.account.variables());
        env.extend(actor.claim.env.clone());
        env
    }
}

pub fn default_user(claim: &Claim) -> &str {
    match claim.default_user.as_str() {
        "" => "root",
        name => name,
    }
}

/// The user of one call, and the sandbox's settings when it began.
pub struct Actor {
    pub account: Account,
    pub accounts: Accounts,
    pub paths: Paths,
    pub claim: Arc<Claim>,
}

/// A panic aborts the agent, so no lock is ever seen poisoned.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
