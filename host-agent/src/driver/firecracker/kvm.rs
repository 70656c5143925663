//! Rules out, without starting a VM, the hosts whose KVM cannot run a stock kernel.

use std::fs::{self, OpenOptions};
use std::path::Path;

use super::runtime::Obstacle;

const NEEDS_HARDWARE: &str = "use bare metal with virtualisation turned on in its firmware, or a \
                              VM with nested virtualisation";

pub fn check() -> Result<(), Obstacle> {
    check_under(Path::new("/"))
}

fn check_under(root: &Path) -> Result<(), Obstacle> {
    let refuse = |cause: &str, fix| {
        let cause = cause.to_owned();
        Err(Obstacle { cause, fix })
    };
    if !cfg!(target_arch = "x86_64") {
        return refuse("the Firecracker driver needs x86-64", "use gVisor");
    }
    if root.join("sys/module/kvm_pvm").exists() {
        let cause = "KVM here is paravirtual (PVM), and cannot boot a stock kernel";
        return refuse(cause, NEEDS_HARDWARE);
    }
    let cpus = fs::read_to_string(root.join("proc/cpuinfo")).unwrap_or_default();
    let mut flags = cpus
        .lines()
        .filter(|line| line.starts_with("flags"))
        .flat_map(str::split_whitespace);
    if !flags.any(|flag| flag == "vmx" || flag == "svm") {
        return refuse("the CPU offers neither vmx nor svm", NEEDS_HARDWARE);
    }
    let device = root.join("dev/kvm");
    match OpenOptions::new().read(true).write(true).open(device) {
        Ok(_) => Ok(()),
        Err(error) => refuse(
            &format!("/dev/kvm does not open: {error}"),
            "run as root, after `modprobe kvm_intel` or `modprobe kvm_amd`",
        ),
    }
}

#[cfg(test)]
#[cfg(target_arch = "x86_64")]
mod tests {
    use super::*;

    fn verdict(flags: &str, files: &[&str]) -> Result<(), String> {
        let root = tempfile::tempdir().unwrap();
        for folder in ["proc", "dev", "sys/module"] {
            fs::create_dir_all(root.path().join(folder)).unwrap();
        }
        let cpus = format!("processor\t: 0\nflags\t\t: {flags}\n");
        fs::write(root.path().join("proc/cpuinfo"), cpus).unwrap();
        for file in files {
            fs::write(root.path().join(file), "").unwrap();
        }
        check_under(root.path()).map_err(|obstacle| obstacle.cause)
    }

    #[test]
    fn only_hardware_kvm_is_worth_a_test_vm() {
        assert_eq!(verdict("fpu vmx", &["dev/kvm"]), Ok(()));
        assert_eq!(verdict("fpu svm", &["dev/kvm"]), Ok(()));
        let refusals = [
            ("svm", &["dev/kvm", "sys/module/kvm_pvm"][..], "paravirtual"),
            ("fpu svm_lock", &["dev/kvm"], "neither vmx nor svm"),
            ("vmx", &[], "/dev/kvm does not open"),
        ];
        for (flags, files, cause) in refusals {
            assert!(verdict(flags, files).unwrap_err().contains(cause));
        }
    }
}
