//! Teams, their people and their keys, and the installation's operators.

use chrono::{DateTime, Utc};
use reqwest::Method;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::{Client, Result};

/// Owns sandboxes, templates, volumes, secrets, a policy and an audit trail.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Team {
    /// It works wherever the name does.
    pub id: String,
    /// Never changes, and is never used again.
    pub name: String,
    /// The caller's. `None` for a key, and for an operator who is not in the team.
    pub role: Option<String>,
    /// When it was made.
    pub created_at: DateTime<Utc>,
}

/// Who a client is.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Me {
    /// `key:NAME` or `person:NAME`, as the audit trail shows it.
    pub actor: String,
    /// Where the client acts.
    pub team: Team,
    /// `None` for a key.
    pub role: Option<String>,
    /// An operator can do everything in every team.
    pub operator: bool,
    /// Such as `read` and `sandboxes`.
    pub permissions: Vec<String>,
    /// Those that [`Client::with_team`] can choose.
    pub teams: Vec<Team>,
    /// When the credential ends by itself.
    pub expires_at: Option<DateTime<Utc>>,
}

/// Somebody in a team.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Person {
    /// An email address or a user name.
    pub name: String,
    /// `viewer`, `member`, `approver` or `administrator`.
    pub role: String,
    /// `manual`, or `oidc` for a role that follows their groups.
    pub source: String,
    /// When they joined.
    pub created_at: DateTime<Utc>,
}

/// Somebody who runs the installation.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Operator {
    /// An email address or a user name.
    pub name: String,
    /// `manual`, or `oidc` if their groups make them one.
    pub source: String,
}

/// What is known of a program's key.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Key {
    /// It works wherever the name does.
    pub id: String,
    /// What the audit trail calls it.
    pub name: String,
    /// What it may do.
    pub scopes: Vec<String>,
    /// Its last four characters.
    pub hint: String,
    /// Who made it.
    pub created_by: String,
    /// When it was made.
    pub created_at: DateTime<Utc>,
    /// When it ends by itself.
    pub expires_at: Option<DateTime<Utc>>,
    /// To the minute.
    pub last_used_at: Option<DateTime<Utc>>,
}

/// A request for a key.
#[derive(Clone, Debug, Default, Serialize)]
pub struct NewKey {
    /// The default is made up.
    pub name: Option<String>,
    /// Of `sandboxes`, `templates`, `volumes` and `secrets`; the default is all. Every key has `read`.
    pub scopes: Option<Vec<String>>,
    /// The default is until it is revoked.
    pub expires_in_seconds: Option<u64>,
}

/// A key that has just been made.
#[derive(Clone, Serialize, Deserialize)]
#[non_exhaustive]
pub struct CreatedKey {
    /// The key itself, which cannot be had again.
    pub key: String,
    /// What a listing shows of it.
    #[serde(flatten)]
    pub about: Key,
}

impl Client {
    /// Who this client is, and what it may do.
    pub async fn me(&self) -> Result<Me> {
        self.call(Method::GET, &["me"])?.json().await
    }

    /// The teams that the caller can act in.
    pub async fn teams(&self) -> Result<Vec<Team>> {
        self.list_all(&["teams"], &()).await
    }

    /// Makes a team. Only an operator may.
    pub async fn create_team(&self, name: &str) -> Result<Team> {
        let call = self.call(Method::POST, &["teams"])?;
        call.json_body(&json!({ "name": name })).json().await
    }

    /// Removes a team that holds nothing but keys, people and secrets. Only an operator may.
    pub async fn remove_team(&self, team: &str) -> Result<()> {
        self.call(Method::DELETE, &["teams", team])?.done().await
    }

    /// The team's keys. Only an administrator may ask.
    pub async fn keys(&self) -> Result<Vec<Key>> {
        self.list_all(&["keys"], &()).await
    }

    /// Makes a key. Only an administrator may.
    pub async fn create_key(&self, key: &NewKey) -> Result<CreatedKey> {
        let call = self.call(Method::POST, &["keys"])?;
        call.json_body(key).json().await
    }

    /// Ends a key and its calls under way. Only an administrator may.
    pub async fn revoke_key(&self, id_or_name: &str) -> Result<()> {
        let call = self.call(Method::DELETE, &["keys", id_or_name])?;
        call.done().await
    }

    /// The team's people. Only an administrator may ask.
    pub async fn people(&self) -> Result<Vec<Person>> {
        self.list_all(&["people"], &()).await
    }

    /// Adds a person to the team, or changes their role. Only an administrator may.
    pub async fn set_role(&self, person: &str, role: &str) -> Result<Person> {
        let call = self.call(Method::PUT, &["people", person])?;
        call.json_body(&json!({ "role": role })).json().await
    }

    /// Takes a person out of the team. Only an administrator may.
    pub async fn remove_person(&self, person: &str) -> Result<()> {
        self.call(Method::DELETE, &["people", person])?.done().await
    }

    /// The installation's operators. Only one of them may ask.
    pub async fn operators(&self) -> Result<Vec<Operator>> {
        self.list_all(&["operators"], &()).await
    }

    /// Makes a person an operator. Only an operator may.
    pub async fn add_operator(&self, person: &str) -> Result<Operator> {
        self.call(Method::PUT, &["operators", person])?.json().await
    }

    /// Takes an operator's rights away. Only an operator may.
    pub async fn remove_operator(&self, person: &str) -> Result<()> {
        let call = self.call(Method::DELETE, &["operators", person])?;
        call.done().await
    }
}
