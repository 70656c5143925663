//! Hosts that see one volume root.

use std::fs;
use std::process::Command;

use berth_host_agent::volumes::{Images, VolumeError};
use berth_model::HostId;
use berth_model::volume::VolumeId;
use cap_std::fs::Dir;

use crate::harness::eventually;

/// Whether a loop device has the volume's image.
pub fn is_attached(id: &str) -> bool {
    fs::read_dir("/sys/block").unwrap().flatten().any(|device| {
        let image = fs::read_to_string(device.path().join("loop/backing_file"));
        image.is_ok_and(|image| image.contains(id))
    })
}

#[tokio::test]
async fn one_host_at_a_time_has_a_volume_and_the_others_learn_which() {
    let root = tempfile::tempdir().unwrap();
    let (id, first_id) = (VolumeId::random(), HostId::random());
    let host = |id| Images::new(id, root.path().into(), 0);
    let (first, second) = (host(first_id), host(HostId::random()));
    first.format(id, 16).unwrap();
    let mounted = Dir::from(first.mount(id, false).unwrap());
    mounted.write("file", "first").unwrap();
    for outcome in [second.mount(id, true).map(drop), second.destroy(id)] {
        assert!(matches!(outcome, Err(VolumeError::HeldBy(holder)) if holder == first_id));
    }

    // As a host agent does after a restart, while its sandboxes still have the volume.
    let again = Dir::from(host(first_id).mount(id, true).unwrap());
    assert_eq!(again.read("file").unwrap(), b"first");
    again.write("file", "").unwrap_err();

    drop((mounted, again));
    let taken = eventually("the lock", async || second.mount(id, false).ok()).await;
    assert_eq!(Dir::from(taken).read("file").unwrap(), b"first");
    second.destroy(id).unwrap();
    assert!(matches!(first.mount(id, false), Err(VolumeError::Missing)));
}

#[test]
fn an_image_that_has_met_errors_is_checked_before_it_is_mounted() {
    let root = tempfile::tempdir().unwrap();
    let (id, images) = (
        VolumeId::random(),
        Images::new(HostId::random(), root.path().into(), 0),
    );
    images.format(id, 16).unwrap();
    let image = root.path().join(format!("{id}.ext4"));
    let debugfs = |request| {
        let mut command = Command::new("flock");
        command.arg(&image).args(["debugfs", "-w", "-R", request]);
        String::from_utf8(command.arg(&image).output().unwrap().stdout).unwrap()
    };
    debugfs("ssv state 3");
    assert!(debugfs("stats -h").contains("with errors"));
    drop(images.mount(id, false).unwrap());
    assert!(!debugfs("stats -h").contains("with errors"));
}
