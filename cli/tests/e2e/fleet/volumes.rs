//! A volume that one host at a time holds, seen through both replicas.

use berth_sdk::{Keep, NewSandbox, VolumeMount};

use super::on_fleet;
use crate::harness::run;

#[test]
#[ignore = "make test-fleet"]
fn sandboxes_go_to_their_volume_and_it_follows_them_to_another_host() {
    on_fleet(async |world| {
        let client = world.fleet.client_at(0).unwrap();
        let volume = client.create_volume("travelling", Some(32)).await.unwrap();
        volume.write("log", "api\n").await.unwrap();
        let new = NewSandbox {
            timeout_seconds: Some(3600),
            volumes: vec![VolumeMount {
                name: "travelling".into(),
                path: "/data".into(),
                read_only: false,
            }],
            ..NewSandbox::default()
        };
        let first = client.create(&new).await.unwrap();
        let second = client.create(&new).await.unwrap();
        let holdings = world.holdings().await;
        let holder = holdings.iter().position(|count| *count == 2);
        let holder = holder.unwrap_or_else(|| panic!("they are apart: {holdings:?}"));
        run(&first, "echo first >> /data/log").await;

        for sandbox in [&first, &second] {
            sandbox.pause(Keep::FilesOnly).await.unwrap();
        }
        let other = (holder + 1) % holdings.len();
        world.open_only(other).await;
        second.resume(Keep::FilesOnly, None).await.unwrap();
        assert_eq!(world.holdings().await[other], 1);
        run(&second, "echo second >> /data/log").await;
        let elsewhere = world.fleet.client_at(1).unwrap();
        let volume = elsewhere.volume("travelling").await.unwrap();
        assert_eq!(volume.read("log").await.unwrap(), "api\nfirst\nsecond\n");

        for sandbox in [first, second] {
            sandbox.kill().await.unwrap();
        }
        volume.delete().await.unwrap();
    });
}
