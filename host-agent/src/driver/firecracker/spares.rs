//! Firecracker processes that wait in their jails, with their networks, for a guest of any size.
//!
//! They serve the starts that no pool can: resumes, forks, boots, and creates on an empty pool.
//! The host agent has no record of a spare, so each is noted here from before it is made until it
//! is taken or gone.

use std::path::PathBuf;
use std::sync::Mutex;
use std::{fs, io};

use super::jail::Jail;
use super::jailed::Jailed;
use super::{FirecrackerDriver, remove};
use crate::driver::{DriverContext, DriverError, IoContext, MachineId, Priority, ignore_missing};
use crate::lock;

#[derive(Default)]
pub struct Spares(Mutex<Vec<Spare>>);

struct Spare {
    jailed: Jailed,
    /// Its ID has been given out, for a start that is about to come.
    promised: bool,
}

impl Spares {
    pub fn count(&self) -> usize {
        lock(&self.0).len()
    }

    pub fn promise(&self) -> Option<MachineId> {
        let mut waiting = lock(&self.0);
        let spare = waiting.iter_mut().find(|spare| !spare.promised)?;
        spare.promised = true;
        Some(spare.jailed.id().clone())
    }

    pub fn take(&self, id: &MachineId) -> Option<Jailed> {
        let mut waiting = lock(&self.0);
        let place = waiting.iter().position(|spare| spare.jailed.id() == id)?;
        Some(waiting.remove(place).jailed)
    }
}

impl FirecrackerDriver {
    /// Gives the spare of that ID, unless it has died or runs another release.
    pub(super) async fn take_spare(
        &self,
        id: &MachineId,
        version: &str,
    ) -> Result<Option<Jailed>, DriverError> {
        let Some(spare) = self.spares.take(id) else {
            return Ok(None);
        };
        if spare.version == version && spare.is_listening().await {
            forget(&self.context, id)?;
            return Ok(Some(spare));
        }
        spare.kill().await?;
        remove(&self.context, id).await.map(|()| None)
    }

    pub(super) async fn add_spare(&self) -> Result<(), DriverError> {
        let (id, notes) = (MachineId::random(), notes(&self.context));
        let made = async {
            let noted = fs::create_dir_all(&notes);
            let noted = noted.and_then(|()| fs::write(notes.join(id.as_str()), ""));
            noted.context("note a spare")?;
            let jail = Jail::new(&self.context.state_dir, &id);
            jail.reserve().context("make the VM's folder")?;
            self.launch(jail, &self.version, Priority::Background).await
        };
        match made.await {
            Ok(jailed) => {
                let promised = false;
                lock(&self.spares.0).push(Spare { jailed, promised });
                Ok(())
            }
            Err(error) => {
                self.remove_or_log(&id).await;
                Err(error)
            }
        }
    }
}

/// Removes the spares that an earlier host agent left.
pub async fn remove_stale_spares(context: &DriverContext) -> Result<(), DriverError> {
    let entries = match fs::read_dir(notes(context)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
        listed => listed.context("list the spares")?,
    };
    let names = entries.flatten().map(|entry| entry.file_name());
    for id in names.filter_map(|name| MachineId::parse(name.to_str()?)) {
        remove(context, &id).await?;
    }
    Ok(())
}

/// Repeatable, and harmless for a machine that never was a spare.
pub fn forget(context: &DriverContext, id: &MachineId) -> Result<(), DriverError> {
    ignore_missing(fs::remove_file(notes(context).join(id.as_str()))).context("forget a spare")
}

fn notes(context: &DriverContext) -> PathBuf {
    context.state_dir.join("spares")
}
