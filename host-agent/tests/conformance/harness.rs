//! The driver under test, and machines that are removed however a test ends.
//!
//! A boot is slow under emulation, so tests restore from one checkpoint that they share.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use berth_host_agent::cgroup::Cgroup;
use berth_host_agent::driver::firecracker::{FirecrackerConfig, FirecrackerDriver};
use berth_host_agent::driver::gvisor::GvisorDriver;
use berth_host_agent::driver::{
    Death, Driver, DriverContext, Machine, MachineId, MachineSpec, Priority,
};
use berth_host_agent::guest::{Guest, GuestKey};
use berth_host_agent::image::{self, Progress};
use berth_host_agent::{HostSettings, install_guest_agent};
use berth_model::{Isolation, Resources};
use berth_proto::guest::Claim;
use tokio::runtime::Runtime;
use tokio::sync::OnceCell;
use tokio::time::{sleep, timeout};

pub const MIB: u64 = 1 << 20;
/// The disk is larger than the memory, to show that files do not count as memory.
pub const RESOURCES: Resources = Resources {
    cpus: 1,
    memory_mib: 256,
    disk_mib: 512,
};

static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| Runtime::new().unwrap());
pub static CONTEXT: LazyLock<DriverContext> = LazyLock::new(make_context);
static DRIVER: OnceCell<Arc<dyn Driver>> = OnceCell::const_new();
static IMAGE: OnceCell<PathBuf> = OnceCell::const_new();
static TEMPLATE: OnceCell<Checkpoint> = OnceCell::const_new();

/// Runs a test on the one runtime, which the shared driver may depend on.
pub fn run(test: impl Future<Output = ()>) {
    RUNTIME.block_on(test);
}

pub fn patience() -> Duration {
    let factor = std::env::var("BERTH_TEST_PATIENCE").map_or(1.0, |text| text.parse().unwrap());
    Duration::from_secs(60).mul_f64(factor)
}

pub fn firecracker_config() -> FirecrackerConfig {
    let usual = FirecrackerConfig::default();
    FirecrackerConfig {
        binary: std::env::var_os("BERTH_TEST_FIRECRACKER").map_or(usual.binary, PathBuf::from),
        kernel_arguments: std::env::var("BERTH_TEST_KERNEL_ARGUMENTS").unwrap_or_default(),
        api_timeout_seconds: patience().as_secs(),
        ..usual
    }
}

/// A new driver, as a restarted host agent would make it.
pub async fn new_driver() -> Arc<dyn Driver> {
    let isolation = std::env::var("BERTH_TEST_ISOLATION");
    match isolation.map_or(Isolation::Gvisor, |name| name.parse().unwrap()) {
        Isolation::Gvisor => Arc::new(GvisorDriver::new(CONTEXT.clone()).await.unwrap()),
        Isolation::Firecracker => {
            let driver = FirecrackerDriver::new(CONTEXT.clone(), firecracker_config());
            Arc::new(driver.await.unwrap())
        }
    }
}

pub async fn driver() -> &'static dyn Driver {
    &**DRIVER.get_or_init(new_driver).await
}

#[expect(unsafe_code, reason = "statics are never dropped")]
fn make_context() -> DriverContext {
    extern "C" fn remove_folders() {
        let _ = fs::remove_dir_all(&CONTEXT.state_dir);
        let _ = fs::remove_dir_all(&CONTEXT.run_dir);
    }
    let installation = hex::encode(rand::random::<[u8; 4]>());
    let cache_dir = HostSettings::default().cache_dir;
    let context = DriverContext {
        state_dir: format!("/var/tmp/berth-test-{installation}").into(),
        run_dir: format!("/run/berth-test-{installation}").into(),
        guest_agent: install_guest_agent(&cache_dir).unwrap(),
        installation,
        cache_dir,
    };
    fs::create_dir_all(&context.state_dir).unwrap();
    fs::create_dir_all(&context.run_dir).unwrap();
    // SAFETY: the handler does not unwind, and uses only a static that is never dropped.
    unsafe { libc::atexit(remove_folders) };
    context
}

pub fn new_folder() -> PathBuf {
    tempfile::tempdir_in(&CONTEXT.state_dir).unwrap().keep()
}

pub async fn new_spec() -> MachineSpec {
    let find_image = async || match std::env::var_os("BERTH_TEST_IMAGE") {
        Some(path) => path.into(),
        None => {
            let image = image::base(&CONTEXT.cache_dir, Progress::Stderr).await;
            image.unwrap().path
        }
    };
    MachineSpec {
        id: MachineId::random(),
        binds: Vec::new(),
        root_image: IMAGE.get_or_init(find_image).await.clone(),
        resources: RESOURCES,
    }
}

pub async fn eventually(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    let deadline = Instant::now() + patience();
    while !holds().await {
        assert!(Instant::now() < deadline, "gave up waiting until {what}");
        sleep(Duration::from_millis(50)).await;
    }
}

/// Every file, namespace, cgroup and mount on the host that bears the machine's ID.
pub fn traces_of(id: &MachineId) -> Vec<String> {
    fn search(folder: &Path, depth: u32, id: &str, found: &mut Vec<String>) {
        for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
            let path = entry.path();
            if path.to_string_lossy().contains(id) {
                found.push(path.display().to_string());
            } else if depth > 1 {
                search(&path, depth - 1, id, found);
            }
        }
    }
    let mounts = fs::read_to_string("/proc/self/mounts").unwrap();
    let mounts = mounts.lines().filter(|mount| mount.contains(id.as_str()));
    let mut found = mounts.map(str::to_owned).collect();
    let system = ["/run/netns", "/sys/fs/cgroup"].map(PathBuf::from);
    for folder in system.iter().chain([&CONTEXT.state_dir, &CONTEXT.run_dir]) {
        search(folder, 3, id.as_str(), &mut found);
    }
    found
}

pub struct Checkpoint {
    pub folder: PathBuf,
    key: GuestKey,
}

/// The checkpoint of a freshly booted machine.
pub async fn template() -> &'static Checkpoint {
    let make = async || Sandbox::boot().await.checkpoint().await;
    TEMPLATE.get_or_init(make).await
}

pub struct Sandbox {
    pub spec: MachineSpec,
    pub machine: Arc<dyn Machine>,
    key: GuestKey,
}

impl Sandbox {
    pub async fn start() -> Self {
        Self::restore(template().await).await
    }

    async fn boot() -> Self {
        let spec = new_spec().await;
        let machine = driver().await.boot(&spec, Priority::Normal).await.unwrap();
        Self::claim(spec, machine, GuestKey::default()).await
    }

    pub async fn restore(from: &Checkpoint) -> Self {
        Self::restore_with(driver().await, new_spec().await, from).await
    }

    pub async fn restore_with(driver: &dyn Driver, spec: MachineSpec, from: &Checkpoint) -> Self {
        let machine = driver.restore(&spec, &from.folder, Priority::Normal).await;
        Self::claim(spec, machine.unwrap(), from.key.clone()).await
    }

    async fn claim(spec: MachineSpec, machine: Arc<dyn Machine>, key: GuestKey) -> Self {
        let mut sandbox = Self { spec, machine, key };
        let claim = Claim {
            hostname: sandbox.spec.id.to_string(),
            default_user: "user".into(),
            max_processes: RESOURCES.max_processes(),
            ..Claim::default()
        };
        let mut guest = sandbox.guest();
        tokio::select! {
            ready = guest.ready() => ready.unwrap(),
            death = sandbox.machine.died() => panic!("the machine died as it started: {death:?}"),
        }
        guest.claim(GuestKey::random(), claim).await.unwrap();
        sandbox.key = guest.key;
        sandbox
    }

    pub fn guest(&self) -> Guest<'_> {
        Guest {
            link: self.machine.slot(),
            key: self.key.clone(),
            patience: patience(),
        }
    }

    /// Runs a script as the default user, expects success, and gives its trimmed output.
    pub async fn sh(&self, script: &str) -> String {
        let finished = self.guest().run("", script).await.unwrap();
        assert_eq!(finished.exit.code, 0, "{script}: {finished:?}");
        finished.output.trim().to_owned()
    }

    pub async fn python(&self, program: &str) -> String {
        self.sh(&format!("python3 - <<'END'\n{program}\nEND")).await
    }

    /// Starts a process whose count lives in its memory alone.
    pub async fn start_counter(&self) {
        let count = "n=0; while sleep 0.05; do echo $((n += 1)) > next; mv next count; done";
        self.sh(&format!("echo 0 > count; ({count}) &> /dev/null &"))
            .await;
    }

    pub async fn count(&self) -> u64 {
        self.sh("cat count").await.parse().unwrap()
    }

    pub async fn keeps_counting(&self) {
        let before = self.count().await;
        eventually("the count rises", async || self.count().await > before).await;
    }

    pub async fn checkpoint(&self) -> Checkpoint {
        let (folder, key) = (new_folder(), self.key.clone());
        self.machine.checkpoint(&folder).await.unwrap();
        Checkpoint { folder, key }
    }

    pub async fn death(&self) -> Death {
        let death = timeout(patience(), self.machine.died()).await;
        death.expect("the machine is still alive")
    }

    pub fn cgroup(&self) -> Cgroup {
        Cgroup::new(&CONTEXT.installation, &self.spec.id).unwrap()
    }

    /// Reads a cap from the kernel, by its file under cgroups v1 and under v2.
    pub fn cap(&self, v1: &str, v2: &str) -> u64 {
        let name = self.spec.id.host_name(&CONTEXT.installation);
        let controller = v1.split('.').next().unwrap();
        let text = fs::read_to_string(format!("/sys/fs/cgroup/{controller}/{name}/{v1}"))
            .or_else(|_| fs::read_to_string(format!("/sys/fs/cgroup/{name}/{v2}")))
            .unwrap();
        let number = text.split_whitespace().next().unwrap().parse();
        number.unwrap_or_else(|_| panic!("{v1} is not capped: {text}"))
    }
}

impl Drop for Sandbox {
    fn drop(&mut self) {
        let remove = async { driver().await.remove(&self.spec.id).await };
        let removed = tokio::task::block_in_place(|| RUNTIME.block_on(remove));
        if !std::thread::panicking() {
            removed.unwrap();
        }
    }
}
