use std::cell::RefCell;

use super::budget::{BURST_EVENTS, MAX_UNSHIPPED_BYTES_EACH};
use super::*;

fn event(sandbox: &str, id: impl ToString) -> AuditEvent {
    AuditEvent {
        id: id.to_string(),
        sandbox: sandbox.into(),
        kind: "command.start".into(),
        ..AuditEvent::default()
    }
}

async fn shipped(journal: &Journal) -> Vec<AuditEvent> {
    let received = RefCell::new(Vec::new());
    let send = |events| {
        received.borrow_mut().extend(events);
        async { Ok(()) }
    };
    journal.ship(send).await.unwrap();
    received.into_inner()
}

#[tokio::test]
async fn events_outlive_a_crash_a_torn_write_and_a_failed_shipment() {
    let dir = tempfile::tempdir().unwrap();
    let events: Vec<_> = (0..2500).map(|id| event("a", id)).collect();
    let before = Journal::open(dir.path()).unwrap();
    events[..2000]
        .iter()
        .for_each(|e| before.append(e).unwrap());
    let mut segment = File::options().append(true).open(before.oldest().unwrap());
    segment.as_mut().unwrap().write_all(&[0, 0, 1]).unwrap();

    let after = Journal::open(dir.path()).unwrap();
    events[2000..].iter().for_each(|e| after.append(e).unwrap());
    let down = |_| async { Err(io::Error::other("down")) };
    after.ship(down).await.unwrap_err();

    assert_eq!(shipped(&after).await, events);
    assert_eq!(fs::read_dir(dir.path()).unwrap().count(), 0);
}

#[tokio::test]
async fn an_unwritable_journal_refuses_until_it_is_mended() {
    let dir = tempfile::tempdir().unwrap();
    let journal = Journal::open(dir.path()).unwrap();
    fs::remove_dir(dir.path()).unwrap();
    let refusal = journal.append(&event("a", 1));
    assert!(matches!(refusal, Err(JournalError::Io(_))));
    fs::create_dir(dir.path()).unwrap();
    journal.append(&event("a", 2)).unwrap();
    assert_eq!(shipped(&journal).await, [event("a", 2)]);
}

#[tokio::test]
async fn a_sandbox_that_fills_its_share_is_refused_alone_and_on_record() {
    let dir = tempfile::tempdir().unwrap();
    let journal = Journal::open(dir.path()).unwrap();
    let large = AuditEvent {
        detail_json: " ".repeat(MAX_UNSHIPPED_BYTES_EACH / 8),
        ..event("noisy", 1)
    };
    let accepted = (0..20).filter(|_| journal.append(&large).is_ok()).count();
    assert_eq!(accepted, 8);
    journal.append(&event("quiet", 2)).unwrap();

    let events = shipped(&journal).await;
    let notices = events.iter().filter(|event| event.kind == "audit.dropped");
    assert_eq!(notices.count(), 1);
    journal.append(&large).unwrap();
}

#[test]
fn the_rate_budget_allows_a_burst_and_refills() {
    let (mut budgets, now) = (Budgets::default(), Instant::now());
    let mut admitted = |at| {
        (0..30_000)
            .filter(|_| budgets.admit("a", at).is_ok())
            .count()
    };
    assert_eq!(admitted(now), BURST_EVENTS as usize);
    assert_eq!(admitted(now + Duration::from_secs(1)), 500);
}
