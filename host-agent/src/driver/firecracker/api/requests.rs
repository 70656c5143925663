//! Every request that the driver sends to Firecracker.
//!
//! Bodies come from `firecracker-rs-sdk` where its models are sound. Its rate limiter, its cache
//! type and what it lacks are written out here.

use std::time::Duration;

use berth_model::Resources;
use firecracker_rs_sdk::models::{
    ActionType, BackendType, BootSource, InstanceActionInfo, MachineConfiguration, MemoryBackend,
    SnapshotCreateParams, SnapshotType, VM_STATE_PAUSED, VM_STATE_RESUMED,
};
use http::Method;
use serde::Serialize;
use serde_json::{Value, json};

use crate::driver::firecracker::FirecrackerConfig;
use crate::driver::firecracker::jail::names;
use crate::slot::{GUEST_MAC, TAP_NAME};

/// Firecracker exits when its guest reboots, which a panic does at once. The console carries only
/// errors.
const KERNEL_ARGUMENTS: &str = "console=ttyS0 quiet loglevel=3 reboot=k panic=-1 swiotlb=noforce \
                              i8042.noaux i8042.nomux i8042.dumbkbd cryptomgr.notests";
const AGENT_ARGUMENTS: &str = "init firecracker";
const INTERFACE: &str = "eth0";
const ROOT_DRIVE: &str = "root";
const WRITABLE_DRIVE: &str = "writable";
/// A snapshot may take as long as a disk of this speed would need.
const SLOWEST_DISK_MIB_PER_SECOND: u32 = 5;

#[derive(Clone, Copy)]
pub enum Operation<'a> {
    Boot(Resources, &'a FirecrackerConfig),
    Restore(&'a FirecrackerConfig),
    Pause,
    Resume,
    /// Of a paused VM.
    Snapshot(Resources),
    /// The same, where the memory file holds the previous snapshot and takes only the dirty pages.
    DiffSnapshot(Resources),
}

pub(super) struct Request {
    pub method: Method,
    pub path: String,
    pub body: Value,
}

impl Operation<'_> {
    pub(super) fn action(self) -> &'static str {
        match self {
            Self::Boot(..) => "boot the VM",
            Self::Restore(_) => "restore the VM",
            Self::Pause => "pause the VM",
            Self::Resume => "resume the VM",
            Self::Snapshot(_) | Self::DiffSnapshot(_) => "snapshot the VM",
        }
    }

    pub fn extra_time(self) -> Duration {
        match self {
            Self::Snapshot(resources) | Self::DiffSnapshot(resources) => {
                Duration::from_secs((resources.memory_mib / SLOWEST_DISK_MIB_PER_SECOND).into())
            }
            _ => Duration::ZERO,
        }
    }

    pub(super) fn requests(self) -> Vec<Request> {
        match self {
            Self::Boot(resources, config) => boot(resources, config),
            Self::Restore(config) => restore(config),
            Self::Pause => vec![patch("/vm", VM_STATE_PAUSED)],
            Self::Resume => vec![patch("/vm", VM_STATE_RESUMED)],
            Self::Snapshot(_) => vec![snapshot(SnapshotType::Full)],
            Self::DiffSnapshot(_) => vec![snapshot(SnapshotType::Diff)],
        }
    }
}

fn boot(resources: Resources, config: &FirecrackerConfig) -> Vec<Request> {
    let machine = MachineConfiguration {
        vcpu_count: resources.cpus.try_into().unwrap_or(isize::MAX),
        mem_size_mib: resources.memory_mib.try_into().unwrap_or(isize::MAX),
        cpu_template: None,
        smt: None,
        track_dirty_pages: None,
        huge_pages: None,
    };
    let source = BootSource {
        kernel_image_path: names::KERNEL.into(),
        initrd_path: Some(names::INITRAMFS.into()),
        boot_args: Some(format!(
            "{KERNEL_ARGUMENTS} {} -- {AGENT_ARGUMENTS}",
            config.kernel_arguments
        )),
    };
    let drive = |id: &str, file: &str| {
        let mut body = drive_limits(id, config);
        body["path_on_host"] = file.into();
        body["is_read_only"] = (id == ROOT_DRIVE).into();
        // The initramfs mounts the disks, not the kernel.
        body["is_root_device"] = false.into();
        put(&format!("/drives/{id}"), body)
    };
    let mut interface = interface_limits(config);
    interface["host_dev_name"] = TAP_NAME.into();
    interface["guest_mac"] = GUEST_MAC.into();
    // The balloon never inflates: it only hands memory that the guest has freed back to the host.
    let balloon = json!({"amount_mib": 0, "deflate_on_oom": true, "free_page_reporting": true});
    let action_type = ActionType::InstanceStart;
    vec![
        put("/machine-config", machine),
        put("/boot-source", source),
        // In this order they become /dev/vda and /dev/vdb.
        drive(ROOT_DRIVE, names::ROOT_IMAGE),
        drive(WRITABLE_DRIVE, names::DISK),
        put(&format!("/network-interfaces/{INTERFACE}"), interface),
        put("/balloon", balloon),
        put("/actions", InstanceActionInfo { action_type }),
    ]
}

/// Every jail has the same file and tap names, so a snapshot needs no overrides. It does carry the
/// rate limits of its day, which are replaced before the guest runs.
fn restore(config: &FirecrackerConfig) -> Vec<Request> {
    let memory = MemoryBackend {
        backend_type: BackendType::File,
        backend_path: names::MEMORY.into(),
    };
    let load = json!({
        "snapshot_path": names::STATE,
        "mem_backend": memory,
        "track_dirty_pages": config.diff_snapshots,
        "resume_vm": false,
    });
    let drive = |id| patch(&format!("/drives/{id}"), drive_limits(id, config));
    let interface = format!("/network-interfaces/{INTERFACE}");
    vec![
        put("/snapshot/load", load),
        drive(ROOT_DRIVE),
        drive(WRITABLE_DRIVE),
        patch(&interface, interface_limits(config)),
        patch("/vm", VM_STATE_RESUMED),
    ]
}

fn snapshot(kind: SnapshotType) -> Request {
    let parameters = SnapshotCreateParams {
        snapshot_type: Some(kind),
        snapshot_path: names::NEW_STATE.into(),
        mem_file_path: names::NEW_MEMORY.into(),
        version: None,
    };
    put("/snapshot/create", parameters)
}

fn drive_limits(id: &str, config: &FirecrackerConfig) -> Value {
    let limiter = per_second(
        config.disk_mib_per_second,
        config.disk_operations_per_second,
    );
    json!({"drive_id": id, "rate_limiter": limiter})
}

fn interface_limits(config: &FirecrackerConfig) -> Value {
    let limiter = per_second(
        config.network_mib_per_second,
        config.network_packets_per_second,
    );
    json!({"iface_id": INTERFACE, "rx_rate_limiter": limiter, "tx_rate_limiter": limiter})
}

/// Firecracker takes a bucket of size zero for no limit.
fn per_second(mib: u32, operations: u32) -> Value {
    let bucket = |size: u64| json!({"size": size, "refill_time": 1000});
    json!({"bandwidth": bucket(u64::from(mib) << 20), "ops": bucket(operations.into())})
}

fn put(path: &str, body: impl Serialize) -> Request {
    Request {
        method: Method::PUT,
        path: path.to_owned(),
        body: json!(body),
    }
}

fn patch(path: &str, body: impl Serialize) -> Request {
    Request {
        method: Method::PATCH,
        ..put(path, body)
    }
}
