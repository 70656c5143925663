//! A template's snapshot on this host, from which its sandboxes are restored.
//!
//! Seeds are made anew by each host agent, so one always fits the runtime, CPU and guest agent.

use std::path::Path;

use berth_model::Resources;
use berth_proto::guest::Claim;
use tempfile::TempDir;

use super::Template;
use crate::driver::Priority;
use crate::guest::{GuestError, GuestKey};
use crate::machines::{Instance, MachineError, Machines};
use crate::storage::Root;

pub struct Seed {
    root: Root,
    resources: Resources,
    checkpoint: TempDir,
    key: GuestKey,
}

impl Seed {
    /// Uses up `source`.
    pub async fn make(
        machines: &Machines,
        seeds_dir: &Path,
        source: Instance,
    ) -> Result<Self, MachineError> {
        let capture = async {
            let checkpoint = tempfile::tempdir_in(seeds_dir)?;
            touch_working_set(&source).await?;
            source.machine.checkpoint(checkpoint.path()).await?;
            Ok(checkpoint)
        };
        let outcome = capture.await;
        machines.remove(&source.spec.id).await;
        outcome.map(|checkpoint| Self {
            root: source.root,
            resources: source.spec.resources,
            checkpoint,
            key: source.key,
        })
    }

    pub async fn restore(
        &self,
        machines: &Machines,
        priority: Priority,
    ) -> Result<Instance, MachineError> {
        let (checkpoint, key) = (self.checkpoint.path(), self.key.clone());
        machines
            .restore(
                self.root.clone(),
                self.resources,
                checkpoint,
                key,
                priority,
                &[],
            )
            .await
    }

    /// A machine for a pool: warm, and using no CPU until it is thawed.
    pub async fn restore_frozen(
        &self,
        machines: &Machines,
        template: Template,
    ) -> Result<Instance, MachineError> {
        let mut instance = self.restore(machines, Priority::Background).await?;
        let id = instance.spec.id.clone();
        let prepare = async {
            if template == Template::Base {
                rehearse_claim(&mut instance).await?;
            }
            touch_working_set(&instance).await?;
            instance.machine.freeze().await?;
            Ok(instance.machine.set_priority(Priority::Normal)?)
        };
        machines.or_remove(&id, prepare).await?;
        Ok(instance)
    }
}

/// Takes the page faults of a claim ahead of the real one, and names the user whose shell to warm.
/// Only for `base`: the programs of another template would see the name and the missing variables.
async fn rehearse_claim(instance: &mut Instance) -> Result<(), MachineError> {
    let claim = Claim {
        hostname: "pooled".into(),
        default_user: "user".into(),
        max_processes: instance.spec.resources.max_processes(),
        ..Claim::default()
    };
    instance.claim(claim).await
}

/// Loads what every first command needs: the agent's own paths, and a login shell.
async fn touch_working_set(instance: &Instance) -> Result<(), MachineError> {
    let guest = instance.guest();
    match instance.unless_it_dies(guest.run("", "echo")).await {
        // A template need not have that shell.
        Ok(_) | Err(MachineError::Guest(GuestError::Refused { .. })) => Ok(()),
        Err(error) => Err(error),
    }
}
