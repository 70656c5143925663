//! What every driver must do, tested with real machines. It needs root.
//!
//! | Variable | Meaning |
//! |---|---|
//! | `BERTH_TEST_ISOLATION` | `gvisor`, the default, or `firecracker` |
//! | `BERTH_TEST_PATIENCE` | Multiplies every wait, for slow machines |
//! | `BERTH_TEST_IMAGE` | A `base` image to use in place of the cache's |
//! | `BERTH_TEST_FIRECRACKER` | Firecracker's binary, if it is not on `PATH` |
//! | `BERTH_TEST_KERNEL_ARGUMENTS` | Added to a Firecracker guest's kernel command line |
#![expect(clippy::unwrap_used, reason = "a panic is how a test's helper fails")]

mod base;
mod caps;
mod checkpoints;
mod firecracker;
mod firecracker_costs;
mod guest;
mod harness;
mod lifecycle;
mod network;
