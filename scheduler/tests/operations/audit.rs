//! The audit trail.

use std::time::Duration;

use berth_model::Caller;
use berth_model::audit::{Fault, Filter};
use berth_proto::host::{AuditEvent, EndCause, ShipAuditRequest};
use futures::TryStreamExt;
use object_store::ObjectStoreExt;
use uuid::Uuid;

use crate::rig::{Rig, until};

fn event(rig: &Rig, kind: &str) -> AuditEvent {
    AuditEvent {
        id: Uuid::new_v4().to_string(),
        unix_micros: chrono::Utc::now().timestamp_micros(),
        team: rig.caller.team.to_string(),
        kind: kind.into(),
        actor: "sandbox".into(),
        outcome: "allowed".into(),
        detail_json: r#"{"b": 1.50, "a": "é\u0000"}"#.into(),
        ..AuditEvent::default()
    }
}

async fn ship(rig: &Rig, events: Vec<AuditEvent>) {
    let request = ShipAuditRequest {
        host: rig.host.id.to_string(),
        events,
    };
    rig.host.control().ship_audit(request).await.unwrap();
}

/// Adds rows, and puts them under a checkpoint.
async fn grow(rig: &Rig, rows: usize) {
    ship(rig, (0..rows).map(|_| event(rig, "file.read")).collect()).await;
    rig.scheduler.seal_audit().await.unwrap();
}

async fn faults(rig: &Rig) -> Vec<Fault> {
    rig.scheduler
        .verify_audit(&rig.caller)
        .await
        .unwrap()
        .faults
}

#[tokio::test]
async fn create_and_kill_are_recorded_without_waiting_for_the_chain() {
    let rig = Rig::new().await;
    let mut blocker = rig.db.begin().await.unwrap();
    sqlx::raw_sql("LOCK audit, audit_heads")
        .execute(&mut *blocker)
        .await
        .unwrap();
    let sandbox = rig.sandbox().await;
    rig.kill(sandbox.id.as_str()).await.unwrap();
    blocker.rollback().await.unwrap();

    rig.host
        .end(&rig.sandbox().await, EndCause::Expired, "its time ran out");
    rig.host.report().await;
    let created = "sandbox.create key:default ok";
    let expected = [
        created,
        "sandbox.kill key:default ok",
        created,
        "sandbox.expire system ok",
    ];
    assert_eq!(rig.trail().await, expected);
}

#[tokio::test]
async fn repeats_are_dropped_and_a_malformed_event_blocks_nothing() {
    let rig = Rig::new().await;
    let first = event(&rig, "egress.dns");
    ship(&rig, vec![first.clone(), first.clone()]).await;
    assert_eq!(rig.trail().await.len(), 1);
    ship(
        &rig,
        vec![first, event(&rig, "nul\0"), event(&rig, "egressive")],
    )
    .await;
    let mut trail = rig.trail().await;
    trail.sort();
    let expected = [
        "audit.dropped system failed",
        "egress.dns sandbox allowed",
        "egressive sandbox allowed",
    ];
    assert_eq!(trail, expected);
    assert_eq!(faults(&rig).await, []);

    let family = Filter {
        kind: Some("egress".into()),
        ..Filter::default()
    };
    let team = rig.scheduler.store().ensure_team("other").await.unwrap();
    for (caller, count) in [
        (rig.caller.clone(), 1),
        (
            Caller {
                team,
                ..rig.caller.clone()
            },
            0,
        ),
    ] {
        let rows = rig
            .scheduler
            .audit(&caller, family.clone(), 10, Duration::ZERO);
        assert_eq!(rows.await.unwrap().len(), count);
    }
}

#[tokio::test]
async fn replicas_build_one_chain() {
    let rig = Rig::new().await;
    let (replica, _running) = rig.replica().await;
    ship(&rig, (0..2100).map(|_| event(&rig, "file.read")).collect()).await;
    tokio::try_join!(replica.seal_audit(), rig.scheduler.seal_audit()).unwrap();
    let found = replica.verify_audit(&rig.caller).await.unwrap();
    assert_eq!((found.faults, found.last_seq), (vec![], 2100));
}

#[tokio::test]
async fn a_cut_stays_found_although_the_head_is_reset_and_the_chain_grows_again() {
    let mut rig = Rig::new().await;
    grow(&rig, 5).await;
    rig.sql(
        "DELETE FROM audit WHERE seq > 3;
         UPDATE audit_heads SET (seq, hash) = (SELECT seq, hash FROM audit WHERE seq = 3)",
    )
    .await;
    assert_eq!(faults(&rig).await, [Fault::Cut { first: 4, last: 5 }]);
    grow(&rig, 4).await;
    rig.restart().await;
    grow(&rig, 1).await;
    assert_eq!(faults(&rig).await, [Fault::Replaced(5)]);
}

#[tokio::test]
async fn a_checkpoint_cannot_be_passed_off_as_retention() {
    let rig = Rig::new().await;
    grow(&rig, 3).await;
    let objects = &rig.config.objects;
    let checkpoint = objects
        .list(None)
        .try_next()
        .await
        .unwrap()
        .unwrap()
        .location;
    let forged = checkpoint.as_ref().replace("checkpoints", "pruned");
    objects
        .copy(&checkpoint, &forged.as_str().into())
        .await
        .unwrap();
    rig.sql("DELETE FROM audit").await;
    assert_eq!(
        faults(&rig).await,
        [
            Fault::BadCheckpoint(forged),
            Fault::Cut { first: 1, last: 3 }
        ]
    );
}

#[tokio::test]
async fn retention_prunes_at_a_checkpoint_and_the_rest_still_verifies() {
    let mut rig = Rig::new().await;
    grow(&rig, 5).await;
    rig.config.audit_retention = Duration::ZERO;
    rig.restart().await;
    until("old rows to go", async || {
        rig.trail().await == ["audit.prune system ok"]
    })
    .await;
    grow(&rig, 2).await;
    let found = rig.scheduler.verify_audit(&rig.caller).await.unwrap();
    assert_eq!(
        (found.faults, found.pruned_through, found.last_seq),
        (vec![], 5, 8)
    );

    rig.sql("UPDATE audit SET seq = 2 WHERE seq = 6").await;
    let expected = [Fault::Changed(2), Fault::Removed { first: 6, last: 6 }];
    until("both faults to show", async || {
        faults(&rig).await == expected
    })
    .await;
}
