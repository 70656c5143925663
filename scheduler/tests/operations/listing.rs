//! Filters and pages.

use berth_model::{Sandbox, SandboxFilter, SandboxId};
use berth_scheduler::{ErrorKind, NewSandbox, PageRequest};
use chrono::DateTime;

use crate::rig::{Rig, assert_fails};

/// Follows the pages, two sandboxes at a time.
async fn list(rig: &Rig, adjust: impl FnOnce(&mut SandboxFilter)) -> Vec<SandboxId> {
    let (mut filter, mut found, mut token) = (SandboxFilter::default(), Vec::new(), None);
    adjust(&mut filter);
    loop {
        let limit = Some(2);
        let page = rig
            .scheduler
            .list(&rig.caller, filter.clone(), PageRequest { limit, token });
        let page = page.await.unwrap();
        assert!(
            found.is_empty() || !page.items.is_empty(),
            "a last page must have no token"
        );
        found.extend(page.items.into_iter().map(|sandbox| sandbox.id));
        token = page.next;
        if token.is_none() {
            return found;
        }
    }
}

#[tokio::test]
async fn pages_hold_each_match_once_and_in_order() {
    let rig = Rig::new().await;
    let label = |number: usize| ("odd'\"%".to_owned(), (number % 2).to_string());
    let mut all: Vec<Sandbox> = Vec::new();
    for number in 0..7 {
        let request = NewSandbox {
            metadata: [label(number), ("other".into(), "label".into())].into(),
            ..NewSandbox::default()
        };
        all.push(rig.create(request).await.unwrap());
    }
    rig.kill(all.pop().unwrap().id.as_str()).await.unwrap();
    let ids =
        |numbers: &[usize]| -> Vec<_> { numbers.iter().map(|&n| all[n].id.clone()).collect() };

    assert_eq!(list(&rig, |_| {}).await, ids(&[5, 4, 3, 2, 1, 0]));
    assert_eq!(
        list(&rig, |by| by.oldest_first = true).await,
        ids(&[0, 1, 2, 3, 4, 5])
    );
    assert_eq!(
        list(&rig, |by| by.metadata = [label(1)].into()).await,
        ids(&[5, 3, 1])
    );
    assert_eq!(
        list(&rig, |by| by.started_after = Some(all[4].started_at)).await,
        ids(&[5, 4])
    );
    assert_eq!(
        list(&rig, |by| by.started_after =
            Some(DateTime::<chrono::Utc>::MIN_UTC))
        .await
        .len(),
        6
    );
    assert_eq!(
        list(&rig, |by| by.template = Some("other".into())).await,
        []
    );

    rig.sql("UPDATE sandboxes SET started_at = now()").await;
    let mut tied = list(&rig, |_| {}).await;
    tied.dedup();
    assert_eq!(tied.len(), 6);
}

#[tokio::test]
async fn a_bad_page_request_is_refused() {
    let rig = Rig::new().await;
    let before_time = format!("-8000000000000000000_{}", SandboxId::random());
    for (limit, token, cause) in [
        (0, "", "limit"),
        (101, "", "limit"),
        (1, "garbage", "token"),
        (1, &before_time, "token"),
    ] {
        let (limit, token) = (Some(limit), Some(token.to_owned()));
        let page = PageRequest { limit, token };
        let listed = rig
            .scheduler
            .list(&rig.caller, SandboxFilter::default(), page);
        assert_fails(listed.await, ErrorKind::Invalid, cause);
    }
}
