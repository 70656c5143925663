//! No team or sandbox can take all of what a replica has.

use berth_model::{Caller, Sandbox};
use berth_proto::guest::{Dial, Request, request::Call};
use berth_proto::transport::STREAMS_PER_CONNECTION;
use berth_scheduler::{Error, ErrorKind, GuestCall, NewSandbox};

use crate::rig::{Rig, assert_fails, until};

const OPEN_CALLS: usize = 512;
const TEAMS_SHARE: usize = 2048;
/// Few enough not to wait for a connection to Postgres.
const BATCH: usize = 16;

impl Rig {
    async fn open(&self, sandbox: &Sandbox, call: Option<Call>) -> Result<GuestCall, Error> {
        let route = self.scheduler.route(&sandbox.id).await?;
        let request = Request {
            call,
            ..Request::default()
        };
        self.scheduler.guest(&route, "test", request).await
    }
}

#[tokio::test]
async fn unread_calls_are_limited_for_a_sandbox_and_never_fill_a_connections_window() {
    let rig = Rig::new().await;
    let (greedy, neighbour) = (rig.sandbox().await, rig.sandbox().await);
    let mut unread = Vec::new();
    for call in [None, Some(Call::Dial(Dial::default()))] {
        for _ in 0..OPEN_CALLS {
            unread.push(rig.open(&greedy, call.clone()).await.unwrap());
        }
        let one_more = rig.open(&greedy, call).await;
        assert_fails(one_more, ErrorKind::Unavailable, "already has 512 open");
    }
    assert_eq!(unread.len(), STREAMS_PER_CONNECTION);

    let connections = rig.host.script().connections;
    rig.open(&neighbour, None).await.unwrap();
    assert_eq!(rig.host.script().connections, connections + 1);
    unread.clear();
    rig.open(&greedy, None).await.unwrap();
}

#[tokio::test]
async fn a_team_that_has_all_the_operations_it_can_leaves_room_for_the_next() {
    let rig = Rig::fleet().await;
    let (sandbox, admin) = (rig.sandbox().await, rig.admin().await);
    let other = rig.scheduler.create_team(&admin, "other").await.unwrap();
    let _stall = rig.host.snapshot_gate.write().await;
    let snapshot = || {
        let (scheduler, caller, id) = (
            rig.scheduler.clone(),
            rig.caller.clone(),
            sandbox.id.clone(),
        );
        async move { scheduler.snapshot(&caller, id.as_str(), None, true).await }
    };
    for asked in (BATCH..=TEAMS_SHARE).step_by(BATCH) {
        (0..BATCH).for_each(|_| drop(tokio::spawn(snapshot())));
        until("the snapshots", async || {
            rig.host.script().snapshots_taken == asked
        })
        .await;
    }
    assert_fails(
        snapshot().await,
        ErrorKind::Unavailable,
        "the team's operations",
    );

    rig.host.report().await;
    let stranger = Caller {
        team: other.id,
        ..admin
    };
    let created = rig.scheduler.create(&stranger, NewSandbox::default());
    created.await.unwrap();
}
