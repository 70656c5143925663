//! Teams, the people in them and their keys, and the rules for their names.

use chrono::{DateTime, Utc};
use serde::Deserialize;

use crate::limits::{LimitError, MAX_NAME_BYTES, check_label, quoted, require};
use crate::{Permission, Role, TeamId};

/// Shorter than an ID, so that either can stand where a team is named.
pub const MAX_TEAM_NAME_BYTES: usize = 32;
/// That of an email address.
pub const MAX_PERSON_NAME_BYTES: usize = 254;
/// In a mapping, the group that everybody is in.
const EVERYBODY: &str = "*";

crate::uuid_id!(KeyId, "key");

crate::word_enum! {
    /// Who gave a person a right. Each sign-in replaces what the provider's groups gave.
    Source, "source" {
        Manual = "manual",
        Oidc = "oidc",
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Team {
    pub id: TeamId,
    pub name: String,
    /// That of the person who asked, if they have one in it.
    pub role: Option<Role>,
    pub created_at: DateTime<Utc>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Member {
    pub name: String,
    pub role: Role,
    pub source: Source,
    pub created_at: DateTime<Utc>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Operator {
    pub name: String,
    pub source: Source,
}

/// All that is kept of a program's key, but for its hash.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Key {
    pub id: KeyId,
    pub name: String,
    pub scopes: Vec<Permission>,
    /// Its last characters, by which its holder can recognise it.
    pub hint: String,
    pub created_by: String,
    pub created_at: DateTime<Utc>,
    pub expires_at: Option<DateTime<Utc>>,
    pub last_used_at: Option<DateTime<Utc>>,
}

/// Gives the people in one of the identity provider's groups a role in a team.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct GroupMapping {
    pub group: String,
    pub team: String,
    pub role: Role,
}

/// Each team that `groups` lead to, with the strongest of the roles that they give in it.
pub fn roles_of(groups: &[String], mappings: &[GroupMapping]) -> Vec<(String, Role)> {
    let mut roles = std::collections::BTreeMap::new();
    for mapping in mappings {
        if mapping.group == EVERYBODY || groups.contains(&mapping.group) {
            let role = roles.entry(mapping.team.clone()).or_insert(mapping.role);
            *role = mapping.role.max(*role);
        }
    }
    roles.into_iter().collect()
}

fn is_word(name: &str, marks: &str) -> bool {
    let allowed = |letter: char| letter.is_ascii_alphanumeric() || marks.contains(letter);
    name.starts_with(|first: char| first.is_ascii_alphanumeric()) && name.chars().all(allowed)
}

/// A team's name is part of the names of its templates.
pub fn check_team_name(name: &str) -> Result<(), LimitError> {
    let what = format!("the team name {}", quoted(name));
    check_label(&what, name, MAX_TEAM_NAME_BYTES)?;
    require(
        is_word(name, "_-") && name == name.to_ascii_lowercase(),
        &what,
        "must start with a letter or digit and hold only a-z, 0-9, '_' and '-'",
    )
}

pub fn check_key_name(name: &str) -> Result<(), LimitError> {
    let what = format!("the key name {}", quoted(name));
    check_label(&what, name, MAX_NAME_BYTES)?;
    require(
        is_word(name, "._-"),
        &what,
        "must start with a letter or digit and hold only ASCII letters, digits, '.', '_' and '-'",
    )?;
    let is_id = name.parse::<KeyId>().is_ok();
    require(!is_id, &what, "has the form of a key's ID")
}

/// The one spelling of a person's name. It is ASCII, so that no two names look alike in the trail.
pub fn person_name(typed: &str) -> Result<String, LimitError> {
    let name = typed.trim().to_ascii_lowercase();
    let what = format!("the person's name {}", quoted(typed));
    check_label(&what, &name, MAX_PERSON_NAME_BYTES)?;
    require(
        is_word(&name, "._-+'@#"),
        &what,
        "must be an email address or a user name in ASCII, with no spaces",
    )?;
    Ok(name)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_strongest_role_of_a_persons_groups_counts() {
        let mappings = [
            ("leads", "web", Role::Administrator),
            ("engineers", "web", Role::Member),
            ("*", "lobby", Role::Viewer),
            ("finance", "books", Role::Member),
        ]
        .map(|(group, team, role)| GroupMapping {
            group: group.into(),
            team: team.into(),
            role,
        });
        let lobby = ("lobby".to_owned(), Role::Viewer);
        assert_eq!(
            roles_of(&["engineers".into(), "leads".into()], &mappings),
            [lobby.clone(), ("web".into(), Role::Administrator)]
        );
        assert_eq!(roles_of(&["Finance".into()], &mappings), [lobby]);
    }

    #[test]
    fn names_have_one_spelling_and_are_never_ids() {
        assert_eq!(person_name(" Ada@Example.com").unwrap(), "ada@example.com");
        for name in ["", "a b", "\u{430}da", "ada\n@x", "-rf", "a/b"] {
            assert!(person_name(name).is_err(), "{name:?}");
            assert!(check_team_name(name).is_err(), "{name:?}");
            assert!(check_key_name(name).is_err(), "{name:?}");
        }
        assert!(check_team_name("web-2").is_ok() && check_team_name("Web").is_err());
        assert!(check_team_name(&TeamId::random().to_string()).is_err());
        assert!(check_key_name(&KeyId::random().to_string()).is_err());
    }
}
