//! A short chaos run, and proof that each of its checks can fail.

use std::time::Duration;

use berth_sdk::{Client, Filter, Keep, Sandbox};
use berth_test_fleet::Options;
use berth_test_fleet::chaos::{Chaos, Check, Plan};
use futures::TryStreamExt;
use object_store::ObjectStoreExt;

use crate::harness::{binary, eventually};

#[tokio::test(flavor = "multi_thread")]
async fn a_short_run_with_every_kind_of_fault_passes_every_check() {
    let plan = Plan {
        rounds: 5,
        longest_fault: Duration::from_secs(3),
    };
    let mut chaos = Chaos::start(Chaos::options(binary()), 1).await.unwrap();
    chaos.run(plan).await.unwrap();
    let report = chaos.check_all().await.unwrap();
    eprintln!("{report}");
    if !report.passed() {
        for node in chaos.fleet.replicas.iter().chain(&chaos.fleet.hosts) {
            eprintln!("The log of {}:\n{}", node.name, node.log());
        }
        panic!("{report}");
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "make test-fleet"]
async fn each_check_finds_the_damage_that_is_planted_for_it() {
    // With a lease this long, a host that is cut off freezes nothing.
    let options = Options {
        lease: Duration::from_secs(3600),
        ..Chaos::options(binary())
    };
    let chaos = &mut Chaos::start(options, 1).await.unwrap();
    a_wrong_charge(chaos).await;
    a_missing_audit_row(chaos).await;
    a_second_copy(chaos).await;
    an_older_snapshot(chaos).await;
    a_missing_chunk(chaos).await;
    leftovers(chaos).await;
}

async fn assert_passes(chaos: &mut Chaos, check: Check) {
    assert_eq!(chaos.check(check).await.unwrap(), [""; 0], "{check}");
}

async fn assert_finds(chaos: &mut Chaos, check: Check, expected: &[&str]) {
    let patience = std::mem::replace(&mut chaos.patience, Duration::from_secs(5));
    let found = chaos.check(check).await.unwrap();
    chaos.patience = patience;
    for words in expected {
        let finding = found.iter().find(|finding| finding.contains(words));
        let finding = finding.unwrap_or_else(|| panic!("no {words:?} in {found:#?}"));
        eprintln!("Planted, and found by {check}: {finding}");
    }
}

/// The first team's first sandbox, which has been paused before.
async fn oldest(client: &Client) -> Sandbox {
    client
        .list(&Filter::default())
        .await
        .unwrap()
        .pop()
        .unwrap()
}

async fn a_wrong_charge(chaos: &mut Chaos) {
    let team = chaos.teams[0].id.clone();
    for (column, amount) in [("sandboxes", 1), ("stored_bytes", 1 << 20)] {
        assert_passes(chaos, Check::Quotas).await;
        let charge = |amount| {
            format!("INSERT INTO use_changes (team, {column}) VALUES ('{team}', {amount})")
        };
        chaos.sql(&charge(amount)).await.unwrap();
        assert_finds(chaos, Check::Quotas, &["is charged"]).await;
        chaos.sql(&charge(-amount)).await.unwrap();
    }
}

async fn a_missing_audit_row(chaos: &mut Chaos) {
    assert_passes(chaos, Check::Audit).await;
    let cut = "DELETE FROM audit WHERE kind = 'file.write'";
    chaos.sql(cut).await.unwrap();
    let expected = ["0 of 1 rows file.write", "the chain is broken"];
    assert_finds(chaos, Check::Audit, &expected).await;
}

/// As if the control plane had recorded a pause that its host never made.
async fn a_second_copy(chaos: &mut Chaos) {
    let admin = Client::new(
        &chaos.fleet.replica_urls[0],
        &chaos.fleet.variables["BERTH_TOKEN"],
    );
    let admin = admin.unwrap();
    let sandbox = oldest(&admin.with_team(&chaos.teams[0].id)).await;
    let (id, day) = (sandbox.id(), Some(Duration::from_secs(24 * 3600)));
    sandbox.resume(Keep::Everything, day).await.unwrap();
    assert_passes(chaos, Check::SingleCopy).await;

    let host = format!(
        "SELECT hosts.name FROM sandboxes JOIN hosts ON hosts.id = host WHERE sandboxes.id = '{id}'"
    );
    let host = chaos.select(&host).await.unwrap().remove(0);
    let index = chaos.fleet.hosts.iter().position(|node| node.name == host);
    chaos.fleet.partition(index.unwrap()).unwrap();
    let pause =
        format!("UPDATE sandboxes SET wanted = 'paused', observed = 'paused' WHERE id = '{id}'");
    chaos.sql(&pause).await.unwrap();
    admin.drain_host(&host).await.unwrap();
    sandbox.resume(Keep::Everything, day).await.unwrap();
    eventually("the second copy to be seen", async || {
        chaos.check(Check::SingleCopy).await.unwrap().pop()
    })
    .await;
    assert_finds(chaos, Check::SingleCopy, &[&format!("{id} ran at once")]).await;
    admin.undrain_host(&host).await.unwrap();
    chaos.fleet.settle().await.unwrap();
}

async fn an_older_snapshot(chaos: &mut Chaos) {
    assert_passes(chaos, Check::Snapshots).await;
    let sandbox = oldest(&chaos.teams[0].client).await;
    sandbox.pause(Keep::Everything).await.unwrap();
    let go_back = format!(
        "UPDATE sandboxes SET snapshot = (SELECT snapshot FROM template_tags WHERE source_sandbox = sandboxes.id)
         WHERE id = '{}'",
        sandbox.id()
    );
    chaos.sql(&go_back).await.unwrap();
    assert_finds(chaos, Check::Snapshots, &["has lost"]).await;
}

async fn a_missing_chunk(chaos: &mut Chaos) {
    let team = chaos.teams[1].id.clone();
    // Memory is stored last, so this is a chunk that a start needs.
    let newest = format!(
        "SELECT '-' || max(chunk) FROM chunk_pins JOIN template_tags USING (snapshot)
         JOIN chunks ON serial = chunk WHERE scope = '{team}'"
    );
    let ending = chaos.select(&newest).await.unwrap().remove(0);
    let objects: Vec<_> = chaos.objects.list(None).try_collect().await.unwrap();
    for path in objects.iter().map(|object| &object.location) {
        let name: &str = path.as_ref();
        if name.contains(&team) && name.ends_with(&ending) {
            chaos.objects.delete(path).await.unwrap();
        }
    }
    assert_finds(chaos, Check::Snapshots, &["is damaged"]).await;
}

async fn leftovers(chaos: &mut Chaos) {
    assert_passes(chaos, Check::Leaks).await;
    let team = chaos.teams[0].id.clone();
    let stray = format!("chunks/{team}/stray").into();
    chaos.objects.put(&stray, "stray".into()).await.unwrap();
    let kept = format!(
        "INSERT INTO snapshots (id, team, kept_until) VALUES (gen_random_uuid(), '{team}', 'infinity')"
    );
    chaos.sql(&kept).await.unwrap();
    // A machine that the control plane has forgotten, on a host that cannot be told to end it.
    let forgotten = chaos.teams[0].client.create(&Default::default()).await;
    for host in 0..chaos.fleet.hosts.len() {
        chaos.fleet.partition(host).unwrap();
    }
    let forget = format!(
        "DELETE FROM sandboxes WHERE id = '{}'",
        forgotten.unwrap().id()
    );
    chaos.sql(&forget).await.unwrap();
    let expected = [
        "/stray",
        "the row of snapshot",
        "/sys/fs/cgroup/",
        "/run/netns/",
        "/host/driver/",
        ".sandbox-v1",
    ];
    assert_finds(chaos, Check::Leaks, &expected).await;
}
