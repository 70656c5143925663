//! A machine's files on the host, and the OCI description that `runsc` starts it from.

use std::fs::{self, DirBuilder};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use berth_proto::wire::GVISOR_VOLUMES_DIR;
use nix::unistd::Pid;
use serde_json::{Value, json};

use crate::driver::{
    DriverContext, DriverError, IoContext, MachineId, MachineSpec, ignore_missing,
};

const MAX_SOCKET_PATH_BYTES: usize = 107;

/// The agent arrives on standard input and lives in the guest's memory. A bind mount would need a
/// file server beside each machine, and would tie a checkpoint to this version of the agent.
const INIT: &str = "exec 2>&1 && cat > /.berth/agent && chmod 755 /.berth/agent && \
                    exec /.berth/agent init gvisor < /dev/null";

/// They count only towards gVisor's own kernel: the sentry has none on the host.
const CAPABILITIES: &str = "\
    AUDIT_CONTROL AUDIT_READ AUDIT_WRITE BLOCK_SUSPEND CHOWN DAC_OVERRIDE DAC_READ_SEARCH FOWNER \
    FSETID IPC_LOCK IPC_OWNER KILL LEASE LINUX_IMMUTABLE MKNOD NET_ADMIN NET_BIND_SERVICE \
    NET_BROADCAST SETFCAP SETGID SETPCAP SETUID SYSLOG SYS_ADMIN SYS_BOOT SYS_CHROOT SYS_NICE \
    SYS_PTRACE SYS_RESOURCE SYS_TIME SYS_TTY_CONFIG";

pub struct Bundle {
    id: MachineId,
    folder: PathBuf,
    runsc_state: PathBuf,
}

impl Bundle {
    pub fn new(context: &DriverContext, id: &MachineId) -> Self {
        Self {
            id: id.clone(),
            folder: context.state_dir.join(id.as_str()),
            runsc_state: context.run_dir.join(id.as_str()),
        }
    }

    /// What `runsc` calls the machine.
    pub fn name(&self) -> &str {
        self.id.as_str()
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    pub fn runsc_state(&self) -> &Path {
        &self.runsc_state
    }

    pub fn crash_log(&self) -> PathBuf {
        self.folder.join("crash.log")
    }

    pub fn pid_file(&self) -> PathBuf {
        self.folder.join("sentry.pid")
    }

    /// Stands in for `/proc/meminfo`, from which `runsc` takes the size that `free` shows.
    pub fn meminfo(&self) -> PathBuf {
        self.folder.join("meminfo")
    }

    /// An empty folder, to serve as the OCI root and as a mount point.
    pub fn empty(&self) -> PathBuf {
        self.folder.join("empty")
    }

    /// Where `runsc` finds a volume. In the host's own mount namespace it stays empty.
    pub fn volume(&self, index: usize) -> PathBuf {
        self.folder.join(format!("volume-{index}"))
    }

    /// Holds the one sparse file behind the guest's writable disk.
    fn disk(&self) -> PathBuf {
        self.folder.join("disk")
    }

    /// With a longer path `runsc` would put its socket in a shared folder, and leave it there.
    pub fn check_socket_path(&self) -> Result<(), DriverError> {
        let socket = self.runsc_state.join(format!("runsc-{}.sock", self.id));
        if socket.as_os_str().len() <= MAX_SOCKET_PATH_BYTES {
            return Ok(());
        }
        Err(DriverError::Unusable(format!(
            "{} is too long for a socket; use a shorter folder for sockets",
            socket.display()
        )))
    }

    /// Makes the machine's folder, and fails if another machine has it.
    pub fn claim(&self) -> Result<(), DriverError> {
        let parent = self.folder.parent().map_or(Ok(()), fs::create_dir_all);
        parent
            .and_then(|()| DirBuilder::new().mode(0o700).create(&self.folder))
            .context(format!("make {}", self.folder.display()))
    }

    pub fn fill(&self, spec: &MachineSpec) -> Result<(), DriverError> {
        let write = || -> io::Result<()> {
            fs::create_dir(self.disk())?;
            fs::create_dir(self.empty())?;
            (0..spec.binds.len()).try_for_each(|index| fs::create_dir(self.volume(index)))?;
            let kibibytes = spec.resources.memory_bytes() >> 10;
            fs::write(self.meminfo(), format!("MemTotal: {kibibytes} kB\n"))?;
            let config = self.describe(spec)?.to_string();
            fs::write(self.folder.join("config.json"), config)
        };
        write().context(format!("fill {}", self.folder.display()))
    }

    fn describe(&self, spec: &MachineSpec) -> io::Result<Value> {
        let capabilities = CAPABILITIES.split(' ').map(|name| format!("CAP_{name}"));
        let capabilities: Vec<_> = capabilities.collect();
        let disk = text_of(&self.disk())?;
        let disk_options = format!("mode=755,size={}", spec.resources.disk_bytes());
        let mut mounts = vec![
            json!({ "destination": "/.berth", "type": "tmpfs", "options": ["mode=755"] }),
            json!({ "destination": "/.berth/disk", "type": "bind", "source": disk }),
        ];
        for (index, bind) in spec.binds.iter().enumerate() {
            mounts.push(json!({
                "destination": format!("{GVISOR_VOLUMES_DIR}/{index}"),
                "type": "bind",
                "source": text_of(&self.volume(index))?,
                "options": [if bind.read_only { "ro" } else { "rw" }],
            }));
        }
        Ok(json!({
            "ociVersion": "1.0.2",
            "root": { "path": text_of(&self.empty())?, "readonly": true },
            "process": {
                "args": ["/bin/sh", "-c", INIT],
                "cwd": "/",
                "env": ["PATH=/usr/sbin:/usr/bin:/sbin:/bin"],
                "user": { "uid": 0, "gid": 0 },
                "capabilities": {
                    "bounding": capabilities,
                    "effective": capabilities,
                    "permitted": capabilities,
                },
            },
            "mounts": mounts,
            // The namespace that `runsc` is started in.
            "linux": { "namespaces": [{ "type": "network", "path": "/proc/self/ns/net" }] },
            "annotations": {
                "dev.gvisor.spec.rootfs.type": "erofs",
                "dev.gvisor.spec.rootfs.source": text_of(&spec.root_image)?,
                // These turn the bind mount into a tmpfs whose pages lie in a file in that folder.
                // It has a size, is not counted as memory, and is saved in a checkpoint.
                "dev.gvisor.spec.mount.disk.type": "tmpfs",
                "dev.gvisor.spec.mount.disk.share": "container",
                "dev.gvisor.spec.mount.disk.source": disk,
                "dev.gvisor.spec.mount.disk.options": disk_options,
            },
        }))
    }

    pub fn sentry_pid(&self) -> Option<Pid> {
        let text = fs::read_to_string(self.pid_file()).ok()?;
        text.parse().ok().map(Pid::from_raw)
    }

    pub fn disk_bytes(&self) -> Result<u64, DriverError> {
        const BLOCK_BYTES: u64 = 512;
        let size = |file: io::Result<fs::DirEntry>| Ok(file?.metadata()?.blocks() * BLOCK_BYTES);
        let total = fs::read_dir(self.disk()).and_then(|files| files.map(size).sum());
        total.context("measure the sandbox's disk")
    }

    pub fn remove(&self) -> Result<(), DriverError> {
        for folder in [&self.runsc_state, &self.folder] {
            let removed = ignore_missing(fs::remove_dir_all(folder));
            removed.context(format!("remove {}", folder.display()))?;
        }
        Ok(())
    }
}

fn text_of(path: &Path) -> io::Result<String> {
    let text = std::path::absolute(path)?.into_os_string().into_string();
    text.map_err(|path| io::Error::other(format!("{} is not UTF-8", path.display())))
}
