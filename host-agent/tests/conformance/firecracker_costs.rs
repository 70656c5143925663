//! Counts the costs that the Firecracker driver avoids, each beside a run that pays it.
//!
//! Nothing here is timed, since times under emulation say nothing about a real host.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use berth_host_agent::cgroup::Cgroup;
use berth_host_agent::driver::firecracker::{FirecrackerConfig, remove_stale_spares};
use berth_host_agent::driver::{Driver, MachineId, MachineSpec, Priority};
use nix::fcntl::{PosixFadviseAdvice, posix_fadvise};
use nix::sys::signal::Signal;

use crate::firecracker::{driver_with, folder_of, number_after, process_of};
use crate::harness::{
    CONTEXT, Checkpoint, MIB, RESOURCES, Sandbox, eventually, firecracker_config, new_folder,
    new_spec, run, template, traces_of,
};

fn counter(file: &Path, name: &str) -> u64 {
    let text = fs::read_to_string(file).unwrap();
    let found = text.lines().find_map(|line| number_after(name, line));
    found.unwrap_or_else(|| panic!("no {name} in {text}"))
}

/// Those of a machine's jail, network namespace, cgroup and processes that exist.
fn parts_of(id: &MachineId) -> Vec<String> {
    let name = id.host_name(&CONTEXT.installation);
    let cgroup = Cgroup::new(&CONTEXT.installation, id).unwrap();
    let processes = cgroup.processes().unwrap().into_iter();
    // KVM adds a kernel thread for each guest, which has no program.
    let processes = processes.map(|process| format!("/proc/{process}/exe"));
    let mut parts = vec![
        folder_of(id).display().to_string(),
        format!("/run/netns/{name}"),
        format!("/sys/fs/cgroup/{name}"),
        format!("/sys/fs/cgroup/memory/{name}"),
    ];
    parts.extend(processes);
    parts.retain(|part| Path::new(part).exists());
    parts
}

/// Gives the sandbox, and how many of its parts had to be made during its start.
async fn restore_as(driver: &dyn Driver, id: MachineId) -> (Sandbox, usize) {
    let (before, usual) = (parts_of(&id), new_spec().await);
    let spec = MachineSpec { id, ..usual };
    let sandbox = Sandbox::restore_with(driver, spec, template().await).await;
    let mut made = parts_of(&sandbox.spec.id);
    made.retain(|part| !before.contains(part));
    println!("made during the start of {}: {made:?}", sandbox.spec.id);
    (sandbox, made.len())
}

async fn new_spare(driver: &dyn Driver) -> MachineId {
    assert!(driver.prepare_ahead(1).await.unwrap());
    assert!(!driver.prepare_ahead(1).await.unwrap());
    driver.next_id(Priority::Normal)
}

#[test]
#[ignore = "needs Firecracker: run `make lab`"]
fn a_start_on_a_spare_makes_no_jail_network_cgroup_or_process() {
    run(async {
        let driver = driver_with(firecracker_config()).await;
        let (sandbox, on_spare) = restore_as(&driver, new_spare(&driver).await).await;
        let (_, without) = restore_as(&driver, driver.next_id(Priority::Normal)).await;
        println!("parts made during a start: {on_spare} on a spare, {without} without");
        assert_eq!((on_spare, without), (0, 4));

        // A spare has no size until it is taken.
        let memory = sandbox.cap("memory.limit_in_bytes", "memory.max");
        assert_eq!(memory, RESOURCES.memory_bytes() + 128 * MIB);
        let file_size = counter(&process_of(&sandbox).join("limits"), "Max file size");
        assert_eq!(file_size, RESOURCES.disk_bytes());

        let dead = new_spare(&driver).await;
        let cgroup = Cgroup::new(&CONTEXT.installation, &dead).unwrap();
        cgroup.signal(Signal::SIGKILL).unwrap();
        let has_died = async || cgroup.processes().unwrap().is_empty();
        eventually("the spare is dead", has_died).await;
        restore_as(&driver, dead).await;

        // As after a crash of the host agent. A spare that was taken is a spare no longer.
        let left = new_spare(&driver).await;
        drop(driver);
        remove_stale_spares(&CONTEXT).await.unwrap();
        assert_eq!(traces_of(&left), [""; 0]);
        assert_eq!(sandbox.sh("echo alive").await, "alive");
    });
}

/// Restores with nothing of the memory cached, and counts the guest's waits for the disk.
async fn major_faults_of_a_cold_start(checkpoint: &Checkpoint) -> u64 {
    let memory = File::open(checkpoint.folder.join("memory")).unwrap();
    memory.sync_all().unwrap();
    posix_fadvise(&memory, 0, 0, PosixFadviseAdvice::POSIX_FADV_DONTNEED).unwrap();
    let sandbox = Sandbox::restore(checkpoint).await;
    sandbox.sh("echo hi").await;
    let name = sandbox.spec.id.host_name(&CONTEXT.installation);
    let mut folders = ["memory", ""]
        .map(|v1| PathBuf::from_iter(["/sys/fs/cgroup", v1, &name]))
        .into_iter();
    let cgroup = folders.find(|folder| folder.exists()).unwrap();
    counter(&cgroup.join("memory.stat"), "pgmajfault")
}

#[test]
#[ignore = "needs Firecracker: run `make lab`"]
fn a_restore_prefetches_what_the_guest_was_using() {
    run(async {
        let list_of = |checkpoint: &Checkpoint| checkpoint.folder.join("working-set-v1");
        let kib = |checkpoint: &Checkpoint| {
            let blocks = fs::read(list_of(checkpoint)).unwrap();
            blocks.into_iter().map(u64::from).sum::<u64>() * 64
        };
        let source = Sandbox::start().await;
        source.sh("echo hi").await;
        let checkpoint = source.checkpoint().await;
        drop(source);
        let (booted, restored) = (kib(template().await), kib(&checkpoint));
        println!("working set: {booted} KiB after a boot, {restored} KiB after a restore");
        assert!(restored < booted);

        let with = major_faults_of_a_cold_start(&checkpoint).await;
        fs::remove_file(list_of(&checkpoint)).unwrap();
        let without = major_faults_of_a_cold_start(&checkpoint).await;
        println!("major faults to the first output: {with} with prefetch, {without} without");
        assert!(with * 2 < without);
    });
}

#[test]
#[ignore = "needs Firecracker: run `make lab`"]
fn a_snapshot_comes_with_its_base_from_which_few_pages_differ() {
    run(async {
        let sandbox = Sandbox::start().await;
        sandbox.sh("echo hi").await;
        let checkpoint = sandbox.checkpoint().await;
        let [now, base] = ["memory", "memory.base"].map(|name| checkpoint.folder.join(name));
        let [now, base] = [now, base].map(|path| fs::read(path).unwrap());
        let [pages, chunks] = [4, 256].map(|kib| {
            let pairs = now.chunks(kib << 10).zip(base.chunks(kib << 10));
            pairs.filter(|(now, base)| now != base).count() * kib
        });
        println!("changed by a claim and a command: {pages} KiB in pages, {chunks} KiB in chunks");
        assert!(pages > 0 && pages * 2 < chunks);
    });
}

#[test]
#[ignore = "needs Firecracker: run `make lab`"]
fn a_diff_snapshot_writes_only_dirty_pages_and_a_failure_loses_none() {
    run(async {
        let driver = driver_with(FirecrackerConfig {
            diff_snapshots: true,
            ..firecracker_config()
        })
        .await;
        let sandbox = Sandbox::restore_with(&driver, new_spec().await, template().await).await;
        let written = || counter(&process_of(&sandbox).join("io"), "wchar:");
        let add_data = "head -c 1M /dev/urandom >> /dev/shm/data; md5sum /dev/shm/data";
        let memory = RESOURCES.memory_bytes();

        for (round, is_full) in [(1, false), (2, false), (3, true), (4, false)] {
            let sum = sandbox.sh(add_data).await;
            if is_full {
                // This fails after Firecracker has forgotten which pages were dirty.
                let missing = new_folder().join("missing");
                sandbox.machine.checkpoint(&missing).await.unwrap_err();
            }
            let before = written();
            let checkpoint = sandbox.checkpoint().await;
            let bytes = written() - before;
            println!("snapshot {round}: Firecracker wrote {} KiB", bytes >> 10);
            match is_full {
                true => assert!(bytes >= memory),
                false => assert!((MIB..memory / 8).contains(&bytes)),
            }
            if round % 2 == 0 {
                let copy = Sandbox::restore(&checkpoint).await;
                assert_eq!(copy.sh("md5sum /dev/shm/data").await, sum);
            }
        }
    });
}

#[test]
#[ignore = "needs Firecracker: run `make lab`"]
fn memory_that_a_guest_frees_goes_back_to_the_host() {
    run(async {
        let sandbox = Sandbox::start().await;
        let resident = || counter(&process_of(&sandbox).join("status"), "RssAnon:") >> 10;
        let before = resident();
        sandbox.sh("head -c 64M /dev/zero > /dev/shm/held").await;
        let holding = resident();
        println!("private memory: {before} MiB at first, {holding} MiB while 64 MiB are held");
        assert!(holding >= before + 56);

        sandbox.sh("rm /dev/shm/held").await;
        eventually("most is returned", async || resident() <= holding - 40).await;
        println!("private memory: {} MiB once they are freed", resident());
    });
}
