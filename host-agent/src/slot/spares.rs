//! Slots that are made before a machine needs one, since making one waits for the kernel and `nft`.
//!
//! A spare has no name and no guest has touched it. It ends with this process, so it needs no record.

use std::sync::Mutex;

use super::{Slot, Unnamed, Wiring};
use crate::driver::{DriverError, MachineId};
use crate::lock;

/// Only of [`Wiring::Veth`]: a tap is made for one machine's user.
#[derive(Default)]
pub struct Spares(Mutex<Vec<Unnamed>>);

impl Spares {
    /// Makes one more, unless there are `count` already. Gives whether it did.
    pub async fn stock(&self, count: usize) -> Result<bool, DriverError> {
        if lock(&self.0).len() >= count {
            return Ok(false);
        }
        let spare = Unnamed::make(Wiring::Veth).await?;
        lock(&self.0).push(spare);
        Ok(true)
    }

    /// Like [`Slot::create`], which it falls back on.
    pub async fn take(&self, installation: &str, id: &MachineId) -> Result<Slot, DriverError> {
        let spare = lock(&self.0).pop();
        match spare {
            Some(spare) => spare.name(installation, id),
            None => Slot::create(installation, id, Wiring::Veth).await,
        }
    }
}
