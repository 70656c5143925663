//! Between gRPC's messages and what both of our APIs take and show.

use berth_model::policy::NetworkRequest;
use berth_proto::public as proto;

use crate::public::create::{CreateSandbox, StrictNetwork};
use crate::public::state::Forks;
use crate::public::volumes::VolumeMount;
use crate::public::{ApiError, views};

impl From<proto::CreateRequest> for CreateSandbox {
    fn from(request: proto::CreateRequest) -> Self {
        let network = request.network.unwrap_or_default();
        Self {
            template: request.template,
            name: request.name,
            timeout_seconds: request.timeout_seconds,
            cpus: request.cpus,
            memory_mib: request.memory_mib,
            isolation: request.isolation,
            on_timeout: request.on_timeout,
            auto_resume: request.auto_resume,
            workdir: request.workdir,
            env: request.env.into_iter().collect(),
            metadata: request.metadata.into_iter().collect(),
            secrets: request.secrets,
            mcp: request.mcp,
            volumes: request.volumes.into_iter().map(Into::into).collect(),
            network: StrictNetwork(NetworkRequest {
                allow_internet_access: network.allow_internet_access,
                allow_out: network.allow_out,
                deny_out: network.deny_out,
                ..NetworkRequest::default()
            }),
            identity_tokens: Default::default(),
        }
    }
}

impl From<views::Sandbox> for proto::Sandbox {
    fn from(sandbox: views::Sandbox) -> Self {
        Self {
            id: sandbox.id,
            name: sandbox.name,
            template: sandbox.template,
            state: sandbox.state.into(),
            isolation: sandbox.isolation.into(),
            started_from: sandbox.started_from.map(Into::into),
            cpus: sandbox.cpus,
            memory_mib: sandbox.memory_mib,
            disk_mib: sandbox.disk_mib,
            created_unix_ms: sandbox.created_at.timestamp_millis(),
            expires_unix_ms: sandbox.expires_at.timestamp_millis(),
            metadata: sandbox.metadata.into_iter().collect(),
            volumes: sandbox.volumes.into_iter().map(Into::into).collect(),
        }
    }
}

impl From<proto::VolumeMount> for VolumeMount {
    fn from(mount: proto::VolumeMount) -> Self {
        Self {
            name: mount.name,
            path: mount.path,
            read_only: mount.read_only,
        }
    }
}

impl From<VolumeMount> for proto::VolumeMount {
    fn from(mount: VolumeMount) -> Self {
        Self {
            name: mount.name,
            path: mount.path,
            read_only: mount.read_only,
        }
    }
}

impl From<views::Process> for proto::Process {
    fn from(process: views::Process) -> Self {
        Self {
            pid: process.pid,
            argv: process.argv,
        }
    }
}

impl From<views::ExitStatus> for proto::ExitStatus {
    fn from(status: views::ExitStatus) -> Self {
        Self {
            exit_code: status.exit_code,
            signal: status.signal,
            timed_out: status.timed_out,
            out_of_memory: status.out_of_memory,
        }
    }
}

impl From<views::FileInfo> for proto::FileInfo {
    fn from(file: views::FileInfo) -> Self {
        Self {
            name: file.name,
            path: file.path,
            kind: file.kind.into(),
            size: file.size,
            mode: file.mode,
            owner: file.owner,
            group: file.group,
            modified_unix_ms: file.modified_at.timestamp_millis(),
            symlink_target: file.symlink_target,
        }
    }
}

impl From<views::Port> for proto::Port {
    fn from(port: views::Port) -> Self {
        Self {
            port: port.port,
            address: port.address,
            host: port.host,
        }
    }
}

impl From<views::LogLine> for proto::LogLine {
    fn from(line: views::LogLine) -> Self {
        Self {
            unix_ms: line.time.timestamp_millis(),
            level: line.level,
            message: line.message,
        }
    }
}

impl From<views::Sample> for proto::Sample {
    fn from(sample: views::Sample) -> Self {
        Self {
            unix_ms: sample.time.timestamp_millis(),
            cpu_percent: sample.cpu_percent,
            memory_used_bytes: sample.memory_used_bytes,
            memory_cached_bytes: sample.memory_cached_bytes,
            disk_used_bytes: sample.disk_used_bytes,
        }
    }
}

impl From<views::Pool> for proto::Pool {
    fn from(pool: views::Pool) -> Self {
        Self {
            template: pool.template,
            ready: pool.ready,
            target: pool.target,
        }
    }
}

impl From<views::Snapshot> for proto::Snapshot {
    fn from(snapshot: views::Snapshot) -> Self {
        Self {
            id: snapshot.id,
            sandbox: snapshot.sandbox,
            has_memory: snapshot.has_memory,
            bytes_stored: snapshot.bytes_stored,
            created_unix_ms: snapshot.created_at.timestamp_millis(),
        }
    }
}

impl From<Forks> for proto::ForkResponse {
    fn from(forks: Forks) -> Self {
        let error = |error: ApiError| proto::Error {
            code: error.code.to_string(),
            message: error.message,
        };
        Self {
            sandboxes: forks.sandboxes.into_iter().map(Into::into).collect(),
            errors: forks.errors.into_iter().map(error).collect(),
        }
    }
}
