//! What only the Firecracker driver does. These need KVM, so a plain test run skips them by name.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::time::{SystemTime, UNIX_EPOCH};

use berth_host_agent::driver::firecracker::{FirecrackerConfig, FirecrackerDriver};
use berth_host_agent::driver::{Death, Driver, MachineId, Priority};
use serde_json::Value;

use crate::harness::{
    CONTEXT, Sandbox, driver, firecracker_config, new_folder, new_spec, run, template, traces_of,
};

pub async fn driver_with(config: FirecrackerConfig) -> FirecrackerDriver {
    FirecrackerDriver::new(CONTEXT.clone(), config)
        .await
        .unwrap()
}

pub fn folder_of(id: &MachineId) -> PathBuf {
    CONTEXT.state_dir.join("vms").join(id.as_str())
}

pub fn process_of(sandbox: &Sandbox) -> PathBuf {
    let pid = fs::read_to_string(folder_of(&sandbox.spec.id).join("pid"));
    PathBuf::from("/proc").join(pid.unwrap())
}

pub fn number_after(name: &str, line: &str) -> Option<u64> {
    line.strip_prefix(name)?
        .split_whitespace()
        .next()?
        .parse()
        .ok()
}

/// The resident and the proportional set size of the guest's memory, in KiB.
fn guest_memory(sandbox: &Sandbox) -> [u64; 2] {
    let maps = fs::read_to_string(process_of(sandbox).join("smaps")).unwrap();
    ["Rss:", "Pss:"].map(|name| {
        let mappings = maps.split("/memory\n").skip(1);
        let size = |mapping: &str| mapping.lines().find_map(|line| number_after(name, line));
        mappings.filter_map(size).sum()
    })
}

/// Asks Firecracker itself how the VM is set up.
fn configuration_of(id: &MachineId) -> Value {
    let mut socket = UnixStream::connect(folder_of(id).join("api.sock")).unwrap();
    socket
        .write_all(b"GET /vm/config HTTP/1.1\r\n\r\n")
        .unwrap();
    let mut answer = BufReader::new(socket);
    (&mut answer)
        .lines()
        .find(|line| line.as_ref().unwrap().is_empty());
    let mut values = serde_json::Deserializer::from_reader(answer).into_iter();
    values.next().unwrap().unwrap()
}

#[test]
#[ignore = "needs Firecracker: run `make lab`"]
fn each_vm_is_jailed_under_a_user_of_its_own() {
    run(async {
        let sandboxes = [Sandbox::start().await, Sandbox::start().await];
        let users = sandboxes.each_ref().map(|sandbox| {
            let process = process_of(sandbox);
            let status = fs::read_to_string(process.join("status")).unwrap();
            assert!(status.contains("CapEff:\t0000000000000000"), "{status}");
            let user = status
                .lines()
                .find_map(|line| number_after("Uid:", line))
                .unwrap();

            assert!(!process.join("root/etc").exists());
            let file = |name| fs::metadata(process.join("root").join(name)).unwrap();
            assert_eq!(u64::from(file("disk.ext4").uid()), user);
            for shared in ["root.erofs", "memory", "state"].map(file) {
                assert_eq!((shared.uid(), shared.mode() & 0o022), (0, 0));
            }
            assert_eq!(file("memory").mode() & 0o007, 0);

            let namespace = fs::metadata(process.join("ns/net")).unwrap();
            let slot = fs::metadata(sandbox.machine.slot().path()).unwrap();
            assert_eq!(namespace.ino(), slot.ino());
            user
        });
        assert!(users[0] != users[1] && !users.contains(&0), "{users:?}");
    });
}

#[test]
#[ignore = "needs Firecracker: run `make lab`"]
fn restores_from_one_snapshot_share_their_clean_memory() {
    run(async {
        let work = "python3 -c pass";
        let source = Sandbox::start().await;
        source.sh(work).await;
        let checkpoint = source.checkpoint().await;
        drop(source);

        let mut copies = Vec::new();
        let mut alone = 0;
        for count in 1..=2 {
            let copy = Sandbox::restore(&checkpoint).await;
            copy.sh(work).await;
            copy.machine.freeze().await.unwrap();
            copies.push(copy);
            for [resident, proportional] in copies.iter().map(guest_memory) {
                println!(
                    "guest memory, one VM of {count}: RSS {resident} KiB, PSS {proportional} KiB"
                );
                match count {
                    1 => alone = proportional,
                    _ => assert!(proportional < alone.min(resident) / 10 * 9),
                }
            }
        }
    });
}

#[test]
#[ignore = "needs Firecracker: run `make lab`"]
fn a_restored_guest_has_the_hosts_time() {
    run(async {
        let now = || {
            SystemTime::now()
                .duration_since(UNIX_EPOCH)
                .unwrap()
                .as_secs()
        };
        template().await;
        tokio::time::sleep(std::time::Duration::from_secs(5)).await;
        // The claim carries the host's time, and is never older than this.
        let earliest = now();
        let sandbox = Sandbox::start().await;
        let shown = sandbox.sh("date +%s").await.parse().unwrap();
        assert!(
            (earliest..=now() + 1).contains(&shown),
            "{shown}, at {earliest}"
        );
    });
}

#[test]
#[ignore = "needs Firecracker: run `make lab`"]
fn a_restore_takes_the_rate_limits_of_today() {
    run(async {
        let driver = driver_with(FirecrackerConfig {
            disk_mib_per_second: 7,
            disk_operations_per_second: 800,
            network_mib_per_second: 9,
            network_packets_per_second: 1000,
            ..firecracker_config()
        })
        .await;
        let (spec, checkpoint) = (new_spec().await, &template().await.folder);
        driver
            .restore(&spec, checkpoint, Priority::Normal)
            .await
            .unwrap();
        let vm = configuration_of(&spec.id);
        driver.remove(&spec.id).await.unwrap();

        let limiters = [
            (&vm["drives"][0]["rate_limiter"], 7, 800),
            (&vm["drives"][1]["rate_limiter"], 7, 800),
            (&vm["network-interfaces"][0]["rx_rate_limiter"], 9, 1000),
            (&vm["network-interfaces"][0]["tx_rate_limiter"], 9, 1000),
        ];
        for (limiter, mib, operations) in limiters {
            assert_eq!(limiter["bandwidth"]["size"], mib << 20, "{vm}");
            assert_eq!(limiter["ops"]["size"], operations, "{vm}");
        }
    });
}

#[test]
#[ignore = "needs Firecracker: run `make lab`"]
fn a_guest_kernel_panic_is_a_death_with_its_cause() {
    run(async {
        let sandbox = Sandbox::start().await;
        let guest = sandbox.guest();
        let death = tokio::select! {
            death = sandbox.death() => death,
            survived = guest.run("root", "echo c > /proc/sysrq-trigger") => panic!("{survived:?}"),
        };
        let named = matches!(&death, Death::Exited(words) if words.contains("Kernel panic"));
        assert!(named, "{death:?}");
        driver().await.remove(&sandbox.spec.id).await.unwrap();
        assert_eq!(traces_of(&sandbox.spec.id), [""; 0]);
    });
}

#[test]
#[ignore = "needs Firecracker: run `make lab`"]
fn a_refusal_comes_in_firecrackers_own_words() {
    run(async {
        let (driver, mut spec) = (driver().await, new_spec().await);
        let damaged = new_folder();
        for name in ["disk.ext4", "memory", "state"] {
            fs::write(damaged.join(name), "not a snapshot").unwrap();
        }
        fs::write(
            damaged.join("firecracker-version"),
            driver.runtime_version(),
        )
        .unwrap();
        let refused = driver.restore(&spec, &damaged, Priority::Normal).await;
        let message = refused.err().unwrap().to_string();
        assert!(
            message.contains("PUT /snapshot/load: Load snapshot error"),
            "{message}"
        );

        spec.resources.cpus = 33;
        let message = driver
            .boot(&spec, Priority::Normal)
            .await
            .err()
            .unwrap()
            .to_string();
        assert!(message.contains("The number of vCPUs must be"), "{message}");
        assert_eq!(traces_of(&spec.id), [""; 0]);
    });
}

#[test]
#[ignore = "needs Firecracker: run `make lab`"]
fn a_test_vm_that_never_answers_is_given_up_and_removed() {
    run(async {
        let driver = driver_with(FirecrackerConfig {
            // With no program to start, the kernel waits for a root disk for ever.
            kernel_arguments: "rdinit=/missing root=/dev/missing rootwait".into(),
            probe_timeout_seconds: 2,
            ..firecracker_config()
        })
        .await;
        let error = driver
            .probe(&new_spec().await.root_image)
            .await
            .unwrap_err();
        let cause = "a test VM did not boot: the guest agent did not answer within 2 s";
        assert!(error.to_string().starts_with(cause), "{error}");
        assert_eq!(traces_of(&MachineId::probe()), [""; 0]);
    });
}
