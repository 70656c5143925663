//! What this machine can run, and how to fix what it cannot. Nothing here changes the machine.

mod hardening;

use std::fmt::Display;
use std::path::Path;

use berth_model::Isolation;
use serde::Serialize;

use crate::cgroup;
use crate::driver::firecracker::runtime::{Obstacle, Runtime, find_program};
use crate::driver::firecracker::{kernel, kvm};
use crate::driver::gvisor::Runsc;
use crate::{HostSettings, IsolationChoice, image};

/// What a check matters for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Scope {
    All,
    Gvisor,
    Firecracker,
    Volumes,
    Hardening,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    Ok,
    Warning,
    Failed,
}

#[derive(Debug, Serialize)]
pub struct Check {
    pub name: &'static str,
    pub scope: Scope,
    pub status: Status,
    pub detail: String,
    /// Set unless all is well.
    pub fix: Option<String>,
}

pub struct Problem {
    cause: String,
    fix: String,
}

impl Problem {
    pub fn new(cause: impl Into<String>, fix: impl Into<String>) -> Self {
        let (cause, fix) = (cause.into(), fix.into());
        Self { cause, fix }
    }

    /// Our errors about the machine read "cause; fix".
    pub fn from_error(error: impl Display) -> Self {
        let text = error.to_string();
        let (cause, fix) = text
            .split_once("; ")
            .unwrap_or((&text, "run infra/setup.sh"));
        Self::new(cause, fix)
    }
}

impl From<Obstacle> for Problem {
    fn from(obstacle: Obstacle) -> Self {
        Self::new(obstacle.cause, obstacle.fix)
    }
}

impl Check {
    pub fn new(name: &'static str, scope: Scope, finding: Result<String, Problem>) -> Self {
        let (status, detail, fix) = match (finding, scope) {
            (Ok(detail), _) => (Status::Ok, detail, None),
            (Err(Problem { cause, fix }), Scope::Volumes | Scope::Hardening) => {
                (Status::Warning, cause, Some(fix))
            }
            (Err(Problem { cause, fix }), _) => (Status::Failed, cause, Some(fix)),
        };
        Self {
            name,
            scope,
            status,
            detail,
            fix,
        }
    }
}

/// `services` are the caller's own checks, of what every installation needs.
pub async fn examine(settings: &HostSettings, services: Vec<Check>) -> Vec<Check> {
    let root = match nix::unistd::geteuid().is_root() {
        true => Ok("yes".into()),
        false => Err(Problem::new("this is not root", "run berth with sudo")),
    };
    let cgroups = cgroup::version().map_err(Problem::from_error);
    let on_v1 = matches!(cgroups, Ok(cgroup::Version::V1));
    let cgroups = cgroups.map(|version| format!("{version:?}").to_lowercase());
    let mut checks = vec![
        Check::new("root", Scope::All, root),
        Check::new("cgroups", Scope::All, cgroups),
        program(Scope::All, "nft", "nftables"),
        program(Scope::All, "mke2fs", "e2fsprogs"),
        Check::new("loop devices", Scope::Volumes, loop_devices()),
        Check::new("base image", Scope::All, base_image(settings)),
    ];
    checks.extend(services);

    let runsc = Runsc::find().await.map_err(Problem::from_error);
    let runsc = runsc.map(|(_, version)| version);
    let firecracker = Runtime::find(&settings.firecracker.binary).await;
    let firecracker = firecracker.map(|runtime| format!("{} with its jailer", runtime.version));
    let kvm = kvm::check().map(|()| "the CPU virtualises, and /dev/kvm opens".into());
    checks.extend([
        Check::new("runsc", Scope::Gvisor, runsc),
        Check::new("KVM", Scope::Firecracker, kvm.map_err(Problem::from)),
        Check::new(
            "firecracker",
            Scope::Firecracker,
            firecracker.map_err(Problem::from),
        ),
        Check::new("tap devices", Scope::Firecracker, tap_devices()),
    ]);
    if !kernel::is_cached(&settings.cache_dir) {
        checks.push(program(Scope::Firecracker, "lz4", "lz4"));
    }

    checks.extend(hardening::checks(Path::new("/")));
    if on_v1 {
        let fix = "boot with systemd.unified_cgroup_hierarchy=1";
        let slow = Problem::new("Firecracker restores slowly under v1", fix);
        checks.push(Check::new("cgroups v2", Scope::Hardening, Err(slow)));
    }
    checks
}

/// The driver that `berth up` would try, if these checks leave it one.
pub fn usable(checks: &[Check], choice: IsolationChoice) -> Option<Isolation> {
    let drivers = [
        (
            IsolationChoice::Firecracker,
            Scope::Firecracker,
            Isolation::Firecracker,
        ),
        (IsolationChoice::Gvisor, Scope::Gvisor, Isolation::Gvisor),
    ];
    drivers.into_iter().find_map(|(demand, scope, isolation)| {
        let mut needed = checks
            .iter()
            .filter(|check| [Scope::All, scope].contains(&check.scope));
        let allowed = [IsolationChoice::Auto, demand].contains(&choice);
        (allowed && needed.all(|check| check.status != Status::Failed)).then_some(isolation)
    })
}

fn program(scope: Scope, name: &'static str, package: &str) -> Check {
    let missing = || Problem::new("not on PATH", format!("run: apt-get install {package}"));
    let found = find_program(name.as_ref()).map(|path| path.display().to_string());
    Check::new(name, scope, found.ok_or_else(missing))
}

fn base_image(settings: &HostSettings) -> Result<String, Problem> {
    let found = match &settings.base_image {
        Some(folder) => image::prebuilt(folder).map(|base| base.path.display().to_string()),
        None => image::check_tools().map(|()| "mmdebstrap and mkfs.erofs can build it".into()),
    };
    found.map_err(Problem::from_error)
}

fn loop_devices() -> Result<String, Problem> {
    let device = "/dev/loop-control";
    let fix = "run: modprobe loop";
    match Path::new(device).exists() {
        true => Ok(device.into()),
        false => Err(Problem::new(format!("{device} is missing"), fix)),
    }
}

fn tap_devices() -> Result<String, Problem> {
    const DEVICE: &str = "/dev/net/tun";
    match Path::new(DEVICE).exists() {
        true => Ok(DEVICE.into()),
        false => Err(Problem::new(
            format!("{DEVICE} is missing"),
            "run: modprobe tun",
        )),
    }
}

#[cfg(test)]
mod tests {
    use IsolationChoice::{Auto, Firecracker, Gvisor};

    use super::*;

    #[test]
    fn a_failure_rules_out_only_the_drivers_that_need_it() {
        let cases = [
            (Scope::Hardening, Auto, Some(Isolation::Firecracker)),
            (Scope::Hardening, Gvisor, Some(Isolation::Gvisor)),
            (Scope::Firecracker, Auto, Some(Isolation::Gvisor)),
            (Scope::Firecracker, Firecracker, None),
            (Scope::Gvisor, Gvisor, None),
            (Scope::All, Auto, None),
        ];
        for (scope, choice, expected) in cases {
            let checks = [program(scope, "no-such-program", "its-package")];
            assert_eq!(
                checks[0].fix.as_deref(),
                Some("run: apt-get install its-package")
            );
            assert_eq!(usable(&checks, choice), expected);
        }
    }
}
