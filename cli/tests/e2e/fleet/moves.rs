//! Sandboxes that change hosts, and calls that change replicas.

use berth_proto::host::KillRequest;
use berth_proto::host::host_client::HostClient;
use berth_proto::transport::{Credentials, Peer, tls_channel};
use berth_sdk::{AuditFilter, Keep};
use berth_test_fleet::OTHER_BASE_MARK;
use serde_json::{Value, json};

use super::{on_fleet, run_when_back};
use crate::harness::{eventually, run};

#[test]
#[ignore = "make test-fleet"]
fn a_pause_on_one_host_resumes_with_its_memory_on_one_whose_base_differs() {
    on_fleet(async |world| {
        world.open_only(0).await;
        let sandbox = world.ticker().await;
        run(&sandbox, "echo kept > file").await;
        world
            .at(1, &sandbox)
            .await
            .pause(Keep::Everything)
            .await
            .unwrap();

        world.open_only(2).await;
        sandbox.resume(Keep::Everything, None).await.unwrap();
        assert_eq!(world.holdings().await, [0, 0, 1]);
        world.ticks_on(&sandbox).await;
        let read = run(&world.at(1, &sandbox).await, "cat file /etc/os-release").await;
        assert!(
            read.starts_with("kept\n") && !read.contains(OTHER_BASE_MARK),
            "{read}"
        );
        let native = run(&world.create().await, "cat /etc/os-release").await;
        assert!(native.contains(OTHER_BASE_MARK), "{native}");
    });
}

#[test]
#[ignore = "make test-fleet"]
fn a_drain_loses_no_process_no_acknowledged_write_and_no_audit_row() {
    on_fleet(async |world| {
        world.open_only(0).await;
        let (ticker, written) = (world.ticker().await, world.create().await);
        world.admin().undrain_host("host-2").await.unwrap();
        let written = world.at(1, &written).await;

        let mut drain = std::pin::pin!(world.cli(&["hosts", "drain", "host-1"]).slow().json());
        let mut count = 0;
        while futures::poll!(&mut drain).is_pending() {
            count += 1;
            run_when_back(&written, &format!("touch write-{count}")).await;
        }
        assert_eq!(world.holdings().await, [0, 2, 0]);
        world.ticks_on(&ticker).await;
        let files = run_when_back(&written, "ls | grep -c ^write-").await;
        assert_eq!(files.trim(), count.to_string());

        let (admin, sandbox) = (world.admin(), Some(written.id().to_owned()));
        let filter = AuditFilter {
            sandbox,
            ..AuditFilter::default()
        };
        for (host, command) in [("first", "touch write-1"), ("second", "grep -c")] {
            let shown = async || format!("{:?}", admin.audit(&filter, 10_000).await.unwrap());
            let recorded = async || shown().await.contains(command).then_some(());
            eventually(&format!("the {host} host's audit rows"), recorded).await;
        }
        world.cli(&["audit", "verify"]).ok().await;
    });
}

#[test]
#[ignore = "make test-fleet"]
fn a_watcher_made_at_one_replica_is_polled_at_the_other() {
    on_fleet(async |world| {
        let (sandbox, http) = (world.create().await, reqwest::Client::new());
        let (id, urls) = (sandbox.id(), &world.fleet.replica_urls);
        let shown = http.get(format!("{}/sandboxes/{id}", urls[0]));
        let shown = shown.header("x-api-key", &world.fleet.variables["E2B_API_KEY"]);
        let shown: Value = shown.send().await.unwrap().json().await.unwrap();
        let call = async |replica: usize, method: &str, body: Value| -> Value {
            let call = http
                .post(format!("{}/filesystem.Filesystem/{method}", urls[replica]))
                .header("e2b-sandbox-id", id)
                .header("e2b-sandbox-port", "49983")
                .header("x-access-token", shown["envdAccessToken"].as_str().unwrap());
            call.json(&body).send().await.unwrap().json().await.unwrap()
        };
        let watcher = call(0, "CreateWatcher", json!({ "path": "/tmp" })).await;
        run(&sandbox, "touch /tmp/seen").await;
        let polled = async || {
            let events = call(1, "GetWatcherEvents", watcher.clone()).await;
            events["events"][0]["name"].as_str().map(str::to_owned)
        };
        assert_eq!(eventually("the event", polled).await, "seen");
        assert_eq!(call(1, "RemoveWatcher", watcher.clone()).await, json!({}));
        assert_eq!(
            call(0, "GetWatcherEvents", watcher).await["code"],
            "not_found"
        );
    });
}

#[test]
#[ignore = "make test-fleet"]
fn a_host_renews_its_certificate_and_cannot_call_another_host() {
    on_fleet(async |world| {
        let file = world.fleet.hosts[0].data_dir.join("host/membership.json");
        let read = || serde_json::from_slice::<Value>(&std::fs::read(&file).unwrap()).unwrap();
        let before = read();
        let renewed =
            async || Some(read()).filter(|now| now["certificate"] != before["certificate"]);
        let saved = eventually("a renewal", renewed).await;

        let bytes = |field: &str| serde_json::from_value::<Vec<u8>>(saved[field].clone()).unwrap();
        let key = rcgen::KeyPair::from_pem(saved["key_pem"].as_str().unwrap()).unwrap();
        let credentials = Credentials::new(&bytes("authority"), key.serialized_der()).unwrap();
        let other = world.admin().hosts().await.unwrap().remove(1);
        let address = world
            .fleet
            .reach(other.address.parse().unwrap())
            .await
            .unwrap();
        for with_certificate in [false, true] {
            if with_certificate {
                credentials.set_certificate(&bytes("certificate"));
            }
            let channel =
                tls_channel(&address, &credentials, &Peer::Host(other.id.clone())).unwrap();
            // A replica would be answered that there is nothing to kill.
            let refusal = HostClient::new(channel)
                .kill(KillRequest::default())
                .await
                .unwrap_err();
            assert!(
                !format!("{refusal:?}").contains("InvalidCertificate"),
                "{refusal:?}"
            );
        }
    });
}
