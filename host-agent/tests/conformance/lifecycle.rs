//! Starting, freezing, adopting, ending and removing machines.

use std::fs;
use std::path::Path;
use std::time::Duration;

use berth_host_agent::driver::{Death, Priority};
use nix::sys::signal::Signal;
use nix::unistd::getsid;
use tokio::time::{sleep, timeout};

use crate::harness::{
    MIB, Sandbox, driver, eventually, new_driver, new_folder, new_spec, run, template, traces_of,
};

/// Long enough for a running machine to show that it runs.
const A_WHILE: Duration = Duration::from_millis(500);

#[test]
fn a_command_gives_its_output_and_status() {
    run(async {
        let sandbox = Sandbox::start().await;
        let finished = sandbox.guest().run("", "id -un; exit 7").await.unwrap();
        assert_eq!(
            (finished.output.as_str(), finished.exit.code),
            ("user\n", 7)
        );
    });
}

#[test]
fn a_frozen_machine_uses_no_cpu_and_goes_on_after_a_thaw() {
    run(async {
        let sandbox = Sandbox::start().await;
        let machine = &sandbox.machine;
        sandbox.start_counter().await;
        sandbox.sh("(while :; do :; done) &> /dev/null &").await;

        // Freezes land while the counter starts processes, and each call is made twice.
        for _ in 0..10 {
            machine.thaw().await.unwrap();
            machine.thaw().await.unwrap();
            sleep(Duration::from_millis(20)).await;
            machine.freeze().await.unwrap();
            machine.freeze().await.unwrap();
        }
        sleep(A_WHILE).await;
        let before = machine.usage().unwrap().cpu_nanos;
        sleep(A_WHILE).await;
        let used = Duration::from_nanos(machine.usage().unwrap().cpu_nanos - before);
        assert!(used < A_WHILE / 100, "used {used:?} while frozen");

        machine.thaw().await.unwrap();
        sandbox.keeps_counting().await;
    });
}

#[test]
fn a_background_machine_gets_a_smaller_share_until_it_is_raised() {
    run(async {
        let sandbox = Sandbox::start().await;
        let share = || sandbox.cap("cpu.shares", "cpu.weight");
        let normal = share();
        sandbox.machine.set_priority(Priority::Background).unwrap();
        assert!(share() < normal);
        sandbox.machine.set_priority(Priority::Normal).unwrap();
        assert_eq!(share(), normal);
    });
}

#[test]
fn kill_ends_a_machine_frozen_or_not() {
    run(async {
        for frozen in [false, true] {
            let sandbox = Sandbox::start().await;
            sandbox.start_counter().await;
            if frozen {
                sandbox.machine.freeze().await.unwrap();
            }
            sandbox.machine.kill().await.unwrap();
            assert!(matches!(sandbox.death().await, Death::Exited(_)));
            let gone = async || sandbox.cgroup().processes().unwrap().is_empty();
            eventually("its processes are gone", gone).await;
            sandbox.machine.kill().await.unwrap();
        }
    });
}

#[test]
fn a_death_is_noticed_however_often_it_is_awaited() {
    run(async {
        let sandbox = Sandbox::start().await;
        timeout(A_WHILE, sandbox.machine.died()).await.unwrap_err();
        sandbox.cgroup().signal(Signal::SIGKILL).unwrap();
        for _ in 0..2 {
            assert!(matches!(sandbox.death().await, Death::Exited(_)));
        }
        let adopted = new_driver().await.adopt(&sandbox.spec).await.unwrap();
        assert!(adopted.is_none());
    });
}

#[test]
fn another_driver_adopts_a_machine_frozen_or_not() {
    run(async {
        let mut sandbox = Sandbox::start().await;
        sandbox.start_counter().await;
        for frozen in [false, true] {
            if frozen {
                sandbox.machine.freeze().await.unwrap();
            }
            let adopted = new_driver().await.adopt(&sandbox.spec).await.unwrap();
            sandbox.machine = adopted.unwrap();
            sandbox.machine.thaw().await.unwrap();
            sandbox.keeps_counting().await;
        }
        assert!(sandbox.machine.usage().unwrap().memory_bytes > 0);
        let copy = Sandbox::restore(&sandbox.checkpoint().await).await;
        copy.keeps_counting().await;
        sandbox.machine.kill().await.unwrap();
        sandbox.death().await;
    });
}

#[test]
fn a_machine_that_never_was_can_be_removed_but_not_adopted() {
    run(async {
        let spec = new_spec().await;
        assert!(driver().await.adopt(&spec).await.unwrap().is_none());
        driver().await.remove(&spec.id).await.unwrap();
    });
}

#[test]
fn a_machine_shares_no_session_or_pipe_with_its_starter() {
    run(async {
        // Unlike the standard library's pipes, this one is inherited across exec.
        let (_reader, writer) = nix::unistd::pipe().unwrap();
        let pipe = format!("pipe:[{}]", nix::sys::stat::fstat(&writer).unwrap().st_ino);
        let sandbox = Sandbox::start().await;

        let processes = sandbox.cgroup().processes().unwrap();
        assert!(!processes.is_empty());
        for process in processes {
            assert_ne!(getsid(Some(process)), getsid(None));
            let descriptors = fs::read_dir(format!("/proc/{process}/fd"));
            for descriptor in descriptors.into_iter().flatten().flatten() {
                let target = fs::read_link(descriptor.path()).unwrap_or_default();
                assert_ne!(target, Path::new(&pipe));
            }
        }
    });
}

#[test]
fn usage_follows_what_the_guest_does() {
    run(async {
        let sandbox = Sandbox::start().await;
        let before = sandbox.machine.usage().unwrap();
        let hold = "import time; held = b'x' * (96 << 20); time.sleep(3600)";
        let work =
            format!("head -c 32M /dev/urandom > f; sync; python3 -c \"{hold}\" &>/dev/null &");
        sandbox.sh(&work).await;
        eventually("CPU, memory and disk usage have risen", async || {
            let now = sandbox.machine.usage().unwrap();
            now.cpu_nanos > before.cpu_nanos
                && now.memory_bytes > before.memory_bytes + 64 * MIB
                && now.disk_bytes > before.disk_bytes + 24 * MIB
        })
        .await;
    });
}

#[test]
fn remove_leaves_nothing_and_can_be_repeated() {
    run(async {
        let sandbox = Sandbox::start().await;
        let id = &sandbox.spec.id;
        sandbox.start_counter().await;
        sandbox.machine.freeze().await.unwrap();
        let processes = sandbox.cgroup().processes().unwrap();
        assert!(!traces_of(id).is_empty());

        for _ in 0..2 {
            driver().await.remove(id).await.unwrap();
            assert_eq!(traces_of(id), [""; 0]);
        }
        sandbox.death().await;
        for process in processes {
            let gone = async || !Path::new(&format!("/proc/{process}")).exists();
            eventually("not even a zombie is left", gone).await;
        }
    });
}

#[test]
fn failed_starts_leave_nothing() {
    run(async {
        let driver = driver().await;
        let mut spec = new_spec().await;
        let damaged = new_folder();
        for file in fs::read_dir(&template().await.folder).unwrap() {
            fs::write(damaged.join(file.unwrap().file_name()), "not a checkpoint").unwrap();
        }
        for checkpoint in [new_folder(), damaged] {
            let started = driver.restore(&spec, &checkpoint, Priority::Normal).await;
            assert!(started.is_err());
            assert_eq!(traces_of(&spec.id), [""; 0]);
        }

        spec.root_image = "/no/such/image".into();
        let error = driver.boot(&spec, Priority::Normal).await.err().unwrap();
        assert!(error.to_string().contains("/no/such/image"), "{error}");
        assert_eq!(traces_of(&spec.id), [""; 0]);
    });
}

#[test]
fn a_start_that_is_cancelled_midway_can_be_removed() {
    run(async {
        let (driver, checkpoint) = (driver().await, &template().await.folder);
        for millis in [0, 2, 10, 30, 80, 150] {
            let spec = new_spec().await;
            let start = driver.restore(&spec, checkpoint, Priority::Normal);
            drop(timeout(Duration::from_millis(millis), start).await);
            driver.remove(&spec.id).await.unwrap();
            sleep(Duration::from_millis(100)).await;
            assert_eq!(traces_of(&spec.id), [""; 0], "cancelled at {millis} ms");
        }
    });
}
