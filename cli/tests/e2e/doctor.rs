//! `berth doctor`, and a demand for a Firecracker that is not there.

use crate::harness::{Berth, berth};

const NO_FIRECRACKER: &str = "[host.firecracker]\nbinary = '/no/such/firecracker'\n";

#[tokio::test]
async fn the_doctor_gives_each_failure_its_fix_and_fails_only_if_nothing_can_run() {
    let server = Berth::unstarted(NO_FIRECRACKER);
    let doctor = || berth(&["doctor", "--config"]).arg(server.config_file());

    let checks = doctor().json().await;
    let checks = checks.as_array().unwrap();
    for check in checks {
        assert_eq!(check["status"] == "ok", check["fix"].is_null(), "{check}");
    }
    let named = |name: &str| checks.iter().find(|check| check["name"] == name).unwrap();
    for name in ["root", "cgroups", "nft", "Postgres", "Redis", "runsc"] {
        assert_eq!(named(name)["status"], "ok");
    }
    assert_eq!(
        named("firecracker")["detail"],
        "/no/such/firecracker is not installed"
    );

    let complaint = doctor()
        .env("BERTH_HOST_ISOLATION", "firecracker")
        .fails()
        .await;
    assert!(
        complaint.contains("To fix firecracker: put `firecracker` and `jailer`"),
        "{complaint}"
    );

    let complaint = doctor().env("PATH", "/nowhere").fails().await;
    assert!(
        complaint.contains("To fix nft: run: apt-get install nftables"),
        "{complaint}"
    );
}

#[tokio::test]
async fn a_demand_for_firecracker_never_falls_back() {
    let server = Berth::unstarted(NO_FIRECRACKER);
    let up = berth(&[
        "up",
        "--isolation",
        "firecracker",
        "--listen",
        "127.0.0.1:0",
    ]);
    let up = up
        .arg("--config")
        .arg(server.config_file())
        .arg("--data-dir");
    let complaint = up.arg(server.data_dir()).fails().await;
    assert!(
        complaint.contains("/no/such/firecracker is not installed"),
        "{complaint}"
    );
}
