//! The overview's figures, and searching the list of sandboxes.

use berth_model::audit::Event;
use berth_model::{Caller, SandboxFilter, State, TeamId};
use berth_scheduler::{ErrorKind, NewSandbox, PageRequest};
use chrono::TimeDelta;
use serde_json::json;

use crate::rig::{Rig, assert_fails, named};

#[tokio::test]
async fn the_overview_counts_one_teams_last_day() {
    let rig = Rig::new().await;
    let empty = rig.scheduler.overview(&rig.caller).await.unwrap();
    assert_eq!((empty.running, empty.start_ms_median), (0, None));
    assert_eq!(empty.hours.len(), 24);

    for name in ["kept", "killed", "old"] {
        rig.create(named(name)).await.unwrap();
    }
    rig.kill("killed").await.unwrap();
    rig.sql("UPDATE sandboxes SET created_at = now() - interval '2 days' WHERE name = 'old'")
        .await;
    for hours_ago in [0, 3, 30] {
        let mut denial = Event::new("egress.request", "system", json!({})).with_outcome("denied");
        denial.time -= TimeDelta::hours(hours_ago);
        let store = rig.scheduler.store();
        store.record(rig.caller.team, &denial).await.unwrap();
    }
    rig.trail().await;

    let overview = rig.scheduler.overview(&rig.caller).await.unwrap();
    assert_eq!((overview.running, overview.paused), (2, 0));
    let hours = overview.hours.iter();
    assert_eq!(hours.clone().map(|hour| hour.starts).sum::<i64>(), 2);
    assert_eq!(hours.map(|hour| hour.denials).sum::<i64>(), 2);
    assert!(overview.start_ms_median.unwrap() > 0.0);
    assert!(overview.start_ms_p95 >= overview.start_ms_median);

    let mut stranger: Caller = rig.caller.clone();
    stranger.team = TeamId::random();
    let others = rig.scheduler.overview(&stranger).await.unwrap();
    assert_eq!((others.running, others.start_ms_median), (0, None));
    assert!(others.hours.iter().all(|hour| hour.denials == 0));
}

#[tokio::test]
async fn a_search_finds_plain_text_in_ids_names_and_labels() {
    let rig = Rig::new().await;
    let labelled = NewSandbox {
        metadata: [("job".into(), "100%_Done".into())].into(),
        ..named("labelled")
    };
    let labelled = rig.create(labelled).await.unwrap();
    rig.create(named("review-7")).await.unwrap();
    rig.create(named("review-8")).await.unwrap();
    rig.kill("review-8").await.unwrap();

    let search = async |text: &str, states: &[State]| {
        let filter = SandboxFilter {
            search: Some(text.into()),
            states: states.into(),
            ..SandboxFilter::default()
        };
        let page = PageRequest::default();
        let found = rig.scheduler.list(&rig.caller, filter, page).await?.items;
        Ok(Vec::from_iter(found.into_iter().filter_map(|one| one.name)))
    };
    assert_eq!(search("VIEW-", &[]).await.unwrap(), ["review-7"]);
    let ended_twice = [State::Ended, State::Ended];
    assert_eq!(search("view-", &ended_twice).await.unwrap(), ["review-8"]);
    for text in ["%", "job=100%_done", &labelled.id.as_str()[3..]] {
        assert_eq!(search(text, &[]).await.unwrap(), ["labelled"], "{text}");
    }
    assert!(search("r_view", &[]).await.unwrap().is_empty());
    assert_fails(search("\0", &[]).await, ErrorKind::Invalid, "NUL");
}
