//! What a template's name stands for.

use berth_model::limits::quoted;
use berth_model::{Resources, TeamId};

use crate::{Error, ErrorKind, Scheduler};

pub(crate) const BASE: &str = "base";

pub(crate) struct Template {
    /// What hosts know it by.
    pub id: String,
    pub resources: Resources,
    pub user: String,
    /// Empty means the user's home.
    pub workdir: String,
}

impl Template {
    pub(crate) fn base() -> Self {
        Self {
            id: BASE.to_owned(),
            resources: Resources::default(),
            user: "user".to_owned(),
            workdir: String::new(),
        }
    }
}

impl Scheduler {
    /// Every template that the team can use.
    pub(crate) async fn templates(&self, _team: TeamId) -> Result<Vec<Template>, Error> {
        Ok(vec![Template::base()])
    }

    pub(crate) async fn template(&self, team: TeamId, name: &str) -> Result<Template, Error> {
        let mut known = self.templates(team).await?.into_iter();
        known.find(|template| template.id == name).ok_or_else(|| {
            let message = format!("template {} was not found", quoted(name));
            Error::new(ErrorKind::NotFound, message)
        })
    }
}
