//! The caps on a machine. Each test sees its cap applied before it runs into it.

use std::time::{Duration, Instant};

use berth_host_agent::driver::Death;
use tokio::time::sleep;

use crate::harness::{MIB, RESOURCES, Sandbox, run};

/// The most that a runtime may add to the guest's memory for itself.
const RUNTIME_MEMORY_BYTES: u64 = 256 * MIB;

fn assert_memory_is_capped(sandbox: &Sandbox) {
    let cap = sandbox.cap("memory.limit_in_bytes", "memory.max");
    assert!(cap <= RESOURCES.memory_bytes() + RUNTIME_MEMORY_BYTES);
}

#[test]
fn exhausted_memory_ends_the_process_or_the_machine_and_is_named() {
    run(async {
        let sandbox = Sandbox::start().await;
        assert_memory_is_capped(&sandbox);
        let shown = sandbox.sh("free -m | awk '/Mem/ { print $2 }'").await;
        assert!(shown.parse::<u32>().unwrap() <= RESOURCES.memory_mib);
        assert_eq!(
            sandbox.python("print(len(b'x' * (128 << 20)) >> 20)").await,
            "128"
        );

        // Node has threads that are asleep when memory runs out.
        let hog = "exec node -e 'Array.from({ length: 1024 }, () => Buffer.alloc(1 << 20, 1))'";
        let guest = sandbox.guest();
        let finished = tokio::select! {
            finished = guest.run("", hog) => finished.ok(),
            _ = sandbox.machine.died() => None,
        };
        match finished {
            Some(finished) => {
                assert!(finished.exit.out_of_memory, "{finished:?}");
                assert_eq!(sandbox.sh("echo alive").await, "alive");
            }
            None => assert_eq!(sandbox.death().await, Death::OutOfMemory),
        }
    });
}

#[test]
fn forks_fail_at_the_process_cap_and_the_machine_survives() {
    run(async {
        let sandbox = Sandbox::start().await;
        let most = RESOURCES.max_processes();
        assert_memory_is_capped(&sandbox);
        assert!(sandbox.cap("pids.max", "pids.max") < 8 * u64::from(most));
        assert_eq!(sandbox.sh("ulimit -Hu").await, most.to_string());

        let program = format!(
            "import os
children = []
try:
    while len(children) < {most} + 10:
        children.append(os.posix_spawn('/bin/sleep', ['sleep', '3600'], {{}}))
except BlockingIOError:
    pass
print(len(children))
for child in children:
    os.kill(child, 9)
    os.waitpid(child, 0)"
        );
        let started: u32 = sandbox.python(&program).await.parse().unwrap();
        assert!((most - 16..most).contains(&started), "started {started}");
        assert_eq!(sandbox.sh("echo alive").await, "alive");
    });
}

#[test]
fn a_full_disk_refuses_writes_until_a_file_is_removed() {
    run(async {
        let sandbox = Sandbox::start().await;
        let cap = RESOURCES.disk_bytes();
        assert_memory_is_capped(&sandbox);
        let shown = sandbox.sh("df -B1 --output=size /tmp | tail -1").await;
        assert!(shown.parse::<u64>().unwrap() <= cap);

        let blocks = RESOURCES.disk_mib + 64;
        let fill = format!("dd if=/dev/zero of=/tmp/fill bs=1M count={blocks} 2>&1; true");
        let output = sandbox.sh(&fill).await;
        assert!(output.contains("No space left on device"), "{output}");
        let written: u64 = sandbox.sh("stat -c %s /tmp/fill").await.parse().unwrap();
        assert!((cap / 4 * 3..=cap).contains(&written), "wrote {written}");
        assert!(sandbox.machine.usage().unwrap().disk_bytes <= cap + 8 * MIB);

        sandbox
            .sh("rm /tmp/fill; head -c 8M /dev/zero > again")
            .await;
    });
}

#[test]
fn busy_processes_get_no_more_than_the_machines_cpus() {
    run(async {
        let sandbox = Sandbox::start().await;
        let quota = sandbox.cap("cpu.cfs_quota_us", "cpu.max");
        assert_eq!(quota, u64::from(RESOURCES.cpus) * 100_000);
        let spin = "for _ in 1 2 3; do (while :; do :; done) &> /dev/null & done";
        sandbox.sh(spin).await;

        let cpu_time = || Duration::from_nanos(sandbox.machine.usage().unwrap().cpu_nanos);
        let (began, before) = (Instant::now(), cpu_time());
        sleep(Duration::from_secs(2)).await;
        let (used, passed) = (cpu_time() - before, began.elapsed());
        // The kernel hands out time by the period, and the measurement straddles two more.
        let allowed = (passed + Duration::from_millis(250)) * RESOURCES.cpus;
        assert!(!used.is_zero() && used <= allowed, "{used:?} in {passed:?}");
    });
}
