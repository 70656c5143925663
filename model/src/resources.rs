//! The size of a sandbox.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Resources {
    pub cpus: u32,
    pub memory_mib: u32,
    pub disk_mib: u32,
}

impl Resources {
    pub fn memory_bytes(&self) -> u64 {
        u64::from(self.memory_mib) << 20
    }

    pub fn disk_bytes(&self) -> u64 {
        u64::from(self.disk_mib) << 20
    }

    /// Processes and threads together. It follows memory, which is what they cost the host.
    pub fn max_processes(&self) -> u32 {
        self.memory_mib.clamp(256, 8192)
    }
}

/// The size of a `base` sandbox that asks for nothing.
impl Default for Resources {
    fn default() -> Self {
        Self {
            cpus: 2,
            memory_mib: 512,
            disk_mib: 10 << 10,
        }
    }
}
