//! What Firecracker's guide to production hosts asks of a machine that tenants share. A miss is
//! only a warning: sandboxes run without any of these.

use std::fs;
use std::path::Path;

use super::{Check, Problem, Scope};

pub fn checks(root: &Path) -> Vec<Check> {
    let read = |path: &str| fs::read_to_string(root.join(path)).unwrap_or_default();
    let off_unless = |on: bool, cause, fix| match on {
        true => Err(Problem::new(cause, fix)),
        false => Ok("off".to_owned()),
    };
    let smt = off_unless(
        read("sys/devices/system/cpu/smt/active").trim() == "1",
        "sandboxes can share a core, and watch each other through it",
        "add nosmt to the kernel's command line",
    );
    let ksm = off_unless(
        read("sys/kernel/mm/ksm/run").trim() == "1",
        "merged pages tell a sandbox what another has in memory",
        "run: echo 2 >/sys/kernel/mm/ksm/run",
    );
    let swap = off_unless(
        read("proc/swaps").lines().count() > 1,
        "a sandbox's memory can be written to disk, and outlast it there",
        "run `swapoff -a`, and take swap out of /etc/fstab",
    );
    [
        ("SMT", smt),
        ("KSM", ksm),
        ("swap", swap),
        ("CPU flaws", cpu_flaws(root)),
    ]
    .map(|(name, finding)| Check::new(name, Scope::Hardening, finding))
    .into()
}

fn cpu_flaws(root: &Path) -> Result<String, Problem> {
    let fix = "update the kernel and the CPU's microcode, and boot without mitigations=off";
    let reports = fs::read_dir(root.join("sys/devices/system/cpu/vulnerabilities"))
        .map_err(|_| Problem::new("the kernel does not report them", fix))?;
    let mut open: Vec<_> = reports
        .flatten()
        .filter(|flaw| {
            fs::read_to_string(flaw.path()).is_ok_and(|text| text.contains("Vulnerable"))
        })
        .map(|flaw| flaw.file_name().display().to_string())
        .collect();
    open.sort();
    match open.is_empty() {
        true => Ok("none is open".into()),
        false => Err(Problem::new(format!("open to {}", open.join(", ")), fix)),
    }
}

#[cfg(test)]
mod tests {
    use super::super::Status;
    use super::*;

    fn examine(on: &str, swaps: &str, flaw: &str) -> Vec<Check> {
        let root = tempfile::tempdir().unwrap();
        let files = [
            ("sys/devices/system/cpu/smt/active", on),
            ("sys/kernel/mm/ksm/run", on),
            ("proc/swaps", swaps),
            (
                "sys/devices/system/cpu/vulnerabilities/l1tf",
                "Not affected",
            ),
            ("sys/devices/system/cpu/vulnerabilities/mds", flaw),
        ];
        for (path, text) in files {
            let path = root.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        checks(root.path())
    }

    #[test]
    fn each_miss_is_a_warning_with_its_fix() {
        for check in examine("0\n", "Filename\n", "Mitigation: Clear CPU buffers\n") {
            assert_eq!((check.status, check.fix), (Status::Ok, None));
        }
        let soft = examine(
            "1\n",
            "Filename\n/swap file\n",
            "Vulnerable: no microcode\n",
        );
        let warns = |check: &Check| check.status == Status::Warning && check.fix.is_some();
        assert!(soft.iter().all(warns));
        assert_eq!(soft[3].detail, "open to mds");
    }
}
