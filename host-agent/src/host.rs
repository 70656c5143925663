//! The parts that every task of a host agent shares.

use std::sync::Arc;

use berth_model::HostId;
use tokio_util::sync::CancellationToken;

use crate::control::Control;
use crate::disk_guard::DiskGuard;
use crate::egress::Egress;
use crate::journal::Journal;
use crate::lease::Lease;
use crate::machines::Machines;
use crate::pool::Pools;
use crate::pull::Puller;
use crate::registry::Registry;
use crate::storage::Storage;
use crate::volumes::Volumes;

pub struct Host {
    pub id: HostId,
    pub control: Control,
    pub disk: DiskGuard,
    pub egress: Egress,
    pub journal: Arc<Journal>,
    pub lease: Lease,
    pub machines: Arc<Machines>,
    pub pools: Pools,
    pub puller: Puller,
    pub registry: Arc<Registry>,
    pub storage: Arc<Storage>,
    pub volumes: Volumes,
    pub shutdown: CancellationToken,
}
