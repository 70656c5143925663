//! Shares the hosts' capacity to start sandboxes between teams.
//!
//! A replica has only so many starts under way. Each team queues at a door of its own, and only the
//! first at each door waits for a place, so places go round the teams whatever their bursts.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use berth_model::TeamId;
use tokio::sync::{Mutex as Door, Semaphore, SemaphorePermit};

use crate::{Error, ErrorKind, lock};

const STARTS_PER_HOST: usize = 16;
/// Well under the operations that a replica runs at once, so that one team cannot take them all.
const MAX_WAITING_PER_TEAM: usize = 1024;
const PLACE_WAIT: Duration = Duration::from_secs(120);

pub(crate) struct Admissions {
    places: Semaphore,
    /// How many hosts the places are for.
    hosts: Mutex<usize>,
    doors: Mutex<HashMap<TeamId, Weak<Door<()>>>>,
}

impl Admissions {
    pub(crate) fn new() -> Self {
        Self {
            places: Semaphore::new(STARTS_PER_HOST),
            hosts: Mutex::new(1),
            doors: Mutex::default(),
        }
    }

    /// Places that are in use go at a later call.
    pub(crate) fn resize(&self, hosts: usize) {
        let (mut sized_for, hosts) = (lock(&self.hosts), hosts.max(1));
        self.places
            .add_permits(hosts.saturating_sub(*sized_for) * STARTS_PER_HOST);
        *sized_for = hosts.max(*sized_for);
        while *sized_for > hosts
            && let Ok(spare) = self
                .places
                .try_acquire_many(STARTS_PER_HOST.try_into().unwrap_or(u32::MAX))
        {
            spare.forget();
            *sized_for -= 1;
        }
        lock(&self.doors).retain(|_, door| door.strong_count() > 0);
    }

    pub(crate) async fn enter(&self, team: TeamId) -> Result<SemaphorePermit<'_>, Error> {
        let door = self.door(team);
        if Arc::strong_count(&door) > MAX_WAITING_PER_TEAM {
            let message =
                format!("{MAX_WAITING_PER_TEAM} of the team's sandboxes wait to start; try again");
            return Err(Error::new(ErrorKind::Unavailable, message));
        }
        let place = tokio::time::timeout(PLACE_WAIT, async {
            let _first = door.lock().await;
            self.places.acquire().await.ok()
        });
        let busy = "the hosts are busy starting other sandboxes; try again";
        place
            .await
            .ok()
            .flatten()
            .ok_or_else(|| Error::new(ErrorKind::Unavailable, busy))
    }

    fn door(&self, team: TeamId) -> Arc<Door<()>> {
        let mut doors = lock(&self.doors);
        doors.get(&team).and_then(Weak::upgrade).unwrap_or_else(|| {
            let door = Arc::default();
            doors.insert(team, Arc::downgrade(&door));
            door
        })
    }
}

#[cfg(test)]
mod tests {
    use futures::stream::{FuturesUnordered, StreamExt};

    use super::*;

    #[tokio::test]
    async fn a_team_waits_for_one_start_of_another_teams_burst() {
        let (admissions, [bursting, modest]) =
            (&Admissions::new(), [(); 2].map(|()| TeamId::random()));
        let mut under_way = Vec::new();
        for _ in 0..STARTS_PER_HOST {
            under_way.push(admissions.enter(bursting).await.unwrap());
        }
        let teams = std::iter::repeat_n(bursting, 100).chain([modest]);
        let mut waiting: FuturesUnordered<_> = teams
            .map(|team| {
                tokio::task::unconstrained(
                    async move { (team, admissions.enter(team).await.unwrap()) },
                )
            })
            .collect();
        assert!(futures::poll!(waiting.next()).is_pending());

        under_way.pop();
        assert_eq!(waiting.next().await.unwrap().0, bursting);
        assert_eq!(waiting.next().await.unwrap().0, modest);
    }

    #[test]
    fn the_places_follow_the_number_of_hosts() {
        let admissions = Admissions::new();
        for (hosts, places) in [(3, 48), (2, 32), (0, 16)] {
            admissions.resize(hosts);
            assert_eq!(admissions.places.available_permits(), places);
        }
    }
}
