//! Makes and removes machines through the driver, so that none is ever without a record.

use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use berth_model::volume::VolumeMount;
use berth_model::{Resources, SnapshotId};
use berth_proto::guest::{Claim, Trust, request::Call};
use berth_snapshotter::SnapshotError;
use tokio_util::task::TaskTracker;
use tonic::{Code, Status};

use crate::driver::{Bind, Death, Driver, DriverError, Machine, MachineId, MachineSpec, Priority};
use crate::guest::{Guest, GuestError, GuestKey};
use crate::records::{MachineRecord, Records};
use crate::storage::{self, Root};
use crate::volumes::VolumeError;

#[derive(Debug, thiserror::Error)]
pub enum MachineError {
    #[error(transparent)]
    Driver(#[from] DriverError),
    #[error(transparent)]
    Guest(#[from] GuestError),
    #[error("it ran out of memory while starting")]
    OutOfMemory,
    #[error("it died while starting: {0}")]
    Died(String),
    #[error(transparent)]
    Snapshot(#[from] SnapshotError),
    #[error(transparent)]
    Volume(#[from] VolumeError),
    #[error(
        "this host cannot restore the memory in snapshot {snapshot}: {reason}; it can still be started from its files alone"
    )]
    Misfit {
        snapshot: SnapshotId,
        reason: String,
    },
    #[error("its changed files come to over {0} MiB")]
    TooManyChanges(u64),
    #[error("write to the host's disk: {0}")]
    Disk(#[from] io::Error),
}

impl MachineError {
    pub fn status(&self) -> Status {
        let code = match self {
            Self::Snapshot(SnapshotError::Damaged { .. }) => Code::DataLoss,
            Self::Snapshot(SnapshotError::TooNew { .. }) | Self::Misfit { .. } => {
                Code::FailedPrecondition
            }
            Self::TooManyChanges(_) | Self::Driver(DriverError::Obstructed(_)) => {
                Code::FailedPrecondition
            }
            _ => Code::Unavailable,
        };
        Status::new(code, self.to_string())
    }
}

/// A machine whose agent has answered, with the key that it now takes.
#[derive(Clone)]
pub struct Instance {
    pub spec: MachineSpec,
    pub root: Root,
    pub machine: Arc<dyn Machine>,
    pub key: GuestKey,
    pub patience: Duration,
    /// None until it is a sandbox's.
    pub volumes: Vec<VolumeMount>,
}

impl Instance {
    pub fn guest(&self) -> Guest<'_> {
        Guest {
            link: self.machine.slot(),
            key: self.key.clone(),
            patience: self.patience,
        }
    }

    /// Gives the guest an identity and a key that no other machine has had.
    pub async fn claim(&mut self, claim: Claim) -> Result<(), MachineError> {
        let key = GuestKey::random();
        self.unless_it_dies(self.guest().claim(key.clone(), claim))
            .await?;
        self.key = key;
        Ok(())
    }

    /// Ends a wait on the guest as soon as there is no guest to wait for.
    pub async fn unless_it_dies<T>(
        &self,
        call: impl Future<Output = Result<T, GuestError>>,
    ) -> Result<T, MachineError> {
        tokio::select! {
            outcome = call => Ok(outcome?),
            death = self.machine.died() => Err(match death {
                Death::OutOfMemory => MachineError::OutOfMemory,
                Death::Exited(last_words) => MachineError::Died(last_words),
            }),
        }
    }
}

pub struct Machines {
    pub driver: Arc<dyn Driver>,
    pub records: Records,
    /// The root certificate of the installation's gateways, which every guest trusts.
    pub trust_root_pem: String,
    pub patience: Duration,
    /// Work that must not be cut short by a shutdown, such as removals.
    pub tasks: TaskTracker,
}

impl Machines {
    /// `changes` is an archive of the files that differ from the root.
    pub async fn boot(
        &self,
        root: Root,
        resources: Resources,
        changes: Option<&Path>,
        binds: &[Bind],
    ) -> Result<Instance, MachineError> {
        let spec = self
            .record(&root, resources, binds, Priority::Normal)
            .await?;
        let boot = async {
            let machine = self.driver.boot(&spec, Priority::Normal).await?;
            let mut instance = self
                .reach(&spec, root, machine, GuestKey::default())
                .await?;
            // Until its first claim an agent has no key, so that comes before any process.
            let claim = Claim {
                hostname: "berth".into(),
                default_user: "root".into(),
                max_processes: resources.max_processes(),
                ..Claim::default()
            };
            instance.claim(claim).await?;
            if let Some(archive) = changes {
                storage::import(&instance, archive).await?;
            }
            let certificate_pem = self.trust_root_pem.clone();
            let trust = Call::Trust(Trust { certificate_pem });
            instance
                .unless_it_dies(instance.guest().call(trust))
                .await?;
            Ok(instance)
        };
        self.or_remove(&spec.id, boot).await
    }

    pub async fn restore(
        &self,
        root: Root,
        resources: Resources,
        checkpoint: &Path,
        key: GuestKey,
        priority: Priority,
        binds: &[Bind],
    ) -> Result<Instance, MachineError> {
        let spec = self.record(&root, resources, binds, priority).await?;
        let restore = async {
            let machine = self.driver.restore(&spec, checkpoint, priority).await?;
            self.reach(&spec, root, machine, key).await
        };
        self.or_remove(&spec.id, restore).await
    }

    /// Removes the machine if `work` fails.
    pub async fn or_remove<T>(
        &self,
        id: &MachineId,
        work: impl Future<Output = Result<T, MachineError>>,
    ) -> Result<T, MachineError> {
        let outcome = work.await;
        if outcome.is_err() {
            self.remove(id).await;
        }
        outcome
    }

    /// If this fails the record stays, and the next host agent tries again.
    pub async fn remove(&self, id: &MachineId) {
        let removal = async {
            self.driver.remove(id).await?;
            Ok::<_, MachineError>(self.records.forget(id)?)
        };
        if let Err(error) = removal.await {
            tracing::error!(machine = %id, %error, "could not remove a machine");
        }
    }

    pub fn remove_in_background(self: &Arc<Self>, id: MachineId) {
        let machines = self.clone();
        self.tasks.spawn(async move { machines.remove(&id).await });
    }

    async fn record(
        &self,
        root: &Root,
        resources: Resources,
        binds: &[Bind],
        priority: Priority,
    ) -> Result<MachineSpec, MachineError> {
        let record = MachineRecord {
            isolation: self.driver.isolation(),
            root: root.id,
            root_is_built_in: root.built_in,
            spec: MachineSpec {
                id: self.driver.next_id(priority),
                root_image: root.path.clone(),
                binds: binds.to_vec(),
                resources,
            },
        };
        // The ID may be a spare's, which would otherwise wait for its start for ever.
        let save = async {
            self.records
                .save_machine(&record)
                .map_err(MachineError::Disk)
        };
        self.or_remove(&record.spec.id, save).await?;
        Ok(record.spec)
    }

    async fn reach(
        &self,
        spec: &MachineSpec,
        root: Root,
        machine: Arc<dyn Machine>,
        key: GuestKey,
    ) -> Result<Instance, MachineError> {
        let instance = Instance {
            // The machine alone keeps its volumes mounted from here on.
            spec: MachineSpec {
                binds: Vec::new(),
                ..spec.clone()
            },
            volumes: Vec::new(),
            root,
            machine,
            key,
            patience: self.patience,
        };
        instance.unless_it_dies(instance.guest().ready()).await?;
        Ok(instance)
    }
}
