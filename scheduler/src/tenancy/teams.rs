//! Making, listing and removing teams, and telling a caller who they are.

use berth_model::audit::Event;
use berth_model::limits::quoted;
use berth_model::tenancy::{self, Team};
use berth_model::{Caller, Permission, TeamId};
use berth_store::{TeamFilter, TeamRemoval};
use chrono::{DateTime, Utc};
use serde_json::json;

use super::by_name;
use crate::auth::{FIRST_TEAM, names_a_team};
use crate::{Error, ErrorKind, Page, PageRequest, Scheduler, now};

/// A listing of teams has pages, and so has the rest.
const MAX_TEAMS_SHOWN: u32 = 1000;

pub struct Me {
    pub caller: Caller,
    pub team: Team,
    /// Those that the caller can act in.
    pub teams: Vec<Team>,
    /// Of the credential.
    pub expires_at: Option<DateTime<Utc>>,
}

impl Scheduler {
    pub async fn me(&self, caller: &Caller) -> Result<Me, Error> {
        Ok(Me {
            team: self.team(caller, &caller.team.to_string()).await?,
            teams: self
                .visible_teams(caller, None, "", MAX_TEAMS_SHOWN)
                .await?,
            expires_at: self.expiry(caller).await?,
            caller: caller.clone(),
        })
    }

    /// A key's own, a person's own, or for an operator all of them.
    pub async fn teams(&self, caller: &Caller, page: PageRequest) -> Result<Page<Team>, Error> {
        let (after, limit) = by_name(page)?;
        let teams = self.visible_teams(caller, None, &after, limit + 1).await?;
        Ok(Page::of(teams, limit, |last| last.name.clone()))
    }

    /// One that the caller can act in.
    pub async fn team(&self, caller: &Caller, id_or_name: &str) -> Result<Team, Error> {
        let mut found = Vec::new();
        if names_a_team(id_or_name) {
            found = self.visible_teams(caller, Some(id_or_name), "", 1).await?;
        }
        let is_it = |team: &Team| team.name == id_or_name || team.id.to_string() == id_or_name;
        let found = found.into_iter().find(is_it);
        found.ok_or_else(|| Error::no_team(id_or_name))
    }

    async fn visible_teams(
        &self,
        caller: &Caller,
        named: Option<&str>,
        after: &str,
        limit: u32,
    ) -> Result<Vec<Team>, Error> {
        let (person, own) = (caller.person_name(), caller.team.to_string());
        let filter = TeamFilter {
            person,
            only_theirs: person.is_some() && !caller.may(Permission::Operate),
            named: if person.is_some() { named } else { Some(&own) },
            after,
        };
        Ok(self.store().teams(filter, limit).await?)
    }

    pub async fn create_team(&self, caller: &Caller, name: &str) -> Result<Team, Error> {
        self.require(caller, Permission::Operate).await?;
        tenancy::check_team_name(name)?;
        let team = Team {
            id: TeamId::random(),
            name: name.to_owned(),
            role: None,
            created_at: now(),
        };
        let event = Event::new("team.create", &caller.actor, json!({ "name": name }));
        if !self.store().add_team(&team, &event).await? {
            let message = format!("there is, or was, a team named {}", quoted(name));
            return Err(Error::new(ErrorKind::Conflict, message));
        }
        Ok(team)
    }

    /// Its name stays taken and its trail stays, for operators to read.
    pub async fn remove_team(&self, caller: &Caller, id_or_name: &str) -> Result<(), Error> {
        self.require(caller, Permission::Operate).await?;
        let Team { id, name, .. } = self.team(caller, id_or_name).await?;
        if name == FIRST_TEAM {
            return Err(Error::invalid(format!(
                "the team {FIRST_TEAM:?} holds the installation's own audit trail, so it stays"
            )));
        }
        let event = Event::new("team.remove", &caller.actor, json!({ "name": name }));
        match self.store().remove_team(id, &event).await? {
            TeamRemoval::Absent => Err(Error::no_team(id_or_name)),
            TeamRemoval::Holds(things) => {
                let message = format!("the team {name:?} still has {things}; remove them first");
                Err(Error::new(ErrorKind::Conflict, message))
            }
            TeamRemoval::Removed => {
                self.forget_callers().await;
                Ok(())
            }
        }
    }
}
