//! The operator's settings for Firecracker.

use std::num::NonZeroU32;
use std::path::PathBuf;

use serde::Deserialize;

/// The `[host.firecracker]` table of the operator's configuration.
#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct FirecrackerConfig {
    /// A path, or a name on `PATH`. The jailer lies beside it.
    pub binary: PathBuf,
    /// How long the test VM may take to answer when the host agent starts.
    pub probe_timeout_seconds: u64,
    /// How long Firecracker may take to start, and to answer one request.
    pub api_timeout_seconds: u64,
    /// Each VM runs under an ID of its own, from the 65,536 that begin here.
    pub first_user_id: NonZeroU32,
    /// Added to the guest kernel's command line.
    pub kernel_arguments: String,
    /// Has Firecracker write only the dirty pages of a restored VM. It calls that a preview.
    pub diff_snapshots: bool,
    /// For each disk of each VM. Here and below, zero means no limit.
    pub disk_mib_per_second: u32,
    pub disk_operations_per_second: u32,
    /// For each direction of each VM.
    pub network_mib_per_second: u32,
    pub network_packets_per_second: u32,
}

/// Above the ranges that `useradd` and systemd hand out.
const FIRST_USER_ID: NonZeroU32 = NonZeroU32::new(1_900_000_000).expect("not zero");

impl Default for FirecrackerConfig {
    fn default() -> Self {
        Self {
            binary: PathBuf::from("firecracker"),
            probe_timeout_seconds: 10,
            api_timeout_seconds: 10,
            first_user_id: FIRST_USER_ID,
            kernel_arguments: String::new(),
            diff_snapshots: false,
            disk_mib_per_second: 400,
            disk_operations_per_second: 20_000,
            network_mib_per_second: 400,
            network_packets_per_second: 100_000,
        }
    }
}
