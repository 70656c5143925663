//! People's roles in a team, and the installation's operators.

use berth_model::audit::Event;
use berth_model::tenancy::{Member, Operator, Source, person_name};
use berth_model::{Caller, Permission, Role};
use serde_json::json;

use super::by_name;
use crate::auth::FIRST_PERSON;
use crate::{Error, ErrorKind, Page, PageRequest, Scheduler};

/// `None` is a removal.
pub(super) fn role_event(actor: &str, person: &str, role: Option<Role>, source: Source) -> Event {
    let kind = role.map_or("person.remove", |_| "person.set");
    let detail = json!({ "person": person, "role": role, "source": source });
    Event::new(kind, actor, detail)
}

pub(super) fn operator_event(actor: &str, person: &str, is_one: bool, source: Source) -> Event {
    let kind = match is_one {
        true => "operator.add",
        false => "operator.remove",
    };
    Event::new(kind, actor, json!({ "person": person, "source": source }))
}

pub(super) fn no_person(name: &str) -> Error {
    let message = format!("the person {name:?} was not found");
    Error::new(ErrorKind::NotFound, message)
}

impl Scheduler {
    /// In order of name.
    pub async fn people(&self, caller: &Caller, page: PageRequest) -> Result<Page<Member>, Error> {
        self.require(caller, Permission::Administer).await?;
        let (after, limit) = by_name(page)?;
        let members = self.store().members(caller.team, &after, limit + 1).await?;
        Ok(Page::of(members, limit, |last| last.name.clone()))
    }

    /// Adds a person to the team, or changes their role. Their groups no longer decide it.
    pub async fn set_role(&self, caller: &Caller, name: &str, role: Role) -> Result<Member, Error> {
        self.require(caller, Permission::Administer).await?;
        let name = person_name(name)?;
        let event = role_event(&caller.actor, &name, Some(role), Source::Manual);
        let store = self.store();
        let member = store.set_role(caller.team, &name, role, &event).await?;
        self.forget_callers().await;
        Ok(member)
    }

    pub async fn remove_person(&self, caller: &Caller, name: &str) -> Result<(), Error> {
        self.require(caller, Permission::Administer).await?;
        let name = person_name(name)?;
        let event = role_event(&caller.actor, &name, None, Source::Manual);
        let store = self.store();
        if !store.remove_member(caller.team, &name, &event).await? {
            return Err(no_person(&name));
        }
        self.forget_callers().await;
        Ok(())
    }

    /// In order of name.
    pub async fn operators(
        &self,
        caller: &Caller,
        page: PageRequest,
    ) -> Result<Page<Operator>, Error> {
        self.require(caller, Permission::Operate).await?;
        let (after, limit) = by_name(page)?;
        let operators = self.store().operators(&after, limit + 1).await?;
        Ok(Page::of(operators, limit, |last| last.name.clone()))
    }

    pub async fn add_operator(&self, caller: &Caller, name: &str) -> Result<Operator, Error> {
        self.require(caller, Permission::Operate).await?;
        let name = person_name(name)?;
        self.set_operator(caller, &name, true).await?;
        let source = Source::Manual;
        Ok(Operator { name, source })
    }

    pub async fn remove_operator(&self, caller: &Caller, name: &str) -> Result<(), Error> {
        self.require(caller, Permission::Operate).await?;
        let name = person_name(name)?;
        if name == FIRST_PERSON {
            return Err(Error::invalid(format!(
                "{FIRST_PERSON:?} stays an operator, so that there always is one"
            )));
        }
        match self.set_operator(caller, &name, false).await? {
            true => Ok(()),
            false => Err(no_person(&name)),
        }
    }

    async fn set_operator(&self, caller: &Caller, name: &str, is_one: bool) -> Result<bool, Error> {
        let event = operator_event(&caller.actor, name, is_one, Source::Manual);
        let (store, trail) = (self.store(), self.first_team().await?);
        let changed = store.set_operator(name, is_one, trail, &event).await?;
        self.forget_callers().await;
        Ok(changed)
    }
}
