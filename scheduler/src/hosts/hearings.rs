//! Lets reports that come close together share one statement in Postgres and one in Redis.
//!
//! A report joins only a statement that has yet to begin, so the rows that it is compared with are
//! never older than it is. Statements do not wait for each other, so one that hangs costs no lease.

use std::sync::Mutex;
use std::time::Duration;

use berth_model::HostId;
use berth_model::placement::HostLoad;
use berth_store::Contact;
use chrono::{DateTime, Utc};
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep_until};

use crate::{Error, Scheduler, lock, now};

/// The least time between two statements, and so the most that a report waits for its own.
const SPACING: Duration = Duration::from_millis(25);

/// When a host was heard and what Postgres says of it, unless it is unknown or removed.
type Heard = Option<(DateTime<Utc>, Contact)>;

/// Each host has only a few reports under way, which bounds it.
#[derive(Default)]
pub(crate) struct Hearings(Mutex<Queue>);

#[derive(Default)]
struct Queue {
    waiting: Vec<Waiting>,
    last_began: Option<Instant>,
}

struct Waiting {
    host: HostId,
    load: HostLoad,
    reply: oneshot::Sender<Result<Heard, Error>>,
}

impl Scheduler {
    pub(crate) async fn note_report(&self, host: HostId, load: HostLoad) -> Result<Heard, Error> {
        let (reply, heard) = oneshot::channel();
        {
            let mut queue = lock(&self.0.hearings.0);
            if queue.waiting.is_empty() {
                let due = queue.last_began.map(|last| last + SPACING);
                tokio::spawn(self.clone().hear_waiting(due));
            }
            queue.waiting.push(Waiting { host, load, reply });
        }
        heard.await.map_err(Error::internal)?
    }

    async fn hear_waiting(self, due: Option<Instant>) {
        if let Some(due) = due {
            sleep_until(due).await;
        }
        let batch = {
            let mut queue = lock(&self.0.hearings.0);
            queue.last_began = Some(Instant::now());
            std::mem::take(&mut queue.waiting)
        };
        let (hosts, seen_at) = (Vec::from_iter(batch.iter().map(|one| one.host)), now());
        let contacts = self.store().hear_hosts(&hosts, seen_at).await;
        let contacts = contacts.map_err(Error::from);
        if let Ok(contacts) = &contacts {
            let members = batch.iter().filter(|one| contacts.contains_key(&one.host));
            let loads: Vec<_> = members.map(|one| (one.host, &one.load)).collect();
            self.store().publish_loads(&loads).await;
        }
        for Waiting { host, reply, .. } in batch {
            let heard = match &contacts {
                Ok(contacts) => Ok(contacts.get(&host).map(|contact| (seen_at, *contact))),
                Err(error) => Err(error.clone()),
            };
            reply.send(heard).ok();
        }
    }
}
